"""Everything that `rcmodel resilience` computes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rcmodel.io.json_conversion import convert_to_json
from rcmodel.reliability.data import Covariates, PerformanceCurve
from rcmodel.reliability.readers import read_covariates, read_curve
from rcmodel.reliability.regression import Regression, regress_all
from rcmodel.reliability.resilience_metrics import CurveMetrics, curve_metrics
from rcmodel.reliability.results import Forecast, Ranking


@dataclass(frozen=True)
class ResilienceAnalysis:
    """The result of `analyze_resilience`."""

    ranking: Ranking[Regression]
    forecast: Forecast
    metrics: CurveMetrics
    holdout: float
    has_future: bool

    def to_json(self) -> dict[str, Any]:
        best = self.ranking.best
        details = {"model": best.model, "intervals": best.intervals(self.forecast.level), "rebuilt": best.fitted}
        details |= {"held_out": best.held_out(self.holdout), "forecast": self.forecast}
        return self.ranking.to_json(self.holdout) | convert_to_json({"curve": self.metrics, "best": details})


def analyze_resilience(
    data: Any,
    models: Sequence[str] | None = None,
    *,
    stepwise: bool = False,
    degree: int = 2,
    recovered: float = 1.0,
    holdout: float = 0.2,
    level: float = 0.95,
    steps: int | None = None,
    future: Any = None,
    decimal: str | None = None,
) -> ResilienceAnalysis:
    """Rank `models` on a PerformanceCurve, a DataFrame or a file, and forecast as `rcmodel resilience` does.

    `future` is a mapping of covariates or a file of them, which needs only the covariates of the best model.
    """
    if not isinstance(data, PerformanceCurve):
        data = read_curve(data, covariates=None if stepwise else (), decimal=decimal)
    ranking = regress_all(data, models or None, stepwise=stepwise, degree=degree)
    planned: Covariates | None = future
    if not (future is None or hasattr(future, "items")):
        planned = read_covariates(future, ranking.best.covariates or list(data.covariates), decimal=decimal)
    forecast = ranking.best.forecast(steps, covariates=planned, level=level)
    return ResilienceAnalysis(ranking, forecast, curve_metrics(data, recovered), holdout, planned is not None)
