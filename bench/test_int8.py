"""The photograph model from files to answers, against its bare backbone in torch, ONNX Runtime and OpenVINO.

The model is trained on 240 photographs of TrashNet, unless RCMODEL_BENCH_MODEL names a file that was trained on all.
Each peer decodes the same files and runs only the backbone. Its note gives the error of its tokens.
"""

import os
import subprocess
import sys
import tarfile
from functools import cache

import numpy as np
import pytest
import timm
import torch
from PIL import Image

import rcmodel
from rcmodel.acceleration import choose_fast_dtype, keep_freed_memory
from rcmodel.model.int8_encoder import create_int8_encoder

IMAGE_COUNT, CALIBRATION_COUNT, BULK_BATCH_SIZE = 24, 16, 4
TARGETS = {
    "ours": None,
    "timm": 2.5,
    "OpenVINO float": 2,
    "ONNX Runtime dynamic int8": 1.5,
    "OpenVINO static int8": 1,
}


class Workload:
    def __init__(self, directory):
        self.directory, training_paths = directory, sorted(directory.glob("trashnet/train/*/*"))
        self.paths = sorted(directory.glob("trashnet/test/*/*"))[::17][:IMAGE_COUNT]
        self.model_path = os.environ.get("RCMODEL_BENCH_MODEL", directory / "model.safetensors")
        if "RCMODEL_BENCH_MODEL" not in os.environ:
            pairs = [(path, path.parent.name) for path in training_paths[::8][:240]]
            rcmodel.train(pairs, self.model_path, device="cpu", replay=False)
        self.model = rcmodel.load(self.model_path, replay=False)
        self.config = self.model.encoder.config
        self.backbone = timm.create_model(self.config.backbone, img_size=self.config.input_size, num_classes=0).eval()
        self.backbone.load_state_dict(self.model.encoder.backbone.state_dict())
        self.backbone.global_pool, self.backbone.forward = "", self.backbone.forward_features
        self.calibration = [self.decode([path]) for path in training_paths[::100][:CALIBRATION_COUNT]]
        self.create_peer = cache(self.create_peer)

    def decode(self, paths):
        size = self.config.input_size[::-1]
        pixels = np.stack([Image.open(path).convert("RGB").resize(size, Image.Resampling.BILINEAR) for path in paths])
        mean, std = (255 * np.float32(values) for values in (self.config.mean, self.config.std))
        return np.ascontiguousarray(((pixels - mean) / std).transpose(0, 3, 1, 2))

    def create_peer(self, name, batch_size, thread_count):
        """Return a function from a decoded batch to its tokens. The runtimes get a static shape, their fastest."""
        if name == "timm":
            dtype = choose_fast_dtype("cpu")
            autocast = torch.autocast("cpu", dtype, enabled=dtype != torch.float32)
            return torch.inference_mode()(autocast(lambda batch: self.backbone(torch.from_numpy(batch)).float()))
        path = self.directory / f"{batch_size}.onnx"
        if not path.exists():
            example = torch.from_numpy(self.decode(self.paths[:batch_size]))
            torch.onnx.export(self.backbone, (example,), path, input_names=["x"], external_data=False, verbose=False)
        if name.startswith("ONNX"):
            return create_onnx_runtime_peer(path, thread_count)
        openvino = pytest.importorskip("openvino")
        graph = openvino.Core().read_model(path)
        if "int8" in name:
            nncf = pytest.importorskip("nncf")
            batches = np.concatenate(self.calibration).reshape(-1, batch_size, *self.calibration[0].shape[1:])
            graph = nncf.quantize(graph, nncf.Dataset(list(batches)), model_type=nncf.ModelType.TRANSFORMER)
        compiled = openvino.Core().compile_model(graph, "CPU", {"INFERENCE_NUM_THREADS": thread_count})
        return lambda batch: compiled(batch)[0]

    @torch.no_grad()
    def describe_error(self, run, batch_size):
        batch = self.decode(self.paths[:batch_size])
        expected = self.backbone(torch.from_numpy(batch))
        return f"token error {(torch.as_tensor(run(batch)) - expected).norm() / expected.norm():.1%}"


def create_onnx_runtime_peer(path, thread_count):
    onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    quantization, quantized_path = pytest.importorskip("onnxruntime.quantization"), path.with_suffix(".int8.onnx")
    if not quantized_path.exists():
        graph = onnx.load(path)
        del graph.graph.value_info[:]  # the quantiser infers the shapes again, and rejects the exporter's
        quantization.quantize_dynamic(graph, quantized_path, ["MatMul"], per_channel=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    session = onnxruntime.InferenceSession(quantized_path, options)
    return lambda batch: session.run(None, {"x": batch})[0]


@pytest.fixture(scope="module")
def workload(shared, tmp_path_factory):
    keep_freed_memory()  # for every implementation alike
    with tarfile.open(shared / "trashnet.tar.xz") as archive:
        archive.extractall(directory := tmp_path_factory.mktemp("int8"), filter="data")
    return Workload(directory)


@pytest.fixture(params=sorted({1, torch.get_num_threads()}), ids="{} threads".format)
def thread_count(request):
    previous = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield request.param
    torch.set_num_threads(previous)


@pytest.mark.parametrize("implementation", TARGETS)
@pytest.mark.parametrize("mode", ["one by one", "in bulk"])
def test_predict(compare_timing, workload, thread_count, mode, implementation):
    paths, batch_size = workload.paths, BULK_BATCH_SIZE if mode == "in bulk" else 1
    if implementation == "ours":
        backbone = create_int8_encoder(workload.model.encoder).backbone
        note = workload.describe_error(
            lambda x: backbone.norm(backbone.blocks(backbone.embed_images(torch.from_numpy(x)))), batch_size
        )
        calls = [paths] if mode == "in bulk" else paths

        def run():
            return [rcmodel.predict(workload.model, images) for images in calls]

        rcmodel.predict(workload.model, paths[0])
    else:
        peer = workload.create_peer(implementation, batch_size, thread_count)
        note = workload.describe_error(peer, batch_size)

        def run():
            return [peer(workload.decode(paths[i : i + batch_size])) for i in range(0, len(paths), batch_size)]

    work = f"{len(paths)} photographs {mode}, {thread_count} threads"
    compare_timing(work, implementation, run, target=TARGETS[implementation], rounds=1, warmup=0, note=note)


def test_first_answer(compare_timing, workload, pytestconfig):
    options = {"check": True, "capture_output": True, "cwd": pytestconfig.rootpath}
    command = [sys.executable, "-m", "rcmodel", "predict", workload.model_path, workload.paths[0], "--device", "cpu"]
    compare_timing("one photograph, start to exit", "ours", lambda: subprocess.run(command, **options), rounds=3)
