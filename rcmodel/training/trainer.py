"""From data to a calibrated model."""

from dataclasses import replace
from typing import Any

from torch import nn

from rcmodel.data import Data, HierarchyLike, Replay
from rcmodel.distributed import get_rank_and_world_size
from rcmodel.io.files import PathLike, check_writable
from rcmodel.model import Classifier, save
from rcmodel.training.finalization import DIAGNOSTIC_IMAGE_COUNTS, REPLAY_BYTES, REPLAY_PER_CLASS
from rcmodel.training.fine_tuning_recipe import fine_tune
from rcmodel.training.frozen.recipe import train_frozen
from rcmodel.training.job import seed_generators
from rcmodel.training.recipe_selection import choose_recipe
from rcmodel.training.settings import TrainSettings
from rcmodel.training.training_data import open_source

__all__ = ["DIAGNOSTIC_IMAGE_COUNTS", "REPLAY_BYTES", "REPLAY_PER_CLASS", "train"]


def train(
    data: Data,
    output: PathLike | None = None,
    *,
    hierarchy: HierarchyLike = None,
    validation: Data | None = None,
    backbone: str | nn.Module | None = None,
    pretrained: bool = True,
    weights: PathLike | None = None,
    replay: bool = True,
    settings: TrainSettings | None = None,
    **changes: Any,
) -> Classifier:
    """Train a classifier. Further keywords, such as `max_error=0.01`, are fields of `TrainSettings`.

    With an `output`, the model is saved there, and an interrupted run resumes. `validation` images set the thresholds
    and give the figures in `model.expected`. Unreadable files are skipped, logged and listed in `model.unreadable`.
    """
    settings = replace(settings or TrainSettings(), **changes)
    if output is not None:
        for path in (output, Replay.get_path_for_model(output)) if replay else (output,):
            check_writable(path, inputs=[data, hierarchy, validation, weights])
    is_first_process = get_rank_and_world_size()[0] == 0
    with seed_generators(settings.seed):
        source = open_source(data, hierarchy, settings, validation)
        recipe = choose_recipe(source, backbone, pretrained, weights, settings)
        if recipe.frozen_sizes is None:
            model, temporary_paths = fine_tune(source, recipe.backbone, settings, output, replay)
        else:
            cache_prefix = output if is_first_process else None
            model, temporary_paths = train_frozen(
                source, recipe.backbone, recipe.frozen_sizes, settings, cache_prefix, replay
            )
    if output is not None and is_first_process:
        save(model, output)
        for temporary_path in temporary_paths:
            temporary_path.unlink(missing_ok=True)
    return model
