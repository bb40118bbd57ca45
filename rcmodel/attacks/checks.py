"""Validation of an attack's arguments."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from rcmodel.errors import InputError

Epsilon = float | Sequence[float] | Tensor
Labels = Sequence[int] | Tensor


def check_images(images: Tensor) -> None:
    if not isinstance(images, Tensor):
        advice = "; attack each of its batches in turn" if isinstance(images, DataLoader | Dataset) else ""
        raise InputError(f"images must be a float tensor [B, C, H, W] in [0, 1], got {type(images).__name__}{advice}")
    if images.ndim != 4 or 0 in images.shape[1:]:
        raise InputError(f"images has shape {list(images.shape)}; pass [B, C, H, W], or image[None] for one image")
    if not images.is_floating_point():
        raise InputError(f"images has dtype {images.dtype}; pass floats in [0, 1], such as images / 255")
    low, high = map(float, images.detach().aminmax()) if len(images) else (0, 1)
    if not 0 <= low <= high <= 1:
        if not images.isfinite().all():
            raise InputError("images holds NaN or infinite values; pass values in [0, 1]")
        advice = "move any normalisation into the model" if low < 0 else "divide 0-255 images by 255"
        raise InputError(f"images has values from {low:.8g} to {high:.8g}, but must lie in [0, 1]; {advice}")


def validate_labels(labels: Labels, image_count: int) -> Tensor:
    advice = f"pass one class index per image, as integers of shape [{image_count}]"
    try:
        tensor = torch.atleast_1d(torch.as_tensor(labels))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"labels is not an array of numbers ({error}); {advice}") from error
    if tensor.shape != (image_count,) or (image_count and tensor.is_floating_point()):
        raise InputError(f"labels has shape {list(tensor.shape)} and dtype {tensor.dtype}; {advice}")
    tensor = tensor.to(torch.int64, copy=True)
    if (tensor < 0).any():
        raise InputError(f"got the label {int(tensor.min())}; remove unlabeled images, and {advice}")
    return tensor


def validate_epsilon(epsilon: Epsilon, image_count: int) -> Tensor:
    """Return one float64 per image."""
    advice = f"pass one number such as 3 / 255, or one for each of the {image_count} images"
    try:
        tensor = torch.as_tensor(epsilon, dtype=torch.float64).detach()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"epsilon is {epsilon!r}; {advice}") from error
    if tensor.numel() != 1 and tensor.squeeze().shape != (image_count,):
        raise InputError(f"epsilon has shape {list(tensor.shape)}; {advice}")
    tensor = tensor.flatten()
    if len(invalid_values := tensor[~((tensor >= 0) & (tensor <= 1))]):
        value = float(invalid_values[0])
        advice = f"pass {value:g} / 255" if 1 < value <= 255 else advice
        raise InputError(f"epsilon is a fraction of the pixel range and lies in [0, 1], got {value:g}; {advice}")
    return tensor.expand(image_count)
