import copy
import gc
import weakref

import numpy as np
import pytest
import torch
import torchvision
from torch import nn

from rckernels.bits import BitSpace, flip_bits_, flip_random_bits_, random_bits
from rckernels.bits.error_correction import BLOCK
from rcmodel.errors import InputError
from rcmodel.faults.guard import GuardReport, WeightGuard

on_devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture(autouse=True)
def seed_generators():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def create_network(width=48):
    layers = [nn.Conv2d(3, width, 3), nn.BatchNorm2d(width), nn.Conv2d(width, width, 3), nn.BatchNorm2d(width)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10)).eval()


def take_snapshot(module):
    tensors = {**dict(module.named_parameters()), **dict(module.named_buffers())}
    flat = {name: torch.empty(t.shape, dtype=t.dtype).copy_(t.detach()).reshape(-1) for name, t in tensors.items()}
    return {name: tensor.view(torch.uint8).numpy().tobytes() for name, tensor in flat.items()}


def train_step(module, parameters=None):
    optimiser = torch.optim.Adam(parameters or module.parameters(), lr=1e-4)
    module.train()(torch.rand(4, 3, 8, 8).to(module[0].weight)).square().sum().backward()
    optimiser.step()
    module.eval()


def run_sweep(guard, max_bytes):
    reports = [guard.repair(max_bytes)]
    while not reports[-1].swept:
        reports.append(guard.repair(max_bytes))
    return reports


@on_devices
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_flip_in_every_tensor(device, dtype):
    model = create_network().to(device, dtype, memory_format=torch.channels_last)
    guard, before = WeightGuard(model), take_snapshot(model)
    assert guard.repair() == GuardReport()
    for seed in range(10):
        for tensor in model.state_dict().values():
            flip_random_bits_(tensor, 1, seed)
        broken, checked = take_snapshot(model), guard.check()
        assert (checked.repairable, checked.intact, take_snapshot(model)) == (dict.fromkeys(before, 1), False, broken)
        assert guard.repair() == GuardReport(repaired=dict.fromkeys(before, 1))
        assert take_snapshot(model) == before


@on_devices
def test_resnet_at_rising_bit_error_rates(device):
    model = torchvision.models.resnet18().eval().to(device)
    guard, tensors = WeightGuard(model), model.state_dict()
    space, original = BitSpace(tensors.values()), copy.deepcopy(tensors)
    total = int(space.offsets[-1])
    for rate in (1e-6, 1e-5, 1e-4, 1e-3):
        space.flip_(random_bits(total, round(rate * total), 0))
        broken, report = copy.deepcopy(tensors), guard.repair()
        assert report.intact == (rate < 1e-4)
        if report.intact:
            assert sum(report.repaired.values()) == round(rate * total)
        for name, tensor in tensors.items():
            expected = broken if name in report.damaged or report.declined else original
            assert torch.equal(tensor.reshape(-1).view(torch.uint8), expected[name].reshape(-1).view(torch.uint8))
        model.load_state_dict(original)


@pytest.mark.parametrize(
    "make",
    [
        torchvision.models.resnet50,
        torchvision.models.mobilenet_v3_small,
        torchvision.models.shufflenet_v2_x0_5,
        lambda: nn.TransformerEncoderLayer(64, 4, 256),
    ],
)
def test_memory_is_within_two_percent(make):
    with torch.device("meta"):
        model = make()
    guard = WeightGuard(model.to_empty(device="cpu"))
    storages = {code.records.untyped_storage().nbytes() for code in guard._parity.codes.values()}
    assert storages == {guard.nbytes}
    assert guard.nbytes <= 0.02 * sum(tensor.nbytes for tensor in model.state_dict().values())


@pytest.mark.parametrize("width", [4, 48])
def test_burst_in_any_tensor(width):
    model = create_network(width)
    guard, before = WeightGuard(model), take_snapshot(model)
    for name, tensor in model.state_dict().items():
        tensor.view(-1).view(torch.uint8)[-67:][:64] ^= 0xFF
        assert guard.repair() == GuardReport(repaired={name: 8 * min(tensor.nbytes, 64)})
        assert take_snapshot(model) == before


@on_devices
def test_damage_is_named_and_the_rest_repaired(device):
    model = create_network().to(device)
    guard, before = WeightGuard(model), take_snapshot(model)
    model[2].weight.data[20:24] = 0
    flip_bits_(model[2].weight, [30])
    before["2.weight"] = take_snapshot(model)["2.weight"]
    flip_bits_(model[2].bias, [30])
    flip_bits_(model[1].num_batches_tracked, [0])
    report = guard.repair()
    assert report == GuardReport(repaired={"1.num_batches_tracked": 1, "2.bias": 1}, damaged=("2.weight",))
    assert take_snapshot(model) == before


@on_devices
@pytest.mark.parametrize("width", [2, 48])
@pytest.mark.parametrize("max_bytes", [None, 1])
def test_optimiser_step_is_unchanged(device, width, max_bytes):
    model = create_network(width).to(device)
    guard = WeightGuard(model)
    train_step(model)
    after = take_snapshot(model)
    reports = run_sweep(guard, max_bytes)
    assert all("optimiser step" in report.declined for report in reports if not report.intact)
    assert any(report.declined for report in reports)
    assert take_snapshot(model) == after
    guard.refresh()
    assert guard.repair() == GuardReport()


@pytest.mark.parametrize("max_bytes", [None, 1])
def test_counters_and_short_biases_survive_training_a_few_layers(max_bytes):
    model = create_network()
    model.extra = nn.Identity()
    model.extra.frozen = nn.ParameterList(torch.rand(100) for _ in range(20))
    guard = WeightGuard(model)
    train_step(model, model[6].parameters())
    after = take_snapshot(model)
    reports = run_sweep(guard, max_bytes)
    assert not any(report.declined or report.repaired for report in reports)
    assert {"6.bias", "1.num_batches_tracked"} <= {name for report in reports for name in report.damaged}
    assert take_snapshot(model) == after


def test_training_mode_declines():
    model = nn.Sequential(create_network(), nn.Dropout()).eval()
    guard = WeightGuard(model)
    flip_bits_(model[0][0].weight, [30])
    broken = take_snapshot(model)
    for part in (model, model[0][1]):
        part.train()
        report = guard.repair()
        assert "training mode" in report.declined
        assert (report.repairable, take_snapshot(model)) == ({"0.0.weight": 1}, broken)
        model.eval()
    model[1].train()
    assert guard.repair().repaired == {"0.0.weight": 1}


@on_devices
@pytest.mark.parametrize("max_bytes", [1, BLOCK, 50_000, 10**9])
def test_slices_cover_everything_in_turn(device, max_bytes, monkeypatch):
    model = create_network().to(device)
    guard, before = WeightGuard(model), take_snapshot(model)
    for bit in (0, 8 * 3 * BLOCK, 8 * model[2].weight.nbytes - 1):
        flip_bits_(model[2].weight, [bit])
        assert [report.repaired for report in run_sweep(guard, max_bytes) if report.repaired] == [{"2.weight": 1}]
        assert take_snapshot(model) == before
    scanned, scan = [], guard._parity._plan

    def record_spans(spans):
        spans = list(spans)
        scanned.append(sum(len(before[name][part.start * BLOCK : part.stop * BLOCK]) for name, part in spans))
        return scan(spans)

    monkeypatch.setattr(guard._parity, "_plan", record_spans)
    run_sweep(guard, max_bytes)
    assert sum(scanned) == sum(map(len, before.values()))
    assert min(scanned) > 0
    assert max(scanned) <= max(max_bytes, BLOCK)


@on_devices
def test_slice_follows_tensor_replaced_during_sweep(device):
    model = create_network().to(device)
    guard = WeightGuard(model)
    assert not guard.repair(1).swept
    previous_layer, model[2] = model[2], copy.deepcopy(model[2])
    flip_bits_(model[2].weight, [5])
    assert [report.repaired for report in run_sweep(guard, BLOCK) if report.repaired] == [{"2.weight": 1}]
    assert torch.equal(model[2].weight, previous_layer.weight)
    model.register_buffer("added", torch.ones(3))
    assert run_sweep(guard, BLOCK)[0].mismatched == ("added",)


@on_devices
def test_many_tensors_are_scanned_after_a_move(device):
    model = nn.ParameterList(torch.rand(100 + index, device=device) for index in range(80)).eval()
    guard, before = WeightGuard(model), take_snapshot(model)
    for moved in (None, None, 0, 79):
        if moved is not None:
            model[moved].data = model[moved].data.clone()
        for index in (0, 40, 79):
            flip_bits_(model[index], [9])
        assert guard.repair().repaired == {"0": 1, "40": 1, "79": 1}
        assert take_snapshot(model) == before
    guard.repair(1)
    flip_bits_(model[79], [9])
    assert guard.repair(10**6).repaired == {"79": 1}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("layer", ["Linear", "LSTM"])
def test_packed_int8_weights_are_refused(layer):
    quantized = pytest.importorskip("torch.ao.nn.quantized.dynamic")
    with pytest.raises(InputError, match=r"cannot guard 1[.:].*packed"):
        WeightGuard(nn.Sequential(nn.Linear(4, 4), getattr(quantized, layer)(4, 4)).eval())


def test_slices_remember_damage_that_lies_deep_in_tensors():
    model = nn.ParameterList(torch.rand(BLOCK) for _ in range(3)).eval()
    guard = WeightGuard(model)
    model[0].data[-500:] = model[1].data[-500:] = 0
    flip_bits_(model[2], [8 * 2 * BLOCK])
    assert "2 of 3" in run_sweep(guard, BLOCK)[-2].declined
    guard.refresh(["0", "1"])
    assert [report.repaired for report in run_sweep(guard, BLOCK) if report.repaired] == [{"2": 1}]


@on_devices
def test_damage_to_the_guard_changes_no_weight(device):
    model = create_network().to(device)
    before = take_snapshot(model)
    for flips in (1, 3, 30, 300):
        guard = WeightGuard(model)
        for seed, code in enumerate(guard._parity.codes.values()):
            flip_random_bits_(code.records, flips, seed)
        report = guard.repair()
        assert (report.repaired, take_snapshot(model)) == ({}, before)
        if flips == 1:
            assert report.intact
            assert guard._parity.start_scan(model.state_dict())() == {}


def test_bit_that_ignores_writes_is_reported(monkeypatch):
    model = create_network()
    guard = WeightGuard(model)
    flip_bits_(model[0].weight, [3])
    monkeypatch.setattr("rckernels.bits.error_correction._store", lambda *_: None)
    assert guard.repair() == GuardReport(damaged=("0.weight",))


@on_devices
@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True),
        lambda model: model.to(memory_format=torch.channels_last),
        lambda model: model.__setitem__(2, copy.deepcopy(model[2])),
        lambda model: model.cpu(),
        pytest.param(lambda model: model.cuda(), marks=pytest.mark.gpu),
        pytest.param(lambda model: (model[0].cuda(), model[2].cpu()), marks=pytest.mark.gpu),
    ],
    ids=["assigned", "channels last", "new layer", "to cpu", "to cuda", "split"],
)
def test_guard_follows_moved_tensors(device, change):
    model = create_network().to(device)
    guard, before = WeightGuard(model), take_snapshot(model)
    guard.repair()
    change(model)
    for seed in range(2):
        flip_random_bits_(model[2].weight, 3, seed)
        assert guard.repair() == GuardReport(repaired={"2.weight": 3})
        assert take_snapshot(model) == before
    assert None not in guard._parity._addresses.values()


@on_devices
def test_guard_keeps_no_replaced_weights_alive(device):
    model = create_network().to(device)
    guard, old = WeightGuard(model), weakref.ref(model[0].weight)
    guard.repair()
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    gc.collect()
    assert old() is None


def test_discarded_layer_is_not_read():
    model = create_network()
    guard, old = WeightGuard(model), model[2]
    model[2] = copy.deepcopy(old)
    old.weight.untyped_storage().resize_(0)
    assert guard.repair() == GuardReport()


@on_devices
def test_reshaped_added_and_removed_tensors(device):
    model = create_network().to(device)
    guard = WeightGuard(model)
    model[6] = nn.Linear(48, 11, bias=False, device=device).eval()
    model.register_buffer("added", torch.ones(3), persistent=False)
    flip_bits_(model[0].weight, [1])
    report = guard.check()
    assert set(report.mismatched) == {"added", "6.weight", "6.bias"}
    guard.refresh(report.mismatched)
    assert guard.repair() == GuardReport(repaired={"0.weight": 1})
    model.half()
    assert "refresh()" in guard.repair().declined


def test_unusual_tensors():
    model, flat = nn.Module().eval(), torch.rand(300)
    model.first = model.tied = nn.Parameter(torch.rand(40, 40))
    buffers = {
        "mask": torch.rand(100) > 0.5,
        "complex": torch.rand(30, dtype=torch.complex64).conj(),
        "fp8": torch.rand(99).to(torch.float8_e4m3fn),
        "empty": torch.rand(0, 3),
        "expanded": torch.arange(50).expand(4, 50),
        "whole": flat,
        "part": flat[10:200:3],
        "nan": torch.full((9,), np.nan),
    }
    for name, buffer in buffers.items():
        model.register_buffer(name, buffer)
    guard, before = WeightGuard(model), take_snapshot(model)
    for tensor in (model.tied, model.mask, model.complex, model.fp8, model.expanded[0], model.part, model.nan):
        flip_random_bits_(tensor, 2, 0)
    assert set(guard.repair().repaired) == {"first", *buffers} - {"empty"}
    assert take_snapshot(model) == before
    model.tied.data += 1
    guard.refresh("tied")
    assert guard.repair() == GuardReport()
    assert WeightGuard(nn.ReLU().eval()).repair(100) == GuardReport()


def test_inference_mode_and_autocast():
    with torch.inference_mode():
        frozen = create_network()
        guard = WeightGuard(frozen)
    flip_bits_(frozen[0].weight, [30])
    flip_bits_(guard._parity.codes["2.weight"].records, [0])
    assert guard.repair() == GuardReport(repaired={"0.weight": 1})
    model, images = create_network(), torch.rand(1, 3, 8, 8)
    guard = WeightGuard(model)
    with torch.autocast("cpu"):
        expected = model(images)
        flip_bits_(model[6].bias, [30])
        assert not torch.equal(model(images), expected)
        guard.repair()
        assert torch.equal(model(images), expected)


@on_devices
@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_scripted_module(device):
    model = torch.jit.script(create_network().to(device))
    guard = WeightGuard(model)
    flip_bits_(next(model.parameters()), [30])
    assert guard.repair() == GuardReport(repaired={"0.weight": 1})


def test_copied_guard_guards_the_copy():
    model = create_network()
    guard = WeightGuard(model)
    guard.repair()
    guard_copy = copy.deepcopy(guard)
    flip_bits_(guard_copy.module[0].weight, [5])
    assert (guard.repair().repaired, guard_copy.repair().repaired) == ({}, {"0.weight": 1})


@pytest.mark.gpu
def test_cuda_without_the_kernels(monkeypatch):
    monkeypatch.setattr("rckernels.bits.memory.NATIVE_DEVICES", ("cpu",))
    model = create_network().cuda()
    guard, before = WeightGuard(model), take_snapshot(model)
    flip_random_bits_(model[2].weight, 5, 0)
    assert guard.repair() == GuardReport(repaired={"2.weight": 5})
    assert take_snapshot(model) == before


@pytest.mark.gpu
def test_tensor_past_four_gigabytes():
    model = nn.Module().eval()
    model.register_buffer("table", torch.ones(2**30 + 999, device="cuda"))
    guard = WeightGuard(model)
    flip_random_bits_(model.table, 2000, 0)
    flip_bits_(model.table, [8 * model.table.nbytes - 1])
    assert guard.repair() == GuardReport(repaired={"table": 2001})
    assert model.table.eq(1).all()


def test_bad_input():
    guard = WeightGuard(create_network())
    sparse = nn.Module()
    sparse.register_buffer("graph", torch.eye(3).to_sparse())
    for call, message in [
        (lambda: WeightGuard(torch.ones(3)), "pass a torch.nn.Module"),
        (lambda: WeightGuard(nn.Linear(2, 2, device="meta")), "weight: got a meta"),
        (lambda: WeightGuard(nn.LazyLinear(2)), "run the module once"),
        (lambda: WeightGuard(sparse), "graph: got a torch.sparse_coo"),
        (lambda: guard.refresh("0.wieght"), "no tensor '0.wieght'"),
        (lambda: guard.repair(max_bytes=0), "positive"),
        (lambda: (guard.module.to("meta"), guard.repair()), "meta"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
