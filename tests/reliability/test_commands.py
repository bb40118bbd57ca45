import csv
import json

import numpy as np
import openpyxl
import pandas as pd
import pytest
from PIL import Image

from rcmodel.reliability import analyze_failures, analyze_resilience, fit, fit_all, plot_reliability


@pytest.fixture
def times_file(tmp_path, times):
    np.savetxt(tmp_path / "times.csv", times.times, header="FT", comments="")
    return tmp_path / "times.csv"


@pytest.fixture
def counts_file(tmp_path, counts):
    pd.DataFrame({"FC": counts.counts, **counts.covariates}).to_excel(tmp_path / "counts.xlsx", index=False)
    return tmp_path / "counts.xlsx"


@pytest.fixture
def run_json(cli):
    def run(*arguments):
        outcome = cli("reliability", *arguments, "--json")
        assert outcome.status == 0, outcome.err
        return json.loads(outcome.out)

    return run


def test_failure_times_report_matches_the_library(cli, run_json, times_file, times, tmp_path):
    report = run_json(times_file, "--model", "weibull", "--mission", 5)
    (row,), expected = report["fits"], fit(times, "weibull")
    assert (row["model"], row["covariates"], row["status"]) == ("weibull", [], "interior")
    assert (row["parameters"], row["aic"]) == (expected.parameters, expected.aic)
    assert report["best"]["reliability"] == pytest.approx(expected.reliability(5))
    for name in ("reliability", "intensity", "failures_left"):
        lower, upper = report["best"][f"{name}_interval"]
        assert lower < report["best"][name] < (upper or np.inf)
    text = cli("reliability", times_file, "--mission", 5, "--plot", tmp_path / "fits.png").out
    assert all(part in text for part in ("80 failures", "Trend: growth", "Forecast by", "Probability of no failure"))
    assert Image.open(tmp_path / "fits.png").size == (1560, 960)


def test_options_do_not_change_the_forecast(run_json, counts_file):
    forecasts = [run_json(counts_file, *options)["best"]["forecast"] for options in ([], ["--mission", 3])]
    report = run_json(counts_file, "--search")
    assert report == analyze_failures(counts_file, search=True).to_json()
    assert report["best"]["covariates"]
    assert forecasts == [report["best"]["forecast"]] * 2 == [fit_all(counts_file).best.forecast().to_json()] * 2


def test_each_named_model_has_its_own_forecast(cli, run_json, times_file, times):
    options = "--model", "power-law", "--model", "goel-okumoto"
    for row in run_json(times_file, *options)["fits"]:
        assert row["forecast"] == fit(times, row["model"]).forecast().to_json()
    assert "Each model's own forecast" in cli("reliability", times_file, *options).out


def test_covariates_future_and_allocation_reach_the_fit(cli, run_json, counts_file, counts, tmp_path):
    rows = run_json(counts_file, "--covariates", "F, E", "--steps", 1)["fits"]
    assert [row["covariates"] for row in rows] == [["F", "E"]] * 9
    (future := tmp_path / "future.csv").write_text("E\n1\n4\n")
    options = "--model", "cox-geometric", "--covariates", "E", "--future", future, "--budget", 9, "--cap", "E=2"
    best = run_json(counts_file, *options)["best"]
    expected = fit(counts, "cox-geometric", ["E"]).forecast(covariates={"E": [1, 4]}).expected
    assert (best["forecast"]["expected"], best["most_failures"]["effort"]) == (pytest.approx(expected), {"E": 2})
    outcome = cli("reliability", counts_file, *options, "--failures", 1)
    assert "Least effort: E " in outcome.out
    assert "unused columns: F, C" in outcome.err


def test_all_sheets_are_analyzed_and_exported_as_text(cli, times, counts, tmp_path):
    with pd.ExcelWriter(path := tmp_path / "data.xlsx") as writer:
        pd.DataFrame({"FT": times.times}).to_excel(writer, sheet_name="=1+1", index=False)
        pd.DataFrame({"FT": [2, 1]}).to_excel(writer, sheet_name="unsorted", index=False)
        pd.DataFrame({"FC": counts.counts}).to_excel(writer, sheet_name="counts", index=False)
    options = "reliability", path, "--all-sheets", "--model", "goel-okumoto", "--export"
    outcome = cli(*options, tmp_path / "results.xlsx", "--json")
    sheets = json.loads(outcome.out)["sheets"]
    assert (outcome.status, list(sheets)) == (1, ["=1+1", "unsorted", "counts"])
    assert "time goes backwards" in sheets["unsorted"]["error"] in outcome.err
    expected = fit(times, "goel-okumoto").forecast().expected
    assert sheets["=1+1"]["best"]["forecast"]["expected"] == pytest.approx(expected)

    cell = openpyxl.load_workbook(tmp_path / "results.xlsx")["summary"]["A2"]
    assert (cell.value, cell.data_type) == ("=1+1", "s")
    tables = pd.read_excel(tmp_path / "results.xlsx", None)
    assert tables["forecast"]["expected"][:10].tolist() == pytest.approx(expected)
    assert tables["summary"]["data"].tolist() == list(sheets)

    assert "counts" in cli(*options, tmp_path / "results.csv").out
    rows = csv.DictReader((tmp_path / "results.csv").read_text("utf-8-sig").splitlines())
    values = [float(row["expected"]) for row in rows if (row["table"], row["data"]) == ("forecast", "'=1+1")]
    assert values == pytest.approx(expected)


def test_resilience_report_matches_the_library(cli, counts_file, tmp_path):
    options = "resilience", counts_file, "--performance", "FC"
    report = json.loads(cli(*options, "--stepwise", "--json", "--steps", 3).out)
    assert {row["model"] for row in report["fits"]} == {"linear", "interaction", "polynomial"}
    assert (len(report["best"]["rebuilt"]), len(report["best"]["forecast"]["expected"])) == (25, 3)
    frame = pd.read_excel(counts_file).rename(columns={"FC": "performance"})
    assert report == analyze_resilience(frame, stepwise=True, steps=3).to_json()
    assert "Deepest drop" in cli(*options, "--covariates", "E,F", "--plot", tmp_path / "curve.svg").out
    assert "<svg" in (tmp_path / "curve.svg").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("reliability --model cox", "no model 'cox'"),
        ("reliability --covariates X", "has the columns FC, E, F, C; it needs one named 'X'"),
        ("reliability --covariates E --model weibull", "only Cox models and poisson-regression take covariates"),
        ("reliability --budget 3", "need --covariates"),
        ("reliability --covariates E --budget 3 --cap E", "NAME=NUMBER"),
        ("reliability --target 0.5", "--mission"),
        ("reliability --cap E=1", "--budget"),
        ("reliability --level 95", "level must be in (0, 1)"),
        ("reliability --holdout 1", "holdout must be in (0, 1)"),
        ("reliability --steps 0", "steps must be in"),
        ("reliability --end 30", "failure times only"),
        ("reliability --export results.txt", "must end in .csv or .xlsx"),
        ("reliability --export FILE", "is also an input"),
        ("reliability --plot fits.csv", "must end in an image suffix"),
        ("reliability --all-sheets --sheet x", "apply to one sheet"),
        ("resilience", "--performance"),
        ("resilience --performance FC --model cubic", "no regression 'cubic'"),
    ],
)
def test_invalid_options_name_the_cause(cli, counts_file, options, message):
    outcome = cli(*(counts_file if option == "FILE" else option for option in options.split()), counts_file)
    assert (outcome.status, outcome.out) == (1, "")
    assert message in outcome.err


def test_plot_panels_show_the_first_fit(times):
    result = fit(times, "goel-okumoto")
    panels = {axes.get_title(): axes.lines for axes in plot_reliability([result], mission=5).axes}
    expected = {
        "Cumulative failures": (1, result.mean_value),
        "Failure intensity": (0, result.intensity),
        "Time between failures": (1, lambda t: 1 / result.intensity(t)),
        "Reliability": (0, lambda t: result.reliability(5, t)),
    }
    for title, (index, function) in expected.items():
        x, y = panels[title][index].get_data()
        assert y == pytest.approx(function(x), rel=1e-5), title
    assert panels["Time between failures"][0].get_ydata() == pytest.approx(np.diff(times.times, prepend=0))


def test_second_run_compiles_nothing_and_imports_no_heavy_library(cli, python, times_file):
    cli("reliability", times_file)
    script = """
import sys
from numba.core.event import install_recorder
from rcmodel.cli import app
with install_recorder("numba:compile") as compiled:
    app(["reliability", sys.argv[1]], standalone_mode=False)
heavy = {"torch", "pandas", "matplotlib", "openpyxl", "scipy.stats"}
print(len(compiled.buffer), sorted(heavy & set(sys.modules)))
"""
    assert python("-c", script, times_file).splitlines()[-1] == "0 []"
