"""The encoder for photographs: a frozen vision transformer, patch pooling and a kernel embedding."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from rcmodel.model.encoder import Encoder, EncoderConfig
from rcmodel.model.kernel_embedding import KernelEmbedding
from rcmodel.model.patch_pooling import PatchPooling

PHOTOGRAPH_BACKBONE = "vit_small_patch14_dinov2.lvd142m"
BLOCK_COUNT = 4  # evenly spaced up to the last; early blocks hold texture and late ones objects


def choose_blocks(backbone: nn.Module) -> tuple[int, ...]:
    """Return the indices of the blocks to read, or () if `backbone` is not a vision transformer of timm."""
    from timm.models import Eva, VisionTransformer

    if not isinstance(backbone, VisionTransformer | Eva):
        return ()
    depth = len(backbone.blocks)
    return tuple(sorted({-(-depth * step // BLOCK_COUNT) - 1 for step in range(1, BLOCK_COUNT + 1)}))


class PatchEncoder(Encoder):
    """Its last feature is the image's anomaly score. It is differentiable in the images, and has nothing to train."""

    backbone: Any

    def __init__(self, config: EncoderConfig, backbone: nn.Module) -> None:
        super().__init__(config, backbone.requires_grad_(False))
        self.pooling = PatchPooling(len(config.blocks), self.backbone.embed_dim)
        self.embedding = KernelEmbedding(self.pooling.descriptor_size)

    @property
    def grid_size(self) -> tuple[int, int]:
        patch_height, patch_width = self.backbone.patch_embed.patch_size
        return self.input_size[0] // patch_height, self.input_size[1] // patch_width

    def forward(self, images: Tensor) -> Tensor:
        descriptors = self.compute_descriptors(images)
        with torch.autocast(descriptors.device.type, enabled=False):
            return self.embedding(descriptors)

    def compute_descriptors(self, images: Tensor) -> Tensor:
        tokens = self.extract_tokens(images)
        with torch.autocast(tokens.device.type, enabled=False):
            return self.pooling(tokens)[0]

    def extract_tokens(self, images: Tensor) -> Tensor:
        """Return layer-normalised tokens [B, blocks, 1 + patches, D]: the class token, then the patches by row."""
        outputs = self.backbone.forward_intermediates(
            self.preprocess(images),
            indices=list(self.config.blocks),
            return_prefix_tokens=self.backbone.num_prefix_tokens > 0,
            output_fmt="NLC",
            intermediates_only=True,
        )
        if not self.backbone.num_prefix_tokens:
            outputs = [(patches, patches.mean(1, keepdim=True)) for patches in outputs]
        tokens = torch.stack([torch.cat([prefix[:, :1], patches], 1) for patches, prefix in outputs], 1)
        return functional.layer_norm(tokens.to(self.mean.dtype), tokens.shape[-1:])

    def count_features(self) -> int:
        return self.embedding.feature_count
