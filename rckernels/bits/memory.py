"""Where a tensor's bits lie in memory, and what must follow a write to them."""

from collections.abc import Callable

import _rckernels
import torch
from torch import Tensor

Location = tuple[int, torch.Size, tuple[int, ...], torch.dtype]
NATIVE_DEVICES = ("cpu", "cuda") if _rckernels.has_cuda and not torch.version.hip else ("cpu",)
_PACKED = (torch.quint4x2, torch.quint2x4)


def get_location(tensor: Tensor) -> Location:
    """While this stays equal, addresses worked out from the tensor are still its own."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def check_memory(tensor: Tensor, *, allow_expanded: bool = False) -> None:
    """Raise unless each element of the tensor has memory of its own that can be addressed."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"got {type(tensor).__name__}; pass a torch.Tensor")
    if torch.nn.parameter.is_lazy(tensor):
        raise ValueError("got an uninitialised tensor of a lazy module; run the module once first")
    if tensor.layout != torch.strided or tensor.is_nested:
        kind = "nested" if tensor.is_nested else tensor.layout
        raise TypeError(f"got a {kind} tensor; pass a strided one, such as its .values()")
    if tensor.dtype in _PACKED:
        raise TypeError(f"got a {tensor.dtype} tensor, whose elements share bytes; pass one of 8 bits or more")
    if not tensor.numel():
        return
    if tensor.is_meta or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        kind = "meta tensor" if tensor.is_meta else type(tensor).__name__
        raise TypeError(f"got a {kind}, which has no plain memory; pass the tensor that holds the data")
    span = tensor.numel() if tensor.is_contiguous() else _compute_span(unexpanded(tensor) if allow_expanded else tensor)
    if (tensor.storage_offset() + span) * tensor.element_size() > tensor.untyped_storage().nbytes():
        raise ValueError("got a tensor whose storage has been freed or shrunk; pass one that holds its data")


def _compute_span(tensor: Tensor) -> int:
    """Elements of memory from the tensor's first to its last."""
    span = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < span:
            raise ValueError(
                f"got a tensor whose elements may share memory (shape {tuple(tensor.shape)}, strides "
                f"{tensor.stride()}); pass the tensor that it was expanded from, or a clone"
            )
        span += (size - 1) * stride
    return span


def unexpanded(tensor: Tensor) -> Tensor:
    """The tensor, or if it was made by `expand`, a view that holds each of its stored elements once."""
    for dim, stride in enumerate(tensor.stride()):
        if stride == 0 and tensor.shape[dim] > 1:
            tensor = tensor.detach().narrow(dim, 0, 1)
    return tensor


def raw_bytes(tensor: Tensor) -> Tensor:
    """The tensor's storage from its first element on, as bytes."""
    storage = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    return storage[tensor.storage_offset() * tensor.element_size() :]


def announce_write(tensors: list[Tensor]) -> None:
    """Torch did not see the write: without this, autograd and autocast would go on using stale copies."""
    torch.autograd.graph.increment_version(tensors)
    torch.clear_autocast_cache()


def is_native(device: torch.device) -> bool:
    """Whether the extension has kernels for the device."""
    return device.type in NATIVE_DEVICES


def launch[Result](kernel: Callable[..., Result], device: torch.device, *arguments: object) -> Result:
    """Call a function of the extension with the device's index and current stream."""
    index = device.index
    if index != torch._C._cuda_getDevice():
        with torch.cuda.device(index):
            return launch(kernel, device, *arguments)
    return kernel(*arguments, index, torch._C._cuda_getCurrentRawStream(index))
