"""A classifier as one safetensors file; docs/formats.md describes it."""

import copy
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fsl_fast._utils.devices import choose_device
from fsl_fast._utils.errors import InputError
from fsl_fast.classifier.embedder import Embedder
from fsl_fast.encoders.encoder import Choices, Encoder
from fsl_fast.inference.calibration import Calibration
from fsl_fast.inference.fitted import Fitted, choose_head
from fsl_fast.io.decoding import Decoding
from fsl_fast.io.tensor_files import Format, read_tensors, write_tensors
from fsl_fast.methods import MethodSource, method_class
from fsl_fast.metrics import Prior
from fsl_fast.models.blueprint import Blueprint, check_given, load_weights, stored_weights
from fsl_fast.runs.config import RunConfig
from fsl_fast.store.embeddings import Embeddings, Part

FORMAT = Format("fslfast-classifier", 1)


def save_classifier(fitted: Fitted, path: Path) -> None:
    encoder, calibration = fitted.encoder_to_keep(), fitted.calibration
    tensors = {"known": calibration.known} | (stored_weights(encoder.model) if encoder else {})
    header = FORMAT.stamp() | {
        "encoder": encoder and _described(encoder),
        **{key: value for key, value in fitted.summary().items() if key not in ("classes", "encoder")},
        "options": fitted.head.options,
        "head_is_on_encoder": bool(encoder and fitted.head.backbone is encoder.model.backbone),
        "prior": fitted.prior,
        "seed": fitted.embedder.choices.seed,
    }
    for name, examples in (("support", fitted.support), ("real", fitted.real)):
        if examples is not None:
            tensors[f"{name}.labels"] = examples.labels.int()
            for number, part in enumerate(examples.parts):
                tensors |= {f"{name}.{number}.embeddings": part.rows, f"{name}.{number}.paths": part.paths}
            sources = [part.source for part in examples.parts]
            header[name] = {"classes": list(examples.classes), "sources": sources, "encoder": examples.encoder}
    write_tensors(path, tensors, header)


def load_classifier(
    path: Path, choices: Choices, *, method: MethodSource | None = None, backbone: str | nn.Module | None = None
) -> Fitted:
    """`choices` say only how to compute. `method` and `backbone` are the user's own parts."""
    if path.is_dir():
        raise InputError(f"{path} is a folder, and a classifier is a file. Give a run as --model.")
    tensors, header = read_tensors(path, FORMAT)
    check_given("method", method, header["method"], path)
    encoder = None
    if stored := header["encoder"]:
        blueprint = Blueprint(**stored["blueprint"])
        model = blueprint.build(
            path, method if blueprint.method.startswith("custom:") else None, copy.deepcopy(backbone)
        )
        load_weights(model, tensors, path)
        decoding = Decoding(**stored["decoding"]) if stored["decoding"] else None
        model.run_config = RunConfig(**stored["run"]) if stored["run"] else None
        flags = {"is_run": bool(stored["run"]), "is_tuned": stored["is_tuned"]}
        encoder = Encoder(
            model.eval(), stored["name"], decoding, blueprint.image_shape, choose_device(choices.device), **flags
        )
    choices = replace(choices, seed=header["seed"])
    support, real = (_examples(name, tensors, header) for name in ("support", "real"))
    assert support is not None
    kind = method_class(method if method and header["method"].startswith("custom:") else header["method"])
    head, _ = choose_head(
        encoder if header["head_is_on_encoder"] else None,
        support,
        replace(choices, method=kind, options=header["options"]),
    )
    calibration = Calibration(header["scale"], tensors["known"], header["calibrated_on"])
    return Fitted(
        Embedder(choices, encoder), head, Prior(*header["prior"]), support, real, header["unknown"], calibration
    )


def _described(encoder: Encoder) -> dict[str, Any]:
    return {
        "name": encoder.name,
        "blueprint": asdict(Blueprint.of(encoder.model, encoder.image_shape)),
        "decoding": asdict(encoder.decoding) if encoder.decoding else None,
        "run": asdict(encoder.model.run_config) if encoder.model.run_config else None,
        "is_tuned": encoder.is_tuned,
    }


def _examples(name: str, tensors: dict[str, Tensor], header: dict[str, Any]) -> Embeddings | None:
    if (stored := header.get(name)) is None:
        return None
    parts = tuple(
        Part(tensors[f"{name}.{number}.embeddings"], tensors[f"{name}.{number}.paths"], source)
        for number, source in enumerate(stored["sources"])
    )
    return Embeddings(parts, tensors[f"{name}.labels"].to(torch.int64), stored["classes"], stored["encoder"])
