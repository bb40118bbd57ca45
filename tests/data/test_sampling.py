from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rcmodel.data import compute_balanced_weights, sample_balanced_epoch, sample_round_robin

LABELS = st.lists(st.sampled_from([0, 0, 0, 1, 4]), max_size=40)


def test_round_robin_without_generator_keeps_order_within_each_class():
    assert sample_round_robin(list("aaabcb"), 5).tolist() == [0, 3, 4, 1, 5]


@given(LABELS, st.integers(0, 50))
def test_round_robin_counts_differ_by_one_unless_a_class_is_exhausted(labels, max_count):
    indices = sample_round_robin(torch.tensor(labels).long(), max_count, torch.Generator().manual_seed(0)).tolist()
    counts = Counter(labels[index] for index in indices)
    assert len(set(indices)) == len(indices) == min(max_count, len(labels))
    assert all(
        counts[label] in (labels.count(label), *range(max(counts.values(), default=0) - 1, 99)) for label in labels
    )


@given(LABELS.filter(len))
def test_balanced_weights_sum_to_one_per_class(labels):
    weights = compute_balanced_weights(labels)
    assert all(weights[torch.tensor(labels) == label].sum() == pytest.approx(1) for label in set(labels))


@pytest.mark.parametrize(("max_repeats", "expected"), [(100, [50, 0, 50]), (10, [80, 0, 20])])
def test_balanced_epoch_repeats_small_class_up_to_limit(max_repeats, expected):
    labels = torch.tensor([0] * 98 + [2] * 2)
    assert labels[sample_balanced_epoch(labels, max_repeats, torch.Generator())].bincount().tolist() == expected
