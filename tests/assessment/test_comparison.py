import copy
import json

import pytest
import torch
from scipy import stats

from rcmodel.assessment import compare, stress


@pytest.fixture(scope="module")
def reports(linear_model, skip_except, tmp_path_factory):
    """Two runs on random images, which have no near-duplicates, with different seeds. The second has fewer images."""
    images = torch.randint(256, (200, 3, 8, 8), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    logits = linear_model(images / 255).detach()
    first, second = copy.deepcopy(linear_model), copy.deepcopy(linear_model)
    first[1].bias.data = -logits.mean(0)
    second[1].bias.data = -logits.mean(0) + 0.2 * torch.linspace(-1, 1, 10) * logits.std(0)
    labels = first(images / 255).argmax(1)
    labels[:30] = second(images[:30] / 255).argmax(1)
    names, directory = [linear_model.classes[label] for label in labels], tmp_path_factory.mktemp("compared")
    for seed, (model, count) in enumerate([(first, 200), (second, 150)]):
        options = {"seed": seed, "corruptions": ["contrast"], "skip": skip_except("corruptions")}
        stress(model, (images[:count], names[:count]), directory / str(seed), **options)
    correct = [model(images[:150] / 255).argmax(1) == labels[:150] for model in (first, second)]
    return directory / "0", directory / "1", correct


def test_accuracy_is_paired_by_image(reports):
    first, second, (first_correct, second_correct) = reports
    comparison = compare(first, second / "results.json")
    row = comparison.rows[0]
    gained, lost = int((second_correct & ~first_correct).sum()), int((first_correct & ~second_correct).sum())
    assert comparison.paired_image_count == row.difference.count == 150 and "200 and 150" in comparison.notes[0]
    assert row.difference.value == pytest.approx((gained - lost) / 150) and gained and lost
    assert row.p_value == pytest.approx(stats.binomtest(gained, gained + lost).pvalue)
    assert comparison.rows[-1].name == "accuracy under contrast" and comparison.rows[-1].difference.count == 150
    reverse = compare(second, first).rows[0]
    assert (reverse.difference.high, reverse.p_value) == pytest.approx((-row.difference.low, row.p_value))


def test_report_does_not_differ_from_itself(cli, full_report):
    rows = json.loads(cli("compare", full_report[0], full_report[0] / "report.html", "--json").out)["rows"]
    assert all(row["first"] == row["second"] for row in rows) and rows[-1]["name"] == "R in repeated"
    assert {(row["difference"]["value"], row["p_value"]) for row in rows if row["difference"]} == {(0, 1)}


def test_missing_report_is_named(cli, reports, tmp_path):
    outcome = cli("compare", reports[0], tmp_path)
    assert outcome.status == 1 and f"{tmp_path / 'results.json'} does not exist" in outcome.err
