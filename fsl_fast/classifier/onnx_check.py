"""Runs a graph beside its classifier, on photos of several shapes."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TypeAlias

import numpy as np
import torch
from PIL import Image

from fsl_fast._utils.errors import InputError
from fsl_fast.classifier.answering import Queries, answer
from fsl_fast.classifier.examples import ImageList
from fsl_fast.classifier.extractor import ImageStream
from fsl_fast.classifier.fitted import Fitted
from fsl_fast.encoders.encoder import Encoder
from fsl_fast.evaluation.report.heat_maps import upsampled
from fsl_fast.io.image_files import ImageFile
from fsl_fast.store.feature_set import FeatureSet, Part, spread_indices

Outputs: TypeAlias = dict[str, np.ndarray]  # of one batch, by name

# The height and the width of each batch's photos, in units of the encoder's size, and how many it has.
SHAPES = ((1, 1, 2), (1.5, 2, 1), (2.1, 1.1, 1), (1.2, 3.7, 1), (0.6, 0.7, 1))
MIN_SIDE = 32
EMBEDDING_BATCHES = (7, 1)
NOISE = 3  # in grey levels
# How far an output may be from the classifier's. Where its values pass 1, this is a share of the largest.
# For a mask it is the share of the pixels that differ.
TOLERANCES = {"score": 0.002, "probabilities": 0.01, "map": 0.02, "mask": 0.002}


def trial_batches(encoder: Encoder | None, support: FeatureSet) -> list[np.ndarray]:
    """Return inputs for the graph. They are like the examples, since scores near the threshold matter most."""
    generator = np.random.default_rng(0)
    if encoder is None:
        rows = support.take(spread_indices(len(support), sum(EMBEDDING_BATCHES))).as_rows().numpy()
        shares = [generator.dirichlet(np.full(len(rows), 0.3), count) for count in EMBEDDING_BATCHES]
        return [(of_batch @ rows).astype(np.float32) for of_batch in shares]
    decoding = encoder.input_decoding
    if decoding is None:
        return [generator.standard_normal((count, *encoder.image_shape), np.float32) for count in EMBEDDING_BATCHES]

    side = max(decoding.size, MIN_SIDE)
    photos = iter(_photos(support, sum(count for _, _, count in SHAPES), generator))
    batches = []
    for height, width, count in SHAPES:
        size = round(width * side), round(height * side)
        pixels = np.stack([np.asarray(next(photos).resize(size)) for _ in range(count)])
        noisy = pixels + generator.normal(0, NOISE, (*pixels.shape[:3], 1))
        batches.append(noisy.round().clip(0, 255).astype(np.uint8))
    return batches


def _photos(support: FeatureSet, count: int, generator: np.random.Generator) -> list[Image.Image]:
    """Return most of each of that many examples, or a random pattern where its file is gone."""
    photos = []
    for number in range(count):
        photo = Image.fromarray(generator.integers(256, size=(12, 12, 3), dtype=np.uint8))
        with suppress(InputError):
            photo = support.file(number * len(support) // count).open().convert("RGB")
        # The whole example would match itself, and have a score that no query has.
        photos.append(photo.crop((photo.width // 16, photo.height // 16, photo.width, photo.height)))
    return photos


def graph_answers(graph: bytes, batches: Sequence[np.ndarray]) -> list[Outputs]:
    """Return what ONNX Runtime makes of each batch."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # its errors are raised too
    options.intra_op_num_threads = torch.get_num_threads()
    try:
        session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        names = [output.name for output in session.get_outputs()]
        results = [session.run(names, {session.get_inputs()[0].name: batch}) for batch in batches]
    except Exception as error:  # its errors have no base class of their own
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"ONNX Runtime cannot run the graph, so it was not written: {cause}") from error
    return [dict(zip(names, result, strict=True)) for result in results]


def own_answers(encoder: Encoder | None, fitted: Fitted, batches: Sequence[np.ndarray]) -> list[Outputs]:
    """Return what `predict` makes of each batch, under the names of the graph's outputs."""
    results = []
    for batch in batches:
        with warnings.catch_warnings(action="ignore"):  # they would be about photos that the user never gave
            answers = answer(fitted, _queries(encoder, fitted.support, batch), top=len(fitted.support.classes))
        of_task = fitted.task.graph_outputs(answers.by_class, answers.similarity, fitted)
        outputs = {name: values.numpy() for name, values in of_task.items() if name in TOLERANCES}
        if answers.found:
            outputs["mask"] = np.stack([found.mask() for found in answers.found])
        if answers.maps:
            outputs["map"] = np.stack([upsampled(heat.values, heat.size) for heat in answers.maps])
        results.append(outputs)
    return results


def _queries(encoder: Encoder | None, support: FeatureSet, batch: np.ndarray) -> Queries:
    if encoder is None:
        return FeatureSet.of(Part.of(support.layout.features(torch.from_numpy(batch))))
    if encoder.decoding is None:
        return FeatureSet.of(Part.of(encoder.encode(torch.from_numpy(batch)).to(torch.device("cpu"))))
    files = [ImageFile.in_memory("a trial photo", Image.fromarray(pixels)) for pixels in batch]
    stream = ImageStream(encoder, ImageList(files), False, None, keeps_layers=support.has_layers, keeps_patches=False)
    return stream if support.has_patches else stream.collected()


def differences(found: Sequence[Outputs], expected: Sequence[Outputs]) -> dict[str, float]:
    """Return the largest difference in each output. It is infinite if a shape differs, or a value is no number."""
    largest = dict.fromkeys(expected[0], 0.0)
    for found_here, expected_here in zip(found, expected, strict=True):
        for name, values in expected_here.items():
            gap = np.inf
            if found_here[name].shape == values.shape and name == "mask":
                gap = np.mean(found_here[name] != values)
            elif found_here[name].shape == values.shape:
                gap = np.abs(found_here[name] - values).max() / max(np.abs(values).max(), 1)
            largest[name] = max(largest[name], float(gap) if np.isfinite(gap) else np.inf)
    return largest


def too_large(gaps: Mapping[str, float], slack: float = 1) -> str:
    """Describe those of these differences that pass `slack` times their tolerance. It is empty if none does."""
    return ", ".join(f"{gap:.2g} in its {name}" for name, gap in gaps.items() if gap > slack * TOLERANCES[name])
