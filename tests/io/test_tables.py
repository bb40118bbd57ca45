import csv
import io
import tracemalloc
import zipfile

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rcmodel.errors import InputError
from rcmodel.io import tables
from rcmodel.io.table_writers import write_csv, write_workbook
from rcmodel.io.tables import find_header, read_rows, read_sheet_names, read_table


@pytest.fixture
def path(tmp_path):
    return tmp_path / "table.csv"


def read_cells(path):
    return [cells for _, cells in read_rows(path)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encoding_delimiter_and_newline_do_not_change_the_rows(path, encoding, delimiter, newline):
    lines = ["Parts, 2024", "", " Path |LABEL", "a.png| café", "|", '"b, c.png"|größe']
    path.write_bytes(newline.join(lines).replace("|", delimiter).encode(encoding))
    table = read_table(path, ["label", "path", "split"])
    assert (table.header, table.column_indices) == ((3, ["Path", "LABEL"]), {"label": 1, "path": 0})
    assert list(table.body) == [(4, ["a.png", "café"]), (6, ["b, c.png", "größe"])]


@pytest.mark.parametrize("row_count", [4, 60, 600])
@pytest.mark.parametrize(
    ("labels", "encoding"),
    [
        (["царапина", "без дефектов"], "cp1251"),
        (["ひび割れ", "良品"], "shift_jis"),
        (["pęknięcie", "dobry"], "cp1250"),
        (["划痕", "良品"], "gbk"),
        (["균열", "정상"], "cp949"),
        (["скол", "✓"], "utf-8"),
    ],
)
def test_regional_encodings_are_decoded(path, labels, encoding, row_count):
    rows = [["path", "label"], *([f"images/{index:03}.png", labels[index % 2]] for index in range(row_count))]
    path.write_bytes("".join(";".join(row) + "\r\n" for row in rows).encode(encoding))
    assert read_cells(path) == rows


def test_non_ascii_text_after_a_long_ascii_prefix_is_decoded(path):
    path.write_bytes(("a.png,cat\n" * 30_000 + "b.png,größe\n").encode())
    assert read_cells(path)[-1] == ["b.png", "größe"]


@given(st.text(st.characters(categories=["L", "N", "S"]), min_size=1, max_size=8) | st.just("\N{MINUS SIGN}5"))
def test_valid_utf8_is_decoded_as_utf8(tmp_path_factory, cell):
    path = tmp_path_factory.mktemp("table") / "table.csv"
    path.write_bytes(f"week;bugs;hours;who\n2;4;{cell};a\n4;1;2;b".encode())
    assert read_cells(path)[1] == ["2", "4", cell, "a"]


def test_decimal_commas_do_not_split_a_semicolon_file(path):
    path.write_text("T;FC\n0,5;1\n1,5;2\n")
    assert read_cells(path) == [["T", "FC"], ["0,5", "1"], ["1,5", "2"]]


@given(st.lists(st.lists(st.text('ab1,;"é', min_size=1), min_size=2, max_size=2), max_size=5), st.sampled_from(",;\t"))
def test_csv_writer_output_round_trips(tmp_path_factory, body, delimiter):
    rows = [["path", "label"], *body, *[["a.png", "cat"]] * 5]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(rows)
    path = tmp_path_factory.mktemp("table") / "table.csv"
    path.write_bytes(text.getvalue().encode())
    assert read_cells(path) == rows


def test_workbook_sheets_are_selected_by_name(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["first"])
    sheet = workbook.create_sheet("Runs")
    sheet["B3"], sheet["B5"], sheet["C5"] = " T ", 0.1, 7
    workbook.save(path := tmp_path / "table.xlsx")
    assert read_sheet_names(path) == ["Sheet", "Runs"]
    assert list(read_rows(path)) == [(1, ["first"])]
    assert list(read_rows(path, "runs")) == [(3, ["", "T"]), (5, ["", "0.1", "7"])]
    with pytest.raises(InputError, match="no sheet 'x'; its sheets are Sheet, Runs"):
        read_table(path, [], "x")


def test_header_prefers_the_exact_case_and_rejects_duplicates():
    assert find_header([(1, ["c", "C"])], ["C"]) == (0, {"C": 1})
    assert find_header([(1, ["a"])], ["b"]) is None
    with pytest.raises(InputError, match="row 4 has 2 columns named 'a'"):
        find_header([(4, ["a", "a"])], ["a"])


def test_unclosed_quotation_mark_names_its_line(path):
    path.write_text('FC,note\n1,a\n2,"b\n3,c\n4,d\n')
    with pytest.raises(InputError, match=r"line 3: .*quotation marks"):
        read_cells(path)


def test_nul_character_names_its_line(path):
    path.write_text("path,label\n" + "a.png,cat\n" * 30 + "b.png,d\0g\n")
    with pytest.raises(InputError, match="line 32: a NUL character"):
        read_cells(path)


def test_invalid_files_raise(path, monkeypatch):
    with pytest.raises(InputError, match="is not a file"):
        read_cells(path)
    path.write_bytes(bytes(range(256)))
    with pytest.raises(InputError, match="neither text nor"):
        read_cells(path)
    with pytest.raises(InputError, match="is not a workbook"):
        read_table(path, [], "Runs")
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a", "0" * 10_000)
    with pytest.raises(InputError, match="not a readable workbook"):
        read_cells(path)
    monkeypatch.setattr(tables, "MAX_WORKBOOK_BYTES", 1000)
    with pytest.raises(InputError, match="at most 1,000 bytes when unpacked"):
        read_cells(path)


def test_80_mb_file_is_refused_without_reading_it(path):
    path.write_text("FC\n1\n")
    read_cells(path)  # imports the libraries
    with path.open("ab") as file:
        file.truncate(80_000_000)
    tracemalloc.start()
    with pytest.raises(InputError, match="at most 67,108,864 bytes, got 80,000,000"):
        read_cells(path)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 1e6


@pytest.mark.parametrize(("line", "count", "unit"), [("1\n", 2_000_001, "rows"), ("," * 100 + "\n", 200_001, "cells")])
def test_row_and_cell_limits_apply_before_the_first_row(path, line, count, unit):
    path.write_text("T,FC\n" + "1,2\n" * 3000 + line * count)
    with pytest.raises(InputError, match=f"at most .* {unit}"):
        next(read_rows(path))


def test_written_text_is_never_a_formula(path, tmp_path):
    row = ["=1+1", "@A1", "-x", "#N/A", "a\x01b", -2.5, None]
    write_csv(path, [row])
    assert path.read_bytes() == b"\xef\xbb\xbf'=1+1,'@A1,'-x,#N/A,a\x01b,-2.5,\r\n"
    write_workbook(tmp_path / "table.xlsx", {"first": [row]})
    cells = openpyxl.load_workbook(tmp_path / "table.xlsx")["first"][1][:6]
    assert [cell.value for cell in cells] == [*row[:4], "a\ufffdb", -2.5]
    assert [cell.data_type for cell in cells] == [*"sssss", "n"]
