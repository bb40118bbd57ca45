import json
import sys

import pytest
from PIL import Image

import rcmodel
from rcmodel.assessment import search
from rcmodel.training import PRESETS


def test_search_maximises_the_objective(cli, write_digits, small_sizes, tmp_path, monkeypatch):
    pytest.importorskip("optuna")
    monkeypatch.setattr(search, "get_short_sizes", lambda _: small_sizes)
    data = write_digits(tmp_path / "data", range(300))
    options = "--backbone", "tiny", "--no-flips", "--epochs", 2, "--trials", 3, "--scenario", "exchange", "--eta", 0.8
    options += "--hierarchy", "folders"
    outcome = cli("tune", data, "-o", tmp_path / "out", *options, "--device", "cpu", "--json")
    assert outcome.status == 0, outcome.err
    results = json.loads(outcome.out)
    objectives = [0.8 * row["criterion"] + 0.2 * row["resilience"] for row in results["candidates"]]
    assert len(set(objectives)) == 3 and results["best"]["objective"] == pytest.approx(max(objectives))
    assert (
        results["candidates"][0]["features"] == 128
        and search.Candidate(**results["candidates"][0]).settings["loss"] == PRESETS["default"]
    )
    assert results == json.loads((tmp_path / "out" / "tuning.json").read_text())
    assert Image.open(tmp_path / "out" / "trade-off.png").width > 500

    best, keywords_passed = search.Candidate(**results["candidates"][0]), {}
    monkeypatch.setattr(rcmodel.training, "train", lambda *_, **keywords: keywords_passed.update(keywords))
    exec(best.recipe, {"DATA": None, "MODEL": None})
    assert keywords_passed == best.settings


def test_missing_optuna_is_named(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    outcome = cli("tune", tmp_path)
    assert outcome.status == 1 and "pip install '.[tune]'" in outcome.err
