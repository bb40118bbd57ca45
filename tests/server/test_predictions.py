import io
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

import rcmodel
from rcmodel.data import PixelFormat
from rcmodel.server import image_codec


def assert_rows_match(rows, predictions):
    for row, prediction in zip(rows, predictions, strict=True):
        expected = {key: value for key, value in prediction.as_json().items() if key != "path"}
        assert {key: row[key] for key in expected} == pytest.approx(expected, abs=0.02)


def read_metrics(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}


def test_form_rows_match_offline_predictions(client, digit_files, digit_model):
    contents = [content for content, _ in digit_files[:40]]
    rows = client.predict_files(contents)
    assert_rows_match(rows, rcmodel.predict(rcmodel.load(digit_model), [Image.open(io.BytesIO(c)) for c in contents]))
    assert [row["path"] for row in rows] == [f"{index}.png" for index in range(40)]
    assert len({row["id"] for row in rows}) == 40
    assert {row["version"] for row in rows} == {0}


@pytest.mark.parametrize("content_type", ["image/png", "application/x-www-form-urlencoded", "application/json", ""])
def test_body_is_one_file_for_any_content_type(client, digit_files, content_type):
    content, name = digit_files[1]
    (row,) = client.post("/predict", content=content, headers={"content-type": content_type}).json()
    assert (row["nearest"], row["path"]) == (name, None)


def test_sensor_range_and_bands_apply_once(create_server, digit_model, digits, tmp_path):
    model = rcmodel.load(digit_model)
    model.pixel_format = PixelFormat((0, 4095), bands=(3, 2, 1))
    rcmodel.save(model, model_path := tmp_path / "sensor.safetensors")
    paths = [tmp_path / f"{index}.tif" for index in range(6)]
    for path, pixels in zip(paths, digits[0][-6:, 0].numpy(), strict=True):
        tifffile.imwrite(path, (pixels[..., None] * np.array([6, 12, 16])).astype(np.uint16), photometric="rgb")
    client = create_server(model=model_path)
    rows = client.predict_files(path.read_bytes() for path in paths)
    assert_rows_match(rows, rcmodel.predict(model, paths))
    reviewed = {image["id"]: image for group in client.get_json("/review") for image in group["images"]}
    assert_rows_match([reviewed[row["id"]] for row in rows], rcmodel.predict(model, paths))


def test_bad_file_gets_4xx_with_cause(client, digit_files):
    Image.effect_noise((64, 64), 50).save(buffer := io.BytesIO(), "JPEG")
    form_header = {"content-type": "multipart/form-data; boundary=b"}
    part = b'--b\r\nContent-Disposition: form-data; name="f"; filename="a.png"\r\n\r\n' + digit_files[0][0] + b"\r\n"
    cases = [
        ({"content": b""}, 400, "empty"),
        ({"content": b"%PDF-1.7"}, 400, "not an image"),
        ({"content": buffer.getvalue()[:-500]}, 400, "truncated"),
        ({"content": bytes((1 << 20) + 1)}, 413, "limit of 1 MB"),
        ({"content": iter([bytes(1 << 19)] * 3)}, 413, "limit of 1 MB"),
        ({"files": {"file": ("notes.txt", b"text")}}, 400, "notes.txt: not an image"),
        ({"files": {"file": (None, b"text")}}, 400, "no file"),
        ({"content": 2 * part, "headers": form_header}, 400, "truncated"),
        ({"content": b"text --b--", "headers": form_header}, 400, ""),
    ]
    for request, expected_status, expected_cause in cases:
        response = client.post("/predict", **request)
        assert (response.status_code, expected_cause in response.json()["error"]) == (expected_status, True), request


def test_unreadable_file_in_form_gets_error_row(client, digit_files):
    rows = client.predict_files([b"text", digit_files[1][0]])
    assert (rows[0]["id"], "not an image" in rows[0]["error"]) == (None, True)
    assert rows[1]["nearest"] == digit_files[1][1]


@pytest.mark.parametrize("max_file_bytes", [0, 1 << 20])
def test_stored_image_has_thumbnail_and_heatmap(client, monkeypatch, max_file_bytes):
    monkeypatch.setattr(image_codec, "MAX_STORED_FILE_BYTES", max_file_bytes)
    Image.new("RGB", (60, 30), (200, 40, 90)).save(buffer := io.BytesIO(), "BMP")
    path = f"/images/{client.predict_files([buffer.getvalue()])[0]['id']}"
    thumbnail = Image.open(io.BytesIO(client.get(path).content))
    assert thumbnail.size == ((60, 30) if max_file_bytes else client.server.role.service.codec.size)
    assert thumbnail.getpixel((2, 2)) == pytest.approx((200, 40, 90), abs=3)
    assert max(Image.open(io.BytesIO(client.get(path, params={"heatmap": True}).content)).size) >= 224
    assert client.get("/images/unknown").status_code == 404


@pytest.fixture(params=[1, 4])
def thread_count(request):
    previous_count = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield request.param
    torch.set_num_threads(previous_count)


def test_waiting_requests_share_a_batch_and_excess_gets_503(
    thread_count, create_server, digit_files, monkeypatch, wait_until
):
    client = create_server(max_pending=6)
    service, is_released = client.server.role.service, threading.Event()
    answer, batch_sizes, thread_counts = service.runtime.answer, [], []

    def answer_when_released(pixels, *arguments, **options):
        batch_sizes.append(len(pixels))
        thread_counts.append(torch.get_num_threads())
        is_released.wait(60)
        return answer(pixels, *arguments, **options)

    monkeypatch.setattr(service.runtime, "answer", answer_when_released)
    with ThreadPoolExecutor(6) as pool:
        futures = [pool.submit(client.post, "/predict", content=digit_files[0][0])]
        wait_until(lambda: batch_sizes)
        for content, _ in digit_files[1:6]:
            futures.append(pool.submit(client.post, "/predict", content=content))
            wait_until(lambda: service._queue.qsize() + sum(batch_sizes) == len(futures))
        refusal = client.post("/predict", content=digit_files[0][0])
        is_released.set()
    assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
    if thread_count == 1:
        assert batch_sizes == [1, 5]
    else:  # the lone image had every thread, and the others were divided between two workers
        assert (batch_sizes[:2], sum(batch_sizes), max(batch_sizes) in (2, 3)) == ([1, 1], 6, True)
        assert (thread_counts[0], thread_counts[1], torch.get_num_threads()) == (4, 2, 4)
    metrics = read_metrics(client)
    assert metrics["rcmodel_images_total", "answered"] + metrics.get(("rcmodel_images_total", "rejected"), 0) == 6
    assert (metrics["rcmodel_responses_total", "503"], metrics["rcmodel_health", "sound"]) == (1, 1)
    assert sum(row["answered"] + row["rejected"] for row in client.get_json("/rates", seconds=300)) == 6
    expected = client.predict_files(content for content, _ in digit_files[:6])
    assert [future.result().json()[0]["nearest"] for future in futures] == [row["nearest"] for row in expected]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a priority per thread")
def test_update_and_lone_request_divide_the_threads_at_normal_priority(
    thread_count, create_server, digit_files, monkeypatch, wait_until
):
    client, is_released, observed = create_server(), threading.Event(), {}
    service = client.server.role.service
    answer = service.runtime.answer

    def record_thread(name):
        observed[name] = torch.get_num_threads(), os.getpriority(os.PRIO_PROCESS, threading.get_native_id())

    monkeypatch.setattr(service.runtime, "update", lambda: (record_thread("update"), is_released.wait(60)))
    monkeypatch.setattr(service.runtime, "answer", lambda *a, **k: record_thread("answer") or answer(*a, **k))
    wait_until(lambda: observed and service.update_worker.is_busy)
    client.predict_files([digit_files[0][0]])
    is_released.set()
    expected = max(1, thread_count // 2), os.getpriority(os.PRIO_PROCESS, 0)
    assert observed == {"update": expected, "answer": expected}


def test_failed_batch_gets_500_and_next_request_succeeds(client, digit_files, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(client.server.role.runtime, "answer", lambda *arguments, **options: 1 / 0)
        response = client.post("/predict", content=digit_files[0][0], headers={"connection": "close"})
    assert response.status_code == 500
    assert "Predicting" in client.get_json("/status")["problems"]
    assert client.post("/predict", content=digit_files[0][0]).status_code == 200
    assert client.get_json("/status")["problems"] == {}


def test_openapi_describes_routes(client):
    paths = client.get_json("/openapi.json")["paths"]
    assert {"/predict", "/labels", "/status", "/metrics", "/v2/models/{name}/infer"} <= set(paths)
    assert "multipart/form-data" in paths["/predict"]["post"]["requestBody"]["content"]
