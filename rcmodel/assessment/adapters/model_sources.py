"""Loading a model by its specification: a model file, `timm:NAME`, `torchvision:NAME`, `.pt2` or `module:function`."""

import difflib
import importlib
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rcmodel.assessment.adapters.preprocessing import Preprocessing
from rcmodel.data import Size
from rcmodel.errors import InputError
from rcmodel.io.files import PathLike
from rcmodel.logits import extract_logits
from rcmodel.model import load
from rcmodel.model.weights import load_weights, read_state_dict

IMPORT_PATH = re.compile(r"[^\W\d][\w.]*:[^\W\d][\w.]*")
CHECKPOINT_SUFFIXES = ".pt", ".pth", ".ckpt", ".bin"


@dataclass(frozen=True)
class LoadedModel:
    module: nn.Module
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    classes: list[str] | None = None  # where the source defines their order
    file: Path | None = None  # that holds the weights
    is_grey: bool | None = None  # None leaves it to the first convolution


def load_model(
    specification: PathLike, weights: PathLike | None, size: Size | None, device: torch.device
) -> LoadedModel:
    """`size` matters only to a timm architecture whose weights depend on its input size."""
    text = os.fspath(specification)
    library, _, name = text.partition(":")
    if not os.path.exists(text) and library in _LIBRARY_LOADERS:
        loaded = _LIBRARY_LOADERS[library](name, weights, size)
    elif not os.path.exists(text) and IMPORT_PATH.fullmatch(text):
        loaded = _call_factory(text, weights)
    elif weights is not None:
        raise InputError(
            f"weights apply to timm:NAME, torchvision:NAME or package.module:function, but model is {text}"
        )
    elif text.lower().endswith(".pt2"):
        return _load_exported_program(Path(text), device)
    elif text.lower().endswith(CHECKPOINT_SUFFIXES):
        raise InputError(
            f"{text} does not say which architecture it is for; pass timm:NAME, torchvision:NAME or "
            f"package.module:function as the model, with --weights {text}"
        )
    else:
        return LoadedModel(load(text, device=device, replay=True), file=Path(text))
    loaded.module.to(device)
    return loaded


def import_object(path: str) -> Any:
    """Return the object at `package.module:name`, searching the working directory first as `python -m` does."""
    module_name, _, attributes = path.partition(":")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        value: Any = importlib.import_module(module_name)
        for attribute in attributes.split("."):
            value = getattr(value, attribute)
    except (ImportError, AttributeError) as error:
        raise InputError(f"cannot import {path}: {error}") from error
    return value


class FixedBatchModule(nn.Module):
    """Runs any number of images through a `model` that accepts only `batch_size` at a time."""

    def __init__(self, model: nn.Module, batch_size: int) -> None:
        super().__init__()
        self.model, self.batch_size = model, batch_size

    def forward(self, images: Tensor) -> Tensor:
        padding = images.new_zeros(-len(images) % self.batch_size, *images.shape[1:])
        batches = torch.cat([images, padding]).split(self.batch_size)
        return torch.cat([extract_logits(self.model(batch), self.batch_size) for batch in batches])[: len(images)]


def _load_timm(name: str, weights: PathLike | None, size: Size | None) -> LoadedModel:
    import timm

    _check_name(name.partition(".")[0], timm.list_models(), "timm:")
    if "." in name:
        _check_name(name, timm.list_pretrained(), "timm:")
    config: Any = timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    options: dict[str, Any] = {"img_size": size} if config.fixed_input_size and size else {}
    classes = None
    if weights is None:
        with _report_download_error(f"timm:{name}"):
            module = timm.create_model(name, pretrained=True, **options)
        classes = _get_imagenet_classes(config.num_classes)
    else:
        module = _build_for_weights(lambda **more: timm.create_model(name, **options, **more), weights)
    return LoadedModel(module, _read_timm_config(config.to_dict()), classes, Path(weights) if weights else None)


def _load_torchvision(name: str, weights: PathLike | None, size: Size | None) -> LoadedModel:
    from torchvision import models

    _check_name(name, models.list_models(models), "torchvision:")
    pretrained = models.get_model_weights(name).DEFAULT
    transform, classes = pretrained.transforms(), None
    if weights is None:
        with _report_download_error(f"torchvision:{name}"):
            module = models.get_model(name, weights=pretrained)
        classes = _get_imagenet_classes(len(pretrained.meta["categories"]))
    else:
        options: dict[str, bool] = {}
        if name in ("googlenet", "inception_v3"):  # as torchvision builds them for their pretrained weights
            has_auxiliary_head = any("aux" in key.lower() for key in read_state_dict(weights))
            options = {"transform_input": True, "init_weights": False, "aux_logits": has_auxiliary_head}
        module = _build_for_weights(lambda **more: models.get_model(name, **options, **more), weights)
    side = transform.crop_size[0]
    preprocessing = Preprocessing(
        (side, side),
        tuple(transform.mean),
        tuple(transform.std),
        min(1.0, side / transform.resize_size[0]),
        transform.interpolation.value,
    )
    return LoadedModel(module, preprocessing, classes, Path(weights) if weights else None)


_LIBRARY_LOADERS = {"timm": _load_timm, "torchvision": _load_torchvision}


def _call_factory(path: str, weights: PathLike | None) -> LoadedModel:
    factory = import_object(path)
    module = factory() if callable(factory) and not isinstance(factory, nn.Module) else factory
    if not isinstance(module, nn.Module):
        raise InputError(f"{path} must return a torch.nn.Module, got {type(module).__name__}")
    if weights is not None:
        load_weights(module, read_state_dict(weights), weights)
    config = getattr(module, "pretrained_cfg", None)
    preprocessing = _read_timm_config(config) if config else Preprocessing()
    return LoadedModel(module, preprocessing, file=Path(weights) if weights else None)


def _load_exported_program(path: Path, device: torch.device) -> LoadedModel:
    from torch.export.passes import move_to_device_pass

    if not path.is_file():
        raise InputError(f"{path} does not exist")
    try:
        program = move_to_device_pass(torch.export.load(path), device)
    except Exception as error:  # the archive reader and the deserialiser raise many types
        raise InputError(f"{path} is not a program that torch.export.load can read: {error}") from error
    inputs = [node.meta.get("val") for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
    if len(inputs) != 1 or not isinstance(inputs[0], Tensor) or inputs[0].ndim != 4:
        raise InputError(f"{path} must take one tensor [B, C, H, W], but takes {inputs}")
    batch_size, channel_count, height, width = inputs[0].shape
    # Unlike `program.module()`, this has layers, which faults in activations need, and permits `eval()`.
    module: nn.Module = torch.export.unflatten(program)
    if isinstance(batch_size, int):
        module = FixedBatchModule(module, batch_size)
    size = (height, width) if isinstance(height, int) and isinstance(width, int) else None
    return LoadedModel(module, Preprocessing(size), file=path, is_grey=bool(channel_count == 1))


def _check_name(name: str, known_names: list[str], prefix: str) -> None:
    if name not in known_names:
        matches = ", ".join(prefix + match for match in difflib.get_close_matches(name, known_names))
        raise InputError(f"there is no model '{prefix}{name}'" + (f"; did you mean {matches}?" if matches else ""))


def _build_for_weights(build: Callable[..., nn.Module], path: PathLike) -> nn.Module:
    """Build the architecture with as many classes as the file's last layer has, and load every tensor."""
    state, module = read_state_dict(path), build()
    layer_name, layer = [item for item in module.named_modules() if isinstance(item[1], nn.Linear | nn.Conv2d)][-1]
    # A wrapper such as DataParallel adds a prefix to every key.
    keys = sorted((key for key in state if f".{key}".endswith(f".{layer_name}.weight")), key=len)
    if keys and len(state[keys[0]]) != len(layer.weight):
        module = build(num_classes=len(state[keys[0]]))
    load_weights(module, state, path)
    return module


def _read_timm_config(config: Mapping[str, Any]) -> Preprocessing:
    size, crop_fraction = tuple(config["input_size"][1:]), min(1.0, config.get("crop_pct") or 0.875)
    return Preprocessing(size, tuple(config["mean"]), tuple(config["std"]), crop_fraction, config["interpolation"])


def _get_imagenet_classes(class_count: int) -> list[str] | None:
    """Return the WordNet ids, which name ImageNet's directories."""
    from timm.data import ImageNetInfo

    return ImageNetInfo().label_names() if class_count == 1000 else None


@contextmanager
def _report_download_error(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each HTTP client has its own types
        reason = str(error).strip().partition("\n")[0][:200]
        raise InputError(f"cannot get the pretrained weights of {name}: {reason}; pass --weights FILE") from error
