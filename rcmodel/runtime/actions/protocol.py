"""What an action receives and returns."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch

from rcmodel.io.state_file import Stateful
from rcmodel.runtime.buffers import LabeledBuffer, UnlabeledBuffer
from rcmodel.runtime.samples import LabeledSample, split_samples
from rcmodel.runtime.settings import RuntimeSettings
from rcmodel.runtime.tasks import Candidate
from rcmodel.runtime.versions import VersionStore


@dataclass
class ActionContext:
    """An action reads these and advances `generator`; it modifies nothing else."""

    settings: RuntimeSettings
    versions: VersionStore
    labeled: LabeledBuffer
    unlabeled: UnlabeledBuffer
    generator: torch.Generator
    has_replay: bool
    accuracy_floor: float | None = None  # the minimum accuracy on the replay validation samples

    def split_samples(self) -> tuple[list[LabeledSample], list[LabeledSample]]:
        return split_samples(self.labeled.get_samples(), self.versions.current.model)


class Action(Stateful, ABC):
    @abstractmethod
    def run_steps(self, step_count: int) -> Candidate | None:
        """Run at most `step_count` backbone training steps, and return a candidate if one is due."""
