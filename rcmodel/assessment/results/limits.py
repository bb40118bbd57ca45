"""The limits that a user sets, and whether the measurements show that they hold."""

from collections.abc import Mapping
from dataclasses import dataclass

from rcmodel.assessment.measurements.baseline import Baseline
from rcmodel.assessment.scenarios.summary import ScenarioResult, Status
from rcmodel.errors import InputError
from rcmodel.proportions import Estimate


@dataclass(frozen=True)
class LimitResult:
    name: str  # the field of `Limits`
    threshold: float
    scenario: str | None  # None for the undisturbed test set
    estimate: Estimate | None  # None if it was not measured
    status: Status


@dataclass(frozen=True)
class Limits:
    min_accuracy: float | None = None
    max_silent_error: float | None = None
    min_resilience: float | None = None

    def __post_init__(self) -> None:
        for name, max_value in (("min_accuracy", 1), ("max_silent_error", 1), ("min_resilience", 2)):
            if (value := getattr(self, name)) is not None and not 0 <= value <= max_value:
                example = 0.05 if name == "max_silent_error" else 0.9
                raise InputError(f"{name} must be a fraction from 0 to {max_value}, such as {example}, got {value}")

    def check_results(self, baseline: Baseline, scenarios: Mapping[str, ScenarioResult | None]) -> list[LimitResult]:
        """The limits on the test set are judged by their intervals. `scenarios` has None for an unfinished one."""
        results = []
        if (threshold := self.min_accuracy) is not None:
            accuracy = baseline.accuracy
            status = _get_status(accuracy.low >= threshold, accuracy.high < threshold)
            results.append(LimitResult("min_accuracy", threshold, None, accuracy, status))
        if (threshold := self.max_silent_error) is not None:
            error = baseline.silent_error
            status = _get_status(error.high <= threshold, error.low > threshold)
            results.append(LimitResult("max_silent_error", threshold, None, error, status))
        if (threshold := self.min_resilience) is not None:
            results += (_check_resilience(threshold, name, scenario) for name, scenario in scenarios.items())
        return results


def _check_resilience(threshold: float, name: str, scenario: ScenarioResult | None) -> LimitResult:
    """R passes on its estimate: a lower bound of 0.9 would take 36 trials of bit faults, even with no loss in any."""
    if scenario is None:
        return LimitResult("min_resilience", threshold, name, None, "inconclusive")
    resilience = scenario.levels[0].resilience
    status = _get_status(resilience.value >= threshold, resilience.high < threshold and scenario.is_long_enough)
    return LimitResult("min_resilience", threshold, name, resilience, status)


def _get_status(is_met: bool, is_violated: bool) -> Status:
    return "pass" if is_met else "fail" if is_violated else "inconclusive"
