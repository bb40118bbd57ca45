"""What a scenario disturbs: our runtime, or a module with or without a guard."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from functools import partial
from typing import NamedTuple, TypedDict

import torch
from torch import Tensor, nn

from rcmodel.acceleration import choose_fast_dtype
from rcmodel.assessment.adapters.answers import Answers, ReferenceModel, predict_directly, predict_in_batches
from rcmodel.data import Hierarchy
from rcmodel.faults import Fault, WeightGuard, inject, named_tensors
from rcmodel.model.classifier import UNKNOWN
from rcmodel.runtime import Runtime


class EventRecord(TypedDict):
    kind: str
    rung: int | None
    message: str


class StreamBatch(NamedTuple):
    unlabeled: Tensor
    labeled: Tensor
    class_names: list[str]  # of `labeled`


class Adapter(ABC):
    """A classifier in operation. Images are uint8 batches on its device."""

    reads_stream = True  # if false, `process_batch` ignores its images, so they need not be generated
    is_randomized = False  # whether the same image may get different answers
    hierarchy: Hierarchy
    module: nn.Module  # what an attacker sees
    memory: nn.Module  # the module whose weights inference reads

    @abstractmethod
    def get_state(self) -> Hashable:
        """Return a value that changes whenever the adapter's own actions may have changed an answer."""

    @abstractmethod
    def get_answers(self, pixels: Tensor) -> Answers:
        """Return the answers of the current weights on the CPU, for any number of images, and learn nothing."""

    @abstractmethod
    def process_batch(self, batch: StreamBatch, is_disturbed: bool) -> list[EventRecord]:
        """Take one batch of the stream, and run one round of recovery."""

    def get_attack_target(self, example: Tensor) -> nn.Module:
        """Return `module`, or a faster equivalent for images like the floats `example`."""
        return self.module

    def inject_fault(self, fault: Fault, seed: int) -> tuple[int, int]:
        """Flip bits in `memory`. Return the number of flips, and of tensors that were exposed to them."""
        tensors = get_weight_tensors(self.memory)
        return len(inject(self.memory, fault, seed, include=list(tensors))), len(tensors)


class RuntimeAdapter(Adapter):
    """Our classifier in its runtime, which is never told of a disturbance."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime

    @property
    def hierarchy(self) -> Hierarchy:  # type: ignore[override]
        return self.runtime.serving.hierarchy

    @property
    def module(self) -> nn.Module:  # type: ignore[override]
        return self.runtime.model

    @property
    def memory(self) -> nn.Module:  # type: ignore[override]
        return self.runtime.serving

    @property
    def is_randomized(self) -> bool:  # type: ignore[override]
        return self.runtime.is_randomized

    def get_attack_target(self, example: Tensor) -> nn.Module:
        return self.runtime.create_attack_target()

    def get_state(self) -> Hashable:
        # An update replaces the serving module. A repair writes in place, which increments a tensor's version.
        serving = self.runtime.serving
        write_count = sum(tensor._version for tensor in named_tensors(serving).values())
        return serving, self.runtime.health, self.runtime.is_under_attack, write_count

    def get_answers(self, pixels: Tensor) -> Answers:
        def score_batch(batch: Tensor) -> Answers:
            judgement = self.runtime.score(batch)
            # An answer that is marked as under attack is not silent.
            return Answers(judgement.nearest, (judgement.level == 0) & (not self.runtime.is_under_attack))

        return predict_in_batches(score_batch, pixels)

    def process_batch(self, batch: StreamBatch, is_disturbed: bool) -> list[EventRecord]:
        if len(batch.unlabeled):
            self.runtime.judge(batch.unlabeled)
        if batch.class_names:
            self.runtime.teach(batch.labeled, batch.class_names)
        return [EventRecord(kind=event.kind, rung=event.rung, message=event.message) for event in self.runtime.update()]


class StaticModelAdapter(Adapter):
    """A module with no recovery. While its weights equal those of `reference`, it takes its answers from there."""

    reads_stream = False

    def __init__(self, module: nn.Module, hierarchy: Hierarchy, reference: ReferenceModel | None = None) -> None:
        self.module = self.memory = module.eval()
        self.hierarchy = hierarchy
        self.update_count = 0
        self._reference = reference

    def get_state(self) -> Hashable:
        return self.update_count

    def get_answers(self, pixels: Tensor) -> Answers:
        if self._reference and self._reference.cache.is_valid_for(self.module):
            return self._reference.get_answers(pixels)
        return predict_in_batches(partial(predict_directly, self.module), pixels)

    def get_attack_target(self, example: Tensor) -> nn.Module:
        is_fastest = choose_fast_dtype(example.device) == torch.float32  # else the attack makes a faster copy itself
        if is_fastest and self._reference and self._reference.cache.is_valid_for(self.module):
            return self._reference.get_fast_model(example)
        return self.module

    def process_batch(self, batch: StreamBatch, is_disturbed: bool) -> list[EventRecord]:
        return []


class GuardedModelAdapter(StaticModelAdapter):
    """A module whose `WeightGuard` repairs it before each batch. It refuses every image if the repair fails."""

    def __init__(self, module: nn.Module, hierarchy: Hierarchy, reference: ReferenceModel | None = None) -> None:
        super().__init__(module, hierarchy, reference)
        self._guard = WeightGuard(self.module)
        self._events: list[EventRecord] = []
        self._is_intact = True

    def get_answers(self, pixels: Tensor) -> Answers:
        report = self._guard.repair()
        if bit_count := sum(report.repaired.values()):
            self._events.append(EventRecord(kind="fault", rung=1, message=f"Repaired {bit_count:,} bits from parity."))
        if self._is_intact and not report.intact:
            self._events.append(EventRecord(kind="degraded", rung=4, message="The repair failed; refusing all images."))
        self._is_intact = report.intact
        nearest, accepted = super().get_answers(pixels)
        return Answers(nearest if report.intact else torch.full_like(nearest, UNKNOWN), accepted & report.intact)

    def process_batch(self, batch: StreamBatch, is_disturbed: bool) -> list[EventRecord]:
        events, self._events = self._events, []
        return events


def get_weight_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return the tensors that faults are injected into: floating-point and 8-bit quantised ones.

    Wider integers are indices and counters. An index out of range would end the whole process on a GPU.
    """
    return {
        name: tensor
        for name, tensor in named_tensors(module).items()
        if tensor.numel() and (tensor.is_floating_point() or tensor.dtype in (torch.int8, torch.uint8))
    }
