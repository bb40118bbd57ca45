from dataclasses import replace

import pytest
import torch
from sklearn.metrics import accuracy_score

import rcmodel
from rcmodel.assessment import SCENARIOS, Scenario
from rcmodel.assessment.adapters.answers import predict_directly
from rcmodel.assessment.adapters.model_adapters import StreamBatch
from rcmodel.assessment.adapters.output_cache import OutputCache
from rcmodel.assessment.runner.job_cache import run_job
from rcmodel.assessment.runner.trial_plan import TrialPlan
from rcmodel.assessment.scenarios.disturbances import Attack, LabelExchange, LabelNoise
from rcmodel.assessment.scenarios.stream_simulator import StreamSimulator
from rcmodel.assessment.scenarios.trial_runner import run_trial
from rcmodel.faults import BitErrorRate, FaultRate, inject


@pytest.fixture
def create_simulator(split, small_sizes):
    return lambda system, **sizes: StreamSimulator(split, system.create_adapter(0), replace(small_sizes, **sizes), 0)


def test_score_matches_evaluate(prototype_system, split, create_simulator):
    names = [split.hierarchy.classes[label] for label in split.scoring.labels]
    expected = rcmodel.evaluate(prototype_system.model, (split.scoring.pixels, names))
    score = create_simulator(replace(prototype_system, recovery="none")).get_score()
    assert (score.accuracy[0], score.criterion[0]) == pytest.approx((expected.accuracy, expected.criterion))
    assert score.is_silent_error.float().mean() == pytest.approx(expected.accepted_wrong)
    assert score.recall == pytest.approx(expected.recall)


def test_plain_module_answers_for_a_group_by_its_class(linear_system, split, create_simulator):
    score = create_simulator(linear_system).get_score()
    outermost = [branch[0] for branch in linear_system.hierarchy.branches]
    truth, answers = split.scoring.labels, linear_system.model(split.scoring.pixels / 255).argmax(1)
    assert score.accuracy[-1] == accuracy_score([outermost[i] for i in truth], [outermost[i] for i in answers])
    assert score.accuracy[-1] > score.accuracy[0] == accuracy_score(truth, answers)


@pytest.mark.parametrize("is_plain", [True, False])
def test_non_finite_output_is_neither_correct_nor_silent(is_plain, prototype_system, linear_system, create_simulator):
    simulator = create_simulator(linear_system if is_plain else replace(prototype_system, recovery="none"))
    next(simulator.adapter.memory.parameters()).data.fill_(torch.nan)
    assert simulator.get_score().accuracy == [0, 0, 0] and not simulator.get_score().is_silent_error.any()


def test_guard_refuses_every_image_when_it_cannot_repair(linear_system, create_simulator):
    simulator = create_simulator(replace(linear_system, recovery="guard"))
    simulator.adapter.inject_fault(BitErrorRate(0.01), 0)
    assert simulator.get_score().accuracy == [0, 0, 0] and not simulator.get_score().is_silent_error.any()
    assert simulator.adapter.process_batch(None, True)[-1]["kind"] == "degraded"


@pytest.mark.parametrize("recovery", ["none", "guard"])
def test_trials_share_the_answers_of_unchanged_weights(recovery, linear_system, split, small_sizes, monkeypatch):
    system, image_counts = replace(linear_system, recovery=recovery), []

    def predict(pixels):
        image_counts.append(len(pixels))
        return predict_directly(system.model, pixels)

    system.reference.predict = predict
    for seed, name in enumerate(["exchange", "exchange", "faults-0.5"]):
        trial = run_trial(SCENARIOS[name], system, split, replace(small_sizes, control=50), seed)
    assert image_counts == [len(split.scoring.labels)] and len(trial.iterations) == 53


@pytest.mark.parametrize(
    ("name", "recovery"), [("faults-0.6", "runtime"), ("several", "runtime"), ("several", "none"), ("several", "guard")]
)
def test_caches_do_not_change_a_trial(name, recovery, prototype_system, split, small_sizes, monkeypatch):
    sizes = replace(small_sizes, control=5, points=5, batch=64)
    system = replace(prototype_system, recovery=recovery).with_sizes(sizes)
    cached = run_trial(SCENARIOS[name], system, split, sizes, 1)
    monkeypatch.setattr(StreamSimulator, "_get_state", lambda _: object())
    monkeypatch.setattr(OutputCache, "is_valid_for", lambda *_: False)
    expected = run_trial(SCENARIOS[name], system, split, sizes, 1)
    assert (cached.accuracy, cached.events) == (expected.accuracy, expected.events)
    assert cached.events or recovery == "none"


def test_runtimes_share_features_only_while_their_weights_are_intact(prototype_system, split):
    system, images, calls = replace(prototype_system), split.scoring.pixels / 255, []
    first, second = (system.create_adapter(seed).memory.encoder for seed in range(2))
    second.backbone.register_forward_hook(lambda _, inputs, output: calls.append(len(output)))
    with torch.no_grad():
        expected = first(images[:30])
        assert torch.equal(second(images[:40])[:30], expected) and calls == [10]
        next(second.parameters()).data[0] += 1
        assert not torch.equal(second(images[:30]), expected) and calls == [10, 30]


def test_only_a_changing_model_is_scored_sparsely(linear_system, split, small_sizes):
    sizes = replace(small_sizes, control=16, batch=64)
    fine_tuned, static = (
        run_trial(SCENARIOS["exchange"], replace(linear_system, recovery=recovery), split, sizes, 0)
        for recovery in ("fine-tune", "none")
    )
    assert fine_tuned.iterations == [0, 1, 1, 2, 5, 17]
    assert static.iterations == [0, 1, *range(1, 18)]


def test_repair_changes_the_adapter_state(prototype_system, split):
    adapter, pixels = prototype_system.create_adapter(0), split.adapting.pixels
    inject(adapter.memory, FaultRate(0.5), 0, buffers=False)
    damaged_state = adapter.get_state()
    assert adapter.process_batch(StreamBatch(pixels[:4], pixels[:0], []), True)[0]["rung"] == 1
    assert adapter.get_state() != damaged_state
    assert adapter.get_state() == adapter.get_state()


def test_attacks_are_recomputed_after_an_update(linear_system, create_simulator):
    simulator = create_simulator(linear_system, batch=600)
    Attack("fgsm")(simulator)
    attacker, calls = simulator.attacker, []
    simulator.attacker = lambda images, labels: calls.append(len(images)) or attacker(images, labels)
    simulator.draw_batch(0)
    simulator.draw_batch(0)
    assert len(calls) == 1  # the second batch repeats the first one's images
    simulator.adapter.update_count += 1
    simulator.draw_batch(0)
    assert len(calls) == 2


def test_label_noise_does_not_change_the_test_labels(linear_system, split, create_simulator):
    simulator = create_simulator(linear_system, batch=2000)
    expected = simulator.get_score().accuracy
    LabelNoise(0.25)(simulator)
    simulator.invalidate_caches()
    _, pixels, names = simulator.draw_batch(2000)
    truth = {p.numpy().tobytes(): split.hierarchy.classes[label] for p, label in zip(*split.adapting, strict=True)}
    wrong_count = sum(truth[image.numpy().tobytes()] != name for image, name in zip(pixels, names, strict=True))
    assert 440 < wrong_count < 560 and simulator.get_score().accuracy == expected


@pytest.mark.parametrize("recovery", ["runtime", "fine-tune"])
def test_model_recovers_from_a_label_exchange(recovery, prototype_system, linear_system, split, small_sizes):
    system = (
        prototype_system if recovery == "runtime" else replace(linear_system, recovery=recovery, learning_rate=0.01)
    )
    scenario = Scenario("", (LabelExchange(("one", "two")),), labeled_fraction=1.0)
    sizes = replace(small_sizes, control=6 if recovery == "runtime" else 25, batch=128)
    (period,) = run_trial(scenario, system, split, sizes, 0).get_periods()
    assert period.depth > 0.12 and 0 < period.label_count == 128 * period.iterations


def test_runtime_loses_no_accuracy_to_faults(prototype_system, split, small_sizes):
    trial = run_trial(SCENARIOS["faults-0.6"], prototype_system, split, small_sizes, 0)
    assert trial.get_periods()[0].resilience == 1 and {event["rung"] for event in trial.events} == {1}


@pytest.mark.parametrize("is_plain", [True, False])
def test_removed_classes_are_absent_and_reported(is_plain, prototype_system, linear_system, split, small_sizes):
    system = replace(linear_system, recovery="fine-tune") if is_plain else prototype_system
    plan = TrialPlan({"new-classes": SCENARIOS["new-classes"]}, system, split, small_sizes, 0)
    reduced = system.without_classes(plan.removed_classes, split)
    assert reduced.model(torch.rand(2, 3, 8, 8)).shape == (2, 8)
    assert reduced.hierarchy.nodes[-1] == system.hierarchy.nodes[-1]
    assert len(reduced.replay.memory.labels) < 0.85 * len(system.replay.memory.labels)
    outputs = {name: run_job(name, job, None) for name, job in plan.create_jobs().items()}
    result = plan.collect_results(outputs)["new-classes"]
    (trial,) = result.trials
    assert trial.accuracy[trial.starts[0]][0] <= 0.8 < trial.baseline_accuracy[0]
    assert "had to be removed" in result.note
