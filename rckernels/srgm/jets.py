"""Forward-mode automatic differentiation to second order in two variables, so that each hazard is written once.

A jet is (f, f_0, f_1, f_00, f_01, f_11). The functions keep their precision in the tails, where limiting models lie.
"""

import math

from rckernels.srgm.compilation import compile_internal

Jet = tuple[float, float, float, float, float, float]
Derivatives = tuple[float, float, float]  # a scalar function's value, first derivative and second derivative


@compile_internal
def shift(a: Jet, constant: float) -> Jet:
    return a[0] + constant, a[1], a[2], a[3], a[4], a[5]


@compile_internal
def scale(a: Jet, factor: float) -> Jet:
    return a[0] * factor, a[1] * factor, a[2] * factor, a[3] * factor, a[4] * factor, a[5] * factor


@compile_internal
def add(a: Jet, b: Jet) -> Jet:
    return a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3], a[4] + b[4], a[5] + b[5]


@compile_internal
def sub(a: Jet, b: Jet) -> Jet:
    return add(a, scale(b, -1.0))


@compile_internal
def apply_chain_rule(a: Jet, value: float, first: float, second: float) -> Jet:
    """Apply the function that has this `value`, `first` derivative and `second` derivative at `a`."""
    return (
        value,
        first * a[1],
        first * a[2],
        first * a[3] + second * a[1] * a[1],
        first * a[4] + second * a[1] * a[2],
        first * a[5] + second * a[2] * a[2],
    )


@compile_internal
def exp(a: Jet) -> Jet:
    value = math.exp(a[0])
    return apply_chain_rule(a, value, value, value)


@compile_internal
def log(a: Jet) -> Jet:
    return apply_chain_rule(a, math.log(a[0]), 1 / a[0], -1 / (a[0] * a[0]))


@compile_internal
def differentiate_softplus(x: float) -> Derivatives:
    decay = math.exp(-abs(x))
    sigmoid = 1 / (1 + decay)
    return max(x, 0.0) + math.log1p(decay), sigmoid if x > 0 else decay * sigmoid, decay * sigmoid * sigmoid


@compile_internal
def softplus(a: Jet) -> Jet:
    """log(1 + e^a)."""
    value, first, second = differentiate_softplus(a[0])
    return apply_chain_rule(a, value, first, second)


@compile_internal
def log_softplus(a: Jet) -> Jet:
    return a if a[0] < -40 else log(softplus(a))


@compile_internal
def differentiate_log_cdf(x: float) -> Derivatives:
    if x < -40:
        return x, 1.0, 0.0
    if x > 6.5:
        return 0.0, 0.0, 0.0
    hazard = math.exp(x)
    odds = math.expm1(hazard)
    first = hazard / odds
    return -math.log1p(1 / odds), first, first * (1 - hazard - first)


@compile_internal
def log_cdf(a: Jet) -> Jet:
    """log(1 - exp(-e^a)): the log probability of a failure under the cumulative hazard e^a."""
    value, first, second = differentiate_log_cdf(a[0])
    return apply_chain_rule(a, value, first, second)
