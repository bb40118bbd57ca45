"""The routes that every server has: predictions, status and metrics."""

from collections.abc import Callable
from typing import Any, Literal

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel, ConfigDict, Field
from python_multipart.multipart import parse_options_header
from starlette.datastructures import UploadFile

from rcmodel.server.database import Row
from rcmodel.server.middleware import SESSION_COOKIE, derive_session_key
from rcmodel.server.prediction_service import PredictionService, Upload

MAX_FILE_COUNT = 1000  # per request
MAX_PATH_LENGTH = 1024
HEALTH_VALUES = "sound", "coarse", "refusing"
_FILE_SCHEMA = {"type": "string", "format": "binary"}
_FORM_SCHEMA = {"type": "object", "properties": {"files": {"type": "array", "items": _FILE_SCHEMA}}}
PREDICT_BODY = {
    "required": True,
    "content": {"application/octet-stream": {"schema": _FILE_SCHEMA}, "multipart/form-data": {"schema": _FORM_SCHEMA}},
}


class PredictionRow(BaseModel):
    """A row of `rcmodel predict --json`. An unreadable file has only `path`, `error`, `id` and `version`."""

    id: str | None = Field(description="For /labels. Null if the image was not stored.")
    version: int
    path: str | None
    label: str | None = None
    level: int | None = None
    nearest: str | None = None
    confidence: float | None = None
    reason: Literal["unfamiliar", "ambiguous", "damaged"] | None = None
    probability: float | None = None
    under_attack: bool = Field(False, description="Present only while an attack on the images is suspected.")
    error: str | None = None


class Status(BaseModel):
    model_config = ConfigDict(extra="allow")

    health: Literal["sound", "coarse", "refusing"]
    classes: list[str]
    version: int
    label_count: int
    is_under_attack: bool
    role: Literal["learner", "replica"]
    problems: dict[str, str] = Field(description="The error message of each background job that currently fails.")


async def read_uploads(request: Request) -> list[Upload]:
    """Any body but a form is one file, whatever its Content-Type, which clients seldom set correctly."""
    media_type, options = parse_options_header(request.headers.get("content-type"))
    body = await request.body()
    if media_type.lower() != b"multipart/form-data":
        return [Upload(None, body)]
    # The form parser silently drops a part that has no closing boundary.
    if body.rfind(b"--%b--" % options.get(b"boundary", b"")) < 0:
        raise HTTPException(400, "the form is truncated: it has no closing boundary")
    async with request.form(max_files=MAX_FILE_COUNT) as form:
        files = [value for _, value in form.multi_items() if isinstance(value, UploadFile)]
        if not files:
            raise HTTPException(400, "the form has no file; send each image as a part with a file name")
        return [Upload(file.filename and file.filename[-MAX_PATH_LENGTH:], await file.read()) for file in files]


def create_serving_router(service: PredictionService, get_role_status: Callable[[], Row]) -> APIRouter:
    router = APIRouter()

    @router.post("/predict", response_model=list[PredictionRow], openapi_extra={"requestBody": PREDICT_BODY})
    async def predict_images(request: Request) -> Response:
        """Answer for one image file, or for each file of a form. If none is readable, the status is 400."""
        service.check_capacity()
        rows = await service.predict(await read_uploads(request))
        if all("error" in row for row in rows):
            raise HTTPException(400, f"cannot read {rows[0]['path'] or 'the image'}: {rows[0]['error']}")
        return JSONResponse(rows)

    @router.get("/status", response_model=Status)
    def get_status() -> dict[str, Any]:
        return get_role_status() | {
            "health": service.runtime.health,
            "is_under_attack": service.runtime.is_under_attack,
            "image_size": service.codec.size,
            "name": service.settings.name,
            "pending_count": service.pending_count,
            "problems": dict(service.problems),
        }

    @router.get("/metrics", response_class=Response)
    def get_metrics() -> Response:
        """Return the metrics in Prometheus' text format."""
        status, metrics = get_status(), service.metrics
        metrics.version.set(status["version"])
        metrics.labels.set(status["label_count"])
        metrics.pending.set(status["pending_count"])
        metrics.under_attack.set(status["is_under_attack"])
        metrics.problems.set(len(status["problems"]))
        for health in HEALTH_VALUES:
            metrics.health.labels(health).set(health == status["health"])
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @router.post("/session", status_code=204)
    def create_session(request: Request, response: Response) -> None:
        """Exchange the token for a cookie, since a page cannot send a header with its images."""
        if token := service.settings.token:
            is_secure = request.headers.get("origin", "").startswith("https:")
            key = derive_session_key(token)
            response.set_cookie(SESSION_COOKIE, key, secure=is_secure, httponly=True, samesite="strict")

    return router
