"""Conversion of any classifier's output to validated logits [B, K]."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from rcmodel.errors import InputError


def extract_logits(output: Any, image_count: int) -> Tensor:
    """Return differentiable logits [image_count, K] with K >= 2, or raise InputError.

    `output` is a tensor, a 1-tuple of one, or an object or mapping with `logits`. A binary model's single logit z, of
    shape [B] or [B, 1], becomes the columns (0, z), whose softmax is (1 - sigmoid(z), sigmoid(z)).
    """
    logits = _unwrap_output(output)
    if _has_single_column(logits, image_count):
        column = logits.reshape(image_count, 1)
        return torch.cat([torch.zeros_like(column), column], 1)
    if isinstance(logits, Tensor) and logits.ndim == 2 and len(logits) == image_count and logits.shape[1] >= 2:
        return logits
    actual = f"{logits.dtype} of shape {list(logits.shape)}" if isinstance(logits, Tensor) else type(output).__name__
    raise InputError(
        f"the model returned {actual} for {image_count} images; wrap it to return logits [{image_count}, classes], "
        "one float logit per image, or an object with a `logits` attribute"
    )


def check_binary_output(output: Any, forward: Callable[[], Any], image_count: int) -> None:
    """Raise InputError if `output` is one sigmoid probability per image, which as a logit would always be class 1.

    Call it once, on a model's first output. `forward` recomputes `output`, and is called only if `output` is a single
    column within [0, 1].
    """
    column = _unwrap_output(output)
    if not (_has_single_column(column, image_count) and ((column >= 0) & (column <= 1)).all()):
        return
    with torch.no_grad(), _SigmoidRecorder() as recorder:
        column = _unwrap_output(forward()).flatten()
    if any(torch.equal(result.flatten().to(column), column) for result in recorder.results):
        raise InputError("the model returns one probability per image; remove its final sigmoid to return the logit")


class _SigmoidRecorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.results: list[Tensor] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket in (torch.ops.aten.sigmoid, torch.ops.aten.sigmoid_):
            self.results = [result.clone()]  # only the last one can be the output
        return result


def _unwrap_output(output: Any) -> Any:
    if isinstance(output, Tensor):
        return output
    if isinstance(output, Mapping):
        return output.get("logits")
    if isinstance(output, tuple | list) and len(output) == 1:
        return output[0]
    return getattr(output, "logits", None)


def _has_single_column(logits: Any, image_count: int) -> bool:
    shapes = [(image_count,), (image_count, 1), *([()] if image_count == 1 else [])]
    return isinstance(logits, Tensor) and logits.is_floating_point() and logits.shape in shapes
