"""The path of a prediction: admission, decoding, batching and storage."""

import asyncio
import math
import os
import secrets
from collections.abc import Sequence
from itertools import batched
from typing import NamedTuple

import torch
from torch import Tensor

from rcmodel.errors import InputError
from rcmodel.progress import log
from rcmodel.runtime import Runtime
from rcmodel.server.database import Database, Row, StorageError, get_outcome
from rcmodel.server.image_codec import ImageCodec, StoredImage, stack_images
from rcmodel.server.metrics import Metrics
from rcmodel.server.settings import ServerSettings
from rcmodel.server.workers import OperatorWorker, UpdateWorker, WorkerPool

MAX_BATCH_SIZE = 32
MAX_DECODER_COUNT = 4  # bounds the memory of full-size images


class OverloadError(RuntimeError):
    """`max_pending` images already wait for an answer."""


class Deployment(NamedTuple):
    """What answers. A replica replaces it as a whole."""

    runtime: Runtime
    version_offset: int = 0  # the published version that a replica loaded, since its runtime counts from 0


class Upload(NamedTuple):
    path: str | None  # the client's name for the file
    content: bytes | Tensor


class _QueuedImage(NamedTuple):
    pixels: Tensor
    id: str
    result: asyncio.Future[Row]


class PredictionService:
    """Without a `database`, as in a replica, images are neither stored nor monitored, and their id is None."""

    def __init__(self, deployment: Deployment, settings: ServerSettings, database: Database | None) -> None:
        self.deployment, self.settings, self.database = deployment, settings, database
        self.codec, self.metrics = ImageCodec.from_model(deployment.runtime.model), Metrics()
        self.pending_count = 0
        self.problems: dict[str, str] = {}  # the error message of each job that currently fails
        self._queue: asyncio.Queue[_QueuedImage] = asyncio.Queue()
        self._decoders = WorkerPool("decoding", min(MAX_DECODER_COUNT, os.cpu_count() or 1))
        self._writer, self.update_worker = WorkerPool("storage"), UpdateWorker()
        self._unanswered_count = 0  # images that are queued or in a batch
        # An operator waits for its slowest thread, so it stalls whenever decoding or HTTP preempts one. Two concurrent
        # batches on half of the cores each leave no core idle. A lone image gets all cores, unless an update runs.
        thread_count = torch.get_num_threads() if deployment.runtime.model.device.type == "cpu" else 1
        self._single_worker = WorkerPool("inference")
        halves = [(thread_count + 1) // 2, thread_count // 2] if thread_count > 1 else []
        workers: list[WorkerPool] = [OperatorWorker("inference", count) for count in halves]
        self._batch_workers = workers or [self._single_worker]

    @property
    def runtime(self) -> Runtime:
        return self.deployment.runtime

    @property
    def version(self) -> int:
        runtime, version_offset = self.deployment
        return version_offset + runtime.version

    def close(self) -> None:
        for pool in (self.update_worker, self._decoders, self._single_worker, *self._batch_workers, self._writer):
            pool.shutdown()

    def set_problem(self, job: str, error: Exception | None) -> None:
        """Record that `job` fails with `error`, or that it works again."""
        if error is None:
            self.problems.pop(job, None)
        elif self.problems.get(job) != (message := str(error) or repr(error)):
            self.problems[job] = message
            log.error("%s failed: %s", job, message, exc_info=not isinstance(error, OSError | InputError) and error)

    def check_capacity(self) -> None:
        if self.pending_count >= self.settings.max_pending:
            raise OverloadError(
                f"the server is overloaded: {self.pending_count} images wait, and max_pending is "
                f"{self.settings.max_pending}; retry later"
            )

    async def predict(self, uploads: Sequence[Upload], counts_unreadable: bool = True) -> list[Row]:
        """Return a `predict --json` row with `id` and `version` for each upload."""
        self.check_capacity()
        self.pending_count += len(uploads)
        try:
            with self.metrics.latency.time():
                rows = [row for chunk in batched(uploads, MAX_BATCH_SIZE) for row in await self._predict_chunk(chunk)]
        finally:
            self.pending_count -= len(uploads)
        if counts_unreadable and (unreadable_count := sum("error" in row for row in rows)):
            await self.count_unreadable(unreadable_count)
        return rows

    async def count_unreadable(self, count: int) -> None:
        self.metrics.images.labels("unreadable").inc(count)
        if self.database:
            try:
                await self._writer.run(self.database.add_unreadable_count, count)
            except StorageError as error:
                self.set_problem("Storing images", error)

    async def run_batches(self) -> None:
        await asyncio.gather(*map(self._run_worker_batches, self._batch_workers))

    async def _run_worker_batches(self, worker: WorkerPool) -> None:
        """A batch is what arrived during the previous one, so a single request never waits for others."""
        while True:
            batch = [await self._queue.get()]
            max_size = min(MAX_BATCH_SIZE, math.ceil(self._unanswered_count / len(self._batch_workers)))
            while len(batch) < max_size and not self._queue.empty():
                batch.append(self._queue.get_nowait())
            self.metrics.batch_size.observe(len(batch))
            is_alone = self.pending_count == 1 and not (self.update_worker.is_busy or self.runtime.is_updating)
            try:
                results = await (self._single_worker if is_alone else worker).run(self._answer_batch, batch)
            except Exception as error:
                self.set_problem("Predicting", error)
                for image in batch:
                    if not image.result.done():
                        image.result.set_exception(error)
            else:
                self.set_problem("Predicting", None)
                for image, result in zip(batch, results, strict=True):
                    if not image.result.done():
                        image.result.set_result(result)
            self._unanswered_count -= len(batch)

    def _answer_batch(self, batch: Sequence[_QueuedImage]) -> list[Row]:
        pixels, ids = stack_images([image.pixels for image in batch]), [image.id for image in batch]
        runtime, version_offset = self.deployment
        answers = runtime.answer(pixels, ids, buffer=self.database is not None)
        return [
            prediction.as_json()
            | {"id": image_id if self.database else None, "version": version_offset + answers.version}
            for prediction, image_id in zip(answers.predictions, ids, strict=True)
        ]

    async def _predict_chunk(self, uploads: Sequence[Upload]) -> list[Row]:
        results = await asyncio.gather(*map(self._predict_upload, uploads))
        stored = [result for result in results if "error" not in result[0]]
        for row, _ in stored:
            self.metrics.images.labels(get_outcome(row)).inc()
        if self.database and stored:
            try:
                await self._writer.run(self.database.add_images, *zip(*stored, strict=True))
                self.set_problem("Storing images", None)
            except StorageError as error:  # the answers stay valid, but the images cannot be labeled
                self.set_problem("Storing images", error)
                for row, _ in stored:
                    row["id"] = None
        return [row for row, _ in results]

    async def _predict_upload(self, upload: Upload) -> tuple[Row, StoredImage | None]:
        try:
            pixels, image = await self._decoders.run(self.codec.decode_upload, upload.content)
        except InputError as error:
            return {"path": upload.path, "error": str(error), "id": None, "version": self.version}, None
        result: asyncio.Future[Row] = asyncio.get_running_loop().create_future()
        self._queue.put_nowait(_QueuedImage(pixels, secrets.token_hex(8), result))
        self._unanswered_count += 1
        return await result | {"path": upload.path}, image
