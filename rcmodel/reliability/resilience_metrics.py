"""The depth of a drop in performance and the time to recover, for performance curves and stress trials alike."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rcmodel.errors import InputError
from rcmodel.reliability.data import PerformanceCurve
from rcmodel.reliability.results import Result


class Recovery(NamedTuple):
    depth: float  # the baseline minus the minimum, or 0 if no value is below the baseline
    recovery_index: int | None  # the first index from which all values reach the threshold; None if the last does not


def measure_recovery(values: ArrayLike, baseline: float, threshold: float) -> Recovery:
    """Measure the drop below `baseline` and the recovery to `threshold` in `values`, which span one episode."""
    values = np.asarray(values, dtype=float)
    index = 1 + int(np.flatnonzero(values < threshold).max(initial=-1))
    return Recovery(max(0.0, baseline - float(values.min())), index if index < values.size else None)


@dataclass(frozen=True)
class CurveMetrics(Result):
    """The metrics of the maximum drawdown, which is the deepest drop below an earlier peak."""

    baseline: float  # the performance at that peak
    depth: float
    drop_start: float  # the last time at the peak
    lowest_at: float  # the time of the minimum
    time_to_recover: float | None  # from `drop_start`; None if the curve ends before it recovers
    area: float  # under the whole curve, by the trapezoidal rule
    mean: float  # `area` divided by the duration


def curve_metrics(curve: PerformanceCurve, recovered: float = 1.0) -> CurveMetrics:
    """Measure the maximum drawdown. The curve has recovered once it keeps the fraction `recovered` of the depth."""
    if not 0 < recovered <= 1:
        raise InputError(f"recovered must be in (0, 1], got {recovered}")
    times, values = curve.times, curve.performance
    peaks = np.maximum.accumulate(values)
    minimum_index = int((peaks - values).argmax())
    baseline, minimum = float(peaks[minimum_index]), float(values[minimum_index])
    start = np.flatnonzero(values[: minimum_index + 1] == baseline)[-1]
    tolerance = 1e-12 * (baseline - minimum)
    # The episode ends where the curve regains its peak; a later drop is another episode.
    regained_indices = minimum_index + np.flatnonzero(values[minimum_index:] >= baseline - tolerance)
    episode = values[start : regained_indices.min(initial=values.size) + 1]
    depth, index = measure_recovery(episode, baseline, minimum + recovered * (baseline - minimum) - tolerance)
    duration = None if index is None else float(times[start + index] - times[start])
    area = float(np.trapezoid(values, times))
    mean = area / float(times[-1] - times[0])
    return CurveMetrics(baseline, depth, float(times[start]), float(times[minimum_index]), duration, area, mean)
