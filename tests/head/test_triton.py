"""The Triton back end with no GPU: run in the interpreter, and compiled for an H100."""

import functools
import os
import re
import subprocess

import numpy as np
import pytest
import torch

import rckernels
from rckernels.head import dispatch

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") == "1", reason="already in the interpreter")

# The interpreter is slow, so this is a part of the shared suite: each op in both precisions, and each kind of input.
SHARED = [
    "test_values_and_gradients and 67",
    "test_shannon_criterion and (float32 or float64)",
    "test_half_and_mixed_dtypes and bf16",
    "test_strides and sliced",
    "test_nan_in_gives_nan_out and index1",
    "test_without_autograd and no_grad",
    "test_bad_label and prototype_loss",
    "test_non_positive_radius and prototype_loss",
    "test_features_far_from_origin and False and 32",
    "test_class_weights_match_definition and not 140",
    "test_nearest_prototype_matches_differences and 200",
]


def test_kernels_match_the_definition_in_the_interpreter(python):
    if triton.__version__.startswith("3.6."):
        pytest.skip("the interpreter of Triton 3.6 cannot loop to a run-time bound under NumPy 2.4")
    chosen = f"test_triton_kernels or (interpreter and ({' or '.join(f'({case})' for case in SHARED)}))"
    files = [f"tests/head/test_{name}.py" for name in ("ops", "checks", "triton_kernels")]
    environment = {**os.environ, "TRITON_INTERPRET": "1", "PYTEST_ADDOPTS": ""}
    report = python("-m", "pytest", "-v", *files, "-k", chosen, env=environment)
    for case in [*SHARED, "test_every_tiling"]:
        assert re.search(rf"{case.split()[0]}.* PASSED", report), case


@pytest.fixture
def launched(monkeypatch):
    """The kernels that the ops launch, which are recorded and not run."""
    import rckernels.head.triton as backend
    from rckernels.head.triton.launch import Kernel

    kernels = {}
    monkeypatch.setattr(dispatch, "CPU", backend)
    monkeypatch.setattr(Kernel, "__call__", lambda self, *_: kernels.setdefault(self))
    return kernels


def assert_compiles_for_sm90(kernels, directory):
    """Return the PTX of them all."""
    assert kernels
    code = ""
    for kernel in kernels:
        binary = kernel.compile(triton.backends.compiler.GPUTarget("cuda", 90, 32))
        (directory / "kernel.cubin").write_bytes(binary.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", directory / "kernel.cubin"]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        assert re.search(r"STACK:(\d+)", usage)[1] == "0", f"{binary.name} spills with {kernel.constants}"
        assert binary.metadata.shared <= 227 * 1024
        assert "tf32" not in binary.asm["ptx"]
        assert not re.search(r"(atom|red)\.\S*\.b?f\d", binary.asm["ptx"]), "float atomics add in varying order"
        code += binary.asm["ptx"]
    return code


def create_zeros(rows, width, classes, dtype=torch.float32):
    shapes = (rows, width), (classes, width), (classes,)
    floats = (torch.zeros(shape, dtype=dtype, requires_grad=True) for shape in shapes)
    return *floats, torch.zeros(rows, dtype=torch.int64)


@pytest.mark.parametrize(
    ("shape", "is_autocast"),
    [((128, 64, 10), False), ((4096, 256, 1000), False), ((4096, 256, 1000), True), ((65536, 128, 16), True)],
    ids=str,
)
def test_loss_compiles_without_spills(launched, tmp_path, shape, is_autocast):
    with torch.autocast("cpu", torch.bfloat16, enabled=is_autocast):
        rckernels.prototype_loss(*create_zeros(*shape)).backward()
    assert ("wgmma" in assert_compiles_for_sm90(launched, tmp_path)) == (shape[0] > 128)


def test_other_ops_compile_without_spills(launched, tmp_path, monkeypatch):
    z, prototypes, radii, target = create_zeros(128, 64, 10, torch.bfloat16)
    rckernels.squared_distance(z.double(), prototypes)
    # No kernel runs here, so the indices are uninitialised.
    monkeypatch.setattr("rckernels.head.definition.compute_distance_to", lambda z, *_: z[:, 0].clone())
    rckernels.nearest_prototype(z, prototypes)
    rckernels.membership(z, prototypes, radii, relu=True).sum().backward()
    rckernels.shannon_criterion(rckernels.soft_confusion(z, prototypes, radii, target)).sum().backward()
    assert_compiles_for_sm90(launched, tmp_path)


@pytest.mark.parametrize(("capability", "kilobytes"), [((8, 9), 99), ((9, 0), 227), ((10, 0), 227)], ids=str)
def test_tiles_chosen_for_a_device_fit_its_shared_memory(monkeypatch, capability, kilobytes):
    from rckernels.head.triton import plan

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(plan, "get_error_buffer", lambda _: None)
    dtypes = plan.Signature(*(torch.float32,) * 4, None, False)
    planned = plan.get_plan.__wrapped__(plan.LOSS, (4096, 256), 1000, dtypes, torch.device("cuda", 0), True, True, True)
    target = triton.backends.compiler.GPUTarget("cuda", 10 * capability[0] + capability[1], 32)
    assert planned._multiply.compile(target).metadata.shared <= kilobytes * 1024


@pytest.mark.parametrize("flag", [np.True_, 2])
def test_any_true_value_reaches_the_launcher_as_a_bool(launched, monkeypatch, flag):
    """The launcher takes only integers, and the kernel reads only their lowest bit."""
    from rckernels.head.triton.launch import Kernel

    scalars = []
    monkeypatch.setattr(Kernel, "__call__", lambda _self, _programs, _tensors, *rest: scalars.append(rest))
    rckernels.information_loss(*create_zeros(4, 8, 2), straight_through=flag)
    assert scalars[-1][0].straight_through is True
    rckernels.shannon_criterion(torch.ones(4, 2, requires_grad=True), flag).sum().backward()
    assert scalars[-1][-1] is True


def test_small_shapes_take_one_launch_and_share_binaries(launched):
    for shape in [(128, 64, 10), (1, 40, 1), (33, 48, 16)]:
        rckernels.prototype_loss(*create_zeros(*shape))
    assert len(launched) == 1


def test_missing_c_compiler_is_reported_once(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(dispatch, "_probe_triton", functools.cache(dispatch._probe_triton.__wrapped__))
    with pytest.warns(RuntimeWarning, match="no C compiler") as caught:
        assert [dispatch.is_triton_usable(), dispatch.is_triton_usable()] == [False, False]
    assert len(caught) == 1


def test_shape_past_the_limit_is_refused(launched):
    z = prototypes = torch.zeros(()).expand(1, 2**31)
    with pytest.raises(ValueError, match="too large for one call"):
        rckernels.squared_distance(z, prototypes)
