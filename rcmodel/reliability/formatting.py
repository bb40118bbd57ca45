"""Rankings, parameters and forecasts as the text blocks that both commands print."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rcmodel.reliability.results import Forecast

Table = tuple[Sequence[str], list[list[str]]]  # (header, rows)
Block = str | Table
MAX_PRINTED_ROWS = 20
SCORE_TITLES = {
    "log_likelihood": "log-likelihood", "aic": "AIC", "bic": "BIC", "sse": "SSE", "adjusted_r2": "adj. R2",
    "held_out_rmse": "held-out RMSE",
}  # fmt: skip


def format_number(value: float | None, default: str = "-", digit_count: int = 6) -> str:
    """Round to `digit_count` significant digits, without an exponent from 1e-4 to 1e12."""
    return default if value is None or math.isnan(value) else f"{float(f'{value:.{digit_count}g}'):.12g}"


def format_ranking(report: dict[str, Any], text_keys: Sequence[str]) -> Iterator[Block]:
    """Yield the table of a ranking's JSON `report`, with the extra columns `text_keys`, and the skipped models."""
    rows = []
    for rank, fit in enumerate(report["fits"][:MAX_PRINTED_ROWS], 1):
        texts = [fit[key] if isinstance(fit[key], str) else ",".join(fit[key]) or "-" for key in text_keys]
        scores = [
            f"{fit[key]:.2f}" if key in ("log_likelihood", "aic", "bic") else format_number(fit[key])
            for key in SCORE_TITLES
        ]
        rows.append([str(rank), *texts, *scores])
    yield ["rank", *text_keys, *SCORE_TITLES.values()], rows
    if len(report["fits"]) > MAX_PRINTED_ROWS:
        yield f"... and {len(report['fits']) - MAX_PRINTED_ROWS} more, which --json lists"
    labels_by_reason: dict[str, list[str]] = {}
    for label, reason in report["skipped"].items():
        labels_by_reason.setdefault(reason, []).append(label)
    for reason, labels in list(labels_by_reason.items())[:5]:
        yield f"Skipped {labels[0]}{f' and {len(labels) - 1} more' if labels[1:] else ''}: {reason}"


def format_parameters(parameters: dict[str, float], intervals: dict[str, tuple[float, float]], level: float) -> Table:
    rows = [[name, *map(format_number, (value, *intervals[name]))] for name, value in parameters.items()]
    return ["parameter", "estimate", f"{100 * level:g}% from", "to"], rows


def format_forecast(forecast: Forecast, quantity_name: str) -> Table:
    indices = np.unique(np.linspace(0, forecast.times.size - 1, MAX_PRINTED_ROWS).round().astype(int))
    columns = forecast.times, forecast.expected, forecast.lower, forecast.upper
    rows = [[format_number(column[index]) for column in columns] for index in indices]
    return ["time", quantity_name, f"{100 * forecast.level:g}% from", "to"], rows
