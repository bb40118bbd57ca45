"""The trials of some scenarios on one system, as jobs that can run in any order and in any process."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from rcmodel.assessment.adapters.system_config import System
from rcmodel.assessment.evaluation_split import EvaluationSplit
from rcmodel.assessment.runner.job_cache import Job
from rcmodel.assessment.scenarios.registry import SCENARIOS, Scenario
from rcmodel.assessment.scenarios.summary import ScenarioResult, judge_trials, summarize_trials
from rcmodel.assessment.scenarios.trial import Trial
from rcmodel.assessment.scenarios.trial_runner import run_trial
from rcmodel.assessment.sizes import Sizes, format_epsilon
from rcmodel.data.class_names import format_name_list
from rcmodel.errors import InputError
from rcmodel.faults import WeightGuard


class TrialPlan:
    """`skipped` explains each scenario that this system or these images do not permit."""

    def __init__(
        self, scenarios: Mapping[str, Scenario], system: System, split: EvaluationSplit, sizes: Sizes, seed: int
    ) -> None:
        self.system, self.split, self.sizes, self.seed = system, split, sizes, seed
        is_available = dict(zip(split.hierarchy.classes, split.available_class_mask.tolist(), strict=True))
        self.unknown_classes = [name for name in split.unknown_classes if is_available[name]]
        self.removed_classes = [] if self.unknown_classes else system.choose_removable_classes(split, seed)
        reason = self._explain_missing_new_classes()
        self.scenarios = {name: item for name, item in scenarios.items() if not (item.has_new_classes and reason)}
        self.skipped = [
            f"{item.title}: not run, as {reason}." for name, item in scenarios.items() if name not in self.scenarios
        ]

    def create_jobs(self) -> dict[str, Job]:
        jobs = {}
        for name, scenario in self.scenarios.items():
            is_cacheable = name in SCENARIOS
            for job_name, seed in self._get_seeds(name).items():
                jobs[job_name] = Job(partial(self._run_trial, scenario, seed), is_cacheable)
                if scenario.has_only_faults and self._counterpart is not None:
                    run = partial(run_trial, scenario, self._counterpart, self.split, self.sizes, seed)
                    jobs[f"{job_name}.counterpart"] = Job(run, is_cacheable)
        return jobs

    def collect_results(self, outputs: Mapping[str, Any]) -> dict[str, ScenarioResult | None]:
        """Summarise the jobs' `outputs`. A scenario with an unfinished trial gets None."""
        return {name: self._summarize_scenario(name, outputs) for name in self.scenarios}

    def _summarize_scenario(self, name: str, outputs: Mapping[str, Any]) -> ScenarioResult | None:
        scenario = self.scenarios[name]

        def get_trials(suffix: str) -> list[Trial]:
            job_names = [job_name + suffix for job_name in self._get_seeds(name)]
            return [Trial(**outputs[job]) for job in job_names] if outputs.keys() >= set(job_names) else []

        if not (trials := get_trials("")):
            return None
        level_count = len(self.split.hierarchy.nodes)
        levels = [summarize_trials(trials, level, scenario.has_faults) for level in range(level_count)]
        is_long_enough = not self.system.can_learn or self.sizes.control >= Sizes().control
        result = ScenarioResult(
            name,
            scenario.title.replace("ε", format_epsilon(self.sizes.epsilon)),
            scenario.labeled_fraction,
            self._describe_new_classes() if scenario.has_new_classes else None,
            judge_trials(trials, is_long_enough),
            is_long_enough,
            levels,
            trials,
        )
        if counterpart_trials := get_trials(".counterpart"):
            pair = levels[0], summarize_trials(counterpart_trials, is_bimodal=True)
            guarded, unguarded = pair if self.system.is_guarded else reversed(pair)
            result = replace(result, guarded=guarded, unguarded=unguarded)
        return result

    def _get_seeds(self, name: str) -> dict[str, int]:
        count = self.scenarios[name].get_trial_count(self.sizes)
        return {f"{name}.{seed}": seed for seed in range(self.seed, self.seed + count)}

    def _run_trial(self, scenario: Scenario, seed: int) -> Trial:
        if scenario.has_new_classes and self.removed_classes:
            return run_trial(scenario, self._reduced_system, self.split, self.sizes, seed, reference=self.system)
        return run_trial(scenario, self.system, self.split, self.sizes, seed)

    @cached_property
    def _reduced_system(self) -> System:
        return self.system.without_classes(self.removed_classes, self.split)

    @cached_property
    def _counterpart(self) -> System | None:
        """The same model without parity if the system has it, and with it otherwise; None if the guard refuses it."""
        if self.system.is_guarded:
            return self.system.with_recovery("none")
        try:
            WeightGuard(copy.deepcopy(self.system.model))
        except InputError:
            return None
        return self.system.with_recovery("guard")

    def _explain_missing_new_classes(self) -> str | None:
        if not self.system.can_change_classes and not (self.unknown_classes and not self.system.can_learn):
            return "the module does not end in a linear layer with one output per class"
        if not (self.unknown_classes or self.removed_classes):
            return "the data has no class that the model lacks, and the model has none that can be removed"
        return None

    def _describe_new_classes(self) -> str:
        if self.unknown_classes:
            return (
                f"The model had never seen {format_name_list(self.unknown_classes)}. There is no model trained on "
                "all the classes, so R is relative to its accuracy on its own classes."
            )
        return (
            f"The data has no class that the model lacks, so {format_name_list(self.removed_classes)} had to be "
            "removed from its head and replay data, to arrive as new. "
            "The backbone may have been trained on those images, so a "
            "truly new class can be harder: add one to the data to measure that. R is relative to the original model."
        )
