"""Flipping and drawing bits, against what a user would write in NumPy or PyTorch."""

import numpy as np
import pytest
import torch

from rckernels.bits import flip_bits_, flip_random_bits_, random_bits

WORDS, FLIPS = 25_600_000, 75_000  # as many weights as ResNet-50
GPU_WORDS, GPU_FLIPS = 10**9, 10**6


@pytest.fixture(scope="module")
def weights():
    return torch.rand(WORDS, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("implementation", ["ours", "numpy"])
def test_chosen_bits(compare_timing, weights, implementation):
    # Many sets in turn, since one alone would stay in the cache.
    sets, words, turn = (
        random_bits(32 * WORDS, 32 * FLIPS, 0).split(FLIPS),
        weights.numpy().view(np.uint32),
        iter(range(10**9)),
    )

    def ours():
        flip_bits_(weights, sets[next(turn) % len(sets)])

    def numpy():
        bits = sets[next(turn) % len(sets)].numpy()
        np.bitwise_xor.at(words, bits >> 5, np.uint32(1) << (bits & 31).astype(np.uint32))

    compare_timing(
        "flip 75,000 chosen bits of 102 MB", implementation, {"ours": ours, "numpy": numpy}[implementation], target=2
    )


@pytest.mark.parametrize("implementation", ["ours", "numpy"])
def test_drawing(compare_timing, implementation):
    random = np.random.default_rng(0)
    implementations = {
        "ours": lambda: random_bits(32 * WORDS, FLIPS),
        "numpy": lambda: random.choice(32 * WORDS, FLIPS, replace=False, shuffle=False),
    }
    assert len(compare_timing("draw 75,000 distinct bits", implementation, implementations[implementation])) == FLIPS


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["random", "chosen"])
def test_a_million_flips(compare_timing, kind):
    weights = torch.rand(GPU_WORDS, device="cuda")
    bits = random_bits(32 * GPU_WORDS, GPU_FLIPS, 0, device="cuda")

    def flip():
        flip_random_bits_(weights, GPU_FLIPS) if kind == "random" else flip_bits_(weights, bits)
        torch.cuda.synchronize()

    compare_timing(f"GPU: flip a million {kind} bits of 4 GB", "ours", flip, note="target: under 1 ms on an H100")
