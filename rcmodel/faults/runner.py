"""One batch of a campaign: its fault-free logits, and faulty runs that reuse activations where that is exact."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from rcmodel.errors import InputError
from rcmodel.faults.activation_cache import ActivationCache, are_identical
from rcmodel.faults.forward_interception import find_traceable_modules, intercept_forward, is_compiled
from rcmodel.faults.outcomes import validate_clean_output
from rcmodel.faults.tensors import named_tensors
from rcmodel.faults.trace import WHOLE_RUN, Span, trace_forward
from rcmodel.logits import check_binary_output, extract_logits

# Errors that a fault does not cause, or that leave the device unusable.
_FATAL_ERRORS = (InputError, MemoryError, torch.OutOfMemoryError, torch.AcceleratorError)


class BatchRunner:
    """Computes `clean_logits`. `ran_whole` is the reason if caching is not possible. Valid until `stack` closes."""

    def __init__(self, model: nn.Module, images: Tensor, cache_bytes: int, stack: ExitStack) -> None:
        self._model, self._images = model, images
        self._cache: ActivationCache | None = None
        self.ran_whole = _find_caching_obstacle(model) if cache_bytes else "cache_bytes is 0"

        tensors = [
            tensor
            for tensor in named_tensors(model).values()
            if not (nn.parameter.is_lazy(tensor) or tensor.is_inference())
        ]
        # A model that caches a folded weight recomputes it when the version changes, as it does under a fault.
        # The trace must include that read.
        torch.autograd.graph.increment_version(tensors)
        versions = [tensor._version for tensor in tensors]
        modules, forward_trace = find_traceable_modules(model), None
        if not self.ran_whole:
            try:
                forward_trace = trace_forward(model, modules, self._forward)
            except Exception as error:  # an error in the model itself is raised again below
                self.ran_whole = f"its operators could not be traced ({error!r})"
        first_output = forward_trace.output if forward_trace else self._forward()
        self._mutable_tensors = [
            (tensor, tensor.clone())
            for tensor, version in zip(tensors, versions, strict=True)
            if tensor._version != version
        ]
        if self._mutable_tensors:
            self.ran_whole = "it writes to its own parameters or buffers as it runs"
        check_binary_output(first_output, self._forward, len(images))
        self.restore_state()

        interception_stack = stack.enter_context(ExitStack())
        if forward_trace and not self.ran_whole:
            self._cache = ActivationCache(forward_trace, cache_bytes)
            interception_stack.enter_context(intercept_forward(modules, self._cache.handle_call))
        self.clean_logits = validate_clean_output(self._forward(), len(images)).clone()
        self.restore_state()
        if self._cache and not self._cache.matches_trace:
            self.ran_whole = "it calls other modules when it is traced"
        elif not self._is_deterministic(extract_logits(first_output, len(images))):
            self.ran_whole = "its logits differ from run to run"
        elif self._cache and not self._matches_clean(self._try_forward(self._cache.get_read_span([]))):
            self.ran_whole = "its modules have side effects that the logits depend on"
        if self.ran_whole:
            self._cache = None
            interception_stack.close()

    def run(self, faulty_names: Iterable[str]) -> Tensor | None:
        """Return the logits while the tensors or layers in `faulty_names` are faulty, or None if the model raises."""
        if self._cache and (logits := self._try_forward(self._cache.get_read_span(faulty_names))) is not None:
            return logits
        return self._try_forward(WHOLE_RUN)  # only an uncached run attributes an error to the fault

    def restore_state(self) -> None:
        """Restore the tensors that a forward pass modifies, so that trials are independent."""
        for tensor, saved in self._mutable_tensors:
            tensor.copy_(saved)

    def _forward(self) -> Any:
        return self._model(self._images.clone())  # a model may normalise its input in place

    def _try_forward(self, read_span: Span) -> Tensor | None:
        if self._cache:
            self._cache.begin_run(read_span)
        try:
            output = self._forward()
        except _FATAL_ERRORS:
            raise
        except Exception:
            return None
        try:
            return extract_logits(output, len(self._images))
        except InputError:  # the fault changed the output's shape
            return None

    def _matches_clean(self, logits: Tensor | None) -> bool:
        return logits is not None and are_identical(logits.clone(), self.clean_logits)

    def _is_deterministic(self, logits: Tensor) -> bool:
        if self._matches_clean(logits):
            return True
        # Tracing alone can change a kernel's rounding, so an untraced run decides.
        repeated_logits = validate_clean_output(self._try_forward(WHOLE_RUN), len(self.clean_logits))
        self.restore_state()
        if not torch.equal(repeated_logits.argmax(1), self.clean_logits.argmax(1)):
            raise InputError(
                "the model's predictions differ between runs in eval mode, so no change is attributable to a fault; "
                "disable its randomness"
            )
        return self._matches_clean(repeated_logits)


def _find_caching_obstacle(model: nn.Module) -> str | None:
    for module in model.modules():
        if is_compiled(module):
            return "it holds a compiled module"
        if isinstance(module, nn.DataParallel):
            return "it holds a DataParallel"
    return None
