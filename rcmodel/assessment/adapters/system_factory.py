"""From a user's arguments to a system under test, validated before any long computation."""

import copy
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from itertools import chain
from typing import Any, Literal

import torch
from torch import Tensor, nn

from rcmodel.acceleration import choose_device
from rcmodel.assessment.adapters.model_sources import LoadedModel, load_model
from rcmodel.assessment.adapters.preprocessing import PreprocessedModule, Preprocessing
from rcmodel.assessment.adapters.system_config import System, get_device
from rcmodel.data import Hierarchy, HierarchyLike, PixelFormat, Samples, Size, fit_pixel_format, read_image
from rcmodel.data.class_names import clean_name
from rcmodel.errors import InputError
from rcmodel.io.files import PathLike
from rcmodel.logits import check_binary_output
from rcmodel.model import Classifier
from rcmodel.runtime import RuntimeSettings


@dataclass(frozen=True)
class ModelOptions:
    """What a user may state about a model that is not a `Classifier`. None keeps the model's own value."""

    classes: Sequence[str] | None = None
    hierarchy: HierarchyLike = None
    size: Size | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    crop: float | Literal["none"] | None = None
    bands: Sequence[int] | None = None
    value_range: tuple[float, float] | None = None


def open_model(
    model: nn.Module | PathLike, weights: PathLike | None, size: Size | None, device: str | torch.device | None
) -> LoadedModel:
    """Load a specification, or copy a module. A module stays on its device unless `device` is set."""
    if isinstance(model, str | os.PathLike):
        loaded = load_model(model, weights, size, choose_device(device))
    elif not isinstance(model, nn.Module):
        raise InputError(f"model must be a torch.nn.Module, a path or a specification, got {type(model).__name__}")
    elif weights is not None:
        raise InputError(f"weights must be None when model is a module, got weights={weights!r}")
    else:
        module = copy.deepcopy(model)
        loaded = LoadedModel(module if device is None else module.to(choose_device(device)))
    if next(chain(loaded.module.parameters(), loaded.module.buffers()), None) is None:
        raise InputError(f"model must have parameters or buffers, but this {type(loaded.module).__name__} has none")
    loaded.module.eval()
    return loaded


def create_system(
    loaded: LoadedModel, samples: Samples, recovery: str | None, options: ModelOptions
) -> tuple[System, Preprocessing]:
    """Return the system, which takes over `loaded.module`, and the way to read its images.

    `samples.pairs` must be a sequence.
    """
    model = loaded.module
    if isinstance(model, Classifier):
        return _create_classifier_system(model, recovery or "runtime", options)
    preprocessing = _apply_options(loaded.preprocessing, options, samples)
    first_layer = next((layer for layer in model.modules() if isinstance(layer, nn.Conv2d)), None)
    is_grey = loaded.is_grey or (first_layer is not None and first_layer.in_channels == 1)
    module = PreprocessedModule(model, (preprocessing.mean, preprocessing.std), is_grey).eval()
    assert preprocessing.size is not None
    images = torch.rand(3, 3, *preprocessing.size, generator=torch.Generator().manual_seed(0)).to(get_device(module))
    output_count = _count_outputs(module, images.clone())
    module.select_layout_(images)
    names = [clean_name(name) for name in options.classes or getattr(model, "classes", None) or loaded.classes or ()]
    names = names or _get_data_classes(samples, output_count)
    if len(set(names)) != output_count or len(names) != output_count:
        raise InputError(
            f"the module gives {output_count} scores per image, but there are {len(set(names))} classes; "
            "pass --classes (classes=) with one name per score, in their order"
        )
    hierarchy = Hierarchy.from_classes(names, options.hierarchy)
    if options.hierarchy is None and getattr(getattr(model, "hierarchy", None), "classes", None) == names:
        hierarchy = model.hierarchy  # type: ignore[assignment]
    return System(module, hierarchy, recovery or "none"), preprocessing


def _create_classifier_system(model: Classifier, recovery: str, options: ModelOptions) -> tuple[System, Preprocessing]:
    for field in fields(options):
        if (value := getattr(options, field.name)) is not None:
            raise InputError(f"{field.name} must be None for an rcmodel classifier, which stores it, got {value!r}")
    if len(model.classes) < 2:
        raise InputError("a stress test needs a model of at least 2 classes, got 1; use rcmodel evaluate --unknown")
    preprocessing = Preprocessing(model.encoder.config.source_size, pixel_format=model.pixel_format)
    model.pixel_format = PixelFormat()  # the images that it receives have been converted already
    settings = RuntimeSettings.paper() if model.preset == "paper" else RuntimeSettings()
    return System(model, model.hierarchy, recovery, model.replay, settings), preprocessing


def _apply_options(preprocessing: Preprocessing, options: ModelOptions, samples: Samples) -> Preprocessing:
    pixel_format = fit_pixel_format(samples, options.bands, options.value_range)
    size = options.size or preprocessing.size or _read_first_size(samples, pixel_format)
    changes: dict[str, Any] = {"size": tuple(size), "pixel_format": pixel_format}
    for name in ("mean", "std"):
        if (values := getattr(options, name)) is not None:
            changes[name] = tuple(map(float, values))
    if options.crop is not None:
        changes["crop_fraction"] = None if options.crop == "none" else options.crop
    return replace(preprocessing, **changes)


def _read_first_size(samples: Samples, pixel_format: PixelFormat) -> Size:
    for image, _ in samples.pairs:
        with suppress(InputError):
            _, height, width = read_image(image, None, pixel_format).shape
            return height, width
    raise InputError("none of the images can be read; give files, uint8 tensors or floats in [0, 1]")


def _get_data_classes(samples: Samples, output_count: int) -> list[str]:
    """Integer labels are column indices. Names are in the Dataset's order, or sorted as torchvision sorts them."""
    names, columns = sorted({name for _, name in samples.pairs}), [str(column) for column in range(output_count)]
    return list(samples.order) or (columns if all(name.isdecimal() for name in names) and "0" in names else names)


@torch.no_grad()
def _count_outputs(module: PreprocessedModule, images: Tensor) -> int:
    try:
        output = module.compute_output(images)
    except (RuntimeError, AssertionError, TypeError, ValueError) as error:
        height, width = images.shape[2:]
        raise InputError(
            f"the module fails on float RGB images of {height} x {width} ({error}); pass --size (size=), or wrap it"
        ) from error
    check_binary_output(output, lambda: module.compute_output(images), len(images))
    logits = module(images)
    if not logits.isfinite().all():
        raise InputError("the module's logits are not finite even without a fault; check its weights")
    images[1:] = 1
    if (module(images)[0] - logits[0]).norm() > 0.02 * logits[0].norm():
        raise InputError(
            "the module's logits for an image change from run to run, or with the rest of the batch, as in training "
            "mode; switch off dropout and batch statistics, for an exported model by calling eval() before the export"
        )
    return logits.shape[1]
