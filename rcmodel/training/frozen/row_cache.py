"""Feature rows in an append-only file, so that memory use is constant and an interrupted run resumes."""

import math
import tempfile
import weakref
from pathlib import Path

import numpy as np
import torch
from torch import Tensor


class RowCache:
    """Indexed like a tensor [count, *shape]. With `path=None` the file is temporary."""

    def __init__(self, path: Path | None, shape: tuple[int, ...], dtype: type[np.floating]) -> None:
        self._shape, self._dtype = shape, dtype
        self._row_bytes = math.prod(shape) * np.dtype(dtype).itemsize
        # Features reveal the images, so only the owner may read them.
        if path is not None:
            path.touch(0o600)
        self._file = tempfile.TemporaryFile() if path is None else path.open("rb+")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._count = self._file.seek(0, 2) // self._row_bytes  # a partly written last row is overwritten

    def __len__(self) -> int:
        return self._count

    def truncate(self, count: int) -> None:
        self._count = min(self._count, count)

    def append(self, rows: Tensor) -> None:
        self._file.seek(self._count * self._row_bytes)
        self._file.write(rows.cpu().numpy().astype(self._dtype, order="C").data)
        self._file.flush()
        self._count += len(rows)

    def __getitem__(self, indices: Tensor) -> Tensor:
        rows = np.empty((len(indices), *self._shape), self._dtype)
        for row, index in zip(rows, indices.tolist(), strict=True):
            self._file.seek(index * self._row_bytes)
            self._file.readinto(row.data)
        return torch.from_numpy(rows)
