"""Replaying a function as a CUDA graph, since launching its kernels from Python takes longer than they run."""

import warnings
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

WARM_UP_CALL_COUNT = 2  # the first creates the optimiser's state and compiles kernels; the second is checked for syncs


class GraphedFunction:
    """Call `function`, which may update `optimizer`, on device copies of tensors of fixed shapes.

    Every call has its effect once: the warm-up calls run eagerly, and later ones replay a graph. Pass a new `key`
    whenever anything but the tensors changes what `function` launches. A function that waits for the device cannot be
    captured, and stays eager. The result is valid until the next call.
    """

    def __init__(
        self, function: Callable[..., Tensor], optimizer: torch.optim.Optimizer | None, device: torch.device
    ) -> None:
        self._function, self._optimizer, self._device = function, optimizer, device
        self._key: Hashable = object()
        self._call_count = 0
        self._is_capturable = True
        self._inputs: list[Tensor] = []
        self._captured: tuple[torch.cuda.CUDAGraph, Tensor] | None = None

    @property
    def is_captured(self) -> bool:
        return self._captured is not None

    def __call__(self, key: Hashable, *tensors: Tensor) -> Tensor:
        if key != self._key:
            self._key, self._call_count, self._captured = key, 0, None
            self._inputs = [torch.empty_like(tensor, device=self._device) for tensor in tensors]
        self._call_count += 1
        with torch.cuda.device(self._device):
            for static, tensor in zip(self._inputs, tensors, strict=True):
                static.copy_(tensor.pin_memory() if tensor.is_cpu else tensor, non_blocking=True)
            if self._call_count < WARM_UP_CALL_COUNT or not self._is_capturable:
                return self._function(*self._inputs)
            if self._call_count == WARM_UP_CALL_COUNT:
                return self._call_and_detect_syncs()
            graph, result = self._captured = self._captured or self._capture()
            graph.replay()
            return result

    def _call_and_detect_syncs(self) -> Tensor:
        previous_mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                result = self._function(*self._inputs)
            finally:
                torch.cuda.set_sync_debug_mode(previous_mode)
        self._is_capturable = not any("called a synchronizing" in str(warning.message) for warning in caught)
        return result

    def _capture(self) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        graph = torch.cuda.CUDAGraph()
        groups = self._optimizer.param_groups if self._optimizer else []
        for group in groups:
            group["capturable"] = True
        try:
            with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
                return graph, self._function(*self._inputs)
        finally:
            for group in groups:
                group["capturable"] = False
