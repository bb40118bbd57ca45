import json
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rcmodel.io.json_conversion import convert_fields_to_json, convert_to_json, format_json

SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text("aé")


@dataclass
class Result:
    values: object

    def to_json(self):
        return {"version": 1, **convert_fields_to_json(self)}


@given(st.recursive(SCALARS, lambda items: st.tuples(items) | st.dictionaries(st.text("aé") | st.integers(), items)))
def test_conversion_matches_round_trip_through_json(value):
    assert convert_to_json(value) == json.loads(json.dumps(value))


def test_arrays_paths_and_results_become_strict_json():
    value = [Result(np.array([1, np.nan])), torch.tensor([torch.inf]), np.int8(3), np.float64(0.5), Path("a")]
    assert format_json(value) == '[{"version": 1, "values": [1.0, null]}, [null], 3, 0.5, "a"]'
    assert convert_to_json(np.float32("inf"), allow_nan=True) == math.inf


def test_unsupported_type_is_named():
    with pytest.raises(TypeError, match="set"):
        format_json({1})
