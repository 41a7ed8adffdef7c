"""A classifier as one ONNX graph: all but the resize."""

import copy
import json
import logging
import math
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fsl_fast._utils.errors import InputError
from fsl_fast._utils.files import write_atomically
from fsl_fast._utils.tensors import evaluating
from fsl_fast.classifier.fitted import Fitted, Precomputed
from fsl_fast.encoders.encoder import Encoder
from fsl_fast.methods import method_name
from fsl_fast.store.features import Features

MAX_BYTES = 2**31 - 2**24  # a protobuf message holds 2 GiB
CPU = torch.device("cpu")


class _Graph(nn.Module):
    """The path from pixels or embeddings to a task's outputs, as one module."""

    def __init__(self, encoder: Encoder | None, fitted: Fitted) -> None:
        super().__init__()
        self._encoder = encoder
        self._fitted = fitted
        self._threshold = fitted.threshold
        # As attributes, their weights belong to the graph.
        self.network = encoder.network if encoder else None
        self.tiles = encoder.tiles if encoder else None
        self.method = fitted.scorer.method
        self.head = fitted.scorer.head

    def outputs(self, inputs: Tensor) -> dict[str, Tensor]:
        fitted = self._fitted
        query = fitted.method.select_features(self._features(inputs), "query")
        scores = fitted.scorer.forward(self.head, query)
        assert scores.similarity is not None
        probabilities = fitted.calibration.probabilities(scores.log_probs)
        return fitted.task.graph_outputs(probabilities, scores.similarity, self._threshold)

    def forward(self, inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.outputs(inputs).values())

    def _features(self, inputs: Tensor) -> Features:
        support = self._fitted.support
        if self._encoder is None:
            return support.layout.features(inputs)
        return self._encoder.forward(inputs, "query", layers=support.has_layers)


def export_onnx(encoder: Encoder | None, fitted: Fitted, path: Path) -> dict[str, Any]:
    """Write the graph, and return what its caller must know."""
    name = method_name(fitted.method)
    if fitted.method.transductive:
        raise InputError(f"{name} is transductive: a graph's answers would change with the batch.")
    if encoder and sum(weight.nbytes for weight in encoder.network.state_dict().values()) > MAX_BYTES:
        raise InputError("The encoder's weights pass the 2 GiB that one ONNX file holds.")
    encoder, fitted = _on_plain_operators(encoder, fitted)
    decoding = encoder.input_decoding if encoder else None
    input_name = "images" if decoding else "embeddings"
    shape = _input_shape(encoder, fitted)
    example = torch.rand(3, *shape, generator=torch.Generator().manual_seed(0))
    with evaluating(fitted.method), _quietly():
        graph = _Graph(encoder, fitted).eval().requires_grad_(False)
        outputs = list(graph.outputs(example[:2]))  # what is made on first use is thereby made outside the trace
        try:
            program = torch.onnx.export(
                graph,
                (example,),
                input_names=[input_name],
                output_names=outputs,
                dynamic_shapes=({0: "batch"},),
                custom_translation_table=_translations(),
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            hint = " Does it pass backend=self.backend to ops?" if name.startswith("custom:") else ""
            raise InputError(f"PyTorch cannot export {name} on this encoder to ONNX: {cause}{hint}") from error
    assert program is not None
    interface = {
        "input": input_name,
        "shape": ["batch", *shape],
        "outputs": outputs,
        "classes": list(fitted.support.classes),
        "decoding": decoding.as_json() if decoding else None,
    }
    program.model.metadata_props.update({key: json.dumps(interface[key]) for key in ("classes", "decoding")})
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # they hold stack traces, with this machine's paths
    write_atomically(path, program.model_proto.SerializeToString())
    return interface


def _on_plain_operators(encoder: Encoder | None, fitted: Fitted) -> tuple[Encoder | None, Fitted]:
    """Return copies that compute on the CPU in float32, with operators that ONNX has too."""
    state = fitted.scorer.head_state()
    if not (fitted.support.fits_in_memory or state):
        raise InputError("The graph would have to hold every support row. Fit with the default method, or with proto.")
    network, method = copy.deepcopy((encoder.network if encoder else None, fitted.method))
    method.backend = "reference"
    if encoder and network:
        encoder = replace(encoder, network=network, device=CPU, precision="float32")
    support = fitted.support
    if fitted.scorer.validated is not None:  # its coreset need not be chosen again
        support = support.with_patches(fitted.scorer.validated.patches)
    calibration = replace(fitted.calibration, scale=fitted.calibration.scale.cpu())
    precomputed = Precomputed(calibration, state, fitted.scorer.unit_means)
    return encoder, replace(fitted, method=method.cpu(), support=support, device=CPU, precomputed=precomputed)


def _input_shape(encoder: Encoder | None, fitted: Fitted) -> list[int]:
    """Return the shape of one input. Where that follows a photo's, it is the shape of most examples."""
    if encoder is None:
        return [fitted.support.row_width]
    shapes = Counter(tuple(encoder.input_shape_for(photo.size)) for photo in fitted.support.patches)
    return list(shapes.most_common(1)[0][0]) if shapes else encoder.input_shape_for()


def _translations() -> dict[Any, Any]:
    """Return translations of the operators that heads use and that PyTorch's exporter lacks."""
    from onnxscript import opset18 as op

    def searchsorted(in_order: Any, values: Any, right: bool = False) -> Any:
        is_before = (op.LessOrEqual if right else op.Less)(op.Unsqueeze(in_order, [-2]), op.Unsqueeze(values, [-1]))
        return op.ReduceSum(op.Cast(is_before, to=7), [-1], keepdims=0)  # type 7 is int64

    def stable_sort(values: Any, stable: bool = True, dim: int = -1, descending: bool = False) -> Any:
        return op.TopK(values, op.Gather(op.Shape(values), [dim]), axis=dim, largest=descending)

    def cdist(left: Any, right: Any, p: float, mode: Any = None) -> Any:
        gaps = op.Abs(op.Sub(op.Unsqueeze(left, [-2]), op.Unsqueeze(right, [-3])))
        if not 0 < p < math.inf:
            raise ValueError(f"cdist has no translation for p = {p}")
        return op.Pow(op.ReduceSum(op.Pow(gaps, float(p)), [-1], keepdims=0), 1 / p)

    aten = torch.ops.aten
    return {aten.searchsorted.Tensor: searchsorted, aten.sort.stable: stable_sort, aten._cdist_forward.default: cdist}


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence the exporter, whose notes are about PyTorch's own insides."""
    loggers = {logger: logger.level for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir"))}
    try:
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger, level in loggers.items():
            logger.setLevel(level)
