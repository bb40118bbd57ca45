"""The routes that only a learner has: labels, review, updates and downloads."""

import base64
import unicodedata
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Literal

from fastapi import APIRouter, Body, HTTPException, Query, Response
from fastapi.responses import FileResponse
from pydantic import AfterValidator, BaseModel, Field, StringConstraints

from rcmodel.data import Replay, find_name
from rcmodel.data.class_names import clean_name
from rcmodel.data.hierarchy import MAX_DEPTH
from rcmodel.server.database import COUNT_RETENTION, MAX_EVENT_COUNT, LabelEntry, Row
from rcmodel.server.learner import Learner
from rcmodel.server.publishing import list_published_models
from rcmodel.server.review import Reviewer
from rcmodel.server.workers import WorkerPool

MAX_LABEL_COUNT = 10_000  # per request
MAX_NAME_LENGTH = 200
RATE_BUCKET_COUNT = 60
THUMBNAIL_SIDE = 320


def validate_name(name: str) -> str:
    if not (name := clean_name(name)):
        raise ValueError("a name must not be blank")
    if any(unicodedata.category(character) == "Cc" for character in name):
        raise ValueError("a name must not contain control characters")
    return name


def validate_group(group: str) -> str:
    if (depth := len(group.split("/"))) >= MAX_DEPTH:
        raise ValueError(f"group depth must be < {MAX_DEPTH}, got {depth}")
    return group


Name = Annotated[str, StringConstraints(max_length=MAX_NAME_LENGTH), AfterValidator(validate_name)]


class Label(BaseModel):
    id: str = Field(max_length=64, description="From /predict.")
    label: Name = Field(description="A class name, known or new.")
    group: Annotated[Name, AfterValidator(validate_group)] | None = Field(None, description="For a new class.")


class LabelCount(BaseModel):
    label_count: int


def create_learning_router(learner: Learner) -> APIRouter:
    # An open page requests heat maps continuously, so they must not compete with predictions.
    explainer, renderer = WorkerPool("heat maps", is_background=True), WorkerPool("thumbnails")
    review_worker = WorkerPool("review")

    @asynccontextmanager
    async def run_workers(_: object) -> AsyncIterator[None]:
        with explainer, renderer, review_worker:
            yield

    router, database = APIRouter(lifespan=run_workers), learner.database
    reviewer = Reviewer(learner.runtime, database, learner.service.codec)

    @router.post("/labels")
    def add_labels(labels: Annotated[list[Label], Body(max_length=MAX_LABEL_COUNT)]) -> LabelCount:
        """Store all labels or none. Status 200 means that they and their images are on disk."""
        classes = learner.runtime.classes
        indices = {name: find_name(name, classes) for name in {row.label for row in labels}}
        spellings = {name: name if index is None else classes[index] for name, index in indices.items()}
        database.add_labels(LabelEntry(row.id, spellings[row.label], row.group) for row in labels)
        return LabelCount(label_count=database.label_count)

    @router.get("/labels")
    def list_labels(count: Annotated[int, Query(ge=1, le=1_000_000)] = 100) -> list[Row]:
        """Return the labeled images, the most recently labeled first. The key `given_label` holds the label."""
        return database.list_labeled_images(count)

    @router.post("/labels/withdraw")
    def withdraw_labels(ids: Annotated[list[Name], Body(max_length=MAX_LABEL_COUNT)]) -> LabelCount:
        """Remove the labels of these image ids. An update that they already caused stays."""
        database.add_labels(LabelEntry(image_id, None) for image_id in ids)
        return LabelCount(label_count=database.label_count)

    @router.get("/images")
    def list_images(count: Annotated[int, Query(ge=1, le=1000)] = 24) -> list[Row]:
        """Return the latest predictions, newest first."""
        return database.list_recent_images(count)

    @router.get("/images/{image_id}", response_class=Response)
    async def get_image(
        image_id: str, size: Annotated[int, Query(ge=16, le=2048)] = THUMBNAIL_SIDE, heatmap: bool = False
    ) -> Response:
        """Return a JPEG with a longer side of about `size`, optionally under the current version's heat map."""
        content = await (explainer if heatmap else renderer).run(reviewer.render_image, image_id, size, heatmap)
        return Response(content, media_type="image/jpeg", headers={"cache-control": "private, max-age=600"})

    @router.get("/rates")
    def get_rates(seconds: Annotated[int, Query(ge=300, le=COUNT_RETENTION)] = 3600) -> list[Row]:
        """Return the counts of answered, rejected, unreadable and corrected images in 60 intervals."""
        return database.get_rates(seconds, RATE_BUCKET_COUNT)

    @router.get("/review")
    async def get_review_groups(count: Annotated[int, Query(ge=1, le=200)] = 48) -> list[Row]:
        """Return the images most worth labeling, in groups of similar ones."""
        return await review_worker.run(reviewer.create_groups, count)

    @router.get("/examples")
    async def get_examples(name: str) -> list[str]:
        """Return known images of the class `name` as data URLs."""
        images = await renderer.run(reviewer.render_examples, name, THUMBNAIL_SIDE)
        return [f"data:image/jpeg;base64,{base64.b64encode(image).decode()}" for image in images]

    @router.get("/updates")
    def get_updates(count: Annotated[int, Query(ge=1, le=MAX_EVENT_COUNT)] = 100) -> Row:
        """Return the current version, the kept ones, the update that waits for approval, and the latest events."""
        snapshot = learner.snapshot
        return {
            "current": database.get_version(snapshot["version"]) | {"classes": snapshot["classes"]},
            "kept_versions": [
                database.get_version(version) | {"next_update": description}
                for version, description in reversed(snapshot["kept_versions"])
            ],
            "proposal": snapshot["proposal"],
            "events": database.list_events(count),
        }

    @router.post("/updates/restore")
    async def restore_version(version: Annotated[int, Body(embed=True)]) -> Row:
        """Undo every update since the kept `version`. The result has a new version number."""
        await learner.restore_version(version)
        return {"version": learner.snapshot["version"]}

    @router.post("/updates/merge")
    async def merge_classes(old: Annotated[Name, Body()], into: Annotated[Name, Body()]) -> Row:
        """Confirm that the class `old` is now labeled `into`."""
        await learner.merge_classes(old, into)
        return {"version": learner.snapshot["version"]}

    @router.post("/attack/dismiss", status_code=204)
    async def dismiss_attack() -> None:
        """End the attack state, until an attack is detected again."""
        await learner.dismiss_attack()

    @router.post("/updates/{decision}")
    async def decide_proposal(
        decision: Literal["approve", "reject"], proposal: Annotated[str, Body(embed=True)]
    ) -> Row:
        """`proposal` is the text from /updates, so that no other update is decided in its place."""
        await learner.decide_proposal(proposal, decision == "approve")
        return {"version": learner.snapshot["version"]}

    @router.get("/model", response_class=FileResponse)
    def download_model(replay: bool = False) -> FileResponse:
        """Return the latest published model file, or with `replay` the file of its replay images."""
        directory = learner.state.published_directory
        if not (models := list_published_models(directory) if directory.is_dir() else []):
            raise HTTPException(404, "no model is published; see `problems` in /status")
        if not (path := Replay.get_path_for_model(models[-1].path) if replay else models[-1].path).exists():
            raise HTTPException(404, "this model has no replay images")
        return FileResponse(path, filename=path.name)

    return router
