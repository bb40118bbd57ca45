"""Write tables for spreadsheets, in which text is never evaluated as a formula."""

import csv
import re
from collections.abc import Iterable, Mapping, Sequence

from rcmodel.io.files import PathLike, atomic_path

FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
_XML_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f]")

Rows = Iterable[Sequence[object]]  # the header first; None is an empty cell


def escape_formula(text: str) -> str:
    """Prefix an apostrophe to `text` if a spreadsheet would evaluate it."""
    return f"'{text}" if text.startswith(FORMULA_PREFIXES) else text


def write_csv(path: PathLike, rows: Rows) -> None:
    """Write `rows` as UTF-8 with a byte-order mark, without which Excel assumes the system's code page."""
    with atomic_path(path) as partial_path, partial_path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows(
            [escape_formula(value) if isinstance(value, str) else value for value in row] for row in rows
        )


def write_workbook(path: PathLike, sheets: Mapping[str, Rows]) -> None:
    """Write an .xlsx workbook with one sheet for each item of `sheets`."""
    from openpyxl import Workbook
    from openpyxl.utils import get_column_letter

    workbook = Workbook()
    workbook.remove(workbook.active)
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        sheet.freeze_panes = "A2"
        widths: dict[int, int] = {}
        for row_number, row in enumerate(rows, 1):
            for column_number, value in enumerate(row, 1):
                cell = sheet.cell(row_number, column_number)
                if isinstance(value, str):
                    cell.value = _XML_CONTROL_CHARACTERS.sub("\N{REPLACEMENT CHARACTER}", value)
                    cell.data_type = "s"  # openpyxl types "=..." as a formula and "#N/A" as an error
                    widths[column_number] = max(widths.get(column_number, 12), min(len(value) + 2, 50))
                else:
                    cell.value = value
        for column_number, width in widths.items():
            sheet.column_dimensions[get_column_letter(column_number)].width = width
    with atomic_path(path) as partial_path:
        workbook.save(partial_path)
