"""The Open Inference Protocol's REST routes, with the binary tensor data extension."""

import base64
import binascii
import json
import math
import struct
from importlib.metadata import version as get_package_version
from typing import Any, Literal

import numpy as np
import torch
from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError

from rcmodel.errors import InputError
from rcmodel.server.database import Row
from rcmodel.server.prediction_service import PredictionService, Upload
from rcmodel.server.routes.serving import MAX_FILE_COUNT

HEADER_LENGTH = "inference-header-content-length"
DTYPES = {"UINT8": "<u1", "UINT16": "<u2", "FP32": "<f4", "INT32": "<i4", "BOOL": "?"}
LENGTH_PREFIX = struct.Struct("<I")  # of each element of a binary BYTES tensor
# Tensors have no null, so a missing string is "" and a missing number is -1.
OUTPUT_TYPES = {
    "label": "BYTES",
    "level": "INT32",
    "nearest": "BYTES",
    "confidence": "FP32",
    "reason": "BYTES",
    "probability": "FP32",
    "id": "BYTES",
    "under_attack": "BOOL",
}


class Parameters(BaseModel):
    binary_data_size: NonNegativeInt | None = None  # of an input
    binary_data: bool | None = None  # of an output
    binary_data_output: bool = False  # of a request


class InputTensor(BaseModel):
    name: str
    datatype: Literal["BYTES", "UINT8", "UINT16", "FP32"]
    shape: list[PositiveInt] = Field(min_length=1, max_length=4)
    parameters: Parameters | None = None
    data: list[Any] | None = None


class RequestedOutput(BaseModel):
    name: str
    parameters: Parameters | None = None


class InferenceRequest(BaseModel):
    id: str | None = None
    parameters: Parameters | None = None
    inputs: list[InputTensor] = Field(min_length=1, max_length=1)
    outputs: list[RequestedOutput] | None = Field(None, max_length=len(OUTPUT_TYPES))


def parse_request(body: bytes, header_length: str | None) -> tuple[InferenceRequest, list[Upload]]:
    if header_length is not None and not (header_length.isdecimal() and len(header_length) < 12):
        raise InputError(f"the header {HEADER_LENGTH} must be an integer, got {header_length!r}")
    json_length = len(body) if header_length is None else int(header_length)
    try:
        request = InferenceRequest.model_validate_json(body[:json_length])
    except ValidationError as error:
        raise RequestValidationError(error.errors()) from error
    for output in request.outputs or ():
        if output.name not in OUTPUT_TYPES:
            raise InputError(f"an output name must be one of {', '.join(OUTPUT_TYPES)}, got {output.name!r}")
    tensor, binary = request.inputs[0], body[json_length:]
    if (size := tensor.parameters and tensor.parameters.binary_data_size) != (len(binary) or None):
        raise InputError(f"binary_data_size is {size}, but {len(binary)} bytes follow the JSON")
    image_count = math.prod(tensor.shape) if tensor.datatype == "BYTES" else tensor.shape[0]
    if image_count > MAX_FILE_COUNT:
        raise InputError(f"a request may have at most {MAX_FILE_COUNT} images, got {image_count}")
    images = _read_files(tensor, binary) if tensor.datatype == "BYTES" else _read_pixels(tensor, binary)
    tensor.data = None  # as Python numbers it is many times larger, and the request outlives this call
    return request, [Upload(None, image) for image in images]


def _read_files(tensor: InputTensor, binary: bytes) -> list[bytes]:
    files, offset, expected_count = [], 0, math.prod(tensor.shape)
    try:
        if not binary:
            files = [base64.b64decode(text, validate=True) for text in np.array(tensor.data, object).flat]
        while offset < len(binary) and len(files) <= expected_count:
            start = offset + LENGTH_PREFIX.size
            offset = start + LENGTH_PREFIX.unpack_from(binary, offset)[0]
            files.append(binary[start:offset])
    except (binascii.Error, struct.error, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"BYTES data must be image files, in base64 or as binary tensor data: {error}") from error
    if len(files) != expected_count or offset != len(binary):
        raise InputError(f"shape {tensor.shape} requires {expected_count} complete elements, got {len(files)}")
    return files


def _read_pixels(tensor: InputTensor, binary: bytes) -> list[torch.Tensor]:
    if len(tensor.shape) != 4:
        raise InputError(f"a {tensor.datatype} input must have shape [B, C, H, W], got {tensor.shape}")
    dtype = np.dtype(DTYPES[tensor.datatype])
    try:
        values = np.frombuffer(binary, dtype) if binary else np.array(tensor.data, np.float64)
        with np.errstate(invalid="ignore", over="ignore"):
            pixels = values.reshape(tensor.shape).astype(dtype)
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(f"the data does not match shape {tensor.shape} and {tensor.datatype}: {error}") from error
    if dtype.kind == "u" and not np.array_equal(pixels.ravel(), values.ravel()):
        raise InputError(f"{tensor.datatype} data must be integers in [0, {np.iinfo(dtype).max}]")
    return list(torch.from_numpy(pixels))


def format_response(request: InferenceRequest, rows: list[Row], model_name: str) -> Response:
    outputs, buffers, rows = [], [], [{"under_attack": False} | row for row in rows]
    for requested in request.outputs or [RequestedOutput(name=name) for name in OUTPUT_TYPES]:
        name, datatype = requested.name, OUTPUT_TYPES[requested.name]
        values = [row[name] if row[name] is not None else "" if datatype == "BYTES" else -1 for row in rows]
        output: Row = {"name": name, "datatype": datatype, "shape": [len(rows)]}
        if (is_binary := requested.parameters and requested.parameters.binary_data) is None:
            is_binary = request.parameters is not None and request.parameters.binary_data_output
        if is_binary:
            buffers.append(_pack_values(values, datatype))
        outputs.append(
            output | ({"parameters": {"binary_data_size": len(buffers[-1])}} if is_binary else {"data": values})
        )
    content = {"model_name": model_name, "model_version": str(max(row["version"] for row in rows)), "outputs": outputs}
    if request.id is not None:
        content["id"] = request.id
    if not buffers:
        return JSONResponse(content)
    header = json.dumps(content).encode()
    headers = {HEADER_LENGTH: str(len(header))}
    return Response(header + b"".join(buffers), headers=headers, media_type="application/octet-stream")


def _pack_values(values: list[Any], datatype: str) -> bytes:
    if datatype != "BYTES":
        return np.array(values, DTYPES[datatype]).tobytes()
    return b"".join(LENGTH_PREFIX.pack(len(element)) + element for element in map(str.encode, values))


def create_protocol_router(service: PredictionService) -> APIRouter:
    router, model_name = APIRouter(prefix="/v2", tags=["Open Inference Protocol"]), service.settings.name

    async def check_model(name: str) -> None:
        if name != model_name:
            raise HTTPException(404, f"the model name must be {model_name!r}, got {name!r}")

    async def check_version(version: str) -> None:
        if version != str(service.version):
            raise HTTPException(404, f"the version in service is {service.version}, not {version!r}")

    def create_readiness_response(**fields: str) -> Response:
        """The protocol signals "false" with a 4xx status."""
        is_ready = service.runtime.health != "refusing"
        return JSONResponse(fields | {"ready": is_ready}, 200 if is_ready else 400)

    @router.get("")
    async def get_server_metadata() -> Row:
        return {"name": "rcmodel", "version": get_package_version("rckernels"), "extensions": ["binary_tensor_data"]}

    @router.get("/health/live")
    async def get_liveness() -> Row:
        return {"live": True}

    @router.get("/health/ready")
    async def get_readiness() -> Response:
        return create_readiness_response()

    model_router = APIRouter(dependencies=[Depends(check_model)])

    @model_router.get("")
    async def get_model_metadata() -> Row:
        return {
            "name": model_name,
            "versions": [str(service.version)],
            "platform": "rcmodel",
            "inputs": [{"name": "image", "datatype": "BYTES", "shape": [-1]}],
            "outputs": [{"name": name, "datatype": datatype, "shape": [-1]} for name, datatype in OUTPUT_TYPES.items()],
        }

    @model_router.get("/ready")
    async def get_model_readiness() -> Response:
        return create_readiness_response(name=model_name)

    @model_router.post("/infer")
    async def infer(request: Request) -> Response:
        """The one input is image files as BYTES [B], or pixels as UINT8, UINT16 or FP32 [B, C, H, W]."""
        service.check_capacity()
        parsed, uploads = parse_request(await request.body(), request.headers.get(HEADER_LENGTH))
        rows = await service.predict(uploads)
        for index, row in enumerate(rows):
            if "error" in row:
                raise InputError(f"cannot read image {index}: {row['error']}")
        return format_response(parsed, rows, model_name)

    router.include_router(model_router, prefix="/models/{name}")
    router.include_router(
        model_router, prefix="/models/{name}/versions/{version}", dependencies=[Depends(check_version)]
    )
    return router
