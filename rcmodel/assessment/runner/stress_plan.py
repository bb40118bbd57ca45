"""Every job of a stress test, and the results that their outputs give."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from rcmodel.assessment.evaluation_split import EvaluationSet
from rcmodel.assessment.measurements.baseline import Baseline, Predictions
from rcmodel.assessment.measurements.corruption_sweep import summarize_corruption, sweep_corruption
from rcmodel.assessment.measurements.failure_examples import FailureExamples, collect_failure_examples
from rcmodel.assessment.measurements.fault_campaigns import (
    GuardCampaign,
    MemoryCampaign,
    run_activation_campaign,
    run_guard_campaign,
    run_weight_campaign,
)
from rcmodel.assessment.measurements.fault_sensitivity import FaultSensitivity, run_sensitivity_campaigns
from rcmodel.assessment.measurements.forecasts import fit_forecasts
from rcmodel.assessment.measurements.hardware_metrics import HardwareMetrics, HardwareProfile, compute_hardware_metrics
from rcmodel.assessment.measurements.reliability_study import FailureRecord, run_reliability_study
from rcmodel.assessment.results.limits import Limits
from rcmodel.assessment.results.stress_results import Setup, StressResults
from rcmodel.assessment.runner.job_cache import Job
from rcmodel.assessment.runner.trial_plan import TrialPlan
from rcmodel.assessment.scenarios.corruptions import CORRUPTIONS, Corruption
from rcmodel.data.class_names import format_name_list

PARTS = "corruptions", "hardware", "weak-points", "scenarios", "reliability", "examples"


@dataclass(frozen=True)
class StressPlan:
    setup: Setup
    images: EvaluationSet
    trial_plan: TrialPlan
    corruptions: Mapping[str, Corruption]
    skipped_parts: Collection[str]
    limits: Limits
    profile: HardwareProfile

    def create_jobs(self) -> dict[str, Job]:
        """Return the jobs in the order of `PARTS`."""
        system, split, sizes, seed = self.trial_plan.system, self.trial_plan.split, self.setup.sizes, self.setup.seed
        image_count = sizes.corruption_image_count
        jobs = {
            "corruptions": {
                f"corruption.{name}": Job(
                    partial(sweep_corruption, name, corruption, system, self.images, image_count, seed),
                    is_cacheable=name in CORRUPTIONS,
                )
                for name, corruption in self.corruptions.items()
            },
            "hardware": {
                "weight-faults": Job(partial(run_weight_campaign, system, self.images, sizes, seed)),
                "activation-faults": Job(partial(run_activation_campaign, system, self.images, sizes, seed)),
                "guard-coverage": Job(partial(run_guard_campaign, system, sizes, seed)),
            },
            "weak-points": {"weak-points": Job(partial(run_sensitivity_campaigns, system, self.images, sizes, seed))},
            "scenarios": self.trial_plan.create_jobs(),
            "reliability": {"reliability": Job(partial(run_reliability_study, system, split, sizes, seed))},
            "examples": {"examples": Job(partial(collect_failure_examples, system, split, sizes, seed))},
        }
        return {name: job for part in PARTS if part not in self.skipped_parts for name, job in jobs[part].items()}

    def collect_results(
        self, predictions: Predictions, baseline: Baseline, warnings: list[str], outputs: Mapping[str, Any]
    ) -> StressResults:
        """Summarise the jobs that `outputs` has."""
        thresholds = self.limits.min_accuracy, self.limits.max_silent_error
        corruptions = [
            summarize_corruption(name, [Predictions(**row) for row in sweep], predictions, self.images, *thresholds)
            for name in self.corruptions
            if (sweep := outputs.get(f"corruption.{name}"))
        ]
        scenarios = self.trial_plan.collect_results(outputs)
        record = FailureRecord(**outputs["reliability"]) if "reliability" in outputs else None
        notes = self.get_notes()
        if guard_error := outputs.get("guard-coverage", {}).get("error"):
            notes.append(f"There are no figures with the guard: {guard_error}.")
        return StressResults(
            self.setup,
            baseline,
            limits=self.limits.check_results(baseline, scenarios),
            corruptions=corruptions,
            hardware=self._collect_hardware_metrics(outputs),
            sensitivity=FaultSensitivity.from_outcomes(outputs["weak-points"]) if "weak-points" in outputs else None,
            scenarios=[result for result in scenarios.values() if result],
            failure_record=record,
            forecasts=fit_forecasts(record) if record else None,
            examples=FailureExamples(**outputs["examples"]) if "examples" in outputs else None,
            warnings=warnings,
            notes=notes,
            unfinished_jobs=[name for name in self.create_jobs() if name not in outputs],
        )

    def get_notes(self) -> list[str]:
        """Return what the run leaves out, and why."""
        plan, images, notes = self.trial_plan, self.images, [*self.trial_plan.skipped]
        if self.skipped_parts:
            notes.append(f"Skipped on request: {', '.join(part for part in PARTS if part in self.skipped_parts)}.")
        if images.unused_image_count:
            notes.append(f"The images are a random sample; {images.unused_image_count:,} others were not read.")
        if images.store.unreadable:
            notes.append(f"Not scored, as they cannot be read: {format_name_list(images.store.unreadable)}.")
        if plan.system.recovery == "runtime" and plan.system.replay is None:
            notes.append("The model has no replay file beside it, so its runtime can change prototypes only.")
        is_available = zip(plan.split.hierarchy.classes, plan.split.available_class_mask.tolist(), strict=True)
        if absent := [name for name, available in is_available if not available]:
            notes.append(f"The data has too few images of {format_name_list(absent)} for the scenarios.")
        if unknown := plan.split.unknown_classes:
            notes.append(f"The model has no class {format_name_list(unknown)}; those images serve only as new classes.")
        return notes

    def _collect_hardware_metrics(self, outputs: Mapping[str, Any]) -> HardwareMetrics | None:
        if not outputs.keys() >= {"weight-faults", "activation-faults", "guard-coverage"}:
            return None
        weights = MemoryCampaign.from_json(outputs["weight-faults"])
        activations = outputs["activation-faults"] and MemoryCampaign.from_json(outputs["activation-faults"])
        return compute_hardware_metrics(self.profile, weights, activations, GuardCampaign(**outputs["guard-coverage"]))
