"""From images in [0, 1] to the backbone's pooled features."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rcmodel.data import Size, resize
from rcmodel.errors import InputError
from rcmodel.eval_mode import evaluating


@dataclass(frozen=True)
class EncoderConfig:
    backbone: str
    source_size: Size  # every image is first resized to this, the resolution of the training images
    input_size: Size  # of the backbone's input; larger than `source_size` for thumbnails
    mean: tuple[float, ...]
    std: tuple[float, ...]
    blocks: tuple[int, ...] = ()  # the indices of the transformer blocks that a `PatchEncoder` reads

    @property
    def frozen(self) -> bool:
        """Whether this is a `PatchEncoder`, whose weights no training may change."""
        return bool(self.blocks)


class DecisionMargins(NamedTuple):
    """A decision in reduced precision that is this close to changing is repeated in float32."""

    logit: float = 0.25
    membership: float = 0.03
    familiarity: float = 0.06


class Encoder(nn.Module):
    mean: Tensor
    std: Tensor
    int8_margins: DecisionMargins | None = None  # set by `train` if int8 keeps the answers

    def __init__(self, config: EncoderConfig, backbone: nn.Module) -> None:
        super().__init__()
        self.config = config
        self.input_size = config.input_size  # progressive resizing changes it during training
        self.backbone = backbone.cpu()
        for layer in backbone.modules():
            if isinstance(layer, nn.Conv2d):  # the same memory format as the images
                layer.weight.data = layer.weight.data.contiguous(memory_format=torch.channels_last)
        self.register_buffer("mean", torch.tensor(config.mean).view(1, -1, 1, 1))
        self.register_buffer("std", torch.tensor(config.std).view(1, -1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        features = self.backbone(self.preprocess(images)).to(self.mean.dtype)
        if features.ndim == 4:
            return features.mean((2, 3))
        return features.mean(1) if features.ndim == 3 else features

    def preprocess(self, images: Tensor) -> Tensor:
        """Return `images` resized and normalised for the backbone."""
        if images.ndim != 4 or images.shape[1] not in (1, 3) or not images.is_floating_point():
            raise InputError(f"images must be float [B, 3, H, W] in [0, 1], got {images.dtype} {list(images.shape)}")
        images = (resize(images.to(self.mean.dtype), self.config.source_size) - self.mean) / self.std
        return resize(images.contiguous(memory_format=torch.channels_last), self.input_size)

    @torch.no_grad()
    def count_features(self) -> int:
        """Return the number of pooled features, from a forward pass."""
        try:
            with evaluating(self):
                return self(self.mean.new_zeros(1, 3, *self.config.source_size)).shape[1]
        except (RuntimeError, AssertionError, AttributeError) as error:
            height, width = self.input_size
            raise InputError(
                f"the backbone does not map a {height} x {width} image to a feature tensor ({error}); "
                "choose another --backbone or another --size"
            ) from error
