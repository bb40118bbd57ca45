"""Telling an update from a fault in tensors so small that parity could undo either."""

import numpy as np

from rckernels.bits.error_correction import Code, Repair

_MAX_FAULT_BIT_COUNT = 3


def find_updated_tensors(codes: dict[str, Code], repairs: dict[str, Repair], changed: list[str]) -> set[str]:
    """The repairable tensors that seem part of a wider update, given those `changed` beyond repair.

    A short bias with most of its elements changed was hit by a burst error if nothing else has changed that much.
    A single number, such as `num_batches_tracked`, is judged by the other tensors of its layer.
    """
    updated = {name for name, repair in repairs.items() if _is_rewritten(codes[name], repair)}
    if len(updated) + len(changed) < 2:
        updated = set()
    layers = {_get_layer_name(name) for name in (*changed, *updated)}
    return updated | {
        name
        for name, repair in repairs.items()
        if codes[name].elements == 1 and _get_layer_name(name) in layers and repair.bits
    }


def _is_rewritten(code: Code, repair: Repair) -> bool:
    if 2 * len(repair.data) <= code.elements or repair.bits <= _MAX_FAULT_BIT_COUNT:
        return False
    return 2 * len(np.unique(repair.data[:, 0] // code.dtype.itemsize)) > code.elements


def _get_layer_name(name: str) -> str:
    return name.rpartition(".")[0]
