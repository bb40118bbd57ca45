"""Choosing a device and a precision."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from rcmodel.acceleration.small_convolution import SmallMapMode
from rcmodel.errors import InputError

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """Return the device `name`; for None, the GPU if there is one, else the CPU."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"device '{name}' is not available; pass cpu, or cuda on a machine with a GPU") from error


def choose_fast_dtype(device: torch.device | str) -> torch.dtype:
    """Return bfloat16 if `device` multiplies it natively, else float32."""
    device = torch.device(device)
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.get_device_capability(device)[0] >= 8
    else:
        has_bfloat16 = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if has_bfloat16 else torch.float32


@contextmanager
def fast_math(device: torch.device, dtype: torch.dtype | None = None) -> Iterator[None]:
    """Run modules whose weights change, and so cannot use a fast copy, in `dtype` or else the fastest precision."""
    dtype = dtype or choose_fast_dtype(device)
    convolutions = SmallMapMode() if device.type == "cpu" else nullcontext()
    with torch.autocast(device.type, dtype, enabled=dtype != torch.float32), convolutions:
        yield


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks, which it otherwise unmaps and faults in again for every activation.

    The setting is process-wide, so only the command line applies it by default.
    """
    if platform.libc_ver()[0] == "glibc":
        for setting in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(setting, 1 << 30)
