"""DINOv2's transformer, with the parameter names of timm's. Importing timm would double the time to a first answer."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from rcmodel.data import Size

# The width and depth of each architecture, by its name in timm.
ARCHITECTURES = {
    "vit_small_patch14_dinov2": (384, 12),
    "vit_base_patch14_dinov2": (768, 12),
    "vit_large_patch14_dinov2": (1024, 24),
}
PATCH_SIZE, HEAD_SIZE, MLP_RATIO, NORM_EPSILON = 14, 64, 4, 1e-6


class Linear(nn.Linear):
    def reset_parameters(self) -> None:
        """Stored weights are loaded next, so none are drawn."""


class PatchEmbedding(nn.Module):
    patch_size = PATCH_SIZE, PATCH_SIZE

    def __init__(self, width: int) -> None:
        super().__init__()
        self.proj = nn.Conv2d(3, width, PATCH_SIZE, PATCH_SIZE)

    def forward(self, images: Tensor) -> Tensor:
        return self.proj(images).flatten(2).transpose(1, 2)


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.num_heads = width // HEAD_SIZE
        self.qkv, self.proj = Linear(width, 3 * width), Linear(width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        query, key, value = self.qkv(tokens).unflatten(2, (3, self.num_heads, HEAD_SIZE)).permute(2, 0, 3, 1, 4)
        return self.proj(functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))


class LayerScale(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(width))

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens * self.gamma


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.attn, self.ls1 = nn.LayerNorm(width, NORM_EPSILON), Attention(width), LayerScale(width)
        self.norm2 = nn.LayerNorm(width, NORM_EPSILON)
        self.mlp = nn.Sequential(
            OrderedDict(fc1=Linear(width, MLP_RATIO * width), act=nn.GELU(), fc2=Linear(MLP_RATIO * width, width))
        )
        self.ls2 = LayerScale(width)

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self.ls1(self.attn(self.norm1(tokens)))
        return tokens + self.ls2(self.mlp(self.norm2(tokens)))


class DinoV2(nn.Module):
    """The part of the interface of timm's VisionTransformer that `PatchEncoder` uses. Its weights are uninitialised."""

    num_prefix_tokens = 1

    def __init__(self, architecture: str, input_size: Size) -> None:
        super().__init__()
        self.embed_dim, depth = ARCHITECTURES[architecture]
        patch_count = (input_size[0] // PATCH_SIZE) * (input_size[1] // PATCH_SIZE)
        self.cls_token = nn.Parameter(torch.empty(1, 1, self.embed_dim))
        self.pos_embed = nn.Parameter(torch.empty(1, 1 + patch_count, self.embed_dim))
        self.patch_embed = PatchEmbedding(self.embed_dim)
        self.blocks = nn.Sequential(*(Block(self.embed_dim) for _ in range(depth)))
        self.norm = nn.LayerNorm(self.embed_dim, NORM_EPSILON)

    def forward(self, images: Tensor) -> Tensor:
        """Return the normalised class token."""
        return self.norm(self.blocks(self.embed_images(images))[:, 0])

    def forward_intermediates(self, images: Tensor, indices: Sequence[int], **_: Any) -> list[tuple[Tensor, Tensor]]:
        """Return the patch tokens and the class token after each of the blocks `indices`."""
        tokens, outputs = self.embed_images(images), []
        for index, block in enumerate(self.blocks):
            tokens = block(tokens)
            if index in indices:
                outputs.append((tokens[:, 1:], tokens[:, :1]))
        return outputs

    def embed_images(self, images: Tensor) -> Tensor:
        return torch.cat([self.cls_token.expand(images.shape[0], -1, -1), self.patch_embed(images)], 1) + self.pos_embed
