"""Decoded images in a temporary file, so that memory use does not grow with the image count."""

import hashlib
import tempfile
import weakref
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from rcmodel.acceleration import choose_inference_batch_size
from rcmodel.data.images import ImageLike, Size
from rcmodel.data.loading import Transform, load_batches
from rcmodel.data.pixel_format import DEFAULT_PIXEL_FORMAT, PixelFormat
from rcmodel.progress import progress


class ImageStore:
    """Indexed like a uint8 tensor [count, 3, H, W]. Unreadable files are omitted and listed in `unreadable`."""

    def __init__(
        self,
        pairs: Iterable[tuple[ImageLike, str]],
        size: Size,
        count: int | None = None,
        pixel_format: PixelFormat = DEFAULT_PIXEL_FORMAT,
        transform: Transform | None = None,
    ) -> None:
        self.size = size
        self.source_indices: list[int] = []  # the index in `pairs` of each stored image
        self.paths: list[str | None] = []
        self.unreadable: dict[str, str] = {}  # error messages by path
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        digest = hashlib.sha256()
        source_labels: list[str] = []

        def iterate_images() -> Iterator[ImageLike]:
            for image, label in pairs:
                source_labels.append(label)
                yield image

        with (
            progress("Reading", total=count, unit=" images") as progress_bar,
            open(self._file.fileno(), "wb", closefd=False) as writer,
        ):
            offset = 0
            for batch in load_batches(iterate_images(), size, pixel_format=pixel_format, transform=transform):
                pixel_bytes = batch.pixels.permute(0, 2, 3, 1).numpy().tobytes()
                writer.write(pixel_bytes)
                digest.update(pixel_bytes)
                readable_indices = [index for index, error in enumerate(batch.errors) if error is None]
                self.source_indices += (offset + index for index in readable_indices)
                self.paths += (batch.paths[index] for index in readable_indices)
                self.unreadable |= batch.report_errors()
                offset += len(batch.paths)
                progress_bar.update(len(batch.paths))
        self.labels = [source_labels[index] for index in self.source_indices]
        digest.update(repr(self.labels).encode())
        self.fingerprint = digest.hexdigest()

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, indices: Tensor) -> Tensor:
        pixels = np.empty((len(indices), *self.size, 3), np.uint8)
        for row, index in zip(pixels, indices.tolist(), strict=True):
            self._file.seek(index * row.nbytes)
            self._file.readinto(row.data)
        return torch.from_numpy(pixels).permute(0, 3, 1, 2)

    def batches(self, indices: Tensor) -> Iterator[Tensor]:
        return (self[chunk] for chunk in indices.split(choose_inference_batch_size(*self.size)))
