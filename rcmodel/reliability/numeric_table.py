"""Named columns of numbers, from a file or a DataFrame."""

import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from rcmodel.errors import InputError
from rcmodel.io.tables import NumberCell, find_header, read_sheet_names, read_table
from rcmodel.reliability.data import Columns, to_vector

THOUSANDS_SEPARATORS = {".": ",", ",": "."}  # by decimal mark
DECIMAL_MARK_SAMPLE_SIZE = 10_000  # rows
_GROUPED_INTEGER = {mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}({re.escape(mark)}\d{{3}})+") for mark in ".,"}
_TOTAL_LABEL = re.compile(r"((grand )?totals?|sum):?", re.IGNORECASE)


def _parse_number(text: str) -> dict[str, float]:
    """Return the value of `text` under each decimal mark for which it is a valid number."""
    if isinstance(text, NumberCell):
        return dict.fromkeys(THOUSANDS_SEPARATORS, float(text))
    text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")
    values = {}
    for mark, separator in THOUSANDS_SEPARATORS.items():
        integer, point, fraction = text.partition(mark)
        grouped = re.sub(r"[ '\N{RIGHT SINGLE QUOTATION MARK}]", separator, integer)
        if _GROUPED_INTEGER[separator].fullmatch(grouped):
            integer = grouped.replace(separator, "")
        if separator not in integer + fraction:
            try:
                values[mark] = float(integer + "." * bool(point) + fraction)
            except ValueError:
                continue
    return values


class NumericTable:
    """The rows under the header that has the most of `names`. `notes` collects what was skipped or assumed."""

    def __init__(self, source: Any, names: Iterable[str], sheet: str | None, decimal: str | None) -> None:
        if decimal not in (None, *THOUSANDS_SEPARATORS):
            raise InputError(f"decimal must be '.' or ',', got {decimal!r}")
        self.notes: list[str] = []
        self.row_numbers: Sequence[int] | None = None
        self._decimal = decimal
        self._body: list[list[str]] = []
        self._frame_columns: list[Any] | None = None
        if hasattr(source, "items"):
            self._frame_columns = [column for _, column in source.items()]
            self.title, self.header = "the table", [str(name).strip() for name in source]
            self.column_indices = (find_header([(0, self.header)], names) or (0, {}))[1]
        elif isinstance(source, str | os.PathLike):
            self._read_file(source, names, sheet)
        else:
            raise InputError(
                "data must be a file name, a DataFrame, FailureTimes, FailureCounts or PerformanceCurve, "
                f"got {type(source).__name__}"
            )

    def has_values(self, name: str) -> bool:
        """Whether the column `name` exists and has a cell that is not empty."""
        return name in self.column_indices and (
            self._frame_columns is not None or any(self.get_cells(self.column_indices[name]))
        )

    def create_column_error(self, requirement: str) -> InputError:
        names = ", ".join(name[:40] for name in self.header[:40] if name)
        return InputError("; ".join([f"{self.title} has the columns {names}", f"it needs {requirement}", *self.notes]))

    def get_index(self, name: str) -> int:
        if name not in self.column_indices:
            raise self.create_column_error(f"one named {name!r}")
        return self.column_indices[name]

    def get_other_indices(self) -> list[int]:
        """Return the indices of the named columns that were not requested."""
        return [index for index, name in enumerate(self.header) if name and index not in self.column_indices.values()]

    def get_cells(self, index: int) -> list[str]:
        if self._frame_columns is not None:
            return [str(value).strip() for value in self._frame_columns[index]]
        return [cells[index] if index < len(cells) else "" for cells in self._body]

    def read_column(self, name: str) -> np.ndarray:
        return self._parse_column(self.get_index(name), name)

    def read_other_columns(self) -> Columns:
        """Return every numeric column that was not requested, and add a note for each that is not numeric."""
        columns = {}
        for index in self.get_other_indices():
            if self.header.count(name := self.header[index]) > 1:
                raise InputError(f"{self.title} has several columns named {name!r}; rename all but one")
            try:
                columns[name] = self._parse_column(index, name)
            except InputError as error:
                self.notes.append(f"{name} is skipped: {error}")
        return columns

    def _read_file(self, path: Any, names: Iterable[str], sheet: str | None) -> None:
        table = read_table(path, names, sheet)
        self.title, self.header, self.column_indices = os.fspath(path), table.header[1], table.column_indices
        if sheet is None and len(sheets := read_sheet_names(path)) > 1:
            self.notes.append(f"read {sheets[0]!r}, the first of {len(sheets)} sheets; --sheet selects another")
        if not self.column_indices:
            return
        rows = [row for row in table.body if row[1] != self.header]  # a printed table repeats its header
        if rows and _TOTAL_LABEL.fullmatch(next(filter(None, rows[-1][1]))):
            self.notes.append(f"row {rows.pop()[0]} holds totals, and is skipped")
        if not rows:
            raise InputError(f"{self.title} has no rows under its header")
        self.row_numbers, self._body = [number for number, _ in rows], [cells for _, cells in rows]

    @cached_property
    def _decimal_marks(self) -> set[str]:
        """The decimal mark that was given, or else each mark without which some cell is not a number."""
        if self._decimal:
            return {self._decimal}
        cells = (cell for row in self._body[:DECIMAL_MARK_SAMPLE_SIZE] for cell in row if "," in cell or "." in cell)
        return {mark for values in map(_parse_number, cells) if len(values) == 1 for mark in values}

    def _find_decimal_mark(self, cells: list[str]) -> str | None:
        """Return the decimal mark of a column, or None if each cell must be unambiguous on its own."""
        if self._decimal_marks:
            return next(iter(self._decimal_marks)) if len(self._decimal_marks) == 1 else None
        # 1.320 among whole numbers may be 1320; a column of values such as 1.320 and 2.125 has three decimals.
        return "." if all("." in cell and "," not in cell for cell in cells) else None

    def _parse_column(self, index: int, name: str) -> np.ndarray:
        if self._frame_columns is not None:
            return to_vector(self._frame_columns[index], name)
        cells = self.get_cells(index)
        mark = self._find_decimal_mark(cells)
        try:
            values = list(map(float, cells)) if mark == "." or "." not in "".join(cells) else None
        except ValueError:
            values = None
        if values is None:
            rows = zip(cells, self.row_numbers or (), strict=True)
            values = [_parse_cell(cell, mark, f"row {row_number}: {name}") for cell, row_number in rows]
        return to_vector(values, name, self.row_numbers)


def _parse_cell(text: str, decimal_mark: str | None, location: str) -> float:
    if not text:
        raise InputError(f"{location} is empty; fill it in (a formula needs a saved value)")
    values = {value for mark, value in _parse_number(text).items() if decimal_mark in (mark, None)}
    if len(values) > 1 and ("," in text or "." in text):
        raise InputError(
            f"{location} is {text!r}, which reads two ways, as {min(values):g} or {max(values):g}; "
            "specify the decimal mark with --decimal"
        )
    if not values:
        raise InputError(f"{location} is {text[:40]!r}; expected a number")
    return values.pop()
