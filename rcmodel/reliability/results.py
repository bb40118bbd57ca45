"""Result types and statistics that reliability models and regressions share."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from rcmodel.errors import InputError
from rcmodel.io.json_conversion import convert_fields_to_json


@dataclass(frozen=True, eq=False)
class Result:
    def to_json(self) -> dict[str, Any]:
        return convert_fields_to_json(self)


@dataclass(frozen=True)
class Estimate(Result):
    """A value and the bounds of its interval."""

    value: float
    lower: float
    upper: float


@dataclass(frozen=True, eq=False)
class Forecast(Result):
    """The cumulative failures since the end of the data, or the performance, at each of `times`."""

    times: np.ndarray
    expected: np.ndarray
    mean_lower: np.ndarray  # the confidence interval of `expected`
    mean_upper: np.ndarray
    lower: np.ndarray  # the prediction interval of the outcome
    upper: np.ndarray
    level: float
    model: str  # the label of the fit that gives `expected`
    alternatives: tuple[str, ...] = ()  # the labels of the other fits that the intervals include


@dataclass(frozen=True, eq=False)
class HeldOut(Result):
    """The last rows, and their prediction by a fit to the others: counts, failure numbers, or the performance."""

    observed: np.ndarray
    predicted: np.ndarray
    rmse: float
    psse: float  # the sum of squared errors; for counts, of the cumulative count

    @classmethod
    def from_values(cls, observed: np.ndarray, predicted: np.ndarray, *, accumulate: bool = False) -> "HeldOut":
        errors = observed - predicted
        psse_errors = errors.cumsum() if accumulate else errors
        with np.errstate(over="ignore"):
            return cls(observed, predicted, math.sqrt(errors @ errors / errors.size), float(psse_errors @ psse_errors))


def get_held_out_errors(held_out: HeldOut | None) -> dict[str, float | None]:
    return {"held_out_rmse": held_out.rmse if held_out else None, "held_out_psse": held_out.psse if held_out else None}


class Rankable(Protocol):
    @property
    def aic(self) -> float: ...

    def to_json(self, holdout: float = ...) -> dict[str, Any]: ...


@dataclass(frozen=True, eq=False)
class Ranking[FitType: Rankable]:
    """Fits in order of increasing AIC, the selected one, and the reason for each model that was skipped."""

    fits: list[FitType]
    best: FitType
    skipped: dict[str, str]

    def __iter__(self) -> Iterator[FitType]:
        return iter(self.fits)

    def __len__(self) -> int:
        return len(self.fits)

    def to_json(self, holdout: float = 0.2) -> dict[str, Any]:
        return {"fits": [fit.to_json(holdout) for fit in self.fits], "skipped": self.skipped}


def sort_by_aic[FitType: Rankable](fits: list[FitType], skipped: dict[str, str]) -> list[FitType]:
    """Sort `fits`, or raise the reasons in `skipped` if there is none."""
    if not fits:
        raise InputError("; ".join(list(dict.fromkeys(skipped.values()))[:3]) or "models must not be empty")
    min_aic = min(fit.aic for fit in fits)
    return sorted(fits, key=lambda fit: round(fit.aic - min_aic, 4))  # equivalent models keep their order


def count_training_rows(row_count: int, holdout: float) -> int:
    if not 0 < holdout < 1:
        raise InputError(f"holdout must be in (0, 1), got {holdout}")
    return row_count - max(1, round(row_count * holdout))


def compute_adjusted_r2(observed: np.ndarray, sse: float, term_count: int) -> float:
    variance = observed.var(ddof=1) if observed.size > term_count else 0
    return float(1 - sse / (observed.size - term_count) / variance) if variance else math.nan


def compute_critical_value(level: float, degrees_of_freedom: float = math.inf) -> float:
    """Return the two-sided quantile of Student's t distribution for the confidence `level`."""
    from scipy.special import stdtrit

    if not 0 < level < 1:
        raise InputError(f"level must be in (0, 1), such as 0.95, got {level}")
    return float(stdtrit(min(degrees_of_freedom, 1e9), (1 + level) / 2))
