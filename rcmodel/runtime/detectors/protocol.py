"""What a detector receives and returns."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from rcmodel.io.state_file import Stateful
from rcmodel.runtime.detectors.label_window import LabelWindow
from rcmodel.runtime.samples import Samples, UnlabeledSample
from rcmodel.runtime.settings import RuntimeSettings
from rcmodel.runtime.versions import ModelVersion


@dataclass(frozen=True)
class Batch:
    """The observations of one round."""

    version: ModelVersion
    samples: Samples  # all active labeled samples
    new_samples: Samples  # those first predicted in this round
    window: LabelWindow  # the recent ones; empty if `new_samples` is
    window_start: int  # samples before this sequence number have been acted on
    next_sequence_number: int
    new_unlabeled: Sequence[UnlabeledSample]
    recent_unlabeled: Sequence[UnlabeledSample]
    duplicate_radius: float
    is_complete: bool  # all labels follow one rule, and no more will arrive


@dataclass(frozen=True)
class Detection:
    detector: str
    since: int  # the sequence number of the first labeled sample that may be affected
    details: dict[str, Any] = field(default_factory=dict)


class Detector(Stateful, ABC):
    name: ClassVar[str]  # its key in the stored state
    STORED_KEYS = "start"

    def __init__(self, settings: RuntimeSettings) -> None:
        self.settings = settings
        self.start = 0

    @abstractmethod
    def update(self, batch: Batch) -> list[Detection]: ...

    def reset(self, start: int) -> None:
        """Ignore the labeled samples before the sequence number `start`."""
        self.start = start
