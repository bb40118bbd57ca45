"""Everything that a stress test measured."""

from dataclasses import dataclass
from typing import Any

from rcmodel.assessment.measurements.baseline import Baseline
from rcmodel.assessment.measurements.corruption_sweep import CorruptionResult
from rcmodel.assessment.measurements.failure_examples import FailureExamples
from rcmodel.assessment.measurements.fault_sensitivity import FaultSensitivity
from rcmodel.assessment.measurements.forecasts import Forecasts
from rcmodel.assessment.measurements.hardware_metrics import HardwareMetrics
from rcmodel.assessment.measurements.reliability_study import FailureRecord
from rcmodel.assessment.results.limits import LimitResult
from rcmodel.assessment.results.serialization import encode_results
from rcmodel.assessment.scenarios.summary import ScenarioResult
from rcmodel.assessment.sizes import Sizes


@dataclass(frozen=True)
class Setup:
    """What identifies the run, and repeats it."""

    model: str  # its specification, or the name of its type
    model_file: str | None
    model_sha256: str | None  # of that file
    weights_sha256: str  # of the tensors in memory
    flops: int  # per image
    preprocessing: str
    recovery: str
    learning_rate: float | None  # of plain fine-tuning
    classes: list[str]
    data: str | None  # its path
    data_sha256: str  # of the sorted lines "SHA-256 label" of the scored images
    adapting_count: int  # images that the scenarios adapt on
    scoring_count: int  # other images, which they score on
    unreadable: dict[str, str]
    sizes: Sizes
    seed: int
    device: str
    versions: dict[str, str]
    date: str  # in UTC
    command: str | None


@dataclass(frozen=True)
class StressResults:
    """A part that was skipped, or that an interrupt cut short, is empty or None."""

    setup: Setup
    baseline: Baseline
    limits: list[LimitResult]
    corruptions: list[CorruptionResult]
    hardware: HardwareMetrics | None
    sensitivity: FaultSensitivity | None
    scenarios: list[ScenarioResult]
    failure_record: FailureRecord | None
    forecasts: Forecasts | None
    examples: FailureExamples | None
    warnings: list[str]  # signs that the model or the data is not what the user intended
    notes: list[str]  # what was left out, and why
    unfinished_jobs: list[str]

    @property
    def accuracy(self) -> float:
        return self.baseline.accuracy.value

    @property
    def accuracy_interval(self) -> tuple[float, float]:
        return self.baseline.accuracy.low, self.baseline.accuracy.high

    @property
    def image_count(self) -> int:
        return self.baseline.accuracy.count

    @property
    def weakest(self) -> ScenarioResult | None:
        return min(self.scenarios, key=lambda scenario: scenario.resilience, default=None)

    @property
    def resilience(self) -> float | None:
        """The lowest R of any scenario."""
        return None if self.weakest is None else self.weakest.resilience

    @property
    def limits_hold(self) -> bool:
        return all(limit.status == "pass" for limit in self.limits)

    def to_json(self) -> dict[str, Any]:
        """Return the content of results.json."""
        return encode_results(self)
