"""From fault campaigns and a soft-error rate to rates of silently wrong answers."""

import math
from dataclasses import dataclass, replace

from rcmodel.assessment.measurements.fault_campaigns import GuardCampaign, MemoryCampaign
from rcmodel.errors import check_ranges
from rcmodel.proportions import (
    Estimate,
    combine_strata,
    compute_effective_count,
    compute_worst_margin,
    estimate_proportion,
    estimate_weighted_proportion,
)

FIT_HOURS = 1e9  # one FIT is one event in this many hours
BITS_PER_MBIT = 1e6


@dataclass(frozen=True)
class HardwareProfile:
    """The deployment that the rates are computed for. The defaults are placeholders for the user's own values."""

    fit_per_mbit: float = 1000.0  # single-bit upsets per 1e9 hours in 1e6 bits, after any hardware ECC
    images_per_second: float = 1.0
    reload_hours: float = 24.0  # between reloads of the weights, which end an unrepaired fault

    def __post_init__(self) -> None:
        check_ranges(
            self, {"fit_per_mbit": (1e-9, 1e12), "images_per_second": (1e-6, 1e9), "reload_hours": (1e-6, 1e6)}
        )

    @property
    def answers_per_fault(self) -> float:
        """The mean number of answers between an upset and the next reload."""
        return max(1.0, 3600 * self.images_per_second * self.reload_hours / 2)


@dataclass(frozen=True)
class MemoryMetrics:
    megabits: float
    upset_fit: float
    margin: float  # the widest 95% margin that this number of flips can have
    image_count: int
    silent: Estimate  # the fraction of answers that one flip changes, with a finite output
    detectable: Estimate  # the fraction that it makes non-finite, or that raise an exception
    silent_answers_per_hour: Estimate  # without the guard


@dataclass(frozen=True)
class GuardMetrics:
    diagnostic_coverage: Estimate
    detection_latency_seconds: float  # the time between scans, which is that between answers
    seconds: float | None  # the measured duration of one scan, which adds to the latency
    silent_answers_per_hour: Estimate  # from weights


@dataclass(frozen=True)
class HardwareMetrics:
    profile: HardwareProfile
    weights: MemoryMetrics
    activations: MemoryMetrics | None
    guard: GuardMetrics | None


def compute_hardware_metrics(
    profile: HardwareProfile, weights: MemoryCampaign, activations: MemoryCampaign | None, guard: GuardCampaign
) -> HardwareMetrics:
    weight_metrics = _compute_memory_metrics(profile, weights, profile.answers_per_fault)
    activation_metrics = _compute_memory_metrics(profile, activations, 1.0) if activations else None
    if not guard.restored:
        return HardwareMetrics(profile, weight_metrics, activation_metrics, None)
    coverage, silent = estimate_proportion(guard.restored), weight_metrics.silent

    def compute_rate(silent_fraction: float, covered_fraction: float) -> float:
        # A covered upset can still reach the one answer that is computed between it and the next scan.
        exposed_answers = covered_fraction + (1 - covered_fraction) * profile.answers_per_fault
        return weight_metrics.upset_fit / FIT_HOURS * silent_fraction * exposed_answers

    rate = replace(
        silent,
        value=compute_rate(silent.value, coverage.value),
        low=compute_rate(silent.low, coverage.high),
        high=compute_rate(silent.high, coverage.low),
    )
    guard_metrics = GuardMetrics(coverage, 1 / profile.images_per_second, guard.seconds, rate)
    return HardwareMetrics(profile, weight_metrics, activation_metrics, guard_metrics)


def _compute_memory_metrics(profile: HardwareProfile, campaign: MemoryCampaign, answer_count: float) -> MemoryMetrics:
    """`answer_count` is the number of answers that one upset in this memory can reach."""
    megabits = campaign.bit_count / BITS_PER_MBIT
    upset_fit = megabits * profile.fit_per_mbit
    strata, fractions = campaign.strata, [stratum.fraction for stratum in campaign.strata]
    silent = combine_strata([estimate_weighted_proportion(row.silent, row.weights) for row in strata], fractions)
    detectable = combine_strata(
        [estimate_weighted_proportion(row.detectable, row.weights) for row in strata], fractions
    )
    factor = upset_fit / FIT_HOURS * answer_count
    return MemoryMetrics(
        megabits,
        upset_fit,
        math.hypot(*(row.fraction * compute_worst_margin(compute_effective_count(row.weights)) for row in strata)),
        campaign.image_count,
        silent,
        detectable,
        replace(silent, value=factor * silent.value, low=factor * silent.low, high=factor * silent.high),
    )
