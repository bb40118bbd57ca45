"""The model file, and the replay file beside it. Every stored key is written out here, so renames change no file."""

from typing import Any

import torch
from torch import Tensor, nn

from rcmodel.acceleration import choose_device
from rcmodel.data import Hierarchy, PixelFormat, Replay
from rcmodel.errors import InputError
from rcmodel.io.files import PathLike, check_writable, replace_files_together
from rcmodel.io.tensor_file import read_tensors, write_tensors
from rcmodel.model.backbones import CUSTOM, rebuild_backbone
from rcmodel.model.classifier import Classifier, ReplayFeatures
from rcmodel.model.dinov2 import ARCHITECTURES, DinoV2
from rcmodel.model.encoder import DecisionMargins, Encoder, EncoderConfig
from rcmodel.model.expected_performance import ExpectedPerformance
from rcmodel.model.kernel_embedding import compute_squared_norms
from rcmodel.model.patch_encoder import PatchEncoder
from rcmodel.model.probability import NO_LIMIT
from rcmodel.model.rejection import HeldOutScores
from rcmodel.progress import log

# Of a model's tensors and config. It is stored in the config, because a runtime's state file embeds models too.
LAYOUT_VERSION = 2
LANDMARK_NORMS_KEY = "encoder.embedding.landmark_norms"  # optional; stored so that a guard can reload it

State = tuple[dict[str, Tensor], dict[str, Any]]


def save(model: Classifier, path: PathLike, replay: bool = True) -> None:
    """Write the model and, unless `replay` is false, its replay images beside it. A failure replaces neither file."""
    tensors, config = get_model_state(model)
    replay_path = Replay.get_path_for_model(path)
    check_writable(path)
    with replace_files_together():
        if replay and model.replay is not None:
            model.replay.save(replay_path)
            config["replay"] = model.replay.fingerprint
        elif model.replay_fingerprint:  # loaded without its replay images, it still pairs with their file
            config["replay"] = model.replay_fingerprint
        write_tensors(path, "model", tensors, config)
    if "replay" not in config and replay_path.exists():
        log.warning("%s holds the images of an earlier model; delete it if you do not need them.", replay_path)


def load(
    path: PathLike, backbone: nn.Module | None = None, device: str | torch.device | None = "cpu", replay: bool = True
) -> Classifier:
    """Read a model, in eval mode. A model trained on your own module needs a module of that shape as `backbone`."""
    tensors, config = read_tensors(path, "model")
    model = restore_model(tensors, config, backbone)
    replay_path = Replay.get_path_for_model(path)
    model.replay_fingerprint = config.get("replay")
    if replay and "replay" in config and replay_path.exists():
        stored_replay = Replay.load(replay_path)
        if stored_replay.fingerprint == config["replay"]:
            model.replay = stored_replay
        else:
            log.warning("%s belongs to another model, so it is not used.", replay_path)
    return model.to(choose_device(device))


def get_model_state(model: Classifier) -> State:
    """Return the tensors and the JSON config of `model`, without its replay images."""
    tensors, encoder, margins = dict(model.state_dict()), model.encoder.config, model.encoder.int8_margins
    if (held_out := model.held_out) is not None:
        tensors["held_out.nearest"] = held_out.nearest
        tensors["held_out.distance"] = held_out.distance
        tensors["held_out.familiarity"] = held_out.familiarity
        if held_out.log_odds is not None:
            tensors["held_out.log_odds"] = held_out.log_odds
    if (replay_features := model.replay_features) is not None:
        tensors["replay_features.memory"] = replay_features.memory
        tensors["replay_features.diagnostic"] = replay_features.diagnostic
    config = {
        "layout_version": LAYOUT_VERSION,
        "encoder": {
            "backbone": encoder.backbone,
            "source_size": encoder.source_size,
            "input_size": encoder.input_size,
            "mean": encoder.mean,
            "std": encoder.std,
            "blocks": encoder.blocks,
            "int8_margins": margins and [margins.logit, margins.membership, margins.familiarity],
        },
        "branches": model.hierarchy.branches,
        "features": model.head.projection.out_features,
        "preset": model.preset,
        "pixel_format": model.pixel_format.to_json(),
        "adversarial": model.adversarial,
        "augmentation": {"flips": model.augmentation["flips"], "colour": model.augmentation["colour"]},
        "rejection": model.rejection,
        "max_error": model.max_error,
        "expected": model.expected and model.expected.to_json(),
        "history": model.history,
        "replay_features": replay_features and replay_features.fingerprint,
    }
    return tensors, config


def restore_model(tensors: dict[str, Tensor], config: Any, backbone: nn.Module | None = None) -> Classifier:
    """Invert `model_state`, of this or any earlier layout version."""
    tensors, config = migrate_state(tensors, config)
    with torch.random.fork_rng(devices=[]):  # all the weights drawn here are replaced
        encoder = _create_encoder(config["encoder"], tensors, backbone)
        if isinstance(encoder, PatchEncoder):
            _resize_buffers_(encoder.pooling, tensors, "encoder.pooling.")
            _resize_buffers_(encoder.embedding, tensors, "encoder.embedding.")
        hierarchy = Hierarchy(tuple(map(tuple, config["branches"])))
        model = Classifier(encoder, hierarchy, config["features"], config["preset"])
    _resize_buffers_(model.familiarity, tensors, "familiarity.")
    try:
        model.load_state_dict(
            {name: tensor for name, tensor in tensors.items() if not name.startswith(("held_out.", "replay_features."))}
        )
    except RuntimeError as error:
        raise InputError(f"backbone does not match the one that this model was trained on: {error}") from error
    model.pixel_format = PixelFormat.from_json(config["pixel_format"])
    model.adversarial = config["adversarial"]
    model.augmentation = dict(config["augmentation"])
    model.rejection = config["rejection"]
    model.max_error = config["max_error"]
    model.expected = config["expected"] and ExpectedPerformance.from_json(config["expected"])
    model.history = list(config["history"])
    if "held_out.nearest" in tensors:
        model.held_out = HeldOutScores(
            nearest=tensors["held_out.nearest"],
            distance=tensors["held_out.distance"],
            familiarity=tensors["held_out.familiarity"],
            log_odds=tensors.get("held_out.log_odds"),
        )
    if config["replay_features"]:
        model.replay_features = ReplayFeatures(
            config["replay_features"], tensors["replay_features.memory"], tensors["replay_features.diagnostic"]
        )
    return model.eval()


def migrate_state(tensors: dict[str, Tensor], config: dict[str, Any]) -> State:
    """Return the state in `LAYOUT_VERSION`. The arguments are not changed."""
    version = config.get("layout_version", 1)
    if version not in range(1, LAYOUT_VERSION + 1):
        raise InputError(f"the model has layout version {version}, newer than {LAYOUT_VERSION}; upgrade rckernels")
    if version == 1:  # it has a fine-tuned backbone, reads 8-bit pixels, and has no calibration for `probability`
        tensors = tensors | {
            "calibrator.slope": torch.tensor(0.0),
            "calibrator.intercepts": torch.zeros(len(config["branches"])),
            "calibrator.threshold": torch.tensor(-NO_LIMIT),
        }
        config = config | dict.fromkeys(("pixel_format", "max_error", "expected", "replay_features"))
        config |= {"layout_version": 2, "encoder": config["encoder"] | {"blocks": []}, "history": []}
    if (landmarks := tensors.get("encoder.embedding.landmarks")) is not None and LANDMARK_NORMS_KEY not in tensors:
        tensors = tensors | {LANDMARK_NORMS_KEY: compute_squared_norms(landmarks)}
    return tensors, config


def _create_encoder(stored: dict[str, Any], tensors: dict[str, Tensor], backbone: nn.Module | None) -> Encoder:
    config = EncoderConfig(
        backbone=stored["backbone"],
        source_size=tuple(stored["source_size"]),
        input_size=tuple(stored["input_size"]),
        mean=tuple(stored["mean"]),
        std=tuple(stored["std"]),
        blocks=tuple(stored["blocks"]),
    )
    if config.backbone == CUSTOM and backbone is None:
        raise InputError("this model was trained on your own module; load it with rcmodel.load(path, backbone=module)")
    architecture = config.backbone.partition(".")[0]
    if config.frozen and backbone is None and architecture in ARCHITECTURES:
        module: nn.Module = DinoV2(architecture, config.input_size)
    else:
        module = rebuild_backbone(config.backbone if backbone is None else backbone, config.input_size, tensors)
    encoder = (PatchEncoder if config.frozen else Encoder)(config, module)
    if margins := stored.get("int8_margins"):
        encoder.int8_margins = DecisionMargins(*margins)
    return encoder


def _resize_buffers_(module: nn.Module, tensors: dict[str, Tensor], prefix: str) -> None:
    """Give the buffers of `module`, whose shapes depend on the training data, the stored shapes."""
    for name, _ in list(module.named_buffers(recurse=False)):
        setattr(module, name, torch.empty_like(tensors[prefix + name]))
