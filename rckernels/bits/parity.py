"""Checksums and parity over a set of named tensors."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rckernels.bits.error_correction import (
    BLOCK,
    Code,
    Repair,
    Unrecoverable,
    compute_records_nbytes,
    decode_segments,
    get_layout,
    get_record_device,
    write_on_gpu,
)
from rckernels.bits.memory import Location, announce_write, check_memory, get_location, unexpanded
from rckernels.bits.segments import Segment, Segments

Tensors = dict[str, Tensor]
Span = tuple[str, range]  # a tensor's name, and some of its blocks
# What one native call covers on each device, and the spans that must be copied first.
_Plan = tuple[list[tuple[Segments, list[Span]]], list[Span]]

MEMORY_FRACTION = 0.02
MIN_TWO_STAGE_COUNT = 64  # tensors, from which checking their addresses delays a GPU's scan noticeably


class Parity:
    """The codes of named tensors. It holds none of them, so they may move or be replaced between calls."""

    def __init__(self) -> None:
        self.codes: dict[str, Code] = {}
        self._reset_locations()

    def _reset_locations(self) -> None:
        self._locations: dict[str, Location] | None = None
        self._addresses: dict[str, int | None] = {}
        self._full_plans: tuple[_Plan, _Plan] | None = None  # for the leading tensors, and for the rest
        self._leading_names: list[str] = []
        self.mismatched: tuple[str, ...] = ()
        self.rearranged: tuple[str, ...] = ()  # now in another memory format, so read through a copy

    @property
    def nbytes(self) -> int:
        return sum(code.records_nbytes for code in self.codes.values())

    def encode(self, tensors: Tensors, names: Collection[str]) -> None:
        """Record the named tensors as they are now, and drop the code of a name that `tensors` lacks."""
        present = [name for name in tensors if name in names]
        _check(tensors, tensors)
        checks = _choose_checks(tensors) if any(self._is_outdated(name, tensors[name]) for name in present) else {}
        codes = {name: code for name, code in self.codes.items() if name in tensors or name not in names}
        for name in present:
            if checks and (len(present) == len(tensors) or self._is_outdated(name, tensors[name])):
                codes[name] = code = Code(tensors[name], checks[name])
                code.records = torch.empty(
                    code.records_nbytes, dtype=torch.uint8, device=get_record_device(tensors[name])
                )
        if checks or len(codes) != len(self.codes):
            self.codes = codes
            self._pack()
        self._update_addresses(tensors)
        direct, staged = self._plan(self._get_full_spans(present))
        for segments, _ in direct:
            segments.encode()
        for name, blocks in staged:
            for _, segments in self.codes[name].stage(tensors[name], blocks):
                segments.encode()

    def start_scan(self, tensors: Tensors, spans: list[Span] | None = None) -> Callable[[], dict[str, list[int]]]:
        """Start scanning the spans, or everything. The result gives the blocks that differ, by tensor.

        Afterwards `mismatched` names the tensors that were left out: added, removed, or of another shape or dtype.
        """
        scans = []
        if spans is None and self._full_plans and self._are_unmoved(tensors, self._leading_names):
            scans = _start_scans(self._full_plans[0])  # these run while the other tensors are checked
        self._update_addresses(tensors)
        if spans is None:
            if not (scans and self._full_plans):
                self._full_plans = self._full_plans or self._plan_full_scan()
                scans = _start_scans(self._full_plans[0])
            plan = self._full_plans[1]
        else:
            plan = self._plan(span for span in spans if span[0] in self._addresses)
        scans += _start_scans(plan)
        staged = plan[1]

        def finish() -> dict[str, list[int]]:
            suspects = defaultdict(set)
            for name, blocks in staged:
                for start, segments in self.codes[name].stage(tensors[name], blocks):
                    for _, block in segments.start_scan()():
                        suspects[name].add(start + block)
            for scan, covered in scans:
                for index, block in scan():
                    name, blocks = covered[index]
                    suspects[name].add(blocks[block])
            return {name: sorted(suspects[name]) for name in tensors if name in suspects} if suspects else {}

        return finish

    def is_intact(self, tensors: Tensors, spans: list[Span]) -> bool:
        """A fast test that needs only the spans' tensors. False may also mean that `start_scan` must look them up."""
        if self.mismatched or not self._are_unmoved(tensors, [name for name, _ in spans]):
            return False
        direct, staged = self._plan(spans)
        return not staged and all(segments.is_intact() for segments, _ in direct)

    def decode(self, tensors: Tensors, suspects: dict[str, list[int]]) -> dict[str, Repair | Unrecoverable]:
        """Compute the original bytes of the blocks that a scan of these tensors gave. Nothing is written."""
        results: dict[str, Repair | Unrecoverable] = {}
        direct: dict[torch.device, dict[str, tuple[Segment, list[int]]]] = defaultdict(dict)
        for name, blocks in suspects.items():
            code, address = self.codes[name], self._addresses[name]
            if address is None:
                results[name] = code.decode_copy(tensors[name], blocks)
            else:
                direct[code.records.device][name] = code.segment(address, range(code.blocks)), blocks
        for device, segments in direct.items():
            results.update(zip(segments, decode_segments(device, list(segments.values())), strict=True))
        return {name: results[name] for name in suspects}

    def write(self, tensors: Tensors, repairs: dict[str, Repair]) -> None:
        """Apply results of `decode`."""
        batches: dict[torch.device, list[tuple[int, np.ndarray]]] = defaultdict(list)
        for name, repair in repairs.items():
            code, address = self.codes[name], self._addresses[name]
            if address is None or code.records.is_cpu:
                code.write(tensors[name], repair)
            else:
                batches[code.records.device] += (address, repair.data), (code.records.data_ptr(), repair.records)
        for device, corrections in batches.items():
            write_on_gpu(device, corrections)
        if batches:
            announce_write([tensors[name] for name, repair in repairs.items() if len(repair.data)])

    def _are_unmoved(self, tensors: Tensors, names: list[str]) -> bool:
        try:
            return self._locations is not None and all(
                get_location(tensors[name]) == self._locations[name] for name in names
            )
        except (KeyError, RuntimeError, ValueError):
            return False

    def _plan_full_scan(self) -> tuple[_Plan, _Plan]:
        """Split off the few largest tensors on GPUs, whose scan hides the host's checks of all the others."""
        on_gpu = [name for name, address in self._addresses.items() if address and self.codes[name].records.is_cuda]
        on_gpu.sort(key=lambda name: -self.codes[name].nbytes)
        self._leading_names = on_gpu[: len(on_gpu) // 8] if len(on_gpu) >= MIN_TWO_STAGE_COUNT else []
        leading = set(self._leading_names)
        rest = [name for name in self._addresses if name not in leading]
        return self._plan(self._get_full_spans(self._leading_names)), self._plan(self._get_full_spans(rest))

    def _is_outdated(self, name: str, tensor: Tensor) -> bool:
        code = self.codes.get(name)
        return code is None or not code.fits(tensor) or code.layout != get_layout(tensor)

    def _get_full_spans(self, names: Iterable[str]) -> list[Span]:
        return [(name, range(self.codes[name].blocks)) for name in names]

    def _plan(self, spans: Iterable[Span]) -> _Plan:
        direct: dict[torch.device, tuple[list[Segment], list[Span]]] = defaultdict(lambda: ([], []))
        staged = []
        for name, blocks in spans:
            code, address = self.codes[name], self._addresses[name]
            if address is None:
                staged.append((name, blocks))
            elif blocks:
                segments, covered = direct[code.records.device]
                segments.append(code.segment(address + blocks.start * BLOCK, blocks))
                covered.append((name, blocks))
        return [(Segments(device, segments), covered) for device, (segments, covered) in direct.items()], staged

    def _update_addresses(self, tensors: Tensors) -> None:
        """Bring addresses up to date, and move records to their tensors' devices."""
        try:
            locations = dict(zip(tensors, map(get_location, tensors.values()), strict=True))
        except (RuntimeError, ValueError):
            _check(tensors, tensors)
            raise
        if locations == self._locations:
            return
        matched = {name: t for name, t in tensors.items() if name in self.codes and self.codes[name].fits(t)}
        _check(tensors, matched)
        moved = [
            name for name, tensor in matched.items() if self.codes[name].records.device != get_record_device(tensor)
        ]
        for name in moved:
            self.codes[name].records = self.codes[name].records.to(get_record_device(tensors[name]))
        if moved:
            self._pack()
        self._locations, self._full_plans = locations, None
        self._addresses = {name: self.codes[name].address(tensor) for name, tensor in matched.items()}
        self.mismatched = tuple(name for name in {**tensors, **self.codes} if name not in matched)
        self.rearranged = tuple(name for name, tensor in matched.items() if self._is_outdated(name, tensor))

    def _pack(self) -> None:
        """One allocation a device, since an allocator would round each small record up several times over."""
        codes_by_device = defaultdict(list)
        for code in self.codes.values():
            codes_by_device[code.records.device].append(code)
        self._reset_locations()
        for device, codes in codes_by_device.items():
            joined = torch.cat([code.records for code in codes])
            for code, records in zip(codes, joined.split([code.records_nbytes for code in codes]), strict=True):
                code.records = records
            if device.type == "cuda":
                torch.cuda.current_stream(device).synchronize()  # A later scan may come on any stream.

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(Parity()), "codes": self.codes}  # A copy must not inherit addresses.


def _start_scans(plan: _Plan) -> list[tuple[Callable[[], list[tuple[int, int]]], list[Span]]]:
    return [(segments.start_scan(), covered) for segments, covered in plan[0]]


def _check(tensors: Tensors, names: Iterable[str]) -> None:
    for name in names:
        try:
            check_memory(tensors[name], allow_expanded=True)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{name}: {error}") from None


def _choose_checks(tensors: Tensors) -> dict[str, int]:
    """Four rows of parity a block. If that would pass the memory limit, two in small tensors, and then in all."""
    sizes = {name: unexpanded(tensor).nbytes for name, tensor in tensors.items()}
    for small in (0, 4 * BLOCK, math.inf):
        checks = {name: 2 if size < small else 4 for name, size in sizes.items()}
        cost = sum(compute_records_nbytes(size, checks[name]) for name, size in sizes.items())
        if cost <= MEMORY_FRACTION * sum(sizes.values()):
            break
    return checks
