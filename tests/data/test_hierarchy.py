import pytest

from rcmodel import InputError
from rcmodel.data import Hierarchy


def test_yaml_names_stay_text_at_any_depth(tmp_path):
    (tmp_path / "h.yaml").write_text("a:\n  b: [no, 007]\n  c:\n    - 1.10\n    - d: [Cat, unused]\nother:\n")
    hierarchy = Hierarchy.from_classes(["007", "1.10", "cat", "no", "other"], tmp_path / "h.yaml")
    assert hierarchy.branches[2] == ("a", "c", "d", "cat")
    assert hierarchy.ancestors == [[0, 1, 2, 3, 4], [0, 1, 2, 3, 4], [0, 1, 1, 0, 2], [0, 0, 0, 0, 1]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: [cat]", "does not list 'dog'"),
        ("a: [cat, dog]\nb: [cat]", "twice"),
        ("a: [cat]\na: [dog]", "twice"),
        ("- cat\n- dog", "must map"),
        ("a: [cat, dog", "not a valid"),
        ("a: " + "[" * 5000, "not a valid"),
        ("a: " + "{b: " * 40 + "cat" + "}" * 40, "nested more"),
    ],
    ids=lambda text: text[:20],
)
def test_invalid_hierarchy_error_names_the_cause(tmp_path, text, message):
    (tmp_path / "h.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        Hierarchy.from_classes(["cat", "dog"], tmp_path / "h.yaml")


@pytest.mark.parametrize("leaf", ["{}", "[]", "''", "cat", "[{}]"])
@pytest.mark.parametrize("template", ["[{0}, {0}, {0}, {0}]", "{{a: {0}, b: {0}, c: {0}, d: {0}}}"])
def test_nested_aliases_are_refused_without_expansion(tmp_path, leaf, template):
    levels = "".join(f", &n{depth + 1} " + template.format(f"*n{depth}") for depth in range(25))
    (tmp_path / "h.yaml").write_text(f"root: [&n0 {leaf}{levels}]")  # 4 ** 25 leaves
    with pytest.raises(InputError, match="twice"):
        Hierarchy.from_classes(["cat", "dog"], tmp_path / "h.yaml")


def test_oversized_file_is_refused_before_parsing(tmp_path):
    (tmp_path / "h.yaml").write_text("#" * (5 << 20))
    with pytest.raises(InputError, match="5,242,880 bytes"):
        Hierarchy.from_classes(["cat"], tmp_path / "h.yaml")


def test_50_000_classes_are_matched_in_any_letter_case():
    classes = [f"Class{index}" for index in range(50_000)]
    hierarchy = Hierarchy.from_classes(classes, {"all": [name.lower() for name in classes]})
    assert hierarchy.indices([name.upper() for name in classes]) == list(range(50_000))
