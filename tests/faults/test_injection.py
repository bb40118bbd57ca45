import copy

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from rcmodel import InputError
from rcmodel.faults import (
    BitErrorRate,
    BitFlips,
    ChosenBits,
    FaultRate,
    Flip,
    Injection,
    Injector,
    OutputInjection,
    inject,
)


def test_undo_after_repair_keeps_repaired_bits(model, unpack_bits, find_changed_bits):
    before, saved = unpack_bits(model), model[3].weight.detach().clone()
    with inject(model, BitFlips(500), seed=0):
        model[3].weight.data.copy_(saved)
    assert not find_changed_bits(before, model)


def test_nested_injections_restore_the_model(model, unpack_bits, find_changed_bits):
    before = unpack_bits(model)
    with inject(model, BitErrorRate(0.5)), inject(model, BitErrorRate(0.5)):
        assert find_changed_bits(before, model)
    assert not find_changed_bits(before, model)


def test_flip_reports_tensor_element_bit_and_field():
    model = nn.Linear(2, 2).requires_grad_(False)
    model.weight.fill_(1)
    assert list(inject(model, ChosenBits({"weight": 3 * 32 + 30}))) == [Flip("weight", 3, 30, "exponent", 1)]
    assert model.weight[1, 1] == torch.inf


def test_tied_weights_count_once_and_match_either_name():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2, bias=False))
    model[1].weight = model[0].weight
    assert inject(model, FaultRate(1)).tensors == ["0.weight", "0.bias"]
    assert inject(model, FaultRate(1), include="1").tensors == ["0.weight"]
    assert inject(model, FaultRate(1), exclude="1").tensors == ["0.bias"]


def test_buffers_false_selects_only_parameters(model):
    assert inject(model, FaultRate(1), buffers=False).tensors == [name for name, _ in model.named_parameters()]


@pytest.mark.filterwarnings("ignore")  # torch deprecates these modules
def test_packed_weights_are_refused_unless_other_tensors_are_included():
    quantized = pytest.importorskip("torch.ao.nn.quantized.dynamic")
    model = nn.Sequential(nn.Linear(2, 2), quantized.Linear(2, 2))
    with pytest.raises(InputError, match="packed quantised weights"):
        inject(model, BitFlips())
    assert inject(model, FaultRate(1), include="0").tensors == ["0.weight", "0.bias"]


def test_an_expanded_buffer_counts_its_memory_once():
    model = nn.Module()
    model.register_buffer("w", torch.ones(1, 2).expand(3, 2))
    assert len(inject(model, BitErrorRate(1), bits="sign")) == 2
    assert (model.w == -1).all()


@pytest.mark.parametrize("fault", [FaultRate(1), BitFlips(3)])
@pytest.mark.parametrize(
    "change",
    [
        nn.Module.double,
        lambda model: model.to(memory_format=torch.channels_last),
        lambda model: model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True),
        pytest.param(nn.Module.cuda, marks=pytest.mark.gpu),
    ],
)
def test_injector_reindexes_replaced_tensors(model, change, fault, unpack_bits, find_changed_bits):
    injector = Injector(model)
    change(model)
    before = unpack_bits(model)
    with injector.inject(fault, seed=0) as record:
        assert len(find_changed_bits(before, model)) == len(record) > 0
    assert not find_changed_bits(before, model)


@pytest.mark.parametrize(
    "move",
    [
        lambda model: model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True),
        pytest.param(nn.Module.cuda, marks=pytest.mark.gpu),
    ],
)
def test_undo_restores_replaced_tensors(model, move, unpack_bits, find_changed_bits):
    before = unpack_bits(model)
    with inject(model, FaultRate(1)):
        move(model)
    assert not find_changed_bits(before, model)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.half(), "float32.*float16"),
        (lambda model: model[:5], "no tensor '5.weight'"),
        (lambda model: model[:5].append(nn.Linear(5, 24)), r"\(5, 24\).*\(24, 5\)"),
    ],
)
def test_replay_refuses_another_model(create_model, change, message, unpack_bits, find_changed_bits):
    other_model = change(create_model())
    before = unpack_bits(other_model)
    with pytest.raises(InputError, match=message):
        inject(create_model(), BitFlips(50)).replay(other_model)
    assert not find_changed_bits(before, other_model)


def test_replay_of_active_and_entry_of_inactive_record_are_refused(model):
    with inject(model, BitFlips()) as record, pytest.raises(InputError, match="still in the model"):
        record.replay(model)
    with pytest.raises(InputError, match="replay"), record:
        pass


def test_empty_record_round_trips(model, tmp_path):
    inject(model, BitFlips(0)).save(tmp_path / "none")
    assert list(Injection.load(tmp_path / "none").replay(model)) == []


def test_invalid_file_error_names_the_cause(model, tmp_path):
    valid_path, invalid_path = tmp_path / "good", tmp_path / "bad"
    inject(model, BitFlips(9)).save(valid_path)
    with safe_open(valid_path, "pt") as file:
        metadata = file.metadata()
    arrays = load_file(valid_path)
    newer = metadata | {"format_version": "3"}
    for write, message in [
        (lambda: None, "missing"),
        (lambda: invalid_path.write_bytes(valid_path.read_bytes()[:-3]), "damaged"),
        (lambda: torch.save(model.state_dict(), invalid_path), "not an rcmodel injection"),
        (lambda: save_file(arrays, invalid_path), "not an rcmodel injection"),
        (lambda: save_file(arrays | {"0.bits": arrays["0.bits"] ^ 1}, invalid_path, metadata), "checksum"),
        (lambda: save_file(arrays, invalid_path, newer), "version 3"),
    ]:
        write()
        with pytest.raises(InputError, match=message):
            Injection.load(invalid_path)
    with pytest.raises(InputError, match="its format is 'rcmodel injection'"):
        OutputInjection.load(valid_path)
