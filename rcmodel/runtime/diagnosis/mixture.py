"""Estimation of the old classes that the images of one label come from.

Prediction counts cannot distinguish a merger of two similar classes from their ordinary confusion. The likelihood of a
mixture can (Saerens et al., 2002), given calibrated probabilities.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_softmax, softmax

Array = NDArray[np.float64]

TEMPERATURES, DEFAULT_TEMPERATURE = np.geomspace(0.7, 4, 12), 1.5
UNIFORM_FRACTION = 0.02  # of each probability vector, which bounds the influence of one wrong label
EM_STEP_COUNT = 30
MIN_SOURCE_RATIO = 0.22  # to the label's largest source, since label noise comes from every class
MIN_EVIDENCE, MIN_OWN_EVIDENCE = 4.0, 2.0  # in nats: for another class, plus log(K); and for the label's own class


def fit_calibration(logits: Array, labels: NDArray[np.int64]) -> Callable[[Array], Array]:
    """Return a map from logits to probabilities under equal priors, by a temperature and per-class offsets."""
    temperature, offsets = DEFAULT_TEMPERATURE, np.zeros(logits.shape[1])
    if len(labels):
        counts = np.bincount(labels, minlength=len(offsets))
        weights, rows = 1 / counts[labels], np.arange(len(labels))
        temperature = max(TEMPERATURES, key=lambda t: weights @ log_softmax(logits / t, 1)[rows, labels])
        for _ in range(5):  # a class that was learned from few images may be under-predicted
            offsets -= np.log(weights @ softmax(logits / temperature + offsets, 1) + 1e-6) * counts / (counts + 5)
    return lambda x: (1 - UNIFORM_FRACTION) * softmax(x / temperature + offsets, 1) + UNIFORM_FRACTION / len(offsets)


def find_sources(probabilities: Array, own_class: int | None) -> dict[int, float]:
    """Return the classes needed to explain the images, with the image count of each. `own_class` is preferred."""
    min_evidence = MIN_EVIDENCE + math.log(probabilities.shape[1])
    classes = sorted({*probabilities.argmax(1).tolist(), *([] if own_class is None else [own_class])})
    ratios = (fractions := _fit_mixture(probabilities[:, classes])[0]) / fractions.max()
    classes = [k for k, ratio in zip(classes, ratios, strict=True) if ratio >= MIN_SOURCE_RATIO or k == own_class]
    while len(classes) > 1:
        total = _fit_mixture(probabilities[:, classes])[1]
        losses = {k: total - _fit_mixture(probabilities[:, [j for j in classes if j != k]])[1] for k in classes}
        surplus = {k: losses[k] - (MIN_OWN_EVIDENCE if k == own_class else min_evidence) for k in classes}
        if surplus[weakest := min(classes, key=surplus.__getitem__)] >= 0:
            break
        classes.remove(weakest)
    fractions, likelihood = _fit_mixture(probabilities[:, classes])
    if own_class is not None and likelihood - _fit_mixture(probabilities[:, [own_class]])[1] < min_evidence:
        return {own_class: len(probabilities)}
    return dict(zip(classes, (fractions * len(probabilities)).tolist(), strict=True))


def _fit_mixture(probabilities: Array) -> tuple[Array, float]:
    """Return the maximum-likelihood fraction of each column, by EM, and the log-likelihood."""
    fractions = np.full(probabilities.shape[1], 1 / probabilities.shape[1])
    for _ in range(EM_STEP_COUNT if len(fractions) > 1 else 0):
        fractions *= (1 / (probabilities @ fractions)) @ probabilities / len(probabilities)
    return fractions, float(np.log(probabilities @ fractions).sum())
