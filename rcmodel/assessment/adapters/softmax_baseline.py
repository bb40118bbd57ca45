"""The baseline classifier: the same backbone, images and training as ours, under a plain softmax head."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from rcmodel.data import Data, Hierarchy, HierarchyLike
from rcmodel.io.files import PathLike
from rcmodel.model import DEFAULT_BACKBONE, Encoder
from rcmodel.training import PRESETS, SoftmaxObjective, TrainSettings
from rcmodel.training.job import prepare, seed_generators
from rcmodel.training.loop import fit


class SoftmaxBaseline(nn.Module):
    def __init__(self, encoder: Encoder, hierarchy: Hierarchy) -> None:
        super().__init__()
        self.encoder = encoder
        self.hierarchy = hierarchy
        self.classes = list(hierarchy.classes)
        self.head = nn.Linear(encoder.count_features(), len(self.classes))

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.encoder(images))


def train_softmax_baseline(
    data: Data,
    *,
    hierarchy: HierarchyLike = None,
    backbone: str | nn.Module = DEFAULT_BACKBONE,
    pretrained: bool = True,
    weights: PathLike | None = None,
    settings: TrainSettings | None = None,
    **changes: Any,
) -> SoftmaxBaseline:
    """Take the arguments of `rcmodel.train`. With the same seed, the batches are those of its fine-tuning recipe."""
    settings = replace(settings or TrainSettings(), **changes)
    with seed_generators(settings.seed):
        job = prepare(data, hierarchy, backbone, pretrained, weights, settings)
        model = SoftmaxBaseline(job.encoder, job.hierarchy).to(job.device)
    fit(job, SoftmaxObjective(model, model.head, (settings.loss or PRESETS["default"]).label_smoothing))
    return model
