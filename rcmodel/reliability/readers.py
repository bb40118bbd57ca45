"""Readers of failure data and performance curves, in the layouts of SFRAT, C-SFRAT and PSRAT."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rcmodel.errors import InputError
from rcmodel.reliability.data import (
    Columns,
    FailureCounts,
    Failures,
    FailureTimes,
    PerformanceCurve,
    check_counts,
    raise_on_invalid_rows,
)
from rcmodel.reliability.indicators import find_indicator, read_failure_mask
from rcmodel.reliability.numeric_table import NumericTable

ROLES = ("FN", "IF", "FT", "T", "FC", "CFC")
_TIME_ROLES, _COUNT_ROLES = ("FT", "IF"), ("FC", "CFC")
_TEST_METRIC = re.compile(r"(test.?(acc|loss|err)|f1.?score)", re.IGNORECASE)


def read_failures(
    source: Any,
    sheet: str | None = None,
    *,
    covariates: Sequence[str] | None = (),
    columns: Mapping[str, str] | None = None,
    end: float | None = None,
    decimal: str | None = None,
) -> Failures:
    """Read failure times (FT, or the gaps IF) or counts (FC, or the cumulative CFC; T) from a file or a DataFrame.

    `columns` maps these roles to other names, such as {"FC": "crashes"}. `covariates=None` reads every other column.
    """
    columns = dict(columns or {})
    if unknown_roles := set(columns) - set(ROLES):
        raise InputError(f"the keys of columns must be among {', '.join(ROLES)}, got {unknown_roles.pop()!r}")
    names = {role: columns.get(role, role) for role in ROLES}
    if columns.keys() & {*_TIME_ROLES, *_COUNT_ROLES}:  # an explicit data column overrides all the default ones
        names = {role: name for role, name in names.items() if role in columns or role == "T"}
    table = NumericTable(source, [*names.values(), *(covariates or ())], sheet, decimal)
    names = {role: name for role, name in names.items() if role in columns or table.has_values(name)}
    has_times, has_counts = (any(role in names for role in roles) for roles in (_TIME_ROLES, _COUNT_ROLES))
    if has_times == has_counts:
        raise table.create_column_error(
            "either failure times (FT or IF) or counts (FC or CFC); "
            "name yours with --failure-time, --gap, --count or --cumulative"
        )
    if has_times and covariates:
        raise InputError(f"{table.title} holds failure times; covariates require counts (FC or CFC)")
    if has_counts and end is not None:
        raise InputError("end applies to failure times only; counts end with their last interval")
    data = _read_times(table, names, end) if has_times else _read_counts(table, names, covariates)
    data.notes = table.notes
    return data


def read_curve(
    source: Any,
    sheet: str | None = None,
    *,
    performance: str = "performance",
    covariates: Sequence[str] | None = (),
    time: str | None = None,
    decimal: str | None = None,
) -> PerformanceCurve:
    """Read one row for each interval. Time is the column `time`, else T or Time, else 1, 2, ..."""
    time_names = [time] if time else ["T", "Time"]
    table = NumericTable(source, [performance, *time_names, *(covariates or ())], sheet, decimal)
    if performance not in table.column_indices:
        raise table.create_column_error(f"one named {performance!r}; name the performance column with --performance")
    if performance in (covariates or ()):
        raise InputError(f"{performance} is the performance, so it cannot also be a covariate")
    time = time or next(filter(table.has_values, time_names), None)
    curve = PerformanceCurve(
        table.read_column(performance),
        table.read_column(time) if time else None,
        _read_covariates(table, covariates, "--stepwise"),
        row_numbers=table.row_numbers,
    )
    curve.notes = table.notes
    return curve


def read_covariates(source: Any, names: Sequence[str], *, decimal: str | None = None) -> Columns:
    """Read only the columns `names`, such as the covariates that are planned for future intervals."""
    table = NumericTable(source, names, None, decimal)
    return {name: table.read_column(name) for name in names}


def _read_covariates(table: NumericTable, names: Sequence[str] | None, search_option: str) -> Columns:
    if names is not None:
        _note_unused_columns(table, table.get_other_indices(), f"--covariates or {search_option} uses covariates")
        return {name: table.read_column(name) for name in names}
    columns = table.read_other_columns()
    if leaking_names := [name for name in columns if _TEST_METRIC.match(name)]:
        table.notes.append(f"{', '.join(leaking_names)} skipped: an interval's test results leak its outcome")
    return {name: values for name, values in columns.items() if name not in leaking_names}


def _note_unused_columns(table: NumericTable, indices: list[int], advice: str) -> None:
    if indices:
        names = ", ".join(table.header[index][:40] for index in indices[:20]) + ", ..." * (len(indices) > 20)
        table.notes.append(f"unused columns: {names}; {advice}")


def _read_times(table: NumericTable, names: dict[str, str], end: float | None) -> FailureTimes:
    row_numbers, indicator_index = table.row_numbers, find_indicator(table)
    unused_indices = [index for index in table.get_other_indices() if index != indicator_index]
    _note_unused_columns(table, unused_indices, "covariates require counts")
    is_failure = None if indicator_index is None else read_failure_mask(table, indicator_index)
    if "FN" in names and (is_failure is None or is_failure.all()):  # censored rows have no failure number
        numbers = table.read_column(names["FN"])
        message = "the failure number does not follow the previous one; each failure needs a row"
        raise_on_invalid_rows(np.diff(numbers, prepend=0) != 1, row_numbers, message, numbers)
    values = {role: table.read_column(names[role]) for role in _TIME_ROLES if role in names}
    if "IF" in values:
        raise_on_invalid_rows(values["IF"] < 0, row_numbers, "a time between failures is negative", values["IF"])
        summed_gaps = values["IF"].cumsum()
        if not np.allclose(values.setdefault("FT", summed_gaps), summed_gaps, rtol=1e-3, atol=0):
            table.notes.append("the gaps (IF) do not add up to the failure times (FT); the failure times are used")
    all_rows = FailureTimes(values["FT"], end, row_numbers=row_numbers)
    return all_rows if is_failure is None else FailureTimes(all_rows.times[is_failure], all_rows.end)


def _read_counts(table: NumericTable, names: dict[str, str], covariate_names: Sequence[str] | None) -> FailureCounts:
    values = {role: table.read_column(names[role]) for role in ("T", *_COUNT_ROLES) if role in names}
    covariates = _read_covariates(table, covariate_names, "--search")
    row_numbers, times = table.row_numbers, values.get("T")
    if "FC" in values:
        check_counts(values["FC"], row_numbers)  # before rows are merged, which could hide an invalid count
    if "CFC" in values:
        increments = np.diff(values["CFC"], prepend=0)
        raise_on_invalid_rows(increments < 0, row_numbers, "the cumulative count decreases", values["CFC"])
        message = "the count (FC) is not the increase in the cumulative count (CFC); correct or delete one column"
        raise_on_invalid_rows(values.setdefault("FC", increments) != increments, row_numbers, message, values["FC"])
    counts = values["FC"]
    if times is not None and times.size > 1 and (np.diff(times) >= 0).all():
        is_kept = np.ones(times.size, bool) if covariates else np.diff(times, append=np.inf) > 0
        is_kept &= (times != 0) | (counts.cumsum() != 0)
        if is_kept.any() and not is_kept.all():
            table.notes.append("rows with the same time are merged, and an empty row at time 0 is dropped")
            row_numbers = np.array(row_numbers or range(1, times.size + 1))[is_kept].tolist()
            counts, times = np.diff(counts.cumsum()[is_kept], prepend=0), times[is_kept]
            covariates = {name: column[is_kept] for name, column in covariates.items()}
    return FailureCounts(counts, times, covariates, row_numbers=row_numbers)
