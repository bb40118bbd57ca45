"""The log of the increment of each model's cumulative hazard H over one interval.

A finite model has m(t) = a (1 - exp(-H(t))), and a persistent one has m(t) = a H(t), which is unbounded.
`u` and `v` are the model's unconstrained coordinates; `models.py` maps them to parameters.
A discrete hazard h(i) adds -log(1 - h(i)) over the interval that starts at i - 1 and has width 1.
"""

import math

import numpy as np

from rckernels.srgm.compilation import compile_entry_point, compile_internal
from rckernels.srgm.jets import Jet, add, apply_chain_rule, exp, log, log_cdf, log_softplus, scale, shift, softplus, sub

EXPONENTIAL, WEIBULL, DELAYED, LOGISTIC, NEGATIVE_BINOMIAL = range(5)
RAYLEIGH, POWER, S_SHAPED, SALVIA, GENERAL_SALVIA = range(5, 10)
CONSTANT, POWER_LAW, LOGARITHMIC, LOG_LINEAR, PLATEAU = range(10, 15)


@compile_internal
def is_persistent(form: int) -> bool:
    return CONSTANT <= form <= PLATEAU


@compile_internal
def create_jets(theta: np.ndarray, size: int) -> tuple[Jet, Jet]:
    return (theta[0], 1.0, 0.0, 0.0, 0.0, 0.0), (theta[1] if size > 1 else 0.0, 0.0, 1.0, 0.0, 0.0, 0.0)


@compile_internal
def compute_log_power_increment(log_exponent: Jet, start: float, width: float) -> Jet:
    """log((start + width)^c - start^c), with c = exp(`log_exponent`)."""
    log_power = scale(exp(log_exponent), math.log(start + width))
    if start == 0:
        return log_power
    return add(log_power, log_cdf(shift(log_exponent, math.log(math.log1p(width / start)))))


@compile_internal
def integrate_plateau_rate(u: Jet, v: Jet, start: float, width: float) -> Jet:
    """Integrate e^(-b t) + c (1 - e^(-b t)), with b = e^u and c = e^v, as a sum of positive terms."""
    log_x = shift(u, math.log(width))  # x = b width
    x = math.exp(log_x[0])
    value = x + math.expm1(-x) if x > 1e-3 else x * x * (1 / 2 - x * (1 / 6 - x * (1 / 24 - x / 120)))
    remainder = apply_chain_rule(exp(log_x), value, -math.expm1(-x), math.exp(-x))  # x - (1 - e^-x)
    log_weight = sub(scale(exp(u), -start), u)  # e^(-b start) / b
    transient = add(exp(add(log_weight, log_cdf(log_x))), exp(add(add(log_weight, v), log(remainder))))
    return add(transient, scale(exp(add(v, log_cdf(shift(u, math.log(start))))), width))


@compile_internal
def compute_log_increment(form: int, u: Jet, v: Jet, start: float, width: float) -> Jet:
    end = start + width
    if form == EXPONENTIAL:
        return shift(u, math.log(width))
    if form == WEIBULL:  # H = b t^c
        return add(u, compute_log_power_increment(v, start, width))
    if form in (DELAYED, LOGARITHMIC):  # w = b width / (1 + b start)
        log_w = sub(shift(u, math.log(width)), softplus(shift(u, math.log(start))))
        if form == LOGARITHMIC:  # H = log(1 + b t) / b
            return sub(log_softplus(log_w), u)
        w = exp(log_w)  # b width - log(1 + w) = (w - log(1 + w)) + w b start
        x = w[0]
        value = x - math.log1p(x) if x > 1e-3 else x * x * (1 / 2 - x * (1 / 3 - x * (1 / 4 - x * (1 / 5 - x / 6))))
        remainder = apply_chain_rule(w, value, x / (1 + x), 1 / ((1 + x) * (1 + x)))
        return log(add(remainder, scale(exp(add(log_w, u)), start)))
    if form == LOGISTIC:  # log(1 + (e^(b width) - 1) / (1 + c e^(-b start)))
        b = exp(u)
        growth = add(scale(b, width), log_cdf(shift(u, math.log(width))))
        return log_softplus(sub(growth, softplus(sub(v, scale(b, start)))))
    if form == NEGATIVE_BINOMIAL:  # the odds of h are i b^2 / ((1 - b) (1 + i b))
        log_b = log_cdf(u)
        return log_softplus(sub(add(log_b, exp(u)), softplus(scale(shift(log_b, math.log(end)), -1.0))))
    if form == RAYLEIGH:
        return shift(u, math.log(start + end))
    if form == POWER:
        return add(u, scale(v, math.log(end)))
    if form == S_SHAPED:  # the odds of h are (1 - pi^i) / (e^-u + pi^i)
        decay = scale(softplus(add(v, softplus(scale(u, -1.0)))), end)
        return log_softplus(sub(add(log_cdf(log(decay)), u), softplus(sub(u, decay))))
    if form == SALVIA:
        return log(shift(exp(u), math.log(end)))
    if form == GENERAL_SALVIA:
        return log(add(exp(u), softplus(shift(v, math.log(start)))))
    if form == CONSTANT:
        return math.log(width), 0.0, 0.0, 0.0, 0.0, 0.0
    if form == POWER_LAW:  # H = t^b
        return compute_log_power_increment(u, start, width)
    if form == PLATEAU:
        return log(integrate_plateau_rate(u, v, start, width))
    # LOG_LINEAR: H' = e^(b (t - 1)), which is 1 at the end of the data and so cannot overflow within them
    return sub(add(scale(exp(u), end - 1), log_cdf(shift(u, math.log(width)))), u)


@compile_entry_point
def compute_log_increments(
    form: int, theta: np.ndarray, size: int, starts: np.ndarray, widths: np.ndarray
) -> np.ndarray:
    """Return the log increment of each interval. The first `size` values of `theta` are the hazard's coordinates."""
    u, v = create_jets(theta, size)
    result = np.empty(starts.size)
    for i in range(starts.size):
        result[i] = compute_log_increment(form, u, v, starts[i], widths[i])[0] if widths[i] > 0 else -math.inf
    return result
