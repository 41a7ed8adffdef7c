"""Writes a classifier as an ONNX graph, but only one that answers as the classifier does."""

import json
import logging
import math
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from onnx import helper

from fsl_fast._utils.errors import InputError
from fsl_fast._utils.files import write_atomically
from fsl_fast.classifier.examples import ImageList
from fsl_fast.classifier.extractor import ImageStream
from fsl_fast.classifier.fitted import Fitted
from fsl_fast.classifier.onnx_check import differences, graph_answers, own_answers, too_large, trial_batches
from fsl_fast.classifier.onnx_graph import OPSET, build_graph
from fsl_fast.classifier.onnx_photos import check_decoding
from fsl_fast.classifier.turned_copies import turned_like
from fsl_fast.classifier.updating import with_support
from fsl_fast.encoders.backbones.library import LibraryModel
from fsl_fast.encoders.encoder import Encoder
from fsl_fast.encoders.precision import precision_like
from fsl_fast.methods import method_name
from fsl_fast.store.feature_set import SAME_IN_FEWER_BITS, FeatureSet

MAX_BYTES = 2**31 - 2**24  # a protobuf message holds 2 GiB
MAX_MOVED = 1.5 * SAME_IN_FEWER_BITS  # of an embedding's length; no rounding moves it so far
# How far float32 may move the answers of a classifier that is not fitted again, in units of the check's tolerances.
SLACK_WITHOUT_THRESHOLD = 5  # about what int8 does to `predict` itself
SLACK_WITH_THRESHOLD = 0.25  # random patterns, which stand in for lost photos, move less than real ones

logger = logging.getLogger(__name__)


def export_onnx(encoder: Encoder | None, fitted: Fitted, path: Path) -> dict[str, Any]:
    """Check the graph and write it. Return what its caller must know, and what the check has found."""
    _refuse_what_cannot_work(encoder, fitted)
    batches = trial_batches(encoder, fitted.support)
    predicted = own_answers(encoder, fitted, batches)
    exact, expected = fitted, predicted
    if encoder and _takes_shortcuts(encoder, fitted):
        encoder = replace(encoder, precision="float32", decodes_exactly=True)
        exact = _for_float32(encoder, fitted, batches)
        expected = own_answers(encoder, exact, batches)

    model = build_graph(encoder, exact)
    decoding = encoder.input_decoding if encoder else None
    metadata = {
        "classes": list(exact.classes),
        "threshold": exact.threshold if math.isfinite(exact.threshold) else None,
        **exact.thresholds_by_class(),
        "opset": OPSET,
        "decoding": decoding.as_json() if decoding else None,
    }
    if exact.finder is not None:
        metadata |= exact.finder.summary(exact.pixel_size)
    helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    content = model.SerializeToString()

    found = graph_answers(content, batches)
    gaps = differences(found, expected)
    if too_large(gaps):
        raise InputError(
            f"The graph of {method_name(exact.method)} differs from the classifier by {too_large(gaps)}, so it was not "
            "written. Fit with another method or encoder, or use 'fslfast serve'."
        )
    write_atomically(path, content)

    (graph_input,) = model.graph.input
    input_type = graph_input.type.tensor_type
    return {
        "input": graph_input.name,
        "dtype": helper.tensor_dtype_to_np_dtype(input_type.elem_type).name,
        "shape": [axis.dim_param or axis.dim_value for axis in input_type.shape.dim],
        "outputs": [output.name for output in model.graph.output],
        **metadata,
        "checked": [list(batch.shape) for batch in batches],
        "difference": max(differences(found, predicted).values()),
        "difference_in_float32": max(gaps.values()),
        "refitted": exact is not fitted,
    }


def _refuse_what_cannot_work(encoder: Encoder | None, fitted: Fitted) -> None:
    if fitted.method.transductive:
        raise InputError(
            f"{method_name(fitted.method)} is transductive: a graph's answers would change with the batch."
        )
    if encoder and sum(weight.nbytes for weight in encoder.network.state_dict().values()) > MAX_BYTES:
        raise InputError("The encoder's weights pass the 2 GiB that one ONNX file holds.")
    if encoder and encoder.input_decoding:
        check_decoding(encoder.input_decoding)
    if not find_spec("onnxruntime"):
        raise InputError("A graph is run before it is written, which needs the onnx extra: pip install onnxruntime")


def _takes_shortcuts(encoder: Encoder, fitted: Fitted) -> bool:
    """Return whether examples or queries are encoded in fewer bits, or from JPEGs that are decoded small."""
    if encoder.decoding is None or not isinstance(encoder.network.backbone, LibraryModel):
        return False
    return not all(record.is_exact for record in (encoder.record, fitted.support.encoder) if record)


def _for_float32(encoder: Encoder, fitted: Fitted, batches: list[np.ndarray]) -> Fitted:
    """Return a classifier whose examples and threshold suit this encoder, which computes as a graph does."""
    record = fitted.support.encoder
    if record is None or record.is_exact or not (fitted.has_examples and fitted.task.refits_for_graph):
        return fitted
    as_fitted = replace(encoder, precision=precision_like(record.precision, encoder.device))
    shifts = differences(own_answers(encoder, fitted, batches), own_answers(as_fitted, fitted, batches))
    if math.isinf(fitted.threshold) and not too_large(shifts, SLACK_WITHOUT_THRESHOLD):
        return fitted
    try:
        return _refitted(encoder, fitted)
    except InputError as error:
        is_measured = as_fitted.precision == "int8" or record.precision != "int8"  # which not every machine runs
        shift = too_large(shifts, SLACK_WITH_THRESHOLD) if is_measured else "an unknown amount"
        if shift:
            raise InputError(
                f"The examples were encoded in {record.precision}, and a graph's float32 moves an answer by {shift}. "
                f"They cannot be encoded again: {error} "
                "Export in the folder where they were fitted, or fit with --precision float32."
            ) from error
    return fitted


def _refitted(encoder: Encoder, fitted: Fitted) -> Fitted:
    """Return the classifier on its own photos, as this encoder sees them."""
    sets = [fitted.support, fitted.calibration_set] if fitted.calibration_set else [fitted.support]
    bad = fitted.inspection.bad
    for examples in [*sets, bad] if bad else sets:  # a missing file is to show before the long work
        for row in range(len(examples)):
            examples.file(row).content()
    logger.info("A graph computes in float32, so the examples are encoded again in that")
    support, *calibration_set = [_encoded_again(encoder, examples, fitted) for examples in sets]
    support = turned_like(support, fitted, encoder)
    refitted = with_support(replace(fitted, calibration_set=calibration_set[0] if calibration_set else None), support)
    if bad:
        refitted = refitted.with_bad(_encoded_again(encoder, bad, fitted))
    calibration = fitted.calibration
    if calibration.source == "support" and not len(calibration.known) and not calibration.labels:  # its scale was given
        return refitted.with_scale(float(fitted.calibration.scale))
    return refitted


def _encoded_again(encoder: Encoder, examples: FeatureSet, fitted: Fitted) -> FeatureSet:
    """Return the set with new features, and refuse files that have become other photos."""
    files = ImageList([examples.file(row) for row in range(len(examples))])
    again = ImageStream(encoder, files, False, fitted.progress, keeps_layers=examples.has_layers).collected()
    before = examples.vectors()
    moves = (again.vectors() - before).norm(dim=1) / before.norm(dim=1)
    if moves.max() > MAX_MOVED:
        raise InputError(f"{examples.path(int(moves.argmax()))} has become another photo.")
    changed = replace(examples, parts=again.parts, encoder=again.encoder)
    pairs = zip(again.patches, examples.patches, strict=False)  # a file holds the marks, but not where they came from
    return changed.with_patches([replace(new, marks=old.marks) for new, old in pairs]) if examples.marks else changed
