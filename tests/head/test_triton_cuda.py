"""What only a real device can show: streams, graphs, late errors, and sizes that fill it."""

import pytest
import torch

import rckernels
from rckernels.head import definition

pytestmark = pytest.mark.gpu

SHAPES = [(128, 64, 10), (1024, 128, 100), (70_000, 40, 7), (4096, 256, 1000), (300, 4100, 2000), (9000, 200, 10_000)]


def run_step(inputs, implementation=rckernels):
    loss = implementation.prototype_loss(*inputs)
    return loss.detach(), *torch.autograd.grad(loss, inputs[:3])


def are_equal(first, second):
    return all(map(torch.equal, first, second))


def occupy_stream():
    torch.cuda._sleep(2_000_000_000)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_as_accurate_as_float32_and_repeatable(make_batch, shape):
    *floats, target = inputs = make_batch(*shape, torch.float32, "cuda")
    exact = run_step([*(x.detach().double().requires_grad_() for x in floats), target], definition)
    actual = run_step(inputs)
    for result, eager, expected in zip(actual, run_step(inputs, definition), exact, strict=True):
        assert (result - expected).norm() <= 4 * (eager - expected).norm() + 1e-6 * expected.norm()
    assert all(are_equal(run_step(inputs), actual) for _ in range(50))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_inputs_on_large_tiles(make_batch, dtype):
    *floats, target = inputs = make_batch(3000, 200, 500, dtype, "cuda")
    exact = run_step([*(x.detach().double().requires_grad_() for x in floats), target], definition)
    for actual, expected in zip(run_step(inputs), exact, strict=True):
        torch.testing.assert_close(actual, expected.to(actual.dtype), atol=1e-7, rtol=torch.finfo(dtype).eps)


@pytest.mark.parametrize("label", [3, -1, 2**40])
def test_bad_label_gives_nan_and_a_later_error_without_a_stall(make_batch, label):
    *floats, target = inputs = make_batch(70, 4, 3, torch.float32, "cuda")
    expected, corrupted = run_step(inputs), target.clone()
    corrupted[66] = label
    occupy_stream()
    loss = rckernels.prototype_loss(*floats, corrupted)
    assert not torch.cuda.current_stream().query()
    assert loss.isnan()
    with pytest.raises(IndexError, match=f"label {label}: pass labels from 0 to 2"):
        run_step(inputs)
    assert are_equal(run_step(inputs), expected)


@pytest.mark.parametrize("class_count", [3, 300])
def test_non_positive_radius_gives_nan_and_a_later_error(make_batch, class_count):
    z, prototypes, radii, target = inputs = make_batch(70, 4, class_count, torch.float32, "cuda")
    invalid = radii.detach().clone()
    invalid[2] = -0.1
    assert rckernels.prototype_loss(z, prototypes, invalid, target).isnan()
    with pytest.raises(ValueError, match=r"radii\[2\] is not positive"):
        run_step(inputs)
    assert run_step(inputs)[0].isfinite()


def test_missing_c_compiler_falls_back_with_one_warning(python):
    script = """
import os, warnings, torch, rckernels
os.environ["CC"] = "no-such-compiler"
z = torch.rand(4, 3, device="cuda", requires_grad=True)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for _ in range(2):
        rckernels.squared_distance(z, z[:2].detach() * 0).sum().backward()
torch.testing.assert_close(z.grad, 8 * z.detach())
print(sum("no C compiler" in str(warning.message) for warning in caught))
"""
    assert python("-c", script).strip() == "1"


def test_work_follows_the_current_stream(make_batch):
    z, *rest = inputs = make_batch(128, 64, 10, torch.float32, "cuda")
    expected, late = run_step(inputs), torch.zeros_like(z)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        occupy_stream()
        late.copy_(z.detach())
        assert are_equal(run_step([late.requires_grad_(), *rest]), expected)


def test_concurrent_streams_give_equal_results(make_batch):
    inputs = make_batch(1024, 128, 100, torch.float32, "cuda")
    expected, results = run_step(inputs), []
    torch.cuda.synchronize()
    for stream in [torch.cuda.Stream() for _ in range(8)]:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(200_000_000)
            results += [run_step(inputs) for _ in range(10)]
    torch.cuda.synchronize()
    assert all(are_equal(result, expected) for result in results)


def test_work_follows_the_tensors_device(make_batch):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    first, second = (run_step(make_batch(128, 64, 10, torch.float32, device)) for device in ("cuda:0", "cuda:1"))
    torch.testing.assert_close(second, first, check_device=False)


@pytest.mark.parametrize("shape", [(128, 64, 10), (4096, 256, 1000)], ids=str)
def test_captured_graph_replays_on_new_data(make_batch, shape):
    inputs, graph = make_batch(*shape, torch.float32, "cuda"), torch.cuda.CUDAGraph()
    run_step(inputs)
    with torch.cuda.graph(graph):
        captured = run_step(inputs)
    for seed in (1, 2):
        fresh = make_batch(*shape, torch.float32, "cuda", seed)
        for static_input, new in zip(inputs, fresh, strict=True):
            static_input.detach().copy_(new.detach())
        graph.replay()
        assert are_equal(captured, run_step(fresh))


def test_offsets_past_two_to_the_31(make_batch):
    if torch.cuda.mem_get_info()[0] < 24e9:
        pytest.skip("needs 24 GB of free device memory")
    z, prototypes, *_ = make_batch(70_000, 8, 33_000, torch.float32, "cuda")
    distance = rckernels.squared_distance(z, prototypes)
    torch.testing.assert_close(distance[-5:], definition.squared_distance(z[-5:], prototypes))
    (actual,) = torch.autograd.grad(distance, z, distance.detach())
    tail = definition.squared_distance(z[-5:].double(), prototypes.double())
    torch.testing.assert_close(actual[-5:], torch.autograd.grad(tail, z, tail.detach())[0][-5:], atol=0.2, rtol=1e-5)
    far_apart = distance.detach()[::1000, :8]
    assert torch.equal(*(rckernels.squared_distance(x, prototypes) for x in (far_apart, far_apart.contiguous())))


def test_loss_needs_less_memory_than_the_distances_alone(make_batch):
    inputs = make_batch(16384, 256, 10_000, torch.float32, "cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run_step(inputs)
    assert torch.cuda.max_memory_allocated() - before < 0.6 * 16384 * 10_000 * 4
