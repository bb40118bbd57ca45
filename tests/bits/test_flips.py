import copy
import itertools
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from rckernels.bits import BitSpace, flip_bits_, flip_random_bits_, random_bits, unexpanded

DTYPES = [
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.uint16, torch.complex128),
]
VIEWS = {
    "contiguous": lambda x: x,
    "permuted": lambda x: x.permute(0, 3, 1, 2),
    "sliced": lambda x: x[1:, ::2, :, 1::3],
    "column": lambda x: x[..., 1],
    "scalar": lambda x: x[1, 1, 1, 1],
}


def create_random_bytes(dtype, device="cpu", shape=(3, 4, 5, 6)):
    size = (*shape[:-1], shape[-1] * dtype.itemsize)
    return (
        torch.randint(256, size, dtype=torch.uint8, generator=torch.Generator().manual_seed(0)).to(device).view(dtype)
    )


def unpack(tensor):
    """Every bit in row-major order, by NumPy."""
    flat = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach()).reshape(-1)
    return np.unpackbits(flat.view(torch.uint8).numpy(), bitorder="little")


def flipped(before, bits):
    return before ^ np.bincount(np.asarray(bits, dtype=np.int64), minlength=len(before)) % 2


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_flips_match_numpy_and_touch_nothing_else(device, view):
    for dtype in DTYPES:
        base = create_random_bytes(dtype, device)
        tensor, whole = view(base), unpack(base)
        before = unpack(tensor)
        bits = np.random.default_rng(1).integers(len(before), size=301)
        assert flip_bits_(tensor, torch.from_numpy(bits).to(device)) is tensor
        assert np.array_equal(unpack(tensor), flipped(before, bits))
        assert (unpack(base) != whole).sum() == (unpack(tensor) != before).sum()


@given(st.data())
def test_any_strided_view(data):
    tensor = create_random_bytes(torch.int16).permute(data.draw(st.permutations(range(4))))
    tensor = tensor[tuple(slice(data.draw(st.integers(0, 2)), None, data.draw(st.integers(1, 3))) for _ in range(4))]
    before = unpack(tensor)
    bits = data.draw(st.lists(st.integers(0, len(before) - 1)))
    flip_bits_(tensor, bits)
    assert np.array_equal(unpack(tensor), flipped(before, bits))


def test_bit_zero_is_the_lowest(device):
    assert flip_bits_(torch.ones(3, device=device), [31, 32 + 23, 64 + 22]).tolist() == [-1, 0.5, 1.5]
    assert flip_bits_(torch.tensor([True, False], device=device), [0, 8]).tolist() == [False, True]


def test_past_two_to_the_32_bits(device):
    tensor = torch.empty(2**29 + 16, dtype=torch.uint8, device=device)
    tensor[-16:] = 0
    flip_bits_(tensor, [2**32 + 11])
    assert tensor[-16:-13].tolist() == [0, 8, 0]


@pytest.mark.parametrize("bad", [-1, 128, 2**62])
def test_out_of_range_changes_nothing(device, bad):
    tensor = torch.ones(4, device=device)
    with pytest.raises(IndexError, match=f"bit {bad} "):
        flip_bits_(tensor, torch.tensor([3, bad, 5], device=device))
    assert tensor.tolist() == [1] * 4


def test_autograd_and_autocast_see_the_flip():
    layer = torch.nn.Linear(1, 1, bias=False)
    loss = layer.weight.square().sum()
    with torch.autocast("cpu"):
        before = layer(torch.ones(1))
        flip_bits_(layer.weight, [31])
        assert layer(torch.ones(1)) == -before
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.filterwarnings("ignore:.*quantize")
def test_inference_and_quantised_tensors():
    with torch.inference_mode():
        frozen = torch.ones(1)
    assert flip_bits_(frozen, [31]).item() == -1
    quantised = torch.quantize_per_tensor(torch.zeros(2), 0.5, 0, torch.qint8)
    assert flip_bits_(quantised, [10]).dequantize().tolist() == [0, 2]


def freed():
    tensor = torch.ones(4)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.ones(1).expand(3), "share memory"),
        (lambda: torch.ones(6).unfold(0, 3, 1), "share memory"),
        (lambda: torch.eye(2).to_sparse(), "sparse"),
        (lambda: torch.ones(2, device="meta"), "meta"),
        (lambda: np.ones(2), "ndarray"),
        (torch.nn.UninitializedParameter, "lazy"),
        (freed, "freed"),
    ],
)
def test_tensors_without_memory_of_their_own_are_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        flip_bits_(make(), [0])


def test_unexpanded_reaches_every_copy():
    wide = torch.ones(2).expand(3, 2)
    flip_bits_(unexpanded(wide), [31])
    assert wide.tolist() == [[-1, 1]] * 3


@pytest.mark.parametrize("bits", [[0.5], torch.ones(1), torch.tensor([True]), [2**70]])
def test_bits_must_be_integers(bits):
    with pytest.raises(TypeError, match="pass"):
        flip_bits_(torch.ones(2), bits)


def test_space_numbers_tensors_end_to_end(device):
    tensors = [
        create_random_bytes(torch.float16, device).mT,
        torch.empty(0),
        create_random_bytes(torch.int64),
        create_random_bytes(torch.uint8, device)[1],
    ]
    space = BitSpace(tensors)
    assert space.offsets.tolist() == [0, 5760, 5760, 28800, 29760]
    before = np.concatenate([unpack(tensor) for tensor in tensors])
    bits = torch.cat([random_bits(29760, 500, 0), torch.tensor([0, 5759, 5760, 29759])])
    assert np.array_equal(space.read(bits.to(device)).cpu(), before[bits])
    space.flip_(bits)
    assert np.array_equal(np.concatenate([unpack(tensor) for tensor in tensors]), flipped(before, bits))


def test_space_follows_replaced_storage(device):
    weight, other = torch.nn.Parameter(torch.ones(2, 2)), torch.ones(1)
    space, old = BitSpace([weight, other]), weight.data
    space.read([0])
    weight.data = torch.ones(2, 2, device=device).T
    space.flip_([63])
    assert (weight.tolist(), old.sum(), other._version) == ([[1, -1], [1, 1]], 4, 0)
    copy.deepcopy(space).flip_([63])
    assert weight[0, 1] == -1
    weight.data = weight.data.half()
    with pytest.raises(ValueError, match="make a new one"):
        space.flip_([0])


def test_random_flips_are_the_bits_returned_and_the_same_everywhere(device):
    tensor = create_random_bytes(torch.bfloat16, device).mT
    before = unpack(tensor)
    bits = flip_random_bits_(tensor, 1000, seed=7)
    assert bits.device == tensor.device
    assert torch.equal(bits.cpu(), random_bits(len(before), 1000, 7))
    assert np.flatnonzero(unpack(tensor) != before).tolist() == sorted(bits.tolist())
    assert not torch.equal(flip_random_bits_(tensor, 20), flip_random_bits_(tensor, 20))
    assert torch.equal(random_bits(2**45 + 9, 999, -3, device=device).cpu(), random_bits(2**45 + 9, 999, -3))
    assert flip_random_bits_(tensor[:0], 0).numel() == 0


def test_random_bits_ignore_the_thread_count(monkeypatch):
    alone = random_bits(10**9, 50_000, 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert torch.equal(random_bits(10**9, 50_000, 1), alone)


@given(st.integers(0, 3000), st.integers(0, 2**64 - 1))
def test_drawing_every_bit_is_a_permutation(total, seed):
    assert sorted(random_bits(total, total, seed).tolist()) == list(range(total))


@pytest.mark.parametrize(("total", "count"), [(2, 1), (4, 4), (8, 2), (32, 2), (300, 1)])
def test_every_ordered_draw_is_equally_likely(total, count):
    seen = Counter(tuple(random_bits(total, count, seed).tolist()) for seed in range(20_000))
    assert chisquare([seen[draw] for draw in itertools.permutations(range(total), count)]).pvalue > 1e-3


@pytest.mark.parametrize("total", [10**7, 817_825_024, 2**63 - 1])
def test_large_draws_are_uniform_in_place_bit_position_and_succession(total):
    bits = random_bits(total, 100_000, 0).numpy()
    part = (bits / total * 16).astype(int)
    assert len(np.unique(bits)) == len(bits)
    for cell in (part * 32 + bits % 32, part[::2] * 16 + part[1::2]):
        assert chisquare(np.bincount(cell)).pvalue > 1e-3


@pytest.mark.parametrize("count", [-1, 33])
def test_impossible_counts_are_refused(count):
    with pytest.raises(ValueError, match="from 0 to 32"):
        flip_random_bits_(torch.ones(1), count)


@pytest.mark.gpu
def test_flips_queue_on_the_current_stream():
    tensor, bits = torch.zeros(4, device="cuda"), torch.tensor([31], device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        assert flip_bits_(tensor.fill_(2), bits).tolist() == [-2, 2, 2, 2]
