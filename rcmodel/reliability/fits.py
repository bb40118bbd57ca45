"""The interface of a fitted reliability model: scores, forecasts with intervals, and the held-out error."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from rckernels.srgm import Status
from rckernels.srgm.likelihood import UNBOUNDED_TOTAL_RATIO
from rcmodel.errors import InputError
from rcmodel.io.json_conversion import convert_to_json
from rcmodel.reliability.data import (
    MAX_STEP_COUNT,
    Columns,
    Covariates,
    FailureCounts,
    Failures,
    create_future_covariates,
    select_covariates,
    slice_covariates,
)
from rcmodel.reliability.model_uncertainty import Dispersion, compute_qaic, compute_radii
from rcmodel.reliability.profile_likelihood import Function, Point
from rcmodel.reliability.results import (
    Estimate,
    Forecast,
    HeldOut,
    compute_adjusted_r2,
    count_training_rows,
    get_held_out_errors,
)
from rcmodel.reliability.trends import bin_times

Quantity = Callable[["Fit", Point], np.ndarray]  # proportional to the model's scale parameter
SEARCH_GRID = np.append(0, np.geomspace(1e-9, 1e9, 721))  # future times that bracket a root, in units of `data.end`
INSTANT = 1e-12  # the duration over which an intensity is computed, in units of `data.end`


def format_label(model: str, covariates: tuple[str, ...]) -> str:
    return model + (f" ({', '.join(covariates)})" if covariates else "")


def to_durations(values: ArrayLike, name: str) -> np.ndarray:
    array = np.asarray(values, dtype=float)
    if not ((array >= 0) & (array < math.inf)).all():
        raise InputError(f"{name} must be finite and >= 0, got {array}")
    return array


class Fit(ABC):
    """A model at its maximum likelihood. Everything but the maximum is computed on demand.

    In each method, `covariates` has a list (one value for each future interval) or a constant for each covariate.
    By default they stay at their means over the last fifth of the rows.
    """

    status: Status
    parameters: dict[str, float] | None
    log_likelihood: float
    term_count: int
    point: Point  # the maximum
    competitors: tuple["Fit", ...] = ()  # other fits to the same data, which the intervals of predictions include
    recent_fit: "Fit | None" = None  # a fit to the last rows, which they also include

    def __init__(self, data: Failures, model: str, covariates: tuple[str, ...] = ()) -> None:
        self.data, self.model, self.covariates = data, model, covariates
        self._columns = select_covariates(data.covariates, covariates) if covariates else {}

    def __repr__(self) -> str:
        return f"<{self.label}: {self.status}, AIC {self.aic:.2f}, {self.parameters}>"

    def with_competitors(self, fits: Iterable["Fit"], recent_fit: "Fit | None" = None) -> Self:
        """Return a copy with these `competitors` and this `recent_fit`."""
        result = copy.copy(self)
        result.competitors, result.recent_fit = tuple(fits), recent_fit
        return result

    @property
    def label(self) -> str:
        return format_label(self.model, self.covariates)

    @property
    def aic(self) -> float:
        return compute_qaic(self)

    @property
    def bic(self) -> float:
        return math.log(len(self.data)) * self.term_count - 2 * self.log_likelihood

    @property
    def is_unbounded(self) -> bool:
        """Whether the fit is the limit of a finite model as its total number of failures tends to infinity."""
        return False

    @property
    def can_forecast(self) -> bool:
        return True

    @property
    @abstractmethod
    def explanation(self) -> str | None:
        """The reason why `status` is not "interior"."""

    @property
    @abstractmethod
    def fitted(self) -> np.ndarray:
        """The expected cumulative failures at each of `data.times`."""

    @abstractmethod
    def intervals(self, level: float = 0.95) -> dict[str, tuple[float, float]] | None:
        """Return profile-likelihood intervals of the parameters, widened for overdispersion."""

    @property
    def failures_left(self) -> float:
        """The expected number of failures not yet found, according to this model."""
        self._require_curve()
        return math.inf if self.is_unbounded else self._predict_failures_left(self.point)

    @cached_property
    def sse(self) -> float:
        """The sum of squared errors of the cumulative failures."""
        return float(np.square(self.fitted - self.data.cumulative).sum())

    @property
    def adjusted_r2(self) -> float:
        return compute_adjusted_r2(self.data.cumulative, self.sse, self.term_count)

    @property
    def dispersion(self) -> float:
        """Pearson's chi-squared per degree of freedom, which is near 1 if the failures have Poisson variance."""
        return self.pearson_dispersion.value

    @cached_property
    def pearson_dispersion(self) -> Dispersion:
        compensator, failure_count = self._compute_compensator(), self.data.cumulative[-1]
        if isinstance(self.data, FailureCounts):
            observed, expected = self.data.counts, np.diff(compensator, prepend=0)
        else:
            observed = bin_times(compensator, failure_count)
            expected = np.full(observed.size, failure_count / observed.size)
        degrees_of_freedom = observed.size - self.term_count
        statistic = (np.square(observed - expected) / np.maximum(expected, 1e-12 * failure_count)).sum()
        value = float(statistic / degrees_of_freedom) if degrees_of_freedom > 0 else math.nan
        return Dispersion(value, degrees_of_freedom)

    @cached_property
    def default_step(self) -> float:
        """The median interval of counts, or a fortieth of the duration of failure times."""
        return float(np.median(self.data.widths)) if isinstance(self.data, FailureCounts) else self.data.end / 40

    def forecast(
        self,
        steps: int | None = None,
        *,
        step: float | None = None,
        covariates: Covariates | None = None,
        level: float = 0.95,
    ) -> Forecast:
        """Predict the cumulative failures in `steps` (10) future intervals of length `step` (`default_step`)."""
        if step is not None and not 0 < step < math.inf:
            raise InputError(f"step must be finite and > 0, got {step}")
        if step is not None and self.covariates and covariates is not None:
            raise InputError("step must be omitted with future covariates, which have one row for each interval")
        steps, future = self._create_future(steps, covariates)
        offsets = (step or self.default_step) * np.arange(1, steps + 1)
        expected, bounds = self._estimate(lambda fit, point: fit._predict_failures(point, offsets, future), level)
        alternatives = tuple(fit.label for fit, _ in self._compute_radii(level)[1:])
        mean_lower, mean_upper, lower, upper = bounds
        times = self.data.end + offsets
        return Forecast(times, expected, mean_lower, mean_upper, lower, upper, level, self.label, alternatives)

    def predict_failures(self, offsets: ArrayLike, *, covariates: Covariates | None = None) -> np.ndarray:
        """Return the expected failures between the end of the data and each of `offsets` later."""
        future = self._create_future(None, covariates)[1]
        return self._predict_failures(self.point, to_durations(offsets, "offsets"), future)

    def estimate_intensity(self, *, covariates: Covariates | None = None, level: float = 0.95) -> Estimate:
        """Estimate the failures per unit of time just after the end of the data."""
        instant = INSTANT * self.data.end
        hazard, bounds = self._estimate_hazard(np.array([instant]), covariates, level)
        return Estimate(*(values.item() / instant for values in (hazard, bounds[0], bounds[1])))

    def estimate_reliability(
        self, mission: float, *, covariates: Covariates | None = None, level: float = 0.95
    ) -> Estimate:
        """Estimate the probability of no failure for the time `mission` after the end of the data."""
        hazard, bounds = self._estimate_hazard(to_durations(mission, "mission").reshape(1), covariates, level)
        return Estimate(*(math.exp(-values.item()) for values in (hazard, bounds[1], bounds[0])))

    def estimate_failures_left(self, level: float = 0.95) -> Estimate:
        """Return `failures_left` with a prediction interval, which is unbounded unless the data rule that out."""
        failures_left = self.failures_left
        _, bounds = self._estimate(lambda fit, point: np.array([fit._predict_failures_left(point)]), level)
        lower, upper = np.where(bounds[2:, 0] < UNBOUNDED_TOTAL_RATIO * self.data.cumulative[-1], bounds[2:, 0], np.inf)
        return Estimate(failures_left, float(lower), float(upper))

    def time_to_failures(self, count: int = 1, *, covariates: Covariates | None = None) -> np.ndarray:
        """Return the time from the end of the data to each of the next `count` failures; inf if it is not expected."""
        if not 1 <= count <= MAX_STEP_COUNT:
            raise InputError(f"count must be in [1, {MAX_STEP_COUNT:,}], got {count}")
        return self._predict_failure_times(count, self._create_future(None, covariates)[1])

    def time_to_reliability(self, target: float, mission: float, *, covariates: Covariates | None = None) -> float:
        """Return the further test time after which R(`mission`) stays at or above `target`; inf if it never does."""
        from scipy.optimize import brentq

        if not 0 < target < 1:
            raise InputError(f"target must be in (0, 1), got {target}")
        future, duration, end = (
            self._create_future(None, covariates)[1],
            to_durations(mission, "mission"),
            self.data.end,
        )

        def compute_margin(delays: ArrayLike) -> np.ndarray:
            return np.exp(-self._predict_hazard(self.point, np.asarray(delays), duration, future)) - target

        # A limiting fit has a huge but finite total, whose exhaustion in the far future is an artifact.
        current, later, far = self._predict_hazard(self.point, end * np.array([0, 1, 9]), duration, future)
        if self.is_unbounded and later >= current * (1 - 1e-6):
            return 0.0 if math.exp(-far) >= target else math.inf
        delays = end * SEARCH_GRID
        # An S-shaped model can reach the target and fall below it again, so bracket the last crossing.
        index = np.flatnonzero(compute_margin(delays) < 0).max(initial=-1)
        if not 0 <= index < delays.size - 1:
            return 0.0 if index < 0 else math.inf
        return brentq(compute_margin, delays[index], delays[index + 1], xtol=1e-15 * end)

    def held_out(self, holdout: float = 0.2) -> HeldOut | None:
        """Refit without the last fraction `holdout` of the rows and predict them; None if that fit cannot forecast."""
        data, row_count = self.data, count_training_rows(len(self.data), holdout)
        try:
            refit = type(self)(data.truncate(row_count), self.model, self.covariates)
            refit._require_curve()
        except InputError:
            return None
        future = slice_covariates(self._columns, slice(row_count, None))
        predicted = refit._predict_rows(data.times[row_count:] - refit.data.end, future)
        if isinstance(data, FailureCounts):
            return HeldOut.from_values(data.counts[row_count:], np.diff(predicted, prepend=0), accumulate=True)
        return HeldOut.from_values(data.cumulative[row_count:], row_count + predicted)

    def to_json(self, holdout: float = 0.2) -> dict[str, Any]:
        names = ("model", "covariates", "status", "parameters", "log_likelihood", "aic", "bic", "sse", "adjusted_r2")
        values = {name: getattr(self, name) for name in (*names, "dispersion", "explanation")}
        return convert_to_json(values | get_held_out_errors(self.held_out(holdout)))

    @abstractmethod
    def _predict_failures(self, point: Point, offsets: np.ndarray, future: Columns) -> np.ndarray:
        """Return `predict_failures` at `point`."""

    @abstractmethod
    def _compute_bounds(self, function: Function, radius: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the range of `function`, which is proportional to the scale, over the likelihood region."""

    def _predict_rows(self, offsets: np.ndarray, future: Columns) -> np.ndarray:
        """Return `_predict_failures` at the maximum, where each of `offsets` ends one row of data."""
        return self._predict_failures(self.point, offsets, future)

    def _predict_hazard(self, point: Point, delays: np.ndarray, durations: np.ndarray, future: Columns) -> np.ndarray:
        """Return -log R of missions that start `delays` after the end of the data."""
        before, after = (self._predict_failures(point, offsets, future) for offsets in (delays, delays + durations))
        return after - before

    def _predict_failures_left(self, point: Point) -> float:
        return math.inf

    def _predict_failure_times(self, count: int, future: Columns) -> np.ndarray:
        """Return the offsets at which the expected failures reach 1, 2, ... `count`."""
        from scipy.optimize.elementwise import find_root

        def compute_excess(offsets: np.ndarray, targets: ArrayLike) -> np.ndarray:
            return self._predict_failures(self.point, offsets, future) - targets

        grid, targets = self.data.end * SEARCH_GRID, np.arange(1.0, count + 1)
        indices = np.searchsorted(compute_excess(grid, 0), targets).clip(1, grid.size - 1)
        roots = find_root(compute_excess, (grid[indices - 1], grid[indices]), args=(targets,))
        return np.where(roots.success, roots.x, math.inf)

    def _compute_compensator(self) -> np.ndarray:
        """Return the integrated intensity at each of `data.times`."""
        return self.fitted

    def _compute_radii(self, level: float) -> list[tuple["Fit", float]]:
        radii = compute_radii([self, *self.competitors], level)
        return [*radii, (self.recent_fit, radii[0][1])] if self.recent_fit else radii

    def _estimate(self, quantity: Quantity, level: float) -> tuple[np.ndarray, np.ndarray]:
        """Return `quantity` at the maximum, and four rows: its confidence bounds and a count's prediction bounds.

        Each interval is the union of the intervals of this fit and of the `competitors` that the data do not reject.
        """
        bounds = []
        for fit, radius in self._compute_radii(level):
            lower, upper = fit._compute_bounds(partial(quantity, fit), radius)
            # On the square-root scale, a Poisson count has the standard deviation 1/2 at any mean.
            root, noise = np.sqrt(quantity(fit, fit.point)), radius / 2
            with np.errstate(invalid="ignore", over="ignore"):
                # This is root - hypot(root - sqrt(lower), noise), which would cancel for a huge `root`.
                distance = root - np.sqrt(lower)
                low_root = np.sqrt(lower) - noise**2 / (np.hypot(distance, noise) + distance)
                high_root = root + np.hypot(np.sqrt(upper) - root, noise)
                bounds.append([lower, upper, np.floor(np.maximum(low_root, 0) ** 2), np.ceil(high_root**2)])
        stacked = np.nan_to_num(bounds, nan=np.inf, posinf=np.inf)  # NaN is inf - inf, from a model with no total
        return quantity(self, self.point), np.where([[True], [False]] * 2, stacked.min(axis=0), stacked.max(axis=0))

    def _estimate_hazard(
        self, durations: np.ndarray, covariates: Covariates | None, level: float
    ) -> tuple[np.ndarray, np.ndarray]:
        future = self._create_future(None, covariates)[1]
        return self._estimate(lambda fit, point: fit._predict_hazard(point, np.zeros(1), durations, future), level)

    def _create_future(self, steps: int | None, covariates: Covariates | None) -> tuple[int, Columns]:
        self._require_curve()
        past = {name: column for fit in (self, *self.competitors) for name, column in fit._columns.items()}
        return create_future_covariates(past, self.covariates, steps, covariates)

    def _require_curve(self) -> None:
        if not self.can_forecast:
            raise InputError(f"{self.label} gives no forecast. {self.explanation}")

    def _check_term_count(self) -> None:
        if self.term_count > self.data.distinct_time_count:
            raise InputError(
                f"{self.label} has more terms ({self.term_count}) than the data have rows at distinct times "
                f"({self.data.distinct_time_count}); add rows, or choose a smaller model"
            )


class TimeFit(Fit):
    """A model in continuous time. Times are in the data's units, and may be arrays."""

    @abstractmethod
    def mean_value(self, t: ArrayLike) -> np.ndarray:
        """m(t): the expected failures from the start of the test until `t`."""

    @abstractmethod
    def intensity(self, t: ArrayLike) -> np.ndarray:
        """The derivative of m(t)."""

    def reliability(self, t: ArrayLike, t0: ArrayLike | None = None) -> np.ndarray:
        """R(t | t0): the probability of no failure for the time `t` after `t0`, by default the end of the data."""
        self._require_curve()
        starts = to_durations(self.data.end if t0 is None else t0, "t0")
        return np.exp(-self._compute_hazard(self.point, starts, to_durations(t, "t")))

    @cached_property
    def fitted(self) -> np.ndarray:
        return self.mean_value(self.data.times)

    @abstractmethod
    def _compute_hazard(self, point: Point, starts: ArrayLike, durations: ArrayLike) -> np.ndarray:
        """Return -log R(`durations` | `starts`)."""

    def _predict_failures(self, point: Point, offsets: np.ndarray, future: Columns) -> np.ndarray:
        return self._compute_hazard(point, self.data.end, offsets)

    def _predict_hazard(self, point: Point, delays: np.ndarray, durations: np.ndarray, future: Columns) -> np.ndarray:
        return self._compute_hazard(point, self.data.end + delays, durations)
