"""The format of results.json: its explicit keys, and the migration of older versions."""

import json
from dataclasses import is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rcmodel.errors import InputError
from rcmodel.io.files import PathLike
from rcmodel.io.json_conversion import convert_to_json
from rcmodel.proportions import estimate_proportion

if TYPE_CHECKING:
    from rcmodel.assessment.results.stress_results import StressResults

FORMAT_VERSION = 2
RESULTS_FILE = "results.json"

# The stored keys of each result class, as `key` or `key=attribute`. An attribute that is not listed is not stored:
# that includes every clock reading, so that a seed repeats the file, and the criterion J.
STORED_KEYS = {
    "StressResults": (
        "accuracy accuracy_interval image_count resilience limits warnings notes unfinished_jobs setup baseline "
        "corruptions hardware weak_points=sensitivity scenarios intervals=failure_record forecasts gallery=examples"
    ),
    "Setup": (
        "model model_file model_sha256 checksum=weights_sha256 flops preprocessing recovery learning_rate classes data "
        "data_sha256 adapting=adapting_count scoring=scoring_count unreadable sizes seed device versions date command"
    ),
    "Sizes": (
        "calm control batch adapting scoring attacked points seeds attack_seeds fault_seeds queries steps intervals "
        "flips epsilon max_image_count corruption_image_count guard_flip_count"
    ),
    "Estimate": "value low high count group_count",
    "LimitResult": "name threshold scenario estimate status",
    "Baseline": "accuracy silent_error rejected recall images",
    "ImageRecord": "path sha256 label group nearest accepted",
    "CorruptionResult": "name severities breaking_severity confirmed_severity loss_severity",
    "SeverityResult": "severity accuracy silent_error correct",
    "HardwareMetrics": "profile weights activations guard",
    "HardwareProfile": "fit_per_mbit images_per_second reload_hours",
    "MemoryMetrics": "megabits upset_fit margin image_count silent detectable silent_answers_per_hour",
    "GuardMetrics": "diagnostic_coverage detection_latency_seconds silent_answers_per_hour",
    "FaultSensitivity": "bits layers",
    "SensitivityRow": "name changed",
    "ScenarioResult": "name title labeled=labeled_fraction note status resilience levels guarded unguarded trials",
    "LevelSummary": (
        "level baseline_accuracy resilience mean_accuracy final_accuracy final_silent_error depth recovery repeats"
    ),
    "Recovery": "recovered periods depth iterations labels",
    "Trial": (
        "seed iterations labels=label_counts accuracy silently_wrong=silent_error starts stops disturbances events "
        "calm_accuracy=baseline_accuracy before=recall_before after=recall_after clean_accuracy"
    ),
    "FailureRecord": "ends failure_times accuracy epsilon pgd",
    "Forecasts": "fits fitted forecast trend regressions rebuilt=regression_curve predicted=held_out_predictions notes",
    "FailureExamples": "attacked rejected",
}


def encode_results(results: "StressResults") -> dict[str, Any]:
    weakest = results.weakest and results.weakest.name
    return {"format_version": FORMAT_VERSION, **_encode_value(results), "weakest": weakest}


def load_results(path: PathLike) -> dict[str, Any]:
    """Read a results.json of any release, or the one in the directory `path`, in the current format."""
    path = Path(path)
    if path.is_dir():
        path = path / RESULTS_FILE
    elif path.suffix.lower() == ".html":
        path = path.with_name(RESULTS_FILE)
    if not path.is_file():
        raise InputError(f"{path} does not exist; give the output directory of rcmodel stress, or its {RESULTS_FILE}")
    try:
        document = json.loads(path.read_bytes())
        version = document["format_version"]
        if version > FORMAT_VERSION:
            raise InputError(f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}")
        if version == 1:
            document = _migrate_version_1(document)
        if missing := set(_get_keys("StressResults")) - set(document):
            raise KeyError(min(missing))
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is damaged, or was not written by rcmodel stress ({error!r})") from error
    return document


def _get_keys(class_name: str) -> dict[str, str]:
    return {entry.partition("=")[0]: entry.rpartition("=")[2] for entry in STORED_KEYS[class_name].split()}


def _encode_value(value: Any) -> Any:
    if is_dataclass(value):
        return {key: _encode_value(getattr(value, name)) for key, name in _get_keys(type(value).__name__).items()}
    if isinstance(value, dict):
        return {key: _encode_value(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_encode_value(item) for item in value]
    return convert_to_json(value)


def _migrate_version_1(document: dict[str, Any]) -> dict[str, Any]:
    """Add the keys of version 2. Every value of version 1 stays under its key."""
    setup, scenarios = document["setup"], document["scenarios"]
    setup |= dict.fromkeys(_get_keys("Setup").keys() - setup.keys())
    setup["model_file"] = setup["model"] if setup["from_file"] else None

    def is_attack(scenario: dict[str, Any]) -> bool:
        return scenario["name"].startswith(("cma-es", "fgsm", "pgd"))

    for scenario in scenarios:
        scenario |= {"status": None, "guarded": None, "unguarded": None}
        count = min(setup["scoring"], setup["sizes"]["attacked" if is_attack(scenario) else "scoring"])
        for level in scenario["levels"]:
            level["baseline_accuracy"] = convert_to_json(estimate_proportion([level["calm_accuracy"]] * count))
            for key in ("resilience", "mean_accuracy", "final_accuracy", "depth"):
                level[key] |= {"count": count, "group_count": None}
    for row in (*document["weak_points"]["bits"], *document["weak_points"]["layers"]):
        row["name"] = row["layer"] if "layer" in row else f"Bit {row['bit']}, {row['field']}"
        bounds = {"value": row["spoiled"], "low": row["low"], "high": row["high"]}
        row["changed"] = bounds | {"count": row["trials"], "group_count": row["trials"]}
    accuracy = min(scenarios, key=is_attack)["levels"][0]["baseline_accuracy"]
    note = (
        "Migrated from format version 1, which scored a class-balanced part of the images, repeated them in its "
        "reliability study, and kept no result per image. Its scenario intervals are over seeds alone."
    )
    return document | {
        "format_version": FORMAT_VERSION,
        "accuracy": accuracy["value"],
        "accuracy_interval": [accuracy["low"], accuracy["high"]],
        "image_count": accuracy["count"],
        "baseline": {"accuracy": accuracy, "silent_error": None, "rejected": None, "recall": {}, "images": []},
        "notes": [*document["notes"], note],
        "hardware": None,
        **{key: [] for key in ("limits", "warnings", "unfinished_jobs", "corruptions")},
    }
