import errno
import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from rcmodel import InputError
from rcmodel.io import files
from rcmodel.io.files import atomic_path, check_writable, replace_files_together


def write_text(path, text):
    with atomic_path(path) as partial_path:
        partial_path.write_text(text)


def read_directory(directory):
    return {path.name: path.read_text() for path in directory.iterdir()}


@pytest.fixture
def path(tmp_path):
    write_text(tmp_path / "model", "old")
    return tmp_path / "model"


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666])
def test_overwriting_preserves_mode_and_partial_file_is_private(path, mode):
    path.chmod(mode)
    with atomic_path(path) as partial_path:
        partial_path.write_text("new")
        assert not partial_path.stat().st_mode & 0o077
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == ("new", mode)


def test_new_file_has_the_default_mode(path):
    path.with_name("reference").touch()
    assert path.stat().st_mode == path.with_name("reference").stat().st_mode


def test_read_only_file_and_named_pipe_are_not_replaced(path):
    path.chmod(0o444)
    with pytest.raises(InputError, match="model is read-only"):
        write_text(path, "new")
    assert path.read_text() == "old"
    os.mkfifo(path.with_name("pipe"))
    with pytest.raises(InputError, match="not a regular file"):
        write_text(path.with_name("pipe"), "new")


@pytest.mark.parametrize("create_link", [Path.symlink_to, Path.hardlink_to])
def test_link_to_an_input_is_refused(path, create_link):
    create_link(path.with_name("link"), path)
    with pytest.raises(InputError, match="also an input"):
        check_writable(path.with_name("link"), inputs=[None, path])


def test_failed_write_names_the_file_and_replaces_neither_of_a_pair(path):
    with pytest.raises(OSError, match=r"No space.*/replay'"), replace_files_together():
        write_text(path, "new")
        with atomic_path(path.with_name("replay")):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    assert read_directory(path.parent) == {"model": "old"}


def test_interrupt_between_renames_is_deferred_until_both_are_done(path, monkeypatch):
    rename = Path.replace
    monkeypatch.setattr(Path, "replace", lambda *paths: (rename(*paths), signal.raise_signal(signal.SIGINT)))
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores SIGINT
    try:
        with pytest.raises(KeyboardInterrupt), replace_files_together():
            write_text(path, "new")
            write_text(path.with_name("replay"), "new")
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert read_directory(path.parent) == {"model": "new", "replay": "new"}


def test_file_is_synced_before_rename_and_directory_after(path, monkeypatch):
    syncs = []
    monkeypatch.setattr(
        os, "fsync", lambda file: syncs.append((stat.S_ISDIR(os.fstat(file).st_mode), path.read_text()))
    )
    write_text(path, "new")
    assert syncs == [(False, "old"), (True, "new")]


def test_partial_file_is_removed_only_after_its_process_is_killed(tmp_path, monkeypatch, pytestconfig):
    monkeypatch.setattr(files, "SCAN_INTERVAL_FACTOR", 0)
    (tmp_path / ".partial-notes.txt").touch()
    code = "import sys, rcmodel.io.files as f\nwith f.atomic_path(sys.argv[1]) as path: input(f'{path}\\n')"
    command = [sys.executable, "-c", code, tmp_path / "checkpoint"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, cwd=pytestconfig.rootpath, **pipes) as process:
        partial_path = Path(process.stdout.readline().strip())
        write_text(tmp_path / "model", "first")
        assert partial_path.is_file()
        process.kill()
    write_text(tmp_path / "model", "second")
    assert read_directory(tmp_path) == {"model": "second", ".partial-notes.txt": ""}
