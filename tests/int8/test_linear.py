"""Int8Linear against float64, and against an exact integer product of its unpacked weights."""

import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import hadamard
from torch import nn
from torch.nn import functional

from rckernels.int8 import AccumulatorFault, ChecksumError, Int8Linear, is_accelerated

# Each operand's step is about 1/26 of its root mean square, so a product's error is sqrt(2 / 12) / 26 = 1.6%.
MAX_RELATIVE_ERROR = 0.022


def draw(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def unpack_weights(layer):
    """Return the signed [outputs, inputs] from the layout [panel, chunk, word, column, byte]."""
    outputs, inputs = layer.weight.shape
    return layer.weight.view(-1, inputs // 64, 16, 16, 4).permute(0, 3, 1, 4, 2).reshape(outputs, inputs).long() - 128


def create_rotation(size):
    return torch.block_diag(*[torch.tensor(hadamard(128)).double()] * (size // 128))


@given(st.integers(0, 110), st.integers(1, 400), st.integers(1, 300), st.booleans(), st.booleans(), st.integers(0, 99))
def test_matches_float64(row_count, input_count, output_count, has_norm, has_gelu, seed):
    input, weight = 3 * draw(row_count, input_count, seed=seed) + 1, draw(output_count, input_count, seed=seed + 1)
    bias, residual = draw(output_count, seed=2), draw(row_count, output_count, seed=3)
    norm = nn.LayerNorm(input_count).requires_grad_(False) if has_norm else None
    gain, operand, folded = None if has_gelu else draw(output_count, seed=4), input.double(), weight.double()
    if norm:
        norm.weight.copy_(1 + draw(input_count, seed=5) / 4), norm.bias.copy_(draw(input_count, seed=6))
        operand = copy.deepcopy(norm).double()(operand)
    expected = functional.linear(operand, folded, bias.double())
    expected = (functional.gelu(expected) if has_gelu else expected * gain) + residual
    actual = Int8Linear(weight, bias, norm, has_gelu, gain)(input, residual)
    assert actual.shape == expected.shape
    scale = operand.norm() * folded.norm() / input_count**0.5 * (1 if gain is None else gain.abs().max())
    noise_allowance = 1 + 6 / max(1, expected.numel()) ** 0.5
    assert (actual - expected).norm() <= MAX_RELATIVE_ERROR * noise_allowance * scale + 2e-4 * expected.numel() ** 0.5


@pytest.mark.parametrize("pattern", ["random", "constant", "one value", "one pair"])
def test_largest_sums_are_exact(pattern):
    """The input rows are parallel or opposite to the weight rows, which is the worst case for 16-bit sums."""
    rotated = {
        "random": draw(16, 256),
        "constant": torch.ones(16, 256),
        "one value": torch.eye(256)[::16],
        "one pair": (torch.eye(256) + torch.eye(256).roll(16, 1))[::16],
    }[pattern].double()
    rotation, signs = create_rotation(256), Int8Linear(torch.ones(1, 256)).input_scales
    rows = (torch.cat([rotated, -rotated]) @ rotation * signs).float()
    squares = rows.square().sum(0)
    rows = torch.cat([rows, (2 * squares.max() - squares).sqrt()[None]])  # equal column norms give unit input scales
    layer = Int8Linear(rows)
    weights, scales = unpack_weights(layer)[:33], layer.output_scales[:33].double()
    assert weights.view(33, -1, 32).square().sum(2).max() <= 181**2 and weights.abs().max() <= 127
    assert torch.equal(weights.sum(0), layer.weight_sums.long())
    # As inputs, the same rows are rounded to the same integers.
    products = layer(rows).double() / (128 * scales[:, None] * scales)
    assert torch.equal(products[:32, :32].round().long(), weights[:32] @ weights[:32].T)


def test_outlier_channels_cost_no_accuracy():
    input, weight = draw(64, 384), draw(96, 384, seed=1)
    input[:, ::128] *= 30
    expected = input @ weight.T
    assert (Int8Linear(weight)(input) - expected).norm() < MAX_RELATIVE_ERROR * expected.norm()


def test_gelu_matches_erf_form():
    bias = torch.linspace(-12, 12, 4001)
    actual = Int8Linear(torch.zeros(4001, 1), bias, gelu=True)(torch.ones(1))
    torch.testing.assert_close(actual, functional.gelu(bias), atol=2e-4, rtol=0)


def test_row_is_independent_of_batch_and_thread_count():
    layer, input, thread_count = (
        Int8Linear(draw(70, 200)),
        draw(2, 101, 400, seed=1)[:, :, ::2],
        torch.get_num_threads(),
    )
    expected = torch.stack([layer(row) for row in input.flatten(0, 1)]).view(2, 101, 70)
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            assert torch.equal(Int8Linear(draw(70, 200))(input), expected)
    finally:
        torch.set_num_threads(thread_count)
    assert torch.equal(pickle.loads(pickle.dumps(layer))(input), expected)


@pytest.mark.parametrize("norm", [None, nn.LayerNorm(40)])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e30])
def test_nonfinite_input_gives_nan_in_its_row_only(value, norm):
    input = draw(3, 40)
    input[1, 7] = value
    is_nan = Int8Linear(draw(5, 40), norm=norm, gelu=True)(input).isnan()
    assert is_nan.tolist() == [[False] * 5, [True] * 5, [False] * 5]


@pytest.mark.parametrize("scale", [0, 1e-30, 1e-10, 1e10])
def test_extreme_scales_raise_no_false_alarm(scale):
    input, weight = draw(9, 128) * scale, draw(40, 128, seed=1)
    expected = input.double() @ weight.double().T
    assert (Int8Linear(weight)(input) - expected).norm() <= MAX_RELATIVE_ERROR * expected.norm() + 1e-15


def test_no_single_flip_changes_output_undetected():
    layer, input = Int8Linear(draw(40, 130), draw(40), nn.LayerNorm(130)), draw(7, 130, seed=1)
    expected, generator = layer(input), torch.Generator().manual_seed(0)
    for name, buffer in layer.named_buffers():
        data, detected_count = buffer.view(-1).view(torch.uint8), 0
        for bit in torch.randint(8 * len(data), (200,), generator=generator).tolist():
            data[bit // 8] ^= 1 << bit % 8
            try:
                assert torch.equal(layer(input), expected), (name, bit)
            except ChecksumError:
                detected_count += 1
            data[bit // 8] ^= 1 << bit % 8
        assert detected_count > 100, name


def test_every_accumulator_flip_is_detected_once():
    layer, input = Int8Linear(draw(300, 20)), draw(100, 20, seed=1)
    expected = layer(input)
    for bit in range(32):
        layer.pending_fault = AccumulatorFault(99 - 3 * bit, 299 - 9 * bit, bit)
        with pytest.raises(ChecksumError, match="out_features=300"):
            layer(input)
    layer.raises_on_mismatch, layer.pending_fault = False, AccumulatorFault(5, 6, 20)
    assert (layer(input) != expected).nonzero().tolist() == [[5, 6]] and layer.mismatch_count == 33
    assert torch.equal(layer(input), expected)


def test_invalid_arguments_are_named(instruction_set):
    assert is_accelerated() == (instruction_set != "baseline")
    layer = Int8Linear(draw(4, 6))
    for call, message in [
        (lambda: layer(draw(2, 5)), r"input must be \[..., 6\]"),
        (lambda: layer(draw(2, 6), draw(4)), "residual must be"),
        (lambda: layer(draw(2, 6).requires_grad_()), "requires a gradient"),
        (lambda: layer(torch.ones(2, 6, dtype=torch.int8)), "floating-point CPU tensor"),
        (lambda: copy.deepcopy(layer).half()(draw(2, 6)), "dtypes and shapes"),
        (lambda: Int8Linear(draw(4)), "weight must be"),
        (lambda: Int8Linear(draw(4, 6), draw(5)), "does not match"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
