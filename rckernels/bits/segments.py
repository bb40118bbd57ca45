"""Running the parity kernels over stretches of one device's memory."""

from bisect import bisect_right
from collections.abc import Callable

import torch
from _rckernels import bits as native
from torch import Tensor

from rckernels.bits.memory import launch

# Address, bytes, address of the records, rows of parity a block: see csrc/bits/error_correction.h.
Segment = tuple[int, int, int, int]


class Segments:
    """Segments on one device, which one native call covers. The caller keeps their memory alive and in place."""

    def __init__(self, device: torch.device, segments: list[Segment]) -> None:
        self._device = device
        self._table = native.Table(segments)
        self._starts = self._table.starts
        self._header = 1 + 5 * len(segments)  # see csrc/bits/parity.h

    def encode(self) -> None:
        """Write each block's record."""
        if self._device.type == "cpu":
            self._table.encode(torch.get_num_threads())
        else:
            self._launch(self._table.encode_cuda, self._header)
            torch.cuda.current_stream(self._device).synchronize()  # A later scan may come on any stream.

    def start_scan(self) -> Callable[[], list[tuple[int, int]]]:
        """Start the scan. The result gives (segment, block within it) for each block that differs from its record."""
        if self._device.type == "cpu":
            return lambda: self._locate(self._table.scan(torch.get_num_threads()))
        scratch = self._launch(self._table.scan_cuda, self._header + self._starts[-1])

        def finish() -> list[tuple[int, int]]:
            suspect_count = int(scratch[0])
            return self._locate(scratch[self._header :][:suspect_count].tolist()) if suspect_count else []

        return finish

    def is_intact(self) -> bool:
        """Whether every block matches its record. On a GPU this has less latency than `start_scan`."""
        if self._device.type == "cpu":
            return not self._table.scan(torch.get_num_threads())
        return launch(self._table.is_intact_cuda, self._device)

    def _launch(self, kernel: Callable[[int, int, int], None], words: int) -> Tensor:
        scratch = torch.empty(words, dtype=torch.int64, device=self._device)
        launch(kernel, self._device, scratch.data_ptr())
        return scratch

    def _locate(self, blocks: list[int]) -> list[tuple[int, int]]:
        owners = [bisect_right(self._starts, block) - 1 for block in blocks]
        return [(owner, block - self._starts[owner]) for owner, block in zip(owners, blocks, strict=True)]
