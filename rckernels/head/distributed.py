"""One batch that is spread over the processes of a `torch.distributed` group."""

from typing import Any

import torch
from torch import Tensor

from rckernels.head.backend import Processes


class GroupSum:
    def __init__(self, group: "torch.distributed.ProcessGroup") -> None:
        self.group = group

    def __call__(self, totals: Tensor) -> None:
        torch.distributed.all_reduce(totals, group=self.group)


def create_processes(group: "torch.distributed.ProcessGroup") -> Processes:
    if not isinstance(group, torch.distributed.ProcessGroup):
        raise TypeError(f"group is {group!r}: pass a process group of this process, like torch.distributed.group.WORLD")
    return Processes(GroupSum(group), group.size())


class DifferentiableSum(torch.autograd.Function):
    """The sum over processes, with derivatives of any order. Each of them takes another exchange."""

    @staticmethod
    def forward(ctx: Any, totals: Tensor, processes: Processes) -> Tensor:
        ctx.processes = processes
        joined = totals.clone(memory_format=torch.contiguous_format)
        processes.all_reduce(joined)
        return joined

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return DifferentiableSum.apply(grad, ctx.processes), None
