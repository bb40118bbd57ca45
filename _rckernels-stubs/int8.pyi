type Layer = tuple[list[int], int, int]
type Fault = tuple[int, int, int]

ROTATION_SIZE: int
OUTPUT_ALIGNMENT: int

def has_simd() -> bool: ...
def quantize_layer(layer: Layer, weight: int, weight_scales: int, thread_count: int, /) -> None: ...
def apply_linear(
    layer: Layer,
    input: int,
    residual: int,
    output: int,
    row_count: int,
    norm_epsilon: float,
    has_gelu: bool,
    thread_count: int,
    fault: Fault,
    /,
) -> bool: ...
def apply_attention(
    qkv: int,
    output: int,
    batch_size: int,
    token_count: int,
    head_count: int,
    head_size: int,
    thread_count: int,
    fault: Fault,
    /,
) -> bool: ...
