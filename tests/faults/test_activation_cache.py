"""A cached run must give the logits of an uncached run bit for bit, with less computation."""

from contextlib import ExitStack

import pytest
import timm
import torch
from torch import nn
from torch.nn.functional import interpolate, linear
from torch.nn.utils import parametrizations, prune
from torch.utils.flop_counter import FlopCounterMode
from torchvision.models import DenseNet, ResNet
from torchvision.models.resnet import Bottleneck

from rcmodel.faults import BitFlips, ChosenBits, Injector, campaign, inject, inject_output, named_tensors
from rcmodel.faults.runner import BatchRunner


def create_block():
    return nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6))


class FunctionModel(nn.Module):
    """Three blocks, and any function of them as `forward`."""

    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        for name, module in ({"a": create_block(), "b": create_block(), "c": create_block()} | modules).items():
            self.add_module(name, module)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def forward_in_place(module, x):
    y = module.a(x.sub_(1))
    view = y[:, :3]
    view.mul_(2)
    y.data.add_(module.b(y))
    return module.c(y.relu_()) + view.sum()


def forward_through_numpy(module, x):
    y = module.a(x)
    y.detach().numpy()[:, 0] += 1
    return module.c(module.b(y))


def forward_mutating_input(module, x):
    return module.a(x.mul_(3))


def forward_storing_activation(module, x):
    module.kept = module.a(x)
    return module.b(module.kept)


def forward_using_stored_activation(module, x):
    y = module.a(x)
    return module.c(y + vars(module.a).pop("kept"))


GLOBAL_ACTIVATIONS = []


def forward_storing_globally(module, x):
    GLOBAL_ACTIVATIONS.append(module.a(x))
    return GLOBAL_ACTIVATIONS[-1]


def forward_with_branch(module, x):
    skip = module.a(x)
    y = module.b(skip)
    if not y.abs().max() < 50:
        y = module.a(skip.neg_())
    return module.c(y) + skip


def forward_with_list(module, x):
    parts = module.a(x)
    return module.b(parts.pop()) + module.c(parts.pop())


def forward_with_alias(module, x):
    y, view = module.a(x)
    y += 1
    return module.c(module.b(view))


def forward_with_cached_weight(module, x):
    if getattr(module, "version", None) != module.c[0].weight._version:
        module.version, module.copy = module.c[0].weight._version, module.c[0].weight * 2
    return module.c(module.b(module.a(linear(x, module.copy))))


def create_tied_model():
    model = FunctionModel(lambda module, x: module.c(module.b(module.a(x))))
    model.c[2].weight = model.a[0].weight
    return model


def create_hooked_model():
    model = nn.Sequential(create_block(), create_block(), create_block())
    model[0][0].register_forward_hook(lambda module, inputs, output: output.mul_(model[2][0].bias))
    model[1].register_forward_pre_hook(lambda module, inputs: inputs[0] + 1)
    prune.l1_unstructured(model[1][2], "weight", 0.3)
    parametrizations.weight_norm(model[2][2])
    return model


def create_transformer_model():
    layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(2, 2, 8, batch_first=True), 3)
    return nn.Sequential(create_block(), nn.Unflatten(1, (3, 2)), layers, nn.Flatten(), create_block())


def forward_with_native_read(module, x):
    return x @ torch.from_numpy(module.shared_weights[0].detach().numpy())


def create_shared_weight_model():
    model = FunctionModel(lambda module, x: module.c(module.b(module.a(x))), a=FunctionModel(forward_with_native_read))
    model.a.shared_weights = [model.c[0].weight]
    return model


EDGE_CASE_MODELS = {
    "in place": lambda: FunctionModel(forward_in_place),
    "through numpy": lambda: FunctionModel(forward_through_numpy),
    "mutated input": lambda: FunctionModel(
        lambda module, x: module.c(module.b(module.a(x) + x)), a=FunctionModel(forward_mutating_input)
    ),
    "called twice": lambda: FunctionModel(lambda module, x: module.b(module.c(module.a(module.b(module.a(x)))))),
    "read early": lambda: FunctionModel(lambda module, x: module.c(module.b(module.a(linear(x, module.c[2].weight))))),
    "read late": lambda: FunctionModel(lambda module, x: module.c(module.b(module.a(x) * 0)) + module.a[0].bias),
    "tied": create_tied_model,
    "shared weight": create_shared_weight_model,
    "stored activation": lambda: FunctionModel(
        forward_using_stored_activation, a=FunctionModel(forward_storing_activation)
    ),
    "global activation": lambda: nn.Sequential(
        FunctionModel(
            lambda module, x: module.c(module.b(module.a(x)) + GLOBAL_ACTIVATIONS.pop()),
            a=FunctionModel(forward_storing_globally),
        )
    ),
    "branch": lambda: FunctionModel(forward_with_branch),
    "list": lambda: FunctionModel(forward_with_list, a=FunctionModel(lambda module, x: [module.a(x), module.b(x)])),
    "aliases": lambda: FunctionModel(
        forward_with_alias, a=FunctionModel(lambda module, x: ((y := module.a(x)), y.view(-1, 6)))
    ),
    "cached copy": lambda: FunctionModel(forward_with_cached_weight),
    "hooks": create_hooked_model,
    "encoder": create_transformer_model,
}


class Wrapper(nn.Module):
    """Checks and resizing that no symbolic tracer can follow, around a timm backbone."""

    def __init__(self):
        super().__init__()
        self.backbone = timm.create_model("test_resnet", num_classes=0)
        self.prototypes = nn.Parameter(torch.randn(5, self.backbone.num_features))

    def forward(self, images):
        if images.ndim != 4 or images.min().item() < 0:
            raise ValueError
        if images.shape[-1] != 32:
            images = interpolate(images, 32)
        return -torch.cdist(self.backbone(images), self.prototypes)


LIBRARY_MODELS = {
    "resnet": lambda: ResNet(Bottleneck, [1, 1, 1, 1], 5, width_per_group=4).to(memory_format=torch.channels_last),
    "densenet": lambda: DenseNet(4, (2, 2), 8, num_classes=5),
    "vit": lambda: timm.create_model("test_vit", img_size=32, num_classes=5),
    "wrapper": Wrapper,
}


def are_bitwise_equal(a, b):
    return torch.equal(a.view(torch.int32), b.view(torch.int32))


@torch.no_grad()
def assert_exact(model, x, bit_selections, cache_bytes=2**30):
    cases = [
        (name, Injector(model, include=name, bits=bits)) for name in named_tensors(model) for bits in bit_selections
    ]
    expected = []
    for seed, (_, injector) in enumerate(cases):
        with injector.inject(BitFlips(), seed):
            expected.append(model(x.clone()))
    model(x.clone())  # any cache of the model's own is now warm
    with ExitStack() as stack:
        runner = BatchRunner(model, x, cache_bytes, stack)
        assert runner.ran_whole is None
        for seed, (name, injector) in enumerate(cases):
            with injector.inject(BitFlips(), seed):
                assert are_bitwise_equal(runner.run([name]), expected[seed]), name
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("cache_bytes", [2**30, 250])
@pytest.mark.parametrize("name", EDGE_CASE_MODELS)
def test_cached_run_is_exact_for_edge_case_models(name, cache_bytes):
    torch.manual_seed(0)
    assert_exact(EDGE_CASE_MODELS[name]().eval(), torch.randn(4, 6), [0, 30, 22], cache_bytes)


@pytest.mark.parametrize("name", LIBRARY_MODELS)
def test_cached_run_is_exact_for_library_models(name, device):
    torch.manual_seed(0)
    x = torch.rand(2, 3, *[20 if name == "wrapper" else 32] * 2, device=device)
    assert_exact(LIBRARY_MODELS[name]().eval().to(device), x, [0, 27])


def find_called_layers(model, x):
    layers = []
    with ExitStack() as hooks:
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_hook(lambda *_, name=name: layers.append(name)))
        model(x.clone())
    return list(dict.fromkeys(layers))


@torch.no_grad()
@pytest.mark.parametrize("name", EDGE_CASE_MODELS)
def test_cached_run_is_exact_for_output_faults(name):
    torch.manual_seed(0)
    model, x = EDGE_CASE_MODELS[name]().eval(), torch.randn(4, 6)
    layers = find_called_layers(model, x)
    expected = []
    for layer in layers:
        with inject_output(model, layer, BitFlips(), 0, bits="sign"):
            expected.append(model(x.clone()))
    with ExitStack() as stack:
        runner = BatchRunner(model, x, 2**30, stack)
        for layer, logits in zip(layers, expected, strict=True):
            with inject_output(model, layer, BitFlips(), 0, bits="sign"):
                assert are_bitwise_equal(runner.run([layer]), logits), layer


@torch.no_grad()
def count_flops(model, x, name, bit, cache_bytes=2**30):
    with ExitStack() as stack:
        runner = BatchRunner(model, x, cache_bytes, stack)
        with inject(model, ChosenBits({name: bit})), FlopCounterMode(display=False) as counter:
            runner.run([name])
    return counter.get_total_flops()


def test_only_layers_from_the_fault_on_are_computed():
    torch.manual_seed(0)
    model, x, layer_flops = (
        nn.Sequential(create_block(), create_block(), create_block()),
        torch.randn(4, 6),
        2 * 4 * 6 * 6,
    )
    names = [name for name in named_tensors(model) if name.endswith("weight")]
    assert [count_flops(model, x, name, 31) / layer_flops for name in names] == [6, 5, 4, 3, 2, 1]
    assert count_flops(model, x, names[-1], 31, cache_bytes=95) == 6 * layer_flops  # too small for one output
    assert count_flops(model, x, names[-1], 31, cache_bytes=96) == 4 * layer_flops
    model[0][2].bias.data.zero_()
    assert count_flops(model, x, "0.2.bias", 30 - 7) == layer_flops  # 0 becomes 1e-38, which the sum absorbs


def test_cache_applies_inside_wrapped_backbone():
    torch.manual_seed(0)
    model, x = Wrapper().eval(), torch.rand(2, 3, 20, 20)
    last_stage_weight = "backbone.layer4.0.conv1.weight"
    assert (
        0
        < count_flops(model, x, last_stage_weight, 30)
        < count_flops(model, x, last_stage_weight, 30, cache_bytes=0) / 3
    )


def test_hooks_run_in_every_trial():
    model, outputs = nn.Sequential(create_block(), create_block()), []
    model[0][0].register_forward_hook(lambda module, inputs, output: outputs.append(output))
    x = torch.randn(4, 6)
    assert campaign(model, x, trials=20, include="1").ran_whole is None
    assert len(outputs) >= 20 and all(torch.equal(output, outputs[0]) for output in outputs)
