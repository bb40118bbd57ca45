"""The reliability study: intervals of attack and adaptation, recorded as failure data."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from rcmodel.assessment.adapters.system_config import System
from rcmodel.assessment.evaluation_split import EvaluationSplit
from rcmodel.assessment.scenarios.disturbances import Attack
from rcmodel.assessment.scenarios.stream_simulator import Attacker, StreamSimulator
from rcmodel.assessment.scenarios.trial import Trial
from rcmodel.assessment.scenarios.trial_runner import TrialRunner, open_simulator
from rcmodel.assessment.sizes import Sizes

CLEAN_INTERVAL_COUNT = 3
MAX_EPSILON_FACTOR = 4 / 3  # of `Sizes.epsilon`
COUNTS_FILE, TIMES_FILE, PERFORMANCE_FILE = "failure_counts.csv", "failure_times.csv", "performance.csv"
ATTACKED_COUNTS_FILE = "failure_counts_attacked.csv"


@dataclass
class FailureRecord:
    """A failure is a wrong class that was accepted, and time is the number of images scored."""

    ends: list[int] = field(default_factory=list)  # of the intervals
    failure_times: list[int] = field(default_factory=list)
    accuracy: list[float] = field(default_factory=list)
    epsilon: list[int] = field(default_factory=list)  # in steps of 1/255
    pgd: list[float] = field(default_factory=list)  # the fraction of the attacks that use PGD and not FGSM

    @property
    def counts(self) -> list[int]:
        return np.diff(np.searchsorted(self.failure_times, [0, *self.ends], side="right")).tolist()

    @property
    def attacked_counts(self) -> list[int]:
        return self.counts[CLEAN_INTERVAL_COUNT:]

    @property
    def attacked_ends(self) -> list[int]:
        """Counted from the start of the attack."""
        return [end - self.ends[CLEAN_INTERVAL_COUNT - 1] for end in self.ends[CLEAN_INTERVAL_COUNT:]]

    @property
    def covariates(self) -> dict[str, list[float]]:
        """All are known before their interval is scored. An interval's own test figures would leak its count."""
        return {
            "Epsilon": [*self.epsilon],
            "EpsilonChange": [*np.diff(self.epsilon, prepend=0).tolist()],
            "PGD": self.pgd,
            "PreviousAccuracy": [self.accuracy[0], *self.accuracy[:-1]],
        }

    def format_tables(self) -> dict[str, str]:
        """Return the text of each CSV file, by its name."""
        times = np.array(self.failure_times, dtype=int)
        tables = {
            COUNTS_FILE: {"T": self.ends, "FC": self.counts, "CFC": np.cumsum(self.counts), **self.covariates},
            ATTACKED_COUNTS_FILE: {"T": self.attacked_ends, "FC": self.attacked_counts},
            TIMES_FILE: {"FN": 1 + np.arange(len(times)), "IF": np.diff(times, prepend=0), "FT": times},
            PERFORMANCE_FILE: {"T": self.ends, "performance": self.accuracy, **self.covariates},
        }
        return {name: pd.DataFrame(table).to_csv(index=False, lineterminator="\n") for name, table in tables.items()}


def run_reliability_study(system: System, split: EvaluationSplit, sizes: Sizes, seed: int) -> FailureRecord:
    """In each interval after the clean ones, attack half of the images, score, and then adapt on the labeled stream.

    No image is scored twice: the reliability models assume independent failures, and a repeated image would fail again.
    """
    record, max_epsilon = FailureRecord(), round(255 * MAX_EPSILON_FACTOR * sizes.epsilon)
    with open_simulator(system, split, sizes, seed) as simulator:
        runner = TrialRunner(simulator, Trial(seed), labeled_fraction=1.0)
        for interval, indices in enumerate(_assign_images(simulator, sizes)):
            epsilon, pgd_fraction = 0, 0.0
            if is_attacked := interval >= CLEAN_INTERVAL_COUNT:
                epsilon, pgd_fraction = 1 + simulator.draw_seed() % max_epsilon, simulator.draw_seed() % 11 / 10
                simulator.attacker = _create_mixed_attacker(simulator, epsilon, pgd_fraction)
                simulator.invalidate_caches()
            score, start = simulator.score_images(indices), record.ends[-1] if record.ends else 0
            record.failure_times += (start + 1 + score.is_silent_error.nonzero()[:, 0]).tolist()
            record.ends.append(start + len(indices))
            record.accuracy.append(score.accuracy[0])
            record.epsilon.append(epsilon)
            record.pgd.append(pgd_fraction)
            for _ in range(max(1, sizes.control // sizes.intervals)):
                runner.run_iteration(is_attacked)
    return record


def _assign_images(simulator: StreamSimulator, sizes: Sizes) -> Tensor:
    """Return disjoint indices [intervals, images]: a random order of one image from each group of near-duplicates."""
    indices = simulator.get_scoring_indices()
    indices = indices[torch.randperm(len(indices), generator=simulator.generator)]
    first_rows = np.unique(simulator.split.scoring_groups[indices].numpy(), return_index=True)[1]
    indices = indices[np.sort(first_rows)]
    interval_count = min(CLEAN_INTERVAL_COUNT + sizes.intervals, len(indices))
    image_count = min(2 * sizes.attacked, len(indices) // interval_count)
    return indices[: interval_count * image_count].view(interval_count, image_count)


def _create_mixed_attacker(simulator: StreamSimulator, epsilon: int, pgd_fraction: float) -> Attacker:
    def attack_half(images: Tensor, labels: Tensor) -> Tensor:
        half = torch.randperm(len(images), generator=simulator.generator)[: (len(images) + 1) // 2]
        images = images.clone()
        for name, rows in zip(("pgd", "fgsm"), half.tensor_split([round(pgd_fraction * len(half))]), strict=True):
            if len(rows):
                images[rows] = Attack(name, epsilon / 255).attack_images(simulator, images[rows], labels[rows])
        return images

    return attack_half
