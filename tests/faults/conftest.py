import numpy as np
import pytest
import torch
from torch import nn


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def create_model():
    def create():
        torch.manual_seed(0)
        layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Conv2d(4, 6, 3), nn.Flatten()]
        return nn.Sequential(*layers, nn.Linear(24, 5)).eval()

    return create


@pytest.fixture
def model(create_model):
    return create_model()


@pytest.fixture
def images():
    return torch.rand(12, 3, 6, 6, generator=torch.Generator().manual_seed(1)) * 4 - 2


@pytest.fixture(scope="session")
def unpack_bits():
    """The oracle: every bit of a dict of tensors, or of a model's `state_dict`, unpacked by NumPy."""

    def unpack(source):
        tensors = source.state_dict() if isinstance(source, nn.Module) else source
        flat = {name: tensor.detach().cpu().contiguous().view(-1).view(torch.uint8) for name, tensor in tensors.items()}
        return {name: np.unpackbits(data.numpy(), bitorder="little") for name, data in flat.items()}

    return unpack


@pytest.fixture(scope="session")
def find_changed_bits(unpack_bits):
    """Return the set of (tensor name, bit index) that differ from an earlier result of `unpack_bits`."""

    def compare(before, source):
        return {
            (name, int(i)) for name, bits in unpack_bits(source).items() for i in np.flatnonzero(bits != before[name])
        }

    return compare
