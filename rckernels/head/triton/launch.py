"""Compile a kernel once from its annotations, and launch it without the JIT's binding of arguments at every call."""

import functools
from collections.abc import Callable
from typing import Any, get_args, get_type_hints

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.runtime import driver

from rckernels.head.triton.layout import BackwardLayout, Layout

SCALARS = {int: "i64", float: "fp64", bool: "i1"}
POINTERS = {
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.float64: "*fp64",
    torch.int64: "*i64",
}
ALIGNED = [["tt.divisibility", 16]]


class Kernel:
    """A Triton function whose parameters are tensors, then annotated scalars or tuples, then constants.

    Nothing is specialised on a value or an address, so one binary serves every shape and stride. Only the parameters
    named `state` and `scratch`, and the fields of a layout, are assumed to be aligned.
    """

    def __init__(
        self, function: Any, dtypes: tuple[torch.dtype, ...], constants: tuple, warps: int, stages: int, registers: int
    ) -> None:
        self.function, self.dtypes, self.constants = function, dtypes, constants
        # Without `maxnreg`, the assembler spills a few registers to reach the next step of occupancy.
        self.options = {"num_warps": warps, "num_stages": stages, "maxnreg": registers, "enable_fp_fusion": True}
        self._loaded: dict[int, tuple[Callable, Callable, tuple]] = {}
        self._binaries: list[CompiledKernel] = []  # a binary is unloaded when it is collected

    def __call__(self, programs: int, tensors: tuple[Tensor, ...], *scalars: object) -> None:
        """Launch on the current stream of the first tensor's device."""
        device = tensors[0].get_device()
        if device < 0:  # the interpreter
            self.function[(programs,)](*tensors, *scalars, *self.constants)
        elif device != torch._C._cuda_getDevice():
            with torch.cuda.device(device):
                self(programs, tensors, *scalars)
        else:
            run, stream, handles = self._loaded.get(device) or self._load(device)
            run(programs, 1, 1, stream(device), *handles, *map(Tensor.data_ptr, tensors), *scalars, *self.constants)

    def compile(self, target: GPUTarget) -> CompiledKernel:
        names, hints = self.function.arg_names, get_type_hints(self.function.fn)
        first_constant = len(names) - len(self.constants)
        types: list[str | tuple] = [POINTERS[dtype] for dtype in self.dtypes]
        types += [_get_signature(hints[name]) for name in names[len(types) : first_constant]]
        types += ["constexpr"] * len(self.constants)
        aligned: list[tuple[int, ...]] = []
        for index, name in enumerate(names):
            if name in ("state", "scratch"):
                aligned.append((index,))
            elif hints[name] in (Layout, BackwardLayout):
                aligned += [(index, field) for field in range(len(hints[name]._fields))]
        signature = dict(zip(names, types, strict=True))
        constants = dict(zip(names[first_constant:], self.constants, strict=True))
        source = ASTSource(self.function, signature, constants, dict.fromkeys(aligned, ALIGNED))
        return triton.compile(source, target=target, options=self.options)

    def _load(self, device: int) -> tuple[Callable, Callable, tuple]:
        binary = self.compile(driver.active.get_current_target())
        run = binary.run  # loads the binary on the current device
        handles = (binary.function, binary.packed_metadata, None, None, None)  # no launch metadata and no hooks
        self._binaries.append(binary)
        self._loaded[device] = run, driver.active.get_current_stream, handles
        return self._loaded[device]


@functools.cache
def get_kernel(
    function: Any,
    dtypes: tuple[torch.dtype, ...],
    constants: tuple = (),
    warps: int = 4,
    stages: int = 1,
    registers: int = 255,
) -> Kernel:
    return Kernel(function, dtypes, constants, warps, stages, registers)


def _get_signature(hint: Any) -> str | tuple:
    if hint in SCALARS:
        return SCALARS[hint]
    if hasattr(hint, "_fields"):
        return hint(*map(_get_signature, get_type_hints(hint).values()))
    return tuple(map(_get_signature, get_args(hint)))
