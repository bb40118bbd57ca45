"""Replacing the blocks of a vision transformer by the fused integer layers of `rckernels.int8`."""

import copy
from typing import Any

from torch import Tensor, nn

from rckernels.int8 import Int8Linear, Int16Attention

# The layers of a pre-norm block in timm's naming. A block with any other active layer is not converted.
REQUIRED_LAYERS = {
    **dict.fromkeys(("norm1", "norm2"), nn.LayerNorm),
    **dict.fromkeys(("attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2"), nn.Linear),
    "mlp.act": nn.GELU,
}
OPTIONAL_LAYERS = {"ls1", "ls2"}  # LayerScale
INACTIVE_TYPES = "Identity", "Dropout", "DropPath"


class Int8Block(nn.Module):
    def __init__(self, block: Any) -> None:
        super().__init__()
        attention, mlp = block.attn, block.mlp
        first_gain, second_gain = (getattr(layer, "gamma", None) for layer in (block.ls1, block.ls2))
        self.qkv = Int8Linear(attention.qkv.weight, attention.qkv.bias, norm=block.norm1)
        self.attention = Int16Attention(attention.num_heads)
        self.projection = Int8Linear(attention.proj.weight, attention.proj.bias, gain=first_gain)
        self.expansion = Int8Linear(mlp.fc1.weight, mlp.fc1.bias, norm=block.norm2, gelu=True)
        self.contraction = Int8Linear(mlp.fc2.weight, mlp.fc2.bias, gain=second_gain)

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = self.projection(self.attention(self.qkv(tokens)), tokens)
        return self.contraction(self.expansion(tokens), tokens)


def find_convertible_blocks(module: nn.Module) -> dict[str, nn.Module]:
    return {name: layer for name, layer in module.named_modules() if _is_convertible(layer)}


def create_int8_copy[Module: nn.Module](module: Module, share_tensors: bool = False) -> Module:
    """Return a copy of `module` for inference, with its convertible blocks in int8.

    With `share_tensors`, the other layers read the tensors of `module` and not copies of them.
    """
    replacements: dict[int, object] = {
        id(block): Int8Block(block) for block in find_convertible_blocks(module).values()
    }
    if share_tensors:
        replacements |= {id(tensor): tensor for tensor in (*module.parameters(), *module.buffers())}
    return copy.deepcopy(module, replacements).eval()


def _is_convertible(block: Any) -> bool:
    # The class names exclude the variants that arrange the same layers differently.
    if type(block).__name__ != "Block" or type(getattr(block, "attn", None)).__name__ != "Attention":
        return False
    layers = {
        name: layer
        for name, layer in block.named_modules()
        if not layer._modules and type(layer).__name__ not in INACTIVE_TYPES
    }
    return (
        layers.keys() - OPTIONAL_LAYERS == REQUIRED_LAYERS.keys()
        and all(hasattr(block, name) for name in OPTIONAL_LAYERS)
        and all(isinstance(layers[name], kind) for name, kind in REQUIRED_LAYERS.items())
    )
