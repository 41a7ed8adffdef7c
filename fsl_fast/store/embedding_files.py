"""Files of embeddings: those that `fslfast embed` writes, and those of other programs."""

import json
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fsl_fast._utils.errors import InputError, listed
from fsl_fast._utils.files import writing_atomically
from fsl_fast.io.matlab import read_xlsa
from fsl_fast.io.tensor_files import (
    MAX_COPIED,
    Format,
    memory_map,
    npy_header,
    npy_view,
    read_only,
    read_tensors,
    write_tensors,
)
from fsl_fast.io.trees import check_expansion
from fsl_fast.store.buffer import empty_tensor
from fsl_fast.store.encoder_record import EncoderRecord, check_read_alike
from fsl_fast.store.feature_set import FeatureSet, Part
from fsl_fast.store.features import RowLayout

FORMAT = Format("fslfast-embeddings", 1)
WRITTEN_SUFFIXES = (".safetensors", ".npz")
SUFFIXES = (*WRITTEN_SUFFIXES, ".npy", ".mat")
SPLIT_NAMES = ("train", "val", "test")
ROW_NAMES = ("embeddings", "features", "x")
LABEL_NAMES = ("labels", "y")
NOTE_SUFFIXES = (".md", ".txt", ".json")  # of files that may lie in a folder of embeddings
OBJECTS: Any = object()  # stands in for an array of Python objects, which is never read
SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})")


class EmbeddingFile(NamedTuple):
    features: FeatureSet
    splits: Any  # each row's split, or None
    job: str | None  # the id that the shards of one `embed` share


def shard_path(path: Path, rank: int, ranks: int) -> Path:
    return path if ranks == 1 else path.with_stem(f"{path.stem}-{rank:05d}-of-{ranks:05d}")


def shards_of(path: Path) -> list[Path]:
    return [file for file in sorted(path.parent.glob(f"*-of-*{path.suffix}")) if _whole_stem(file) == path.stem]


def embedding_files(path: Path) -> list[Path]:
    """Return what a path stands for: itself, its shards, or the files of a folder that holds only embeddings."""
    if path.is_dir():
        entries = sorted(entry for entry in path.iterdir() if not entry.name.startswith("."))
        files = [entry for entry in entries if entry.suffix.lower() in (*WRITTEN_SUFFIXES, ".npy")]
        if not all(entry.suffix.lower() in NOTE_SUFFIXES for entry in set(entries) - set(files)):
            return []
        files = [file for file in files if file.suffix != ".npy" or not re.fullmatch("(.*_)?labels", file.stem)]
    elif path.suffix.lower() not in SUFFIXES:
        return []
    else:
        files = shards_of(path)
        if path.exists() and files:
            raise InputError(f"{path} lies beside shards of its name, such as {files[0].name}. Remove the older.")
        if path.exists():
            return [path]
    _check_shards(files)
    return files


def are_large(files: list[Path]) -> bool:
    """Return whether the files are together too large to copy, so that each must be mapped."""
    return sum(file.stat().st_size for file in files) > MAX_COPIED


def read_embeddings(files: list[Path], *, labelled: bool, mapped: bool = False) -> FeatureSet:
    return FeatureSet.joined([file.features for file in read_files(files, labelled=labelled, mapped=mapped)])


def read_files(files: list[Path], *, labelled: bool, mapped: bool = False) -> list[EmbeddingFile]:
    mapped = mapped or are_large(files)
    contents = [_read_file(file, labelled, mapped) for file in files]
    jobs: dict[str, str | None] = {}
    for file, content in zip(files, contents, strict=True):
        stem = _whole_stem(file)
        if stem is not None and jobs.setdefault(stem, content.job) != content.job:
            raise InputError(f"{file} is of another job than the shards before it: one was cut short. Embed it again.")
    check_read_alike([(content.features.encoder, content.features.source) for content in contents])
    return contents


def write_embeddings(path: Path, features: FeatureSet, splits: list[str] | None = None, job: str | None = None) -> None:
    (part,) = features.parts
    record = features.encoder.as_json(features.layout) if features.encoder else None
    header = FORMAT.stamp() | {"encoder": record, "job": job}
    # Other programs find the encoder's usual embeddings under the usual name.
    vectors = part.features.vectors
    tensors = {"embeddings": vectors}
    if features.has_layers:
        tensors["embeddings"] = empty_tensor(vectors.shape, vectors.dtype).copy_(vectors)
        tensors["with_layers"] = part.features.as_rows()
    if path.suffix.lower() == ".safetensors":
        tensors["paths"] = part.paths
        if features.classes:
            tensors["labels"] = features.labels.int()
        if splits:
            tensors["splits"] = torch.tensor([SPLIT_NAMES.index(split) for split in splits], dtype=torch.uint8)
        write_tensors(path, tensors, header | {"classes": list(features.classes)})
        return
    arrays: dict[str, Any] = {name: tensor.numpy() for name, tensor in tensors.items()}
    arrays["header"] = json.dumps(header)
    arrays["paths"] = [features.path(row) for row in range(len(features))]
    if features.classes:
        arrays["labels"] = np.array(features.classes)[features.labels.numpy()]
    if splits:
        arrays["splits"] = splits
    with writing_atomically(path) as file:
        np.savez(file, **arrays)


def _read_file(path: Path, labelled: bool, mapped: bool) -> EmbeddingFile:
    try:
        fields = _read_fields(path, mapped)
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, TokenError, ValueError) as error:
        raise InputError(f"{path} is damaged, or holds rows of different widths or Python objects: {error}") from error
    rows_name, labels_name = _names_of_rows_and_labels(path, fields, labelled)
    fields = {name: value for name, value in fields.items() if value is not OBJECTS}
    is_ours = fields.get("format") == FORMAT.name
    record = EncoderRecord.from_json(fields["encoder"]) if is_ours and fields.get("encoder") else None

    layout = record.layout if record else RowLayout()
    if is_ours and "with_layers" in fields:
        rows_name = "with_layers"
    else:  # another program may have dropped them
        layout = replace(layout, layers=1)
    features = layout.features(as_rows(fields[rows_name], path))

    labels, splits, paths = fields.get(labels_name), fields.get("splits"), fields.get("paths")
    if any(values is not None and np.size(np.asarray(values)) != len(features) for values in (labels, splits)):
        raise InputError(f"{path} has {len(features):,} embeddings, so it needs as many labels, and splits if any.")
    if isinstance(paths, Tensor) and paths.dtype == torch.uint8 and paths.shape[:-1] == (len(features),):
        part = Part(features, paths, str(path))
    elif paths is not None and len(paths) == len(features):
        part = Part.of(features, [str(name) for name in paths], str(path))
    else:
        part = Part.of(features, source=str(path))

    if is_ours and isinstance(labels, Tensor):
        feature_set = FeatureSet((part,), labels.long(), fields["classes"], record)
    else:
        feature_set = FeatureSet.of(part, labels, record)
    feature_set.check_finite()
    if is_ours and isinstance(splits, Tensor):
        splits = np.array(SPLIT_NAMES, dtype=bytes)[splits.numpy()]
    return EmbeddingFile(feature_set, splits, fields.get("job"))


def _names_of_rows_and_labels(path: Path, fields: Mapping[str, Any], labelled: bool) -> tuple[str, str]:
    """Return the names under which a file holds its embeddings and its labels. The second is "" if it has none."""
    arrays = [name for name, value in fields.items() if isinstance(value, Tensor | np.ndarray) or value is OBJECTS]
    rows_name = _first_named(ROW_NAMES, arrays)
    if not rows_name and len(arrays) == 1:
        rows_name = arrays[0]
    labels_name = _first_named(LABEL_NAMES, [name for name, value in fields.items() if value is not None])
    if not rows_name or (labelled and not labels_name):
        raise InputError(_what_is_missing(path, arrays, has_rows=bool(rows_name)))

    fixes = {rows_name: "np.stack(rows), unless they have different widths"}
    if labelled:
        for name in (labels_name, "splits"):
            fixes.setdefault(name, f"np.array({name}, dtype=str)")
    for name, fix in fixes.items():
        if fields.get(name) is OBJECTS:
            raise InputError(f"{name} in {path} holds Python objects, which only pickle reads. Save it as {fix}.")
    return rows_name, labels_name


def _first_named(wanted: tuple[str, ...], names: list[str]) -> str:
    return next((name for word in wanted for name in names if name.lower() == word), "")


def _whole_stem(file: Path) -> str | None:
    """Return a shard's name without its numbers, or None for a file that is no shard."""
    match = SHARD.fullmatch(file.stem)
    return match[1] if match else None


def _check_shards(files: list[Path]) -> None:
    """Refuse shards of which some are missing, or that are of jobs with different numbers of processes."""
    matches = [(SHARD.fullmatch(file.stem), file.suffix) for file in files]
    sets = {(match[1], suffix, int(match[2])) for match, suffix in matches if match}
    for stem, suffix, ranks in sets:
        whole = files[0].with_name(stem + suffix)
        if sum(other[:2] == (stem, suffix) for other in sets) > 1:
            raise InputError(f"{whole} has shards of two jobs. Remove those of the older.")
        shards = [shard_path(whole, rank, ranks) for rank in range(ranks)]
        missing = [shard.name for shard in shards if shard not in files]
        if missing:
            raise InputError(f"{whole} lacks some of its {ranks} shards: {listed(missing)}. Embed it again.")


def _read_fields(path: Path, mapped: bool) -> Mapping[str, Any]:
    suffix = path.suffix.lower()
    if suffix == ".mat":
        return read_xlsa(path)
    if suffix == ".npy":
        beside = [file for file in _label_files(path) if file.exists()]
        return {"embeddings": _read_npy(path, mapped), "labels": _read_npy(beside[0], mapped) if beside else None}
    if suffix == ".safetensors":
        tensors, header = read_tensors(path, FORMAT, or_foreign=True, mapped=mapped)
        return header | tensors
    with path.open("rb") as file:
        fields: dict[str, Any] = dict(_read_npz(file, mapped))
    fields |= json.loads(str(fields.pop("header", "{}")))
    if fields.get("format") == FORMAT.name:
        FORMAT.check(fields, path)
    return fields


def _read_npy(path: Path, mapped: bool) -> np.ndarray:
    with path.open("rb") as file:
        if npy_header(file)[2].hasobject:
            return OBJECTS
        array = npy_view(file, memory_map(file))
    return array if mapped else np.array(array)


def _read_npz(file: IO[bytes], mapped: bool) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the arrays of an .npz file. NumPy maps none, though one that is not compressed lies there as it is."""
    with zipfile.ZipFile(file) as archive:
        check_expansion(Path(file.name), [member for member in archive.infolist() if member.compress_type])
        content = memory_map(file) if mapped else None
        for member in archive.infolist():
            if not member.filename.endswith(".npy"):
                continue
            with archive.open(member) as opened:
                has_objects = npy_header(opened)[2].hasobject
            with archive.open(member) as opened:
                if has_objects:
                    array = OBJECTS
                elif content is None or member.compress_type:
                    array = np.lib.format.read_array(opened)
                else:
                    start = file.tell()  # zipfile has read up to the member's first byte
                    array = npy_view(opened, content[start : start + member.file_size])
                    while opened.read(1 << 24):  # at the end, zipfile compares the checksum
                        pass
            yield member.filename.removesuffix(".npy"), array


def as_rows(rows: Tensor | np.ndarray, path: Path | str) -> Tensor:
    """Return an array of embeddings as a `[rows, width]` tensor, with no copy where that can be."""
    if rows.shape[2:] == (1, 1):  # as a pooling layer leaves them
        rows = rows[:, :, 0, 0]
    if rows.ndim != 2 or 0 in rows.shape or (isinstance(rows, np.ndarray) and rows.dtype.kind not in "fiu"):
        raise InputError(f"The embeddings of {path} must be numbers of shape [rows, width], not {tuple(rows.shape)}.")
    if isinstance(rows, Tensor):
        return rows if rows.dtype.itemsize > 1 else rows.float()
    is_plain = rows.dtype.isnative and rows.dtype.char in "efd" and min(rows.strides) >= 0
    return read_only(rows if is_plain else rows.astype(np.float32, order="C"))


def _label_files(path: Path) -> list[Path]:
    return [path.with_name(f"{path.stem}_labels.npy"), path.with_name("labels.npy")]


def _what_is_missing(path: Path, arrays: list[str], *, has_rows: bool) -> str:
    if has_rows and path.suffix.lower() == ".npy":
        return f"{path} holds no labels. Save them beside it as {_label_files(path)[0].name} or labels.npy."
    return f"{path} must hold 'embeddings' and 'labels', and holds: {listed(arrays) or 'nothing'}."
