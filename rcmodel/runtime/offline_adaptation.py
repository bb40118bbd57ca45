"""Adapting a model to a directory or a table of labeled images in one call."""

import copy
import random
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean

from rcmodel.data import DIRECTORY_HIERARCHY, Data, HierarchyLike, Images, group_by_class, list_images, open_samples
from rcmodel.data.class_names import find_name, fold_name, format_name_list
from rcmodel.data.duplicates import find_duplicate_groups
from rcmodel.data.group_assignment import assign_groups
from rcmodel.data.sources import Sample, Samples
from rcmodel.errors import InputError
from rcmodel.inference.model_inputs import read_all_images
from rcmodel.model import Classifier
from rcmodel.model.description import compute_model_id
from rcmodel.runtime.answer_validation import Recall, compare_answers
from rcmodel.runtime.buffers import compute_class_capacity
from rcmodel.runtime.events import Event
from rcmodel.runtime.runtime import Runtime
from rcmodel.runtime.samples import LabeledSample, compute_digest
from rcmodel.runtime.settings import RuntimeSettings
from rcmodel.runtime.validation import MAX_CLASS_LOSS, find_class_loss

MAX_MEAN_RECALL_LOSS = 0.01  # on the images of `validation`


@dataclass(frozen=True)
class Adaptation:
    model: Classifier  # equal to the input model if `refusal` is set
    events: list[Event]
    unreadable: dict[str, str]  # the error for each file that was skipped
    recalls: list[Recall]  # class, images, before, after, interval, nearest
    refusal: str | None = None  # why the update is worse on `validation`


def adapt(
    model: Classifier,
    data: Data | None,
    unlabeled: Images | None = None,
    hierarchy: HierarchyLike = None,
    settings: RuntimeSettings | None = None,
    *,
    merge: Mapping[str, str] | None = None,
    validation: Data | None = None,
) -> Adaptation:
    """Return a copy of `model` that follows the changes which `data` shows. Table rows with no label are skipped.

    `hierarchy`, or a table's `group` column, places new classes. `merge` maps each class to remove to the class that
    takes its images. The update is refused if it is worse on `validation`, which is labeled by the new rule.
    """
    settings = settings or RuntimeSettings()
    if settings.watch_only:
        raise InputError("settings.watch_only must be False, because adapt updates a copy; use a Runtime instead")
    is_nested = hierarchy == DIRECTORY_HIERARCHY
    source = Samples([], 0) if data is None else open_samples(data, is_nested, model.hierarchy, True, "train")
    pairs, groups = assign_groups(source, data, model.hierarchy, hierarchy)
    if not (pairs or merge):
        raise InputError("there is no labeled image; fill in the column 'label' for the images that you can name")
    checks = source.validation
    if validation is not None:
        checks = open_samples(validation, is_nested, model.hierarchy, split="validation")
    runtime, unreadable = Runtime(model, settings), dict[str, str]()
    initial = runtime._version
    if chained := set(map(fold_name, merge or ())).intersection(map(fold_name, (merge or {}).values())):
        raise InputError(f"merge must not have a class as both source and target, got {format_name_list(chained)}")
    for target in dict.fromkeys((merge := merge or {}).values()):
        runtime.merge([old for old in merge if merge[old] == target], target)
    targets = {fold_name(old): target for old, target in merge.items()}

    def rename(label: str) -> str:
        label = targets.get(fold_name(label), label)
        return label if (index := find_name(label, runtime.classes)) is None else runtime.classes[index]

    rng, (height, width) = random.Random(settings.seed), model.encoder.config.source_size
    rng.shuffle(pairs)  # the detectors expect the classes to be mixed
    keys = [fold_name(label) for _, label in pairs]
    capacity = compute_class_capacity(settings, len({*keys, *map(fold_name, model.classes)}), 3 * height * width)
    selected = [pairs[row] for row in sorted(row for rows in group_by_class(keys) for row in rows[:capacity].tolist())]
    if selected:
        images, labels = zip(*selected, strict=True)
        unreadable = runtime.teach(images, list(map(rename, labels)), [groups.get(label) for label in labels])
        if len(unreadable) == len(selected):
            raise InputError("none of the labeled images can be read")
    events = runtime.update(complete=True)  # first, or the unlabeled images of a new class would look like a shift
    if others := [] if unlabeled is None else list(list_images(unlabeled)):
        predictions = runtime.predict(rng.sample(others, min(len(others), 2 * settings.unlabeled_images)))
        unreadable |= {str(row.path): row.error for row in predictions if row.error}
    events += runtime.settle(complete=True)

    notices = [f"Used {capacity:,} random images of each class; `train` can use all."] * (len(selected) < len(pairs))
    if unused := sorted({rename(label) for _, label in selected}.difference(runtime.classes)):
        notices.append(
            f"No class was made for {format_name_list(unused)}. "
            f"A new class needs {settings.new_class_images} images that are "
            "not near-duplicates, and that differ from the known classes; check the spelling, or supply more."
        )
    notices += ["The model has no replay file, so only its prototypes could change."] * (model.replay is None)
    samples = [sample for sample in runtime._controller.context.split_samples()[1] if sample.status == "active"]
    if checks is not None:
        check_pairs = assign_groups(checks, None, model.hierarchy, hierarchy if is_nested else None)[0]
        samples = _read_validation(runtime, ((image, rename(label)) for image, label in check_pairs), unreadable)
    comparison, rows = compare_answers(initial, runtime._version, samples, rename)
    for event in (event for event in events if event.kind == "updated" and checks is None):
        rows |= event.details.get("cross_validated", {})
    empty = {"images": 0} | dict.fromkeys(("before", "after", "interval", "nearest"))
    recalls = list(({name: {"class": name} | empty for name in runtime.classes} | rows).values())
    refusal = None if checks is None else find_class_loss(comparison, MAX_CLASS_LOSS)
    if checks is not None and (loss := fmean(r["before"] - r["after"] for r in rows.values())) > MAX_MEAN_RECALL_LOSS:
        refusal = refusal or f"the mean recall falls by {100 * loss:.1f} points"
    adapted = copy.deepcopy(model if refusal else runtime.model)
    for record in adapted.history:  # the intermediate versions are never saved
        record["parent"] = record["parent"] if record in model.history else compute_model_id(model)
    events += [Event("notice", None, notice) for notice in notices]
    return Adaptation(adapted, events, unreadable, recalls, refusal)


def _read_validation(runtime: Runtime, pairs: Iterable[Sample], unreadable: dict[str, str]) -> list[LabeledSample]:
    """Read the images that the runtime has not trained on, and add the errors to `unreadable`."""
    images, labels = zip(*pairs, strict=True)
    loaded = read_all_images(images, runtime.model)
    trained = {sample.digest for sample in runtime._controller.context.split_samples()[0]}
    unreadable |= loaded.report_errors()
    names = [label for label, error in zip(labels, loaded.errors, strict=True) if error is None]
    groups = find_duplicate_groups(loaded.pixels, names).tolist() if names else []
    rows = zip(loaded.pixels, names, map(compute_digest, loaded.pixels), groups, strict=True)
    samples = [LabeledSample(p, n, n, True, 0, digest, group) for p, n, digest, group in rows if digest not in trained]
    if not samples:
        raise InputError("validation must hold readable images that the update does not train on")
    return samples
