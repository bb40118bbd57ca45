import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.stats import binomtest
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from rcmodel import InputError
from rcmodel.faults import BitFlips, ChosenBits, FaultRate, Proportion, WorstBits, campaign, inject, inject_output

HIGH_BITS = [28, 29, 30, 31]


def count_outcomes_directly(model, images, record):
    with record, torch.no_grad():
        scores = model(images).cpu().numpy()
    clean = model(images).detach().cpu().numpy().argmax(1)
    outcomes = [
        2 if not np.isfinite(row).all() else int(row.argmax() != clean_class)
        for row, clean_class in zip(scores, clean, strict=True)
    ]
    return [outcomes.count(outcome) for outcome in range(3)]


def get_counts(trial):
    return [trial.masked, trial.silently_wrong, trial.non_finite]


@pytest.mark.parametrize("fault", [BitFlips(1), FaultRate(0.3)])
def test_outcomes_match_direct_injection(model, images, device, fault, unpack_bits, find_changed_bits):
    model.to(device)
    before = unpack_bits(model)
    result = campaign(model, images, fault, trials=150, seed=0, bits=HIGH_BITS)
    assert result.ran_whole is None and result.images == 12 and not find_changed_bits(before, model)
    records = []
    for trial in result.trials:
        records.append(inject(model, fault, trial.seed, bits=HIGH_BITS))
        assert get_counts(trial) == count_outcomes_directly(model, images.to(device), records[-1])
    table = np.array([get_counts(trial) for trial in result.trials]) / 12
    overall = result.overall
    assert [overall.masked.value, overall.silently_wrong.value, overall.non_finite.value] == pytest.approx(
        table.mean(0)
    )
    assert table.mean(0).all()

    assert list(result.by_layer) == ["0", "1", "3", "5"] and list(result.by_bit) == HIGH_BITS
    for groups, key in [
        (result.by_layer, lambda flip: flip.tensor[0]),
        (result.by_bit, lambda flip: flip.bit),
        (result.by_field, lambda flip: flip.field),
    ]:
        for name, outcomes in groups.items():
            rows = table[[name in map(key, record) for record in records]]
            assert (outcomes.trials, outcomes.masked.value) == (len(rows), pytest.approx(rows[:, 0].mean()))


def test_output_fault_outcomes_match_direct_injection(model, images, device):
    wrapper = nn.Sequential(model).to(device)
    model[0].uncalled = nn.ModuleList()
    result = campaign(wrapper, images, trials=60, seed=0, outputs="0.[03]*", bits=HIGH_BITS, batch_size=5)
    assert list(result.by_layer) == ["0.0", "0.3"] and 0 < result.overall.masked.value < 1
    for trial in result.trials:
        record = inject_output(wrapper, *trial.layers, BitFlips(), trial.seed, bits=HIGH_BITS, each_image=True)
        assert get_counts(trial) == count_outcomes_directly(wrapper, images.to(device), record)


def test_result_is_independent_of_data_type_and_cache(model, images):
    def run_campaign(data, **options):
        return campaign(model, data, trials=30, seed=1, bits=HIGH_BITS, batch_size=5, **options).trials

    labels = torch.zeros(12, dtype=torch.int64)
    dataset = TensorDataset(images, labels)
    expected = run_campaign(images, cache_bytes=0)
    for data in (images, (images, labels), dataset, DataLoader(dataset, 5), iter(images.split(5))):
        assert run_campaign(data) == expected
    with torch.inference_mode():
        assert run_campaign(images.clone()) == expected


def test_training_mode_is_suspended_and_restored(model, images, unpack_bits, find_changed_bits):
    expected = campaign(model, images, trials=10, seed=0)
    before = unpack_bits(model.train())
    assert campaign(model, images, trials=10, seed=0) == expected
    assert all(module.training for module in model.modules()) and not find_changed_bits(before, model)


class RunningMaximum(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("peak", torch.zeros(()))

    def forward(self, x):
        return x / self.peak.copy_(self.peak.maximum(x.abs().max()))


class Sparse(nn.Module):
    def forward(self, x):
        return x.to_sparse().to_dense()


@pytest.mark.parametrize(
    ("create", "reason"),
    [
        (RunningMaximum, "writes to its own"),
        (Sparse, "traced"),
        (lambda: torch.compile(nn.Tanh(), backend="eager"), "compiled"),
    ],
)
def test_uncacheable_model_runs_whole(model, images, create, reason, unpack_bits, find_changed_bits):
    model = nn.Sequential(model, create()).requires_grad_(False)
    model(images)
    before = unpack_bits(model)
    result = campaign(model, images, trials=40, seed=0, bits=HIGH_BITS, include="0")
    assert reason in result.ran_whole and not find_changed_bits(before, model)
    for trial in result.trials:
        state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        with inject(model, BitFlips(), trial.seed, bits=HIGH_BITS, include="0"):
            scores = model(images)
        model.load_state_dict(state)
        assert trial.masked == (scores.isfinite().all(1) & (scores.argmax(1) == model(images).argmax(1))).sum()


def test_exception_under_fault_counts_as_crash():
    class Shuffle(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("order", torch.arange(3))

        def forward(self, x):
            return x[:, self.order]

    result = campaign(Shuffle(), torch.eye(3), ChosenBits({"order": 40}), trials=2)
    assert result.overall.crashed.value == 1 and result.overall.masked.value == 0


def test_result_converts_to_json(model, images):
    result = campaign(model, images, trials=5, seed=np.int64(3))
    data = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert data == result.to_dict() and data["overall"]["masked"]["low"] == result.overall.masked.low
    assert data["trials"][4]["seed"] == result.trials[4].seed and "silently wrong" in str(result)


@pytest.mark.parametrize(("failures", "trials"), [(0, 20), (3, 50), (20, 20)])
def test_binary_trials_get_exact_binomial_interval(failures, trials):
    proportion = Proportion.estimate(failures, trials, 0.9)
    assert (proportion.low, proportion.high) == pytest.approx(tuple(binomtest(failures, trials).proportion_ci(0.9)))


@pytest.mark.parametrize(("a", "b"), [(0.02, 0.5), (0.3, 0.3), (5, 20)])
def test_intervals_cover_when_images_fail_together(a, b):
    totals = np.random.default_rng(0).beta(a, b, (500, 60)).sum(1)
    proportions = [Proportion.estimate(total, 60, 0.95) for total in totals]
    assert np.mean([proportion.low <= a / (a + b) <= proportion.high for proportion in proportions]) >= 0.95


def test_repeating_the_images_does_not_narrow_the_interval(model, images):
    once, tenfold = (campaign(model, [images] * n, trials=20, seed=0, bits=30).overall for n in (1, 10))
    assert once == tenfold


class OutputAdapter(nn.Module):
    def __init__(self, inner, convert):
        super().__init__()
        self.inner, self.convert = inner, convert

    def forward(self, x):
        return self.convert(self.inner(x))


@pytest.mark.parametrize(
    "convert",
    [
        lambda logits: SimpleNamespace(logits=logits[:, :2]),
        lambda logits: {"logits": logits[:, :2]},
        lambda logits: logits[:, :2].diff(),
        lambda logits: logits[:, :2].diff()[:, 0],
    ],
    ids=["object", "mapping", "column", "vector"],
)
def test_output_objects_and_single_logits_give_same_outcomes_as_logits(model, images, convert):
    reference, adapted = OutputAdapter(model, lambda logits: logits[:, :2]), OutputAdapter(model, convert)
    model[5].bias.data -= model(images).mean(0).detach()
    expected, actual = (campaign(each, images, trials=40, seed=0, bits="sign") for each in (reference, adapted))
    assert actual == expected and actual.ran_whole is None and actual.overall.silently_wrong.value > 0
    with inject(adapted, WorstBits(images), bits="sign"):
        faulty_classes = reference(images).argmax(1)
    assert (faulty_classes != reference(images).argmax(1)).any()


class EarlyExit(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.unused = nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 2)

    def forward(self, x):
        return self.second(self.first(x)) if x.sum() > 0 else self.first(x)


@pytest.mark.parametrize(("outputs", "layer"), [(["first", "unused"], "unused"), ("un*", "unused"), ("*d", "second")])
def test_fault_in_uncalled_layer_is_refused_instead_of_masked(outputs, layer):
    early_exit = EarlyExit()
    with pytest.raises(InputError, match=f"'{layer}'"):
        campaign(early_exit, [torch.ones(1, 2), -torch.ones(1, 2)], trials=3, outputs=outputs)
    assert not any(module._forward_hooks for module in early_exit.modules())


class NoisyLinear(nn.Linear):
    def forward(self, x):
        return super().forward(x) + 9 * torch.randn(len(x), 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, x: campaign(model, x[:0]), "no image"),
        (lambda model, x: campaign(model, x.numpy()), "ndarray"),
        (lambda model, x: campaign(model, x, trials=0), "trials must .* got 0"),
        (lambda model, x: campaign(model, x, confidence=95), "such as 0.95"),
        (lambda model, x: campaign(model, x, WorstBits(x)), "same bits"),
        (lambda model, x: campaign(model, x, outputs="0", include="0"), "cannot be combined"),
        (lambda model, x: campaign(model, x, outputs="conv"), "matches nothing"),
        (lambda model, x: campaign(model[:3], x), r"shape \[12, 4, 4, 4\]"),
        (lambda model, x: campaign(OutputAdapter(model, lambda z: z[:, 0].sigmoid()), x), "final sigmoid"),
        (lambda model, x: campaign(model, x / 0), "even without a fault"),
        (lambda model, x: campaign(NoisyLinear(6, 3), x.view(-1, 6)), "randomness"),
    ],
)
def test_invalid_argument_error_names_the_cause(model, images, call, message):
    with pytest.raises(InputError, match=message):
        call(model, images)
    assert not any("forward" in vars(module) for module in model.modules())
