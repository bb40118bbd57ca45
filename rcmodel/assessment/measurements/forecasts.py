"""The forecasts of `rcmodel reliability` and `rcmodel resilience` for the recorded intervals."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rcmodel import reliability
from rcmodel.assessment.measurements.reliability_study import FailureRecord
from rcmodel.errors import InputError

# Beyond these, the report says that the study is too small, and shows no forecast or no regression.
MAX_INTERVAL_WIDTH = 0.25  # of the forecast's 95% interval, as a fraction of the images that it is for
MIN_INTERVAL_IMAGE_COUNT = 30  # a margin of 18 points on each interval's accuracy


@dataclass(frozen=True)
class Forecasts:
    """The values are parts of those commands' JSON."""

    fits: list[dict[str, Any]] = field(default_factory=list)  # of the attacked intervals, in the command's order
    fitted: list[float] = field(default_factory=list)  # cumulative failures of the forecast's model
    forecast: dict[str, Any] | None = None
    trend: str | None = None
    regressions: list[dict[str, Any]] = field(default_factory=list)  # of the accuracy
    regression_curve: list[float] = field(default_factory=list)  # of the best regression
    held_out_predictions: list[float] = field(default_factory=list)  # its last intervals, from a fit without them
    notes: list[str] = field(default_factory=list)


class ForecastTotal(NamedTuple):
    """The failures among the next `image_count` images, of which each can fail at most once."""

    image_count: int
    expected: float
    lower: float
    upper: float

    @classmethod
    def from_forecast(cls, forecast: dict[str, Any], record: FailureRecord) -> "ForecastTotal":
        image_count = round(forecast["times"][-1] - record.attacked_ends[-1])
        counts = (forecast[name][-1] for name in ("expected", "lower", "upper"))  # None is an infinite count
        return cls(image_count, *(image_count if count is None else min(count, image_count) for count in counts))

    @property
    def is_informative(self) -> bool:
        return self.upper - self.lower <= MAX_INTERVAL_WIDTH * self.image_count


def fit_forecasts(record: FailureRecord) -> Forecasts:
    values: dict[str, Any] = {"notes": []}
    for name, fit in (("reliability", _fit_failure_counts), ("resilience", _fit_accuracy)):
        try:
            values |= fit(record)
        except InputError as error:
            values["notes"].append(f"No {name} model was fitted: {error}.")
    return Forecasts(**values)


def _fit_failure_counts(record: FailureRecord) -> dict[str, Any]:
    """A fit that included the clean intervals would extrapolate the attack's onset as a rising trend."""
    counts = reliability.FailureCounts(record.attacked_counts, record.attacked_ends)
    analysis = reliability.analyze_failures(counts).to_json()
    best = analysis["best"]
    return {
        "fits": analysis["fits"],
        "fitted": best.get("fitted") or [],
        "forecast": best.get("forecast"),
        "trend": analysis["trend"]["verdict"],
    }


def _fit_accuracy(record: FailureRecord) -> dict[str, Any]:
    curve = reliability.PerformanceCurve(record.accuracy, record.ends, record.covariates)
    analysis = reliability.analyze_resilience(curve, stepwise=True).to_json()
    best = analysis["best"]
    return {
        "regressions": analysis["fits"],
        "regression_curve": best["rebuilt"],
        "held_out_predictions": best["held_out"]["predicted"] if best["held_out"] else [],
    }
