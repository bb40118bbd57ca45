"""Read tables as spreadsheets save them: delimited text and Excel workbooks."""

import csv
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from rcmodel.errors import InputError
from rcmodel.io.files import PathLike

MAX_TEXT_BYTES = 64 * 2**20  # a million rows of 64 bytes
MAX_WORKBOOK_BYTES = 256 * 2**20  # unpacked
MAX_ROW_COUNT = 2_000_000
MAX_CELL_COUNT = 20_000_000
MAX_HEADER_INDEX = 50  # among the rows that are not blank
DELIMITER_SAMPLE_LENGTH = 8192  # characters
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")

Row = tuple[int, list[str]]  # the row number that a spreadsheet shows, and the stripped cells


class NumberCell(str):
    """A cell that a workbook stores as a number, so that its "." is known to be a decimal mark."""


@dataclass(frozen=True)
class Table:
    """A table split at its header. `body` is lazy, so a wrong header is refused without parsing the rest."""

    header: Row
    column_indices: dict[str, int]  # of the requested names; empty if no row has any
    body: Iterator[Row]


def read_table(path: PathLike, names: Iterable[str], sheet: str | None = None) -> Table:
    """Split a table at the first row that has the most of `names`, or at its first widest row if none has any."""
    rows = read_rows(path, sheet)
    first_rows = list(islice(rows, MAX_HEADER_INDEX))
    if not first_rows:
        raise InputError(f"{path} is empty")
    widths = [sum(map(bool, cells)) for _, cells in first_rows]
    header_index, column_indices = find_header(first_rows, names) or (widths.index(max(widths)), {})
    header, body = first_rows[header_index], chain(first_rows[header_index + 1 :], rows)
    return Table(header, column_indices, body if zipfile.is_zipfile(path) else _check_widths(path, header, body))


def read_rows(path: PathLike, sheet: str | None = None) -> Iterator[Row]:
    """Yield each row that is not blank. Rows may differ in length.

    Text is delimited by commas, semicolons or tabs. `sheet` selects a workbook's sheet, by default the first.
    """
    path = Path(path)
    if not path.is_file():
        raise InputError(f"{path} is not a file; expected a CSV file or an .xlsx workbook")
    is_workbook = zipfile.is_zipfile(path)
    if sheet is not None and not is_workbook:
        raise InputError(f"{path} is not a workbook, so it has no sheet {sheet!r}; omit the sheet")
    cell_count = 0
    for row_number, cells in enumerate(_read_sheet(path, sheet) if is_workbook else _read_text(path), 1):
        cell_count += len(cells)
        _check_limit(path, cell_count, MAX_CELL_COUNT, "cells")
        if any(cells):
            yield row_number, cells


def find_header(rows: Sequence[Row], names: Iterable[str]) -> tuple[int, dict[str, int]] | None:
    """Return the index of the first row with the most of `names`, and each name's column index; None if no row has any.

    Matching ignores letter case, unless a cell has the exact spelling.
    """
    names = list(names)
    matches = [{name: indices for name in names if (indices := _find_name(cells, name))} for _, cells in rows]
    if not any(matches):
        return None
    index = max(range(len(matches)), key=lambda row_index: len(matches[row_index]))
    for name, indices in matches[index].items():
        if len(indices) > 1:
            raise InputError(f"row {rows[index][0]} has {len(indices)} columns named {name!r}; rename all but one")
    return index, {name: indices[0] for name, indices in matches[index].items()}


def read_sheet_names(path: PathLike) -> list[str]:
    """Return the sheet names of a workbook, or an empty list for a text file."""
    if not zipfile.is_zipfile(path):
        return []
    with _open_workbook(Path(path)) as workbook:
        return [sheet.title for sheet in workbook.worksheets]


def _find_name(cells: Sequence[str], name: str) -> list[int]:
    if name in cells:
        return [index for index, cell in enumerate(cells) if cell == name]
    return [index for index, cell in enumerate(cells) if cell.casefold() == name.casefold()]


def _check_limit(path: Path, count: int, max_count: int, unit: str) -> None:
    if count > max_count:
        raise InputError(f"{path} is too large: a table has at most {max_count:,} {unit}, got {count:,}")


def _check_widths(path: PathLike, header: Row, body: Iterable[Row]) -> Iterator[Row]:
    """Raise on a cell beyond the last named column: an unquoted delimiter has split a value."""
    width = max(index for index, name in enumerate(header[1]) if name) + 1
    for row_number, cells in body:
        if len(cells) > width and any(cells[width:]):
            raise InputError(
                f"{path}, row {row_number} has more cells than the header ({len(cells)} > {width}); "
                "put quotation marks around a value that contains the delimiter, and name every column"
            )
        yield row_number, cells


def _read_text(path: Path) -> Iterator[list[str]]:
    from chardet import EncodingEra, detect
    from clevercsv import Detector

    _check_limit(path, path.stat().st_size, MAX_TEXT_BYTES, "bytes")
    data = path.read_bytes()
    encoding = detect(data, max_bytes=MAX_TEXT_BYTES, encoding_era=EncodingEra.MODERN_WEB)["encoding"]
    if encoding is None:
        raise InputError(f"{path} is neither text nor an .xlsx workbook; save it as CSV (UTF-8) or .xlsx")
    text = data.decode(encoding, errors="replace")
    if (index := text.find("\0")) >= 0:
        raise InputError(f"{path}, line {1 + text.count('\n', 0, index)}: a NUL character; save the file again as CSV")
    dialect = Detector().detect(text[:DELIMITER_SAMPLE_LENGTH], delimiters=[",", ";", "\t"])
    delimiter = getattr(dialect, "delimiter", "") or ","  # a single column has none
    _check_limit(path, max(text.count("\n"), text.count("\r")), MAX_ROW_COUNT, "rows")
    _check_limit(path, text.count(delimiter), MAX_CELL_COUNT, "cells")
    lines = (match.group() for match in _LINE.finditer(text))  # lazy; StringIO would copy at four bytes a character
    # Without `strict`, an unclosed quotation mark would turn all later rows into one cell.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line_number = 0
    try:
        for record in reader:
            line_number = reader.line_num
            yield [cell.strip() for cell in record]
    except csv.Error as error:
        raise InputError(f"{path}, line {line_number + 1}: {error}; check the quotation marks") from None


@contextmanager
def _open_workbook(path: Path) -> Iterator[Any]:
    from openpyxl import load_workbook

    try:
        with zipfile.ZipFile(path) as archive:
            byte_count = sum(entry.file_size for entry in archive.infolist())
        _check_limit(path, byte_count, MAX_WORKBOOK_BYTES, "bytes when unpacked")
        with path.open("rb") as file, closing(load_workbook(file, read_only=True, data_only=True)) as workbook:
            yield workbook
    except InputError:
        raise
    except Exception as error:  # openpyxl propagates any error of its zip and XML readers
        raise InputError(f"{path} is not a readable workbook ({error}); save it again as .xlsx or CSV") from None


def _read_sheet(path: Path, name: str | None) -> Iterator[list[str]]:
    with _open_workbook(path) as workbook:
        titles = [sheet.title for sheet in workbook.worksheets]
        indices = [0] if name is None else _find_name([title.strip() for title in titles], name.strip())
        if not indices:
            raise InputError(f"{path} has no sheet {name!r}; its sheets are {', '.join(titles)}")
        sheet = workbook.worksheets[indices[0]]
        sheet.reset_dimensions()  # some writers record a wrong extent, which would truncate the sheet
        for values in sheet.iter_rows(values_only=True):
            yield [_format_cell(value) for value in values]


def _format_cell(value: object) -> str:
    if type(value) in (int, float):
        return NumberCell(value)
    return "" if value is None else str(value).strip()
