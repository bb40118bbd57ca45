"""The default diagnosis: which cause explains a round's detections."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Literal

from rcmodel.data.class_names import format_name_list
from rcmodel.runtime.detectors.protocol import Batch, Detection
from rcmodel.runtime.diagnosis.label_transitions import (
    DECISIVE_SAMPLE_COUNT,
    MIN_SAMPLE_COUNT,
    MIN_TYPICALITY,
    LabelTransitions,
    infer_transitions,
)
from rcmodel.runtime.samples import Samples, drop_near_duplicates

MAX_SHIFTED_TYPICALITY = 0.4  # the mean over correct answers, which is above 0.5 without a shift
COOLDOWN_SAMPLE_COUNT = 512  # labeled samples whose errors start no new task, after one was handled or ended
ATTACK_MESSAGES = {
    "new": "The stream is under attack: {wrong} of {images} answers are wrong, and translation corrects them. "
    "Answers are now marked and randomized.",
    "persistent": "The stream is under attack: {wrong} of {images} answers are wrong. "
    "Answers are marked, and the model needs hardening.",
}

Cause = Literal["labels", "merger", "typos", "label_noise", "errors", "image_shift", "attack", "persistent_attack"]


@dataclass(frozen=True)
class Diagnosis:
    cause: Cause
    since: int
    message: str = ""
    details: dict[str, Any] = field(default_factory=dict)
    transitions: LabelTransitions = field(default_factory=LabelTransitions)
    samples: Samples = ()  # the evidence


def diagnose(detections: Sequence[Detection], batch: Batch) -> Iterator[Diagnosis]:
    def select(detector: str) -> list[Detection]:
        return [detection for detection in detections if detection.detector == detector]

    for attack in (attacks := select("attack")):
        if stage := attack.details["stage"]:
            counts = {key: attack.details[key] for key in ("wrong", "images")}
            cause: Cause = "attack" if stage == "new" else "persistent_attack"
            yield Diagnosis(cause, attack.since, ATTACK_MESSAGES[stage].format(**counts), counts)
    # An attack also moves images between classes.
    label_diagnoses = _diagnose_labels([] if attacks else select("label_drift"), select("new_label"), batch, attacks)
    yield from (diagnosis for diagnosis in label_diagnoses or () if diagnosis)
    if not attacks and all(diagnosis and diagnosis.cause == "typos" for diagnosis in label_diagnoses):
        for errors in select("error_rate"):
            yield from _diagnose_errors(errors.since, batch, bool(select("image_shift")))
    for shift in (detection for detection in select("image_shift") if detection.details["signs"]):
        message = f"The latest {shift.details['images']:,} images are {', '.join(shift.details['signs'])}."
        yield Diagnosis("image_shift", shift.since, message, shift.details)


def _diagnose_labels(
    drift: Sequence[Detection], new: Sequence[Detection], batch: Batch, attacks: Sequence[Detection]
) -> list[Diagnosis | None]:
    """None in the result means that the labels are changing, but that more are needed to tell how."""
    if not (drift or new or (batch.is_complete and batch.window.samples)):
        return []
    new_labels = [detection.details["label"] for detection in new]
    since = max(0 if batch.is_complete else min(d.since for d in (*drift, *new)), batch.window_start)
    first = since if batch.is_complete or not batch.window.samples else batch.window.samples[0].sequence_number
    predicted = [sample for sample in batch.samples if sample.predicted_class is not None]
    fresh = [s for s in predicted if s.label in new_labels or s.sequence_number >= max(since, first)]
    earlier = [s for s in batch.samples if s.sequence_number < since and s.label in batch.window.classes]
    transitions = infer_transitions(batch.version, drop_near_duplicates(fresh), earlier, new_labels)
    if labels := sorted(transitions.noise_labels):
        samples = [sample for sample in fresh if sample.label in labels]
        message = f"{len(samples):,} images were excluded, because {format_name_list(labels)} is a labeling error."
        typos = Diagnosis("typos", since, message, {"labels": labels, "images": len(samples)}, samples=samples)
        return [typos, *_diagnose_labels(drift, [d for d in new if d.details["label"] not in labels], batch, attacks)]
    if attacks:
        transitions.moves, transitions.mergers = {}, {}
    moves = transitions.moves | transitions.mergers
    named = {*transitions.novel_labels, *(label for labels in moves.values() for label in labels)}
    if not (named and (drift or batch.is_complete or named.intersection(new_labels))):
        return []
    if transitions.is_ambiguous and not batch.is_complete:
        return [None]
    diagnoses: list[Diagnosis | None] = []
    if mergers := {name: labels[0] for name, labels in transitions.mergers.items()}:
        options = " ".join(f"--merge {name}={label}" for name, label in list(mergers.items())[:10])
        message = (
            f"The images of {format_name_list(mergers)} appear to carry another label now. That removes a class, so it "
            f"is applied only if confirmed: `adapt {options}`, or `Runtime.merge`. If the classes differ, "
            "supply images of both."
        )
        diagnoses.append(Diagnosis("merger", since, message, {"mergers": mergers}))
    if transitions.moves or transitions.novel_labels:
        diagnoses.append(Diagnosis("labels", since, transitions=transitions, samples=fresh))
    return diagnoses


def _diagnose_errors(since: int, batch: Batch, is_shifted: bool) -> Iterator[Diagnosis]:
    """Explain a high error rate that is due to neither an attack nor a changed labeling rule."""
    recent = [s for s in batch.window.samples if s.sequence_number >= since and s.label in batch.window.classes]
    errors = [sample for sample in recent if sample.predicted_class != sample.label]
    counts, class_count = f"{len(errors):,} of {len(recent):,}", len(batch.window.classes)
    # Errors are atypical even without a shift, and users often label only those. A shift affects the others too.
    correct = [sample.typicality for sample in recent if sample.predicted_class == sample.label]
    is_atypical = len(correct) >= MIN_SAMPLE_COUNT and fmean(correct) < MAX_SHIFTED_TYPICALITY
    if is_shifted or (is_atypical and fmean(sample.typicality for sample in errors) < MIN_TYPICALITY):
        details = {"signs": ["more errors"], "is_confirmed": is_shifted}
        yield Diagnosis("errors", since, f"{counts} answers are wrong, on atypical images.", details)
    # Errors on typical images may be a change of the labeling rule whose pattern is not yet significant.
    elif batch.is_complete or len(recent) >= max(COOLDOWN_SAMPLE_COUNT, 2 * DECISIVE_SAMPLE_COUNT * class_count):
        message = f"{counts} labels differ from the answers, but show no new rule: they are corrections or label noise."
        yield Diagnosis("label_noise", since, message)
