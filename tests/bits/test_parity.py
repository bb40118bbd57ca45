import itertools

import _rckernels
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rckernels.bits import flip_bits_, random_bits
from rckernels.bits.error_correction import BLOCK, Repair, Unrecoverable
from rckernels.bits.parity import Parity

SIZES = [1, 8, 63, 64, 65, 200, 4000, BLOCK - 1, BLOCK, BLOCK + 1, 3 * BLOCK + 100]


def create_random_bytes(size, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).integers(256, size=size, dtype=np.uint8))


@pytest.fixture(params=[2, 4], ids=["2 checks", "4 checks"])
def checks(request, monkeypatch):
    monkeypatch.setattr("rckernels.bits.parity.MEMORY_FRACTION", 1000 if request.param == 4 else 0)
    return request.param


class Guarded:
    def __init__(self, tensor):
        self.tensor, self.original, self.parity = tensor, tensor.clone(), Parity()
        self.parity.encode({"x": tensor}, {"x"})
        self.code = self.parity.codes["x"]

    def suspects(self):
        return self.parity.start_scan({"x": self.tensor})().get("x", [])

    def repair(self):
        result = self.parity.decode({"x": self.tensor}, {"x": self.suspects() or [0]})["x"]
        if isinstance(result, Repair):
            self.parity.write({"x": self.tensor}, {"x": result})
            assert torch.equal(self.tensor, self.original), "a wrong repair"
        return result


def mix(x):
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def compute_reference_record(block, checks):
    """The record by its definition, in Python integers and a multiplication table."""
    keys = [mix(0x9E3779B97F4A7C15 * (i + 1) % 2**64) for i in range(BLOCK // 8 + 8)]

    def checksum(rows):
        words = rows.reshape(-1).view("<u8").tolist()
        first, second = (
            sum(((w ^ k) >> 32) * ((w ^ k) % 2**32) for w, k in zip(words, keys[skip:], strict=False)) % 2**64
            for skip in (0, 8)
        )
        return (mix(first) + second) % 2**64

    times = [np.arange(256)]
    while len(times) < 255:
        times.append(times[-1] * 2 ^ np.where(times[-1] > 127, 0x11D, 0))
    rows = np.pad(block, (0, -len(block) % 64)).reshape(-1, 64)
    depth = np.arange(len(rows))[::-1, None]
    parity = np.array([np.bitwise_xor.reduce(np.array(times)[k * depth % 255, rows]) for k in range(checks)], np.uint8)
    return parity.tobytes() + np.array([checksum(rows), (checksum(rows) + checksum(parity)) % 2**64], "<u8").tobytes()


@pytest.mark.parametrize("misalignment", [0, 3])
def test_records_follow_their_definition(device, checks, misalignment):
    sets = _rckernels.instruction_sets()
    for size in SIZES:
        data = create_random_bytes(size + misalignment).to(device)[misalignment:]
        expected = b"".join(compute_reference_record(block.numpy(), checks) for block in data.cpu().split(BLOCK))
        for name in sets:  # ends with the widest, which is the default
            _rckernels.use_instruction_set(name)
            guarded = Guarded(data)
            assert guarded.code.records.cpu().numpy().tobytes() == expected
            assert guarded.suspects() == []


def test_flip_in_any_byte_is_detected(device):
    blocks = 500
    guarded = Guarded(torch.zeros(blocks * BLOCK, dtype=torch.uint8, device=device))
    for start in range(0, BLOCK, blocks):
        bits = [8 * (block * BLOCK + (start + block) % BLOCK) + block % 8 for block in range(blocks)]
        flip_bits_(guarded.tensor, bits)
        assert guarded.suspects() == list(range(blocks))
        flip_bits_(guarded.tensor, bits)


@pytest.mark.parametrize("fill", [0.0, 1.0, -1.0])
def test_flips_of_one_bit_position_do_not_cancel(fill):
    guarded = Guarded(torch.full((BLOCK // 4,), fill))
    for position, words in itertools.product(range(32), [(0, 1), (0, 2), (0, 16), (1, 17, 33, 49), (0, 2, 4, 6)]):
        bits = [32 * word + position for word in words]
        flip_bits_(guarded.tensor, bits)
        assert guarded.suspects() == [0]
        flip_bits_(guarded.tensor, bits)


@pytest.mark.parametrize("size", [8, 200, 4000, BLOCK])
def test_any_three_flips_in_a_block_are_repaired(checks, size):
    guarded, random = Guarded(create_random_bytes(size)), np.random.default_rng(size)
    for trial in range(240):
        # The worst case is one column, and often one bit position.
        where = 64 * random.integers(-(-size // 64), size=trial % 3 + 1) + random.integers(2 if trial % 4 else 1)
        bits = np.unique(8 * where + random.integers(8 if trial % 5 else 1, size=len(where)))
        flip_bits_(guarded.tensor, bits)
        assert guarded.repair().bits == len(bits)


def test_burst_at_any_alignment_is_repaired(device, checks):
    guarded = Guarded(create_random_bytes(2 * BLOCK + 70).to(device))
    for start in [*range(65), *range(BLOCK - 64, BLOCK + 1), *range(2 * BLOCK - 64, 2 * BLOCK + 7)]:
        guarded.tensor[start : start + 64] = create_random_bytes(64, start + 1) if start % 2 else 0
        assert isinstance(guarded.repair(), Repair)


@given(st.integers(0, 2 * BLOCK - 128), st.integers(1, 2**32))
def test_four_checks_repair_128_bytes(start, seed):
    guarded = Guarded(create_random_bytes(2 * BLOCK))
    guarded.tensor[start : start + 128] = create_random_bytes(128, seed)
    assert isinstance(guarded.repair(), Repair)


def test_heavy_damage_is_never_repaired_wrongly(checks):
    outcomes = set()
    for size, flips, seed in itertools.product([300, BLOCK], [4, 10, 30, 100, 1000], range(30)):
        guarded = Guarded(create_random_bytes(size))
        flip_bits_(guarded.tensor, random_bits(8 * size, flips, seed))
        outcomes.add(type(guarded.repair()))
    assert outcomes == {Unrecoverable, Repair}


def test_change_that_parity_cannot_see_is_reported(monkeypatch):
    monkeypatch.setattr("rckernels.bits.parity.MEMORY_FRACTION", 0)
    guarded = Guarded(create_random_bytes(192))
    parity = guarded.code.records[:128].clone()
    guarded.tensor[::64] ^= torch.tensor([1, 3, 2], dtype=torch.uint8)  # (x + 1)(x + 2)
    assert torch.equal(Guarded(guarded.tensor).code.records[:128], parity)
    assert guarded.repair() == Unrecoverable(0)


def test_flip_in_a_record_is_repaired_even_beside_one_in_the_data(device, checks):
    guarded = Guarded(create_random_bytes(1000).to(device))
    records = guarded.code.records.clone()
    for byte, also in itertools.product(range(len(records)), [[], [8 * 129]]):
        if also and byte % 64 == 1 and byte < 64 * checks:
            continue  # the same column
        flip_bits_(guarded.code.records, [8 * byte + byte % 8])
        flip_bits_(guarded.tensor, also)
        assert guarded.repair().bits == len(also)
        assert torch.equal(guarded.code.records, records)


@pytest.mark.parametrize(
    "view",
    [lambda x: x.permute(2, 0, 1), lambda x: x[:, 1:, ::2], lambda x: x[1::2, :, 3], lambda x: x[:1].mT],
    ids=["permuted", "sliced", "column", "one row"],
)
def test_strided_tensors(device, view, monkeypatch):
    monkeypatch.setattr("rckernels.bits.error_correction._STAGED_BLOCKS", 2)
    base = create_random_bytes((6, 300, 160)).to(device).view(torch.int32)
    guarded, original = Guarded(view(base)), base.clone()
    flip_bits_(guarded.tensor, random_bits(32 * guarded.tensor.numel(), 9, 0))
    assert guarded.repair().bits == 9
    assert torch.equal(base, original)
