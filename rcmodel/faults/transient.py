"""Transient faults in a layer's output."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.hooks import RemovableHandle

from rcmodel.errors import InputError
from rcmodel.faults.bit_layout import Bits, parse_bits
from rcmodel.faults.fault_models import Fault, check_fault, resolve_seed
from rcmodel.faults.flips import Flips, load_flips, save_flips
from rcmodel.faults.forward_interception import is_compiled
from rcmodel.faults.injection import check_model
from rcmodel.faults.name_patterns import suggest_names
from rcmodel.faults.sites import Sites
from rcmodel.io.files import PathLike

Outputs = dict[str, Tensor]
BitSelector = Callable[[Outputs, int], tuple[Sites, Tensor] | None]


class OutputInjection:
    """The record of flips in a layer's output, with an entry in `calls` for each call of the layer."""

    def __init__(self, layer: str, seed: int, each_image: bool, calls: list[Flips] | None = None) -> None:
        self.layer, self.seed, self.each_image = layer, seed, each_image
        self.calls = calls or []
        self._hook: RemovableHandle | None = None
        self._was_called = False

    @property
    def active(self) -> bool:
        """Whether faults are still injected into the layer's output."""
        return self._hook is not None

    def undo(self) -> None:
        """Stop injecting faults; a second call does nothing."""
        if self._hook is not None:
            self._hook.remove()
        self._hook = None

    def replay(self, model: nn.Module) -> "OutputInjection":
        """Apply the recorded flips to the layer's next calls. Later calls are fault-free."""
        if self.active:
            raise InputError("these flips are still being recorded; call undo() first")

        def select_bits(outputs: Outputs, call_index: int) -> tuple[Sites, Tensor] | None:
            if call_index >= len(self.calls):
                return None
            return self.calls[call_index].bind(outputs, f"output of {self.layer!r}"), self.calls[call_index].bits

        return OutputInjection(self.layer, self.seed, self.each_image)._attach(model, select_bits)

    def save(self, path: PathLike) -> None:
        """Write the record as a safetensors file."""
        save_flips(path, self.calls, "output injection", layer=self.layer, seed=self.seed, each_image=self.each_image)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read a saved record, to `replay` on a model."""
        calls, (layer, seed, each_image) = load_flips(path, "output injection", "layer", "seed", "each_image")
        return cls(layer, seed, each_image, calls)

    def _attach(self, model: nn.Module, select_bits: BitSelector) -> Self:
        check_model(model)
        modules = dict(model.named_modules(remove_duplicate=False))
        if not isinstance(self.layer, str) or self.layer not in modules:
            raise InputError(f"the model has no layer {self.layer!r}; {suggest_names(str(self.layer), modules)}")
        path = self.layer.split(".")
        if any(is_compiled(modules[".".join(path[:depth])]) for depth in range(len(path) + 1)):
            raise InputError(f"{self.layer!r} is in a compiled module, which skips hooks; pass the eager model")

        def corrupt_output(_module: nn.Module, _inputs: Any, output: Any) -> Any:
            self._was_called = True
            leaves, structure = tree_flatten(output)
            # A copy, since the output may be the layer's input or a weight, or be needed by autograd.
            leaves = [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
            if not tensors:
                raise InputError(
                    f"{self.layer!r} returned {type(output).__name__}; select a layer that returns tensors"
                )
            outputs = {f"output.{index}" if index else "output": tensor for index, tensor in enumerate(tensors)}
            output_groups = self._split_by_image(outputs) if self.each_image else [outputs]
            if selection := select_bits(output_groups[0], len(self.calls)):
                sites, bits = selection
                self.calls.append(Flips.apply(sites, bits))
                for output_group in output_groups[1:]:
                    Sites(output_group).space.flip_(bits)
            return tree_unflatten(leaves, structure)

        self._hook = modules[self.layer].register_forward_hook(corrupt_output)
        return self

    def _split_by_image(self, outputs: Outputs) -> list[Outputs]:
        sizes = {tensor.shape[:1] for tensor in outputs.values()}
        if len(sizes) != 1 or not any(size := sizes.pop()):
            raise InputError(f"the outputs of {self.layer!r} share no batch dimension; select another layer")
        return [{name: tensor.detach()[index] for name, tensor in outputs.items()} for index in range(size[0])]

    def __enter__(self) -> Self:
        if not self.active:
            raise InputError("this record is not applied to a model; write `with record.replay(model):`")
        return self

    def __exit__(self, exception_type: object, *_: object) -> None:
        self.undo()
        if exception_type is None and not self._was_called:
            raise InputError(
                f"the layer {self.layer!r} was never called while its fault was active, so no bit was flipped; "
                "select a layer that the model calls for every batch"
            )

    def __len__(self) -> int:
        return sum(map(len, self.calls))

    def __repr__(self) -> str:
        return f"OutputInjection({len(self)} flips in {len(self.calls)} calls of {self.layer!r}, seed={self.seed})"


def inject_output(
    model: nn.Module, layer: str, fault: Fault, seed: int | None = None, *, bits: Bits = None, each_image: bool = False
) -> OutputInjection:
    """Flip bits in the output of `layer`, with new bits at each call, until the record is undone.

    The fault is drawn over the whole batch. With `each_image` it is drawn over one entry of the first dimension,
    and the same bits flip in every entry.
    """
    check_fault(fault)
    bit_selection, record = parse_bits(bits), OutputInjection(layer, resolve_seed(seed), each_image)

    def select_bits(outputs: Outputs, call_index: int) -> tuple[Sites, Tensor]:
        sites = Sites(outputs, bit_selection)
        return sites, fault.draw(
            sites, int(np.random.SeedSequence([record.seed, call_index]).generate_state(1, "u8")[0])
        )

    return record._attach(model, select_bits)
