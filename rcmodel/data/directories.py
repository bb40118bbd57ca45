"""Image files in directories, and the classes and splits that the directory names give."""

import os
from collections import Counter, defaultdict
from functools import cache
from pathlib import Path

from rcmodel.data.class_names import clean_name, format_name_list
from rcmodel.data.decoding import SUFFIXES
from rcmodel.data.hierarchy import Hierarchy
from rcmodel.errors import InputError
from rcmodel.io.files import PathLike
from rcmodel.progress import log

SYSTEM_FILE_NAMES = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "Thumbs.db", "desktop.ini")
SPLIT_NAMES = {
    "train": ("train", "training"),
    "validation": ("val", "valid", "validation", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}
SPLITS_BY_NAME = {name: split for split, names in SPLIT_NAMES.items() for name in names}

# Each file's path, with the names of the directories between the root and the file.
FileTree = dict[str, tuple[str, ...]]


def find_image_files(root: PathLike) -> FileTree:
    """Return the image files under `root` in sorted order, and log the count of other files by suffix."""

    def raise_error(error: OSError) -> None:
        raise error

    files: FileTree = {}
    skipped_counts: Counter[str] = Counter()
    for directory, subdirectories, file_names in os.walk(root, followlinks=True, onerror=raise_error):
        resolved = Path(directory).resolve()
        # A symbolic link to an ancestor would recurse without end.
        subdirectories[:] = sorted(
            name
            for name in subdirectories
            if _is_visible(name) and not resolved.is_relative_to((resolved / name).resolve())
        )
        parts = Path(directory).relative_to(root).parts
        for name in sorted(filter(_is_visible, file_names)):
            if (suffix := os.path.splitext(name)[1].lower()) in SUFFIXES:
                files[os.path.join(directory, name)] = parts
            else:
                skipped_counts[suffix or "without a suffix"] += 1
    skipped = ", ".join(f"{count:,} {suffix}" for suffix, count in skipped_counts.most_common())
    if not files:
        contents = f", only {skipped}" if skipped else ""
        raise InputError(f"{root} holds no image file{contents}; the image suffixes are {' '.join(sorted(SUFFIXES))}")
    if skipped:
        log.warning("Skipped files in %s that have no supported image suffix: %s.", root, skipped)
    return files


def find_splits(root: Path, files: FileTree) -> dict[str, tuple[Path, FileTree]]:
    """Return each split's directory and files, or an empty dict if the directories under `root` are classes."""
    trees: dict[str, FileTree] = defaultdict(dict)
    for path, parts in files.items():
        trees[parts[0] if parts else ""][path] = parts[1:]
    names = [name for name in trees if name.lower() in SPLITS_BY_NAME]
    split_keys = {SPLITS_BY_NAME[name.lower()] for name in names}
    other_names = [name for name in trees if name not in names]
    # 'train' beside 'bus', or 'valid' beside 'invalid', is a class.
    has_only_splits = not any(other_names) and all(any(trees[name].values()) for name in names)
    if not (has_only_splits or ("train" in split_keys and len(split_keys) > 1)):
        return {}
    if len(split_keys) < len(names):
        raise InputError(f"{root} has two directories for one split among {format_name_list(names)}; merge them")
    if names and (other_paths := [path for name in other_names for path in trees[name]]):
        log.warning("Skipped images that are in no split directory: %s.", format_name_list(other_paths, 3))
    return {SPLITS_BY_NAME[name.lower()]: (root / name, trees[name]) for name in names}


def label_files(root: Path, files: FileTree, nested: bool, known: Hierarchy | None) -> list[tuple[str, str]]:
    """Return each path with the class that its directories name; see `open_samples` for `nested` and `known`."""

    @cache
    def get_label(directory_names: tuple[str, ...]) -> str:
        parts = tuple(map(clean_name, directory_names))
        if nested:
            return "/".join(parts)
        return known.find_directory_class(parts) if known else parts[0]

    pairs = [(path, get_label(parts)) for path, parts in files.items() if parts]
    if not pairs:
        raise InputError(f"{root} has no subdirectory with images; put each class's images in a directory of its name")
    if {label for _, label in pairs} == {"images"} and (root / "labels").is_dir():
        raise InputError(f"{root} is an object detection export; export one directory per class instead")
    if unlabeled_paths := [path for path, parts in files.items() if not parts]:
        log.warning("Skipped images that are in no class directory: %s.", format_name_list(unlabeled_paths))
    return pairs


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in SYSTEM_FILE_NAMES
