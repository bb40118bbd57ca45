"""Faster inference and training for any torch module."""

from rcmodel.acceleration.batch_sizes import choose_gradient_batch_size, choose_inference_batch_size
from rcmodel.acceleration.folding import create_fast_copy
from rcmodel.acceleration.hardware import choose_device, choose_fast_dtype, fast_math, keep_freed_memory
from rcmodel.acceleration.small_convolution import SmallMapMode

__all__ = [
    "SmallMapMode",
    "choose_device",
    "choose_fast_dtype",
    "choose_gradient_batch_size",
    "choose_inference_batch_size",
    "create_fast_copy",
    "fast_math",
    "keep_freed_memory",
]
