"""One pass of each image through the backbone, which fits the patch bank and caches the descriptors on disk."""

import glob
from collections.abc import Iterator
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch import Tensor

from rcmodel.acceleration import choose_inference_batch_size, create_fast_copy
from rcmodel.data import ImageStore, to_float
from rcmodel.io.files import PathLike
from rcmodel.io.tensor_file import compute_checksum
from rcmodel.model.int8_encoder import create_int8_encoder
from rcmodel.model.patch_encoder import PatchEncoder
from rcmodel.progress import log, progress
from rcmodel.training.frozen.row_cache import RowCache
from rcmodel.training.training_data import TrainingData

CACHE_VERSION = 1  # of the computation of tokens and descriptors
MAX_REFERENCE_COUNT = 512  # images whose tokens are cached until the patch bank is fitted
BANK_SAMPLE_COUNT = 40_000  # patches that are clustered
DOMINANCE_RATIO = 2  # a class this much larger than each other one is taken to be the good parts
CPU_BATCH_DIVISOR = 3  # a transformer's activations exceed the cache at smaller batches than a convolution's


def choose_reference(labels: Tensor, candidates: Tensor) -> Tensor:
    """Return the `candidates` that define ordinary patches: those of a dominant class if there is one, else any."""
    counts = labels.bincount(minlength=2).topk(2)
    if counts.values[0] >= DOMINANCE_RATIO * counts.values[1]:
        candidates = candidates[labels[candidates] == counts.indices[0]]
    count = min(len(candidates), MAX_REFERENCE_COUNT)
    return candidates[torch.arange(count) * len(candidates) // count]


class Extraction:
    """`descriptors` has a row for each training image and then each validation image.

    With an `output`, the cache files are beside it, and a run with the same images and backbone reuses them.
    """

    def __init__(
        self,
        encoder: PatchEncoder,
        data: TrainingData,
        reference: Tensor,
        folds: Tensor,
        dtype: torch.dtype,
        seed: int,
        output: PathLike | None,
    ) -> None:
        self._encoder, self._data, self._reference, self._folds = encoder, data, reference, folds
        self._dtype, self._seed, self._device = dtype, seed, encoder.mean.device
        self._fast_encoder: PatchEncoder | None = None
        batch_size = choose_inference_batch_size(*encoder.input_size)
        self._batch_size = -(-batch_size // CPU_BATCH_DIVISOR) if self._device.type == "cpu" else 4 * batch_size
        self.paths = [] if output is None else self._choose_paths(output)
        token_path, descriptor_path = self.paths or (None, None)
        block_count, _, token_size = encoder.pooling.centroids.shape
        token_count = 1 + encoder.grid_size[0] * encoder.grid_size[1]
        self._tokens = RowCache(token_path, (block_count, token_count, token_size), np.float16)
        self.descriptors = RowCache(descriptor_path, (encoder.pooling.descriptor_size,), np.float32)

    @torch.no_grad()
    def run(self) -> None:
        """Fit `encoder.pooling`, and fill `descriptors`."""
        store, validation = self._data.training.store, self._data.validation
        if len(self._tokens):
            log.info("Resuming from the features in %s.", self.paths[0])
        for indices in self._iterate_missing("Reference images", self._tokens, 0, len(self._reference)):
            self._tokens.append(self._extract_tokens(store, self._reference[indices]))
        centroid_folds, pooling = self._fit_bank(), self._encoder.pooling
        if self._dtype == torch.int8:  # a new copy, which searches the fitted bank as the served model will
            self._fast_encoder = create_int8_encoder(self._encoder, share_tensors=True)
            pooling = self._fast_encoder.pooling
        token_rows = torch.full((len(store),), -1).index_put((self._reference,), torch.arange(len(self._tokens)))
        for indices in self._iterate_missing("All images", self.descriptors, 0, len(store)):
            tokens = self._tokens[token_rows[indices].clamp_min(0)].to(self._device).float()
            if (is_missing := token_rows[indices] < 0).any():
                tokens[is_missing] = self._extract_tokens(store, indices[is_missing])
            is_excluded = self._folds[indices, None] == centroid_folds
            is_excluded &= ~is_excluded.all(1, keepdim=True)
            self.descriptors.append(pooling(tokens, is_excluded.to(self._device))[0])
        if validation:
            for indices in self._iterate_missing("Validation", self.descriptors, len(store), len(validation.store)):
                self.descriptors.append(pooling(self._extract_tokens(validation.store, indices))[0])
        self._encoder.pooling.typical_score.fill_(self.descriptors[self._reference][:, -1].median())

    def _choose_paths(self, output: PathLike) -> list[Path]:
        data = self._data
        tensors = self._encoder.state_dict() | {"reference": self._reference, "folds": self._folds}
        stores = data.training.store.fingerprint, data.validation and data.validation.store.fingerprint
        run = f"{CACHE_VERSION} {stores} {self._encoder.config} {self._dtype} {self._device.type} {self._seed}"
        fingerprint = compute_checksum(tensors, run)[:16]
        paths = [Path(f"{output}.{kind}-{fingerprint}") for kind in ("tokens", "descriptors")]
        for path in paths[0].parent.glob(f"{glob.escape(Path(output).name)}.*s-{'[0-9a-f]' * len(fingerprint)}"):
            if path not in paths:
                log.warning(
                    "%s is the cache of a run with other images or settings; delete it to free its space.", path
                )
        return paths

    def _iterate_missing(self, description: str, cache: RowCache, offset: int, count: int) -> Iterator[Tensor]:
        """Yield the batches of `range(count)` that `cache` lacks from row `offset` on."""
        with progress(description, total=count, unit=" images") as progress_bar:
            for indices in torch.arange(count).split(self._batch_size):
                if offset + indices[-1] >= len(cache):
                    cache.truncate(offset + int(indices[0]))  # whole batches, so that a resumed run rounds identically
                    yield indices
                progress_bar.update(len(indices))

    def _extract_tokens(self, store: ImageStore, indices: Tensor) -> Tensor:
        images = to_float(store[indices].to(self._device))
        if self._fast_encoder is None:
            self._fast_encoder = self._create_fast_encoder(images)
        return self._fast_encoder.extract_tokens(images)

    def _create_fast_encoder(self, images: Tensor) -> PatchEncoder:
        if self._dtype == torch.int8:
            return create_int8_encoder(self._encoder, share_tensors=True)
        if self._dtype == torch.float32:
            return self._encoder
        return cast(PatchEncoder, create_fast_copy(self._encoder, images, self._dtype))

    def _fit_bank(self) -> Tensor:
        """Fit the patch bank to each fold's reference images, and return the fold of each centroid."""
        generator = torch.Generator().manual_seed(self._seed)
        patch_count = self._encoder.grid_size[0] * self._encoder.grid_size[1]
        sample_count = -(-BANK_SAMPLE_COUNT // len(self._reference))

        def sample_patches(row: Tensor) -> Tensor:
            return self._tokens[row][0, :, 1 + torch.randperm(patch_count, generator=generator)[:sample_count]]

        reference_folds = self._folds[self._reference]
        folds = reference_folds.unique()
        parts = [
            torch.cat([sample_patches(row) for row in (reference_folds == fold).nonzero()], 1).to(self._device)
            for fold in folds
        ]
        return folds[self._encoder.pooling.fit_(parts, generator)]
