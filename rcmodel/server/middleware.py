"""What every request passes before its route: the Host, Origin and token checks, and the limits on bodies."""

import asyncio
import hashlib
import hmac
import re
from collections import deque

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, HTTPConnection
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rcmodel.server.metrics import Metrics
from rcmodel.server.settings import MEGABYTE, ServerSettings, is_loopback

SESSION_COOKIE = "rcmodel_session"
PUBLIC_PATH = re.compile(r"/|/page/[\w.-]+|/v2/health/(live|ready)")  # these reveal nothing about the model or images
HOST_HEADER = re.compile(r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<name>[^:]+))(?::\d+)?")
IMAGE_PATH = re.compile(r"/predict|/v2/models/.+/infer")
MAX_JSON_BYTES = 4 * MEGABYTE
BODY_BUDGET_FACTOR = 4  # the image uploads of all requests in progress, as a multiple of `max_upload`
BODY_TIMEOUT = 30.0  # seconds without data
SECURITY_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src 'self' blob: data:; frame-ancestors 'none'",
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
}


def create_error_response(status: int, message: str) -> Response:
    """The key `error` is the Open Inference Protocol's."""
    headers = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}.get(status)
    return JSONResponse({"error": message.encode(errors="replace").decode()}, status, headers)


def derive_session_key(token: str) -> str:
    """Browsers send a cookie to every port of a host, so it must not hold the token itself."""
    return hmac.new(token.encode(), SESSION_COOKIE.encode(), hashlib.sha256).hexdigest()


class RequestGuard:
    def __init__(self, app: ASGIApp, settings: ServerSettings, metrics: Metrics) -> None:
        self._app, self._settings, self._metrics = app, settings, metrics
        self._allowed_hosts = {host.lower() for host in settings.allowed_hosts}
        self._reserved_bytes = {True: 0, False: 0}  # images are counted apart, so that they cannot crowd out labels

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._metrics.responses.labels(message["status"]).inc()
                headers = MutableHeaders(scope=message)
                headers.update(SECURITY_HEADERS)
                headers.setdefault("cache-control", "no-cache")
            await send(message)

        async def replay_body() -> Message:
            return messages.popleft() if messages else await receive()

        connection, messages = HTTPConnection(scope), deque[Message]()
        is_upload, received_bytes, reserved_bytes = bool(IMAGE_PATH.fullmatch(scope["path"])), 0, 0
        try:
            self._check_host_and_origin(connection.headers)
            self._check_token(connection)
            reserved_bytes = self._reserve_bytes(is_upload, 0, int(connection.headers.get("content-length", 0)))
            while not messages or messages[-1].get("more_body"):
                messages.append(await self._receive_chunk(receive))
                received_bytes += len(messages[-1].get("body", b""))
                if received_bytes > reserved_bytes:  # a chunked body declares no length
                    reserved_bytes = self._reserve_bytes(is_upload, reserved_bytes, received_bytes)
            await self._app(scope, replay_body, send_with_headers)
        except HTTPException as error:
            await create_error_response(error.status_code, error.detail)(scope, receive, send_with_headers)
        except ClientDisconnect:
            pass
        finally:
            self._reserved_bytes[is_upload] -= reserved_bytes

    def _check_host_and_origin(self, headers: Headers) -> None:
        """The Host check stops DNS rebinding, and the Origin check stops requests from other sites' pages."""
        host = headers.get("host", "").lower()
        name = (match["ipv6"] or match["name"]) if (match := HOST_HEADER.fullmatch(host)) else ""
        # Another address is reached under names that the server cannot know, and its token stops DNS rebinding.
        accepts_any = not (is_loopback(self._settings.host) or self._allowed_hosts)
        if not (accepts_any or is_loopback(name) or name in self._allowed_hosts or name == self._settings.host):
            raise HTTPException(403, f"the Host header {host!r} is not allowed; add its name with --allowed-host")
        if (origin := headers.get("origin")) is not None and origin.lower() not in (
            f"http://{host}",
            f"https://{host}",
        ):
            raise HTTPException(403, f"the Origin header {origin!r} does not match the Host header {host!r}")

    def _check_token(self, connection: HTTPConnection) -> None:
        if (token := self._settings.token) is None or PUBLIC_PATH.fullmatch(connection.scope["path"]):
            return
        scheme, _, actual = connection.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            actual, token = connection.cookies.get(SESSION_COOKIE, ""), derive_session_key(token)
        if not hmac.compare_digest(actual.strip().encode(), token.encode()):
            raise HTTPException(401, "the token is missing or wrong; send the header 'Authorization: Bearer TOKEN'")

    def _reserve_bytes(self, is_upload: bool, previous_count: int, byte_count: int) -> int:
        """Raise a request's reservation from `previous_count` to `byte_count`, and return that."""
        max_bytes = self._settings.max_upload * MEGABYTE if is_upload else MAX_JSON_BYTES
        if byte_count > max_bytes:
            raise HTTPException(413, f"the request body exceeds the limit of {max_bytes // MEGABYTE} MB")
        if (total := self._reserved_bytes[is_upload] + byte_count - previous_count) > BODY_BUDGET_FACTOR * max_bytes:
            raise HTTPException(503, "the server is overloaded: too many request bodies are in memory; retry later")
        self._reserved_bytes[is_upload] = total
        return byte_count

    async def _receive_chunk(self, receive: Receive) -> Message:
        try:
            async with asyncio.timeout(BODY_TIMEOUT):
                message = await receive()
        except TimeoutError:
            raise HTTPException(408, f"the request body stalled for {BODY_TIMEOUT:g} s") from None
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        return message
