"""One model on one data set: its log-likelihood, its gradient and its maximum."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from rckernels.srgm import hazards, kernels, newton
from rckernels.srgm.models import MODELS, Model

Status = Literal["interior", "boundary", "no_finite_mle"]
UNBOUNDED_TOTAL_RATIO = 1e4  # a total beyond this multiple of the failure count is treated as infinite
TIME_FAMILIES, COUNT_FAMILIES = ("nhpp", "gaps"), ("nhpp", "cox", "regression")
_LOG_TIME_FORMS = (hazards.WEIBULL, hazards.DELAYED, hazards.POWER_LAW, hazards.LOGARITHMIC, hazards.PLATEAU)
_NO_COUNTS, _NO_COVARIATES, _NO_SCALING = np.empty(0), np.empty((0, 0)), np.empty((2, 0))


@dataclass(slots=True)
class Maximum:
    status: Status
    log_likelihood: float  # the supremum, if there is no finite maximum
    parameters: dict[str, float] | None
    degenerate_names: tuple[str, ...]  # the parameters that are at a boundary or have no finite estimate
    theta: np.ndarray  # unconstrained coordinates; with no finite maximum, a point that has the limiting curve
    log_scale: float  # see `kernels.evaluate_likelihood`
    limits: tuple[str, ...] = ()  # descriptions of the limiting model at a boundary


class Likelihood:
    """Create one with `of_times` or `of_counts`. Calling it returns the log-likelihood and its gradient."""

    def __init__(
        self,
        model: Model,
        data: kernels.Data,
        end: float,
        constant: float,
        covariates: Iterable[str] = (),
        scaling: np.ndarray = _NO_SCALING,
    ) -> None:
        self.model, self.data, self.end = model, data, end
        self.failure_count: float = data[4].item(0)
        self.shape_count = len(model.shape)
        self.names = model_names = (model.scale, *model.shape)
        if covariates:
            self.names += tuple(f"beta:{name}" if name in model_names else name for name in covariates)
        self.center, self.spread = scaling[0], scaling[1]
        self._constant = constant + self.failure_count * (math.log(self.failure_count) - 1)
        self._span = self.failure_count if model.family == "gaps" else end

    @classmethod
    def of_times(cls, model: str, times: ArrayLike, end: float | None = None) -> "Likelihood":
        """Create the likelihood of sorted failure `times`, observed from 0 to `end` (by default the last of them)."""
        spec = _get_model(model, TIME_FAMILIES, "failure times")
        times = _to_vector(times, "times")
        end = float(times[-1] if end is None else end)
        needs_logs = spec.form in _LOG_TIME_FORMS
        rows, sums = np.empty((2, times.size)), np.empty(3)
        if not (0 < end < math.inf and kernels.prepare_times(times, end, needs_logs, rows, sums)):
            raise ValueError(f"times must be sorted and in [0, end], with end finite and > 0, got end={end}")
        if needs_logs and times[0] == 0:
            raise ValueError(f"{model} has no likelihood for a failure at time 0; measure time from before it")
        return cls(spec, (rows[0], rows[1], _NO_COUNTS, _NO_COVARIATES, sums), end, -times.size * math.log(end))

    @classmethod
    def of_counts(
        cls,
        model: str,
        counts: ArrayLike,
        ends: ArrayLike | None = None,
        covariates: Mapping[str, ArrayLike] | None = None,
    ) -> "Likelihood":
        """Create the likelihood of `counts` in intervals that end at `ends`. Cox models always use 1, 2, ..."""
        spec = _get_model(model, COUNT_FAMILIES, "counts")
        if covariates and spec.family == "nhpp":
            raise ValueError(f"{model} takes no covariates; pass a Cox model or poisson-regression")
        if not (covariates or spec.shape):
            raise ValueError(f"{model} requires at least one covariate")
        counts, covariates = _to_vector(counts, "counts"), covariates or {}
        n, is_discrete = counts.size, spec.family == "cox"
        ends = np.arange(1.0, n + 1) if ends is None or is_discrete else _to_vector(ends, "ends", n)
        end = 1.0 if is_discrete else ends.item(-1)
        columns, scaling = np.empty((n, len(covariates))), np.empty((2, len(covariates)))
        for j, (name, values) in enumerate(covariates.items()):
            columns[:, j] = _to_vector(values, name, n)
        data = (np.empty(n), np.empty(n), counts, columns, np.empty(1))
        constant = kernels.prepare_counts(data, ends, end, spec.is_proportional, scaling)
        if math.isnan(constant):
            raise ValueError("counts must be >= 0 and not all 0, ends > 0 and increasing, and all values finite")
        return cls(spec, data, end, constant, covariates, scaling)

    @property
    def total_name(self) -> str | None:
        """The parameter that is the total number of failures; None for a persistent model."""
        if self.model.is_persistent:
            return None
        return "N" if self.model.family == "gaps" else self.model.scale

    def __call__(self, parameters: Mapping[str, float]) -> tuple[float, dict[str, float]]:
        """Return the log-likelihood at `parameters`, which are inside their open ranges, and its gradient."""
        if set(parameters) != set(self.names):
            raise ValueError(f"{self.model.name} takes {', '.join(self.names)}; got {', '.join(parameters)}")
        values = np.array([parameters[name] for name in self.names], dtype=float)
        with np.errstate(all="ignore"):
            point = self._compute_coordinates(values)
            if not np.isfinite(point).all():
                raise ValueError(f"{dict(parameters)} is outside the open range of {self.model.name}")
            steps = 1e-20 * np.where(values == 0, 1, np.abs(values))  # complex steps give the exact Jacobian
            jacobian = self._compute_coordinates(values[:, None] + 1j * np.diag(steps)).imag / steps
        value, terms = self.evaluate_coordinates(point[1:])
        log_ratio = point[0] - terms[-1, 0]  # of the given scale to the profiled one
        scale_gradient = -self.failure_count * np.expm1(log_ratio)
        gradient = np.array([scale_gradient, *(terms[-3] - scale_gradient * terms[-2])]) @ jacobian
        return float(value + scale_gradient + self.failure_count * log_ratio), self._name_values(gradient)

    def maximise(self) -> Maximum:
        """Optimize from several starts, and classify the result as interior, at a boundary or at infinity."""
        model, theta = self.model, np.empty(len(self.names) - 1)
        leading_zero_count = self.data[2].nonzero()[0].item(0) if model.family == "cox" else 0
        starts, perturbations = _get_starts(model.name, self.data[0].size, leading_zero_count)
        is_unimodal = model.is_proportional and self.shape_count <= 1
        value, is_peak, log_scale = newton.search_maximum(
            model.form, self.data, starts, perturbations, is_unimodal, theta
        )
        value += self._constant
        if is_peak:
            parameters = self._name_values(self.compute_parameters(theta, log_scale))
            return Maximum("interior", value, parameters, (), theta, log_scale)
        return self._classify_limit(value, log_scale, theta)

    def evaluate_coordinates(self, theta: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the log-likelihood at `theta` and the profiled scale, and `kernels.evaluate_likelihood`'s `out`."""
        terms = np.empty((theta.size + 3, theta.size))
        return kernels.evaluate_likelihood(self.model.form, self.data, theta, terms) + self._constant, terms

    def maximize_with_penalty(self, theta: np.ndarray, penalty_direction: np.ndarray) -> tuple[float, float]:
        """Optimize `theta` in place, holding `penalty_direction @ theta`. Return the log-likelihood and log scale."""
        value, _, log_scale = newton.maximize_likelihood(
            self.model.form, self.data, theta, penalty_direction, np.full_like(theta, np.nan)
        )
        return value + self._constant, log_scale

    def compute_log_hazards(self, theta: np.ndarray, starts: ArrayLike, widths: ArrayLike) -> np.ndarray:
        """Return the log baseline hazard of each interval, given in time units or a Cox model's interval indices."""
        starts, widths = np.broadcast_arrays(np.divide(starts, self.end), np.divide(widths, self.end))
        logs = hazards.compute_log_increments(
            self.model.form, theta, self.shape_count, starts.flatten(), widths.flatten()
        )
        return logs.reshape(starts.shape)

    @np.errstate(all="ignore")
    def compute_parameters(self, theta: np.ndarray, log_scale: float) -> np.ndarray:
        """Return the values of `names` at the coordinates `theta` and `log_scale`."""
        offset, beta = 0.0, []
        if theta.size > self.shape_count:
            coefficients = theta[self.shape_count :] / self.spread
            offset, beta = coefficients.dot(self.center), coefficients.tolist()
        # The first shape parameter absorbs the offset of centered covariates; if there is none, the scale does.
        shape = self.model.to_parameters(theta.item(0) - offset, theta.item(self.shape_count - 1), self._span)
        scale = self.failure_count * math.exp(min(log_scale if shape else log_scale - offset, 700))
        return np.array([scale / self.model.scale_unit(shape[0] if shape else 0, self.end), *shape, *beta])

    def is_unbounded(self, theta: np.ndarray, log_scale: float) -> bool:
        """Whether the parameter `total_name` exists and is too large to be distinguished from infinity."""
        log_ratio = theta[0] if self.model.family == "gaps" else log_scale
        return not self.model.is_persistent and log_ratio > math.log(UNBOUNDED_TOTAL_RATIO)

    def _compute_coordinates(self, values: np.ndarray) -> np.ndarray:
        """Invert `compute_parameters`; the log scale is the first element."""
        beta = values[1 + self.shape_count :]
        log_scale = np.log(values[0] * self.model.scale_unit(values[1], self.end) / self.failure_count)
        coordinates = [log_scale, *self.model.to_coordinates(values[1], values[self.shape_count], self._span)]
        coordinates[min(self.shape_count, 1)] += self.center @ beta
        return np.array([*coordinates, *(beta.T * self.spread).T])

    def _name_values(self, values: np.ndarray) -> dict[str, float]:
        return dict(zip(self.names, values.tolist(), strict=True))

    def _classify_limit(self, value: float, log_scale: float, theta: np.ndarray) -> Maximum:
        terms = self.evaluate_coordinates(theta)[1]
        curvatures, directions = np.linalg.eigh(-terms[:-3])
        is_flat = curvatures <= max(curvatures[0], 10 * newton.MIN_CURVATURE * self.failure_count)
        flat_indices = np.flatnonzero(np.linalg.norm(directions[:, is_flat], axis=1) > 0.01).tolist()
        # On a very flat asymptote the optimizer stops before the total reaches UNBOUNDED_TOTAL_RATIO.
        scale_diverges = log_scale > 2 and np.linalg.norm(terms[-2] @ directions[:, is_flat]) > 0.1
        total_name = self.total_name
        if total_name and (self.is_unbounded(theta, log_scale) or (scale_diverges and self.model.family != "gaps")):
            names = (total_name, *(self.names[1 + j] for j in flat_indices if j >= self.shape_count))
            return Maximum("no_finite_mle", value, None, names, theta, log_scale)
        names = tuple(self.names[1 + j] for j in flat_indices)
        boundaries = [(j, 1 if theta[j] > 0 else -1) for j in flat_indices]
        if not all(boundary in self.model.boundaries for boundary in boundaries):
            return Maximum("no_finite_mle", value, None, names, theta, log_scale)
        limit = theta.copy()
        limit[flat_indices] *= math.inf
        parameters = self._name_values(self.compute_parameters(limit, log_scale))
        limits = tuple(self.model.boundaries[boundary] for boundary in boundaries)
        return Maximum("boundary", value, parameters, names, theta, log_scale, limits)


@lru_cache(maxsize=256)
def _get_starts(name: str, row_count: int, leading_zero_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `search_maximum`'s starts, and its perturbations: towards a zero hazard and the second boundaries."""
    model = MODELS[name]
    boundaries = [(0, -1), *(boundary for boundary in model.boundaries if boundary[0])]
    perturbations = [12.0 * sign * (np.arange(len(model.shape)) == coordinate) for coordinate, sign in boundaries]
    return np.array(model.starts(row_count, leading_zero_count), dtype=float), np.array(perturbations)


def _get_model(name: str, families: tuple[str, ...], data_kind: str) -> Model:
    if name not in MODELS or MODELS[name].family not in families:
        choices = ", ".join(model.name for model in MODELS.values() if model.family in families)
        raise ValueError(f"{name!r} is not a model for {data_kind}; choose from {choices}")
    return MODELS[name]


def _to_vector(values: ArrayLike, name: str, size: int | None = None) -> np.ndarray:
    array = np.array(values, dtype=float)  # a copy, so that the kernels are compiled for one array type
    if array.ndim != 1 or array.size == 0 or array.size != (size or array.size):
        raise ValueError(f"{name} must be a vector of {size or 'one or more'} numbers, got shape {array.shape}")
    return array
