"""Which back end serves a device."""

import os
import shutil
import warnings
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import cast

from torch import Tensor

from rckernels.head import cpu
from rckernels.head.backend import Backend

CPU: Backend = cpu


def get_compiled_backend(tensor: Tensor) -> Backend:
    return CPU if tensor.is_cpu else _import_triton_backend()


def is_triton_usable() -> bool:
    return _probe_triton()


# What `torch.compiler.assume_constant_result` does, without its import of Dynamo, which takes seconds.
vars(is_triton_usable)["_dynamo_marked_constant"] = True


@cache
def _probe_triton() -> bool:
    """Triton builds its launcher with a C compiler on first use, and many deployment images have none."""
    if find_spec("triton") is None:
        return False
    try:
        compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
        if not any(map(shutil.which, compilers)):
            raise FileNotFoundError(f"no C compiler found; looked for {' and '.join(compilers)}")
        import_module("triton.runtime").driver.active.get_current_target()
    except Exception as error:  # a missing Python.h or libcuda.so each raises its own type
        message = f"Triton cannot build its launcher ({error}), so CUDA tensors use the slower PyTorch back end"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return False
    return True


@cache
def _import_triton_backend() -> Backend:
    return cast(Backend, import_module("rckernels.head.triton"))
