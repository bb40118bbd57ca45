import pytest
import timm
import torch
from torch import nn

from rcmodel.acceleration import SmallMapMode, choose_device, create_fast_copy
from rcmodel.errors import InputError


def randomize_statistics(module):
    torch.manual_seed(0)
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.running_mean.normal_(0, 0.2), layer.running_var.uniform_(0.5, 2), layer.weight.data.uniform_(0.5, 1)
    return module.eval()


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_vit"])
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-5), (torch.bfloat16, 0.05)])
def test_fast_copy_matches_original_without_batch_norm(name, dtype, error):
    model = randomize_statistics(timm.create_model(name))
    images = torch.rand(3, 3, 160, 160)
    before = {key: value.clone() for key, value in model.state_dict().items()}
    fast = create_fast_copy(model, images, dtype)
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in fast.modules())
    assert dtype in {parameter.dtype for parameter in fast.parameters()}
    assert (fast(images) - model(images)).norm() < error * model(images).norm()
    for parameter in fast.parameters():
        parameter.zero_()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_convolution_with_shortcut_is_not_folded():
    class Shortcut(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)

        def forward(self, images):
            hidden = self.conv(images)
            return (self.norm(hidden) + hidden).mean((2, 3))

    model, images = randomize_statistics(Shortcut()), torch.rand(2, 3, 8, 8)
    torch.testing.assert_close(create_fast_copy(model, images)(images), model(images))


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("shape", [(32, 1, 1), (32, 1, 2), (32, 2, 2), (32, 3, 2), (1, 7, 10), (32, 9, 9)])
def test_small_convolution_matches_values_and_gradients(shape, stride):
    conv = nn.Conv2d(5, 7, 3, stride, padding=1).double()
    x = torch.randn(shape[0], 5, *shape[1:], dtype=torch.float64, requires_grad=True)
    with SmallMapMode():
        ours = conv(x)
    assert ("Convolution" in ours.grad_fn.name()) == (shape == (32, 9, 9))
    torch.testing.assert_close(ours, conv(x))
    gradients = [torch.autograd.grad(out.square().sum(), [x, *conv.parameters()]) for out in (ours, conv(x))]
    torch.testing.assert_close(*gradients)


def test_unknown_device_error_names_device():
    with pytest.raises(InputError, match="gpu0"):
        choose_device("gpu0")
