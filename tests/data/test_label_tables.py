import os

import pytest

from rcmodel.data.label_tables import read_label_table, write_label_table
from rcmodel.errors import InputError


@pytest.fixture
def read_pairs(tmp_path):
    """Create empty `files` and a table with `text`, in which "|" is a newline, and return its relative pairs."""

    def read(text, *files):
        for name in files:
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).touch()
        (tmp_path / "labels.csv").write_text(text.replace("|", "\n"), encoding="utf-8")
        return [
            (os.path.relpath(path, tmp_path), label) for path, label in read_label_table(tmp_path / "labels.csv")[0]
        ]

    return read


@pytest.mark.parametrize("header", ["id,label", "Image_ID,Class", "filename,category"])
@pytest.mark.parametrize("directory", ["", "train/"])
def test_ids_match_files_of_any_suffix(read_pairs, header, directory):
    files = [directory + name for name in ("007.png", "v1.2.JPG", "c.tif")]
    pairs = read_pairs(f"{header}|007,scratch|v1.2,sound|c.tif,sound", *files, f"{directory}007.xml", "test/9.png")
    assert pairs == list(zip(files, ["scratch", "sound", "sound"], strict=True))


def test_path_column_has_precedence_over_id(read_pairs):
    assert read_pairs("id,path,label|1,a.png,cat", "1.png", "a.png") == [("a.png", "cat")]


def test_label_named_like_a_column_is_not_a_header(read_pairs):
    assert read_pairs("a.png,hammer|b.png,file") == [("a.png", "hammer"), ("b.png", "file")]


def test_missing_file_is_not_replaced_from_another_directory(read_pairs):
    assert read_pairs("path,label|a.png,cat|b.png,dog", "a.png", "masks/b.png") == [("a.png", "cat"), ("b.png", "dog")]


def test_quoted_comma_and_repeated_header_are_read(read_pairs):
    pairs = read_pairs('path,label|a.png,"scratch, deep"|path,label|b.png,"scratch, light"')
    assert pairs == [("a.png", "scratch, deep"), ("b.png", "scratch, light")]


def test_spelling_variants_are_one_class_and_are_logged(read_pairs, caplog):
    labels = [
        "no defect",
        "no defect",
        "no defect.",
        "No  Defect",
        "\uff4e\uff4f defect",
        "1.0",
        "10",
        "A+",
        "A-",
        "a",
        "A",
    ]
    pairs = read_pairs("path,label|" + "|".join(f"{index}.png,{label}" for index, label in enumerate(labels)))
    assert [label for _, label in pairs] == ["no defect"] * 5 + labels[5:]
    assert "'no defect.' as 'no defect'" in caplog.text


@pytest.mark.parametrize(
    ("text", "files", "message"),
    [
        ("id,label|a,x|b,y", ["a.png", "b.png", "b.jpg"], "row 3: 'b' matches 'b.jpg', 'b.png'"),
        ("id,label|a,x|b,y", ["a.png"], "row 3: 'b' matches no image file"),
        ("id,label|a,x", ["train/a.png", "test/a.png"], r"match images in '.*test', '.*train'"),
        ("path,label|a.png,scratch, deep|b.png,scratch, light|c.png,ok", [], "row 2 has more cells than the header"),
        ("path,label,|a.png,ok,|b.png,scratch, light", [], "row 3 has more cells than the header"),
        ("a.png,ok|b.png,scratch, light", [], "needs a header row .*; row 2 has 'b.png', 'scratch', 'light'"),
        ("name,kind|a.png,ok", [], "needs a header row .*; row 1 has 'name', 'kind'"),
        ("path,label", [], "lists no image"),
    ],
)
def test_ambiguous_tables_name_the_cause(read_pairs, text, files, message):
    with pytest.raises(InputError, match=message):
        read_pairs(text, *files)


@pytest.mark.parametrize("name", [b"caf\xe9 100%.png", b"a%20b.png", b"=x.png"])
def test_written_file_names_round_trip(tmp_path, name):
    (image := tmp_path / os.fsdecode(name)).touch()
    write_label_table(table := tmp_path / "queries.csv", [(str(image), "=cat", 0.5, 0)])
    table.write_text(table.read_text("utf-8").replace(",,,", ",'=cat,,"), "utf-8")
    ((path, label),), _ = read_label_table(table, partly_filled=True)
    assert (os.path.samefile(path, image), label) == (True, "=cat")


def test_cluster_label_fills_empty_rows_of_its_cluster_only(tmp_path):
    lines = []
    for name, clusters in (("first", [0, 1, 0, 0]), ("second", [0])):
        rows = [(str(tmp_path / f"{name}{row}.png"), "cat", 0.5, cluster) for row, cluster in enumerate(clusters)]
        write_label_table(table := tmp_path / f"{name}.csv", rows)
        lines += table.read_text("utf-8-sig").splitlines()
    lines[2] += "dog"
    lines[3] = lines[3].replace(".png,", ".png,fox")
    table.write_text("\n".join(lines))
    expected = [("first0.png", "dog"), ("first2.png", "dog"), ("first3.png", "fox")]
    assert [(path.rpartition("/")[2], label) for path, label in read_label_table(table, True)[0]] == expected
    lines[1] += "wolf"
    table.write_text("\n".join(lines))
    with pytest.raises(InputError, match=r"row 3: .* 'wolf' and 'dog'"):
        read_label_table(table, True)
