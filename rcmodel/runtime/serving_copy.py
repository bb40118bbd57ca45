"""Exact repair: a full-precision master module and the copy that answers, each guarded by parity."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rckernels.int8 import CheckedLayer
from rcmodel.errors import InputError
from rcmodel.faults import WeightGuard
from rcmodel.faults.tensors import named_tensors
from rcmodel.runtime.events import EventLog
from rcmodel.runtime.settings import RuntimeSettings

MAX_READ_ATTEMPTS = 3
SLICE_BYTES = 1 << 20  # scanned after each read of layers with checksums, in which two flips can cancel
TensorSource = Callable[[], Mapping[str, Tensor]]


class DamagedError(RuntimeError):
    """Weights are damaged beyond exact repair."""


@dataclass
class GuardContext:
    """What all guarded modules of a runtime share."""

    settings: RuntimeSettings
    log: EventLog
    read_saved_tensors: TensorSource = dict  # the model's tensors in the file that was last saved or loaded


class GuardedModule:
    """`source` supplies replacements for the tensors that parity cannot restore."""

    def __init__(self, module: nn.Module, context: GuardContext, source: TensorSource, source_name: str) -> None:
        self.module = module
        self.fault_count = 0  # lets a reader detect a fault that was repaired during its read
        self.is_unrecoverable = False
        self._guard = WeightGuard(module) if context.settings.parity else None
        self._log, self._source, self._source_name = context.log, source, source_name
        self._lock = threading.RLock()
        self._checked = {name: layer for name, layer in module.named_modules() if isinstance(layer, CheckedLayer)}
        self._unchecked_names = [name for name in named_tensors(module) if name.rpartition(".")[0] not in self._checked]
        self._mismatch_count = 0
        for layer in self._checked.values():
            layer.raises_on_mismatch = False

    def verify_read(self, max_bytes: int | None) -> bool:
        """Scan the weights that no checksum covers, or with `max_bytes` a slice, and return whether they are exact."""
        with self._lock:
            if (count := sum(layer.mismatch_count for layer in self._checked.values())) != self._mismatch_count:
                self._mismatch_count, self.fault_count = count, self.fault_count + 1
                self._log.add("fault", 1, "An integer product did not match its checksum, so its batch is repeated.")
                return self.repair_weights()
            if max_bytes is None and self._checked:
                return self.repair_weights(names=self._unchecked_names) and self.repair_weights(SLICE_BYTES)
            return self.repair_weights(max_bytes)

    def repair_weights(self, max_bytes: int | None = None, names: list[str] | None = None) -> bool:
        """Scan and repair, and return whether the weights are exact."""
        with self._lock:
            if self._guard is None or self.is_unrecoverable:
                return not self.is_unrecoverable
            report = self._guard.repair(max_bytes) if names is None else self._guard.repair_tensors(names)
            self.fault_count += bool(report.repaired or not report.intact)
            if bits := sum(report.repaired.values()):
                tensors = list(report.repaired)
                self._log.add("fault", 1, f"Repaired {bits:,} flipped bits from parity.", bits=bits, tensors=tensors)
            if not report.intact:
                names = [*report.damaged, *report.repairable, *report.mismatched]
                self.is_unrecoverable = not self._reload_tensors(self._guard, names)
            return not self.is_unrecoverable

    @torch.no_grad()
    def _reload_tensors(self, guard: WeightGuard, names: list[str]) -> bool:
        try:
            source = self._source()
        except (InputError, OSError) as error:
            source = {}
            self._log.add("notice", None, f"Cannot read {self._source_name}: {error}")
        tensors = named_tensors(self.module)
        for name in {*names, *guard.check().damaged}:  # a partial scan may have missed some
            if name in source and name in tensors and source[name].shape == tensors[name].shape:
                tensors[name].copy_(source[name])
        if is_intact := guard.repair().intact:
            self._log.add("fault", 1, f"Reloaded {len(names)} damaged tensors from {self._source_name}.", tensors=names)
        else:
            self._log.add("fault", None, f"{len(names)} tensors are damaged beyond exact repair.", tensors=names)
        return is_intact


def create_guarded_pair[Module: nn.Module](
    module: Module, prefix: str, create_copy: Callable[[Module], nn.Module], context: GuardContext
) -> tuple[GuardedModule, GuardedModule]:
    """Return the master and its serving copy, which are one object without parity. `prefix` is its name in a model."""

    def read_saved() -> dict[str, Tensor]:
        return {name.removeprefix(prefix): tensor for name, tensor in context.read_saved_tensors().items()}

    def derive_tensors() -> dict[str, Tensor]:
        return named_tensors(create_copy(module)) if master.repair_weights() else {}

    master = GuardedModule(module, context, read_saved, "the saved state")
    if not context.settings.parity:
        return master, master
    return master, GuardedModule(create_copy(module), context, derive_tensors, "the master copy")


def read_verified[T](modules: Sequence[GuardedModule], read: Callable[[], T], max_bytes: int | None = None) -> T:
    """Return `read()` under exact weights. The scan follows the read, so it also detects a fault during the read."""
    for _ in range(MAX_READ_ATTEMPTS):
        fault_counts = [module.fault_count for module in modules]
        result = read()
        if not all(module.verify_read(max_bytes) for module in modules):
            break
        if fault_counts == [module.fault_count for module in modules]:
            return result
    raise DamagedError("the model's weights are damaged beyond exact repair")


@dataclass
class WeightCheck:
    """A `state_dict` pre-hook that repairs `modules` or raises DamagedError. A copied model gets an empty one."""

    modules: Sequence[GuardedModule] = ()

    def __call__(self, *_: object) -> None:
        read_verified(self.modules, lambda: None)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return WeightCheck, ()
