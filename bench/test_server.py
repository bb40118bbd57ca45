"""`rcmodel serve` over loopback sockets: throughput, latency, memory and durability.

The clients run on the same cores as the server. Run as a script, this file is the plain FastAPI peer.
"""

import asyncio
import io
import itertools
import json
import multiprocessing
import random
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import cache, partial
from http.client import HTTPConnection, HTTPException

import numpy as np
import pytest
import torch
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

import rcmodel
from rcmodel.acceleration import choose_fast_dtype, keep_freed_memory
from rcmodel.model.encoder import DecisionMargins
from rcmodel.model.patch_encoder import PHOTOGRAPH_BACKBONE
from rcmodel.runtime.controller import Controller
from rcmodel.server import serve, state_directory
from rcmodel.server.state_directory import StateDirectory

HOST, CLIENT_COUNT = "127.0.0.1", 16
FILE_SIDE, MODEL_SIDE, CLASS_COUNT = 480, 224, 4
REQUEST_COUNT, KILL_COUNT, LATENCY_SAMPLE_COUNT = 100_000, 100, 200
RESNET = "resnet18"
IMAGE_COUNTS = {PHOTOGRAPH_BACKBONE: 48, RESNET: 96}  # per round of a throughput measurement
UPDATE_TIMEOUT, KILL_TIMEOUT = 300, 30  # seconds
PHASES = {  # of a server when it is killed, each with the method that runs then
    "between updates": None,
    "while fitting an update": (Controller, "_change_classes"),
    "while saving its checkpoint": (StateDirectory, "save_checkpoint"),
    "while publishing it": (state_directory, "publish_model"),
}


def create_files(count, side, classes, seed):
    """Return (JPEG, class name) pairs: smooth random pictures, with one tint per class."""
    rng, tints, files = np.random.default_rng(seed), np.random.default_rng(0).integers(0, 170, (10, 3)), []
    for index in itertools.islice(itertools.cycle(classes), count):
        coarse = Image.fromarray((tints[index] + rng.integers(0, 85, (16, 16, 3))).astype(np.uint8))
        coarse.resize((side, side), Image.Resampling.BICUBIC).save(buffer := io.BytesIO(), "JPEG")
        files.append((buffer.getvalue(), f"tint {index}"))
    return files


def train_model(path, image_count, file_side, **options):
    files = create_files(image_count, file_side, range(CLASS_COUNT), seed=1)
    data = [Image.open(io.BytesIO(content)) for content, _ in files], [name for _, name in files]
    model = rcmodel.train(data, flips=False, colour=False, device="cpu", **options)
    if model.encoder.config.frozen:  # photographs pass the check for int8, which these generated pictures may not
        model.encoder.int8_margins = model.encoder.int8_margins or DecisionMargins()
    rcmodel.save(model, path)
    return path


@pytest.fixture(scope="module")
def get_model_path(tmp_path_factory):
    """The default recipe for photographs, which downloads its backbone, or a ResNet that is trained from scratch."""
    keep_freed_memory()  # for every implementation alike

    @cache
    def train_once(backbone):
        options = {"pretrained": False, "batch_size": 8, "epochs": 2} if backbone == RESNET else {"recipe": "frozen"}
        path = tmp_path_factory.mktemp("model") / "model.safetensors"
        return train_model(path, 48, FILE_SIDE, backbone=backbone, size=MODEL_SIDE, **options)

    return train_once


@pytest.fixture(scope="module")
def tiny_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("tiny") / "model.safetensors"
    return train_model(path, 120, 16, backbone="tiny", size=16, epochs=6, batch_size=16)


@pytest.fixture(scope="module")
def photographs():
    return [content for content, _ in create_files(LATENCY_SAMPLE_COUNT, FILE_SIDE, range(CLASS_COUNT), seed=2)]


@pytest.fixture
def report_target(capsys):
    def report(message, is_met):
        with capsys.disabled():
            print(f"\n{message}: {'met' if is_met else 'MISSED'}")

    return report


class Client(HTTPConnection):
    def __init__(self, port):
        super().__init__(HOST, port, timeout=600)

    def send_request(self, path, body=None):
        is_json = isinstance(body, list)
        headers = {"content-type": "application/json"} if is_json else {}
        self.request("GET" if body is None else "POST", path, json.dumps(body).encode() if is_json else body, headers)
        content = (response := self.getresponse()).read()
        assert response.status == 200, content
        return content.decode() if path == "/metrics" else json.loads(content)

    def label_file(self, content, label):
        image_id = self.send_request("/predict", content)[0]["id"]
        self.send_request("/labels", [{"id": image_id, "label": label}])
        return image_id


def find_free_port():
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


def wait_for_status(port, is_running):
    while is_running():
        with suppress(OSError), closing(Client(port)) as client:
            return client.send_request("/status")
        time.sleep(0.02)
    pytest.fail("the server exited during start-up")


@contextmanager
def spawn_server(*arguments):
    port = find_free_port()
    with subprocess.Popen([sys.executable, *map(str, arguments), "--port", str(port)]) as process:
        try:
            wait_for_status(port, lambda: process.poll() is None)
            yield port
        finally:
            process.kill()


@contextmanager
def spawn_ours(model_path, state_path, *options):
    """Yield the port once the first round, which encodes the replay images, has finished."""
    arguments = "-m", "rcmodel", "serve", model_path, "--state", state_path, "--device", "cpu", *options
    with spawn_server(*arguments) as port:
        with closing(Client(port)) as client:
            client.request("POST", "/updates/reject", b'{"proposal": ""}', {"content-type": "application/json"})
            assert client.getresponse().status == 409  # a command waits for the current round
        yield port


def post_concurrently(port, contents):
    def post_files(index):
        with closing(Client(port)) as client:
            for content in contents[index::CLIENT_COUNT]:
                client.send_request("/predict", content)

    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        list(pool.map(post_files, range(CLIENT_COUNT)))


def measure_seconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def label_new_class(client, count):
    for content, name in create_files(count, FILE_SIDE, [CLASS_COUNT], seed=3):
        client.label_file(content, name)


@pytest.mark.parametrize("implementation", ["ours", "in-process Runtime", "plain FastAPI", "plain FastAPI, tuned"])
@pytest.mark.parametrize("backbone", IMAGE_COUNTS)
def test_throughput(compare_timing, get_model_path, photographs, tmp_path, backbone, implementation):
    contents, model_path = photographs[: IMAGE_COUNTS[backbone]], get_model_path(backbone)
    work = f"serve {len(contents)} photographs to {CLIENT_COUNT} clients, {backbone} at {MODEL_SIDE} px"

    def compare(process_files, target):
        process_files(contents[:CLIENT_COUNT])
        compare_timing(work, implementation, lambda: process_files(contents), rounds=2, warmup=0, target=target)

    if implementation == "in-process Runtime":
        return compare(rcmodel.Runtime(rcmodel.load(model_path)).predict, 0.9)
    is_ours = implementation == "ours"
    with spawn_ours(model_path, tmp_path) if is_ours else spawn_server(__file__, implementation, backbone) as port:
        compare(partial(post_concurrently, port), None if is_ours else 2)


def test_added_latency(get_model_path, photographs, tmp_path, report_target):
    runtime, samples = rcmodel.Runtime(rcmodel.load(model_path := get_model_path(RESNET))), []
    with spawn_ours(model_path, tmp_path) as port, closing(Client(port)) as client:
        for content in photographs[:80]:
            direct = measure_seconds(runtime.predict, [content])
            time.sleep(0.02)  # until this process's OpenMP threads stop spinning
            samples.append((direct, measure_seconds(client.send_request, "/predict", content)))
            time.sleep(0.02)
    direct, served = 1000 * np.median(samples, axis=0)
    report_target(f"One request: {served:.1f} ms, in-process {direct:.1f} ms; under 5 ms added", served - direct < 5)


def test_tail_latency_during_update(get_model_path, photographs, tmp_path, report_target):
    """A camera sends an image 30 ms after each answer, while a new class is added and the backbone is fine-tuned."""
    with spawn_ours(get_model_path(RESNET), tmp_path) as port, closing(Client(port)) as client:

        def measure_request(content):
            time.sleep(0.03)
            return measure_seconds(client.send_request, "/predict", content)

        idle = list(map(measure_request, photographs))
        label_new_class(client, 20)
        updating = list(map(measure_request, photographs))
        status = client.send_request("/status")
    assert status["version"] and status["is_updating"], "the measurement must include a commit, and end during training"
    before, during = (1000 * np.percentile(samples, 99) for samples in (idle, updating))
    message = f"99th percentile of {len(idle)} requests: {before:.1f} ms idle, {during:.1f} ms during an update"
    report_target(f"{message}; at most 2x", during <= 2 * before)


def test_update_finishes_under_full_load(get_model_path, photographs, tmp_path, report_target):
    """The time from the last label until its class is in service, while 16 clients post images without a pause."""
    is_finished = threading.Event()

    def post_until_finished():
        with closing(Client(port)) as client:
            for content in itertools.takewhile(lambda _: not is_finished.is_set(), itertools.cycle(photographs)):
                client.send_request("/predict", content)

    with (
        spawn_ours(get_model_path(RESNET), tmp_path, "--no-fine-tune") as port,
        closing(Client(port)) as client,
        ThreadPoolExecutor(CLIENT_COUNT) as pool,
    ):
        files = create_files(20, FILE_SIDE, [CLASS_COUNT], seed=3)
        labels = [{"id": client.send_request("/predict", content)[0]["id"], "label": name} for content, name in files]
        futures = [pool.submit(post_until_finished) for _ in range(CLIENT_COUNT)]
        try:
            client.send_request("/labels", labels)
            start = time.perf_counter()
            while not client.send_request("/status")["version"]:
                assert time.perf_counter() - start < UPDATE_TIMEOUT
                time.sleep(0.1)
            seconds = time.perf_counter() - start
        finally:
            is_finished.set()
        assert not any(future.exception() for future in futures)
    report_target(f"A new class under full load: in service after {seconds:.1f} s; under a minute", seconds < 60)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process metrics of /proc")
def test_memory_is_flat(tiny_path, tmp_path, report_target):
    contents, megabytes = [content for content, _ in create_files(REQUEST_COUNT // 10, 16, range(CLASS_COUNT), 2)], []
    with spawn_ours(tiny_path, tmp_path, "--disk-budget", 16) as port:
        for _ in range(10):
            post_concurrently(port, contents)
            with closing(Client(port)) as client:
                families = text_string_to_metric_families(client.send_request("/metrics"))
            megabytes += [f.samples[0].value / 2**20 for f in families if f.name == "process_resident_memory_bytes"]
    message = f"Resident MB after each {len(contents):,} requests: {', '.join(f'{value:.0f}' for value in megabytes)}"
    report_target(f"{message}; within 2% from the second on", max(megabytes[1:]) <= 1.02 * megabytes[1])
    assert (tmp_path / "state.sqlite").stat().st_size <= 17 << 20


def serve_with_phase(phase, *arguments, **options):
    """Serve, and keep the index of the current phase of `PHASES` in the shared value `phase`."""

    def record_phase(owner, name, index):
        method = getattr(owner, name)

        def run_method(*arguments, **options):
            previous, phase.value = phase.value, index
            try:
                return method(*arguments, **options)
            finally:
                phase.value = previous

        setattr(owner, name, run_method)

    for index, target in enumerate(PHASES.values()):
        if target:
            record_phase(*target, index)
    serve(*arguments, **options)


def test_kills_lose_no_acknowledged_label(tiny_path, tmp_path, report_target):
    """The labeling rule keeps rotating, which causes updates. Each kill waits for a phase and then a random delay."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["rcmodel.server", "timm"])
    rng, acknowledged, version, hit_counts = random.Random(0), {}, 0, Counter()

    def kill_during_phase(process, phase, index):
        deadline = time.monotonic() + KILL_TIMEOUT
        while phase.value != index and time.monotonic() < deadline:
            time.sleep(0.001)
        time.sleep(rng.uniform(0, 0.02 if index else 0.5))
        process.kill()

    for kill_index in range(KILL_COUNT + 1):
        port, phase = find_free_port(), context.RawValue("i", 0)
        options = {"port": port, "device": "cpu"}
        process = context.Process(target=serve_with_phase, args=(phase, tiny_path, tmp_path), kwargs=options)
        process.start()
        try:
            status = wait_for_status(port, process.is_alive)
            assert (status["version"] >= version, status["problems"]) == (True, {})
            with closing(Client(port)) as client:
                stored = {row["id"]: row["given_label"] for row in client.send_request("/labels?count=1000000")}
                assert acknowledged.items() <= stored.items()
                if kill_index == KILL_COUNT:
                    break
                threading.Thread(target=kill_during_phase, args=(process, phase, kill_index % len(PHASES))).start()
                with suppress(OSError, HTTPException):
                    for index, (content, _) in enumerate(create_files(400, 16, range(CLASS_COUNT), 10 + kill_index)):
                        label = f"tint {(index + version + 1) % CLASS_COUNT}"
                        acknowledged[client.label_file(content, label)] = label
                        version = client.send_request("/status")["version"]
                        time.sleep(0.02)
            process.join()
            hit_counts[list(PHASES)[phase.value]] += 1
        finally:
            process.kill()
            process.join()
    assert min(hit_counts[name] for name in PHASES) >= KILL_COUNT // 20, hit_counts
    hits = ", ".join(f"{hit_counts[name]} {name}" for name in PHASES)
    report_target(
        f"{KILL_COUNT} kills ({hits}) over {version} versions lost none of {len(acknowledged):,} labels", True
    )


def serve_plain(is_tuned, backbone, port):
    """The usual wrapper. Tuned, it has channels-last, the fastest precision, and one thread per request and core."""
    import timm
    import uvicorn
    from fastapi import FastAPI, Request
    from torchvision import transforms

    keep_freed_memory()
    layout = torch.channels_last if is_tuned else torch.contiguous_format
    dtype = choose_fast_dtype("cpu") if is_tuned else torch.float32
    options = {} if backbone == RESNET else {"img_size": MODEL_SIDE}
    model = timm.create_model(backbone, num_classes=CLASS_COUNT, **options).eval().to(dtype, memory_format=layout)
    steps = [transforms.Resize((MODEL_SIDE, MODEL_SIDE)), transforms.ToTensor(), transforms.Normalize(0.45, 0.225)]
    pool = ThreadPoolExecutor(torch.get_num_threads(), "", torch.set_num_threads, [1]) if is_tuned else None
    app, transform = FastAPI(), transforms.Compose(steps)

    @torch.inference_mode()
    def classify_file(content):
        image = transform(Image.open(io.BytesIO(content)).convert("RGB"))
        return int(model(image[None].to(dtype, memory_format=layout)).argmax())

    @app.post("/predict")
    async def predict(request: Request):
        return [{"label": await asyncio.get_running_loop().run_in_executor(pool, classify_file, await request.body())}]

    app.get("/status")(lambda: {})
    uvicorn.run(app, host=HOST, port=port, log_level="warning")


if __name__ == "__main__":
    serve_plain(sys.argv[1].endswith("tuned"), sys.argv[2], int(sys.argv[-1]))
