import base64
import io
import itertools
import json
import threading

import numpy as np
import pytest
from PIL import Image

import rcmodel
from rcmodel.server import replica
from rcmodel.server.database import LabelEntry
from rcmodel.server.review import group_images


def predict_sevens(client, digit_files):
    """Return the most common nearest class of the sevens, and their version."""
    rows = client.predict_files(content for content, name in digit_files[300:400] if name == "seven")
    names = [row["nearest"] for row in rows]
    return max(names, key=names.count), rows[0]["version"]


def list_stream_labels(client):
    samples = client.server.role.runtime._controller.labeled.get_samples()
    return [sample.label for sample in samples if not sample.is_replay]


def test_invalid_labels_store_nothing(client, digit_files):
    image_id = client.predict_files([digit_files[0][0]])[0]["id"]
    label_count = client.get_json("/status")["label_count"]
    cases = [
        ({"id": "unknown", "label": "one"}, 404, "id='unknown'"),
        ({"id": image_id, "label": " "}, 422, "blank"),
        ({"id": image_id, "label": "a\nb"}, 422, "control"),
        ({"id": image_id, "label": "\ud800"}, 422, "label"),
        ({"id": image_id, "label": "x" * 201}, 422, "200 characters"),
        ({"id": image_id, "label": 3}, 422, "string"),
        ({"id": image_id}, 422, "label"),
        ({"id": image_id, "label": "new", "group": "a/" * 50}, 422, "depth"),
    ]
    for row, expected_status, expected_cause in cases:
        content = json.dumps([{"id": image_id, "label": "one"}, row])
        response = client.post("/labels", content=content, headers={"content-type": "application/json"})
        assert (response.status_code, expected_cause in response.json()["error"]) == (expected_status, True), row
    assert (
        "Content-Type" in client.post("/labels", content="[]", headers={"content-type": "text/plain"}).json()["error"]
    )
    assert client.get_json("/status")["label_count"] == label_count


def test_label_is_replaced_and_withdrawn(create_server, digit_files, wait_until):
    client = create_server()
    (image_id,) = client.label_files([(digit_files[0][0], " Two ")])
    wait_until(lambda: list_stream_labels(client) == ["two"])
    assert client.get_json("/review") == []
    for _ in range(2):
        assert client.post("/labels", json=[{"id": image_id, "label": "six"}]).json() == {"label_count": 1}
    wait_until(lambda: list_stream_labels(client) == ["six"])
    assert [(row["id"], row["given_label"]) for row in client.get_json("/labels")] == [(image_id, "six")]
    assert client.post("/labels/withdraw", json=[image_id]).json() == {"label_count": 0}
    assert wait_until(lambda: client.get_json("/review"))[0]["images"][0]["id"] == image_id
    assert list_stream_labels(client) == []


def test_two_replicas_follow_update_and_restore(
    create_server, digit_files, swapped_files, wait_until, tmp_path, monkeypatch
):
    monkeypatch.setattr(replica, "POLL_INTERVAL", 0.05)
    learner, published = create_server(), tmp_path / "state" / "published"
    replicas = [create_server(None, model=published, replica=True) for _ in range(2)]

    def assert_all_answer(expected_name, expected_version):
        for client in (learner, *replicas):
            wait_until(lambda client=client: client.get_json("/status")["version"] == expected_version)
            assert predict_sevens(client, digit_files) == (expected_name, expected_version)

    assert_all_answer("seven", 0)
    learner.label_files(swapped_files)
    assert_all_answer("one", 1)
    (tmp_path / "download.safetensors").write_bytes(learner.get("/model").content)
    (tmp_path / "download.replay.safetensors").write_bytes(learner.get("/model", params={"replay": True}).content)
    assert rcmodel.load(tmp_path / "download.safetensors").replay is not None
    assert learner.post("/updates/restore", json={"version": 7}).status_code == 409
    assert learner.post("/updates/restore", json={"version": 0}).json() == {"version": 2}
    assert_all_answer("seven", 2)
    assert len(list(published.glob("model-?.safetensors"))) == 2
    assert replicas[0].post("/labels", json=[]).status_code == 409
    assert replicas[0].predict_files([digit_files[0][0]])[0]["id"] is None
    (published / "model-9.safetensors").write_bytes(b"truncated")
    assert "model-9" in wait_until(lambda: replicas[0].get_json("/status")["problems"])["Following the learner"]
    assert predict_sevens(replicas[0], digit_files) == ("seven", 2)


def test_attack_state_reaches_answers_metrics_and_replicas(
    open_server, create_server, digit_files, wait_until, tmp_path, monkeypatch
):
    monkeypatch.setattr(replica, "POLL_INTERVAL", 0.05)
    content, published = digit_files[0][0], tmp_path / "state" / "published"
    tensor = {"name": "image", "datatype": "BYTES", "shape": [1], "data": [base64.b64encode(content).decode()]}

    def assert_state(client, expected):
        wait_until(lambda: client.get_json("/status")["is_under_attack"] == expected)
        assert client.predict_files([content])[0].get("under_attack", False) == expected
        assert f"rcmodel_under_attack {expected:.1f}" in client.get("/metrics").text
        request = {"inputs": [tensor], "outputs": [{"name": "under_attack"}]}
        assert client.post("/v2/models/rcmodel/infer", json=request).json()["outputs"][0]["data"] == [expected]

    with open_server(tmp_path / "state") as learner:
        follower = create_server(None, model=published, replica=True)
        learner.server.role.runtime.declare_attack()
        assert_state(follower, True)
    learner = create_server()
    assert_state(learner, True)
    learner.post("/attack/dismiss").raise_for_status()
    assert_state(learner, False)
    assert_state(follower, False)


@pytest.mark.parametrize(("decision", "expected"), [("approve", ("one", 1)), ("reject", ("seven", 0))])
def test_proposal_survives_restart_and_is_decided(
    open_server, digit_files, swapped_files, wait_until, tmp_path, decision, expected
):
    with open_server(tmp_path, watch_only=True) as client:
        client.label_files(swapped_files)
        proposal = wait_until(lambda: client.get_json("/status")["proposal"])
        events = client.get_json("/updates")["events"]
    recalls = {row["class"]: row for row in events[0]["details"]["recalls"]}
    assert recalls["seven"]["after"] > recalls["seven"]["before"]
    with open_server(tmp_path, watch_only=True) as client:
        assert client.get_json("/updates")["events"] == events
        assert predict_sevens(client, digit_files) == ("seven", 0)
        assert client.post(f"/updates/{decision}", json={"proposal": "another update"}).status_code == 409
        assert client.post(f"/updates/{decision}", json={"proposal": proposal}).status_code == 200
        assert predict_sevens(client, digit_files) == expected
        assert client.get_json("/status")["proposal"] is None


def test_restore_reverts_several_updates(create_server):
    client = create_server()
    classes = client.get_json("/status")["classes"]
    for old, into in (("one", "uno"), ("two", "due")):
        client.post("/updates/merge", json={"old": old, "into": into}).raise_for_status()
    assert {"uno", "due"} <= set(client.get_json("/status")["classes"])
    assert [row["version"] for row in client.get_json("/updates")["kept_versions"]] == [1, 0]
    client.post("/updates/restore", json={"version": 0}).raise_for_status()
    assert client.get_json("/status")["classes"] == classes


def test_status_explains_why_a_label_is_no_class_yet(create_server, digit_files, wait_until):
    client, rng = create_server(watch_only=True), np.random.default_rng(0)

    def label_and_get_pending(contents):
        client.label_files([(content, "noise") for content in contents])
        wait_until(lambda: not client.get_json("/status")["unchecked_label_count"])
        (pending,) = client.get_json("/status")["pending_classes"]
        return tuple(pending[key] for key in ("image_count", "distinct_count", "required_count", "reason"))

    def encode_png(pixels):
        Image.fromarray(pixels.astype(np.uint8)).save(buffer := io.BytesIO(), "PNG")
        return buffer.getvalue()

    scenes = rng.integers(200, size=(6, 8, 8))
    assert label_and_get_pending(encode_png(scenes[0] + brightness) for brightness in range(6)) == (6, 1, 5, "too_few")
    label_and_get_pending(map(encode_png, scenes[1:]))
    client.post("/updates/reject", json={"proposal": client.get_json("/status")["proposal"]}).raise_for_status()
    assert client.get_json("/status")["pending_classes"][0]["reason"] == "refused"
    assert label_and_get_pending([encode_png(scenes[0] + 9)]) == (12, 6, 12, "refused")


def test_round_runs_while_labels_arrive_faster_than_they_are_applied(create_server, digit_files, monkeypatch):
    client, has_updated = create_server(), threading.Event()
    learner, labels = client.server.role, itertools.cycle(["one", "two"])
    (row,) = client.predict_files([digit_files[0][0]])

    def add_next_label(*_):
        learner.database.add_labels([LabelEntry(row["id"], next(labels))])
        monkeypatch.setattr(learner.runtime, "update", has_updated.set)
        return []

    monkeypatch.setattr(learner.runtime, "label", add_next_label)
    client.post("/labels", json=[{"id": row["id"], "label": "six"}]).raise_for_status()
    is_updated = has_updated.wait(60)
    monkeypatch.undo()
    assert is_updated


def test_groups_follow_clusters_and_propose_their_majority():
    rows = [(0, "cat"), (1, "dog"), (0, "cat"), (0, "dog"), (2, "dog"), (3, "cat"), (3, "dog"), *[(4, None)] * 13]
    images = [
        {"id": index, "nearest": name or "cat", "reason": "ambiguous" if name else "unfamiliar"}
        for index, (_, name) in enumerate(rows)
    ]
    groups = group_images(images, [cluster for cluster, _ in rows])
    assert [
        (group["proposal"], group["is_similar"], [image["id"] for image in group["images"]]) for group in groups
    ] == [
        ("cat", True, [0, 2, 3]),
        ("dog", False, [1, 4]),
        (None, True, [5, 6]),
        (None, True, list(range(7, 19))),
        (None, True, [19]),
    ]


@pytest.mark.parametrize("is_frozen", [False, True])
def test_review_proposes_the_current_versions_answer(
    create_server, digit_model, digits, digit_files, tmp_path, is_frozen
):
    if is_frozen:
        data = zip(
            *((pixels, name) for pixels, name in zip(*digits, strict=True) if name in ("one", "zero")), strict=True
        )
        options = {"recipe": "frozen", "backbone": "test_vit", "pretrained": False, "size": 32, "flips": False}
        digit_model = tmp_path / "frozen.safetensors"
        rcmodel.train(tuple(list(column[:40]) for column in data), digit_model, device="cpu", **options)
    client = create_server(model=digit_model)
    old = client.predict_files([digit_files[1][0]])[0]["nearest"]
    assert client.get_json("/review")[0]["nearest"] == old
    client.post("/updates/merge", json={"old": old, "into": "renamed"}).raise_for_status()
    (image,) = client.get_json("/review")[0]["images"]
    (expected,) = client.predict_files([digit_files[1][0]])
    assert (image["nearest"], image["version"], image["path"]) == ("renamed", 1, "0.png")
    assert image["confidence"] == pytest.approx(expected["confidence"], abs=0.02)
