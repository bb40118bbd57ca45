"""A trust-region Newton method that distinguishes a local maximum from an asymptote.

At a maximum the steps shrink quadratically. Towards an asymptote the gains vanish while the steps stay long, and the
final value is the supremum to within the tolerance.
"""

import math

import numpy as np

from rckernels.srgm.compilation import compile_entry_point, compile_internal
from rckernels.srgm.kernels import Data, evaluate_likelihood

# Both are per failure, since the log-likelihood and its rounding errors grow with the failure count.
TOLERANCE = 1e-13
MIN_CURVATURE = 1e-11
MAX_ITERATIONS = 400


@compile_internal
def solve_newton_step(terms: np.ndarray, damping: float, cholesky: np.ndarray, step: np.ndarray) -> float:
    """Solve (damping - Hessian) step = gradient by Cholesky. Return the step's norm, or inf if not definite."""
    k = step.size
    for i in range(k):
        for j in range(i + 1):
            residual = (damping if i == j else 0.0) - terms[i, j]
            for m in range(j):
                residual -= cholesky[i, m] * cholesky[j, m]
            if i == j and not residual > 0:
                return math.inf
            cholesky[i, j] = 1 / math.sqrt(residual) if i == j else residual * cholesky[j, j]
        residual = terms[k, i]
        for m in range(i):
            residual -= cholesky[i, m] * step[m]
        step[i] = residual * cholesky[i, i]
    length = 0.0
    for i in range(k - 1, -1, -1):
        for m in range(i + 1, k):
            step[i] -= cholesky[m, i] * step[m]
        step[i] *= cholesky[i, i]
        length += step[i] * step[i]
    return math.sqrt(length)


@compile_entry_point
def maximize_likelihood(
    form: int, data: Data, theta: np.ndarray, penalty_direction: np.ndarray, known_maximum: np.ndarray
) -> tuple[float, bool, float]:
    """Optimize `theta` in place. Return the log-likelihood, whether it is a local maximum, and the log scale.

    A quadratic penalty holds `penalty_direction @ theta` near its initial value, for profile likelihoods. The
    function returns -inf early once it converges towards `known_maximum`, which is NaN if there is none.
    """
    k, failure_count = theta.size, data[4][0]
    terms, trial_terms, cholesky = np.empty((k + 3, k)), np.empty((k + 3, k)), np.empty((k, k))
    step, trial = np.empty(k), np.empty(k)
    tolerance, min_damping = TOLERANCE * failure_count, 0.1 * TOLERANCE * failure_count
    value = objective = -math.inf
    radius, damping, length, predicted_gain = 1.5, 0.0, math.inf, math.inf
    displacement, trial_displacement, stall_count = 0.0, 0.0, 0  # displacements are along `penalty_direction`
    for i in range(k):
        trial[i] = theta[i]
    for iteration in range(MAX_ITERATIONS):
        trial_value = evaluate_likelihood(form, data, trial, trial_terms)
        trial_objective, checksum = trial_value - trial_displacement * trial_displacement / 2, trial_value
        for i in range(k):
            trial_terms[k, i] -= trial_displacement * penalty_direction[i]
            for j in range(k):
                trial_terms[i, j] -= penalty_direction[i] * penalty_direction[j]
                checksum += trial_terms[i, j]
        actual_gain = trial_objective - objective + tolerance if math.isfinite(checksum) else -math.inf
        if actual_gain > 0:
            value, objective, displacement = trial_value, trial_objective, trial_displacement
            terms, trial_terms = trial_terms, terms
            for i in range(k):
                theta[i] = trial[i]
        elif iteration == 0:
            return -math.inf, False, 0.0
        if length < 1e-6 and damping == 0:
            is_concave = solve_newton_step(terms, -MIN_CURVATURE * failure_count, cholesky, step) < math.inf
            return value, is_concave, terms[k + 2, 0]
        if iteration and actual_gain < predicted_gain / 4:
            radius = length / 3
        elif iteration and actual_gain > 0.7 * predicted_gain and damping > 0:
            radius = max(radius, 2.5 * length)
        if stall_count >= 3 or radius < 1e-12:
            break

        initial_damping, damping = max(min_damping, damping / 256), 0.0
        while True:
            length = solve_newton_step(terms, damping, cholesky, step)
            if length <= radius:
                break
            damping = max(initial_damping, 3 * damping)
            if damping > 1e290:
                return value, False, terms[k + 2, 0]
        previous_gain, predicted_gain, trial_displacement = predicted_gain, damping * length * length / 2, displacement
        squared_distance = 0.0
        for i in range(k):
            trial[i] = theta[i] + step[i]
            squared_distance += (trial[i] - known_maximum[i]) * (trial[i] - known_maximum[i])
            predicted_gain += terms[k, i] * step[i] / 2
            trial_displacement += penalty_direction[i] * step[i]
        if damping == 0 and squared_distance < 0.02:
            return -math.inf, False, 0.0
        # Small but increasing gains mean that the iteration is leaving a plateau.
        stall_count = stall_count + 1 if predicted_gain < tolerance and predicted_gain <= 1.05 * previous_gain else 0
    return value, False, terms[k + 2, 0]


@compile_entry_point
def search_maximum(
    form: int, data: Data, starts: np.ndarray, perturbations: np.ndarray, is_unimodal: bool, best: np.ndarray
) -> tuple[float, bool, float]:
    """Run `maximize_likelihood` from each of `starts`. Write the best point to `best`, and return its result.

    Covariates can create several local maxima. So the starts are retried with the best coefficients so far, then the
    best point plus each of `perturbations`, then `set_offset_start`. These retries are skipped if `is_unimodal` and
    the first runs agree.
    """
    k, (start_count, size), covariates = best.size, starts.shape, data[3]
    theta, no_penalty, known_maximum = np.empty(k), np.empty(k), np.empty(k)
    for j in range(k):
        best[j], no_penalty[j], known_maximum[j] = 0.0, 0.0, math.nan
    value, is_peak, log_scale, margin = -math.inf, False, 0.0, 100 * TOLERANCE * data[4][0]
    for attempt in range(start_count if k == size else 2 * start_count + len(perturbations) + 1):
        if attempt == start_count and is_unimodal:
            break
        for j in range(k):
            theta[j] = best[j] if attempt >= start_count else 0.0
            if j < size and attempt < 2 * start_count:
                theta[j] = starts[attempt % start_count, j]
            elif j < size and attempt < 2 * start_count + len(perturbations):
                theta[j] += perturbations[attempt - 2 * start_count, j]
        if attempt == 2 * start_count + len(perturbations) and not set_offset_start(covariates, size, theta):
            break
        trial_objective, is_trial_peak, trial_log_scale = maximize_likelihood(
            form, data, theta, no_penalty, known_maximum
        )
        if attempt and math.isfinite(trial_objective) and abs(trial_objective - value) > margin:
            is_unimodal = False
        if trial_objective + margin * is_trial_peak > value + margin * is_peak:
            value, is_peak, log_scale = trial_objective, is_trial_peak, trial_log_scale
            for j in range(k):
                best[j], known_maximum[j] = theta[j], theta[j] if is_peak else math.nan
    return value, is_peak, log_scale


@compile_internal
def set_offset_start(covariates: np.ndarray, size: int, theta: np.ndarray) -> bool:
    """Set `theta` to a large hazard that the covariates' means scale down. Return False if the means are near 0."""
    row_count, squared_norm = len(covariates), 0.0
    for j in range(size, theta.size):
        theta[j] = 0.0
        for i in range(row_count):
            theta[j] += covariates[i, j - size] / row_count
        squared_norm += theta[j] * theta[j]
    for j in range(theta.size):
        theta[j] = 1.0 if j < size else -math.log(row_count) * theta[j] / squared_norm
    return squared_norm > 1
