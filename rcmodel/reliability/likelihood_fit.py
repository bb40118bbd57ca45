"""The base of the fits that the compiled likelihoods of `rckernels.srgm` maximize."""

import math

import numpy as np

from rckernels.srgm import Likelihood, Maximum
from rcmodel.errors import InputError
from rcmodel.reliability.collinearity import find_redundant_columns
from rcmodel.reliability.data import FailureCounts, Failures
from rcmodel.reliability.fits import Fit
from rcmodel.reliability.model_uncertainty import compute_radii
from rcmodel.reliability.profile_likelihood import Function, LikelihoodRegion, Point, add_relative_error

MAX_GROUP_COUNT = 500


class LikelihoodFit(Fit):
    def __init__(self, data: Failures, model: str, covariates: tuple[str, ...] = ()) -> None:
        super().__init__(data, model, covariates)
        try:
            if isinstance(data, FailureCounts):
                self.likelihood = Likelihood.of_counts(model, data.counts, data.times, self._columns)
            else:
                self.likelihood = Likelihood.of_times(model, data.times, data.end)
        except ValueError as error:
            raise InputError(str(error)) from None
        self.term_count = len(self.likelihood.names)
        self._check_term_count()
        may_be_collinear = isinstance(data, FailureCounts) and not data.has_full_rank
        if may_be_collinear and (causes := find_redundant_columns(self._columns)):
            raise InputError(f"{'; '.join(causes.values())}; remove {', '.join(causes)} from the covariates")
        self.maximum = maximum = self.likelihood.maximise()
        self.status, self.parameters, self.log_likelihood = maximum.status, maximum.parameters, maximum.log_likelihood
        self.point = Point(maximum.theta, maximum.log_scale)
        self._regions: dict[float, LikelihoodRegion] = {}  # by radius

    @property
    def is_unbounded(self) -> bool:
        return self.parameters is None and self.likelihood.total_name in self.maximum.degenerate_names

    @property
    def can_forecast(self) -> bool:
        """With no finite maximum, the limiting curve forecasts unless it depends on an undetermined parameter."""
        if self.parameters is not None or (self.likelihood.model.is_persistent and not self.covariates):
            return True
        return self.maximum.degenerate_names == (self.likelihood.total_name,)

    @property
    def explanation(self) -> str | None:
        names = self.maximum.degenerate_names
        if self.status == "interior":
            return None
        if self.parameters is not None:
            values = " and ".join(f"{name} = {self.parameters[name]:g}" for name in names)
            return f"The maximum is at the boundary {values}, where {' and '.join(self.maximum.limits)}."
        subject = "a total number of failures" if self.is_unbounded else " and ".join(names)
        return f"The data give no finite estimate of {subject}; the log-likelihood is the supremum."

    def intervals(self, level: float = 0.95) -> dict[str, tuple[float, float]] | None:
        if self.parameters is None:
            return None
        likelihood, region = self.likelihood, self._get_region(compute_radii([self], level)[0][1])
        lower, upper = region.compute_range(lambda point: likelihood.compute_parameters(*point))
        center = np.array(list(self.parameters.values()))
        scale_error = region.radius / math.sqrt(likelihood.failure_count)
        lower[0], upper[0] = add_relative_error(center[0], lower[0], upper[0], scale_error)
        ranges = [*likelihood.model.shape.values(), *[(-math.inf, math.inf)] * len(self.covariates)]
        for index, ends in enumerate(region.axis_ends, 1):
            for point in (point for point, is_bounded in ends if not is_bounded):
                if likelihood.total_name and likelihood.is_unbounded(*point):
                    upper[likelihood.names.index(likelihood.total_name)] = math.inf
                value = likelihood.compute_parameters(*point)[index]
                if value < center[index] and likelihood.names[index] != "N":
                    lower[index] = ranges[index - 1][0]
                elif value > center[index]:
                    upper[index] = ranges[index - 1][1]
        # A bound beyond this ratio is where the tracing stopped, not where the region ends.
        limit = 1e15 * np.where(center == 0, np.inf, np.abs(center))
        lower[lower < -limit], upper[upper > limit] = -math.inf, math.inf
        lower[(lower > 0) & (lower < 1e-15 * center) & np.isfinite(center)] = 0
        bounds = zip(np.minimum(lower, center).tolist(), np.maximum(upper, center).tolist(), strict=True)
        return dict(zip(likelihood.names, bounds, strict=True))

    def _predict_failures_left(self, point: Point) -> float:
        if self.likelihood.model.is_persistent:
            return math.inf
        return float(self.likelihood.failure_count * np.expm1(point.log_scale))

    def _compute_bounds(self, function: Function, radius: float) -> tuple[np.ndarray, np.ndarray]:
        lower, upper = self._get_region(radius).compute_range(function)
        scale_error = radius / math.sqrt(self.likelihood.failure_count)
        return add_relative_error(function(self.point), lower, upper, scale_error)

    def _get_region(self, radius: float) -> LikelihoodRegion:
        if radius not in self._regions:
            self._regions[radius] = LikelihoodRegion(*self._coarsen_likelihood(), radius)
        return self._regions[radius]

    def _coarsen_likelihood(self) -> tuple[Likelihood, Maximum]:
        """Return the likelihood on which regions are traced, which takes thousands of evaluations, and its maximum.

        An NHPP has the same coordinates on grouped data, and MAX_GROUP_COUNT groups keep nearly all the information.
        """
        data = self.data
        if self.likelihood.model.family != "nhpp" or len(data) <= 2 * MAX_GROUP_COUNT:
            return self.likelihood, self.maximum
        ends = np.union1d(data.times[:: len(data) // MAX_GROUP_COUNT], [data.times[-1], data.end])
        ends = ends[ends > 0]
        counts = np.diff(data.cumulative[np.searchsorted(data.times, ends, "right") - 1], prepend=0)
        likelihood = Likelihood.of_counts(self.model, counts, ends)
        return likelihood, likelihood.maximise()
