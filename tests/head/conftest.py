"""One suite for every back end: a test that takes `device` or `batch` runs on each of them.

TRITON_INTERPRET=1 pytest tests/head -k interpreter    # the Triton kernels on CPU tensors
pytest tests/head -m gpu                               # the Triton kernels on CUDA
"""

import os
from functools import partial

import _rckernels
import pytest
import torch

INTERPRETER = ["interpreter"] if os.environ.get("TRITON_INTERPRET") == "1" else []
BACKENDS = [*_rckernels.instruction_sets(), "torch", *INTERPRETER, pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(params=BACKENDS)
def backend(request, monkeypatch):
    """The name of the back end that serves `device` during this test."""
    from rckernels.head import dispatch

    name, sets = request.param, _rckernels.instruction_sets()
    if name in sets:
        _rckernels.use_instruction_set(name)
    elif name != "cuda":
        module = pytest.importorskip(f"rckernels.head.{'torch_backend' if name == 'torch' else 'triton'}")
        monkeypatch.setattr(dispatch, "CPU", module)
    yield name
    _rckernels.use_instruction_set(sets[-1])


@pytest.fixture
def device(backend):
    return torch.device("cuda" if backend == "cuda" else "cpu")


def _make_batch(rows, width, classes, dtype=torch.float64, device="cpu", seed=0):
    draw = partial(torch.rand, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    prototypes, target = draw(classes, width), (draw(rows) * classes).long()
    fraction = draw(rows, 1).square()
    z = (1 - fraction) * prototypes[target] + fraction * draw(rows, width)
    radii = 0.05 + 0.3 * draw(classes)
    target[3::7] = -100
    return *(x.to(device, dtype).requires_grad_() for x in (z, prototypes, radii)), target.to(device)


@pytest.fixture(scope="session")
def make_batch():
    """(z, prototypes, radii, target), with rows inside and outside the containers, and some of them unlabeled."""
    return _make_batch


@pytest.fixture
def batch(device):
    """`make_batch` on the back end's device."""
    return partial(_make_batch, device=device)
