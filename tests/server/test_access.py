import socket
from contextlib import ExitStack

import pytest
from starlette.applications import Starlette
from starlette.testclient import TestClient

from rcmodel.errors import InputError
from rcmodel.server import ServerSettings, middleware
from rcmodel.server.metrics import Metrics

TOKEN = "0123456789abcdef"


@pytest.mark.parametrize(
    ("headers", "expected_status"),
    [
        ({"host": "LocalHost:8000"}, 200),
        ({"host": "[::1]:8000"}, 200),
        ({"host": "localhost:8000", "origin": "http://localhost:8000"}, 200),
        ({"host": "other.example"}, 403),
        ({"host": "127.0.0.1.other.example"}, 403),
        ({"host": "localhost:80@other.example"}, 403),
        ({"origin": "http://other.example"}, 403),
        ({"origin": "null"}, 403),
        ({"host": "localhost:8000", "origin": "http://localhost:9000"}, 403),
    ],
)
def test_host_and_origin_headers_are_checked(client, digit_files, headers, expected_status):
    assert client.get("/status", headers=headers).status_code == expected_status
    assert client.post("/predict", content=digit_files[0][0], headers=headers).status_code == expected_status


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "line.example"])
def test_other_address_requires_token(host):
    with pytest.raises(InputError, match="RCMODEL_TOKEN"):
        ServerSettings(host=host)
    with pytest.raises(InputError, match="at least 16"):
        ServerSettings(host=host, token="")


@pytest.mark.parametrize(("allowed_hosts", "expected_status"), [((), 404), (("Line.example",), 404), (("other",), 403)])
def test_other_address_accepts_allowed_hosts_with_token(allowed_hosts, expected_status):
    """No socket is opened. Status 404 comes from the empty application behind the guard."""
    settings = ServerSettings(host="0.0.0.0", token=TOKEN, allowed_hosts=allowed_hosts)
    client = TestClient(middleware.RequestGuard(Starlette(), settings, Metrics()), base_url="http://line.example")
    assert client.get("/status", headers={"authorization": f"Bearer {TOKEN}"}).status_code == expected_status
    assert client.get("/status").status_code in (401, 403)


def test_token_protects_every_route_but_health_and_page(create_server):
    client = create_server(token=TOKEN)
    header = {"authorization": f"Bearer {TOKEN}"}
    paths = client.get("/openapi.json", headers=header).json()["paths"]
    for path, methods in paths.items():
        for method in methods:
            response = client.request(method, path, headers={"authorization": f"Bearer {TOKEN[:-1]}"})
            assert response.status_code == (200 if path.startswith("/v2/health/") else 401), path
    assert [client.get(path).status_code for path in ("/", "/openapi.json")] == [200, 401]
    assert TOKEN not in client.post("/session", headers=header).headers["set-cookie"]
    assert client.get("/status").status_code == 200  # with the cookie


def test_stalled_uploads_are_bounded_and_time_out(client, digit_files, monkeypatch, wait_until):
    header = b"POST /predict HTTP/1.1\r\nHost: localhost\r\nExpect: 100-continue\r\nContent-Length: %d\r\n\r\n" % (
        1 << 20
    )
    address = client.base_url.host, client.base_url.port
    with ExitStack() as stack:
        connections = [stack.enter_context(socket.create_connection(address, 60)) for _ in range(4)]
        for connection in connections:
            connection.sendall(header)
            assert connection.recv(100).startswith(b"HTTP/1.1 100")
        assert client.post("/predict", content=digit_files[0][0]).status_code == 503
        assert client.post("/labels", json=[]).status_code == 200
        monkeypatch.setattr(middleware, "BODY_TIMEOUT", 0.05)
        connections[0].sendall(b"\0")
        assert connections[0].recv(100).startswith(b"HTTP/1.1 408")
        monkeypatch.undo()
    wait_until(lambda: client.post("/predict", content=digit_files[0][0]).status_code == 200)


def test_command_reports_invalid_arguments(cli, client, digit_model, tmp_path):
    state = "--state", tmp_path / "state"
    cases = [
        ([digit_model], "--state DIR"),
        ([*state], "MODEL or --demo"),
        ([digit_model, *state, "--replica"], "not both"),
        ([tmp_path / "missing.safetensors", *state], "missing.safetensors"),
        ([tmp_path, "--replica"], "model-VERSION"),
        ([digit_model, *state, "--watch", tmp_path / "missing"], "existing directory"),
        ([digit_model, "--replica", "--port", client.base_url.port], "cannot listen"),
        ([digit_model, "--state", client.server.role.state.path], "in use by another server"),
    ]
    for arguments, expected_message in cases:
        outcome = cli("serve", *arguments)
        assert (outcome.status, expected_message in outcome.err) == (1, True), outcome.err
