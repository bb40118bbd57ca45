"""`prototype_loss`, forward and backward, on a GPU: under bfloat16 autocast, and in float32 with TF32 off."""

from functools import cache, partial

import pytest
import torch

import rckernels
from rckernels.head import definition

pytestmark = pytest.mark.gpu

SHAPES = [(128, 64, 10), (512, 128, 100), (4096, 256, 1000), (16384, 256, 10000), (512, 512, 100000), (262144, 128, 16)]
# Whether autocast is on, and the dtype of z. A network under autocast gives bfloat16 features.
MODES = {
    "autocast": (True, torch.bfloat16),
    "autocast, float32 z": (True, torch.float32),
    "float32": (False, torch.float32),
}
TARGETS = {"ours": None, "torch.compile": 2}
STEPS_PER_GRAPH = 10  # so that the graph's own launch is a small part of a replay


def create_inputs(shape, dtype):
    """Rows near their prototypes, so that some memberships are clipped and some are not."""
    row_count, width, class_count = shape
    draw = partial(torch.rand, device="cuda", generator=torch.Generator("cuda").manual_seed(0))
    prototypes, target = draw(class_count, width), (draw(row_count) * class_count).long()
    z = torch.lerp(prototypes[target], draw(row_count, width), draw(row_count, 1)).to(dtype)
    return *(x.requires_grad_() for x in (z, prototypes, 0.05 + 0.1 * draw(class_count))), target


@cache
def compile_definition():
    torch._dynamo.config.recompile_limit = len(SHAPES) * len(MODES)
    return torch.compile(definition.prototype_loss, fullgraph=True, dynamic=False)


def create_step(implementation, inputs):
    compute_loss = rckernels.prototype_loss if implementation == "ours" else compile_definition()

    def run_step():
        return torch.autograd.grad(compute_loss(*inputs), inputs[:3])

    return run_step


def measure_peak_bytes(run_step):
    """Beyond the inputs."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run_step()
    return torch.cuda.max_memory_allocated() - before


def measure_errors(gradients, inputs):
    """The relative error of the gradients of z and of the prototypes, against the definition in float64."""
    exact = [x.detach().double().requires_grad_() for x in inputs[:3]]
    expected = torch.autograd.grad(definition.prototype_loss(*exact, inputs[3]), exact[:2])
    return [float((actual - each).norm() / each.norm()) for actual, each in zip(gradients, expected, strict=False)]


def synchronize_after(function):
    def call():
        function()
        torch.cuda.synchronize()

    return call


@pytest.fixture(params=MODES)
def mode(request):
    # Autocast stays on between steps, as in a training loop, where it also covers the network.
    with torch.autocast("cuda", torch.bfloat16, enabled=MODES[request.param][0], cache_enabled=False):
        yield request.param


@pytest.mark.parametrize("implementation", TARGETS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_step_from_python(compare_timing, mode, shape, implementation):
    """From the call until the device is done."""
    inputs = create_inputs(shape, MODES[mode][1])
    run_step = create_step(implementation, inputs)
    errors = measure_errors(run_step(), inputs)
    assert max(errors) < 0.1
    note = f"peak {measure_peak_bytes(run_step) / 1e6:,.1f} MB; gradient errors {errors[0]:.1e}, {errors[1]:.1e}"
    timed = synchronize_after(run_step)
    compare_timing(
        f"{shape}, {mode}, Python", implementation, timed, target=TARGETS[implementation], warmup=10, note=note
    )


@pytest.mark.parametrize("implementation", TARGETS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_device_time(compare_timing, mode, shape, implementation):
    """Replayed as a CUDA graph."""
    run_step, graph = create_step(implementation, create_inputs(shape, MODES[mode][1])), torch.cuda.CUDAGraph()
    run_step()
    with torch.cuda.graph(graph):
        for _ in range(STEPS_PER_GRAPH):
            run_step()
    work = f"{shape}, {mode}, device x{STEPS_PER_GRAPH}"
    compare_timing(work, implementation, synchronize_after(graph.replay), target=TARGETS[implementation], warmup=3)
