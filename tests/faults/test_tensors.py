import torch
from torch import nn

from rcmodel.faults import named_tensors


def test_order_matches_state_dict_and_includes_non_persistent_buffers(model):
    assert list(named_tensors(model)) == list(model.state_dict())
    model[5].register_buffer("scratch", torch.ones(2), persistent=False)
    assert named_tensors(model)["5.scratch"] is model[5].scratch


def test_tied_tensors_count_once_and_overlapping_views_separately():
    model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(3)))
    model[1].weight = model[0].weight
    model[2].weight = nn.Parameter(model[0].weight.data.t())
    model.append(model[0])
    square = torch.zeros(4, 4)
    for name, view in {"row": square[0], "column": square[:, 0], "a": torch.empty(0), "b": torch.empty(0)}.items():
        model.register_buffer(name, view)
    assert list(named_tensors(model)) == ["row", "column", "a", "b", "0.weight"]


def test_module_cycle_terminates():
    model = nn.Sequential(nn.Linear(2, 2, bias=False))
    model[0].parent = model
    assert list(named_tensors(model)) == ["0.weight"]
