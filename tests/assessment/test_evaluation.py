import math
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics

import rcmodel
from rcmodel.assessment.metrics import auroc, criterion

SCORES = st.lists(st.integers(0, 5), min_size=1, max_size=30)


@given(SCORES, SCORES)
def test_auroc_agrees_with_scikit_learn(known, unknown):
    expected = metrics.roc_auc_score([1] * len(known) + [0] * len(unknown), known + unknown)
    assert auroc(torch.tensor(known).float(), torch.tensor(unknown).float()) == pytest.approx(expected)


def test_criterion_equals_capacity_of_symmetric_channel():
    truth, answer = torch.tensor([0] * 10 + [1] * 10), torch.tensor([0] * 9 + [1] * 10 + [0])
    assert criterion(truth, answer, 5) == pytest.approx(1 + 0.1 * math.log2(0.1) + 0.9 * math.log2(0.9), abs=1e-4)


def test_figures_agree_with_the_predictions(digit_model, digits):
    model = rcmodel.load(digit_model)
    model.set_rejection(0.2)
    rows = [row for row in range(1300, 1797) if digits[1][row] != "eight"]  # the first class in the model's order
    images, names = digits[0][rows], [digits[1][row] for row in rows]
    noise = torch.rand(50, 1, 8, 8, generator=torch.Generator().manual_seed(0))
    result = rcmodel.evaluate(model, (images, [name.upper() for name in names]), unknown=noise)
    answers = rcmodel.predict(model, images)
    nearest = [answer.nearest for answer in answers]
    assert result.accuracy == pytest.approx(metrics.accuracy_score(names, nearest))
    assert result.confusion == metrics.confusion_matrix(names, nearest, labels=model.classes).tolist()
    assert list(result.recall) == model.classes[1:]
    assert result.rejected * len(rows) == pytest.approx(sum(answer.level != 0 for answer in answers))
    answered = [(answer.label, name) for answer, name in zip(answers, names, strict=True) if answer.level == 0]
    assert result.answered_wrong == pytest.approx(1 - metrics.accuracy_score(*zip(*answered, strict=True)))
    assert result.answered_recall["one"] == pytest.approx(answered.count(("one", "one")) / names.count("one"))
    assert result.intervals.answered_wrong.count == len(answered)
    confidence = [answer.confidence for answer in answers + rcmodel.predict(model, noise)]
    assert result.auroc == pytest.approx(metrics.roc_auc_score([1] * len(rows) + [0] * 50, confidence))
    top = {name: branch[0] for branch in model.hierarchy.branches for name in branch}
    wrong = sum(a.label is not None and top[a.label] != top[name] for a, name in zip(answers, names, strict=True))
    assert result.levels[2].silently_wrong * len(rows) == pytest.approx(wrong)
    assert result.levels[2].rejected * len(rows) == pytest.approx(sum(answer.label is None for answer in answers))


def test_attack_increases_accepted_wrong(digit_model, digits):
    model, data = rcmodel.load(digit_model), (digits[0][1300:], digits[1][1300:])
    attacked = rcmodel.evaluate(model, data, attack=partial(rcmodel.attacks.pgd, epsilon=0.3, seed=0), limit=40)
    assert attacked.images == 40 and attacked.accepted_wrong > 0.5 > 5 * rcmodel.evaluate(model, data).accepted_wrong


def test_duplicates_count_once_in_intervals(digit_model, digits):
    model, images, names = rcmodel.load(digit_model), digits[0][1300:1400], digits[1][1300:1400]
    repeated = rcmodel.evaluate(model, (images.repeat(4, 1, 1, 1), names * 4)).intervals.accuracy
    assert repeated.count == 400 and repeated.group_count <= 100
    independent = stats.binomtest(round(100 * repeated.value), 100).proportion_ci()
    assert repeated.low <= independent.low and repeated.high >= independent.high
