import numpy as np
import pytest
import torch

from rckernels.bits import BitSpace, random_bits


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("count", [0, 5, 30_000])
def test_toggle_against_numpy(count, device):
    memory = torch.randint(256, (9001,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)).to(device)
    space = BitSpace(memory.split([0, 1, 4000, 0, 0, 2, 1, 4996, 1, 0]))
    expected = np.unpackbits(memory.cpu().numpy(), bitorder="little")
    bits = random_bits(len(expected), count, 0)
    expected[bits.numpy()] ^= 1
    assert space.toggle_(bits).tolist() == expected[bits.numpy()].tolist()
    assert not space.toggle_(bits, only=torch.ones(count, dtype=torch.uint8)).any()
    expected[bits.numpy()] = 0
    assert np.array_equal(np.unpackbits(memory.cpu().numpy(), bitorder="little"), expected)
    with pytest.raises(ValueError, match="only="):
        space.toggle_(bits, only=torch.ones(count + 1, dtype=torch.uint8))
