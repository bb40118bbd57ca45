import _rckernels
import pytest


@pytest.fixture(
    params=[
        "cpu",
        "cpu without kernels",
        pytest.param("cuda", marks=pytest.mark.gpu),
        pytest.param("cuda without kernels", marks=pytest.mark.gpu),
    ]
)
def device(request, monkeypatch):
    """Each device, through the extension's kernels and through the route that a build without them takes."""
    if request.param == "cuda" and not _rckernels.has_cuda:
        pytest.skip("built without nvcc")
    if "without" in request.param:
        monkeypatch.setattr("rckernels.bits.memory.NATIVE_DEVICES", ())
    return request.param.split()[0]
