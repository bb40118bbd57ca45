"""Int16Attention against torch's attention in float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from rckernels.int8 import AccumulatorFault, ChecksumError, Int16Attention


def draw(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def compute_attention(qkv, head_count):
    heads = qkv.double().unflatten(2, (3, head_count, -1)).permute(2, 0, 3, 1, 4)
    return functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2).float()


@given(st.integers(1, 3), st.integers(1, 90), st.integers(1, 3), st.integers(1, 80), st.sampled_from([1e-3, 1, 3]))
def test_matches_float64(batch_size, token_count, head_count, head_size, scale):
    qkv = draw(batch_size, token_count, 3 * head_count * head_size) * scale
    actual = Int16Attention(head_count)(qkv)
    torch.testing.assert_close(actual, compute_attention(qkv, head_count), atol=4e-3 * scale, rtol=0)


@pytest.mark.parametrize("token_count", [1, 16, 17, 1025])
def test_largest_sums_do_not_overflow(token_count):
    """Equal tokens give the largest scores, and the largest sum of weights times values."""
    qkv = torch.full((1, token_count, 3 * 64), -7.0)
    torch.testing.assert_close(Int16Attention(1)(qkv), qkv[:, :, :64])


def test_small_weights_beside_one_large_weight_are_kept():
    qkv = torch.zeros(1, 1000, 3)
    qkv[0, :, 0], qkv[0, 0, 1], qkv[0, 1:, 2] = 1, 7, 1  # the 999 weights of e^-7 hold half of the total
    torch.testing.assert_close(Int16Attention(1)(qkv), compute_attention(qkv, 1), atol=3e-3, rtol=0)


def test_result_is_independent_of_thread_count():
    qkv, thread_count = draw(2, 50, 3 * 2 * 16), torch.get_num_threads()
    expected = torch.cat([Int16Attention(2)(image[None]) for image in qkv])
    torch.set_num_threads(3)
    try:
        assert torch.equal(Int16Attention(2)(qkv), expected)
    finally:
        torch.set_num_threads(thread_count)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("column", [0, 8, 16], ids=["query", "key", "value"])
def test_nonfinite_input_gives_nan_in_its_image_only(column, value):
    qkv = draw(2, 20, 24)
    qkv[1, 3, column] = value
    output = Int16Attention(1)(qkv)
    assert output[0].isfinite().all() and output[1, 3, 0].isnan()


def test_every_accumulator_flip_is_detected():
    layer, qkv = Int16Attention(2), draw(2, 21, 3 * 2 * 11)
    for index in range(2 * 2 * 21):
        layer.pending_fault = AccumulatorFault(index, index % (21 + 11), 5 * index % 31 + index % 2)
        with pytest.raises(ChecksumError):
            layer(qkv)
    assert layer(qkv).isfinite().all()


def test_empty_and_invalid_shapes():
    assert Int16Attention(2)(draw(0, 5, 12)).shape == (0, 5, 4) and Int16Attention(2)(draw(3, 0, 12)).shape == (3, 0, 4)
    with pytest.raises(ValueError, match="qkv must be"):
        Int16Attention(2)(draw(1, 5, 9))
    with pytest.raises(ValueError, match="65536 tokens"):
        Int16Attention(1)(draw(1, 65537, 3))
