"""`nearest_prototype` at the sizes where the CPU prunes with int8 bounds, against SciPy in float64."""

import _rckernels
import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

import rckernels


def create_points(kind, row_count=270, width=130, class_count=1001):
    generator = torch.Generator().manual_seed(0)
    z, prototypes = (torch.randn(count, width, generator=generator) for count in (row_count, class_count))
    if kind == "near ties":  # pairs that int8 cannot tell apart
        prototypes[500:1000] = prototypes[:500] + 1e-3 * prototypes[500:1000]
    elif kind == "duplicates":
        prototypes[500:1000] = prototypes[:500]
        z[:100] = prototypes[300:400]
    elif kind == "far from the origin":
        z, prototypes = z + 1000, prototypes + 1000
    elif kind == "two tight clusters":  # the bounds exclude too little, so the float search runs
        z[::2], prototypes[::2] = z[::2] + 5, prototypes[::2] + 5
    elif kind == "mixed norms":
        z, prototypes = (
            z * torch.logspace(-2, 1, row_count)[:, None],
            prototypes * torch.logspace(1, -2, class_count)[:, None],
        )
    elif kind == "tiny":
        z, prototypes = z * 1e-17, prototypes * 1e-17
    return z, prototypes


@pytest.fixture(params=_rckernels.instruction_sets()[1:], autouse=True)
def instruction_set(request):
    _rckernels.use_instruction_set(request.param)
    yield
    _rckernels.use_instruction_set(_rckernels.instruction_sets()[-1])


@pytest.mark.parametrize(
    "kind", ["random", "near ties", "duplicates", "far from the origin", "two tight clusters", "mixed norms", "tiny"]
)
def test_finds_exact_nearest(kind):
    z, prototypes = create_points(kind)
    expected = cdist(z, prototypes, "sqeuclidean")
    distances, indices = rckernels.nearest_prototype(z, prototypes)
    np.testing.assert_allclose(distances, expected.min(1), rtol=2e-6)
    np.testing.assert_allclose(expected[np.arange(len(z)), indices], expected.min(1), rtol=2e-6)
    assert kind != "duplicates" or indices.tolist() == expected.argmin(1).tolist()


def test_nan_is_nearest():
    z, prototypes = create_points("random")
    z[7, 3] = torch.nan
    assert rckernels.nearest_prototype(z, prototypes)[0].isnan().nonzero().tolist() == [[7]]
    prototypes[900, 5] = torch.nan
    assert set(rckernels.nearest_prototype(z, prototypes)[1][8:].tolist()) == {900}
