"""Repeated runs of a model on one batch, which compute only the module calls that a fault can change."""

import math
from collections.abc import Callable, Iterable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from rcmodel.faults.trace import WHOLE_RUN, Call, Span, Trace, is_cacheable

_INTEGER_DTYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def are_identical(first: Any, second: Any) -> bool:
    """Compare bits and strides: `==` treats -0.0 and 0.0 as equal, and the strides affect kernel selection."""
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return type(first) is type(second) and repr(first) == repr(second)
    if (first.dtype, first.shape, first.stride()) != (second.dtype, second.shape, second.stride()):
        return False
    if first.is_complex():
        first, second = torch.view_as_real(first.resolve_conj()), torch.view_as_real(second.resolve_conj())
    return torch.equal(first.view(_INTEGER_DTYPES[first.itemsize]), second.view(_INTEGER_DTYPES[first.itemsize]))


class _CachedOutput:
    """A call's fault-free output. It is copied only if the model writes into it."""

    def __init__(self, output: Any, *, is_overwritten: bool) -> None:
        leaves, self._structure = tree_flatten(output)
        self._is_cacheable = all(map(is_cacheable, leaves))
        self._copy = deepcopy if is_overwritten else list
        self._leaves = self._copy(leaves) if self._is_cacheable else []
        self._versions = self._read_versions()

    def _read_versions(self) -> list[int]:
        return [leaf._version for leaf in self._leaves if isinstance(leaf, Tensor) and not leaf.is_inference()]

    @property
    def is_valid(self) -> bool:
        """False after a write that is not in the trace, such as one on a branch taken only under a fault."""
        return self._is_cacheable and self._versions == self._read_versions()

    def get_output(self) -> Any:
        return tree_unflatten(self._copy(self._leaves), self._structure)

    def matches(self, output: Any) -> bool:
        leaves, structure = tree_flatten(output)
        return (
            structure == self._structure
            and all(map(is_cacheable, leaves))
            and all(map(are_identical, leaves, self._leaves))
        )


class ActivationCache:
    """Handles the calls of a traced model. The first run must be fault-free, and fills the cache.

    In later runs a call returns its cached output if it ends before the first read of a faulty tensor, or if the
    fault is masked: a call that contains every such read has returned exactly its fault-free output.
    """

    def __init__(self, trace: Trace, cache_bytes: int) -> None:
        self._calls, self._reads = trace.calls, trace.reads
        self._pending_indices = _select_calls(trace.calls, cache_bytes)
        self._outputs: dict[int, _CachedOutput] = {}
        self._next_index = 0
        self._fault_start, self._fault_end = -math.inf, math.inf
        self.matches_trace = True

    def get_read_span(self, names: Iterable[str]) -> Span:
        """Return the times of the first and the last read of the tensors or layers in `names`."""
        spans = [self._reads.get(name, WHOLE_RUN) for name in names]
        return min((first for first, _ in spans), default=math.inf), max((last for _, last in spans), default=math.inf)

    def begin_run(self, span: Span) -> None:
        """Prepare for a run in which faulty values are read only within `span`."""
        self._fault_start, self._fault_end = span
        self._next_index, self.matches_trace = 0, True

    def handle_call(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        index = self._next_index
        self.matches_trace = self.matches_trace and index < len(self._calls) and self._calls[index].module is module
        if not self.matches_trace:
            return forward(*args, **kwargs)
        call, cached = self._calls[index], self._outputs.get(index)
        if cached and call.end < self._fault_start and cached.is_valid:
            self._next_index = call.next_index
            return cached.get_output()

        self._next_index += 1
        output = forward(*args, **kwargs)
        if index in self._pending_indices:
            self._pending_indices.remove(index)
            self._outputs[index] = _CachedOutput(output, is_overwritten=call.is_overwritten)
        elif (
            cached
            and call.start <= self._fault_start <= self._fault_end <= call.end
            and cached.is_valid
            and cached.matches(output)
        ):
            self._fault_start, self._next_index, self.matches_trace = math.inf, call.next_index, True
        return output


def _select_calls(calls: list[Call], cache_bytes: int) -> set[int]:
    """Return the indices of the calls to cache. Outer calls come first, since they save the most work per byte."""
    indices = set()
    for index, call in sorted(enumerate(calls), key=lambda pair: (pair[1].depth, pair[1].nbytes)):
        if call.is_reusable and call.nbytes <= cache_bytes:
            indices.add(index)
            cache_bytes -= call.nbytes
    return indices
