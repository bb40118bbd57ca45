"""What the integer layers share: input validation, the checksum error and fault injection."""

from typing import NamedTuple

import torch
from torch import Tensor, nn


class ChecksumError(ArithmeticError):
    """An integer product does not match its checksum: a weight, an operand or an accumulator was corrupted."""


class AccumulatorFault(NamedTuple):
    """A flip of `bit`, from 0 to 31, in the accumulator of one element of a product."""

    row: int
    column: int
    bit: int


class CheckedLayer(nn.Module):
    """Set `pending_fault` to inject a transient fault into the next call."""

    raises_on_mismatch = True  # if False, a corrupted result is returned, and only `mismatch_count` shows it
    mismatch_count = 0
    pending_fault: AccumulatorFault | None = None

    def _take_fault(self) -> tuple[int, int, int]:
        if (fault := self.pending_fault) is None:
            return 0, 0, 0
        self.pending_fault = None
        return fault.row, fault.column, 1 << fault.bit

    def _verify_result(self, is_intact: bool) -> None:
        if is_intact:
            return
        self.mismatch_count += 1
        if self.raises_on_mismatch:
            raise ChecksumError(f"a product of {self!r} does not match its checksum")


def prepare_operand(name: str, tensor: Tensor) -> Tensor:
    """Return `tensor` as contiguous float32, or raise if the kernels cannot take it."""
    if not (tensor.is_cpu and tensor.is_floating_point()):
        raise ValueError(f"{name} must be a floating-point CPU tensor, got {tensor.dtype} on {tensor.device}")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires a gradient, which integer layers do not have; use torch.no_grad()")
    return tensor.float().contiguous()
