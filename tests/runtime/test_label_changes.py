"""New classes and drift, detected from the stream alone."""

import random

import pytest
import torch

import rcmodel
from rcmodel.runtime import Runtime, RuntimeSettings
from rcmodel.runtime.paper_policy import DRIFT_COUNT

NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight"]
RULES = {
    "exchanged": {"one": "two", "two": "one"},
    "exchanged across groups": {"one": "six", "six": "one"},
    "rotated": dict(zip(NAMES, NAMES[1:] + NAMES[:1], strict=True)),
    "renamed": {"one": "uno"},
}
MERGERS = {
    "into an old class": {"one": "two"},
    "into new names": {name: "odd" if index % 2 else "even" for index, name in enumerate(NAMES)},
}


def get_kinds(events):
    return [event.kind for event in events]


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_label_permutation_is_applied(create_runtime, data, known_classes, rule):
    runtime = create_runtime()
    baseline = data.measure_accuracy(runtime, only=known_classes)
    events = data.run_stream(runtime, rule, known_classes)
    moves = {old: new for event in events if event.kind == "drift" for old, new in event.details["moves"].items()}
    assert moves == {old: [new] for old, new in rule.items()}
    assert set(runtime.classes) == {rule.get(name, name) for name in NAMES}
    assert data.measure_accuracy(runtime, rule, known_classes) >= baseline - 0.015
    # The replay file's labels are edited too.
    memory = runtime.model.replay.memory
    assert (runtime.score(memory.pixels).nearest[:, 0] == memory.labels).float().mean() > 0.97


@pytest.mark.parametrize("rule", MERGERS.values(), ids=MERGERS)
def test_merger_is_reported_and_applied_only_when_confirmed(create_runtime, data, known_classes, rule):
    runtime = create_runtime()
    baseline, classes = data.measure_accuracy(runtime, only=known_classes), runtime.classes
    events = data.run_stream(runtime, rule, known_classes)
    assert set(get_kinds(events)) == {"notice"} and events[-1].details["mergers"] == rule
    assert runtime.classes == classes and runtime.version == 0
    for target in sorted(set(rule.values())):
        runtime.merge([name for name in rule if rule[name] == target], target)
    assert set(runtime.classes) == {rule.get(name, name) for name in NAMES}
    assert data.measure_accuracy(runtime, rule, known_classes) >= baseline - 0.015
    memory = runtime.model.replay.memory
    assert (runtime.score(memory.pixels).nearest[:, 0] == memory.labels).float().mean() > 0.97


@pytest.mark.parametrize("name", NAMES)
def test_renamed_class_is_not_added_as_new_class(create_runtime, data, known_classes, name):
    runtime = create_runtime(fine_tune=False)
    data.run_stream(runtime, {name: "renamed"}, known_classes)
    assert set(runtime.classes) == known_classes - {name} | {"renamed"}


@pytest.mark.parametrize("count", [7, 40])
def test_new_class_is_added_when_similar_class_is_absent(create_runtime, data, known_classes, count):
    runtime = create_runtime(fine_tune=False)
    nines = data.get_stream(only={"nine"})[0][:count]
    resembled = runtime.classes[int(runtime.score(nines).nearest[:, 0].mode().values)]
    runtime.teach(nines, ["nine"] * len(nines))
    data.run_stream(runtime, only=known_classes - {resembled})
    assert set(runtime.classes) == known_classes | {"nine"}


def test_exchange_is_exact_after_few_labels(create_runtime, data, known_classes):
    runtime, rule = create_runtime(), RULES["exchanged"]
    images = data.get_test()[0]
    before = runtime.predict(images)
    runtime.teach(*data.get_slice(1000, 1170, rule, known_classes))  # about 17 a class
    assert get_kinds(runtime.update()) == ["drift", "updated"]
    after = runtime.predict(images)
    assert [p.label for p in after] == [rule.get(p.label, p.label) for p in before]
    assert [p.confidence for p in after] == pytest.approx([p.confidence for p in before], abs=1e-4)
    runtime.model.set_rejection(0.1)  # the validation scores were preserved


def test_class_split_is_learned(create_runtime, data, known_classes):
    merged = create_runtime()
    merged.merge("four", "one")
    runtime = create_runtime(merged.model)
    runtime.teach(*data.get_slice(0, 400, only=known_classes))
    events = runtime.settle(complete=True)
    assert events[0].details["moves"] == {"one": ["one", "four"]}
    assert data.measure_accuracy(runtime, only={"one", "four"}) > 0.9


@pytest.mark.parametrize(("group", "expected"), [("SHARP", ("low", "sharp")), ("a/b/c", ("a", "b", "c"))])
def test_five_images_create_class_in_requested_group(create_runtime, data, known_classes, group, expected):
    runtime = create_runtime()
    baseline = data.measure_accuracy(runtime, only=known_classes)
    images, names = data.get_stream(only={"nine"})
    runtime.teach(images[:4], names[:4], group)
    assert runtime.settle() == []
    runtime.teach(images[4:5], ["Nine"])
    assert get_kinds(runtime.update()) == ["new_class", "updated"]
    assert runtime.model.hierarchy.branches[-1] == (*expected, "nine")
    assert data.measure_accuracy(runtime, only={"nine"}) > 0.5
    assert data.measure_accuracy(runtime, only=known_classes) >= baseline - 0.02


def test_new_class_joins_nearest_group_and_is_fine_tuned(create_runtime, model, data):
    nines = data.get_stream(only={"nine"})[0]
    nearest = [model.hierarchy.branches[index][:-1] for index in model(nines / 255).argmax(1).tolist()]
    runtime = create_runtime()
    runtime.teach(*data.get_stream())
    events = runtime.settle()
    assert runtime.model.hierarchy.branches[-1][:-1] == max(nearest, key=nearest.count)
    assert {event.rung for event in events} == {None, 2, 3}
    assert data.measure_accuracy(runtime) > 0.96


def test_typos_and_letter_case_create_no_class(create_runtime, data, known_classes):
    runtime = create_runtime()
    images, names = data.get_stream(only=known_classes)
    names = [name.upper() if row % 3 else f" {name.title()}" for row, name in enumerate(names)]
    names[7] = "sevne"
    for row in [row for row, name in enumerate(names) if name == "THREE"][::5]:
        names[row] = "threee"
    assert names.count("threee") >= 5
    runtime.teach(images, names)
    assert get_kinds(runtime.settle()) == ["notice"] and runtime.classes == create_runtime().classes


def test_repeated_typos_are_dropped_and_do_not_affect_later_drift(create_runtime, data, known_classes):
    runtime, rule = create_runtime(), RULES["exchanged"]
    images, names = data.get_slice(0, 1000, only=known_classes)
    for row in [row for row, name in enumerate(names) if name == "three"][::5]:
        names[row] = "threee"
    assert names.count("threee") >= 18
    runtime.teach(images, names)
    (notice,) = runtime.settle()
    assert notice.kind == "notice" and notice.details == {"labels": ["threee"], "images": names.count("threee")}
    assert get_kinds(data.run_stream(runtime, rule, known_classes)) == ["drift", "updated"]
    assert runtime.classes == create_runtime().classes and data.measure_accuracy(runtime, rule, known_classes) > 0.95


@pytest.mark.parametrize("skewed", [False, True])
def test_label_noise_and_class_mix_raise_no_alarm(create_runtime, data, known_classes, skewed):
    runtime, rng = create_runtime(), random.Random(0)
    images, names = data.get_slice(1000, len(data.names), only=known_classes)
    for iteration in range(90):
        weights = [50 if skewed and name == NAMES[iteration // 10] else 1 for name in names]
        rows = rng.choices(range(len(names)), weights, k=32)
        runtime.judge(images[rows])
        runtime.teach(images[rows], [rng.choice(NAMES) if rng.random() < 0.05 else names[row] for row in rows])
        assert runtime.update() == []


def test_only_prototypes_change_without_replay(create_runtime, model_path, data, known_classes):
    model = rcmodel.load(model_path, replay=False)
    runtime, rule = create_runtime(model), {"one": "two", "two": "one", "five": "six"}
    runtime.merge("five", "six")
    runtime.teach(*data.get_stream(rule))
    assert "only prototypes" in runtime.settle(complete=True)[-1].message
    assert data.measure_accuracy(runtime, rule, known_classes) > 0.92
    assert data.measure_accuracy(runtime, only={"nine"}) > 0.6
    labels = [p.label for p in runtime.predict(data.get_test(only={"nine"})[0]) if p.nearest == "nine"]
    assert 2 * labels.count("nine") > len(labels)  # it is answered, and not only the nearest
    after = runtime.model.state_dict()
    assert all(torch.equal(after[n], t) for n, t in model.state_dict().items() if "encoder" in n or "projection" in n)
    assert runtime.model.replay is None


def test_paper_policy_initializes_prototypes_as_published(model, data, known_classes):
    runtime = Runtime(model, RuntimeSettings.paper(fine_tune=False))
    runtime.teach(data.get_stream(only={"nine"})[0][:1], ["nine"])
    runtime.update()
    classes = runtime.model.head[0]
    assert sorted({round(value, 4) for value in classes.prototypes[-1].tolist()}) == [0.15, 0.85]
    assert classes.radii[-1].item() == pytest.approx(10 / 36)

    runtime = Runtime(model, RuntimeSettings.paper(batch_size=32, max_steps=60))
    ones, _ = data.get_slice(0, 1000, only={"one"})
    ones = ones[runtime.score(ones).level == 0]
    runtime.teach(ones[: DRIFT_COUNT - 1], ["two"] * (DRIFT_COUNT - 1))
    assert runtime.update() == []
    runtime.teach(*data.get_slice(0, 1000, RULES["exchanged"], {"one", "two"}))
    before = runtime.model.head[0].prototypes
    assert get_kinds(runtime.update()) == ["drift", "updated"]
    initial_accuracy = data.measure_accuracy(runtime, RULES["exchanged"], {"one", "two"})
    moved = (runtime.model.head[0].prototypes != before).all(1).tolist()
    assert moved == [name in ("one", "two") for name in model.classes]
    runtime.settle()
    assert data.measure_accuracy(runtime, RULES["exchanged"], {"one", "two"}) > max(initial_accuracy, 0.5)


def test_random_labels_are_reported_and_not_learned(create_runtime, data, known_classes):
    runtime, rng = create_runtime(), random.Random(0)
    images, names = data.get_slice(0, len(data.names), only=known_classes)
    runtime.teach(images, [rng.choice(NAMES) if rng.random() < 0.4 else name for name in names])
    assert get_kinds(runtime.settle()) == ["notice"]


def test_all_classes_can_merge_into_one(create_runtime):
    runtime = create_runtime(fine_tune=False)
    runtime.merge(NAMES, "old")
    assert runtime.classes == ["old"]
