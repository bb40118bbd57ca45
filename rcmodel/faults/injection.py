"""Faults in a model's parameters and buffers."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from torch import nn

from rcmodel.errors import InputError
from rcmodel.faults.bit_layout import Bits, parse_bits
from rcmodel.faults.fault_models import Fault, check_fault, resolve_seed
from rcmodel.faults.flips import Flip, Flips, load_flips, save_flips
from rcmodel.faults.name_patterns import Patterns, match_names
from rcmodel.faults.sites import Sites
from rcmodel.faults.tensors import find_packed_layer, find_tensors_and_ties, named_tensors
from rcmodel.io.files import PathLike


class Injection:
    """A record of flipped bits. Exiting its `with` block undoes them, and iterating yields each `Flip`."""

    def __init__(self, flips: Flips, seed: int, sites: Sites | None = None) -> None:
        self.flips, self.seed = flips, seed
        self._sites = sites

    @property
    def active(self) -> bool:
        """Whether the flips are in a model and have not been undone."""
        return self._sites is not None

    @property
    def tensors(self) -> list[str]:
        """The names of the tensors that have flips, in the model's order."""
        return [self.flips.specs[tensor_index].name for tensor_index in np.unique(self.flips.compute_coordinates()[0])]

    def undo(self, model: nn.Module | None = None) -> None:
        """Restore each flipped bit; a second call does nothing.

        Pass `model` for a record that was loaded, or to restore a copy of the faulty model.
        """
        sites = self._sites
        if model is not None and (sites is None or sites.model is not model):
            self.flips.revert(self._bind(model))
        elif sites is not None:
            self.flips.revert(sites if sites.are_current(self.flips.bits) else self._bind(sites.model))
            self._sites = None

    def replay(self, model: nn.Module) -> "Injection":
        """Flip the same bits in `model`, whose tensors must match in name, shape and dtype; return a new record."""
        if self._sites is not None and self._sites.model is model:
            raise InputError("these flips are still in the model, and a replay would cancel them; call undo() first")
        sites = self._bind(model)
        return Injection(Flips.apply(sites, self.flips.bits), self.seed, sites)

    def save(self, path: PathLike) -> None:
        """Write the record as a safetensors file."""
        save_flips(path, [self.flips], "injection", seed=self.seed)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read a saved record, to `replay` or to `undo` on a model."""
        flip_sets, (seed,) = load_flips(path, "injection", "seed")
        if len(flip_sets) != 1:
            raise InputError(f"{path} is damaged: it holds {len(flip_sets)} sets of flips, and an Injection has one")
        return cls(flip_sets[0], seed)

    def _bind(self, model: Any) -> Sites:
        check_model(model)
        return self.flips.bind(named_tensors(model), "model", model)

    def __enter__(self) -> Self:
        if self._sites is None:
            raise InputError("this record is not applied to a model; write `with record.replay(model):`")
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def __len__(self) -> int:
        return len(self.flips)

    def __iter__(self) -> Iterator[Flip]:
        return iter(self.flips)

    def __repr__(self) -> str:
        return f"Injection({len(self)} flips in {len(self.tensors)} tensors, seed={self.seed}, active={self.active})"


class Injector:
    """Indexes a model's tensors once, for many fast injections.

    `include` and `exclude` take names of tensors or modules, or glob patterns. `bits` takes "sign", "exponent",
    "mantissa", positions within an element, or a list of these.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        include: Patterns = None,
        exclude: Patterns = None,
        bits: Bits = None,
        buffers: bool = True,
    ) -> None:
        check_model(model)
        self.model = model
        self._include, self._exclude = (
            list(patterns) if isinstance(patterns, Iterator) else patterns for patterns in (include, exclude)
        )
        self._bit_selection, self._buffers = parse_bits(bits), buffers
        self._index_tensors()

    def inject(self, fault: Fault, seed: int | None = None) -> Injection:
        """Apply a fault in place. A `seed` gives the same bits on any device; None draws a random seed."""
        check_fault(fault)
        seed = resolve_seed(seed)
        bits = fault.draw(self.sites, seed)
        if not self.sites.are_current(bits):
            self._index_tensors()
            bits = fault.draw(self.sites, seed)
        return Injection(Flips.apply(self.sites, bits), seed, self.sites)

    def _index_tensors(self) -> None:
        # Faults would miss packed weights, and the model would appear robust.
        if self._include is None and (packed_layer := find_packed_layer(self.model)):
            raise InputError(
                f"the layer {packed_layer!r} holds packed quantised weights, in which bits cannot be flipped; store "
                "them as int8 buffers, or pass include= to inject into the model's other tensors only"
            )
        tensors, ties = find_tensors_and_ties(self.model)

        def select_names(patterns: Patterns, option: str) -> set[str]:
            return {ties.get(name, name) for name in match_names([*tensors, *ties], patterns, option)}

        selected_names = set(tensors) if self._include is None else select_names(self._include, "include")
        if self._exclude is not None:
            selected_names -= select_names(self._exclude, "exclude")
        if not self._buffers:
            selected_names &= {ties.get(name, name) for name, _ in self.model.named_parameters()}
        if not selected_names:
            cause = f"the filters leave none of the model's {len(tensors)} tensors" if tensors else "the model has none"
            raise InputError(f"there is no parameter or buffer to inject into: {cause}")
        selected_tensors = {name: tensor for name, tensor in tensors.items() if name in selected_names}
        self.sites = Sites(selected_tensors, self._bit_selection, model=self.model, ties=ties)


def inject(
    model: nn.Module,
    fault: Fault,
    seed: int | None = None,
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    bits: Bits = None,
    buffers: bool = True,
) -> Injection:
    """Apply a fault to a model in place, and return its record. The filters are those of `Injector`."""
    return Injector(model, include=include, exclude=exclude, bits=bits, buffers=buffers).inject(fault, seed)


def check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be a torch.nn.Module, got {type(model).__name__}")
