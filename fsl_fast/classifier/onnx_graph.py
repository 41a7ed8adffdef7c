"""A classifier as one ONNX graph: all but the resize."""

import copy
import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fsl_fast._utils.errors import InputError
from fsl_fast._utils.files import write_atomically
from fsl_fast.inference.fitted import Fitted
from fsl_fast.inference.scorer import Scorer
from fsl_fast.methods import method_name
from fsl_fast.methods.base import Method, evaluating
from fsl_fast.methods.proto import Proto
from fsl_fast.metrics import similarity

OUTPUTS = ("probabilities", "unknown")
LARGEST = 2**31 - 2**24  # bytes: a protobuf message holds 2 GiB


class _Graph(nn.Module):
    def __init__(self, fitted: Fitted, encoder: Method | None, head: Method) -> None:
        super().__init__()
        scorer = Scorer(head, fitted.support, fitted.support.labels, torch.device("cpu"))
        self.encoder, self.head = encoder, head
        self.classifier, self.means = scorer.classifier, scorer.unit_means
        self.scale, self.threshold = fitted.calibration.scale, max(fitted.threshold, -2.0)

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        query = self.encoder.embed(inputs, "query") if self.encoder else inputs
        log_probs = self.classifier(query[None])[0]
        return (self.scale * log_probs).softmax(-1), similarity(query, self.means) < self.threshold


def export_onnx(fitted: Fitted, path: Path) -> dict[str, Any]:
    """Returns what a caller must know, which the file's metadata holds too."""
    encoder, support = fitted.encoder_to_keep(), fitted.support
    if not (support.fits_in_memory or (isinstance(fitted.head, Proto) and fitted.head.prototypes == 1)):
        raise InputError("The graph would have to hold every support row. Fit with the default head, or with proto.")
    model, head = copy.deepcopy((encoder.model if encoder else None, fitted.head))
    head.backend = "reference"  # plain operators, which ONNX has too
    if model and sum(x.nbytes for x in model.state_dict().values()) > LARGEST:
        raise InputError("The encoder's weights pass the 2 GiB that one ONNX file holds.")
    decoding = encoder.decoding if encoder else None
    name, shape = "images" if decoding else "embeddings", encoder.image_shape if encoder else [support.width]
    with evaluating(head.cpu()), _quietly():
        try:
            program = torch.onnx.export(
                _Graph(fitted, model and model.cpu(), head).eval().requires_grad_(False),
                (torch.rand(3, *shape, generator=torch.Generator().manual_seed(0)),),
                input_names=[name],
                output_names=OUTPUTS,
                dynamic_shapes=({0: "batch"},),
                custom_translation_table=_translations(),
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise InputError(f"PyTorch cannot export {method_name(head)} on this encoder to ONNX: {cause}") from error
    assert program is not None
    interface = {
        "input": name,
        "shape": ["batch", *shape],
        "outputs": list(OUTPUTS),
        "classes": list(support.classes),
        "decoding": asdict(decoding) if decoding else None,
    }
    program.model.metadata_props.update({key: json.dumps(interface[key]) for key in ("classes", "decoding")})
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    write_atomically(path, program.model_proto.SerializeToString())
    return interface


def _translations() -> dict[Any, Any]:
    """For the two operators of the reference that PyTorch's exporter lacks."""
    from onnxscript import opset18 as op

    def searchsorted(in_order: Any, values: Any, right: bool = False) -> Any:
        is_before = (op.LessOrEqual if right else op.Less)(op.Unsqueeze(in_order, [-2]), op.Unsqueeze(values, [-1]))
        return op.ReduceSum(op.Cast(is_before, to=7), [-1], keepdims=0)  # type 7 is int64

    def stable_sort(values: Any, stable: bool = True, dim: int = -1, descending: bool = False) -> Any:
        return op.TopK(values, op.Gather(op.Shape(values), [dim]), axis=dim, largest=descending)

    return {torch.ops.aten.searchsorted.Tensor: searchsorted, torch.ops.aten.sort.stable: stable_sort}


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter's notes are about PyTorch's own insides."""
    loggers = {logger: logger.level for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir"))}
    try:
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger, level in loggers.items():
            logger.setLevel(level)
