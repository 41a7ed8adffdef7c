"""A classifier as one ONNX graph: all but the resize."""

import copy
import json
import logging
import math
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fsl_fast._utils.errors import InputError
from fsl_fast._utils.files import write_atomically
from fsl_fast._utils.tensors import evaluating
from fsl_fast.encoders.encoder import Encoder
from fsl_fast.encoders.network import Network, embed_with_layers
from fsl_fast.encoders.patch_encoder import PatchEncoder
from fsl_fast.encoders.tiles import TiledNetwork
from fsl_fast.inference.fitted import Fitted
from fsl_fast.inference.patches import PatchFitted
from fsl_fast.inference.scorer import max_cosine
from fsl_fast.methods import method_name

OUTPUTS = ("probabilities", "unknown", "score", "anomaly_score")
MAX_BYTES = 2**31 - 2**24  # a protobuf message holds 2 GiB


class _Graph(nn.Module):
    def __init__(self, network: Network | None, fitted: Fitted, outputs: int) -> None:
        super().__init__()
        self.outputs = outputs
        self.network, self.method, self.head = network, fitted.method, fitted.scorer.head
        self.means, self.shape = fitted.scorer.unit_means, fitted.scorer.support.sample(1).shape[2:]
        self.calibration, self.threshold = fitted.calibration, max(fitted.threshold, -2.0)
        self.embed = embed_with_layers if fitted.support.has_layers else lambda network, *given: network.embed(*given)

    def forward(self, inputs: Tensor) -> tuple[Tensor, ...]:
        rows = self.embed(self.network, inputs, "query") if self.network else inputs
        query = rows.flatten(1).unflatten(1, self.shape)[None]
        score = max_cosine(query, self.means)[0]
        return (self.calibration.probabilities(self.head(query))[0], score < self.threshold, score)[: self.outputs]


class _PatchGraph(nn.Module):
    def __init__(self, network: TiledNetwork, fitted: PatchFitted, outputs: Sequence[str]) -> None:
        super().__init__()
        self.network, self.head, self.calibration = network, fitted.head, fitted.calibration
        self.threshold, self.outputs = max(fitted.threshold, -1e30), outputs

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        features, patches = self.network(images)
        log_probs, score = self.head(features, patches.flatten(1, 2))
        outputs = self.calibration.probabilities(log_probs[None])[0], score < self.threshold, score, -score
        return tuple(x for name, x in zip(OUTPUTS, outputs, strict=True) if name in self.outputs)


def export_onnx(encoder: Encoder | None, fitted: Fitted, path: Path, *, scores: bool) -> dict[str, Any]:
    """The score must be asked for, since deployed programs unpack two outputs. A patch head always gives it."""
    support, name_of_method = fitted.support, method_name(fitted.method)
    if fitted.method.transductive:
        raise InputError(f"{name_of_method} is transductive: a graph's answers would change with the batch.")
    state = fitted.head_tensors()
    if not (support.fits_in_memory or state):
        raise InputError("The graph would have to hold every support row. Fit with the default head, or with proto.")
    if encoder and sum(x.nbytes for x in encoder.network.state_dict().values()) > MAX_BYTES:
        raise InputError("The encoder's weights pass the 2 GiB that one ONNX file holds.")
    network, method = copy.deepcopy((encoder.network if encoder else None, fitted.method))
    method.backend = "reference"  # plain operators, which ONNX has too
    calibration = replace(fitted.calibration, scale=fitted.calibration.scale.cpu())
    plain = replace(fitted, method=method.cpu(), device=torch.device("cpu"), head_state=state)
    plain.unit_means, plain.calibration, plain.threshold = fitted.scorer.unit_means, calibration, fitted.threshold
    network = network.cpu() if network else None
    outputs = OUTPUTS[: 4 if fitted.is_inspector else 3 if scores or method.takes_patches else 2]
    if fitted.is_inspector and fitted.threshold == -math.inf:  # or every part would pass
        outputs = tuple(name for name in outputs if name != "unknown")
    decoding = encoder.decoding if encoder else None
    name, shape = "images" if decoding else "embeddings", encoder.image_shape if encoder else [support.width]
    with evaluating(method), _quietly():
        if encoder and network and isinstance(plain, PatchFitted):
            patches = PatchEncoder(replace(encoder, network=network, device=plain.device), plain.side)
            shapes = Counter(patches.network.shape_for(*photo.size) for photo in plain.patches.values())
            decoding, shape = patches.decoding, [shape[0], *shapes.most_common(1)[0][0]]
            graph: nn.Module = _PatchGraph(patches.network, plain, outputs)
            graph.eval()(torch.zeros(1, *shape))  # so that what it makes on first use is made outside the trace
        else:
            graph = _Graph(network, plain, len(outputs))
        try:
            program = torch.onnx.export(
                graph.eval().requires_grad_(False),
                (torch.rand(3, *shape, generator=torch.Generator().manual_seed(0)),),
                input_names=[name],
                output_names=outputs,
                dynamic_shapes=({0: "batch"},),
                custom_translation_table=_translations(),
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            hint = " Does it pass backend=self.backend to ops?" * name_of_method.startswith("custom:")
            raise InputError(
                f"PyTorch cannot export {name_of_method} on this encoder to ONNX: {cause}{hint}"
            ) from error
    assert program is not None
    interface = {
        "input": name,
        "shape": ["batch", *shape],
        "outputs": list(outputs),
        "classes": list(support.classes),
        "decoding": decoding.as_json() if decoding else None,
    }
    program.model.metadata_props.update({key: json.dumps(interface[key]) for key in ("classes", "decoding")})
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    write_atomically(path, program.model_proto.SerializeToString())
    return interface


def _translations() -> dict[Any, Any]:
    """For operators that heads use and that PyTorch's exporter lacks."""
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
