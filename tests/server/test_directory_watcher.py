import io
import sys
from pathlib import Path

import pytest
from PIL import Image

from rcmodel.server import directory_watcher


@pytest.fixture
def camera_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(directory_watcher, "POLL_INTERVAL", 0.02)
    monkeypatch.setattr(directory_watcher, "SETTLE_TIME", 0.05)
    (directory := tmp_path / "camera" / "day 1").mkdir(parents=True)
    return directory


def list_names(rows):
    return [Path(row["path"]).name for row in rows]


@pytest.mark.skipif(sys.platform != "linux", reason="needs file leases")
def test_each_file_is_answered_once_and_only_when_complete(open_server, camera_directory, digit_files, wait_until):
    rows, (content, name) = [], digit_files[1]
    options = {"state": camera_directory.parent.with_name("state"), "watch": camera_directory.parent}
    Image.open(io.BytesIO(content)).save(bitmap := io.BytesIO(), "BMP")
    with open_server(**options, on_result=rows.append), (camera_directory / "preallocated.bmp").open("wb") as file:
        file.write(bitmap.getvalue()[:-48] + bytes(48))  # decodes, although most of its pixels are missing
        file.flush()
        (camera_directory / "stalled.png").write_bytes(content[:60])
        for file_name in (".hidden.png", "upload.png.part", "complete.PNG"):
            (camera_directory / file_name).write_bytes(content)
        wait_until(lambda: rows)
        assert list_names(rows) == ["complete.PNG"]
        file.seek(0)
        file.write(bitmap.getvalue())
        file.close()
        (camera_directory / "stalled.png").write_bytes(content)
        wait_until(lambda: len(rows) == 3)
    (camera_directory / "offline.png").write_bytes(content)
    with open_server(**options, on_result=rows.append):
        wait_until(lambda: len(rows) >= 4)
    assert sorted(list_names(rows)) == ["complete.PNG", "offline.png", "preallocated.bmp", "stalled.png"]
    assert {row["nearest"] for row in rows} == {name}


def test_unreadable_file_and_missing_directory_are_reported(create_server, camera_directory, wait_until, monkeypatch):
    monkeypatch.setattr(directory_watcher, "ERROR_TIMEOUT", 0.2)
    rows = []
    client = create_server(watch=camera_directory, on_result=rows.append, max_upload=1)
    (camera_directory / "a.png").write_bytes(b"text")
    (camera_directory / "b.png").write_bytes(bytes((1 << 20) + 1))
    wait_until(lambda: len(rows) == 2)
    errors = dict(zip(list_names(rows), (row["error"] for row in rows), strict=True))
    assert "not an image" in errors["a.png"] and "max_upload=1" in errors["b.png"]
    assert sum(row["unreadable"] for row in client.get_json("/rates")) == 2
    camera_directory.rename(camera_directory.with_name("moved"))
    assert "Watching the directory" in wait_until(lambda: client.get_json("/status")["problems"])
