"""One conformance suite over every fault model, then tests specific to each."""

import copy
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare
from torch import nn

from rcmodel import InputError
from rcmodel.faults import (
    BitErrorRate,
    BitFlips,
    Burst,
    ChosenBits,
    FaultRate,
    Injection,
    Injector,
    StuckAt,
    WorstBits,
    bit_fields,
    inject,
)

FAULTS = [
    BitFlips(40),
    BitErrorRate(0.01),
    FaultRate(0.6),
    StuckAt(0, 60),
    StuckAt(1, 60),
    Burst(70),
    ChosenBits({"3.weight": [23, 32 * 100 + 29]}),
    WorstBits(torch.linspace(-2, 2, 432).view(4, 3, 6, 6).sin(), count=2, candidates=3),
]


def get_recorded_bits(record, model):
    state = model.state_dict()
    return {(flip.tensor, flip.element * 8 * state[flip.tensor].itemsize + flip.bit) for flip in record}


def create_buffer_model(tensor):
    model = nn.Module()
    model.register_buffer("w", tensor)
    return model


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: type(fault).__name__)
class TestEveryFault:
    @pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
    def test_record_matches_changed_bits_and_undo_is_exact(
        self, fault, model, device, layout, unpack_bits, find_changed_bits
    ):
        model.to(device, memory_format=layout)
        before = unpack_bits(model)
        record = inject(model, fault, seed=1)
        assert find_changed_bits(before, model) == get_recorded_bits(record, model)
        assert len(record) == len(find_changed_bits(before, model)) > 0
        assert set(record.tensors) == {name for name, _ in find_changed_bits(before, model)}
        for _ in range(2):
            record.undo()
            assert not find_changed_bits(before, model)

    def test_flips_are_undone_when_block_raises(self, fault, model, unpack_bits, find_changed_bits):
        before = unpack_bits(model)
        with pytest.raises(KeyError), inject(model, fault):
            raise KeyError
        assert not find_changed_bits(before, model)

    def test_seed_determines_flips_and_global_rng_is_unchanged(self, fault, model):
        injector, state = Injector(model), torch.get_rng_state()
        with injector.inject(fault) as first:
            pass
        with injector.inject(fault, first.seed) as second:
            assert list(second) == list(first)
        with injector.inject(fault, first.seed + 1) as third:
            assert (list(third) == list(first)) == isinstance(fault, ChosenBits | WorstBits)
        assert torch.equal(state, torch.get_rng_state())

    def test_saved_record_replays_and_undoes(self, fault, model, device, tmp_path, unpack_bits, find_changed_bits):
        other_model = copy.deepcopy(model).to(device)
        clean = unpack_bits(model)
        inject(model, fault, seed=2).save(tmp_path / "record")
        loaded = Injection.load(tmp_path / "record")
        with loaded.replay(other_model):
            assert not find_changed_bits(unpack_bits(model), other_model)
        assert loaded.seed == 2 and not find_changed_bits(clean, other_model)
        loaded.undo(model)
        assert not find_changed_bits(clean, model)

    def test_flips_respect_filters(self, fault, model, unpack_bits, find_changed_bits):
        before = unpack_bits(model)
        inject(model, fault, seed=3, include=["3", "5.*"], exclude="*.bias", bits="exponent")
        flipped_bits = find_changed_bits(before, model)
        assert flipped_bits and all(
            name in ("3.weight", "5.weight") and 23 <= bit % 32 <= 30 for name, bit in flipped_bits
        )


@pytest.mark.gpu
@pytest.mark.parametrize("fault", FAULTS[:-1], ids=lambda fault: type(fault).__name__)
def test_one_seed_gives_the_same_flips_on_a_gpu(fault, create_model):
    assert list(inject(create_model().cuda(), fault, 5)) == list(inject(create_model(), fault, 5))


FLOATS = ["float64", "float32", "float16", "bfloat16"]
FLOATS += ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]


@pytest.mark.parametrize("name", FLOATS)
def test_bit_fields_match_effect_on_value(name):
    dtype = getattr(torch, name)
    for bit, field in enumerate(bit_fields(dtype)):
        model = create_buffer_model(torch.tensor([2.0]).to(dtype))
        inject(model, BitFlips(1), bits=bit)
        value = model.w.double().item()
        assert field == ("sign" if value == -2 else "mantissa" if 2 < value < 4 else "exponent")
    assert len(bit_fields(dtype)) == 8 * dtype.itemsize


def test_bit_fields_cover_narrow_complex_and_integer_dtypes():
    assert bit_fields(torch.float8_e8m0fnu) == ("exponent",) * 8
    assert bit_fields(torch.float4_e2m1fn_x2) == ("mantissa", "exponent", "exponent", "sign") * 2
    assert [i for i, field in enumerate(bit_fields(torch.complex64)) if field == "sign"] == [31, 63]
    assert bit_fields(torch.int8)[-1] == "sign" and "sign" not in bit_fields(torch.uint8)


def test_sign_filter_negates_each_signed_dtype():
    model = nn.Module()
    for i, dtype in enumerate([torch.float16, torch.uint8, torch.float64, torch.bfloat16]):
        model.register_buffer(f"w{i}", torch.ones(3, dtype=dtype))
    inject(model, BitErrorRate(1), bits="sign")
    assert [buffer.tolist() for buffer in model.buffers()] == [[-1] * 3, [1] * 3, [-1] * 3, [-1] * 3]


@pytest.mark.parametrize(("rate", "tensors"), [(0, 0), (0.01, 1), (0.3, 3), (0.5, 6), (1, 11)])
def test_fault_rate_flips_one_bit_in_that_fraction_of_tensors(model, rate, tensors):
    record = inject(model, FaultRate(rate), seed=0)
    assert len(record) == len(record.tensors) == tensors


def test_single_flips_are_uniform_over_bits_and_fault_rate_over_tensors():
    model = create_buffer_model(torch.zeros(1, dtype=torch.uint8))
    model.register_buffer("v", torch.zeros(3, dtype=torch.uint8))
    injector = Injector(model)
    for fault, weights in [(BitFlips(1), [1] * 32), (FaultRate(0.5), [1] * 24 + [3] * 8)]:
        flip_counts = Counter()
        for seed in range(1500):
            with injector.inject(fault, seed) as record:
                flip_counts.update((flip.tensor, flip.element, flip.bit) for flip in record)
        assert (
            chisquare([flip_counts[key] for key in sorted(flip_counts)], 1500 * np.array(weights) / sum(weights)).pvalue
            > 0.001
        )


def test_bit_error_rate_gives_a_binomial_count():
    injector = Injector(create_buffer_model(torch.zeros(100)))
    counts = [len(injector.inject(BitErrorRate(0.25), seed)) for seed in range(400)]
    assert np.mean(counts) == pytest.approx(800, abs=4) and np.var(counts) == pytest.approx(600, rel=0.25)


@pytest.mark.parametrize(("value", "result"), [(0, 0), (1, 255)])
def test_stuck_bits_take_their_value(value, result):
    model = create_buffer_model(torch.tensor([0b0000_0111], dtype=torch.uint8))
    assert len(inject(model, StuckAt(value, 8))) == (5 if value else 3)
    assert model.w.item() == result


@given(st.permutations(range(3)), st.integers(1, 2 * 3 * 4 * 16), st.integers(0, 99))
def test_burst_is_contiguous_in_memory(unpack_bits, order, length, seed):
    memory = torch.zeros(2, 3, 4, dtype=torch.int16)
    inject(create_buffer_model(memory.permute(order)), Burst(length), seed)
    flipped_bits = np.flatnonzero(unpack_bits({"w": memory})["w"])
    assert len(flipped_bits) == length == flipped_bits[-1] - flipped_bits[0] + 1


def test_chosen_bits_follow_ties_and_cancel_in_pairs():
    model = create_buffer_model(torch.ones(2))
    model.register_buffer("alias", model.w)
    assert len(inject(model, ChosenBits({"w": [31, 5], "alias": torch.tensor([5])}))) == 1
    assert model.w.tolist() == [-1, 1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: BitFlips(-1), "count must .* got -1"),
        (lambda model: BitFlips(0.5), "count"),
        (lambda model: FaultRate(30), "from 0 to 1"),
        (lambda model: BitErrorRate(float("nan")), "from 0 to 1"),
        (lambda model: StuckAt(2), "must be 0 or 1"),
        (lambda model: Burst(0), "length must .* got 0"),
        (lambda model: inject(model, Burst(10**6)), "fits in no"),
        (lambda model: inject(model, BitFlips(10**6)), "eligible bits"),
        (lambda model: inject(model, ChosenBits({"0.wieght": 0})), "nearest names are '0.weight'"),
        (lambda model: inject(model, ChosenBits({"5.weight": 0, "0.bias": [128]})), "from 0 to 127"),
        (lambda model: inject(model, ChosenBits({"0.bias": 0}), bits="sign"), "outside"),
        (lambda model: inject(model, 0.3), "must be a fault model"),
        (lambda model: inject(model, BitFlips), "must be a fault model"),
        (lambda model: inject(model, BitFlips(), seed=-1), "seed must .* got -1"),
        (lambda model: inject(model.state_dict(), BitFlips()), "torch.nn.Module"),
        (lambda model: inject(model, BitFlips(), include="conv"), "matches nothing"),
        (lambda model: inject(model, BitFlips(), exclude="*"), "leave none"),
        (lambda model: inject(model, BitFlips(), bits="fraction"), "'mantissa'"),
        (lambda model: inject(model, BitFlips(), bits=40, buffers=False), "no selected tensor has"),
        (lambda model: inject(nn.ReLU(), BitFlips()), "has none"),
        (lambda model: inject(nn.LazyLinear(2), BitFlips()), "'weight'.*run the module"),
        (lambda model: inject(create_buffer_model(torch.eye(2).to_sparse()), BitFlips()), "'w'.*exclude="),
        (lambda model: inject(model, WorstBits(torch.ones(1, 3, 6, 6), torch.tensor([9]))), "from 0 to 4"),
        (lambda model: inject(model, WorstBits(torch.ones(1, 3, 6, 6)), include="*.running_var"), "parameters"),
    ],
)
def test_invalid_argument_is_refused_and_model_is_unchanged(model, call, message, unpack_bits, find_changed_bits):
    before = unpack_bits(model)
    with pytest.raises(InputError, match=message):
        call(model)
    assert not find_changed_bits(before, model)
