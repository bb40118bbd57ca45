"""The tiles for each class of shape, sized for the registers and shared memory of an H100."""

from dataclasses import dataclass

import torch
from triton import next_power_of_2

from rckernels.head.triton import layout
from rckernels.head.triton.layout import Size, Tile

# Plain integers, which the host compares and hashes faster than the kernels' constants.
BLOCK = layout.BLOCK.value
BFLOAT16, FLOAT16, FLOAT32, FLOAT64 = map(int, layout.PRECISIONS)
MULTIPROCESSOR_COUNT = 132  # fixed, so that the order of each sum depends on the shape alone


@dataclass(frozen=True)
class Tuning:
    distance: Tile
    gradient: Tile
    distance_tasks: int = 8 * MULTIPROCESSOR_COUNT  # programs to aim for if z is resident, which sets the chunk
    gradient_tasks: int = MULTIPROCESSOR_COUNT  # the same for the gradients' products, whose sums are split to suit
    max_depth: int = 4096  # the longest sum in one such program
    slab_bytes: int = 168 * 2**20


@dataclass(frozen=True)
class FewClassTuning:
    rows: int
    warps: int
    stages: int
    max_programs: int
    registers: int = 255


_HALF_LIMITS = {"max_depth": 8192, "slab_bytes": 384 * 2**20}
TUNINGS = {
    "exact": Tuning(Tile(64, 64, 64, 4, 3), Tile(64, 64, 64, 4, 3), gradient_tasks=2 * MULTIPROCESSOR_COUNT),
    "exact, large": Tuning(Tile(128, 64, 64, 4, 2), Tile(128, 128, 64, 8, 3)),
    "double": Tuning(Tile(64, 64, 16, 8, 2), Tile(64, 64, 16, 8, 2)),
    "half": Tuning(Tile(64, 64, 64, 4, 3), Tile(64, 64, 64, 4, 3), gradient_tasks=2 * MULTIPROCESSOR_COUNT),
    "half, large": Tuning(Tile(128, 64, 64, 4, 3), Tile(128, 128, 64, 8, 4), **_HALF_LIMITS),
    "half, resident": Tuning(Tile(128, 64, 256, 8, 3), Tile(128, 128, 64, 8, 4), **_HALF_LIMITS),
}


def choose_tuning(size: Size, precision: int, device: torch.device) -> Tuning:
    if precision == FLOAT64:
        return TUNINGS["double"]
    name = "exact" if precision == FLOAT32 else "half"
    is_large = _is_hopper(device) and min(size) > BLOCK and size.batch * size.classes > 2**19
    if is_large and name == "half" and size.width <= 256:
        return TUNINGS["half, resident"]
    return TUNINGS[f"{name}, large" if is_large else name]


def choose_few_class_tuning(size: Size, precision: int, device: torch.device) -> FewClassTuning | None:
    """Return None if the prototypes and their gradient do not fit in one program's registers."""
    classes, width = pad_few_class_size(size)
    max_elements = 32 * 64 if precision == FLOAT32 else 128 * 128 if _is_hopper(device) else 32 * 128
    if precision == FLOAT64 or classes > 128 or width > 256 or classes * width > max_elements:
        return None
    # Larger tiles than these spill registers.
    if size.batch <= 256 and classes * width <= 16 * 64:
        return FewClassTuning(32 if precision == FLOAT32 else 128, 8, 1, 1)
    if classes * width <= 16 * 128 and precision != FLOAT32:
        return FewClassTuning(32, 4, 2, 2 * MULTIPROCESSOR_COUNT)
    return FewClassTuning(32 if classes * width <= 64 * 128 else 16, 8, 1, MULTIPROCESSOR_COUNT)


def pad_few_class_size(size: Size) -> tuple[int, int]:
    return max(16, next_power_of_2(size.classes)), max(32, next_power_of_2(size.width))


def _is_hopper(device: torch.device) -> bool:
    """Only Hopper holds the large tiles: Blackwell has as much shared memory, but its code needs more of it."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device)[0] == 9
