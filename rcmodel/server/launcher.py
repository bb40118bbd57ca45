"""Starting a server, in the foreground or on a thread."""

import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import uvicorn

from rcmodel.errors import InputError
from rcmodel.io.files import PathLike
from rcmodel.progress import log
from rcmodel.server.application import Job, create_application
from rcmodel.server.database import Row
from rcmodel.server.directory_watcher import DirectoryWatcher
from rcmodel.server.learner import Learner
from rcmodel.server.prediction_service import PredictionService
from rcmodel.server.replica import Replica
from rcmodel.server.settings import ServerSettings

MAX_CONNECTION_COUNT = 1000
SHUTDOWN_TIMEOUT = 30  # seconds for the requests in progress
# A prediction reacquires the GIL after each tensor operation. At the default of 5 ms, Python code on another thread
# could delay each one by that much.
GIL_SWITCH_INTERVAL = 0.0002


class Server:
    """Loads the state and binds the port. `run` serves until SIGINT, SIGTERM or `stop`."""

    def __init__(
        self,
        model: PathLike,
        state: PathLike | None,
        settings: ServerSettings,
        on_result: Callable[[Row], None] | None = None,
        image_source: Callable[[PredictionService], Any] | None = None,
    ) -> None:
        """`image_source` is a coroutine function that feeds the service while the server runs."""
        if (state is None) != settings.replica:
            raise InputError("pass either a state directory (--state DIR) or replica=True (--replica), and not both")
        if settings.watch is not None and not Path(settings.watch).is_dir():
            raise InputError(f"watch must be an existing directory, got {settings.watch}")
        with ExitStack() as stack:
            self.role = Replica(Path(model), settings) if state is None else Learner(Path(model), Path(state), settings)
            stack.callback(self.role.close)
            self._socket = stack.enter_context(_bind_socket(settings.host, settings.port))
            jobs: list[Job] = [partial(image_source, self.role.service)] if image_source else []
            if settings.watch is not None:
                watcher = DirectoryWatcher(Path(settings.watch), self.role.service, on_result or (lambda row: None))
                jobs.append(watcher.run_scans)
            config = uvicorn.Config(
                create_application(self.role, jobs),
                lifespan="on",
                ws="none",
                log_level="warning",
                access_log=False,
                proxy_headers=False,
                server_header=False,
                limit_concurrency=MAX_CONNECTION_COUNT,
                timeout_graceful_shutdown=SHUTDOWN_TIMEOUT,
            )
            self._server = uvicorn.Server(config)
            stack.pop_all()
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        self.url = f"http://{host}:{self._socket.getsockname()[1]}"

    def run(self) -> None:
        log.info("Serving version %d at %s", self.role.service.version, self.url)
        with ExitStack() as stack, suppress(KeyboardInterrupt):
            stack.callback(sys.setswitchinterval, sys.getswitchinterval())
            sys.setswitchinterval(GIL_SWITCH_INTERVAL)
            self._server.run([self._socket])

    def stop(self) -> None:
        self._server.should_exit = True


def serve(
    model: PathLike,
    state: PathLike | None = None,
    settings: ServerSettings | None = None,
    on_result: Callable[[Row], None] | None = None,
    **changes: Any,
) -> None:
    """Serve the model file until SIGINT or SIGTERM. Further keywords are fields of `ServerSettings`.

    `on_result` receives the row of each file in the directory `watch`.
    """
    Server(model, state, replace(settings or ServerSettings(), **changes), on_result).run()


@contextmanager
def start_server(
    model: PathLike,
    state: PathLike | None = None,
    settings: ServerSettings | None = None,
    on_result: Callable[[Row], None] | None = None,
    **changes: Any,
) -> Iterator[Server]:
    """Run `serve` on a thread for the duration of the block. The result has the server's `url`."""
    server = Server(model, state, replace(settings or ServerSettings(), **changes), on_result)
    thread = threading.Thread(target=server.run, name="rcmodel server")
    thread.start()
    try:
        yield server
    finally:
        server.stop()
        thread.join()


def _bind_socket(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"cannot listen on host={host!r}, port={port}: {error.strerror}") from error
    # Accepted sockets inherit it. Without it, a response's body waits 40 ms for the acknowledgement of its header.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
