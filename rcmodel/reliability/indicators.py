"""The indicator column of a table of failure times, which marks the rows that end without a failure."""

import re

import numpy as np

from rcmodel.errors import InputError
from rcmodel.reliability.numeric_table import NumericTable

_FAILURE_HEADER = re.compile(r"(is.?)?fail(ed|ure)\??|(failure.?|event.?)?indicator|event|observed", re.IGNORECASE)
_CENSORING_HEADER = re.compile(r"(is.?|right.?)?(censor(ed|ing)?|suspen(ded|sion))\??", re.IGNORECASE)
_GENERIC_HEADER = re.compile(r"status|state|type", re.IGNORECASE)
# Booleans are inverted under a censoring header; outcomes never are.
_BOOLEANS = dict.fromkeys(["1", "1.0", "true", "yes", "y"], True) | dict.fromkeys(
    ["0", "0.0", "false", "no", "n"], False
)
_OUTCOMES = dict.fromkeys(["f", "fail", "failed", "failure"], True) | dict.fromkeys(
    ["s", "c", "suspended", "suspension", "censored", "end", "no failure"], False
)


def find_indicator(table: NumericTable) -> int | None:
    """Return the index of the indicator column, or None. Raise if a column may or may not be one."""
    for index in table.get_other_indices():
        name, values = table.header[index], _parse_indicator(table, index)
        is_valid = None not in values
        if _FAILURE_HEADER.fullmatch(name) or _CENSORING_HEADER.fullmatch(name):
            if 2 * values.count(None) < len(values):  # otherwise it holds failure numbers or descriptions
                return index
        elif is_valid and len(values) > 2 and len(set(values[:-1])) == 1 and values[-1] != values[0]:
            if _GENERIC_HEADER.fullmatch(name) and values[0]:
                return index
            raise InputError(
                f"only the last row differs in the column {name!r}, which may mark a gap that ends with no failure; "
                "if so, rename it to 'failed' (1 for a failure) or 'censored' (1 for none), and otherwise delete it"
            )
        elif is_valid and _GENERIC_HEADER.fullmatch(name) and table.get_cells(index)[0].casefold() in _OUTCOMES:
            return index
    return None


def read_failure_mask(table: NumericTable, index: int) -> np.ndarray:
    """Return whether each row ends with a failure, according to the indicator column `index`."""
    name, values = table.header[index], _parse_indicator(table, index)
    if None in values:
        row_index = values.index(None)
        row_number = table.row_numbers[row_index] if table.row_numbers else row_index + 1
        raise InputError(f"row {row_number}: {name} must be 1 or 0, got {table.get_cells(index)[row_index][:40]!r}")
    if not any(values):
        raise InputError(f"the column {name!r} marks no row as a failure; a model requires at least one")
    if not all(values):
        table.notes.append(f"{values.count(False)} of {len(values)} rows end with no failure, by the column {name!r}")
    return np.array(values)


def _parse_indicator(table: NumericTable, index: int) -> list[bool | None]:
    """Return True for a failure, False for none, and None for a cell that is neither."""
    is_inverted = bool(_CENSORING_HEADER.fullmatch(table.header[index]))
    meanings = _OUTCOMES | {text: value != is_inverted for text, value in _BOOLEANS.items()}
    return [meanings.get(cell.casefold()) for cell in table.get_cells(index)]
