from collections.abc import Callable

# The addresses of z, prototypes, radii and target; rows, width, classes, ignore_index, wide, threads, keep_bytes.
type _Inputs = tuple[int, int, int | None, int | None, int, int, int, int, bool, int, int]
# The addresses of the gradients of z, prototypes and radii, 0 for one that is not needed.
type _Outputs = tuple[int, int, int]
type _Options = tuple[float, float, float, float, float, float, float, int, bool]

def nearest_prototype(inputs: _Inputs, distances: int, indices: int, /) -> None: ...
def pairwise_backward(inputs: _Inputs, relu: bool, grad: int, out: _Outputs, /) -> None: ...
def shannon_criterion(counts: int, classes: int, wide: bool, out: int, /) -> None: ...
def shannon_criterion_backward(
    counts: int, classes: int, wide: bool, straight_through: bool, grad: int, out: int, /
) -> None: ...
def scale(
    wide: bool, factor: int, flat: int, out: _Outputs, z_size: int, prototypes_size: int, classes: int, /
) -> None: ...

# These return 0, or 1 + the row of an invalid label, or -1 - the index of an invalid radius.
def pairwise(inputs: _Inputs, relu: bool, out: int, /) -> int: ...
def soft_confusion(inputs: _Inputs, out: int, /) -> int: ...
def soft_confusion_backward(inputs: _Inputs, grad: int, out: _Outputs, /) -> int: ...
def loss(
    inputs: _Inputs,
    class_weights: int | None,
    options: _Options,
    value: int,
    out: _Outputs,
    all_reduce: Callable[[], object] | None,
    totals: int,
    size: int,
    /,
) -> int: ...
