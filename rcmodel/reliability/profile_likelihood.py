"""Profile-likelihood intervals for any function of a model's parameters.

The likelihood is far from quadratic when few of the failures have been found, so Wald intervals would undercover.
Instead the boundary of the likelihood region is traced in several directions, and a function's interval is its range
over those points.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from rckernels.srgm import Likelihood, Maximum

MAX_DISTANCE = 120.0  # coordinates are mostly logs, so a region that extends this far is treated as unbounded
MAX_TRACED_ELEMENTS = 3  # of a vector-valued function; adjacent elements have their extrema at nearby points
MAX_DIRECTION_UPDATES = 3


class Point(NamedTuple):
    """The unconstrained coordinates of a model, and the log of its scale."""

    theta: np.ndarray
    log_scale: float


Function = Callable[[Point], np.ndarray]


class LikelihoodRegion:
    """The coordinates whose signed-root likelihood ratio is within `radius`, with the scale profiled out."""

    def __init__(self, likelihood: Likelihood, maximum: Maximum, radius: float) -> None:
        self.likelihood, self.maximum, self.radius = likelihood, maximum, radius
        terms = likelihood.evaluate_coordinates(maximum.theta)[1]
        curvatures, axes = np.linalg.eigh(-terms[:-3])
        self._covariance = axes / np.maximum(curvatures, 1e-9 * likelihood.failure_count) @ axes.T
        self._boundary_points: dict[bytes, Point] = {}  # by rounded direction, which similar functions share
        # For each coordinate, `_trace_boundary` in the negative and the positive direction.
        self.axis_ends = [[self._trace_boundary(sign * axis) for sign in (-1, 1)] for axis in np.eye(len(axes))]

    def compute_range(self, function: Function) -> tuple[np.ndarray, np.ndarray]:
        """Return the minimum and maximum of each element of `function` over the region."""
        center = Point(self.maximum.theta, self.maximum.log_scale)
        points = [center, *(point for ends in self.axis_ends for point, _ in ends)]
        with np.errstate(all="ignore"):
            jacobian = self._compute_jacobian(function, center) if center.theta.size > 1 else np.empty((0, 1))
            indices = np.arange(len(jacobian))
            if indices.size > max(MAX_TRACED_ELEMENTS, center.theta.size + 1):
                indices = np.unique(np.geomspace(1, indices.size, MAX_TRACED_ELEMENTS).round().astype(int) - 1)
            for index in indices.tolist():
                for sign in (-1, 1):
                    points += self._approach_extremum(function, index, sign, jacobian[index])
            values = np.array([function(point) for point in points])
        return np.fmin.reduce(values), np.fmax.reduce(values)

    def _compute_jacobian(self, function: Function, point: Point) -> np.ndarray:
        """Return central differences of `function`, up to a constant factor."""
        theta, log_scale = point
        scale_gradient = self.likelihood.evaluate_coordinates(theta)[1][-2]
        values = [
            [function(Point(theta + delta, log_scale + delta @ scale_gradient)) for delta in (step, -step)]
            for step in 1e-5 * np.eye(theta.size)
        ]
        return np.array([forward - backward for forward, backward in values]).T

    def _approach_extremum(self, function: Function, index: int, sign: int, gradient: np.ndarray) -> Iterator[Point]:
        """Yield a fixed-point iteration: at an extremum, the gradient is parallel to the traced direction."""
        previous_direction = np.zeros_like(gradient)
        for _ in range(MAX_DIRECTION_UPDATES):
            direction = sign * gradient / np.linalg.norm(gradient)
            if not (np.abs(direction).max() < 1 - 1e-9 and np.linalg.norm(direction - previous_direction) > 1e-3):
                return  # an axis, which is already traced; or NaN; or converged
            # The components can differ by orders of magnitude, so round each to a relative precision.
            rounded = np.sign(direction) * np.exp(np.log(np.abs(direction)).round(2))
            if (key := rounded.tobytes()) not in self._boundary_points:
                self._boundary_points[key] = self._trace_boundary(rounded / np.linalg.norm(rounded))[0]
            yield (point := self._boundary_points[key])
            previous_direction, gradient = direction, self._compute_jacobian(function, point)[index]

    def _trace_boundary(self, direction: np.ndarray) -> tuple[Point, bool]:
        """Return the region's farthest point along the unit vector `direction`, and whether the region ends there.

        This is a continuation along the profile path, on which each point starts the next optimization. The profile
        is therefore no fixed function of a scalar, as SciPy's root finders require.
        """
        maximum = self.maximum
        standard_error = math.sqrt(direction @ self._covariance @ direction)
        penalty_direction = direction * 30 / min(standard_error, 1)
        step = self._covariance @ direction * self.radius / standard_error
        step /= max(1, np.linalg.norm(step) / 2)
        inside, inside_root = Point(maximum.theta, maximum.log_scale), 0.0
        outside, outside_root = None, math.inf
        for iteration in range(40):
            if outside is None:
                theta = inside.theta + step
            else:  # the root is nearly linear in the distance; bisecting every third iteration ensures convergence
                fraction = (self.radius - inside_root) / (outside_root - inside_root)
                fraction = 0.5 if iteration % 3 == 0 or not fraction else fraction
                theta = inside.theta + (outside - inside.theta) * fraction
            value, log_scale = self.likelihood.maximize_with_penalty(theta, penalty_direction)
            root = math.sqrt(2 * max(maximum.log_likelihood - value, 0))
            if abs(root - self.radius) < 1e-3 * self.radius:
                return Point(theta, log_scale), True
            if root == math.inf and np.linalg.norm(inside.theta - maximum.theta) > MAX_DISTANCE / 2:
                return inside, False  # the likelihood overflowed on a plateau
            if root > self.radius:
                outside, outside_root = theta, root
                continue
            offset = theta - maximum.theta
            if outside is None:
                # Extrapolate from the maximum: the penalty is soft, which could reverse a short secant.
                slope = max(root - inside_root, 1e-9)
                remaining_distance = (self.radius - root) / slope * ((theta - inside.theta) @ direction)
                step = offset if root > 1e-2 else direction * (offset @ direction)  # on a plateau the others drift
                step = step * np.clip(remaining_distance / (offset @ direction), 0.01, 1)
            inside, inside_root = Point(theta, log_scale), root
            is_far = offset @ direction > MAX_DISTANCE * max(1, min(standard_error, 10)) or log_scale > MAX_DISTANCE
            if outside is None and is_far:
                break
        return inside, outside is not None and math.isfinite(outside_root)


def add_relative_error(
    center: np.ndarray, lower: np.ndarray, upper: np.ndarray, error: float
) -> tuple[np.ndarray, np.ndarray]:
    """Add an independent relative `error` to an interval of positive numbers, in quadrature on the log scale."""
    with np.errstate(all="ignore"):
        down, up = (np.hypot(np.log(bound / center), error) for bound in (lower, upper))
        # With `center` at 0 or infinity the ratio is undefined, and the given bound is kept.
        return np.fmin(lower, center * np.exp(-down)), np.fmax(upper, np.where(center > 0, center * np.exp(up), 0))
