"""The runtime file: a nested state with explicit keys, and the migration from format version 1."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rcmodel.data.duplicates import SIGNATURE_SIDE
from rcmodel.io.files import PathLike
from rcmodel.io.state_file import State, decode_nested_state, select_state
from rcmodel.io.tensor_file import read_tensor_file


def pack_samples(samples: Sequence[Any], keys: str) -> State:
    pixels = torch.stack([sample.pixels for sample in samples]) if samples else torch.zeros(0)
    return {"pixels": pixels, "rows": [select_state(sample, keys) for sample in samples]}


def unpack_samples[Sample](state: State, sample_type: type[Sample]) -> list[Sample]:
    rows = zip(state["pixels"], state["rows"], strict=True)
    return [sample_type(**row | {"pixels": image.clone()}) for image, row in rows]


def read_state(path: PathLike) -> State:
    tensors, config, format_version = read_tensor_file(path, "runtime")
    return _migrate_version_1(tensors, config) if format_version == 1 else decode_nested_state(config, tensors)


def _migrate_version_1(tensors: dict[str, Tensor], old: State) -> State:
    """Version 1 named tensors 'part/name'. It had no version history, task queue or near-duplicate groups."""
    parts: dict[str, State] = defaultdict(dict)
    for name, tensor in tensors.items():
        parts[name.rpartition("/")[0]][name.rpartition("/")[2]] = tensor
    new_keys = {"held": "is_validation", "serial": "sequence_number", "seen": "predicted_class", "asked": "was_queried"}
    new_keys |= {"inside": "is_accepted", "steps": "step_count", "checked": "validated_step_count"}
    new_keys |= {"failures": "failure_count", "novel": "novel_classes"}

    def rename_keys(row: State | None) -> Any:
        return row and {new_keys.get(key, key): value for key, value in row.items()}

    def migrate_model(part: str, config: State | None) -> State | None:
        return config and {"tensors": parts[part], "config": config}

    def migrate_samples(part: str, rows: list[State]) -> State:
        return {"pixels": parts[part].get("pixels", []), "rows": list(map(rename_keys, rows))}

    marks, settings, tune, proposal = old["marks"], old["settings"], old.get("tune"), old.get("proposal")
    settings["policy"] = "paper" if settings.pop("as_printed") else "default"
    rows = [row | {"original_label": row["label"], "duplicate_group": row["serial"]} for row in old["examples"]]
    signatures = torch.zeros(len(parts["other"]["shift"]), SIGNATURE_SIDE**2)
    queue_names = {"unwatched": "unmonitored", "inside": "accepted", "outside": "rejected", "asked": "queried"}
    return {
        "settings": settings | {"unlabeled": list(settings["unlabeled"].values())},
        "has_replay": old["service"]["has_replay"],
        "accuracy_floor": old["service"]["floor"],
        "generator": parts["other"]["generator"],
        "log": {"events": old["events"], "round": old["round"]},
        "versions": {"number": 0, "model": migrate_model("", old["model"]), "features": None, "history": []},
        "labeled": {
            "samples": migrate_samples("examples", rows),
            "next_sequence_number": old["memory"]["next_serial"],
            "contiguous_start": old["memory"]["complete_from"],
            "groups": list(old["groups"].items()),
        },
        "unlabeled": {
            "samples": migrate_samples("sightings", old["sightings"]),
            "queues": {queue_names.get(name, name): indices for name, indices in old["buffers"].items()},
            "image_count": old["count"],
        },
        "window_start": marks["window"],
        "confusion": old["confusion"],
        "detectors": {
            "error_rate": {"start": marks["errors"]},
            "new_label": {"refused_counts": list(marks["refused"].items())},
            "attack": {"start": marks["errors"], "last_test": marks["probed"], "is_attacked": marks["attacked"]},
            "image_shift": {"hits": parts["other"]["shift"], "signatures": signatures, "active_signs": old["standing"]},
            "misclassification_count": {"pairs": old["strays"]},
        },
        "queued_tasks": [],
        "task": tune and rename_keys(tune["goal"]),
        "action": tune
        and {
            "student": migrate_model("student", tune["student"]),
            "teacher": migrate_model("teacher", tune.get("teacher")),
            "average": parts["average"],
            "optimizer": parts["optimizer"],
        },
        "proposal": proposal
        and {
            "model": migrate_model("proposal", proposal["model"]),
            "rung": proposal["words"]["rung"],
            "description": proposal["words"]["action"],
            "details": proposal["words"]["details"],
            "is_repair": bool(proposal["words"]["details"].pop("mends", False)),
            "label_edits": proposal["edits"],
            "next_task": rename_keys(proposal["goal"]),
            "since": marks["window"],
        },
    }
