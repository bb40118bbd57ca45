"""Tables of image paths and labels, which users fill in with a spreadsheet."""

import os
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import chain
from pathlib import Path
from urllib.parse import quote, unquote
from zlib import crc32

from rcmodel.data.class_names import clean_name, fold_name, format_name_list
from rcmodel.data.images import SUFFIXES
from rcmodel.errors import InputError
from rcmodel.io.files import PathLike
from rcmodel.io.table_writers import escape_formula, write_csv
from rcmodel.io.tables import Row, read_table
from rcmodel.progress import log

# The accepted header names of each column, in order of precedence.
COLUMN_NAMES = {
    "path": (
        "path", "filepath", "file_path", "image_path", "filename", "file_name", "file name", "file", "image",
        "image_name", "image_id", "id",
    ),
    "label": ("label", "class", "category"),
}  # fmt: skip
TRAILING_PUNCTUATION = ".,;:\N{IDEOGRAPHIC FULL STOP} "


def read_label_table(table: Path, partly_filled: bool = False) -> tuple[list[tuple[str, str]], dict[str, str]]:
    """Return the (image path, label) pairs of `table`, and the group of each label that has one.

    Pass `partly_filled=True` for a table from `write_label_table`. Then `group` is read, and a row with no label takes
    the `cluster_label` of any row of its `cluster`, or else is skipped.
    """
    optional_names = {name: (name,) for name in ("group", "cluster", "cluster_label")} if partly_filled else {}
    column_indices, rows = _read_columns(table, COLUMN_NAMES | optional_names)
    records = {
        row_number: {name: cells[index] for name, index in column_indices.items() if index < len(cells)}
        for row_number, cells in rows
    }
    paths: dict[int, str] = {}  # by row number
    labels, groups, cluster_labels = [], dict[str, str](), _collect_cluster_labels(table, records)
    for row_number, row in records.items():
        path, label, group = row.get("path"), clean_name(row.get("label", "")), row.get("group")
        label = label or cluster_labels.get(row.get("cluster", ""), "")
        if partly_filled and not label:
            continue
        if not (path and label):
            empty_column = "label" if path else "path"
            raise InputError(f"{table}, row {row_number}: the {empty_column} is empty; fill it in or delete the row")
        if partly_filled and escape_formula(label[1:]) == label:  # copied from the column 'nearest'
            label = label[1:]
        if group and fold_name(groups.setdefault(label, group)) != fold_name(group):
            raise InputError(f"{table}, row {row_number}: '{label}' is in both '{groups[label]}' and '{group}'")
        paths[row_number] = path.replace("\\", "/")
        labels.append(label)
    if not (labels or partly_filled):
        raise InputError(f"{table} lists no image under its header")
    if not partly_filled:  # otherwise the model's class names determine the spelling
        spellings = _find_common_spellings(labels)
        labels = [spellings[label] for label in labels]
    return list(zip(_resolve_paths(table, paths), labels, strict=True)), groups


def write_label_table(table: PathLike, rows: Iterable[tuple[str, str, float, int]]) -> None:
    """Write a table with empty labels, from each image's path, nearest class, membership and cluster index."""
    directory, cluster_names = Path(table).resolve().parent, dict[int, str]()
    records = [["path", "label", "group", "nearest", "membership", "cluster", "cluster_label"]]
    for path, nearest, membership, cluster in sorted(rows, key=lambda row: row[3]):
        # With the prefix "./" a path is never a formula, and needs no apostrophe.
        relative_path = os.path.join(os.curdir, os.path.relpath(Path(path).resolve(), directory))
        if not relative_path.isprintable():  # bytes that are not UTF-8 would not survive a spreadsheet
            relative_path = quote(os.fsencode(relative_path))
        # The checksum keeps the clusters of concatenated tables apart, and the letter keeps the name from being a date.
        name = cluster_names.setdefault(cluster, f"c{len(cluster_names) + 1}-{crc32(relative_path.encode()):08x}")
        records.append([relative_path, "", "", nearest, f"{membership:.2f}", name, ""])
    write_csv(table, records)


def _collect_cluster_labels(table: Path, records: dict[int, dict[str, str]]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for row_number, row in records.items():
        if not (label := clean_name(row.get("cluster_label", ""))):
            continue
        if not (cluster := row.get("cluster")):
            raise InputError(f"{table}, row {row_number}: cluster_label is '{label}', but the cluster is empty")
        if fold_name(labels.setdefault(cluster, label)) != fold_name(label):
            raise InputError(
                f"{table}, row {row_number}: the cluster {cluster} has the cluster_label '{labels[cluster]}' and "
                f"'{label}'; keep one, and put the exceptions in the column 'label'"
            )
    return labels


def _read_columns(path: Path, column_names: dict[str, tuple[str, ...]]) -> tuple[dict[str, int], Iterable[Row]]:
    """Return the index of each column of `column_names` that the table has, and its data rows."""
    table = read_table(path, chain.from_iterable(column_names.values()))
    column_indices = {
        column: table.column_indices[matches[0]]
        for column, names in column_names.items()
        if (matches := [name for name in names if name in table.column_indices])
    }
    if {"path", "label"} <= column_indices.keys():  # concatenated files repeat the header
        return column_indices, (row for row in table.body if row[1] != table.header[1])
    table = read_table(path, ())
    row_number, header = table.header
    if _has_image_suffix(header[0]) and not any(header[2:]):
        return {"path": 0, "label": 1}, chain([table.header], table.body)
    raise InputError(
        f"{path} needs a header row with the columns 'path' (or 'id') and 'label'; "
        f"row {row_number} has {format_name_list(cell[:40] for cell in header if cell)}"
    )


def _has_image_suffix(path: str) -> bool:
    return os.path.splitext(path)[1].lower() in SUFFIXES


def _resolve_paths(table: Path, paths: dict[int, str]) -> list[str]:
    """Return the image file of each path or id in `paths`, whose keys are row numbers.

    All are relative to one directory: the table's, or else the only subdirectory that contains any of them.
    """

    @cache
    def index_images(directory: str) -> dict[str, list[str]]:
        names_by_stem: dict[str, list[str]] = {}
        for name in sorted(filter(_has_image_suffix, os.listdir(directory))) if os.path.isdir(directory) else ():
            names_by_stem.setdefault(clean_name(os.path.splitext(name)[0]), []).append(name)
        return names_by_stem

    def find_files(root: PathLike, path: str) -> list[str]:
        for spelling in dict.fromkeys([path, unquote(path, errors="surrogateescape")]):
            if os.path.isfile(file := os.path.join(root, spelling)):
                return [file]
        directory, stem = os.path.split(os.path.join(root, path))
        return [os.path.join(directory, name) for name in index_images(directory).get(clean_name(stem), ())]

    def contains_images(root: Path) -> bool:
        return any(find_files(root, path) for path in sample_paths)

    sample_paths, root = list(paths.values())[:: 1 + len(paths) // 100], table.parent
    if not contains_images(root):
        roots = [path for path in sorted(root.glob("[!.]*/")) if os.access(path, os.R_OK) and contains_images(path)]
        if len(roots) > 1:
            raise InputError(
                f"the rows of {table} match images in {format_name_list(roots)}; move it into the right directory"
            )
        root = roots[0] if roots else root
    files = []
    for row_number, path in paths.items():
        matches = find_files(root, path)
        if len(matches) > 1:
            names = format_name_list(map(os.path.basename, matches))
            raise InputError(f"{table}, row {row_number}: '{path}' matches {names}; add the suffix of one of them")
        if not (matches or _has_image_suffix(path)):
            raise InputError(f"{table}, row {row_number}: '{path}' matches no image file in {root.resolve()}")
        files.append(matches[0] if matches else os.path.join(root, path))  # the image reader reports a missing file
    return files


def _find_common_spellings(labels: Sequence[str]) -> dict[str, str]:
    """Map each label to the most frequent one that differs only in letter case, width, spacing or trailing punctuation.

    Single letters keep their case, since 'a' and 'A' may be different classes.
    """
    spellings_by_key: dict[str, str] = {}
    spellings = {}
    for label, _ in Counter(labels).most_common():
        key = " ".join(unicodedata.normalize("NFKC", label).split()).rstrip(TRAILING_PUNCTUATION) or label
        spellings[label] = spellings_by_key.setdefault(fold_name(key) if len(key) > 1 else key, label)
        if spellings[label] != label:
            log.warning("Reading the label '%s' as '%s'.", label, spellings[label])
    return spellings
