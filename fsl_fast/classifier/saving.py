"""A classifier as one safetensors file; docs/formats.md describes it."""

import copy
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fsl_fast._utils.errors import InputError
from fsl_fast._utils.tensors import own_tensors, set_tensors
from fsl_fast.classifier.encoder_choice import method_on
from fsl_fast.encoders.encoder import Encoder
from fsl_fast.inference.calibration import Calibration, Prior
from fsl_fast.inference.fitted import Fitted
from fsl_fast.inference.patches import PatchFitted
from fsl_fast.io.decoding import Decoding
from fsl_fast.io.tensor_files import Format, read_tensors, write_tensors
from fsl_fast.methods import MethodSource, stored_method
from fsl_fast.methods.base import Method
from fsl_fast.methods.models import ModelConfig, load_weights, stored_weights, with_backend
from fsl_fast.methods.run_config import RunConfig
from fsl_fast.store.embeddings import Embeddings, Part
from fsl_kernels import dispatch

FORMAT = Format("fslfast-classifier", 2)


def save_classifier(encoder: Encoder | None, fitted: Fitted, path: Path) -> None:
    network, method = encoder.network if encoder else None, fitted.method
    header: dict[str, Any] = FORMAT.stamp() | {
        "encoder": encoder and _described(encoder),
        **{key: value for key, value in fitted.summary().items() if key not in ("classes", "encoder")},
        "options": method.options,
        "unknown": fitted.unknown,
        "head_is_on_encoder": bool(network and method.backbone is network.backbone),
        "roles": fitted.record.get("roles", 1),
        "prior": fitted.prior,
        "seed": fitted.seed,
    }
    tensors = {"known": fitted.calibration.known, "means": fitted.scorer.unit_means}
    tensors |= stored_weights(network) if network else {}
    tensors |= _prefixed("method.", own_tensors(method, network)) | _prefixed("fitted.", fitted.head_tensors())
    for name, examples in (("support", fitted.support), ("real", fitted.real), ("names", fitted.names)):
        if examples is not None:
            own = {"labels": examples.labels.int(), "ids": examples.given_ids}
            for number, part in enumerate(examples.parts):
                own |= _prefixed(f"{number}.", {"embeddings": part.rows, "paths": part.paths, "numbers": part.numbers})
            tensors |= _prefixed(f"{name}.", own)
            header[name] = {"classes": list(examples.classes), "sources": [part.source for part in examples.parts]}
            header[name] |= {"encoder": examples.encoder, "ids_used": examples.ids_used}
    write_tensors(path, tensors, header)


def load_classifier(
    path: Path,
    method: MethodSource | None,
    backbone: str | nn.Module | None,
    device: torch.device,
    backend: str,
    precision: str | None,
) -> tuple[Encoder | None, Fitted]:
    """`method` and `backbone` are the user's own parts."""
    if path.is_dir():
        raise InputError(f"{path} is a folder, and a classifier is a file. Give a run as --model.")
    dispatch.resolve(backend, device)
    tensors, header = read_tensors(path, FORMAT)
    if header["format_version"] == 1:
        _migrate_from_version_1(header)
    kind = stored_method(header["method"], method if "custom:" in header["method"] else None, path)
    encoder = None
    if stored := header["encoder"]:
        blueprint = ModelConfig(**stored["blueprint"])
        network = blueprint.build(path, method if "custom:" in str(blueprint.method) else None, copy.deepcopy(backbone))
        load_weights(network, tensors, path)
        if stored["run"] and isinstance(network, Method):
            network.run_config = RunConfig(**stored["run"])
        decoding = Decoding.of(stored["decoding"]) if stored["decoding"] else None
        flags = bool(stored["run"]), stored["is_tuned"], precision or stored.get("precision", "float32")
        encoder = Encoder(network.eval(), stored["name"], decoding, blueprint.image_shape, device, *flags)
    support, real, names = (_examples(name, tensors, header) for name in ("support", "real", "names"))
    assert support is not None
    on = encoder if header["head_is_on_encoder"] and not kind.takes_patches else None
    options = header["options"]
    if on and (header["method"], options) == (blueprint.method, blueprint.options):
        options = {}  # it is the encoder's own network, which may be an instance of the user's
    chosen = method_on(on, support.embedding_width, kind, options, header["seed"]).to(device)
    record = (on.record if on else {}) | {key: header[key] for key in ("roles",) if key in header}
    set_tensors(chosen, _below("method.", tensors))
    return encoder, (PatchFitted if chosen.takes_patches else Fitted)(
        with_backend(chosen, backend),
        Prior(*header["prior"]),
        support,
        record,
        device,
        header["seed"],
        header["unknown"],
        real,
        is_tuned=bool(encoder and encoder.is_tuned),
        kept=Calibration(torch.tensor([header["scale"]]), tensors["known"], header["calibrated_on"]),
        head_state=_below("fitted.", tensors),
        unit_means=tensors.get("means"),
        names=names,
    )


def _migrate_from_version_1(header: dict[str, Any]) -> None:
    """What version 2 added may be absent. Beyond that, three things were done in another way."""
    if (encoder := header["encoder"]) and not encoder["run"]:
        encoder["blueprint"]["method"] = None  # a backbone alone stood under a `proto` with no weights
    if (
        encoder
        and header["method"] != encoder["blueprint"]["method"]
        and "custom:" in str(encoder["blueprint"]["method"])
    ):
        header["roles"] = 1  # another head on a user's run took both roles as one row
    if header["method"] == "proto" and not header["head_is_on_encoder"]:
        # Any option turned normalisation off, and the stored scale was fitted to that head.
        header["options"]["normalise"] = header["options"] == {"metric": "sqeuclidean"}


def _described(encoder: Encoder) -> dict[str, Any]:
    run = encoder.network.run_config if encoder.is_run and isinstance(encoder.network, Method) else None
    return {
        "name": encoder.name,
        "blueprint": asdict(ModelConfig.of(encoder.network, encoder.image_shape)),
        "decoding": encoder.decoding.as_json() if encoder.decoding else None,
        "run": asdict(run) if run else None,
        "is_tuned": encoder.is_tuned,
        "precision": encoder.precision,
    }


def _examples(name: str, tensors: dict[str, Tensor], header: dict[str, Any]) -> Embeddings | None:
    if (stored := header.get(name)) is None:
        return None
    own = _below(f"{name}.", tensors)
    parts = tuple(
        Part(own[f"{number}.embeddings"], own[f"{number}.paths"], source, (), own.get(f"{number}.numbers"))
        for number, source in enumerate(stored["sources"])
    )
    ids = own.get("ids"), stored.get("ids_used", 0)
    return Embeddings(parts, own["labels"].long(), stored["classes"], stored["encoder"], *ids)


def _prefixed(prefix: str, tensors: Mapping[str, Tensor | None]) -> dict[str, Tensor]:
    return {prefix + key: x for key, x in tensors.items() if x is not None}


def _below(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): x for key, x in tensors.items() if key.startswith(prefix)}
