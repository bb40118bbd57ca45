import pytest
import torch
from torch.utils.data import IterableDataset, TensorDataset

import rcmodel
from rcmodel.assessment.adapters.softmax_baseline import train_softmax_baseline
from rcmodel.model import Backbone
from rcmodel.training import Augmentation, Step, TrainSettings, checkpoint
from rcmodel.training.plan import choose_sizes

FAST_SETTINGS = {"backbone": "tiny", "flips": False, "epochs": 2, "device": "cpu"}


@pytest.fixture
def small_dataset(digits):
    return digits[0][:150], digits[1][:150]


def have_same_weights(one, other):
    return all(map(torch.equal, one.state_dict().values(), other.state_dict().values()))


def test_accuracy_matches_softmax_baseline(digit_model, digits):
    baseline = train_softmax_baseline((digits[0][:1300], digits[1][:1300]), **FAST_SETTINGS | {"epochs": 6})
    answers = [baseline.classes[k] for k in baseline(digits[0][1300:] / 255).argmax(1)]
    baseline_accuracy = sum(map(str.__eq__, answers, digits[1][1300:])) / len(answers)
    ours = rcmodel.evaluate(rcmodel.load(digit_model), (digits[0][1300:], digits[1][1300:])).accuracy
    assert ours > max(0.93, baseline_accuracy - 0.02)


def test_short_training_has_usable_batch_norm_statistics(small_dataset):
    assert rcmodel.evaluate(rcmodel.train(small_dataset, **FAST_SETTINGS | {"epochs": 3}), small_dataset).accuracy > 0.5


def test_seed_reproduces_weights_and_preserves_global_rng_state(small_dataset):
    before = torch.get_rng_state()
    first, second, other = (rcmodel.train(small_dataset, seed=seed, **FAST_SETTINGS) for seed in (1, 1, 2))
    assert have_same_weights(first, second) and not have_same_weights(first, other)
    assert torch.equal(before, torch.get_rng_state())


def test_interrupted_run_resumes_to_same_weights(small_dataset, tmp_path, monkeypatch):
    original = rcmodel.train(small_dataset, **FAST_SETTINGS)
    monkeypatch.setattr(checkpoint, "MIN_SAVE_INTERVAL", 0)
    monkeypatch.setattr(checkpoint, "SAVE_INTERVAL_FACTOR", 0)
    step, calls = Step.__call__, []

    def count_and_interrupt(*arguments):
        calls.append(None)
        if len(calls) == 10:
            raise KeyboardInterrupt
        return step(*arguments)

    monkeypatch.setattr(Step, "__call__", count_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        rcmodel.train(small_dataset, tmp_path / "m", **FAST_SETTINGS)
    assert have_same_weights(rcmodel.train(small_dataset, tmp_path / "m", **FAST_SETTINGS), original)
    assert len(calls) == 2 * 7 + 1  # only the interrupted step runs twice
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m", "m.replay"]


def test_directories_tensors_and_datasets_give_same_model(digits, write_digits, tmp_path):
    images, numbers = digits[0][:60], torch.arange(60) % 12

    class Stream(IterableDataset):
        def __iter__(self):
            return zip(images, numbers, strict=True)

    models = [
        rcmodel.train(data, **FAST_SETTINGS)
        for data in ((images / 255, numbers), TensorDataset(images, numbers), Stream())
    ]
    assert have_same_weights(*models[:2]) and have_same_weights(*models[1:])
    assert models[0].classes == [str(number) for number in range(12)]
    assert rcmodel.train(write_digits(tmp_path, range(20)), **FAST_SETTINGS).classes == sorted(set(digits[1]))


def test_replay_parts_are_disjoint_and_correctly_labeled(digit_model, digits):
    model = rcmodel.load(digit_model)
    names = {image.numpy().tobytes(): name for image, name in zip(*digits, strict=True)}
    parts = []
    for part in (model.replay.memory, model.replay.diagnostic):
        keys = [image[:1].numpy().tobytes() for image in part.pixels]
        assert [names[key] for key in keys] == [model.classes[label] for label in part.labels]
        parts.append(set(keys))
    assert not parts[0] & parts[1]


def test_paper_preset_learns_hierarchy_and_keeps_learned_radii(digits, digit_groups):
    data = digits[0][:900], digits[1][:900]
    model = rcmodel.train(data, hierarchy=digit_groups, preset="paper", **FAST_SETTINGS | {"epochs": 12})
    assert model.rejection is None and len(model.replay.diagnostic.labels) == 128
    evaluation = rcmodel.evaluate(model, (digits[0][900:1100], digits[1][900:1100]))
    assert evaluation.accuracy > 0.8 and evaluation.rejected < 0.5


def test_single_group_level_adds_no_loss_term(small_dataset):
    plain, grouped = (
        rcmodel.train(small_dataset, hierarchy=h, **FAST_SETTINGS)
        for h in (None, {"all": sorted(set(small_dataset[1]))})
    )
    assert have_same_weights(plain.encoder, grouped.encoder)


def test_adversarial_training_withstands_pgd(digit_model, digits):
    hardened = rcmodel.train((digits[0][:1300], digits[1][:1300]), adversarial=0.1, **FAST_SETTINGS | {"epochs": 6})
    images, labels = digits[0][1300:1500] / 255, hardened.hierarchy.indices(digits[1][1300:1500])
    options = {"epsilon": 0.1, "aim_accepted": False, "seed": 0}
    robust_accuracy = [
        rcmodel.attacks.pgd(m, images, labels, **options).accuracy for m in (rcmodel.load(digit_model), hardened)
    ]
    assert robust_accuracy[1] > robust_accuracy[0] + 0.15


def test_augmentation_can_be_switched_off():
    images, generator = torch.rand(64, 3, 16, 20), torch.Generator().manual_seed(0)
    assert torch.equal(Augmentation(flips=False, shift=0)(images, generator), images)
    flipped = Augmentation(shift=0)(images, generator)
    mirrored = [
        torch.equal(new, old.flip(2)) for new, old in zip(flipped, images, strict=True) if not torch.equal(new, old)
    ]
    assert all(mirrored) and 16 < len(mirrored) < 48


@pytest.mark.parametrize(
    ("image_size", "source_size", "input_size"),
    [((32, 32), (32, 32), (96, 96)), ((300, 300), (224, 224), (224, 224)), ((1000, 4000), (128, 448), (128, 448))],
)
def test_fine_tuning_sizes_follow_image_size(image_size, source_size, input_size):
    assert choose_sizes([image_size], Backbone("any", torch.nn.Identity(), True), TrainSettings()) == (
        source_size,
        input_size,
    )


@pytest.mark.gpu
def test_gpu_training_is_reproducible_and_loads_on_cpu(digits, digit_groups, tmp_path):
    options = FAST_SETTINGS | {"device": "cuda", "epochs": 6, "hierarchy": digit_groups}
    first, second = (rcmodel.train((digits[0][:1300], digits[1][:1300]), tmp_path / "m", **options) for _ in range(2))
    assert have_same_weights(first, second)
    for model in (first, rcmodel.load(tmp_path / "m")):
        assert rcmodel.evaluate(model, (digits[0][1300:], digits[1][1300:])).accuracy > 0.93
