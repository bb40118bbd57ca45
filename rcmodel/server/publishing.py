"""The directory through which a learner publishes model versions, and replicas follow them."""

import re
from pathlib import Path
from typing import NamedTuple

from rcmodel.data import Replay
from rcmodel.errors import InputError
from rcmodel.model import Classifier, save

KEPT_FILE_COUNT = 2  # a replica may still be reading the previous version
ATTACK_MARKER = "under-attack"  # an empty file; the state changes without a new version


class PublishedModel(NamedTuple):
    version: int
    path: Path


def get_model_path(directory: Path, version: int) -> Path:
    return directory / f"model-{version}.safetensors"


def list_published_models(directory: Path) -> list[PublishedModel]:
    """Return the models in `directory`, oldest first."""
    matches = ((re.fullmatch(r"model-(\d+)\.safetensors", path.name), path) for path in directory.iterdir())
    return sorted(PublishedModel(int(match[1]), path) for match, path in matches if match)


def publish_model(model: Classifier, version: int, directory: Path) -> None:
    save(model, get_model_path(directory, version))
    for _, path in list_published_models(directory)[:-KEPT_FILE_COUNT]:
        Replay.get_path_for_model(path).unlink(missing_ok=True)
        path.unlink()


def publish_attack_state(is_under_attack: bool, directory: Path) -> None:
    if is_under_attack != read_attack_state(directory):
        (Path.touch if is_under_attack else Path.unlink)(directory / ATTACK_MARKER)


def read_attack_state(source: Path) -> bool:
    return (source / ATTACK_MARKER).exists()


def find_latest_model(source: Path) -> PublishedModel:
    """`source` is a directory of published models, or one model file, which counts as version 0."""
    if not source.is_dir():
        return PublishedModel(0, source)
    if not (models := list_published_models(source)):
        raise InputError(f"{source} has no file model-VERSION.safetensors; pass the learner's STATE/published")
    return models[-1]
