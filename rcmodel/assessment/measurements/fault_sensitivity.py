"""Which bit positions and layers are most sensitive to a single flip, before any repair."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from rcmodel.assessment.adapters.preprocessing import PreprocessedModule
from rcmodel.assessment.adapters.system_config import System
from rcmodel.assessment.evaluation_split import EvaluationSet
from rcmodel.assessment.measurements.fault_campaigns import get_exponent_bits, run_flips
from rcmodel.assessment.sizes import Sizes
from rcmodel.faults import BitFlips
from rcmodel.proportions import Estimate, estimate_proportion

MIN_FLIPS_PER_ROW = 30  # a 95% margin of 18 points at worst
MAX_LAYER_ROWS = 10


@dataclass(frozen=True)
class SensitivityRow:
    name: str
    changed: Estimate  # the fraction of answers that one flip changes or makes non-finite


@dataclass(frozen=True)
class FaultSensitivity:
    """A table is empty if `Sizes.flips` cannot give each of its rows `MIN_FLIPS_PER_ROW`."""

    bits: list[SensitivityRow]  # by position within an element, over all parameters
    layers: list[SensitivityRow]  # by range of layers in the model's order, for the highest exponent bit

    @classmethod
    def from_outcomes(cls, outcomes: dict[str, dict[str, list[float]]]) -> "FaultSensitivity":
        bits, layers = (
            [SensitivityRow(name, estimate_proportion(values)) for name, values in outcomes[table].items()]
            for table in ("bits", "layers")
        )
        return cls(bits, layers)


def run_sensitivity_campaigns(
    system: System, images: EvaluationSet, sizes: Sizes, seed: int
) -> dict[str, dict[str, list[float]]]:
    """Return, for each row of the tables "bits" and "layers", the fraction of answers that each flip changed."""
    model = copy.deepcopy(system.model)
    parameters = {name: tensor for name, tensor in model.named_parameters() if tensor.is_floating_point()}
    row_count = sizes.flips // MIN_FLIPS_PER_ROW
    if not parameters or row_count < 4:
        return {"bits": {}, "layers": {}}
    dtype = max(parameters.values(), key=lambda tensor: tensor.numel()).dtype
    names = [name for name, tensor in parameters.items() if tensor.dtype == dtype]
    *lower_bits, highest_bit = get_exponent_bits(dtype)
    positions: dict[str, Any] = {
        f"Highest exponent bit ({highest_bit})": [highest_bit],
        "Other exponent bits": lower_bits,
        "Sign": "sign",
        "Mantissa": "mantissa",
    }
    ranges = _split_layers(model, names, min(MAX_LAYER_ROWS, row_count - len(positions)))
    flip_count = sizes.flips // (len(positions) + len(ranges))
    seeds = iter(np.random.default_rng([seed, 1]).integers(2**53, size=len(positions) + len(ranges)).tolist())

    def run_row(include: list[str], bits: Any) -> list[float]:
        outcomes = run_flips(model, images, BitFlips(1), flip_count, next(seeds), include=include, bits=bits)
        return np.add(outcomes.silent, outcomes.detectable).tolist()

    return {
        "bits": {name: run_row(names, bits) for name, bits in positions.items()},
        "layers": {name: run_row(include, [highest_bit]) for name, include in ranges.items()},
    }


def find_most_sensitive(rows: list[SensitivityRow]) -> SensitivityRow | None:
    """Return the row whose interval lies above all the others, if there is one."""
    ranked = sorted(rows, key=lambda row: -row.changed.value)
    is_separated = len(rows) > 1 and ranked[0].changed.low > max(row.changed.high for row in ranked[1:])
    return ranked[0] if is_separated else None


def _split_layers(model: nn.Module, names: list[str], max_count: int) -> dict[str, list[str]]:
    """Group the tensors `names` into 2 to `max_count` ranges of consecutive layers, or into none."""
    prefix = "model." if isinstance(model, PreprocessedModule) else ""
    layers: dict[str, list[str]] = {}
    for name in names:
        layers.setdefault(name.removeprefix(prefix).rpartition(".")[0] or "(top level)", []).append(name)
    if (count := min(max_count, len(layers))) < 2:
        return {}
    return {
        " to ".join(dict.fromkeys(part[[0, -1]].tolist())): [name for layer in part for name in layers[layer]]
        for part in np.array_split(list(layers), count)
    }
