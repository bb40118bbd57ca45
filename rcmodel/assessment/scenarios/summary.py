"""The trials of a scenario as means, with intervals that include the errors of the test set and of the trials."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, mean, median_high
from typing import Literal

import numpy as np

from rcmodel.assessment.scenarios.trial import RECOVERED_FRACTION, ControlPeriod, Trial
from rcmodel.proportions import (
    Estimate,
    add_trial_error,
    clip_interval,
    estimate_difference,
    estimate_proportion,
    estimate_ratio,
)

Status = Literal["pass", "fail", "inconclusive"]


@dataclass(frozen=True)
class Recovery:
    """`iterations` and `labels` are medians over the control periods, or None if the median period did not recover."""

    recovered: int  # the number of periods that did
    periods: int
    depth: float  # the mean
    iterations: int | None
    labels: int | None

    @classmethod
    def from_periods(cls, periods: Sequence[ControlPeriod]) -> "Recovery":
        costs = [period.iterations for period in periods], [period.label_count for period in periods]
        iterations, labels = (None if median is None else int(median) for median in map(compute_median_cost, costs))
        recovered_count = sum(period.iterations is not None for period in periods)
        return cls(recovered_count, len(periods), fmean(period.depth for period in periods), iterations, labels)


@dataclass(frozen=True)
class LevelSummary:
    level: int
    baseline_accuracy: Estimate
    resilience: Estimate  # R of eq 3, on accuracy
    mean_accuracy: Estimate
    final_accuracy: Estimate
    final_silent_error: Estimate  # of the classes, at every level
    depth: Estimate
    recovery: Recovery
    repeats: list[Recovery]  # of the first disturbance, the second, and so on
    # J is high for some broken models, so only `tune` and the comparison with the paper read these three.
    baseline_criterion: float
    criterion_resilience: float
    final_criterion: float


@dataclass(frozen=True)
class ScenarioResult:
    name: str
    title: str
    labeled_fraction: float  # of the stream
    note: str | None  # a caveat on its figures
    status: Status
    is_long_enough: bool  # the model cannot learn, or had the full control period
    levels: list[LevelSummary]  # the classes first
    trials: list[Trial]
    # For bit faults: the same trial seeds with and without parity, at the level of classes.
    guarded: LevelSummary | None = None
    unguarded: LevelSummary | None = None

    @property
    def resilience(self) -> float:
        """R on the accuracy of the classes."""
        return self.levels[0].resilience.value


def summarize_trials(trials: Sequence[Trial], level: int = 0, is_bimodal: bool = False) -> LevelSummary:
    """Set `is_bimodal` for bit faults, where most trials leave the model either intact or destroyed."""
    periods = [trial.get_periods(level) for trial in trials]
    groups = trials[0].image_groups
    baseline = np.mean([trial.image_scores["baseline"][level] for trial in trials], 0)

    def get_image_means(name: str) -> np.ndarray:
        return np.mean([period[level] for trial in trials for period in trial.image_scores[name]], 0)

    def get_trial_means(name: str) -> list[float]:
        return [mean(getattr(period, name) for period in row) for row in periods]

    def combine_errors(name: str, over_images: Estimate, max_value: float = 1.0) -> Estimate:
        values = get_trial_means(name)
        # `mean` is exact, so equal trials keep their value to the last bit.
        offset = (value := mean(values)) - over_images.value
        centred = replace(over_images, value=value, low=over_images.low + offset, high=over_images.high + offset)
        return clip_interval(add_trial_error(centred, values, is_bimodal), 0.0, max_value)

    baseline_accuracy = estimate_proportion(baseline, groups)
    max_resilience = 1 / baseline_accuracy.low if baseline_accuracy.low else math.inf  # accuracy is at most 1
    return LevelSummary(
        level,
        baseline_accuracy=baseline_accuracy,
        resilience=combine_errors(
            "resilience", estimate_ratio(get_image_means("mean"), baseline, groups), max_resilience
        ),
        mean_accuracy=combine_errors("mean_accuracy", estimate_proportion(get_image_means("mean"), groups)),
        final_accuracy=combine_errors("final_accuracy", estimate_proportion(get_image_means("final"), groups)),
        final_silent_error=combine_errors("final_silent_error", estimate_proportion(get_image_means("silent"), groups)),
        depth=combine_errors("depth", estimate_difference(baseline, get_image_means("lowest"), groups)),
        recovery=Recovery.from_periods([period for row in periods for period in row]),
        repeats=[Recovery.from_periods(column) for column in zip(*periods, strict=True)],
        baseline_criterion=fmean(trial.baseline_criterion[level] for trial in trials),
        criterion_resilience=fmean(get_trial_means("criterion_resilience")),
        final_criterion=fmean(get_trial_means("final_criterion")),
    )


def judge_trials(trials: Sequence[Trial], is_long_enough: bool) -> Status:
    """Pass if every control period ended at `RECOVERED_FRACTION` of the baseline accuracy.

    Fail if one ended below that by more than the test set's error, and `is_long_enough` says that more iterations
    would not be expected to help. Every other case is inconclusive.
    """
    if all(trial.baseline_accuracy[0] and p.iterations is not None for trial in trials for p in trial.get_periods()):
        return "pass"
    is_clearly_below = any(
        estimate_ratio(final[0], trial.image_scores["baseline"][0], trial.image_groups).high < RECOVERED_FRACTION
        for trial in trials
        for final in trial.image_scores["final"]
    )
    return "fail" if is_clearly_below and is_long_enough else "inconclusive"


def compute_median_cost(costs: Sequence[float | None]) -> float | None:
    """Return the upper median, where None stands for an infinite cost."""
    median = median_high(math.inf if cost is None else cost for cost in costs)
    return median if math.isfinite(median) else None
