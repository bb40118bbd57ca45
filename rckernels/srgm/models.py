"""Each model's parameters, their unconstrained coordinates, and the boundaries of their ranges."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from math import inf, log
from typing import Any, Literal

import numpy as np
from numpy import exp

from rckernels.srgm import hazards, kernels

# (first, second, span) -> values. The span is the end time, or for gap models the number of failures.
Transform = Callable[[Any, Any, float], tuple[Any, ...]]
POSITIVE, UNIT, REAL = (0.0, inf), (0.0, 1.0), (-inf, inf)


@dataclass(frozen=True)
class Model:
    name: str
    family: Literal["nhpp", "gaps", "cox", "regression"]  # gaps: times only; cox, regression: counts only
    form: int
    scale: str
    shape: Mapping[str, tuple[float, float]]  # each other parameter and its range
    to_parameters: Transform
    to_coordinates: Transform
    starts: Callable[[int, int], Sequence[Sequence[float]]]  # of (row count, count of leading zero rows)
    boundaries: Mapping[tuple[int, int], str] = field(default_factory=dict)  # (coordinate, sign): the limiting model
    is_proportional: bool = False  # one parameter multiplies the hazard, so it absorbs an offset of a covariate
    # The kernel's scale divided by the scale parameter, as a function of (first shape parameter, end time).
    scale_unit: Callable[[Any, float], Any] = lambda *_: 1.0

    @property
    def is_persistent(self) -> bool:
        """Whether the model has no parameter for a total number of failures, so that m(t) is unbounded."""
        return self.form >= hazards.CONSTANT and self.form != kernels.JELINSKI_MORANDA


def _to_probability(u: Any) -> Any:
    return -np.expm1(-exp(u))


def _to_log_hazard(probability: Any) -> Any:
    return np.log(-np.log1p(-probability))


def _create_starts(*totals: float, power: float = 1) -> Callable[[int, int], list[tuple[float]]]:
    """Return starts at which the cumulative hazard, proportional to n^power, equals each of `totals`."""
    return lambda n, _: [(log(total) - power * log(n),) for total in totals]


_ALL_IN_FIRST_INTERVAL = "every failure is found in the first interval"
_GEOMETRIC_HAZARD = "the hazard is the geometric one"
_NONE_IN_FIRST_INTERVAL = "no failure can come in the first interval"
_CONSTANT_RATE = "the failure rate is constant"

_MODELS = (
    Model(
        "goel-okumoto", "nhpp", hazards.EXPONENTIAL, "a", {"b": POSITIVE},
        lambda u, _, end: (exp(u) / end,),
        lambda b, _, end: (np.log(b * end),),
        lambda n, _: [(0.7,)],
    ),
    Model(
        "weibull", "nhpp", hazards.WEIBULL, "a", {"b": POSITIVE, "c": POSITIVE},
        lambda u, v, end: (exp(u - exp(v) * log(end)), exp(v)),
        lambda b, c, end: (np.log(b) + c * log(end), np.log(c)),
        lambda n, _: [(0.5, -0.1)],
    ),
    Model(
        "delayed-s-shaped", "nhpp", hazards.DELAYED, "a", {"b": POSITIVE},
        lambda u, _, end: (exp(u) / end,),
        lambda b, _, end: (np.log(b * end),),
        lambda n, _: [(1.3,)],
    ),
    Model(
        "inflection-s-shaped", "nhpp", hazards.LOGISTIC, "a", {"b": POSITIVE, "c": POSITIVE},
        lambda u, v, end: (exp(u) / end, exp(v)),
        lambda b, c, end: (np.log(b * end), np.log(c)),
        lambda n, _: [(1.0, -1.0), (2.0, 3.0), (0.5, 3.0)],
        {(1, -1): "the model is Goel-Okumoto"},
    ),
    Model(
        "jelinski-moranda", "gaps", kernels.JELINSKI_MORANDA, "phi", {"N": POSITIVE},
        lambda u, _, n: (n * (1 + exp(u)),),
        lambda total, _, n: (np.log(total / n - 1),),
        lambda n, _: [(-1.0,)],
        {(0, -1): "every failure has been found"},
        scale_unit=lambda total, end: total * end,
    ),
    Model(
        "geometric", "gaps", kernels.GEOMETRIC, "D", {"phi": UNIT},
        lambda u, _, n: (exp(-exp(u) / n),),
        lambda phi, _, n: (np.log(-n * np.log(phi)),),
        lambda n, _: [(0.5,)],
        {(0, -1): _CONSTANT_RATE},
        scale_unit=lambda _, end: end,
    ),
    Model(
        "power-law", "nhpp", hazards.POWER_LAW, "a", {"b": POSITIVE},
        lambda u, *_: (exp(u),),
        lambda b, *_: (np.log(b),),
        lambda n, _: [(0.0,)],
        scale_unit=lambda b, end: exp(b * log(end)),
    ),
    Model(
        "musa-okumoto", "nhpp", hazards.LOGARITHMIC, "a", {"b": POSITIVE},
        lambda u, _, end: (exp(u) / end,),
        lambda b, _, end: (np.log(b * end),),
        lambda n, _: [(1.5,)],
        {(0, -1): _CONSTANT_RATE},
        scale_unit=lambda _, end: end,
    ),
    Model(
        "log-linear", "nhpp", hazards.LOG_LINEAR, "a", {"b": POSITIVE},
        lambda u, _, end: (exp(u) / end,),
        lambda b, _, end: (np.log(b * end),),
        lambda n, _: [(0.0,)],
        {(0, -1): _CONSTANT_RATE},
        scale_unit=lambda b, end: end * exp(b * end),
    ),
    Model(
        "plateau", "nhpp", hazards.PLATEAU, "a", {"b": POSITIVE, "c": POSITIVE},
        lambda u, v, end: (exp(u) / end, exp(v)),
        lambda b, c, end: (np.log(b * end), np.log(c)),
        lambda n, _: [(1.0, -1.5), (1.0, 1.0), (3.0, -0.5)],
        {(1, -1): "the model is Goel-Okumoto"},
        scale_unit=lambda _, end: end,
    ),
    Model(
        "poisson-regression", "regression", hazards.CONSTANT, "rate", {},
        lambda *_: (),
        lambda *_: (),
        lambda n, _: [()],
        is_proportional=True,
        scale_unit=lambda _, end: end,
    ),
    Model(
        "cox-geometric", "cox", hazards.EXPONENTIAL, "omega", {"b": UNIT},
        lambda u, *_: (_to_probability(u),),
        lambda b, *_: (_to_log_hazard(b),),
        _create_starts(0.3, 4),
        {(0, 1): _ALL_IN_FIRST_INTERVAL},
        is_proportional=True,
    ),
    Model(
        "cox-negative-binomial-2", "cox", hazards.NEGATIVE_BINOMIAL, "omega", {"b": UNIT},
        lambda u, *_: (_to_probability(u),),
        lambda b, *_: (_to_log_hazard(b),),
        lambda n, _: [*_create_starts(0.5, 5)(n, 0), (0.5,)],
        {(0, 1): _ALL_IN_FIRST_INTERVAL},
    ),
    Model(
        "cox-discrete-weibull-2", "cox", hazards.RAYLEIGH, "omega", {"b": UNIT},
        lambda u, *_: (exp(-exp(u)),),
        lambda b, *_: (np.log(-np.log(b)),),
        _create_starts(0.3, 4, power=2),
        {(0, 1): _ALL_IN_FIRST_INTERVAL},
        is_proportional=True,
    ),
    Model(
        "cox-discrete-weibull-3", "cox", hazards.POWER, "omega", {"c": POSITIVE, "b": REAL},
        lambda u, v, _: (exp(u), v),
        lambda c, b, _: (np.log(c), b),
        lambda n, _: [(log(0.2) - log(n), 0.0), (log(3) - log(n), 0.0), (log(8) - 2 * log(n), 1.0)],
        is_proportional=True,
    ),
    Model(
        "cox-s-distribution", "cox", hazards.S_SHAPED, "omega", {"p": UNIT, "pi": UNIT},
        # With pi near 1 the data fix only p (1 - pi). As a coordinate, it makes that ridge straight.
        lambda u, v, _: (1 / (1 + exp(-u)), 1 / (1 + exp(v) * (1 + exp(-u)))),
        lambda p, pi, _: (np.log(p / (1 - p)), np.log(p * (1 - pi) / pi)),
        lambda n, _: [
            (log(3 / n), log(8 / n)), (log(0.3 / n), log(1 / n**2)), (log(8 / n), log(16 / n**2)),
            (2.0, log(6 / n**2)), (2.0, 1.0), (-15.0, log(2 / n) - 15),
        ],
        {(0, 1): "the hazard is 1 - pi^i", (1, 1): _GEOMETRIC_HAZARD},
    ),
    Model(
        "cox-truncated-logistic", "cox", hazards.LOGISTIC, "omega", {"d": POSITIVE, "c": REAL},
        lambda u, v, _: (exp(-u), v * exp(-u)),
        lambda d, c, _: (-np.log(d), c / d),
        lambda n, leading_zero_count: [
            (log(3 / n), -1.0), (log(8 / n), 3.0), (log(1.5 / n), 3.0), (log(4), 4 * leading_zero_count + 2.0),
        ],
        {(1, -1): _GEOMETRIC_HAZARD},
    ),
    Model(
        "cox-ifr-salvia-bollinger", "cox", hazards.SALVIA, "omega", {"c": UNIT},
        lambda u, *_: (exp(-exp(u)),),
        lambda c, *_: (np.log(-np.log(c)),),
        lambda n, _: [(-3.0,), (1.0,)],
        {(0, -1): _NONE_IN_FIRST_INTERVAL, (0, 1): _ALL_IN_FIRST_INTERVAL},
    ),
    Model(
        "cox-ifr-generalized-salvia-bollinger", "cox", hazards.GENERAL_SALVIA, "omega", {"c": UNIT, "alpha": POSITIVE},
        lambda u, v, _: (exp(-exp(u)), exp(v)),
        lambda c, alpha, _: (np.log(-np.log(c)), np.log(alpha)),
        lambda n, _: [
            (log(2 / n), log(1 / n**2)), (log(0.1 / n), log(0.2 / n**2)), (log(0.3 / n), log(8 / n**2)), (-1.0, 0.0),
        ],
        {(0, -1): _NONE_IN_FIRST_INTERVAL, (1, -1): _GEOMETRIC_HAZARD},
    ),
)  # fmt: skip

MODELS = {model.name: model for model in _MODELS}
