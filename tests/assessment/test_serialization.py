"""results.json of every format version loads with all of its values."""

import json
from pathlib import Path

import pytest
from scipy import stats

from rcmodel import InputError
from rcmodel.assessment import compare, load_results

STORED = [Path(__file__).parent / f"results-{version}" for version in (1, 2)]
# Their keys are class names or package names, or are defined by the reliability commands.
FREE_FORM_KEYS = {"recall", "before", "after", "versions", "unreadable", "fits", "forecast", "regressions"}


def flatten_values(value, path=()):
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {key: leaf for name, item in items for key, leaf in flatten_values(item, (*path, name)).items()}


def get_key_paths(document):
    paths = (tuple(key for key in path if isinstance(key, str)) for path in flatten_values(document))
    return {path for path in paths if not FREE_FORM_KEYS & set(path)}


@pytest.mark.parametrize("directory", STORED, ids=lambda path: path.name)
def test_stored_results_keep_every_value(directory):
    stored = flatten_values(json.loads((directory / "results.json").read_text()) | {"format_version": 2})
    assert stored.items() <= flatten_values(load_results(directory)).items()


def test_version_1_gains_the_headline_figures():
    results = load_results(STORED[0] / "results.json")
    assert (results["accuracy"], results["image_count"]) == (pytest.approx(26 / 30), 30)
    assert results["accuracy_interval"] == pytest.approx(list(stats.binomtest(26, 30).proportion_ci()))
    assert results["resilience"] == 0.4038461538461538 and results.keys() == load_results(STORED[1]).keys()


def test_written_keys_match_the_stored_version_2(full_report):
    written, stored = get_key_paths(load_results(full_report[0])), get_key_paths(load_results(STORED[1]))
    assert written == stored
    assert not any("criterion" in key or key == "seconds" for path in written for key in path)


def test_versions_1_and_2_can_be_compared(cli):
    comparison = compare(*STORED)
    assert comparison.paired_image_count == 0 and "nothing is paired" in comparison.notes[0]
    assert "86.7% (69.3% to 96.2%)" in cli("compare", *STORED).out


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format_version": 3}', "format version 3"),
        ("{", "damaged"),
        ("[]", "damaged"),
        ('{"format_version": 2}', "damaged"),
    ],
)
def test_unreadable_results_are_refused(text, message, tmp_path):
    (tmp_path / "results.json").write_text(text)
    with pytest.raises(InputError, match=message):
        load_results(tmp_path)
