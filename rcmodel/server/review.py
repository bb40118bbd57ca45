"""What the operator sees of the images: groups to label, known examples and heat maps."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import batched
from statistics import mode

import torch

from rcmodel.errors import InputError
from rcmodel.inference import build_predictions
from rcmodel.runtime import Runtime
from rcmodel.runtime.samples import UnlabeledSample
from rcmodel.server.database import Database, Row, StorageError
from rcmodel.server.image_codec import ImageCodec, render_jpeg, stack_images

MAX_GROUP_SIZE = 12
EXAMPLE_COUNT = 4


def get_proposal(image: Row) -> str | None:
    """An unfamiliar image may belong to a new class, so its nearest class is not proposed."""
    return None if image["reason"] == "unfamiliar" else image["nearest"]


def group_images(images: Sequence[Row], clusters: Sequence[int]) -> list[Row]:
    """Return a group for each cluster, in order. Images that are alone in their cluster are grouped by proposal."""
    sizes, members = Counter(clusters), defaultdict(list)
    for image, cluster in zip(images, clusters, strict=True):
        members[cluster if sizes[cluster] > 1 else get_proposal(image)].append(image)
    groups = []
    for key, cluster_images in members.items():
        for group in batched(cluster_images, MAX_GROUP_SIZE):
            ((proposal, count),) = Counter(map(get_proposal, group)).most_common(1)
            groups.append(
                {
                    "proposal": proposal if 2 * count > len(group) else None,
                    "nearest": mode(image["nearest"] for image in group),
                    "is_similar": isinstance(key, int),
                    "images": list(group),
                }
            )
    return groups


class Reviewer:
    """Only one thread may call `create_groups`."""

    def __init__(self, runtime: Runtime, database: Database, codec: ImageCodec) -> None:
        self._runtime, self._database, self._codec = runtime, database, codec
        self._rows: dict[str, Row] = {}  # those of the last call, by image id

    def create_groups(self, count: int) -> list[Row]:
        """Return the `count` images most worth labeling, in groups of similar ones, with the current answers."""
        # Twice as many, because some may be evicted, or labeled since the last round.
        samples = {str(sample.id): sample for sample in self._runtime.queries(2 * count)}
        stored = {row["id"]: row for row in self._database.find_images(list(samples)) if row["given_label"] is None}
        if not (ids := [image_id for image_id in samples if image_id in stored][:count]):
            return []
        with suppress(StorageError):
            self._database.mark_queried(ids)
        self._rows = {image_id: self._rows.get(image_id, stored[image_id]) for image_id in ids}
        version = self._runtime.version
        if stale := [samples[image_id] for image_id, row in self._rows.items() if row["version"] != version]:
            self._update_answers(stale, version)
        return group_images(list(self._rows.values()), [samples[image_id].cluster for image_id in ids])

    def render_image(self, image_id: str, max_side: int, has_heatmap: bool) -> bytes:
        image = self._database.get_image(image_id)
        evidence = self._runtime.explain(self._codec.load_pixels(image)[None])[0] if has_heatmap else None
        return render_jpeg(self._codec.load_pixels(image, is_resized=False), max_side, evidence)

    def render_examples(self, class_name: str, max_side: int) -> list[bytes]:
        """Return labeled images of a class, from the model's replay images."""
        model = self._runtime.model
        if class_name not in model.classes:
            raise InputError(f"the model has no class {class_name!r}")
        if model.replay is None:
            return []
        pixels, labels = model.replay.memory
        rows = (labels == model.classes.index(class_name)).nonzero()[:EXAMPLE_COUNT, 0]
        return [render_jpeg(pixels[row], max_side) for row in rows]

    def _update_answers(self, samples: Sequence[UnlabeledSample], version: int) -> None:
        """A frozen encoder's features stay valid, which saves encoding the images again."""
        model, features = self._runtime.model, [sample.features for sample in samples if sample.features is not None]
        if model.encoder.config.frozen and len(features) == len(samples):
            with torch.no_grad():
                predictions = list(build_predictions(model, model.judge(torch.stack(features).to(model.device))))
        else:
            predictions = self._runtime.answer(stack_images([s.pixels for s in samples]), buffer=False).predictions
        for sample, prediction in zip(samples, predictions, strict=True):
            row = self._rows[str(sample.id)]
            row |= prediction.as_json() | {"path": row["path"], "version": version}
