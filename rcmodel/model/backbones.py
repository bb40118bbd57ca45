"""Backbones by name. A name only selects from timm's or torchvision's list of architectures."""

import copy
import difflib
import inspect
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from rcmodel.data import Size
from rcmodel.errors import InputError
from rcmodel.io.files import PathLike
from rcmodel.model.weights import StateDict, load_weights, read_state_dict

DEFAULT_BACKBONE = "resnet18.tv_in1k"
BUILT_IN = "tiny"
CUSTOM = "custom"
TORCHVISION = "torchvision:"
AUXILIARY_LAYERS = ("AuxLogits", "aux1", "aux2")  # of Inception and GoogLeNet
POSITION_EMBEDDING_KEY = "encoder.pos_embedding"  # of torchvision's vision transformers


@dataclass(frozen=True)
class Backbone:
    """A module that maps normalised images to features, and the input that it expects."""

    name: str
    module: nn.Module
    pretrained: bool
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)  # ImageNet's
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    fixed_size: Size | None = None  # the only input size that `module` accepts
    pretraining_size: Size | None = None  # the input size at which the library evaluates these weights

    @property
    def patch_size(self) -> int:
        """The number that each side of the input must be a multiple of, so that no edge is dropped."""
        return _get_patch_size(self.module)


def open_backbone(
    backbone: str | nn.Module, pretrained: bool = True, weights: PathLike | None = None, size: Size | None = None
) -> Backbone:
    """Build a backbone from a timm name, `torchvision:NAME`, `tiny` or a copy of a module.

    A transformer with a fixed input is built for `size`, rounded to whole patches; see `Backbone.fixed_size`.
    """
    if isinstance(backbone, nn.Module) or backbone == BUILT_IN:
        is_custom = isinstance(backbone, nn.Module)
        module = copy.deepcopy(backbone) if isinstance(backbone, nn.Module) else _build_tiny()
        if weights is not None:
            load_weights(module, read_state_dict(weights), weights)
        return Backbone(CUSTOM if is_custom else BUILT_IN, module, weights is not None or (is_custom and pretrained))
    build = _build_torchvision if backbone.startswith(TORCHVISION) else _build_timm
    try:
        return build(backbone, pretrained or weights is not None, weights, size)
    except InputError:
        raise
    except Exception as error:  # each library and HTTP client raises its own exception types
        reason = str(error).strip().partition("\n")[0][:200]
        if weights is not None:
            raise InputError(f"{weights} does not hold the weights of {backbone}: {reason}") from error
        if not pretrained:
            raise InputError(f"cannot build the backbone {backbone}: {reason}") from error
        raise InputError(
            f"cannot get the pretrained weights of {backbone}: {reason}\nConnect to the network once, or pass "
            f"--weights FILE with a copy of them, or train from scratch with --no-pretrained or --backbone {BUILT_IN}"
        ) from error


def rebuild_backbone(backbone: str | nn.Module, input_size: Size, tensor_names: Collection[str]) -> nn.Module:
    """Return the untrained module into which a stored model with `tensor_names` loads, in any format version."""
    if not isinstance(backbone, str) or backbone == BUILT_IN:
        return open_backbone(backbone, pretrained=False).module
    if not backbone.startswith(TORCHVISION):
        return _build_timm(backbone, False, None, input_size, round_size=False).module
    module = open_backbone(backbone, pretrained=False, size=input_size).module
    if "squeezenet" in backbone and any(name.endswith("backbone.classifier.1.weight") for name in tensor_names):
        module.set_submodule("classifier.1", nn.Conv2d(512, 1000, 1))  # format version 1 kept the ImageNet layer
    return module


def _build_tiny() -> nn.Module:
    layers: list[nn.Module] = []
    for in_channels, out_channels, stride in ((3, 16, 1), (16, 32, 2), (32, 64, 1), (64, 128, 2)):
        convolution = nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False)
        layers += convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True)
    return nn.Sequential(*layers)


def _check_name(name: str, known_names: list[str], prefix: str = "") -> None:
    if name not in known_names:
        matches = ", ".join(prefix + match for match in difflib.get_close_matches(name, known_names))
        advice = f"did you mean {matches}?" if matches else f"pass a timm model, {TORCHVISION}NAME or {BUILT_IN}"
        raise InputError(f"there is no backbone '{prefix}{name}'; {advice}")


def _get_patch_size(module: nn.Module) -> int:
    stem = next((layer for layer in module.modules() if isinstance(layer, nn.Conv2d)), None)
    return stem.stride[0] if stem is not None and stem.kernel_size == stem.stride else 1


def _round_to_patches(size: Size, patch_size: int) -> Size:
    height, width = (max(1, round(side / patch_size)) * patch_size for side in size)
    return height, width


def _build_timm(
    name: str, pretrained: bool, weights: PathLike | None, size: Size | None, round_size: bool = True
) -> Backbone:
    import timm

    architecture = name.partition(".")[0]
    _check_name(architecture, timm.list_models())
    if "." in name and pretrained:
        _check_name(name, timm.list_pretrained())
    if ":" in name:  # timm would treat the name as a download source
        _check_name(name, [])
    # The tag only selects weights, so a stored model still loads after timm removes its tag.
    timm_name = name if pretrained else architecture
    config: Any = timm.models.get_pretrained_cfg(timm_name) or timm.models.PretrainedCfg()
    pretraining_size = tuple(config.input_size[1:])
    fixed_size = (size or pretraining_size) if config.fixed_input_size else None
    options: dict[str, Any] = {} if fixed_size in (None, pretraining_size) else {"img_size": fixed_size}
    module = timm.create_model(timm_name, pretrained=pretrained and weights is None, num_classes=0, **options)
    if options and size and round_size and (rounded := _round_to_patches(size, _get_patch_size(module))) != size:
        return _build_timm(name, pretrained, weights, rounded)
    if weights is not None:
        classifiers = [config.classifier] if isinstance(config.classifier, str) else config.classifier or ()
        removed_layers = [*(path.partition(".")[0] for path in classifiers), *AUXILIARY_LAYERS]
        convert = partial(_convert_timm_weights, module, timm.models.model_entrypoint(architecture))
        load_weights(module, read_state_dict(weights), weights, removed_layers, convert)
    return Backbone(name, module, pretrained, tuple(config.mean), tuple(config.std), fixed_size, pretraining_size)


def _convert_timm_weights(module: nn.Module, entry_point: Any, state_dict: StateDict) -> StateDict:
    """Apply timm's converter for the architecture, which renames original keys and resamples position embeddings."""
    source = inspect.getmodule(entry_point)
    convert = getattr(source, "checkpoint_filter_fn", None) or getattr(source, "_filter_fn", None)
    # The converter would also resample the kernels of a network with another patch size, which must be refused.
    has_other_kernels = any(
        key.endswith(".weight") and weight.ndim == state_dict[key].ndim == 4 and weight.shape != state_dict[key].shape
        for key, weight in module.state_dict().items()
        if key in state_dict
    )
    if convert is None or has_other_kernels:
        return state_dict
    return convert(state_dict, module) if len(inspect.signature(convert).parameters) > 1 else convert(state_dict)


def _build_torchvision(name: str, pretrained: bool, weights: PathLike | None, size: Size | None) -> Backbone:
    from torchvision import models

    architecture = name.removeprefix(TORCHVISION)
    _check_name(architecture, models.list_models(models), TORCHVISION)
    default_weights = models.get_model_weights(architecture)["DEFAULT"]
    preprocessing = default_weights.transforms()
    side = preprocessing.crop_size[0]
    pretraining_size, fixed_size = (side, side), (side, side) if architecture.startswith("maxvit") else None
    state_dict = None if weights is None else read_state_dict(weights)
    convert = None
    if architecture.startswith("vit"):
        patch_size = int(architecture.rpartition("_")[2])
        side = max(_round_to_patches(size or pretraining_size, patch_size))
        fixed_size, module = (side, side), models.get_model(architecture, image_size=side)
        convert = partial(_resample_position_embedding, side, patch_size)
        if pretrained and weights is None:
            state_dict = default_weights.get_state_dict(check_hash=True)
    else:
        module = models.get_model(architecture, weights=default_weights if pretrained and weights is None else None)
    removed_layers = _remove_classifier(module)
    if state_dict is not None:
        load_weights(module, state_dict, weights or name, removed_layers, convert)
    mean, std = tuple(preprocessing.mean), tuple(preprocessing.std)
    return Backbone(name, module, pretrained, mean, std, fixed_size, pretraining_size)


def _resample_position_embedding(side: int, patch_size: int, state_dict: StateDict) -> StateDict:
    from torchvision.models.vision_transformer import interpolate_embeddings

    if POSITION_EMBEDDING_KEY not in state_dict:
        return state_dict
    return interpolate_embeddings(side, patch_size, state_dict)


def _remove_classifier(module: Any) -> list[str]:
    """Replace the layers of a torchvision model that compute logits, and return their names."""
    if hasattr(module, "aux_logits"):  # torchvision sets these differently with and without weights
        module.aux_logits, module.transform_input = False, True
        for name in AUXILIARY_LAYERS:
            setattr(module, name, None)
    # The classifier is the last linear layer, or in SqueezeNet the last convolution.
    name = [name for name, layer in module.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)][-1]
    module.set_submodule(name, nn.Identity())
    return [name.partition(".")[0], *AUXILIARY_LAYERS]
