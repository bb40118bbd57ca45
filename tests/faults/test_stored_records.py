from pathlib import Path

import pytest
import torch
from torch import nn

from rcmodel.faults import Injection, OutputInjection
from rcmodel.io.tensor_file import read_tensor_file


@pytest.mark.parametrize("format_version", [1, 2])
def test_records_of_each_format_version_replay(format_version):
    directory = Path(__file__).parent / f"format-{format_version}"
    assert read_tensor_file(directory / "injection.safetensors", "injection").format_version == format_version
    model = nn.Sequential(nn.Linear(2, 2, bias=False))
    nn.init.ones_(model[0].weight)
    with Injection.load(directory / "injection.safetensors").replay(model) as record:
        assert (record.seed, model[0].weight.tolist()) == (5, [[1, -1], [1, 1]])
    with OutputInjection.load(directory / "output-injection.safetensors").replay(model) as record:
        assert (record.seed, model(torch.ones(1, 2)).tolist()) == (6, [[-2, 2]])
