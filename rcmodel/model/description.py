"""A model's identity, settings, figures and update history."""

from typing import Any

from rcmodel.io.json_conversion import convert_to_json
from rcmodel.io.state_file import State
from rcmodel.io.tensor_file import compute_checksum
from rcmodel.model.classifier import Classifier
from rcmodel.model.serialization import get_model_state

MAX_HISTORY_LENGTH = 100  # records in `Classifier.history`


def pack_model(model: Classifier) -> State:
    return dict(zip(("tensors", "config"), get_model_state(model), strict=True))


def compute_model_id(model: Classifier) -> str:
    """Return a short checksum of the head, which every update changes."""
    return compute_checksum(model.head.state_dict(), " ".join(model.classes))[:12]


def record_update_(model: Classifier, parent: Classifier, step: str, changed: list[str], is_continuation: bool) -> None:
    """Set `model.history` to `parent`'s and this `step`. A continuation extends `parent`'s last update."""
    if is_continuation and (history := parent.history):
        history = [*history[:-1], history[-1] | {"steps": [history[-1]["steps"][0], step]}]
    else:
        removed = sorted(set(parent.classes).difference(model.classes))
        record = {"parent": compute_model_id(parent), "steps": [step], "changed_classes": changed}
        history = [*parent.history, record | {"removed_classes": removed}]
    model.history, model.expected = history[-MAX_HISTORY_LENGTH:], None


def describe_model(model: Classifier) -> dict[str, Any]:
    """Return what `rcmodel info --json` prints. `expected` is None after an update, which outdates it."""
    config, replay = model.encoder.config, model.replay
    description = {
        "id": compute_model_id(model),
        "parent": model.history[-1]["parent"] if model.history else None,
        "classes": model.classes,
        "groups": {branch[-1]: "/".join(branch[:-1]) for branch in model.hierarchy.branches if len(branch) > 1},
        "backbone": config.backbone,
        "frozen": config.frozen,
        "image_size": config.source_size,
        "value_range": model.pixel_format.value_range,
        "bands": model.pixel_format.bands,
        "rejection": model.rejection,
        "max_error": model.max_error,
        "adversarial": model.adversarial,
        "replay_images": replay and len(replay.memory.labels) + len(replay.diagnostic.labels),
        "expected": model.expected,
        "history": model.history,
    }
    return convert_to_json(description)
