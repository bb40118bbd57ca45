"""One suite for every detector, one for every action, and one for every policy."""

import copy

import pytest
import torch

from rcmodel import attacks
from rcmodel.io.state_file import write_nested_state
from rcmodel.io.tensor_file import compute_checksum
from rcmodel.runtime.actions.class_change import ClassChange
from rcmodel.runtime.actions.fine_tuning import FineTuning, Hardening, WeightRepair
from rcmodel.runtime.actions.head_refit import RefitHead, RetrainHead
from rcmodel.runtime.actions.protocol import Action
from rcmodel.runtime.actions.prototype_fitting import MovePrototypes
from rcmodel.runtime.controller import POLICIES
from rcmodel.runtime.detectors.protocol import Detector
from rcmodel.runtime.diagnosis.causes import Diagnosis
from rcmodel.runtime.diagnosis.label_transitions import LabelTransitions
from rcmodel.runtime.paper_policy import InitializePrototypes, PaperFineTuning
from rcmodel.runtime.serialization import read_state
from rcmodel.runtime.tasks import TrainingTask

EXCHANGE = {"one": "two", "two": "one"}
DETECTOR_TYPES = {kind.name: kind for policy in POLICIES.values() for kind in policy.detector_types}
CLASS_ACTIONS = [MovePrototypes, RefitHead, InitializePrototypes]
TASK_CAUSES = {FineTuning: "shift", Hardening: "attack", PaperFineTuning: "shift"}
ACTION_TYPES = [*CLASS_ACTIONS, *TASK_CAUSES, RetrainHead, WeightRepair]


def list_subclasses(base):
    return {kind for child in base.__subclasses__() for kind in (child, *list_subclasses(child))}


def round_trip(state, directory):
    write_nested_state(directory / "state", "runtime", state)
    return read_state(directory / "state")


def describe_state(controller):
    samples = [(s.sequence_number, s.label, s.status) for s in controller.labeled.get_samples()]
    return compute_checksum(controller.versions.current.model.state_dict()), samples, controller.log.get_events()


def collect_batch(runtime, images, names):
    runtime.predict(images)
    runtime.teach(images, names)
    return runtime._controller.monitor.collect_batch(runtime._controller.versions.current, False)


def test_suites_cover_every_implementation():
    assert list_subclasses(Detector) == set(DETECTOR_TYPES.values())
    assert list_subclasses(Action) == set(ACTION_TYPES)


@pytest.mark.parametrize("name", DETECTOR_TYPES)
def test_detector_conforms(name, create_runtime, data, known_classes, upscaled_data_and_model, tmp_path):
    if name == "attack":
        data, model = upscaled_data_and_model
        runtime, (images, names) = create_runtime(model), data.get_test(only=known_classes)
        labels = torch.tensor(model.hierarchy.indices(names))
        signal = attacks.pgd(model, images.expand(-1, 3, -1, -1) / 255, labels, 0.06, steps=5, seed=0).images, names
    else:
        runtime, signal = create_runtime(), data.get_slice(0, 1000, EXCHANGE, {"one", "two", "nine"})
        signal = (signal[0] // 3, signal[1]) if name == "image_shift" else signal
    detector, resumed = (DETECTOR_TYPES[name](runtime.settings) for _ in range(2))
    assert detector.update(collect_batch(runtime, *data.get_slice(1000, 1200, only=known_classes))) == []

    resumed.load_state_dict(round_trip(detector.state_dict(), tmp_path))
    batch = collect_batch(runtime, *signal)
    before = describe_state(runtime._controller)
    detections = detector.update(batch)
    assert detections and all(d.detector == name and 0 <= d.since <= batch.next_sequence_number for d in detections)
    assert resumed.update(batch) == detections
    assert describe_state(runtime._controller) == before

    runtime._controller.monitor.reset()
    detector.reset(batch.next_sequence_number)
    assert detector.update(runtime._controller.monitor.collect_batch(batch.version, False)) == []


def create_action(action_type, controller, task):
    context, version = controller.context, controller.versions.current
    if action_type in CLASS_ACTIONS:
        samples = controller.labeled.get_samples()
        fresh = [sample for sample in samples if sample.label == "nine"]
        diagnosis = Diagnosis("labels", 0, transitions=LabelTransitions({}, ["nine"]), samples=fresh)
        return action_type(context, ClassChange(version, diagnosis, samples, {}))
    if action_type is WeightRepair:
        return controller.policy.create_repair_action(task, controller.diagnostic)
    return RetrainHead(context, task) if action_type is RetrainHead else controller.policy.create_training_action(task)


def run_until_candidate(action, task):
    for _ in range(4):
        step_count = task.step_count
        candidate = action.run_steps(4)
        assert isinstance(action, RetrainHead) or task.step_count - step_count <= 4
        if candidate is not None:
            return candidate
    raise AssertionError("no candidate after 16 steps")


@pytest.mark.parametrize("action_type", ACTION_TYPES, ids=lambda kind: kind.__name__)
def test_action_conforms(action_type, create_runtime, data, tmp_path):
    runtime = create_runtime(batch_size=8, policy="paper" if action_type is PaperFineTuning else "default")
    controller, cause = runtime._controller, TASK_CAUSES.get(action_type, "shift")
    collect_batch(runtime, *data.get_slice(1000, 1150))
    task, before = TrainingTask(cause, 0, epsilon=0.03 if cause == "attack" else None), describe_state(controller)
    action = create_action(action_type, controller, task)
    assert type(action) is action_type
    if isinstance(action, FineTuning):
        action.run_steps(2)

    resumed_task, generator_state = copy.copy(task), controller.context.generator.get_state()
    resumed = create_action(action_type, controller, resumed_task)
    resumed.load_state_dict(round_trip(action.state_dict(), tmp_path))
    candidate = run_until_candidate(action, task)
    controller.context.generator.set_state(generator_state)
    torch.testing.assert_close(
        run_until_candidate(resumed, resumed_task).model.state_dict(), candidate.model.state_dict()
    )

    assert describe_state(controller) == before
    assert candidate.extractor.master.module is candidate.model.encoder and not candidate.model.training
    assert ("nine" in candidate.model.classes) == (action_type in CLASS_ACTIONS) == (candidate.label_edits is not None)
    assert candidate.model(data.images[:8] / 255).isfinite().all()


@pytest.mark.parametrize("policy", POLICIES)
def test_policy_conforms(policy, create_runtime, data, known_classes):
    runtime = create_runtime(policy=policy, max_steps=8, batch_size=8)
    controller, classes = runtime._controller, runtime.classes
    batch = collect_batch(runtime, *data.get_stream(only=known_classes))
    assert list(controller.policy.diagnose(controller.monitor.detect(batch), batch)) == []
    runtime.teach(*data.get_stream(only={"nine"}))
    assert [event.kind for event in runtime.settle()][:2] == ["new_class", "updated"]
    assert runtime.classes == [*classes, "nine"]
    runtime.undo()
    assert runtime.classes == classes
