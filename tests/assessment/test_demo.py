import json
import re

from rcmodel.assessment import demo


def test_demo_output_matches_measured_accuracy(cli, small_sizes, tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "SIZES", small_sizes)
    outcome = cli("demo", "-o", tmp_path)
    assert outcome.status == 0, outcome.err
    lines = outcome.out.splitlines()
    figures = "\n".join(line for line in lines if not line.lstrip().startswith(">") and "lowest" not in line)
    intact, damaged, repaired, *changes, accuracy, _ = map(float, re.findall(r"([\d.]+)%", figures))
    assert damaged < 30 and 95 < intact == repaired
    assert changes[0] == 0 and changes[1] > 70 and changes[2] < 85 < 93 < changes[3]
    events = "\n".join(line for line in lines if line.lstrip().startswith(">"))
    assert all(f"'{name}'" in events for name in ("nine", "one", "seven"))
    assert str(tmp_path / "report.html") in outcome.out and (tmp_path / "report.html").exists()
    results = json.loads((tmp_path / "results.json").read_text())
    assert len(results["scenarios"]) == len(results["corruptions"]) == 9
    assert round(100 * results["accuracy"], 1) == accuracy
    assert "Dropped" not in outcome.out and len(lines) <= 35
    for scenario, line in zip(results["scenarios"], (line for line in lines if "lowest" in line), strict=True):
        assert scenario["title"] in line and ("not recovered" in line) == (scenario["status"] != "pass")
