"""Classifier two-sample tests on features, which distinguish a new class from a renamed one."""

import numpy as np
from torch import Tensor

from rcmodel.runtime.diagnosis.mixture import Array

Z_THRESHOLD, SIGNIFICANCE_LEVEL = 2.0, 0.023  # equivalent, one-sided


def are_separable(first: Tensor, second: Tensor, min_auroc: float) -> bool:
    """Return whether a classifier separates the sets significantly (Mann-Whitney), with an AUROC above `min_auroc`."""
    from scipy.stats import mannwhitneyu

    result = mannwhitneyu(*compute_ridge_scores(first, second, first)[:2], alternative="greater")
    return bool(result.pvalue < SIGNIFICANCE_LEVEL and result.statistic > min_auroc * len(first) * len(second))


def is_part_missing(part: Tensor, rest: Tensor, old: Tensor) -> bool:
    """After a split, `old` is a mixture of `part` and `rest`. Return whether it resembles `rest` alone instead."""
    parts, rests, olds = compute_ridge_scores(part, rest, old)
    fraction = len(part) / (len(part) + len(rest))
    expected = fraction * parts.mean() + (1 - fraction) * rests.mean()
    variance = sum(w**2 * x.var(ddof=1) / len(x) for w, x in ((1, olds), (fraction, parts), (1 - fraction, rests)))
    return bool(olds.mean() < min(expected - Z_THRESHOLD * np.sqrt(variance), (expected + rests.mean()) / 2))


def compute_ridge_scores(first: Tensor, second: Tensor, others: Tensor) -> tuple[Array, Array, Array]:
    """Regress +1 on `first` and -1 on `second`. Return their leave-one-out scores, and the scores of `others`."""
    from sklearn.linear_model import RidgeCV

    x, y = np.vstack([first.double().cpu(), second.double().cpu()]), np.repeat([1.0, -1.0], [len(first), len(second)])
    # With a `scoring`, `cv_results_` holds the leave-one-out predictions.
    ridge = RidgeCV([x.var(0).sum() + 1e-9], scoring="neg_mean_squared_error", store_cv_results=True).fit(x, y)
    scores = ridge.cv_results_[:, 0]
    return scores[: len(first)], scores[len(first) :], ridge.predict(others.double().cpu().numpy())
