"""What is particular to the C++ back end: threads, the bound on memory, and what it needs to import."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import rckernels
from rckernels.head import cpu, definition


def compute_results(inputs, implementation=rckernels):
    values = (
        implementation.prototype_loss(*inputs),
        implementation.membership(*inputs[:3], relu=True),
        implementation.soft_confusion(*inputs),
    )
    return [x for value in values for x in (value, *torch.autograd.grad(value.square().sum(), inputs[:3]))]


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("keep_bytes", [0, cpu.KEEP_BYTES])
@pytest.mark.parametrize("shape", [(1100, 70, 20), (130, 260, 300)], ids=str)
def test_any_number_of_threads_gives_the_same_bits(make_batch, threads, monkeypatch, shape, keep_bytes):
    monkeypatch.setattr(cpu, "KEEP_BYTES", keep_bytes)
    inputs = make_batch(*shape, torch.float32)
    threads(1)
    expected = compute_results(inputs)
    for count in (2, 5):
        threads(count)
        assert all(map(torch.equal, compute_results(inputs), expected))


@pytest.mark.parametrize("rows", [257, 600])
def test_distances_too_large_to_keep_are_computed_again(make_batch, monkeypatch, rows):
    monkeypatch.setattr(cpu, "KEEP_BYTES", 0)
    inputs = make_batch(rows, 70, 20)
    torch.testing.assert_close(compute_results(inputs), compute_results(inputs, definition), rtol=1e-9, atol=1e-9)


def test_python_threads_do_not_share_scratch_memory(make_batch):
    batches = [make_batch(500, 70, 60, torch.float32, seed=seed) for seed in range(6)]
    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(compute_results, batches))
    torch.testing.assert_close(together, [compute_results(inputs) for inputs in batches], rtol=0, atol=0)


def test_tiny_probabilities_leave_no_denormal_to_slow_later_work(make_batch):
    inputs = make_batch(256, 16, 8, torch.float32)
    for scale in (300.0, 1000.0, 3000.0):
        loss = rckernels.prototype_loss(*inputs, rckernels.LossWeights(0.0, 0.0, 0.0, 0.0, 1.0), scale)
        size = torch.autograd.grad(loss, inputs[0])[0].abs()
        assert size[size > 0].min() > torch.finfo(torch.float32).tiny


def test_head_needs_only_torch_and_numpy(python):
    script = """
import sys, torch
before = set(sys.modules)
import rckernels
z = torch.rand(4, 3, requires_grad=True)
rckernels.prototype_loss(z, torch.rand(2, 3), torch.ones(2), torch.tensor([0, 1, 0, 1])).backward()
new = set(sys.modules) - before
print(*{name.split(".")[0] for name in new} - sys.stdlib_module_names, *new & {"torch._dynamo"})
"""
    assert set(python("-c", script).split()) <= {"rckernels", "_rckernels", "torch", "numpy"}


@pytest.mark.parametrize("freed", range(4))
def test_tensor_whose_memory_was_freed_is_refused(make_batch, freed):
    inputs = make_batch(6, 4, 3)
    inputs[freed].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="no memory"):
        rckernels.soft_confusion(*inputs) if freed == 3 else rckernels.membership(*inputs[:3])
