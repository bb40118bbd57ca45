"""Every server here listens on a free port of the loopback address."""

import io
import re
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

import httpx2
import pytest
from PIL import Image

from rcmodel.runtime import RuntimeSettings
from rcmodel.server import start_server

FIRST_UNSEEN_ROW = 1300  # `digit_model` is trained on the rows before it


@pytest.fixture(scope="session")
def wait_until():
    def wait(get_value, timeout=120):
        deadline = time.monotonic() + timeout
        while not (value := get_value()):
            assert time.monotonic() < deadline, f"the condition is still false after {timeout} s"
            time.sleep(0.05)
        return value

    return wait


@pytest.fixture(scope="session")
def digit_files(digits):
    """PNG files that `digit_model` has not seen, each with its class name."""
    files = []
    for pixels, name in list(zip(*digits, strict=True))[FIRST_UNSEEN_ROW:]:
        Image.fromarray(pixels[0].numpy()).save(buffer := io.BytesIO(), "PNG")
        files.append((buffer.getvalue(), name))
    return files


class ApiClient(httpx2.Client):
    def __init__(self, url, server=None):
        super().__init__(base_url=url, timeout=120, trust_env=False, verify=False)
        self.url, self.server = url, server

    def get_json(self, path, **parameters):
        return self.get(path, params=parameters).raise_for_status().json()

    def predict_files(self, contents):
        files = [("files", (f"{index}.png", content)) for index, content in enumerate(contents)]
        return self.post("/predict", files=files).raise_for_status().json()

    def label_files(self, labeled_files):
        """Predict and label (content, label) pairs, and return their ids."""
        contents, labels = zip(*labeled_files, strict=True)
        ids = [row["id"] for row in self.predict_files(contents)]
        rows = [{"id": image_id, "label": label} for image_id, label in zip(ids, labels, strict=True)]
        self.post("/labels", json=rows).raise_for_status()
        return ids


@pytest.fixture(scope="session")
def open_server(digit_model):
    """Serve on a thread, and yield a client."""

    @contextmanager
    def open_client(state, model=digit_model, watch_only=False, **options):
        runtime = RuntimeSettings(fine_tune=False, watch_only=watch_only)
        with (
            start_server(model, state, port=0, device="cpu", runtime=runtime, **options) as server,
            ApiClient(server.url, server) as client,
        ):
            yield client

    return open_client


@pytest.fixture
def create_server(open_server, tmp_path):
    """`open_server` until the end of the test."""
    with ExitStack() as stack:
        yield lambda state=tmp_path / "state", **options: stack.enter_context(open_server(state, **options))


@pytest.fixture(scope="module")
def client(open_server, tmp_path_factory):
    """A server that the tests of a module share, so they must not cause an update."""
    with open_server(tmp_path_factory.mktemp("state"), max_upload=1) as shared_client:
        yield shared_client


@pytest.fixture(scope="session")
def swapped_files(digit_files):
    """Enough labels with 'one' and 'seven' exchanged to cause an update."""
    rule = {"one": "seven", "seven": "one"}
    return [(content, rule.get(name, name)) for content, name in digit_files[:300]]


@pytest.fixture
def spawn_server(pytestconfig):
    """Run `rcmodel serve` in a process, and return that process and a client."""
    with ExitStack() as stack:

        def spawn(*arguments):
            command = [sys.executable, "-m", "rcmodel", "serve", *map(str, arguments), "--port", "0", "--device", "cpu"]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
            process = stack.enter_context(subprocess.Popen(command, cwd=pytestconfig.rootpath, text=True, **pipes))
            stack.callback(process.kill)
            lines = []
            while line := process.stderr.readline():
                lines.append(line)
                if match := re.search(r"http://\S+", line):
                    return process, stack.enter_context(ApiClient(match[0]))
            pytest.fail("".join(lines))

        yield spawn
