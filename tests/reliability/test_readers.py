import openpyxl
import pandas as pd
import pytest

from rcmodel import InputError
from rcmodel.reliability import fit, read_curve, read_failures


@pytest.fixture
def write_table(tmp_path):
    def write(text):
        (tmp_path / "data.csv").write_text(text.replace("|", "\n"), encoding="utf-8")
        return tmp_path / "data.csv"

    return write


@pytest.mark.parametrize(
    "text",
    [
        "FN,IF,FT|1,0.5,0.5|2,1,1.5|3,1233,1234.5",
        "IF|0.5|1|1233",
        "\ufeffRun 7, May||fn ; Ft |1;0,5||2;1,5|3;1.234,5|;",
        "FT\tIF\tnote|0,5\t\ta|1,5\t\t|1 234,5\t\tb",
        'FT|0.5|1.5|"1,234.5"',
    ],
)
def test_time_layouts_give_the_same_times(write_table, text):
    assert read_failures(write_table(text)).times.tolist() == [0.5, 1.5, 1234.5]


@pytest.mark.parametrize(
    "text",
    [
        "T,FC,CFC|1,4,4|2,0,4|3,2,6",
        "CFC|4|4|6",
        "week,FC|a,4|b,0|c,2|Total,6",
        "fc|4.0|0|2e0",
        "T,CFC|0,0|1,4|2,4|3,5|3,6",
    ],
)
def test_count_layouts_give_the_same_counts(write_table, text):
    data = read_failures(write_table(text))
    assert (data.times.tolist(), data.counts.tolist()) == ([1, 2, 3], [4, 0, 2])


def test_named_columns_and_covariates_are_read(write_table):
    path = write_table("week;bugs;FT;Hours;who;Test_Accuracy|2;4;1;\N{MINUS SIGN}0,5;a;1|4;1;2;2;b;0")
    data = read_failures(path, columns={"T": "Week", "FC": "bugs"}, covariates=None)
    assert (data.times.tolist(), data.counts.tolist()) == ([2, 4], [4, 1])
    assert {name: x.tolist() for name, x in data.covariates.items()} == {"FT": [1, 2], "Hours": [-0.5, 2]}
    assert [note.split()[0] for note in data.notes] == ["who", "Test_Accuracy"]
    assert read_curve(path, performance="hours", time="week").performance.tolist() == [-0.5, 2]


def test_an_ambiguous_comma_needs_the_decimal_mark(write_table):
    path = write_table("FN;FT|1;1,250|2;2,500")
    with pytest.raises(InputError, match=r"row 2: FT is '1,250', which reads two ways"):
        read_failures(path)
    assert [read_failures(path, decimal=mark).times[0] for mark in ".,"] == [1250, 1.25]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("title||T,FC|1,2|2,-1", r"row 5 \(-1\): a count is negative"),
        ("T,FC|1,2|2,|3,1", "row 3: FC is empty"),
        ("T,FC|1,2|2,n/a", "row 3: FC is 'n/a'"),
        ("T,FC|1,2|2,NaN", r"row 3 \(nan\)"),
        ("T,FC|days,bugs|1,2", "row 2: T is 'days'"),
        ("T,FC|2,2|1,1", r"row 3 \(1\): time goes backwards"),
        ("T,FC|0,2|1,1", r"row 2 \(0\): an interval has no length"),
        ("T,CFC|1,2|2,1", r"row 3 \(1\): the cumulative count decreases"),
        ("FC,CFC|1,1|2,4", r"row 3 \(2\): the count \(FC\) is not the increase"),
        ("FN,FT|1,1|3,4", r"row 3 \(3\): the failure number"),
        ("IF|1|-4", r"row 3 \(-4\)"),
        ("FT|0,5|1,5", "row 2 has more cells than the header"),
        ("a,b|1,2", "has the columns a, b; it needs either"),
        ("FT,FC|1,2", "it needs either"),
        ("T,FC", "no rows under its header"),
        ("", "is empty"),
    ],
)
def test_errors_name_the_row(write_table, text, message):
    with pytest.raises(InputError, match=message):
        read_failures(write_table(text))


@pytest.mark.parametrize("text", ["FN;IF|1;80|2;1.320|3;2.600", "IF|80|1.320|2.600", 'IF|80|"1,320"|"2,600"'])
def test_three_decimals_among_whole_numbers_need_the_decimal_mark(write_table, text):
    with pytest.raises(InputError, match=r"row 3: IF is '1.320', which reads two ways, as 1.32 or 1320.*--decimal"):
        read_failures(write_table(text))
    ends = [read_failures(write_table(text), decimal=mark).end for mark in ".,"]
    assert ends == pytest.approx([4000, 83.92] if "," in text else [83.92, 4000])


@pytest.mark.parametrize(
    ("text", "times"),
    [
        ("FT|1.320|2.125", [1.32, 2.125]),
        ("FT|0.5|1.320|80", [0.5, 1.32, 80]),
        ("FT|80|1.320|1.000.000", [80, 1320, 1e6]),
        ("FT;hours|80;0,5|1.320;2", [80, 1320]),
    ],
)
def test_other_cells_determine_the_decimal_mark(write_table, text, times):
    assert read_failures(write_table(text)).times.tolist() == times


@pytest.mark.parametrize("decimal", [None, ","])
def test_workbook_numbers_are_never_ambiguous(tmp_path, decimal):
    workbook = openpyxl.Workbook()
    for value in ("FT", 1, 1.125, 80):
        workbook.active.append([value])
    workbook.save(tmp_path / "data.xlsx")
    assert read_failures(tmp_path / "data.xlsx", decimal=decimal).times.tolist() == [1, 1.125, 80]


@pytest.mark.parametrize(
    "text",
    [
        "IF,failed|4,1|9,1|7,1|30,0",
        "IF,Censored|4,0|9,0|7,0|30,1",
        "FN,FT,event|1,4,yes|2,13,yes|3,20,yes|,50,no",
        "FT,Status|4,F|6,S|13,F|20,F|50,S",
        "IF,type|4,1|9,1|7,1|30,0",
        "IF,failure|4,TRUE|5,FALSE|4,TRUE|7,TRUE|30,FALSE",
    ],
)
def test_rows_without_a_failure_extend_the_test(write_table, text):
    for source in (write_table(text), pd.read_csv(write_table(text))):
        data = read_failures(source)
        assert (data.times.tolist(), data.end) == ([4, 13, 20], 50)
        assert "end with no failure" in data.notes[0]


def test_censored_last_gap_gives_the_reference_estimate(write_table):
    gaps = [4, 9, 7, 15, 22, 18, 41, 37, 66, 90, 131]
    result = fit(write_table("IF,failed|" + "".join(f"{gap},1|" for gap in gaps) + "260,0"), "goel-okumoto")
    assert result.parameters == pytest.approx({"a": 11.0618, "b": 0.00741121}, rel=1e-5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("IF,Ausfall|4,1|9,1|30,0", "only the last row differs in the column 'Ausfall'"),
        ("IF,failed|4,1|9,1|30,", "row 4: failed must be 1 or 0, got ''"),
        ("IF,failed|4,0|9,0", "marks no row as a failure"),
    ],
)
def test_ambiguous_indicators_name_the_cause(write_table, text, message):
    with pytest.raises(InputError, match=message):
        read_failures(write_table(text))


@pytest.mark.parametrize("text", ["IF,failure|4,1|9,2|7,3", "IF,type|4,1|9,0|7,1", "IF,status|4,open|9,open|7,closed"])
def test_other_columns_are_not_indicators(write_table, text):
    data = read_failures(write_table(text))
    assert (len(data), data.notes[0].startswith("unused columns")) == (3, True)


def test_unused_covariate_columns_are_noted(write_table):
    path = write_table("T,FC,E,F|1,2,3,4|2,1,5,5")
    assert read_failures(path).notes == ["unused columns: E, F; --covariates or --search uses covariates"]
    assert read_failures(path, covariates=["E"]).notes[0].startswith("unused columns: F;")
    assert read_failures(path, covariates=None).notes == []
