"""The outcome of a fault for each image, and the proportion of each outcome with its confidence interval."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.special import betaincinv
from torch import Tensor

from rcmodel.errors import InputError
from rcmodel.io.json_conversion import convert_fields_to_json
from rcmodel.logits import extract_logits

OUTCOMES = ("masked", "silently_wrong", "non_finite", "crashed")


def validate_clean_output(output: Any, image_count: int) -> Tensor:
    """Return the logits in the `output` of a fault-free model, which must be finite."""
    logits = extract_logits(output, image_count)
    if not logits.isfinite().all():
        raise InputError("the model's logits are not finite even without a fault; check its weights and the images")
    return logits


def count_outcomes(logits: Tensor | None, clean_logits: Tensor) -> tuple[int, int, int, int]:
    """Return the image count for each of `OUTCOMES`. `logits` is None if the model raised an exception."""
    if logits is None or logits.shape != clean_logits.shape:
        return 0, 0, 0, len(clean_logits)
    is_finite = logits.isfinite().all(1)
    masked, finite_count = int((is_finite & (logits.argmax(1) == clean_logits.argmax(1))).sum()), int(is_finite.sum())
    return masked, finite_count - masked, len(clean_logits) - finite_count, 0


@dataclass(frozen=True)
class Proportion:
    """A fraction of the results, and its confidence interval."""

    value: float
    low: float
    high: float

    @classmethod
    def estimate(cls, total: float, trial_count: int, confidence: float) -> "Proportion":
        """Return the Clopper-Pearson interval for `trial_count` fractions that sum to `total`.

        The images of a trial share one fault and tend to fail together, so the independent unit is the trial. A
        fraction varies no more than a Bernoulli variable with the same mean, which makes the interval conservative.
        """
        tail = (1 - confidence) / 2
        low = betaincinv(total, trial_count - total + 1, tail) if total > 0 else 0.0
        high = betaincinv(total + 1, trial_count - total, 1 - tail) if total < trial_count else 1.0
        return cls(total / trial_count, float(low), float(high))

    def __str__(self) -> str:
        return f"{self.value:.2%} ({self.low:.2%} to {self.high:.2%})"


@dataclass(frozen=True)
class Outcomes:
    """The proportion of images with each outcome, over `trials` trials."""

    trials: int
    masked: Proportion
    silently_wrong: Proportion
    non_finite: Proportion
    crashed: Proportion

    @classmethod
    def from_trials(cls, trials: Sequence["Trial"], confidence: float) -> "Outcomes":
        counts = np.array([[getattr(trial, outcome) for outcome in OUTCOMES] for trial in trials])
        totals = counts.sum(0) / counts[0].sum()
        return cls(len(trials), *(Proportion.estimate(total, len(trials), confidence) for total in totals.tolist()))


@dataclass(frozen=True)
class Trial:
    """One fault: the seed that reproduces it, its location, and the image count of each outcome."""

    seed: int
    flips: int
    layers: tuple[str, ...]
    bits: tuple[int, ...]
    fields: tuple[str, ...]
    masked: int
    silently_wrong: int
    non_finite: int
    crashed: int


@dataclass(frozen=True)
class CampaignResult:
    """A trial with several flips counts under each layer, bit position and field that it affects.

    `ran_whole` is the reason why every trial ran the whole model on some batch, and is None if that never happened.
    """

    overall: Outcomes
    by_layer: dict[str, Outcomes] = field(repr=False)
    by_bit: dict[int, Outcomes] = field(repr=False)
    by_field: dict[str, Outcomes] = field(repr=False)
    trials: list[Trial] = field(repr=False)
    images: int
    confidence: float
    seed: int
    ran_whole: str | None

    def to_dict(self) -> dict[str, Any]:
        """Return the result in JSON types."""
        return convert_fields_to_json(self)

    def __str__(self) -> str:
        header = f"{self.overall.trials} trials on {self.images} images, {100 * self.confidence:g}% intervals"
        return "\n".join([header, *(f"{name.replace('_', ' '):15}{getattr(self.overall, name)}" for name in OUTCOMES)])
