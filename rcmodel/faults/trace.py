"""Tracing of one forward pass: when each weight is read, and which module calls a cached output can replace.

The model's own Python runs, so data-dependent checks and branches, which defeat symbolic tracers, are supported.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from rcmodel.faults.forward_interception import has_hooks, intercept_forward
from rcmodel.faults.tensors import find_tensors_and_ties

Span = tuple[float, float]
WHOLE_RUN: Span = (-math.inf, math.inf)

_CONSTANT_TYPES = (type(None), bool, int, float, str, torch.dtype, torch.device)
# These expose a tensor's memory to code outside the dispatcher, which may read or write it.
_UNTRACED_ACCESS_METHODS = {"data_ptr", "numpy", "tolist", "storage", "untyped_storage", "__array__", "__dlpack__"}


@dataclass
class StorageHistory:
    """The history of one storage, on a logical clock that advances at each operator, call entry and call exit."""

    creation_time: int = -1
    first_use: float = math.inf
    last_use: float = -math.inf
    last_write: float = -math.inf


@dataclass
class Call:
    """One call of a module. `next_index` is the index of the first later call that is not nested in it."""

    module: nn.Module
    depth: int
    start: int
    end: int = 0
    next_index: int = 0
    is_reusable: bool = True
    nbytes: int = 0
    outputs: list[StorageHistory] = field(default_factory=list)

    @property
    def is_overwritten(self) -> bool:
        """Whether later code, such as an in-place ReLU, writes into the output."""
        return any(history.last_write > self.end for history in self.outputs)


@dataclass
class Trace:
    """The calls in the order that they began, and the times between which each tensor is read or layer runs."""

    calls: list[Call]
    reads: dict[str, Span]
    output: Any


def trace_forward(model: nn.Module, modules: list[nn.Module], run: Callable[[], Any]) -> Trace:
    """Trace `run()`, which calls `model` once."""
    tracer = _Tracer()
    with intercept_forward(modules, tracer.handle_call), _UntracedAccessMode(tracer), tracer:
        output = run()

    calls_by_module: dict[int, list[Call]] = defaultdict(list)
    for call in tracer.calls:
        calls_by_module[id(call.module)].append(call)
    modules_by_name = dict(model.named_modules(remove_duplicate=False))
    tensors, ties = find_tensors_and_ties(model)
    reads = {}
    for name, tensor in tensors.items():
        history = tracer.get_history(tensor)
        reads[name] = (history.first_use, history.last_use)
    # Native code can read a tensor without being traced, so a tensor counts as read throughout its module's calls.
    for name in (*tensors, *ties):
        module_name = name.rpartition(".")[0]
        while module_name and id(modules_by_name.get(module_name)) not in calls_by_module:
            module_name = module_name.rpartition(".")[0]
        calls, primary_name = calls_by_module[id(modules_by_name[module_name])], ties.get(name, name)
        first, last = reads[primary_name]
        reads[primary_name] = (min(first, calls[0].start), max(last, *(call.end for call in calls)))
    # A layer's output is final only once its hooks have run, just after its call.
    for name, module in modules_by_name.items():
        if calls := calls_by_module[id(module)]:
            reads[name] = (calls[0].start, max(call.end for call in calls) + 0.5)
    return Trace(tracer.calls, reads, output)


def is_cacheable(leaf: Any) -> bool:
    """Return whether a leaf of an output can be cached and reused."""
    if type(leaf) is Tensor:
        return leaf.layout == torch.strided and not (leaf.is_nested or leaf.is_quantized or leaf.requires_grad)
    return isinstance(leaf, _CONSTANT_TYPES)


def _collect_state(module: nn.Module, arguments: Any) -> list[Any]:
    """Return the objects in a module's attributes and a call's arguments, to compare by identity."""
    attributes = [value for name, value in vars(module).items() if name != "_modules" and not name.endswith("_hooks")]
    return tree_leaves((attributes, arguments))


class _Tracer(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self._active_calls: list[Call] = []
        self._histories: dict[StorageWeakRef, StorageHistory] = defaultdict(StorageHistory)
        self._created: list[StorageWeakRef] = []
        self._clock = 0
        self._is_recording = True

    def get_history(self, tensor: Tensor) -> StorageHistory:
        return self._histories[self._get_storage_key(tensor)]

    def _get_storage_key(self, tensor: Tensor) -> StorageWeakRef:
        with torch._C.DisableTorchFunction():
            return StorageWeakRef(tensor.untyped_storage())

    def _advance_clock(self) -> int:
        self._clock += 1
        return self._clock

    def record_access(self, value: Any, *, write: bool) -> None:
        if not self._is_recording:
            return
        now = self._advance_clock()
        for history in (self.get_history(leaf) for leaf in tree_leaves(value) if isinstance(leaf, Tensor)):
            history.first_use, history.last_use = min(history.first_use, now), now
            if write:
                history.last_write = now
                for call in self._active_calls:
                    call.is_reusable &= history.creation_time > call.start

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._is_recording:
            return func(*args, **kwargs)
        if func is not torch.ops.aten.lift_fresh.default:  # its argument is a new tensor, as from `torch.tensor`
            for i, argument in enumerate(func._schema.arguments):
                value = args[i] if i < len(args) else kwargs.get(argument.name)
                self.record_access(value, write=bool(argument.alias_info and argument.alias_info.is_write))
        result = func(*args, **kwargs)
        for key in (self._get_storage_key(leaf) for leaf in tree_leaves(result) if isinstance(leaf, Tensor)):
            if key not in self._histories:
                self._histories[key] = StorageHistory(creation_time=self._advance_clock())
                self._created.append(key)
        return result

    def handle_call(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if has_hooks(module):  # hooks must run in every trial, so the enclosing calls cannot be skipped
            self._mark_active_calls_not_reusable()
        call = Call(module, len(self._active_calls), self._advance_clock())
        call.is_reusable = all(isinstance(leaf, (Tensor, *_CONSTANT_TYPES)) for leaf in tree_leaves((args, kwargs)))
        self.calls.append(call)
        self._active_calls.append(call)
        state, created_count = _collect_state(module, (args, kwargs)), len(self._created)
        try:
            leaves, structure = tree_flatten(forward(*args, **kwargs))
            if list(map(id, state)) != list(map(id, _collect_state(module, (args, kwargs)))):
                self._mark_active_calls_not_reusable()
        except BaseException:
            call.is_reusable = False
            raise
        finally:
            self._active_calls.pop()
            call.end, call.next_index = self._advance_clock(), len(self.calls)

        call.is_reusable = call.is_reusable and bool(self._active_calls) and all(map(is_cacheable, leaves))
        if call.is_reusable:
            call.outputs = [self.get_history(leaf) for leaf in leaves if isinstance(leaf, Tensor)]
            call.is_reusable = all(history.creation_time > call.start for history in call.outputs)
        if call.is_reusable:
            # Return a copy. Any storage that the call created and that is still alive is then referenced elsewhere.
            created_keys = self._created[created_count:]
            leaves = self._copy_outputs(leaves, call)
            call.is_reusable = all(key.expired() for key in created_keys)
        return tree_unflatten(leaves, structure)

    def _mark_active_calls_not_reusable(self) -> None:
        for call in self._active_calls:
            call.is_reusable = False

    def _copy_outputs(self, leaves: list[Any], call: Call) -> list[Any]:
        self._is_recording = False
        copies = deepcopy(leaves)
        for copy, history in zip((leaf for leaf in copies if isinstance(leaf, Tensor)), call.outputs, strict=True):
            call.nbytes += copy.untyped_storage().nbytes()
            self._histories[self._get_storage_key(copy)] = history
            self._created.append(self._get_storage_key(copy))
        self._is_recording = True
        return copies


class _UntracedAccessMode(TorchFunctionMode):
    def __init__(self, tracer: _Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _UNTRACED_ACCESS_METHODS:
            self._tracer.record_access(args[0], write=True)
        return func(*args, **(kwargs or {}))
