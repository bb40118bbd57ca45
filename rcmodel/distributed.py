"""The process group of a `torchrun` launch."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import distributed

from rcmodel.acceleration import choose_device
from rcmodel.progress import log


@dataclass(frozen=True)
class Process:
    rank: int
    world: int
    device: str


def get_rank_and_world_size() -> tuple[int, int]:
    return (distributed.get_rank(), distributed.get_world_size()) if distributed.is_initialized() else (0, 1)


@contextmanager
def process_group(device: str | None) -> Iterator[Process]:
    """Under torchrun, join the group, select the local GPU, and log only errors on ranks other than 0."""
    selected = choose_device(device)
    if not distributed.is_torchelastic_launched() or distributed.is_initialized():
        yield Process(*get_rank_and_world_size(), str(selected))
        return
    if selected.type == "cuda":
        selected = choose_device(f"cuda:{os.environ['LOCAL_RANK']}")
        torch.cuda.set_device(selected)
    distributed.init_process_group("nccl" if selected.type == "cuda" else "gloo")
    rank = distributed.get_rank()

    def is_logged(record: logging.LogRecord) -> bool:
        return rank == 0 or record.levelno >= logging.ERROR

    log.addFilter(is_logged)
    try:
        yield Process(*get_rank_and_world_size(), str(selected))
    finally:
        log.removeFilter(is_logged)
        distributed.destroy_process_group()
