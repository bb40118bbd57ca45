import pytest
import torch

from rcmodel.data import ImageStore, duplicates, find_duplicate_groups, split_held_out


@pytest.mark.parametrize("seed", range(3))
def test_exposures_of_one_part_stay_in_one_split(seed):
    generator = torch.Generator().manual_seed(seed)
    layout = torch.rand(1, 1, 24, 24, generator=generator)
    parts = 0.7 * layout + 0.3 * torch.rand(60, 1, 24, 24, generator=generator)
    exposures = torch.cat(
        [parts * gain + 0.01 * torch.rand(parts.shape, generator=generator) for gain in (0.5, 0.7, 0.9)]
    )
    labels = torch.arange(180) % 2
    training, held_out = split_held_out(
        ImageStore(((exposure, "") for exposure in exposures), (24, 24)), labels, 0.15, generator
    )
    assert 24 <= len(held_out) <= 33
    assert not set((training % 60).tolist()) & set((held_out % 60).tolist())


def test_large_duplicate_group_is_not_held_out():
    generator = torch.Generator().manual_seed(0)
    images = torch.rand(1000, 1, 12, 12, generator=generator)
    images[:120] = 0.9 * images[0] + 0.1 * images[:120]
    store = ImageStore(((image, "") for image in images), (12, 12))
    _, held_out = split_held_out(store, torch.zeros(1000, dtype=torch.int64), 0.1, generator)
    assert len(held_out) == 100 and held_out.min() >= 120


def test_a_class_of_identical_images_is_still_split():
    store = ImageStore([(torch.zeros(1, 4, 4), "")] * 20 + [(torch.eye(4)[None], "")] * 20, (4, 4))
    labels = torch.arange(40) // 20
    _, held_out = split_held_out(store, labels, 0.15, torch.Generator().manual_seed(0))
    assert labels[held_out].bincount().tolist() == [3, 3]


@pytest.mark.parametrize("chunk_element_count", [100, 1 << 22])
def test_duplicate_groups_are_the_exposures_of_each_part(monkeypatch, chunk_element_count):
    monkeypatch.setattr(duplicates, "CHUNK_ELEMENT_COUNT", chunk_element_count)
    parts = torch.rand(40, 3, 24, 24, generator=torch.Generator().manual_seed(0))
    pixels = torch.cat([parts * gain for gain in (120, 180, 240)]).byte()
    part_indices = torch.arange(120) % 40
    groups = find_duplicate_groups(pixels, part_indices % 2)
    assert torch.equal(groups[:, None] == groups, part_indices[:, None] == part_indices) and groups.max() == 39


def test_uniform_class_is_not_one_duplicate_group():
    pixels = torch.cat([torch.eye(12).expand(20, 3, 12, 12), torch.eye(12).flip(0).expand(20, 3, 12, 12)]).byte()
    assert len(find_duplicate_groups(pixels, torch.arange(40) // 20).unique()) == 40
