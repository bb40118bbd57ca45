"""Robustness that needs no training: a first layer that attenuates directions absent from real images."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from rcmodel.eval_mode import evaluating
from rcmodel.model import Encoder


@torch.no_grad()
def smooth_first_layer_(encoder: Encoder, images: Tensor, noise: float, generator: torch.Generator) -> None:
    """Make the first convolution the best linear estimate of its own output, given `images` with Gaussian `noise`.

    That is a Wiener filter. No image constrains the directions that it attenuates, such as fine colour detail, so
    attacks exploit them. The layer stays linear, and masks no gradient.
    """
    layer = next((layer for layer in encoder.modules() if isinstance(layer, nn.Conv2d)), None)
    if layer is None or layer.groups > 1:
        return
    inputs: list[Tensor] = []
    noisy = images + noise * torch.randn(images.shape, generator=generator).to(images)
    with evaluating(encoder), layer.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0])):
        encoder(torch.cat([images, noisy]))
    if len(inputs) != 1:
        return
    clean, perturbed = inputs[0].chunk(2)
    signal, error = _compute_scatter(layer, clean), _compute_scatter(layer, perturbed - clean)
    wiener = signal @ torch.linalg.pinv(signal + error, hermitian=True, rtol=1e-9)
    layer.weight.copy_((layer.weight.flatten(1).double() @ wiener).view(layer.weight.shape))


def _compute_scatter(layer: nn.Conv2d, maps: Tensor) -> Tensor:
    """Return the second moments of the patches that the layer reads."""
    patches = (
        functional.unfold(feature_map.double(), layer.kernel_size, layer.dilation, 0, layer.stride)
        for feature_map in maps
    )
    return torch.stack([columns @ columns.T for columns in patches]).sum(0)
