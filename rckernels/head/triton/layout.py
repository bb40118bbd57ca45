"""What the host passes to the kernels: compile-time constants, sizes, and offsets into the two work buffers."""

from dataclasses import dataclass
from typing import NamedTuple

import triton.language as tl

BLOCK = tl.constexpr(64)  # rows that share one scale in `by_block`, and the length of a task on vectors

DISTANCE, MEMBERSHIP, COUNTS, LOSS = OPS = tuple(map(tl.constexpr, range(4)))
# The operands of the matrix products: bfloat16 or float16 under autocast, float32 (exact), or float64.
BFLOAT16, FLOAT16, FLOAT32, FLOAT64 = PRECISIONS = tuple(map(tl.constexpr, range(4)))


@dataclass(frozen=True)
class Tile:
    """One program's part of a matrix product: `rows` x `columns` of the result, `depth` of the sum at a time."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    registers: int = 255  # for each thread; a lower limit lets more programs share a multiprocessor


@dataclass(frozen=True)
class Job:
    """The compile-time constants of the general path."""

    op: int
    precision: int
    width: int  # padded
    packed: bool  # the true width is a multiple of 8, so rows can be accessed 16 bytes at a time
    distance: Tile
    gradient: Tile
    resident: bool  # a program loads its rows of z once, and loops over a chunk of classes; else a chunk is one tile
    gradients: bool = False
    relu: bool = False
    row_terms: bool = False  # the loss has more than its information term
    weighted: bool = False  # there are class weights
    sharded: bool = False  # the counts are summed over processes before the criterion


@dataclass(frozen=True)
class FewClassJob:
    """The compile-time constants of the path on which one tile holds every prototype."""

    precision: int
    rows: int  # of z in one tile
    classes: int  # padded
    width: int  # padded
    packed: bool
    weighted: bool
    single: bool  # one program does all the work, so no second launch adds up partial results
    stages: int


class Size(NamedTuple):
    batch: int
    classes: int
    width: int


class Layout(NamedTuple):
    """Padded sizes, then offsets into `state`, which the forward pass fills. All are multiples of 16.

    The rows of z and then those of the prototypes, each centered and padded to whole tiles, are called the points.
    """

    batch: int
    classes: int
    chunk: int  # classes that one program loops over

    center: int  # [width], subtracted from every point
    by_row: int  # [points, width] operands; in float32 each row is scaled on its own
    row_scale: int
    by_block: int  # the same, scaled by the block, for sums that run down the rows
    block_scale: int
    norm: int  # [points]
    label: int  # [batch] int32, -1 if the row has none
    row_weight: int  # [batch], 0 if the row has no label
    members: int  # [classes] int32
    falloff: int  # [classes], the membership that a unit of squared distance costs (eq 5)
    block_totals: int  # [2, blocks of points]: labeled rows and their weight, or the sums of radii and of norms
    block_sum: int  # [blocks of prototypes, width]
    mean: int  # [width], the mean centered prototype
    discreteness: int  # [batch]
    row_parts: int  # [4, chunks, batch]
    column_parts: int  # [2, tiles of rows, classes]
    row_slopes: int  # [4, batch]
    column_slopes: int  # [2, classes]
    row_loss: int  # for each block of rows
    information: int  # for each block of classes
    totals: int  # the argument of `Processes.all_reduce`
    scalars: int  # 1 / the total row weight, then the separation term's slopes by a radius and by a prototype


class BackwardLayout(NamedTuple):
    """Sizes, then offsets into `scratch`, which lives for one backward pass. All are multiples of 16."""

    slab: int  # rows of dL/d(distance) that exist at one time
    z_depth: int  # classes that one task sums over, for the gradient of z
    p_depth: int  # rows that one task sums over, for the gradient of the prototypes

    row_sums: int  # [chunks, batch]
    column_sums: int  # [2, tiles of rows, classes]
    slopes: int  # [slab, classes] operands
    slope_scale: int  # for each tile of the slab
    z_parts: int  # [classes / z_depth, batch, width]
    p_parts: int  # [slab / p_depth, classes, width]
