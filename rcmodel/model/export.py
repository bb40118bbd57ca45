"""The classifier as one ONNX graph that includes its preprocessing, fallback and rejection."""

import copy
import logging
import warnings
from importlib.util import find_spec
from itertools import accumulate

import torch
from torch import Tensor, nn

from rcmodel.data.pixel_format import FULL_16_BIT_RANGE
from rcmodel.errors import InputError
from rcmodel.io.files import PathLike, atomic_path, check_writable
from rcmodel.io.json_conversion import format_json
from rcmodel.model.classifier import UNKNOWN, Classifier
from rcmodel.progress import log

OUTPUT_NAMES = "logits", "label", "level", "confidence"
# Released programs unpack the four outputs above, so the probability is an output only on request.
PROBABILITY_OUTPUT = "probability"


class _ExportedModel(nn.Module):
    def __init__(self, model: Classifier, output_count: int) -> None:
        super().__init__()
        self.model = model
        self.output_count = output_count
        self.level_offsets = torch.tensor([0, *accumulate(map(len, model.hierarchy.nodes[:-1]))])

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        judgement = self.model.judge(self.model.encoder(self.model.pixel_format.normalize(images)))
        label = (judgement.nearest + self.level_offsets).gather(1, judgement.level.clamp_min(0)[:, None])[:, 0]
        label = torch.where(judgement.level == UNKNOWN, UNKNOWN, label)
        outputs = judgement.logits, label, judgement.level, judgement.confidence, judgement.probability
        return outputs[: self.output_count]


def export(model: Classifier, path: PathLike, probability: bool = False) -> None:
    """Write an ONNX graph for any batch size and image size, whose first output is that of `model(images)`.

    The output `label` indexes the metadata entry `labels`, which lists the classes and then each level's groups. It
    and `level` are -1 for an unknown image. `probability` adds a fifth output.
    """
    if not (find_spec("onnx") and find_spec("onnxscript")):
        raise InputError("export needs onnx and onnxscript; in the checkout, run: pip install '.[onnx]'")
    check_writable(path)
    exported = copy.deepcopy(model).cpu()
    exported.load_state_dict(model.state_dict())  # runs the hooks with which a guard repairs corrupted weights
    output_names = (*OUTPUT_NAMES, PROBABILITY_OUTPUT) if probability else OUTPUT_NAMES
    pixel_format, dimension = model.pixel_format, torch.export.Dim
    dimensions = {0: dimension("batch"), 2: dimension("height"), 3: dimension("width")}
    if pixel_format.bands:
        dimensions[1] = dimension("bands")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists the optional packages that are not installed
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        program = torch.onnx.export(
            _ExportedModel(exported, len(output_names)).eval(),
            (torch.zeros(2, max(4, *pixel_format.bands) if pixel_format.bands else 3, 37, 41),),
            input_names=["images"],
            output_names=output_names,
            dynamic_shapes=[dimensions],
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    metadata = {
        "classes": model.classes,
        "labels": [node[-1] for nodes in model.hierarchy.nodes for node in nodes],
        "pixel_format": pixel_format.to_json(),
    }
    program.model.metadata_props.update({key: format_json(value) for key, value in metadata.items()})
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # they hold stack traces with this machine's paths
    with atomic_path(path) as partial_path:
        program.save(partial_path, external_data=False)
    if pixel_format.value_range not in (None, FULL_16_BIT_RANGE):
        log.info("The graph takes raw sensor values from %g to %g as float32.", *pixel_format.value_range or ())
