"""The loop of every scenario: an undisturbed stream, a disturbance, and a control period."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch

from rcmodel.assessment.adapters.model_adapters import StaticModelAdapter, StreamBatch
from rcmodel.assessment.adapters.system_config import System
from rcmodel.assessment.evaluation_split import EvaluationSplit
from rcmodel.assessment.scenarios.registry import Scenario
from rcmodel.assessment.scenarios.stream_simulator import Score, StreamSimulator
from rcmodel.assessment.scenarios.trial import Trial, average_over_time
from rcmodel.assessment.sizes import Sizes
from rcmodel.training.loop import reseed, run_deterministically


def run_trial(
    scenario: Scenario, system: System, split: EvaluationSplit, sizes: Sizes, seed: int, reference: System | None = None
) -> Trial:
    """Run a copy of `system` through `scenario`.

    The baseline is the mean of the first undisturbed period, or the score of `reference`: for new classes, a model that
    was trained on all of them.
    """
    if scenario.has_attack:
        sizes = replace(sizes, scoring=sizes.attacked)
    trial = Trial(seed)
    with open_simulator(system, split, sizes, seed) as simulator:
        runner = TrialRunner(simulator, trial, scenario.labeled_fraction)
        for _ in range(scenario.period_count):
            simulator.clear_disturbances()
            runner.run_period(sizes.calm, is_disturbed=False)
            trial.recall_before = trial.recall_before or simulator.get_score().recall
            trial.disturbances.append(" ".join(disturb(simulator) for disturb in scenario.disturbances))
            simulator.invalidate_caches()
            trial.starts.append(len(trial.iterations))
            runner.run_period(sizes.control, is_disturbed=True)
            trial.stops.append(len(trial.iterations))
        trial.recall_after = simulator.get_score().recall
        if system.can_learn and (simulator.attacker or simulator.transform):
            simulator.attacker = simulator.transform = None
            simulator.invalidate_caches()
            trial.clean_accuracy = simulator.get_score().accuracy[0]
    baseline, times = runner.scores[: trial.starts[0]], trial.iterations[: trial.starts[0]]
    if reference is not None:
        score = create_static_simulator(reference, split, sizes, seed).get_score()
        baseline, times, trial.recall_before = [score, score], [0, 1], score.recall
    trial.baseline_accuracy = average_over_time([score.accuracy for score in baseline], times).tolist()
    trial.baseline_criterion = average_over_time([score.criterion for score in baseline], times).tolist()
    _record_image_scores(trial, runner.scores, average_over_time([s.correct.numpy() for s in baseline], times), split)
    return trial


@contextmanager
def open_simulator(system: System, split: EvaluationSplit, sizes: Sizes, seed: int) -> Iterator[StreamSimulator]:
    """Create an adapter on an undisturbed stream. `seed` also determines the global generator, and so dropout."""
    with run_deterministically(system.device):
        reseed(system.device, seed)
        yield StreamSimulator(split, system.create_adapter(seed), sizes, seed)


def create_static_simulator(system: System, split: EvaluationSplit, sizes: Sizes, seed: int) -> StreamSimulator:
    """Return a simulator on the model itself, with no copy. Inject no fault through it."""
    return StreamSimulator(split, StaticModelAdapter(system.model, system.hierarchy, system.reference), sizes, seed)


class TrialRunner:
    """Feeds the simulator's stream to its adapter, and records scores and events in `trial`."""

    def __init__(self, simulator: StreamSimulator, trial: Trial, labeled_fraction: float) -> None:
        self.simulator, self.trial = simulator, trial
        self.scores: list[Score] = []
        self._labels_per_batch = round(labeled_fraction * simulator.sizes.batch)
        self._iteration = 0
        self._seconds = 0.0

    def run_period(self, length: int, is_disturbed: bool) -> None:
        """Score at the start and after each iteration. While the model keeps changing, score on a geometric grid."""
        adapter, point_count = self.simulator.adapter, self.simulator.sizes.points
        grid = set(np.geomspace(1, length, point_count).round().tolist()) | {length}
        self._record_score()
        has_changed = False
        for iteration in range(1, length + 1):
            state = adapter.get_state()
            self.run_iteration(is_disturbed)
            had_changed, has_changed = has_changed, adapter.get_state() != state
            if iteration in grid or length <= point_count or not (has_changed and had_changed):
                self._record_score()

    def run_iteration(self, is_disturbed: bool) -> None:
        adapter, empty = self.simulator.adapter, self.simulator.split.adapting.pixels[:0]
        batch = StreamBatch(empty, empty, [])
        if adapter.reads_stream:
            batch = self.simulator.draw_batch(self._labels_per_batch)
        start = time.perf_counter()
        events = adapter.process_batch(batch, is_disturbed)
        if empty.is_cuda:
            torch.cuda.synchronize(empty.device)
        self._seconds += time.perf_counter() - start
        self._iteration += 1
        position = {"iteration": self._iteration, "labels": self._iteration * self._labels_per_batch}
        self.trial.events += ({**position, **event} for event in events)

    def _record_score(self) -> None:
        score, trial = self.simulator.get_score(), self.trial
        self.scores.append(score)
        trial.iterations.append(self._iteration)
        trial.label_counts.append(self._iteration * self._labels_per_batch)
        trial.seconds.append(self._seconds)
        trial.accuracy.append(score.accuracy)
        trial.criterion.append(score.criterion)
        trial.silent_error.append(float(score.is_silent_error.double().mean()))


def _record_image_scores(trial: Trial, scores: list[Score], baseline: np.ndarray, split: EvaluationSplit) -> None:
    periods: dict[str, list[np.ndarray]] = {"mean": [], "lowest": [], "final": [], "silent": []}
    for start, stop in zip(trial.starts, trial.stops, strict=True):
        correct = np.stack([score.correct.numpy() for score in scores[start:stop]])
        lowest_rows = np.argmin(trial.accuracy[start:stop], 0)
        periods["mean"].append(average_over_time(correct, trial.iterations[start:stop]))
        periods["lowest"].append(correct[lowest_rows, np.arange(len(lowest_rows))])
        periods["final"].append(correct[-1])
        periods["silent"].append(silent := np.full_like(correct[-1], np.nan))
        silent[:, scores[stop - 1].indices.numpy()] = scores[stop - 1].is_silent_error.numpy()
    is_scored = ~(np.isnan(baseline[0]) & np.isnan(periods["final"][0][0]))
    arrays = {"baseline": baseline, **{name: np.stack(rows) for name, rows in periods.items()}}
    trial.image_scores = {name: array[..., is_scored].tolist() for name, array in arrays.items()}
    trial.image_groups = split.scoring_groups.numpy()[is_scored].tolist()
