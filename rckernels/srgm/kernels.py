"""Log-likelihoods with gradients and Hessians, in one or two passes over the data.

Every model has a scale parameter (`a`, `omega`, `phi` or `D`) whose maximizer has a closed form, and is profiled out.
Terms that depend on no parameter are omitted.
"""

import math

import numpy as np

from rckernels.srgm import hazards, jets
from rckernels.srgm.compilation import compile_entry_point, compile_internal
from rckernels.srgm.hazards import compute_log_increment, create_jets, is_persistent
from rckernels.srgm.jets import Derivatives, Jet, add, apply_chain_rule, scale, shift, sub

JELINSKI_MORANDA, GEOMETRIC = 15, 16  # after the forms of `hazards`

# Counts: (starts, widths, counts, covariates, [failure count]).
# Times, as fractions of the end time: (times, their logs, empty, empty, [failure count, sum of times, sum of logs]).
Data = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]


@compile_internal
def differentiate_log_mass(persistent: bool, log_hazard: float) -> Derivatives:
    """The log of m / a under one cumulative hazard, with its derivatives in `log_hazard`."""
    return (log_hazard, 1.0, 0.0) if persistent else jets.differentiate_log_cdf(log_hazard)


@compile_internal
def evaluate_counts(form: int, data: Data, theta: np.ndarray, out: np.ndarray) -> float:
    """Return sum(y log(1 - e^-r) - r z) - n log(1 - e^-R), or for a persistent model sum(y log r) - n log R.

    y is an interval's count, r its hazard increment and z the sum of the later counts; n = sum(y) and R = sum(r).
    """
    starts, widths, counts, covariates, sums = data
    row_count, k, persistent = counts.size, theta.size, is_persistent(form)
    size = k - covariates.shape[1]
    u, v = create_jets(theta, size)
    buffer = np.empty((row_count, 7))  # log r, r, and the derivatives of log r
    total_hazard = 0.0
    for i in range(row_count):
        log_hazard, buffer[i, 2], buffer[i, 3], buffer[i, 4], buffer[i, 5], buffer[i, 6] = compute_log_increment(
            form, u, v, starts[i], widths[i]
        )
        for j in range(size, k):
            log_hazard += theta[j] * covariates[i, j - size]
        if persistent and log_hazard > 300:  # only a finite model saturates, so that clipping changes nothing
            return -math.inf
        buffer[i, 0], buffer[i, 1] = log_hazard, math.exp(min(log_hazard, 300.0))
        total_hazard += buffer[i, 1]
    if not total_hazard > 1e-250:
        return -math.inf

    log_mass, mass_first, mass_second = differentiate_log_mass(persistent, math.log(total_hazard))
    failure_count = later_count = sums[0]
    value, compensation = 0.0, 0.0
    row_gradient, mean_gradient = np.empty(k), out[k + 1]
    for i in range(row_count):
        hazard = buffer[i, 1]
        later_count = 0.0 if persistent else later_count - counts[i]
        first = second = -hazard * (later_count + failure_count * mass_first / total_hazard)
        term = -hazard * later_count
        if counts[i] > 0:
            row_value, row_first, row_second = differentiate_log_mass(persistent, buffer[i, 0])
            term += counts[i] * (row_value - log_mass)
            first += counts[i] * row_first
            second += counts[i] * row_second
        # Kahan summation, because the optimizer compares values that differ in their last digits.
        term -= compensation
        compensation = ((value + term) - value) - term
        value += term
        for j in range(k):
            row_gradient[j] = buffer[i, 2 + j] if j < size else covariates[i, j - size]
        for j in range(k):
            out[k, j] += first * row_gradient[j]
            mean_gradient[j] += hazard / total_hazard * row_gradient[j]
            for m in range(j + 1):
                out[j, m] += second * row_gradient[j] * row_gradient[m]
        for j in range(size):
            for m in range(j + 1):
                out[j, m] += first * buffer[i, 4 + j + m]
    for j in range(k):
        for m in range(j + 1):
            out[j, m] += failure_count * (mass_first - mass_second) * mean_gradient[j] * mean_gradient[m]
            out[m, j] = out[j, m]
    for j in range(k):
        mean_gradient[j] *= -mass_first
    out[k + 2, 0] = -log_mass
    return value


@compile_internal
def sum_log_densities(form: int, data: Data, u: Jet, v: Jet) -> Jet:
    """Return the sum of log(m'(t) / a) over the failure times."""
    times, log_times, sums = data[0], data[1], data[4]
    n, b = sums[0], jets.exp(u)
    s0 = s1 = s2 = 0.0  # a sum, and the sums of its first and second derivatives
    if form == hazards.EXPONENTIAL:
        return sub(scale(u, n), scale(b, sums[1]))
    if form == hazards.DELAYED:
        return shift(sub(scale(u, 2 * n), scale(b, sums[1])), sums[2])
    if form == hazards.WEIBULL:
        c = jets.exp(v)
        for x in log_times:
            power = math.exp(u[0] + c[0] * x)
            s0, s1, s2 = s0 + power, s1 + power * x, s2 + power * x * x
        s1, s2 = s1 * c[0], s2 * c[0] * c[0]
        return sub(add(scale(add(u, v), n), scale(shift(c, -1.0), sums[2])), (s0, s0, s1, s0, s1, s1 + s2))
    if form == hazards.POWER_LAW:
        return add(scale(u, n), scale(shift(b, -1.0), sums[2]))
    if form == hazards.LOG_LINEAR:
        return scale(b, sums[1] - n)
    if form == hazards.LOGARITHMIC:
        for x in log_times:
            value, first, second = jets.differentiate_softplus(u[0] + x)
            s0, s1, s2 = s0 - value, s1 - first, s2 - second
        return apply_chain_rule(u, s0, s1, s2)
    if form == hazards.PLATEAU:
        total = (0.0, 0.0, 0.0, 0.0, 0.0, 0.0)
        for i in range(times.size):
            final_part = jets.exp(add(v, jets.log_cdf(shift(u, log_times[i]))))
            total = add(total, jets.log(add(jets.exp(scale(b, -times[i])), final_part)))
        return total
    # LOGISTIC: m' / a = b (1 + 1/c) times the logistic density at log c - b t
    total = scale(add(u, jets.softplus(scale(v, -1.0))), n)
    for t in times:
        z = sub(v, scale(b, t))
        value, first, second = jets.differentiate_softplus(z[0])
        total = add(total, apply_chain_rule(z, z[0] - 2 * value, 1 - 2 * first, -2 * second))
    return total


@compile_internal
def sum_gap_terms(form: int, data: Data, u: Jet) -> tuple[Jet, Jet]:
    """For gaps with the rates `scale * w`, return sum(log w) and log(sum(w * gap))."""
    times, sums = data[0], data[4]
    n, x = sums[0], jets.exp(u)
    s0 = s1 = s2 = 0.0
    if form == JELINSKI_MORANDA:  # w = (N - i + 1) / N, with N = n (1 + x)
        detected = jets.exp(scale(jets.softplus(u), -1.0))  # n / N
        for i in range(times.size):
            fraction = i / n
            first = fraction / (1 - fraction * detected[0])
            s0, s1, s2 = s0 + math.log1p(-fraction * detected[0]), s1 - first, s2 - first * first
        return apply_chain_rule(detected, s0, s1, s2), jets.log(shift(scale(detected, sums[1] / n - 1), 1.0))
    for i in range(times.size + 1):  # w = exp(-x (i - 1) / n); the last gap is censored
        fraction = i / n
        gap = (times[i] if i < times.size else 1.0) - (times[i - 1] if i else 0.0)
        term = gap * math.exp(-x[0] * fraction)
        s0, s1, s2 = s0 + term, s1 - term * fraction, s2 + term * fraction * fraction
    return scale(x, (1 - n) / 2), jets.log(apply_chain_rule(x, s0, s1, s2))


@compile_entry_point
def evaluate_likelihood(form: int, data: Data, theta: np.ndarray, out: np.ndarray) -> float:
    """Return the log-likelihood at the k coordinates `theta`, and fill `out`, of shape [k + 3, k].

    Its rows are the Hessian, the gradient, the gradient of s, and s = log(profiled scale / failure count).
    """
    k = theta.size
    for i in range(k + 3):
        for j in range(k):
            out[i, j] = 0.0
    if data[2].size:
        return evaluate_counts(form, data, theta, out)
    u, v = create_jets(theta, k)
    if form >= JELINSKI_MORANDA:
        total, log_exposure = sum_gap_terms(form, data, u)
    else:
        total, log_exposure = sum_log_densities(form, data, u, v), compute_log_increment(form, u, v, 0.0, 1.0)
        if not is_persistent(form):
            log_exposure = jets.log_cdf(log_exposure)
    total = sub(total, scale(log_exposure, data[4][0]))
    for i in range(k):
        out[k, i], out[k + 1, i] = total[1 + i], -log_exposure[1 + i]
        for j in range(k):
            out[i, j] = total[3 + i + j]
    out[k + 2, 0] = -log_exposure[0]
    return total[0]


@compile_entry_point
def prepare_times(times: np.ndarray, end: float, needs_logs: bool, out: np.ndarray, sums: np.ndarray) -> bool:
    """Fill the two rows of `out`, and `sums`, as `Data` has them. Return whether `times` are sorted and in [0, end]."""
    previous, time_sum, log_sum = 0.0, 0.0, 0.0
    for i in range(times.size):
        if not previous <= times[i] <= end:
            return False
        previous = times[i]
        out[0, i] = previous / end
        out[1, i] = math.log(previous / end) if needs_logs else 0.0
        time_sum, log_sum = time_sum + out[0, i], log_sum + out[1, i]
    sums[0], sums[1], sums[2] = times.size, time_sum, log_sum
    return True


@compile_entry_point
def prepare_counts(data: Data, ends: np.ndarray, end: float, centered: bool, scaling: np.ndarray) -> float:
    """Fill the rest of `data` from its counts and covariates. Return -sum(log y!), or NaN for invalid input.

    The covariates are standardized in place, so that the optimizer is invariant to their units. Their centers and
    spreads are written to the two rows of `scaling`.
    """
    starts, widths, counts, covariates, sums = data
    previous, failure_count, constant = 0.0, 0.0, 0.0
    for i in range(counts.size):
        if not (0 <= counts[i] < math.inf and previous < ends[i] < math.inf):
            return math.nan
        starts[i], widths[i], previous = previous / end, (ends[i] - previous) / end, ends[i]
        failure_count, constant = failure_count + counts[i], constant - math.lgamma(counts[i] + 1)
    sums[0] = failure_count
    for j in range(covariates.shape[1]):
        low, high, total = math.inf, -math.inf, 0.0
        for i in range(counts.size):
            low, high, total = min(low, covariates[i, j]), max(high, covariates[i, j]), total + covariates[i, j]
        if not math.isfinite(total):
            return math.nan
        scaling[0, j], scaling[1, j] = total / counts.size if centered else 0.0, (high - low) / 3 if high > low else 1.0
        for i in range(counts.size):
            covariates[i, j] = (covariates[i, j] - scaling[0, j]) / scaling[1, j]
    return constant if failure_count > 0 else math.nan
