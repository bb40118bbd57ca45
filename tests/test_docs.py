"""Every Python example in the docs and in examples/ runs, offline, in an empty directory."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
import typer

from rcmodel.cli import app

ROOT = Path(__file__).parent.parent
PAGES = sorted([ROOT / "README.md", *(ROOT / "docs").glob("*.md")])


def find_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if find_code_blocks(page, "python")], ids=lambda page: page.name
)
def test_page_python_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for block in find_code_blocks(page, "python"):
        exec(compile(block, str(page), "exec"), names)


@pytest.mark.parametrize("script", sorted((ROOT / "examples").glob("*.py")), ids=lambda script: script.name)
def test_example_runs(script, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", [script.name])
    runpy.run_path(str(script), run_name="__main__")
    assert capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_links_and_commands_are_real(page):
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target
    commands = typer.main.get_command(app).commands
    for line in "".join(find_code_blocks(page, "(?:sh|bash|shell)")).replace("\\\n", " ").splitlines():
        if line.startswith("rcmodel ") and not line.startswith("rcmodel --"):
            _, name, *arguments = shlex.split(line.partition(" > ")[0], comments=True)
            commands[name].make_context(name, arguments)
