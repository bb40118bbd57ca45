"""The images and models of the paper's protocol, each computed once and stored in the work directory."""

import copy
import hashlib
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path

import torch
from paper_jobs import Job

import rcmodel
from rcmodel.acceleration import choose_device
from rcmodel.assessment.adapters.model_adapters import EventRecord, StaticModelAdapter, StreamBatch
from rcmodel.assessment.adapters.softmax_baseline import SoftmaxBaseline, train_softmax_baseline
from rcmodel.assessment.adapters.system_config import System
from rcmodel.assessment.evaluation_split import EvaluationSplit
from rcmodel.data import Hierarchy, ImageStore, LabeledImages, open_samples, read_image, sample_round_robin, to_float
from rcmodel.io.tensor_file import read_tensors, write_tensors
from rcmodel.model import DEFAULT_BACKBONE, Classifier, Encoder, EncoderConfig, open_backbone
from rcmodel.runtime import RuntimeSettings
from rcmodel.training import PRESETS, Augmentation, PrototypeObjective, Step

SHARD_COUNT = 12
TRAINING_FRACTION = 0.7
WARM_UP_STEPS, TOTAL_STEPS = 10, 200


@dataclass(frozen=True)
class ModelSpec:
    recipe: str  # paper, softmax or ours
    features: int  # N; the softmax baseline takes the shapes and the replay of our model of this size
    without: tuple[str, ...] = ()

    def __str__(self) -> str:
        return "-".join([self.recipe, str(self.features), *(["without", *self.without] if self.without else [])])


def compute_digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:8]


def add_model_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--device")
    add("--backbone", default=DEFAULT_BACKBONE)
    add("--weights", type=Path, help="the pretrained backbone, in place of a download")
    add("--size", type=int, help="the side of the backbone's input")
    add("--epochs", type=int)
    add("--flips", action=BooleanOptionalAction, default=True)
    add("--images", type=int, help="the maximum number of images to read, of train and of test")


class ModelStore:
    def __init__(self, options: Namespace) -> None:
        self.options = options
        classes = sorted(path.name for path in (options.data / "train").iterdir() if path.is_dir())
        self.hierarchy = Hierarchy.from_classes(classes, options.data / "hierarchy.yaml")
        names = "backbone", "size", "epochs", "flips"
        self.training = {name: getattr(options, name) for name in names}
        images = compute_digest(options.data.name, classes, options.images)
        self.key = compute_digest(images, self.training)
        paths = [options.work / "images" / f"{shard}.{images}.safetensors" for shard in range(SHARD_COUNT)]
        self.shards = tuple(Job(path, partial(self._decode_shard, shard, path)) for shard, path in enumerate(paths))
        self.get_system = cache(self._load_system)

    def create_job(self, model: ModelSpec) -> Job:
        return Job(self._get_path(model), partial(self._train_model, model), self.shards)

    def get_dependencies(self, model: ModelSpec) -> list[Job]:
        return [
            self.create_job(model),
            *([self.create_job(replace(model, recipe="ours"))] if model.recipe == "softmax" else []),
        ]

    @cached_property
    def split(self) -> EvaluationSplit:
        device = choose_device(self.options.device)
        additional, test = (LabeledImages(part.pixels.to(device), part.labels) for part in self._images[1:])
        return EvaluationSplit(self.hierarchy, additional, test, torch.arange(len(test.labels)))

    def create_untrained_system(self, model: ModelSpec) -> System:
        """Return the same network before any training, which then trains on the stream."""
        backbone = open_backbone(self.options.backbone, weights=self.options.weights)
        trained = self.get_system(model).model
        encoder = Encoder(trained.encoder.config, backbone.module)
        fresh = Classifier(encoder, self.hierarchy, model.features, trained.preset).to(trained.device).eval()
        fresh.augmentation = trained.augmentation
        return UntrainedSystem(fresh, self.hierarchy, "none", learning_rate=4e-4 if backbone.pretrained else 3e-3)

    def _get_path(self, model: ModelSpec) -> Path:
        return self.options.work / "models" / f"{model}.{self.key}.safetensors"

    def _decode_shard(self, shard: int, path: Path) -> None:
        tensors = {}
        for split in ("train", "test"):
            pairs = list(open_samples(self.options.data / split).pairs)
            labels = torch.tensor(self.hierarchy.indices([name for _, name in pairs]))
            order = sample_round_robin(labels, self.options.images or len(pairs), torch.Generator().manual_seed(0))
            rows = order.tensor_split(SHARD_COUNT)[shard]
            store = ImageStore([pairs[row] for row in rows.tolist()], tuple(read_image(pairs[0][0]).shape[1:]))
            tensors[f"{split}.pixels"] = store[torch.arange(len(store))]
            tensors[f"{split}.labels"] = torch.tensor(self.hierarchy.indices(store.labels))
        write_tensors(path, "images", tensors, {})

    @cached_property
    def _images(self) -> tuple[LabeledImages, ...]:
        """The training, stream and test images, each in round-robin order of class."""
        shards = [read_tensors(job.path, "images")[0] for job in self.shards]
        train, test = (
            [torch.cat([shard[f"{split}.{part}"] for shard in shards]) for part in LabeledImages._fields]
            for split in ("train", "test")
        )
        cut = round(TRAINING_FRACTION * len(train[1]))
        return LabeledImages(*(t[:cut] for t in train)), LabeledImages(*(t[cut:] for t in train)), LabeledImages(*test)

    def _train_model(self, model: ModelSpec) -> None:
        options, (pixels, labels) = self.options, self._images[0]
        names = [self.hierarchy.classes[label] for label in labels.tolist()]
        rows = [row for row, name in enumerate(names) if name not in model.without]
        data = pixels[rows], [names[row] for row in rows]
        arguments = {"hierarchy": options.data / "hierarchy.yaml", "weights": options.weights, "device": options.device}
        if model.recipe == "softmax":
            baseline = train_softmax_baseline(data, **arguments, **self.training)
            write_tensors(self._get_path(model), "softmax", baseline.state_dict(), {})
        else:
            preset = "paper" if model.recipe == "paper" else "default"
            trained = rcmodel.train(
                data, features=model.features, preset=preset, recipe="fine-tune", **arguments, **self.training
            )
            rcmodel.save(trained, self._get_path(model))

    def _load_system(self, model: ModelSpec) -> System:
        if model.recipe != "softmax":
            loaded = rcmodel.load(self._get_path(model), device=self.options.device)
            settings = RuntimeSettings.paper() if model.recipe == "paper" else RuntimeSettings()
            return System(loaded, loaded.hierarchy, "runtime", loaded.replay, settings)
        tensors = read_tensors(self._get_path(model), "softmax")[0]
        ours = self.get_system(replace(model, recipe="ours"))
        encoder: EncoderConfig = ours.model.encoder.config
        baseline = SoftmaxBaseline(
            Encoder(encoder, open_backbone(encoder.backbone, False, size=encoder.input_size).module), ours.hierarchy
        )
        baseline.load_state_dict(tensors)
        baseline.augmentation = ours.model.augmentation
        rate = self.options.softmax_rate
        return System(baseline.to(ours.device).eval(), ours.hierarchy, "fine-tune", ours.replay, learning_rate=rate)


class TrainingAdapter(StaticModelAdapter):
    """Runs one step of initial training per iteration."""

    reads_stream = True

    def __init__(self, model: Classifier, learning_rate: float, seed: int) -> None:
        super().__init__(model, model.hierarchy)
        self._step = Step(PrototypeObjective(model, PRESETS[model.preset]), learning_rate)
        self._augment, self._generator = Augmentation(model.augmentation["flips"]), torch.Generator().manual_seed(seed)

    def process_batch(self, batch: StreamBatch, is_disturbed: bool) -> list[EventRecord]:
        if is_disturbed:
            self.update_count += 1
            labels = torch.tensor(self.hierarchy.indices(batch.class_names), device=batch.labeled.device)
            self.module.train()
            self._step.objective.advance(self.update_count / TOTAL_STEPS)
            images = self._augment(to_float(batch.labeled), self._generator)
            self._step(images, labels, min(1, self.update_count / WARM_UP_STEPS))
            self.module.eval()
        return []


class UntrainedSystem(System):
    def create_adapter(self, seed: int) -> TrainingAdapter:
        return TrainingAdapter(copy.deepcopy(self.model), self.learning_rate, seed)
