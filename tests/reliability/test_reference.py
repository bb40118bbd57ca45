"""The real data sets, and fits to them that were computed independently."""

import json
from functools import cache

import pytest

from rcmodel import InputError
from rcmodel.io.tables import read_sheet_names
from rcmodel.reliability import fit, fit_all, read_failures, trend

read_cached = cache(read_failures)


def test_fits_match_the_reference(shared):
    rows = json.loads((shared / "reliability/reference_fits.json").read_text())
    assert len(rows) == 166
    for row in rows:
        data = read_cached(shared / "reliability" / row["file"], row["sheet"], covariates=tuple(row["covariates"]))
        result = fit(data, row["model"])
        assert result.status == row["status"], row
        assert (result.log_likelihood, result.aic) == pytest.approx((row["log_likelihood"], row["aic"]), abs=1e-6), row
        if row["parameters"] is None:
            assert result.parameters is None, row
        else:
            assert result.parameters == pytest.approx(row["parameters"], rel=1e-5), row
            assert result.likelihood(row["parameters"])[0] == pytest.approx(row["log_likelihood"], abs=1e-6), row


def test_every_sheet_fits_every_model(shared):
    workbooks = sorted((shared / "reliability").glob("*.xlsx"))
    sheets = [(workbook, sheet) for workbook in workbooks for sheet in read_sheet_names(workbook) if sheet != "DATA13"]
    assert len(sheets) == 42
    for workbook, sheet in sheets:
        ranking = fit_all(read_cached(workbook, sheet, covariates=()))
        assert not ranking.skipped
        assert all(result.can_forecast for result in ranking), sheet


def test_attacked_classifier_is_forecast_to_keep_failing(shared):
    path = shared / "reliability/FailureCountDatasets.xlsx"
    for sheet in read_sheet_names(path):
        data = read_cached(path, sheet, covariates=())
        best = fit_all(data.truncate(23)).best
        forecast, outcome = best.forecast(), data.counts[23:].sum()
        assert best.failures_left == float("inf"), sheet
        assert forecast.lower[-1] <= outcome <= forecast.upper[-1], sheet
        assert 0.2 < forecast.expected[-1] / outcome < 5, sheet


def test_decreasing_times_name_both_rows(shared):
    with pytest.raises(InputError, match=r"row 59 \(29.02\), row 69 \(38.202\): time goes backwards"):
        read_failures(shared / "reliability/example_failure_data_sets.xlsx", "DATA13")


def test_csv_files_give_the_published_trend_and_best_model(shared):
    assert trend(read_failures(shared / "reliability/sys1.csv")).laplace == pytest.approx(-9.10666, abs=1e-5)
    best = fit_all(shared / "reliability/ds1.csv", search=True).best
    assert (best.model, best.covariates) == ("cox-negative-binomial-2", ("F",))
