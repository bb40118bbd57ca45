"""Thread pools that coroutines call into, and the division of the cores between predictions and updates."""

import asyncio
import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import torch

BACKGROUND_NICENESS = 10  # a prediction preempts such a thread, which gets about a tenth of a contended core
MIN_BUSY_SECONDS = 0.1  # a round that only monitors is shorter


class WorkerPool(ThreadPoolExecutor):
    def __init__(self, name: str, thread_count: int = 1, is_background: bool = False) -> None:
        super().__init__(thread_count, f"rcmodel {name}", _lower_thread_priority if is_background else None)

    async def run[T](self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self, function, *arguments)


class OperatorWorker(WorkerPool):
    """One thread whose PyTorch operators use `operator_thread_count` threads."""

    def __init__(self, name: str, operator_thread_count: int) -> None:
        super().__init__(name)
        default_count = torch.get_num_threads()
        self.submit(torch.get_num_threads).result()  # a thread's first use of PyTorch resets its count
        self.submit(torch.set_num_threads, operator_thread_count).result()
        torch.set_num_threads(default_count)  # the call above also changed the default of threads that start later


class UpdateWorker(OperatorWorker):
    """It has half of the cores at normal priority. A lower one would starve it on a busy machine."""

    def __init__(self) -> None:
        super().__init__("updates", max(1, torch.get_num_threads() // 2))
        self._start_time: float | None = None

    @property
    def is_busy(self) -> bool:
        return (start := self._start_time) is not None and time.monotonic() - start >= MIN_BUSY_SECONDS

    async def run[T](self, function: Callable[..., T], *arguments: Any) -> T:
        def run_timed() -> T:
            self._start_time = time.monotonic()
            try:
                return function(*arguments)
            finally:
                self._start_time = None

        return await super().run(run_timed)


def _lower_thread_priority() -> None:
    """Only Linux has a niceness per thread. The thread's OpenMP workers inherit it."""
    if sys.platform == "linux":
        with suppress(OSError):
            thread_id = threading.get_native_id()
            os.setpriority(os.PRIO_PROCESS, thread_id, os.getpriority(os.PRIO_PROCESS, thread_id) + BACKGROUND_NICENESS)
