"""Export of failure analyses to CSV and XLSX."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rcmodel.errors import InputError
from rcmodel.io.files import PathLike
from rcmodel.io.table_writers import write_csv, write_workbook
from rcmodel.reliability.failure_analysis import FailureAnalysis, Prediction
from rcmodel.reliability.formatting import SCORE_TITLES

TABLE_NAMES = ("summary", "forecast", "models", "parameters", "fitted")
MAX_FITTED_ROWS = 10_000  # for each model; longer data are sampled evenly

Record = dict[str, Any]


def check_export_path(path: PathLike) -> None:
    if Path(path).suffix.lower() not in (".csv", ".xlsx"):
        raise InputError(f"the export path must end in .csv or .xlsx, got {path}")


def export_analyses(analyses: Mapping[str, FailureAnalysis | InputError], path: PathLike) -> None:
    """Write `analyses`, keyed by data set name: a sheet for each table in XLSX, or a `table` column in CSV."""
    check_export_path(path)
    tables: dict[str, list[Record]] = {name: [] for name in TABLE_NAMES}
    for data_name, analysis in analyses.items():
        for name, record in _list_records(analysis):
            tables[name].append({"data": data_name} | record)
    if Path(path).suffix.lower() == ".csv":
        write_csv(path, _to_rows([{"table": name} | record for name, table in tables.items() for record in table]))
    else:
        write_workbook(path, {name: _to_rows(table) for name, table in tables.items()})


def _list_records(analysis: FailureAnalysis | InputError) -> Iterator[tuple[str, Record]]:
    """Yield (table name, record) pairs."""
    if isinstance(analysis, InputError):
        yield "summary", {"error": str(analysis)}
        return
    data, trend = analysis.data, analysis.trend
    overview = {"failures": data.cumulative[-1], "end": data.end, "trend": trend.verdict, "laplace": trend.laplace}
    predictions = [("selected", analysis.prediction)] if analysis.prediction else []
    if len(analysis.model_predictions) > 1:
        predictions += [("single model", prediction) for prediction in analysis.model_predictions]
    if not predictions:
        yield "summary", overview | {"error": analysis.ranking.best.explanation}
    indices = np.unique(np.linspace(0, len(data) - 1, MAX_FITTED_ROWS).round().astype(int))
    for kind, prediction in predictions:
        key, forecast = {"model": prediction.fit.label, "prediction": kind}, prediction.forecast
        yield "summary", key | overview | _summarize_prediction(analysis, prediction)
        names = ("expected", "lower", "upper", "mean_lower", "mean_upper")
        for index, time in enumerate(forecast.times):
            yield "forecast", key | {"time": time} | {name: getattr(forecast, name)[index] for name in names}
        for index in indices:
            values = {"observed": data.cumulative[index], "expected": prediction.fit.fitted[index]}
            yield "fitted", key | {"time": data.times[index]} | values | {"laplace": trend.running_laplace[index]}
    described_labels = {analysis.ranking.best.label, *(prediction.fit.label for _, prediction in predictions)}
    for rank, fit in enumerate(analysis.ranking, 1):
        row = fit.to_json(analysis.holdout)
        scores = {name: row[name] for name in ("status", *SCORE_TITLES, "held_out_psse", "dispersion")}
        yield "models", {"model": fit.label, "rank": rank} | scores
        intervals = fit.intervals(analysis.level) if fit.label in described_labels else None
        for name, value in (fit.parameters or {}).items():
            lower, upper = intervals[name] if intervals else (None, None)
            yield "parameters", {"model": fit.label, "parameter": name, "value": value, "lower": lower, "upper": upper}


def _summarize_prediction(analysis: FailureAnalysis, prediction: Prediction) -> Record:
    record: Record = {"shows_growth": prediction.shows_growth, "level": analysis.level}
    estimates = {"failures_left": prediction.failures_left, "intensity": prediction.intensity}
    if prediction.reliability:
        record |= {"mission": analysis.mission, "target": analysis.target, "time_to_target": prediction.time_to_target}
        estimates["reliability"] = prediction.reliability
    for name, estimate in estimates.items():
        values = (estimate.value, estimate.lower, estimate.upper) if estimate else (None,) * 3
        record |= dict(zip((name, f"{name}_lower", f"{name}_upper"), values, strict=True))
    return record | {"alternatives": "; ".join(prediction.forecast.alternatives), "notes": "; ".join(analysis.notes)}


def _to_rows(records: list[Record]) -> list[list[object]]:
    header: list[Any] = list(dict.fromkeys(name for record in records for name in record))
    return [header, *([_to_cell(record.get(name)) for name in header] for record in records)]


def _to_cell(value: object) -> object:
    """A spreadsheet has no infinity or NaN."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None if math.isnan(value) else "unbounded"
    return value
