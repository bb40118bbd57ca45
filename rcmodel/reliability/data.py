"""Failure times, failure counts and performance curves, validated once at construction."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rcmodel.errors import InputError
from rcmodel.reliability.collinearity import find_redundant_columns

Covariates = Mapping[str, ArrayLike]  # or a DataFrame
Columns = dict[str, np.ndarray]
RowNumbers = Sequence[int] | None  # for error messages; None means 1, 2, ...
MAX_MAGNITUDE = 1e100  # beyond this, squares overflow
DEFAULT_STEP_COUNT, MAX_STEP_COUNT = 10, 1_000_000


def raise_on_invalid_rows(is_invalid: np.ndarray, row_numbers: RowNumbers, message: str, values: np.ndarray) -> None:
    """Raise an InputError with `message` and the first five rows and `values` where `is_invalid` is true."""
    if is_invalid.any():
        indices = np.flatnonzero(is_invalid)
        rows = (f"row {i + 1 if row_numbers is None else row_numbers[i]} ({values[i]:.12g})" for i in indices[:5])
        raise InputError(f"{', '.join(rows)}{f' and {indices.size - 5} more' if indices.size > 5 else ''}: {message}")


def to_vector(values: ArrayLike, name: str, row_numbers: RowNumbers = None, size: int | None = None) -> np.ndarray:
    """Copy `values` to a non-empty vector of finite floats, of length `size` if that is given."""
    try:
        array: np.ndarray = np.ma.filled(np.ma.array(values, dtype=float, copy=True), np.nan)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must contain numbers: {error}") from None
    if np.asarray(values).dtype.kind in "mM":
        raise InputError(f"{name} contains dates or durations; pass numbers, such as hours since the test began")
    if array.ndim != 1 or array.size == 0 or array.size != (size or array.size):
        raise InputError(f"{name} must be a list of {size or 'one or more'} numbers, got shape {array.shape}")
    message = f"{name} must be a finite number below {MAX_MAGNITUDE:g}"
    raise_on_invalid_rows(~(np.abs(array) < MAX_MAGNITUDE), row_numbers, message, array)
    return array


def _to_columns(covariates: Covariates | None, row_numbers: RowNumbers, size: int) -> Columns:
    if covariates is None:
        return {}
    if not hasattr(covariates, "items"):
        raise InputError(f"covariates must be a DataFrame or a dict of name: values, got {type(covariates).__name__}")
    return {str(name): to_vector(values, str(name), row_numbers, size) for name, values in covariates.items()}


def _to_times(values: ArrayLike | None, name: str, row_numbers: RowNumbers, size: int) -> np.ndarray:
    if values is None:
        return np.arange(1.0, size + 1)
    times = to_vector(values, name, row_numbers, size)
    message = "time goes backwards; correct it, or sort the rows"
    raise_on_invalid_rows(np.diff(times, prepend=-np.inf) < 0, row_numbers, message, times)
    return times


class FailureTimes:
    """The time of each failure since the test began. The test ran until `end`, by default the last failure."""

    def __init__(self, times: ArrayLike, end: float | None = None, *, row_numbers: RowNumbers = None) -> None:
        self.times = _to_times(times, "the failure time", row_numbers, np.size(times))
        message = "a failure time is negative; measure time from the start of the test"
        raise_on_invalid_rows(self.times < 0, row_numbers, message, self.times)
        self.end = float(self.times[-1] if end is None else end)
        if not (self.times[-1] <= self.end < MAX_MAGNITUDE and self.end > 0):
            raise InputError(f"end must be > 0 and >= the last failure time {self.times[-1]:g}, got {self.end:g}")
        self.cumulative = np.arange(1.0, self.times.size + 1)
        self.distinct_time_count = 1 + int(np.count_nonzero(np.diff(self.times)))
        self.covariates: Columns = {}
        self.notes: list[str] = []

    def __len__(self) -> int:
        return self.times.size

    def truncate(self, row_count: int) -> "FailureTimes":
        return FailureTimes(self.times[:row_count])

    def select_after(self, start: float) -> "FailureTimes | None":
        """Return the failures after `start`, with time measured from it; None if there is none."""
        times = self.times[self.times > start] if start else self.times
        return FailureTimes(times - start, self.end - start) if times.size else None


class FailureCounts:
    """The failure count of each interval. The intervals start at 0 and end at `times`, by default 1, 2, ..."""

    def __init__(
        self,
        counts: ArrayLike,
        times: ArrayLike | None = None,
        covariates: Covariates | None = None,
        *,
        row_numbers: RowNumbers = None,
    ) -> None:
        self.counts = to_vector(counts, "the count", row_numbers)
        check_counts(self.counts, row_numbers)
        if not self.counts.any():
            raise InputError("every count is 0; a model requires at least one failure")
        self.times = _to_times(times, "the time", row_numbers, self.counts.size)
        self.widths = np.diff(self.times, prepend=0)
        message = "an interval has no length; the time must be its end, measured from the start of the test"
        raise_on_invalid_rows(self.widths <= 0, row_numbers, message, self.times)
        self.is_uneven = bool(np.ptp(self.widths) > 1e-6 * self.widths.max())
        self.end = float(self.times[-1])
        self.cumulative = self.counts.cumsum()
        self.distinct_time_count = self.counts.size
        self.covariates = _to_columns(covariates, row_numbers, self.counts.size)
        self.has_full_rank = not find_redundant_columns(self.covariates)  # if so, every subset has too
        self.notes: list[str] = []

    def __len__(self) -> int:
        return self.counts.size

    def truncate(self, row_count: int) -> "FailureCounts":
        rows = slice(row_count)
        return FailureCounts(self.counts[rows], self.times[rows], slice_covariates(self.covariates, rows))

    def select_after(self, start: float) -> "FailureCounts | None":
        """Return the intervals that end after `start`, without covariates; None if they have no failure."""
        is_kept = self.times > start
        return (
            FailureCounts(self.counts[is_kept], self.widths[is_kept].cumsum()) if self.counts[is_kept].any() else None
        )


class PerformanceCurve:
    """The performance at `times` (by default 1, 2, ...), and the covariates of the interval that ends at each."""

    def __init__(
        self,
        performance: ArrayLike,
        times: ArrayLike | None = None,
        covariates: Covariates | None = None,
        *,
        row_numbers: RowNumbers = None,
    ) -> None:
        self.performance = to_vector(performance, "the performance", row_numbers)
        if self.performance.size < 2:
            raise InputError("the performance must have at least 2 rows, got 1")
        self.times = _to_times(times, "the time", row_numbers, self.performance.size)
        is_repeated = np.diff(self.times, prepend=-np.inf) == 0
        raise_on_invalid_rows(is_repeated, row_numbers, "a time is repeated; keep one row for each", self.times)
        self.covariates = _to_columns(covariates, row_numbers, self.performance.size)
        self.notes: list[str] = []

    def __len__(self) -> int:
        return self.performance.size

    def truncate(self, row_count: int) -> "PerformanceCurve":
        rows = slice(row_count)
        return PerformanceCurve(self.performance[rows], self.times[rows], slice_covariates(self.covariates, rows))


Failures = FailureTimes | FailureCounts


def check_counts(counts: np.ndarray, row_numbers: RowNumbers) -> None:
    raise_on_invalid_rows(counts < 0, row_numbers, "a count is negative; expected the failures of one interval", counts)
    raise_on_invalid_rows(counts % 1 != 0, row_numbers, "a count is not a whole number", counts)


def slice_covariates(covariates: Mapping[str, np.ndarray], rows: slice) -> Columns:
    return {name: values[rows] for name, values in covariates.items()}


def select_covariates(covariates: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """Return the items of `covariates` in the order of `names`."""
    if isinstance(names, str):
        raise InputError(f"covariates must be a list of names, got the string {names!r}")
    for name in names:
        if name not in covariates:
            raise InputError(f"there is no covariate {name!r} among: {', '.join(covariates) or 'none'}")
    return {name: covariates[name] for name in names}


def create_future_covariates(
    past: Columns, required_names: Sequence[str], steps: int | None, given: Covariates | None
) -> tuple[int, Columns]:
    """Return the step count of a forecast, and each covariate of `past` at each step.

    `given` has a list or a constant for at least `required_names`. A covariate that is not given stays at its mean
    over the last fifth of the rows.
    """
    values: dict[str, Any] = {name: column[-max(1, column.size // 5) :].mean() for name, column in past.items()}
    if given is not None:
        values |= select_covariates(given, [name for name in past if name in required_names or name in given])
    if steps is None:
        lengths = [np.size(column) for _, column in ({} if given is None else given).items() if np.ndim(column)]
        steps = max(lengths, default=DEFAULT_STEP_COUNT)
    if not 1 <= steps <= MAX_STEP_COUNT:
        raise InputError(f"steps must be in [1, {MAX_STEP_COUNT:,}], got {steps}")
    columns = {name: column if np.ndim(column) else np.full(steps, column) for name, column in values.items()}
    return steps, _to_columns(columns, None, steps)
