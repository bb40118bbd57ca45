"""The ASGI application: its routes, its error responses and its background jobs."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager
from importlib.metadata import version
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from rcmodel.errors import InputError
from rcmodel.runtime import DamagedError
from rcmodel.server.database import StorageError, UnknownImageError
from rcmodel.server.learner import ConflictError, Learner
from rcmodel.server.middleware import RequestGuard, create_error_response
from rcmodel.server.prediction_service import OverloadError
from rcmodel.server.replica import Replica
from rcmodel.server.routes.inference_protocol import create_protocol_router
from rcmodel.server.routes.learning import create_learning_router
from rcmodel.server.routes.serving import create_serving_router

Job = Callable[[], Coroutine[None, None, None]]

PAGE_DIRECTORY = Path(__file__).with_name("page")
ERROR_STATUSES: dict[type[Exception], int] = {  # subclasses first
    UnknownImageError: 404,
    ConflictError: 409,
    InputError: 400,
    OverloadError: 503,
    DamagedError: 503,
    StorageError: 507,
}
MAX_REPORTED_ERROR_COUNT = 3


async def handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return create_error_response(error.status_code, error.detail)
    if isinstance(error, RequestValidationError):
        details = error.errors()[:MAX_REPORTED_ERROR_COUNT]
        message = "; ".join(f"{'.'.join(map(str, detail['loc'])) or 'body'}: {detail['msg']}" for detail in details)
        if isinstance(error.body, bytes):
            message += "; send the header 'Content-Type: application/json'"
        return create_error_response(400 if request.url.path.startswith("/v2") else 422, message)
    status = next((status for kind, status in ERROR_STATUSES.items() if isinstance(error, kind)), None)
    return create_error_response(status or 500, str(error) if status else "internal error; see the server's log")


def create_application(role: Learner | Replica, jobs: Sequence[Job]) -> FastAPI:
    """`jobs` run for the application's lifetime, and `role` is closed at its end."""
    service = role.service

    @asynccontextmanager
    async def run_jobs(_: FastAPI) -> AsyncIterator[None]:
        tasks = [asyncio.create_task(job()) for job in (service.run_batches, role.run_updates, *jobs)]
        yield
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        role.close()

    # FastAPI's documentation pages load scripts from a CDN, so only /openapi.json is served.
    app = FastAPI(title="rcmodel", version=version("rckernels"), lifespan=run_jobs, docs_url=None, redoc_url=None)
    app.add_middleware(RequestGuard, settings=service.settings, metrics=service.metrics)
    for error_type in (*ERROR_STATUSES, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(error_type, handle_error)
    app.include_router(create_serving_router(service, role.get_status))
    app.include_router(create_protocol_router(service))
    if isinstance(role, Learner):
        app.include_router(create_learning_router(role))
    else:

        @app.post("/labels", include_in_schema=False)
        async def refuse_labels() -> None:
            raise ConflictError("a replica stores no images or labels; send the image and its label to the learner")

    @app.get("/", include_in_schema=False)
    async def get_page() -> FileResponse:
        return FileResponse(PAGE_DIRECTORY / "index.html")

    app.mount("/page", StaticFiles(directory=PAGE_DIRECTORY))
    return app
