"""A stateless server that follows the versions which a learner publishes."""

import asyncio
from pathlib import Path

from rcmodel.errors import InputError
from rcmodel.model import load
from rcmodel.runtime import Runtime
from rcmodel.server.database import Row
from rcmodel.server.image_codec import ImageCodec
from rcmodel.server.prediction_service import Deployment, PredictionService
from rcmodel.server.publishing import PublishedModel, find_latest_model, read_attack_state
from rcmodel.server.settings import ServerSettings

POLL_INTERVAL = 1.0  # seconds


class Replica:
    """`source` is a directory of published models, or one model file."""

    def __init__(self, source: Path, settings: ServerSettings) -> None:
        self._source, self._device = source, settings.device
        self._published = find_latest_model(source)
        self.service = PredictionService(self._load_deployment(self._published), settings, None)

    def close(self) -> None:
        self.service.close()

    def get_status(self) -> Row:
        service = self.service
        return {"role": "replica", "version": service.version, "classes": service.runtime.classes, "label_count": 0}

    async def run_updates(self) -> None:
        while True:
            await asyncio.sleep(POLL_INTERVAL)
            try:
                await self.service.update_worker.run(self._load_latest_model)
                self.service.set_problem("Following the learner", None)
            except Exception as error:  # the loaded version goes on answering
                self.service.set_problem("Following the learner", error)

    def _load_latest_model(self) -> None:
        """Load a new version, or the same one again if its weights are damaged beyond repair."""
        latest = find_latest_model(self._source)
        if latest != self._published or self.service.runtime.health != "sound":
            deployment = self._load_deployment(latest)
            if ImageCodec.from_model(deployment.runtime.model) != self.service.codec:
                raise InputError(f"{latest.path} has another input size or pixel format; restart the replica to use it")
            self.service.deployment, self._published = deployment, latest
        self._apply_attack_state(self.service.runtime)

    def _load_deployment(self, published: PublishedModel) -> Deployment:
        model = load(published.path, device=self._device, replay=False)
        self._apply_attack_state(runtime := Runtime(model, saved=published.path))
        return Deployment(runtime, published.version)

    def _apply_attack_state(self, runtime: Runtime) -> None:
        """A replica gets no labels, so only the learner can detect an attack."""
        (runtime.declare_attack if read_attack_state(self._source) else runtime.dismiss_attack)()
