"""Finding flipped bits in a model's weights, and restoring them exactly."""

import operator
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from torch import Tensor, nn

from rckernels.bits.error_correction import BLOCK, Repair, Unrecoverable
from rckernels.bits.parity import Parity, Span, Tensors
from rcmodel.errors import InputError
from rcmodel.faults.tensors import find_packed_layer, find_tensors_and_ties, named_tensors
from rcmodel.faults.update_detection import find_updated_tensors


@dataclass(frozen=True)
class GuardReport:
    """What a scan found. Tensors go by their names in the module."""

    repaired: dict[str, int] = field(default_factory=dict)
    """Bits restored, by tensor."""
    repairable: dict[str, int] = field(default_factory=dict)
    """Bits that could be restored but were not, because this was a check or the guard declined."""
    damaged: tuple[str, ...] = ()
    """Changed beyond repair, and left as found."""
    mismatched: tuple[str, ...] = ()
    """Added, removed, or given another shape or dtype since the last refresh, and so not checked."""
    declined: str | None = None
    """Why `repair` changes nothing, if so."""
    swept: bool = True
    """Whether the scan reached the end of the weights, which a slice may not."""

    @property
    def intact(self) -> bool:
        """Whether all that was scanned now holds the bits of the last refresh."""
        return not (self.repairable or self.damaged or self.mismatched)


class WeightGuard:
    """Checksums and parity over any module's parameters and buffers, on their own devices.

    The guard follows the module through `to(device)` and `load_state_dict(assign=True)`. Call `refresh` after each
    intended change of values: one that is small enough to correct counts as a fault.
    """

    def __init__(self, module: nn.Module) -> None:
        if not isinstance(module, nn.Module):
            raise InputError(f"got {type(module).__name__}; pass a torch.nn.Module")
        self.module = module
        self._parity = Parity()
        self._unrecoverable_blocks: dict[str, int] = {}  # for each damaged tensor, a block that showed it
        self._cursor = 0, 0  # the tensor and block at which the next slice starts
        self._slots: list[tuple[str, Mapping[str, Tensor | None], str]] = []
        self.refresh()

    @property
    def nbytes(self) -> int:
        """Memory taken by the checksums and parity."""
        return self._parity.nbytes

    def refresh(self, names: str | Iterable[str] | None = None) -> None:
        """Accept the present values as correct: those of every tensor, or only of the named ones."""
        _reject_packed_weights(self.module)
        tensors, ties = find_tensors_and_ties(self.module)
        known = {*tensors, *self._parity.codes}
        chosen = known if names is None else {names} if isinstance(names, str) else set(names)
        if unknown := chosen - known - ties.keys():
            raise InputError(f"the module has no tensor {min(unknown, key=str)!r}; pass names as in its state_dict()")
        with _as_input_error():
            self._parity.encode(tensors, chosen | {ties[name] for name in chosen if name in ties})
        self._remember_slots(tensors)

    def check(self) -> GuardReport:
        """Report what `repair` would do, and change nothing."""
        return self._examine(None, True)[0]

    def repair(self, max_bytes: int | None = None) -> GuardReport:
        """Restore every tensor that can be restored exactly, and name the others.

        With `max_bytes`, scan only that much, or one 16 kB block if that is more, from where the last slice ended.
        """
        starts_sweep = self._cursor == (0, 0)
        spans, swept = (None, True) if max_bytes is None else self._advance_slice(max_bytes)
        # Walking the module costs more than scanning a slice, so a clean sweep does it once.
        if spans and not starts_sweep and not self.module.training and self._is_slice_intact(spans):
            return GuardReport(swept=swept)
        report, tensors, repairs = self._examine(spans, swept)
        if report.declined:
            return report
        if repairs:
            report = self._apply(report, tensors, repairs)
        if max_bytes is None and (rearranged := set(self._parity.rearranged).difference(report.damaged)):
            self._parity.encode(tensors, rearranged)  # Just verified, and from now on read in place again.
        return report

    def repair_tensors(self, names: Iterable[str]) -> GuardReport:
        """Scan only the tensors `names`. If one has changed, scan and repair everything."""
        codes = self._parity.codes
        spans = [(name, range(codes[name].blocks)) for name in names]
        return GuardReport(swept=False) if not self.module.training and self._is_slice_intact(spans) else self.repair()

    def _is_slice_intact(self, spans: list[Span]) -> bool:
        try:
            tensors = {name: self._get_table(name)[name.rpartition(".")[2]] for name, _ in spans}
            return self._parity.is_intact(tensors, spans)
        except (AttributeError, KeyError):  # a tensor or its layer was removed
            return False

    def _examine(self, spans: list[Span] | None, swept: bool) -> tuple[GuardReport, Tensors, dict[str, Repair]]:
        with _as_input_error():
            tensors, suspects = self._scan(spans)
        codes, mismatched = self._parity.codes, self._parity.mismatched
        if suspects and spans is not None:
            # A slice alone cannot tell a fault from an update. An update shows in any block, so try one a tensor.
            starts = {
                name: min(self._unrecoverable_blocks.get(name, 0), code.blocks - 1)
                for name, code in codes.items()
                if code.blocks
            }
            sample = [(name, range(start, start + 1)) for name, start in starts.items()]
            for name, blocks in self._parity.start_scan(tensors, sample)().items():
                suspects[name] = sorted({*blocks, *suspects.get(name, ())})
        decoded = self._parity.decode(tensors, suspects) if suspects else {}
        unrecoverable = {name: result.block for name, result in decoded.items() if isinstance(result, Unrecoverable)}
        if suspects:
            self._unrecoverable_blocks = unrecoverable
        repairs = {name: result for name, result in decoded.items() if isinstance(result, Repair)}
        updated = find_updated_tensors(codes, repairs, [*unrecoverable, *mismatched])
        repairs = {name: repair for name, repair in repairs.items() if name not in updated}
        damaged = tuple(name for name in decoded if name not in repairs)
        report = GuardReport(
            repairable={name: bits for name, repair in repairs.items() if (bits := repair.bits)},
            damaged=damaged,
            mismatched=mismatched,
            declined=self._explain_refusal(tensors, len(damaged) + len(mismatched), bool(suspects)),
            swept=swept,
        )
        return report, tensors, repairs

    def _scan(self, spans: list[Span] | None) -> tuple[Tensors, dict[str, list[int]]]:
        # Walking a module takes a large fraction of a GPU's scan, so the scan starts on the tensors in the known slots.
        guess = {name: t for name, table, key in self._slots if key in table and (t := table[key]) is not None}
        finish = None
        with suppress(TypeError, ValueError):  # A slot may belong to a layer that has since been discarded.
            finish = self._parity.start_scan(guess, spans)
        tensors = named_tensors(self.module)
        if not finish or list(tensors) != list(guess) or any(map(operator.is_not, tensors.values(), guess.values())):
            finish = self._parity.start_scan(tensors, spans)
            self._remember_slots(tensors)
        return tensors, finish()

    def _remember_slots(self, tensors: Tensors) -> None:
        """Slots rather than tensors, so that a tensor which is replaced or moved can be freed at once."""
        self._slots = [(name, self._get_table(name), name.rpartition(".")[2]) for name in tensors]

    def _get_table(self, name: str) -> Mapping[str, Any]:
        owner = self._get_owner(name)
        return owner._parameters if name.rpartition(".")[2] in owner._parameters else owner._buffers

    def _get_owner(self, name: str) -> nn.Module:
        owner: Any = self.module
        for part in name.split(".")[:-1]:  # Scripted modules have no get_submodule.
            owner = owner._modules[part]
        return owner

    def _advance_slice(self, max_bytes: int) -> tuple[list[Span], bool]:
        if not max_bytes >= 1:
            raise InputError(f"got max_bytes={max_bytes}; pass a positive number, or None to scan everything")
        (first, start), remaining_bytes = self._cursor, max_bytes
        spans: list[Span] = []
        for index, (name, code) in enumerate(islice(self._parity.codes.items(), first, None), first):
            rest = max(code.nbytes - start * BLOCK, 0)
            stop = (
                code.blocks
                if rest <= remaining_bytes
                else start + max(int(remaining_bytes // BLOCK), remaining_bytes == max_bytes)
            )
            spans.append((name, range(start, stop)))
            if stop < code.blocks:
                self._cursor = index, stop
                return spans, False
            start, remaining_bytes = 0, max(remaining_bytes - rest, 0)
        self._cursor = 0, 0
        return spans, True

    def _explain_refusal(self, tensors: Tensors, changed: int, differs: bool) -> str | None:
        # Dropout left on for sampling owns no tensor, so it does not count.
        if self.module.training or (differs and any(self._get_owner(name).training for name in tensors)):
            return "the module is in training mode, where weights may change on purpose; call eval() first"
        if not changed:
            return None
        total = len({*self._parity.mismatched, *(name for name, code in self._parity.codes.items() if code.blocks)})
        if 2 * changed <= total:
            return None
        return (
            f"{changed} of {total} tensors have changed beyond repair, as after an optimiser step; "
            "call refresh() if that was intended, or else reload the weights"
        )

    def _apply(self, report: GuardReport, tensors: Tensors, repairs: dict[str, Repair]) -> GuardReport:
        self._parity.write(tensors, repairs)
        # Read back, since a stuck bit takes no write.
        written = self._parity.decode(tensors, {name: repairs[name].blocks for name in report.repairable})
        stuck = [name for name, result in written.items() if isinstance(result, Unrecoverable) or len(result.data)]
        repaired = {name: bits for name, bits in report.repairable.items() if name not in stuck}
        return replace(report, repaired=repaired, repairable={}, damaged=(*report.damaged, *stuck))


def _reject_packed_weights(module: nn.Module) -> None:
    """`torch.ao` keeps quantised weights inside opaque objects, whose memory no scan can reach."""
    if (name := find_packed_layer(module)) is not None:
        raise InputError(
            f"cannot guard {name or type(module).__name__}: its weights are packed in an opaque object, not in "
            "parameters or buffers; guard the floating-point model, or one that keeps int8 weights in plain tensors"
        )


@contextmanager
def _as_input_error() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise InputError(f"cannot guard {error}") from error
