import _rckernels
import pytest


@pytest.fixture(params=_rckernels.instruction_sets(), autouse=True, scope="module")
def instruction_set(request):
    _rckernels.use_instruction_set(request.param)
    yield request.param
    _rckernels.use_instruction_set(_rckernels.instruction_sets()[-1])
