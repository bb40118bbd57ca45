"""Where in an image the evidence for its answer lies. A map is [B, h, w]; 0 is no evidence and 1 is strong evidence."""

from typing import Any

import torch
from torch import Tensor, nn

from rcmodel.errors import InputError
from rcmodel.eval_mode import evaluating
from rcmodel.model.classifier import Classifier, Judgement
from rcmodel.model.patch_encoder import PatchEncoder

# The range of a patch's anomaly that is drawn, relative to the largest anomalies of a typical reference image.
ANOMALY_RANGE = 0.9, 1.4


def compute_patch_maps(
    model: Classifier, encoder: PatchEncoder, judgement: Judgement, descriptors: Tensor, tokens: Tensor, anomaly: Tensor
) -> Tensor:
    """Return the patches' anomaly where that decided, else each patch's contribution to the nearest class's logit."""
    low, high = ANOMALY_RANGE
    maps = (anomaly / encoder.pooling.typical_score.exp() - low) / (high - low)
    if encoder.embedding.local_weight == 0 and len(model.classes) > 1:
        descriptors = descriptors.detach().requires_grad_()
        with torch.enable_grad():
            gradient = _compute_gradient(model.head.classify(encoder.embedding(descriptors)), descriptors)
        patches = tokens[:, :, 1:]
        # The second quarter of a descriptor is the mean patch, to which each patch contributes linearly.
        gradient, center = (
            values[:, :-1].unflatten(1, (4, patches.shape[1], 1, -1))[:, 1]
            for values in (gradient, encoder.embedding.center[None])
        )
        contributions = _normalize_maps(((patches - center) * gradient).sum((1, 3)))
        maps = torch.where((judgement.familiarity >= model.familiarity.threshold)[:, None], contributions, maps)
    return maps.unflatten(1, encoder.grid_size)


def compute_activation_maps(model: Classifier, images: Tensor) -> Tensor:
    """Return gradient times activation at the backbone's last spatial feature map, for a fine-tuned model."""
    activations: list[Tensor] = []

    def record_output(module: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.ndim == 4 and output.requires_grad and output[0, 0].numel() > 1:
            activations[:] = [output]

    hooks = [module.register_forward_hook(record_output) for module in model.encoder.backbone.modules()]
    try:
        with torch.enable_grad(), evaluating(model):
            logits = model(images.detach().requires_grad_())
            if not activations:
                raise InputError("heat maps need a backbone with a feature map [B, C, H, W], and this one has none")
            gradient = _compute_gradient(logits, activations[0])
    finally:
        for hook in hooks:
            hook.remove()
    is_channels_last = getattr(model.encoder.backbone, "output_fmt", None) == "NHWC"  # as in timm's Swin
    return _normalize_maps((gradient * activations[0].detach()).sum(3 if is_channels_last else 1))


def _compute_gradient(logits: Tensor, inputs: Tensor) -> Tensor:
    """Return the gradient of the largest logit, relative to the mean logit."""
    return torch.autograd.grad((logits.amax(1) - logits.mean(1)).sum(), inputs)[0]


def _normalize_maps(maps: Tensor) -> Tensor:
    """Shift and scale each map so that its mean is 0 and its maximum is 1."""
    flat = maps.flatten(1) - maps.flatten(1).mean(1, keepdim=True)
    return (flat / flat.amax(1, keepdim=True).clamp_min(1e-20)).view_as(maps)
