"""Argument checks. They read no tensor's values, so they never wait for a device."""

from typing import Any

import torch
from torch import Tensor

from rckernels.head.backend import LossOptions
from rckernels.head.definition import LossWeights

_FLOATS = frozenset([torch.float16, torch.bfloat16, torch.float32, torch.float64])
_ABSENT: Any = object()  # not None, which a caller may pass by mistake


def check_head(z: Tensor, prototypes: Tensor, radii: Tensor = _ABSENT, target: Tensor = _ABSENT) -> torch.dtype:
    """Returns the dtype of the result. It reads each attribute once, which shows in the time of a small loss."""
    if not isinstance(z, Tensor) or (z_dtype := z.dtype) not in _FLOATS:
        raise _create_type_error("z", z)
    if not isinstance(prototypes, Tensor) or (dtype := prototypes.dtype) not in _FLOATS:
        raise _create_type_error("prototypes", prototypes)
    z_shape, shape, device = z.shape, prototypes.shape, z.device
    if len(z_shape) != 2 or len(shape) != 2 or z_shape[1] != shape[1]:
        raise ValueError(
            f"z has shape {list(z_shape)} and prototypes {list(shape)}: pass [B, N] or [..., N], and [K, N]"
        )
    if prototypes.device != device:
        raise _create_device_error("prototypes", prototypes, z)
    is_double = z_dtype is torch.float64 or dtype is torch.float64

    if radii is not _ABSENT:
        if not isinstance(radii, Tensor) or (dtype := radii.dtype) not in _FLOATS:
            raise _create_type_error("radii", radii)
        if radii.shape != (shape[0],):
            raise ValueError(f"radii has shape {list(radii.shape)}: pass [{shape[0]}], one for each prototype")
        if radii.device != device:
            raise _create_device_error("radii", radii, z)
        if shape[1] == 0:
            raise ValueError(f"z has shape {list(z_shape)}: pass at least one feature, since membership divides by N")

    if target is not _ABSENT:
        if not isinstance(target, Tensor) or target.dtype is not torch.int64:
            raise _create_type_error("target", target, "class indices as an integer tensor")
        if target.shape != (z_shape[0],):
            raise ValueError(f"target has shape {list(target.shape)}: pass [{z_shape[0]}], a class for each row of z")
        if target.device != device:
            raise _create_device_error("target", target, z)
        if shape[0] == 0:
            raise ValueError(f"prototypes has shape {list(shape)}: pass at least one class")
    return torch.float64 if is_double or dtype is torch.float64 else torch.float32


def check_search(z: Tensor, prototypes: Tensor) -> torch.dtype:
    dtype = check_head(z, prototypes)
    if prototypes.shape[0] == 0:
        raise ValueError(f"prototypes has shape {list(prototypes.shape)}: pass at least one prototype")
    return dtype


def check_soft_target(target: Tensor, z: Tensor, class_count: int) -> None:
    if target.shape != (z.shape[0], class_count):
        raise ValueError(
            f"target is a {target.dtype} tensor of shape {list(target.shape)}: pass integer class indices, "
            f"or class probabilities of shape {[z.shape[0], class_count]}"
        )
    if target.device != z.device:
        raise _create_device_error("target", target, z)


def check_class_weights(class_weights: Tensor, z: Tensor, class_count: int) -> None:
    if not isinstance(class_weights, Tensor) or class_weights.dtype not in _FLOATS:
        raise _create_type_error("class_weights", class_weights)
    if class_weights.shape != (class_count,):
        raise ValueError(
            f"class_weights has shape {list(class_weights.shape)}: pass [{class_count}], one for each class"
        )
    if class_weights.device != z.device:
        raise _create_device_error("class_weights", class_weights, z)
    if class_weights.requires_grad:
        raise ValueError("class_weights requires a gradient, but would get none: pass class_weights.detach()")


def check_counts(counts: Tensor) -> torch.dtype:
    if not isinstance(counts, Tensor) or counts.dtype not in _FLOATS:
        raise _create_type_error("counts", counts)
    if counts.ndim != 2 or counts.shape[0] != 4:
        raise ValueError(f"counts has shape {list(counts.shape)}: pass [4, K], with the rows TP, FP, FN and TN")
    return torch.float64 if counts.dtype is torch.float64 else torch.float32


def create_loss_options(
    weights: LossWeights, scale: float, label_smoothing: float, ignore_index: int, straight_through: bool
) -> LossOptions:
    if not isinstance(weights, LossWeights):
        raise TypeError(f"weights is a {type(weights).__name__}: pass rckernels.LossWeights(...)")
    if isinstance(sum(weights, scale + label_smoothing), Tensor):
        raise TypeError("a weight, scale or label_smoothing is a tensor, but would get no gradient: pass a float")
    if not scale >= 0:
        raise ValueError(f"scale is {scale}: pass 0 or more, since the logits are -scale * distance / N")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing is {label_smoothing}: pass a fraction from 0 to 1")
    return LossOptions(*weights, scale, label_smoothing, ignore_index, bool(straight_through))


def _create_type_error(
    name: str, value: object, expected: str = "a float16, bfloat16, float32 or float64 tensor"
) -> TypeError:
    actual = f"{value.dtype} tensor" if isinstance(value, Tensor) else type(value).__name__
    return TypeError(f"{name} is a {actual}: pass {expected}")


def _create_device_error(name: str, tensor: Tensor, z: Tensor) -> ValueError:
    return ValueError(f"{name} is on {tensor.device} and z on {z.device}: move them to one device")
