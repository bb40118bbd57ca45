"""A copy of a module for inference: batch norm folded, channels-last, and in a lower precision."""

import copy
import weakref
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_weights

from rcmodel.acceleration.small_convolution import conv2d

# The maximum relative L2 error of a copy's output. A GPU rounds float32 to TF32.
TOLERANCE = {torch.float32: 5e-3, torch.float16: 0.03, torch.bfloat16: 0.1}


class CastingConv2d(nn.Conv2d):
    """Computes in the precision of its weights, whatever that of its input."""

    def forward(self, input: Tensor) -> Tensor:
        x = input.to(self.weight.dtype, memory_format=torch.channels_last if input.ndim == 4 else torch.preserve_format)
        return conv2d(x, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups)


class CastingLinear(nn.Linear):
    """Computes in the precision of its weights, whatever that of its input."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(input.to(self.weight.dtype), self.weight, self.bias)


@dataclass
class _Trace:
    """The layer calls of one forward pass, by layer name."""

    output: Any = None
    calls: Counter[str] = field(default_factory=Counter)
    pooled: set[str] = field(default_factory=set)  # linear layers whose input is one vector per image
    pairs: list[tuple[str, str]] = field(default_factory=list)  # a convolution, and the batch norm that it feeds


def create_fast_copy(module: nn.Module, example: Tensor, dtype: torch.dtype | None = None) -> nn.Module:
    """Return a frozen copy of `module` in eval mode, with its convolutions and token-wise linear layers in `dtype`.

    The copy owns the only weights that it reads, so faults and a `WeightGuard` act on it as on any module. It is
    compared with the original on the batch `example`, and omits each optimisation that changes the output.
    """
    example = example[:2].detach()
    original = copy.deepcopy(module).eval().requires_grad_(False)
    trace = _trace_layers(original, example)
    if not (isinstance(trace.output, Tensor) and trace.output.dtype == example.dtype == torch.float32):
        return original
    # Folding is checked in full precision, since the tolerance of a lower precision could hide an incorrect fold.
    for fold in (True, False):
        full_precision = _convert_layers(original, trace, fold, torch.float32)
        if not _matches_output(full_precision, example, trace.output, torch.float32):
            continue
        if dtype is None or dtype == torch.float32:
            return full_precision
        low_precision = _convert_layers(original, trace, fold, dtype)
        return low_precision if _matches_output(low_precision, example, trace.output, dtype) else full_precision
    return original


@torch.no_grad()
def _trace_layers(module: nn.Module, example: Tensor) -> _Trace:
    trace = _Trace()
    names = {layer: name for name, layer in module.named_modules()}
    producers: dict[int, tuple[weakref.ref[Tensor], str]] = {}

    def record_call(layer: nn.Module, inputs: tuple[Any, ...], output: Tensor) -> None:
        name = names[layer]
        trace.calls[name] += 1
        if isinstance(layer, nn.Conv2d):
            producers[id(output)] = weakref.ref(output), name
        elif isinstance(layer, nn.Linear):
            if output.ndim == 2:
                trace.pooled.add(name)
        elif inputs and (source := producers.get(id(inputs[0]))) and source[0]() is inputs[0]:
            trace.pairs.append((source[1], name))

    hooked_layers = [layer for layer in names if type(layer) in (nn.Conv2d, nn.Linear) or _is_foldable(layer)]
    hooks = [layer.register_forward_hook(record_call) for layer in hooked_layers]
    trace.output = module(example.clone())
    for hook in hooks:
        hook.remove()
    trace.pairs = [pair for pair in trace.pairs if all(trace.calls[name] == 1 for name in pair)]
    return trace


def _is_foldable(layer: nn.Module) -> bool:
    # timm's BatchNormAct2d is a batch norm followed by its `act`.
    known = isinstance(layer, nn.BatchNorm2d) and type(layer).__name__ in ("BatchNorm2d", "BatchNormAct2d")
    return known and layer.running_var is not None


def _convert_layers(original: nn.Module, trace: _Trace, fold: bool, dtype: torch.dtype) -> nn.Module:
    # Layers get new parameters and never write to the old ones, so the copies can share `original`'s.
    module = copy.deepcopy(original, {id(tensor): tensor for tensor in (*original.parameters(), *original.buffers())})
    for conv_name, norm_name in trace.pairs if fold else ():
        conv: Any = module.get_submodule(conv_name)
        norm: Any = module.get_submodule(norm_name)
        statistics = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        conv.weight, conv.bias = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)
        module.set_submodule(norm_name, getattr(norm, "act", nn.Identity()))
    for name, layer in module.named_modules():
        if type(layer) is nn.Conv2d and trace.calls[name] and layer.padding_mode == "zeros":
            layer.__class__ = CastingConv2d
            _cast_layer(layer, dtype)
        elif type(layer) is nn.Linear and trace.calls[name]:
            layer.__class__ = CastingLinear
            # Layers after the pooling take negligible time, and determine the precision of the scores.
            _cast_layer(layer, torch.float32 if name in trace.pooled else dtype)
    module.register_forward_hook(_cast_output)
    return module.eval()


def _cast_layer(layer: nn.Module, dtype: torch.dtype) -> None:
    for name, tensor in layer.named_parameters(recurse=False):
        layout = torch.channels_last if tensor.ndim == 4 else torch.preserve_format
        setattr(layer, name, nn.Parameter(tensor.to(dtype, memory_format=layout), requires_grad=False))


def _cast_output(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    return output.float()


@torch.no_grad()
def _matches_output(candidate: nn.Module, example: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    try:
        return bool((candidate(example.clone()) - expected).norm() <= TOLERANCE[dtype] * expected.norm())
    except (RuntimeError, AttributeError):  # it mixes precisions, needs a layout, or reads a folded layer
        return False
