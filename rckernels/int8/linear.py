"""A linear layer with int8 weights and activations, fused with the steps around it."""

import torch
from _rckernels import int8 as kernels
from torch import Tensor, nn
from torch.nn import functional

from rckernels.int8.checks import CheckedLayer, prepare_operand

MAX_INPUT_COUNT = 1 << 20  # longer sums could overflow int32
MIN_RELATIVE_NORM = 1e-4  # of a weight column; keeps the input scales finite


class Int8Linear(CheckedLayer):
    """Computes `gelu(linear(norm(input))) * gain + residual`, where each step but `linear` is optional.

    Each input row is quantised on its own, so a result does not depend on the rest of its batch, and no calibration
    data is needed. A flipped bit in any buffer or accumulator that would change the result raises ChecksumError.
    """

    weight: Tensor  # uint8, rotated, offset by 128 and packed as csrc/int8/product.h describes
    weight_sums: Tensor  # int32, over the outputs
    output_scales: Tensor
    bias: Tensor
    input_scales: Tensor
    vector_checksum: Tensor  # of the three float vectors

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        norm: nn.LayerNorm | None = None,
        gelu: bool = False,
        gain: Tensor | None = None,
    ) -> None:
        super().__init__()
        if weight.ndim != 2 or not weight.numel() or weight.shape[1] > MAX_INPUT_COUNT:
            raise ValueError(f"weight must be [outputs, at most {MAX_INPUT_COUNT} inputs], got {list(weight.shape)}")
        if gelu and gain is not None:
            raise ValueError("gelu and gain cannot be combined")
        self.out_features, self.in_features = weight.shape
        self.norm_epsilon, self.has_gelu = None if norm is None else norm.eps, gelu
        weight = prepare_operand("weight", weight)
        bias = weight.new_zeros(len(weight)) if bias is None else prepare_operand("bias", bias)
        if bias.shape != (len(weight),) or (norm is not None and norm.normalized_shape != weight.shape[1:]):
            raise ValueError(f"bias {list(bias.shape)} or {norm=} does not match weight {list(weight.shape)}")
        if norm is not None and norm.bias is not None:
            bias = bias.addmv(weight, norm.bias.float())
        if gain is not None:
            weight, bias = weight * gain.float()[:, None], bias * gain.float()
        norm_gain = weight.new_ones(()) if norm is None or norm.weight is None else norm.weight.float()
        input_scales = _choose_input_scales(weight.square().sum(0).sqrt() * norm_gain.abs())
        input_padding = 0, -self.in_features % kernels.ROTATION_SIZE
        output_padding = 0, -self.out_features % kernels.OUTPUT_ALIGNMENT
        bias, weight_scales = (
            functional.pad(bias, output_padding),
            functional.pad(norm_gain / input_scales, input_padding),
        )
        # In the order of the kernels' Layer.
        self.register_buffer("weight", weight.new_full((len(bias), len(weight_scales)), 128, dtype=torch.uint8))
        self.register_buffer("weight_sums", torch.zeros_like(weight_scales, dtype=torch.int32))
        self.register_buffer("output_scales", torch.zeros_like(bias))
        self.register_buffer("bias", bias)
        self.register_buffer("input_scales", functional.pad(input_scales, input_padding))
        self.register_buffer("vector_checksum", weight.new_zeros((), dtype=torch.int32))
        self._layout = self._get_layout()
        kernels.quantize_layer(self._get_layer(), weight.data_ptr(), weight_scales.data_ptr(), torch.get_num_threads())

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        if input.shape[-1:] != (self.in_features,):
            raise ValueError(f"input must be [..., {self.in_features}], got {list(input.shape)}")
        input = prepare_operand("input", input)
        output = input.new_empty(*input.shape[:-1], self.out_features)
        if residual is not None:
            if residual.shape != output.shape:
                raise ValueError(f"residual must be {list(output.shape)}, got {list(residual.shape)}")
            residual = prepare_operand("residual", residual)
        is_intact = kernels.apply_linear(
            self._get_layer(),
            input.data_ptr(),
            0 if residual is None else residual.data_ptr(),
            output.data_ptr(),
            input.numel() // self.in_features,
            -1.0 if self.norm_epsilon is None else self.norm_epsilon,
            self.has_gelu,
            torch.get_num_threads(),
            self._take_fault(),
        )
        self._verify_result(is_intact)
        return output

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}"

    def _get_layout(self) -> list[tuple[object, ...]]:
        return [(array.dtype, array.shape, array.is_cpu, array.is_contiguous()) for array in self._get_arrays()]

    def _get_arrays(self) -> list[Tensor]:
        return [array for array in self._buffers.values() if array is not None]

    def _get_layer(self) -> tuple[list[int], int, int]:
        if self._get_layout() != self._layout:
            raise ValueError("the buffers of an Int8Linear must stay on the CPU, with their dtypes and shapes")
        return [array.data_ptr() for array in self._get_arrays()], self.in_features, self.out_features


def _choose_input_scales(column_norms: Tensor) -> Tensor:
    """Return factors for the inputs, by which the weights' columns are divided.

    A product's rounding error is proportional to the norms of both operands, which the square root balances. The
    signs are pseudo-random, so that the rotation does not concentrate a constant input in one value.
    """
    relative_norms = (column_norms / column_norms.max()).nan_to_num(1.0).clamp_min(MIN_RELATIVE_NORM)
    bits = torch.randint(2, column_norms.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return relative_norms.sqrt() * (2 * bits - 1)
