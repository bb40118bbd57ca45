"""The record of one run of a scenario, and the resilience of each of its control periods."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rcmodel.reliability import measure_recovery

RECOVERED_FRACTION = 0.95  # of the undisturbed accuracy


@dataclass(frozen=True)
class ControlPeriod:
    """The time after one disturbance, at one level of the hierarchy. The costs are None if it did not recover."""

    resilience: float  # R of eq 3, on accuracy
    criterion_resilience: float  # R of eq 3 on J, as in the paper
    mean_accuracy: float
    final_accuracy: float
    final_silent_error: float  # of the classes, at every level
    final_criterion: float
    depth: float  # the undisturbed accuracy minus the lowest
    iterations: int | None  # until the accuracy stayed at `RECOVERED_FRACTION`
    label_count: int | None
    seconds: float | None  # that the adapter spent on the stream in those iterations


@dataclass
class Trial:
    """One row per score. Each disturbance has two rows at the same iteration: before it, and after it."""

    seed: int
    iterations: list[int] = field(default_factory=list)
    label_counts: list[int] = field(default_factory=list)  # cumulative
    seconds: list[float] = field(default_factory=list)  # cumulative
    accuracy: list[list[float]] = field(default_factory=list)  # one column per level, the classes first
    criterion: list[list[float]] = field(default_factory=list)
    silent_error: list[float] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)  # the first row of each control period
    stops: list[int] = field(default_factory=list)  # one past its last row
    disturbances: list[str] = field(default_factory=list)
    events: list[dict[str, Any]] = field(default_factory=list)
    baseline_accuracy: list[float] = field(default_factory=list)  # undisturbed, per level
    baseline_criterion: list[float] = field(default_factory=list)
    recall_before: dict[str, float] = field(default_factory=dict)  # per class, undisturbed
    recall_after: dict[str, float] = field(default_factory=dict)  # per class, at the end
    clean_accuracy: float | None = None  # at the end, without the attack or shift; None if the model cannot learn
    # The correctness of each test image, for intervals; NaN where it was not scored. "baseline" is [levels, images];
    # "mean", "lowest" and "final" are [periods, levels, images], as is "silent": the silent errors at the end.
    image_scores: dict[str, list[Any]] = field(default_factory=dict)
    image_groups: list[int] = field(default_factory=list)

    def get_periods(self, level: int = 0) -> list[ControlPeriod]:
        return [self._measure_period(start, stop, level) for start, stop in zip(self.starts, self.stops, strict=True)]

    def _measure_period(self, start: int, stop: int, level: int) -> ControlPeriod:
        accuracy, criterion = (np.array(rows[start:stop])[:, level] for rows in (self.accuracy, self.criterion))
        mean, mean_criterion = (
            float(average_over_time(curve, self.iterations[start:stop])) for curve in (accuracy, criterion)
        )
        baseline, baseline_criterion = self.baseline_accuracy[level], self.baseline_criterion[level]
        depth, index = measure_recovery(accuracy, baseline, RECOVERED_FRACTION * baseline)

        def get_cost(totals: list[Any]) -> Any:
            return None if index is None else totals[start + index] - totals[start]

        return ControlPeriod(
            resilience=mean / baseline if baseline else 0.0,
            criterion_resilience=mean_criterion / baseline_criterion if baseline_criterion else 0.0,
            mean_accuracy=mean,
            final_accuracy=float(accuracy[-1]),
            final_silent_error=self.silent_error[stop - 1],
            final_criterion=float(criterion[-1]),
            depth=depth,
            iterations=get_cost(self.iterations),
            label_count=get_cost(self.label_counts),
            seconds=get_cost(self.seconds),
        )


def average_over_time(values: ArrayLike, times: ArrayLike) -> np.ndarray:
    """Return the trapezoidal mean along the first axis.

    It integrates the deviation from the first row, so a constant curve has exactly its value as its mean, and R = 1.
    """
    rows, times = np.asarray(values, dtype=float), np.asarray(times, dtype=float)
    return rows[0] + np.trapezoid(rows - rows[0], times, axis=0) / np.ptp(times)
