"""Thumbnails of a few images that the model gets wrong under attack, and of a few that it rejects."""

import base64
import io
from dataclasses import dataclass
from typing import Any

from PIL import Image
from torch import Tensor

from rcmodel.assessment.adapters.system_config import System
from rcmodel.assessment.evaluation_split import EvaluationSplit
from rcmodel.assessment.scenarios.corruptions import quantize_images
from rcmodel.assessment.scenarios.disturbances import Attack
from rcmodel.assessment.scenarios.trial_runner import create_static_simulator
from rcmodel.assessment.sizes import Sizes
from rcmodel.data import to_float

MAX_EXAMPLE_COUNT = 6  # of each kind
MAX_ATTACKED_COUNT = 18
THUMBNAIL_SIDE = 128


@dataclass(frozen=True)
class FailureExamples:
    """Each row has the true `label`, the `nearest` class, and `image` as a PNG data URI."""

    attacked: list[dict[str, Any]]  # also with the `clean` image, and whether the answer was `accepted`
    rejected: list[dict[str, Any]]


def collect_failure_examples(system: System, split: EvaluationSplit, sizes: Sizes, seed: int) -> FailureExamples:
    classes = split.hierarchy.classes
    pixels, labels = (part[: sizes.scoring] for part in split.scoring)
    clean = system.reference.get_answers(pixels)

    def create_row(index: int, image: Tensor, nearest: Tensor) -> dict[str, Any]:
        return {"label": classes[labels[index]], "nearest": classes[nearest], "image": _encode_thumbnail(image)}

    rejected_indices = (~clean.accepted & (clean.nearest[:, 0] >= 0)).nonzero()[:MAX_EXAMPLE_COUNT, 0].tolist()
    rejected = [create_row(index, pixels[index], clean.nearest[index, 0]) for index in rejected_indices]
    is_correct = clean.accepted & (clean.nearest[:, 0] == labels)
    indices = is_correct.nonzero()[: min(sizes.attacked, MAX_ATTACKED_COUNT), 0]
    if not len(indices):
        return FailureExamples([], rejected)
    simulator = create_static_simulator(system, split, sizes, seed)
    images = quantize_images(Attack("pgd").attack_images(simulator, to_float(pixels[indices]), labels[indices]))
    answers = system.reference.get_answers(images)
    is_changed = (answers.nearest[:, 0] != labels[indices]) & (answers.nearest[:, 0] >= 0)
    attacked = [
        create_row(int(indices[row]), images[row], answers.nearest[row, 0])
        | {"clean": _encode_thumbnail(pixels[indices[row]]), "accepted": bool(answers.accepted[row])}
        for row in is_changed.nonzero()[:MAX_EXAMPLE_COUNT, 0].tolist()
    ]
    return FailureExamples(attacked, rejected)


def _encode_thumbnail(pixels: Tensor) -> str:
    image, buffer = Image.fromarray(pixels.permute(1, 2, 0).cpu().numpy()), io.BytesIO()
    image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    image.save(buffer, "png")
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
