"""Comparison of fits to the same data by quasi-AIC, and the set of fits that the data do not reject.

An interval over that set is a profile-likelihood interval in which the model is one more parameter: a fit whose
quasi-AIC is higher contributes a likelihood region that is smaller by the difference.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from rcmodel.reliability.results import compute_critical_value

OVERDISPERSION_SIGNIFICANCE_LEVEL = 0.01
EQUIVALENT_QAIC_DIFFERENCE = 2.0  # the penalty of one parameter: a fit within it keeps its whole likelihood region


class Dispersion(NamedTuple):
    value: float  # Pearson's chi-squared per degree of freedom; NaN if there is none
    degrees_of_freedom: int

    @property
    def is_significant(self) -> bool:
        from scipy.special import chdtrc

        value, degrees_of_freedom = self
        return bool(chdtrc(degrees_of_freedom, value * degrees_of_freedom) < OVERDISPERSION_SIGNIFICANCE_LEVEL)


class Comparable(Protocol):
    log_likelihood: float
    term_count: int

    @property
    def pearson_dispersion(self) -> Dispersion: ...


def compute_qaic(fit: Comparable, dispersion: float = 1.0) -> float:
    return 2 * fit.term_count - 2 * fit.log_likelihood / dispersion


def estimate_dispersion(fits: Sequence[Comparable]) -> Dispersion:
    """Return the dispersion of the fit with the lowest AIC, since that of the others includes their lack of fit."""
    min_aic = min(map(compute_qaic, fits))
    return next(fit for fit in fits if compute_qaic(fit) <= min_aic + 1e-4).pearson_dispersion


def sort_by_qaic[FitType: Comparable](fits: Sequence[FitType]) -> list[FitType]:
    """Sort `fits` by quasi-AIC if the overdispersion is significant, and otherwise by AIC."""
    dispersion = estimate_dispersion(fits)
    scale = dispersion.value if dispersion.is_significant else 1.0
    min_qaic = min(compute_qaic(fit, scale) for fit in fits)
    return sorted(fits, key=lambda fit: round(compute_qaic(fit, scale) - min_qaic, 4))


def compute_radii[FitType: Comparable](fits: Sequence[FitType], level: float) -> list[tuple[FitType, float]]:
    """Return each fit that is not rejected at `level`, with the radius of its likelihood region.

    The first of `fits` is the selected one, and always has the full radius.
    """
    dispersion = estimate_dispersion(fits)
    scale = dispersion.value if dispersion.value > 1 else 1.0
    # With few degrees of freedom Student's t is very wide, which a dispersion that may well be 1 does not justify.
    degrees_of_freedom = dispersion.degrees_of_freedom if dispersion.is_significant else math.inf
    threshold = compute_critical_value(level, degrees_of_freedom) ** 2
    max_equivalent_qaic = min(compute_qaic(fit, scale) for fit in fits) + EQUIVALENT_QAIC_DIFFERENCE
    radii = [(fits[0], math.sqrt(scale * threshold))]
    for fit in fits[1:]:
        margin = threshold - max(compute_qaic(fit, scale) - max_equivalent_qaic, 0)
        if margin > 0.01 * threshold:
            radii.append((fit, math.sqrt(scale * margin)))
    return radii
