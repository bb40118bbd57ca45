import unicodedata

import pytest
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset

from rcmodel import InputError
from rcmodel.data import Hierarchy, fit_pixel_format, list_images, open_samples


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def read_labels(*arguments, **options):
    return [label for _, label in open_samples(*arguments, **options).pairs]


def test_system_files_and_link_cycles_are_ignored(tmp_path):
    system_files = ".DS_Store", "cat/._a.jpg", "cat/Thumbs.db", "__MACOSX/cat/a.jpg", ".ipynb_checkpoints/a.png"
    create_files(tmp_path, "cat/a.JPG", "cat/day 2/b.jpeg", unicodedata.normalize("NFD", "été/c.Tiff"), *system_files)
    (tmp_path / "cat" / "loop").symlink_to(tmp_path)
    assert read_labels(tmp_path) == ["cat", "cat", "été"]


def test_current_directory_is_valid_data(tmp_path, monkeypatch):
    monkeypatch.chdir(create_files(tmp_path, "cat/a.jpg", "dog/b.jpg"))
    assert read_labels(".") == ["cat", "dog"]


def test_directory_of_splits_is_refused_without_split_argument(tmp_path):
    with pytest.raises(InputError, match="splits"):
        open_samples(create_files(tmp_path, "train/cat/a.jpg", "test/cat/a.jpg"))


def test_nested_directories_are_a_hierarchy_only_on_request(tmp_path):
    create_files(tmp_path, "bolt/good/a.png", "bolt/bent/a.png", "nut/good/a.png", "washer/a.png")
    assert read_labels(tmp_path) == ["bolt", "bolt", "nut", "washer"]
    hierarchy = Hierarchy.from_directories(read_labels(tmp_path, nested=True))
    assert hierarchy.classes == ["bent", "bolt/good", "nut/good", "washer"]
    assert read_labels(tmp_path, known=hierarchy) == hierarchy.classes


@pytest.mark.parametrize(
    "text",
    [
        "path,label\na.png,cat\nx/b.png,dog\nc.png,cat\n",
        "\ufeffMy images;\r\n\r\n Label ;PATH\r\ncat;a.png\r\n;\r\ndog;x\\b.png\r\nCat ;c.png\r\n",
        "a.png\tcat\nx/b.png\tdog\nc.png\tcat\n",
    ],
)
def test_csv_variants_give_same_samples(tmp_path, text):
    (tmp_path / "data.csv").write_text(text)
    expected = [
        (str(tmp_path / name), label) for name, label in (("a.png", "cat"), ("x/b.png", "dog"), ("c.png", "cat"))
    ]
    assert open_samples(tmp_path / "data.csv").pairs == expected


def test_an_empty_label_names_its_row(tmp_path):
    (tmp_path / "data.csv").write_text("path,label\na.png,cat\n\nb.png,\n")
    with pytest.raises(InputError, match="row 4"):
        open_samples(tmp_path / "data.csv")


def test_a_subset_keeps_its_datasets_class_names():
    dataset = TensorDataset(torch.rand(3, 3, 4, 4), torch.tensor([1, 0, 1]))
    dataset.classes = ["cat", "dog"]
    assert read_labels(Subset(dataset, [0, 1])) == ["dog", "cat"]


@pytest.mark.parametrize("names", [("train", "valid", "test"), ("Training", "Val", "Testing")])
def test_export_is_read_as_its_splits(tmp_path, names):
    create_files(tmp_path, "README.txt", *(f"{name}/{label}/a.jpg" for name in names for label in ("cat", "dog")))
    training = open_samples(tmp_path, split="train")
    for name, samples in zip(names, (training, training.validation, open_samples(tmp_path, split="test")), strict=True):
        assert samples.pairs == [(str(tmp_path / name / label / "a.jpg"), label) for label in ("cat", "dog")]


def test_scoring_falls_back_to_validation_split_but_never_to_training_split(tmp_path):
    create_files(tmp_path, "train/cat/a.jpg")
    with pytest.raises(InputError, match="no test split"):
        open_samples(tmp_path, split="test")
    assert read_labels(create_files(tmp_path, "valid/dog/a.jpg"), split="test") == ["dog"]


@pytest.mark.parametrize("classes", [["bus", "train"], ["invalid", "valid"], ["test", "valid"]])
def test_classes_named_like_splits_are_classes(tmp_path, classes):
    assert read_labels(create_files(tmp_path, *(f"{name}/a.jpg" for name in classes)), split="train") == classes


def test_detection_export_is_refused(tmp_path):
    create_files(tmp_path, "train/images/a.jpg", "train/labels/a.txt", "valid/images/b.jpg")
    with pytest.raises(InputError, match="object detection"):
        open_samples(tmp_path, split="train")


def test_skipped_files_are_counted_by_suffix(tmp_path, log_messages):
    create_files(tmp_path, *(f"cat/{name}" for name in ("a.heic", "b.AVIF", "c.DNG", "d.dng", "e", "Thumbs.db")))
    assert len(read_labels(tmp_path)) == len(list(list_images(tmp_path))) == 2
    assert [message.rpartition(": ")[2] for message in log_messages] == ["2 .dng, 1 without a suffix."] * 2


def test_directory_without_images_names_the_suffixes_it_has(tmp_path):
    with pytest.raises(InputError, match=r"only 1 \.dcm"):
        open_samples(create_files(tmp_path, "cat/a.dcm"))


@pytest.mark.parametrize("variant", ["deep scratch.", "Deep_Scratch", "deep  scratch,", "deep-scratch"])
def test_rare_variant_of_a_class_name_is_refused(tmp_path, variant):
    create_files(tmp_path, "deep scratch/a.jpg", "deep scratch/b.jpg", f"{variant}/c.jpg")
    with pytest.raises(InputError, match=f"'deep scratch' .* '{variant}'"):
        open_samples(tmp_path)


def test_signs_and_decimal_points_distinguish_classes(tmp_path):
    classes = sorted(["A+", "A-", "C", "C++", "1.5", "15", "-1", "1"])
    assert read_labels(create_files(tmp_path, *(f"{name}/a.jpg" for name in classes))) == classes


def test_likely_misspelling_is_logged(tmp_path, log_messages):
    open_samples(create_files(tmp_path, "scratch/a.jpg", "scratch/b.jpg", "scrach/c.jpg"))
    assert "misspelling of 'scratch'" in log_messages[0]


@pytest.mark.parametrize("batch_size", [None, 1, 4])
def test_data_loader_gives_the_samples_of_its_sampler(batch_size):
    dataset = TensorDataset(torch.rand(50, 3, 4, 4), torch.arange(50) % 2)
    dataset.classes = ["cat", "dog"]
    samples = open_samples(DataLoader(dataset, batch_size, sampler=range(3, 50)))
    fit_pixel_format(samples)  # must not consume a sample
    images, labels = zip(*samples.pairs, strict=True)
    assert torch.equal(torch.stack(images), dataset.tensors[0][3:]) and labels[:2] == ("dog", "cat")


def test_negative_label_does_not_select_the_last_class():
    dataset = TensorDataset(torch.rand(1, 3, 4, 4), torch.tensor([-1]))
    dataset.classes = ["cat", "dog"]
    with pytest.raises(InputError, match="got -1"):
        read_labels(dataset)
