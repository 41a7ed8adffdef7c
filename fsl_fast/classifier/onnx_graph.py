"""A classifier as one ONNX graph. PyTorch traces the network and the head, and the photos' two ends are added."""

import copy
import logging
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto, helper
from torch import Tensor, nn

from fsl_fast._utils.errors import InputError
from fsl_fast._utils.tensors import evaluating
from fsl_fast.classifier.fitted import Fitted, Precomputed
from fsl_fast.classifier.onnx_nodes import Nodes, Value
from fsl_fast.classifier.onnx_photos import as_mask, as_squares, as_tiles, at_size_of
from fsl_fast.encoders.encoder import Encoder
from fsl_fast.methods import method_name
from fsl_fast.store.features import Features, PatchBatch

OPSET = 20
CPU = torch.device("cpu")
# The names of the traced part's two ends, in a graph of photos.
PIXELS = "prepared_pixels"
GRID = "map_of_patches"
SEEN = "probabilities_as_seen"
TRACED_LENGTHS = {"batch": 2, "down": 2, "across": 2}  # PyTorch would take a length of 1 for a fixed one


class _Graph(nn.Module):
    """The path from prepared pixels or embeddings to a task's outputs, as one module."""

    def __init__(self, encoder: Encoder | None, fitted: Fitted) -> None:
        super().__init__()
        self._encoder = encoder
        self._fitted = fitted
        _ = fitted.threshold  # now, so that its computation is not traced
        # As attributes, their weights belong to the graph.
        self.network = encoder.network if encoder else None
        self.tiles = encoder.tiles if encoder else None
        self.method = fitted.scorer.method
        self.head = fitted.scorer.head

    def outputs(self, inputs: Tensor) -> dict[str, Tensor]:
        fitted = self._fitted
        query = fitted.method.select_features(self._features(inputs), "query")
        scores = fitted.scorer.forward(self.head, query)
        if fitted.inspector is not None:
            scores = fitted.inspector.judged(query, scores)
        assert scores.similarity is not None
        probabilities = fitted.calibration.probabilities(scores.log_probs)
        outputs = fitted.task.graph_outputs(probabilities, scores.similarity, fitted)
        if scores.pixels is not None:
            outputs[SEEN] = scores.pixels
        if scores.maps is not None:
            outputs[GRID] = scores.maps.float()
        return outputs

    def forward(self, inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.outputs(inputs).values())

    def _features(self, inputs: Tensor) -> Features:
        support = self._fitted.support
        if self._encoder is None:
            return support.layout.features(inputs)
        features = self._encoder.forward(inputs, "query", layers=support.has_layers)
        if isinstance(features.patches, PatchBatch):  # they are rounded as `Encoder.encode` rounds them
            return replace(features, patches=replace(features.patches, grids=features.patches.grids.half().float()))
        return features


def build_graph(encoder: Encoder | None, fitted: Fitted) -> ModelProto:
    """Return the graph of a classifier. It computes in float32, whatever the encoder's precision is."""
    encoder, fitted = _on_plain_operators(encoder, fitted)
    if encoder is None or encoder.input_decoding is None:
        shape = encoder.image_shape if encoder else [fitted.support.row_width]
        return _traced(encoder, fitted, "embeddings", ["batch", *shape])

    decoding, nodes = encoder.input_decoding, Nodes("photo")
    photos = Value(nodes, "images")
    if encoder.tiles is None:
        model = _traced(encoder, fitted, PIXELS, ["batch", *decoding.shape])
        nodes.name(as_squares(photos, decoding), PIXELS)
    else:
        tile = encoder.tiles.tile
        model = _traced(encoder, fitted, PIXELS, ["down", "across", "batch", decoding.channels, tile, tile])
        nodes.name(as_tiles(photos, decoding, encoder.tiles), PIXELS)
    graph = model.graph
    graph.input[0].CopyFrom(helper.make_tensor_value_info("images", TensorProto.UINT8, ["batch", "height", "width", 3]))
    for place, node in enumerate(nodes.written):
        graph.node.insert(place, node)
    for output in graph.output:
        if output.name == GRID:
            _enlarge_map(graph, output)
        elif output.name == SEEN and fitted.finder is not None:
            _paint_mask(graph, output, fitted.finder.numbers)
    return model


def _enlarge_map(graph: GraphProto, output: ValueInfoProto) -> None:
    """Replace the output that has a value for each patch by one that has a value for each pixel."""
    nodes = Nodes("map")
    nodes.name(at_size_of(Value(nodes, "images"), Value(nodes, GRID)), "map")
    graph.node.extend(nodes.written)
    output.CopyFrom(helper.make_tensor_value_info("map", TensorProto.FLOAT, ["batch", "height", "width"]))


def _paint_mask(graph: GraphProto, output: ValueInfoProto, numbers: Sequence[int]) -> None:
    """Replace the output of the pixels' probabilities by each pixel's class number, at the photo's own size."""
    nodes = Nodes("mask")
    nodes.name(as_mask(Value(nodes, "images"), Value(nodes, SEEN), numbers), "mask")
    graph.node.extend(nodes.written)
    output.CopyFrom(helper.make_tensor_value_info("mask", TensorProto.UINT8, ["batch", "height", "width"]))


def _traced(encoder: Encoder | None, fitted: Fitted, input_name: str, shape: list[Any]) -> ModelProto:
    """Return the graph for float inputs of that shape, in which a name stands for an axis of any length."""
    named_axes = {axis: length for axis, length in enumerate(shape) if isinstance(length, str)}
    lengths = [TRACED_LENGTHS.get(length, length) for length in shape]
    example = torch.rand(lengths, generator=torch.Generator().manual_seed(0))
    with evaluating(fitted.method), _quietly():
        graph = _Graph(encoder, fitted).eval().requires_grad_(False)
        outputs = list(graph.outputs(example))  # what is made on first use is thereby made outside the trace
        try:
            program = torch.onnx.export(
                graph,
                (example,),
                input_names=[input_name],
                output_names=outputs,
                opset_version=OPSET,
                dynamic_shapes=(named_axes,),
                custom_translation_table=_translations(),
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            name = method_name(fitted.method)
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            hint = " Does it pass backend=self.backend to ops?" if name.startswith("custom:") else ""
            raise InputError(f"PyTorch cannot export {name} on this encoder to ONNX: {cause}{hint}") from error
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # they hold stack traces, with this machine's paths
    return program.model_proto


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
    precomputed = Precomputed(calibration, state, fitted.scorer.unit_means, defects=fitted.defects)
    return encoder, replace(fitted, method=method.cpu(), support=support, device=CPU, precomputed=precomputed)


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
