"""The photograph encoder with its transformer and its patch search in int8."""

from typing import cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from rckernels.int8 import Int8Linear, is_accelerated
from rcmodel.acceleration.quantization import create_int8_copy, find_convertible_blocks
from rcmodel.errors import InputError
from rcmodel.model.encoder import Encoder
from rcmodel.model.patch_encoder import PatchEncoder
from rcmodel.model.patch_pooling import PatchPooling

TOKENS_PER_THREAD = 512  # in one pass, so that the activations stay in the cache

_shared_copies: WeakKeyDictionary[Encoder, tuple[list[object], PatchEncoder]] = WeakKeyDictionary()


class Int8PatchPooling(PatchPooling):
    scorers: nn.ModuleList  # for each block, patch . centroid - |centroid|^2 / 2

    def _find_nearest(self, patches: Tensor, block: int, is_excluded: Tensor | None) -> Tensor:
        scores = self.scorers[block](patches)
        if is_excluded is not None:
            scores += torch.where(is_excluded, -torch.inf, 0)[:, None]
        indices = scores.numpy().argmax(2)  # several times faster than torch's argmax
        return nn.functional.embedding(torch.from_numpy(indices), self.centroids[block])


class Int8PatchEncoder(PatchEncoder):
    """For inference only. It raises `rckernels.int8.ChecksumError` rather than return a corrupted product."""

    def compute_descriptors(self, images: Tensor) -> Tensor:
        height, width = self.grid_size
        chunks = images.split(max(1, TOKENS_PER_THREAD * torch.get_num_threads() // (height * width)))
        return torch.cat([super(Int8PatchEncoder, self).compute_descriptors(chunk) for chunk in chunks])


def supports_int8(encoder: Encoder) -> bool:
    return encoder.config.frozen and bool(find_convertible_blocks(encoder))


def uses_int8(encoder: Encoder) -> bool:
    """Return whether int8 is the default precision: it passed the check of `train`, and is the fastest here."""
    if encoder.int8_margins is None or not is_accelerated():
        return False
    has_hooks = any(layer._forward_hooks or layer._forward_pre_hooks for layer in encoder.modules())
    return encoder.mean.is_cpu and encoder.mean.dtype == torch.float32 and not has_hooks  # fused layers call no hooks


@torch.no_grad()
def create_int8_encoder(encoder: Encoder, share_tensors: bool = False) -> PatchEncoder:
    """Return an int8 copy. With `share_tensors`, its float layers read the tensors of `encoder`."""
    if not supports_int8(encoder):
        raise InputError(f"int8 needs a frozen transformer with standard blocks, and this is {encoder.config.backbone}")
    if not encoder.mean.is_cpu:
        raise InputError(f"int8 runs on the CPU, and the model is on {encoder.mean.device}; pass --device cpu")
    converted = cast(PatchEncoder, create_int8_copy(encoder, share_tensors))
    converted.__class__, converted.pooling.__class__ = Int8PatchEncoder, Int8PatchPooling
    converted.pooling.scorers = nn.ModuleList(
        Int8Linear(centroids, -centroids.square().sum(1) / 2) for centroids in converted.pooling.centroids
    )
    return converted.eval()


def get_int8_encoder(encoder: Encoder, refresh: bool = False) -> PatchEncoder:
    """Return an int8 copy that is kept until a tensor of `encoder` is replaced or its version counter changes."""
    versions: list[object] = [
        object() if tensor.is_inference() else (id(tensor), tensor.data_ptr(), tensor._version)
        for tensor in (*encoder.parameters(), *encoder.buffers())
    ]
    entry = _shared_copies.get(encoder)
    if refresh or entry is None or entry[0] != versions:
        entry = _shared_copies[encoder] = versions, create_int8_encoder(encoder, share_tensors=True)
    return entry[1]
