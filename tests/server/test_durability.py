import io
import resource
import shutil
import signal
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import rcmodel
from rcmodel.errors import InputError
from rcmodel.server.database import Database


def read_labels(client):
    return {row["id"]: row["given_label"] for row in client.get_json("/labels", count=10_000)}


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_acknowledged_state_survives_full_disk_and_sigkill(
    spawn_server, create_server, digit_model, digit_files, swapped_files, wait_until, tmp_path
):
    process, client = spawn_server(digit_model, "--state", tmp_path / "state", "--no-fine-tune")
    expected = dict(zip(client.label_files(swapped_files), (label for _, label in swapped_files), strict=True))
    wait_until(lambda: client.get_json("/status")["version"] == 1)
    with pytest.raises(InputError, match="in use by another server"):
        create_server()
    first_id, second_id = (row["id"] for row in client.predict_files(content for content, _ in digit_files[-2:]))

    # A file size limit of one byte makes every write fail, as on a full disk.
    limits = resource.prlimit(process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (1, limits[1]))
    assert client.post("/labels", json=[{"id": first_id, "label": "refused"}]).status_code == 507
    (row,) = client.predict_files([digit_files[1][0]])
    assert (row["id"], row["nearest"]) == (None, digit_files[1][1])
    assert "Storing images" in client.get_json("/status")["problems"]
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, limits)

    updates = client.get_json("/updates")
    client.post("/labels", json=[{"id": second_id, "label": "last"}]).raise_for_status()
    process.send_signal(signal.SIGKILL)
    process.wait()
    client = create_server()
    assert read_labels(client) == expected | {second_id: "last"}
    assert (client.get_json("/status")["label_count"], client.get_json("/updates")) == (301, updates)
    buffer = client.server.role.runtime._controller.labeled
    wait_until(lambda: any(sample.label == "last" for sample in buffer.get_samples()))
    assert buffer.next_sequence_number == 301  # each label reached the runtime exactly once
    assert client.post("/labels", json=[{"id": first_id, "label": "one"}]).status_code == 200


def test_failed_checkpoint_keeps_previous_one(open_server, tmp_path, monkeypatch):
    def write_partially(path):
        path.write_bytes(b"truncated")
        raise OSError(28, "No space left on device")

    with open_server(tmp_path) as client:
        classes = client.get_json("/status")["classes"]
        monkeypatch.setattr(client.server.role.runtime, "save", write_partially)
        assert client.post("/updates/merge", json={"old": "one", "into": "uno"}).status_code == 507
        assert "No space" in client.get_json("/status")["problems"]["Saving the model"]
    assert [path.name for path in (tmp_path / "published").glob("model-?.safetensors")] == ["model-0.safetensors"]
    assert len(list(tmp_path.glob("checkpoint-*"))) == 1
    with open_server(tmp_path) as client:
        assert client.get_json("/status")["classes"] == classes


def test_budget_evicts_only_unlabeled_images(create_server):
    client, rng = create_server(disk_budget=1), np.random.default_rng(0)

    def predict_noise():
        Image.fromarray(rng.integers(256, size=(200, 200, 3), dtype=np.uint8)).save(buffer := io.BytesIO(), "BMP")
        return client.predict_files([buffer.getvalue()])[0]["id"]

    def post_label(image_id):
        return client.post("/labels", json=[{"id": image_id, "label": "one"}])

    post_label(labeled_id := predict_noise()).raise_for_status()
    ids = [predict_noise() for _ in range(12)]
    assert [client.get(f"/images/{i}").status_code for i in (labeled_id, ids[0], ids[-1])] == [200, 404, 200]
    responses = [post_label(predict_noise()) for _ in range(6)]
    assert [response.status_code for response in responses] == [200] * 5 + [507]
    assert "--disk-budget" in responses[-1].json()["error"]
    status = client.get_json("/status")
    assert (status["label_count"], status["disk_used_bytes"] <= 1 << 20) == (6, True)


def test_state_of_another_model_or_without_database_is_refused(open_server, create_server, digit_model, tmp_path):
    with open_server(tmp_path / "state"):
        pass
    (model := rcmodel.load(digit_model)).set_rejection(0.2)
    rcmodel.save(model, tmp_path / "other.safetensors")
    with pytest.raises(InputError, match="another model"):
        create_server(model=tmp_path / "other.safetensors")
    (tmp_path / "state" / "state.sqlite").unlink()
    with pytest.raises(InputError, match=r"state\.sqlite is missing"):
        create_server()
    assert list((tmp_path / "state").glob("checkpoint-*"))


def test_flipped_bit_is_repaired_and_logged(client, digit_files, wait_until):
    expected = client.predict_files([digit_files[1][0]])[0]
    weight = next(client.server.role.runtime.serving.head.parameters())
    weight.data.view(-1).view(torch.int32)[0] ^= 1 << 30
    assert client.predict_files([digit_files[1][0]])[0]["confidence"] == expected["confidence"]
    assert wait_until(lambda: client.get_json("/updates")["events"])[0]["kind"] == "fault"


def test_stored_schema_version_1_opens(tmp_path):
    path = shutil.copy(Path(__file__).with_name("schema-1.sqlite"), tmp_path)
    with closing(Database(path, 1 << 20)) as database:
        assert [(row["id"], row["given_label"]) for row in database.list_recent_images(9)] == [
            ("b", None),
            ("a", "rust"),
        ]
        assert database.get_image("a") == ("file", b"image")
        assert database.read_label_log(0, 9) == [(1, True, ("a", "rust", "defect"))]
        assert database.get_checkpoint() == ("checkpoint-0123456789abcdef.safetensors", 1, "digest")
        assert database.get_version(3)["classes"] == ["good", "rust"]
        assert [event["message"] for event in database.list_events(9)] == ["Refitted the head."]
        assert database.get_watched_files() == {b"a.png": "5 1"}
        database._connection.execute("PRAGMA user_version = 1000")
    with pytest.raises(InputError, match="upgrade rckernels"):
        Database(path, 1 << 20)
