"""Files of embeddings: those that `fslfast embed` writes, and those of other programs."""

import json
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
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
from fsl_fast.store.embeddings import Embeddings, Part, empty_rows

FORMAT = Format("fslfast-embeddings", 1)
WRITTEN_SUFFIXES = (".safetensors", ".npz")
SUFFIXES = (*WRITTEN_SUFFIXES, ".npy", ".mat")
SPLIT_NAMES = ("train", "val", "test")
ROWS, LABELS = ("embeddings", "features", "x"), ("labels", "y")
OBJECTS: Any = object()  # in place of an array of Python objects, which is never read
SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})")


class Stored(NamedTuple):
    embeddings: Embeddings
    splits: Any  # each row's, or None
    job: str | None  # which the shards of one `embed` share


def shard_path(path: Path, rank: int, ranks: int) -> Path:
    return path if ranks == 1 else path.with_stem(f"{path.stem}-{rank:05d}-of-{ranks:05d}")


def shards_of(path: Path) -> list[Path]:
    siblings = sorted(path.parent.glob(f"*-of-*{path.suffix}"))
    return [file for file in siblings if (match := SHARD.fullmatch(file.stem)) and match[1] == path.stem]


def embedding_files(path: Path) -> list[Path]:
    """What `path` stands for: itself, its shards, or the files of a folder that holds embeddings and nothing else."""
    if path.is_dir():
        entries = sorted(entry for entry in path.iterdir() if not entry.name.startswith("."))
        files = [entry for entry in entries if entry.suffix.lower() in (*WRITTEN_SUFFIXES, ".npy")]
        if not all(entry.suffix.lower() in (".md", ".txt", ".json") for entry in set(entries) - set(files)):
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
    """Whether all must be mapped, however small each is."""
    return sum(file.stat().st_size for file in files) > MAX_COPIED


def read_embeddings(files: list[Path], *, labelled: bool, mapped: bool = False) -> Embeddings:
    return Embeddings.joined([stored.embeddings for stored in read_files(files, labelled=labelled, mapped=mapped)])


def read_files(files: list[Path], *, labelled: bool, mapped: bool = False) -> list[Stored]:
    mapped = mapped or are_large(files)
    several, jobs = [_read_file(file, labelled, mapped) for file in files], dict[str, str | None]()
    for file, stored in zip(files, several, strict=True):
        if (match := SHARD.fullmatch(file.stem)) and jobs.setdefault(match[1], stored.job) != stored.job:
            raise InputError(f"{file} is of another job than the shards before it: one was cut short. Embed it again.")
    return several


def _read_file(path: Path, labelled: bool, mapped: bool) -> Stored:
    try:
        fields = _fields(path, mapped)
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, TokenError, ValueError) as error:
        raise InputError(f"{path} is damaged, or holds rows of different widths or Python objects: {error}") from error
    arrays = [key for key, value in fields.items() if isinstance(value, Tensor | np.ndarray) or value is OBJECTS]
    key = next((x for word in ROWS for x in arrays if x.lower() == word), arrays[0] if len(arrays) == 1 else None)
    of_labels = next((x for word in LABELS for x in fields if x.lower() == word and fields[x] is not None), "")
    if key is None or (labelled and not of_labels):
        raise InputError(_what_is_missing(path, arrays, has_rows=key is not None))
    for needed in (key, *((of_labels, "splits") if labelled else ())):
        if fields.get(needed) is OBJECTS:
            how = (
                "np.stack(rows), unless they have different widths"
                if needed == key
                else f"np.array({needed}, dtype=str)"
            )
            raise InputError(f"{needed} in {path} holds Python objects, which only pickle reads. Save it as {how}.")
    fields = {name: x for name, x in {**fields, "labels": fields.get(of_labels)}.items() if x is not OBJECTS}
    is_own = fields.get("format") == FORMAT.name
    rows = as_rows(fields["with_layers" if is_own and "with_layers" in arrays else key], path)
    labels, splits, paths = (fields.get(name) for name in ("labels", "splits", "paths"))
    if any(values is not None and np.size(np.asarray(values)) != len(rows) for values in (labels, splits)):
        raise InputError(f"{path} has {len(rows):,} embeddings, so it needs as many labels, and splits if any.")
    if isinstance(paths, Tensor) and paths.dtype == torch.uint8 and paths.shape[:-1] == (len(rows),):
        part = Part(rows, paths, str(path))
    else:
        part = Part.of(rows, list(map(str, paths)) if paths is not None and len(paths) == len(rows) else (), str(path))
    encoder = fields.get("encoder") if is_own else None
    if encoder and "features" in encoder and "with_layers" not in arrays:  # another program has dropped them
        encoder = encoder | {"features": 1}
    if isinstance(labels, Tensor) and is_own:
        embeddings = Embeddings((part,), labels.long(), fields["classes"], encoder)
    else:
        embeddings = Embeddings.of(part, labels, encoder)
    embeddings.check_finite()
    if isinstance(splits, Tensor) and is_own:
        splits = np.array(SPLIT_NAMES, dtype=bytes)[splits.numpy()]
    return Stored(embeddings, splits, fields.get("job"))


def write_embeddings(
    path: Path, embeddings: Embeddings, splits: list[str] | None = None, job: str | None = None
) -> None:
    (part,) = embeddings.parts
    header = FORMAT.stamp() | {"encoder": embeddings.encoder, "job": job}
    # Other programs find the encoder's usual embeddings under the usual name.
    rows = {"embeddings": part.rows}
    if embeddings.has_layers:
        plain = empty_rows(len(embeddings), embeddings.embedding_width, part.rows.dtype)
        rows = {"embeddings": plain.copy_(part.rows[:, : plain.shape[1]]), "with_layers": part.rows}
    if path.suffix.lower() == ".safetensors":
        tensors = rows | {"paths": part.paths}
        tensors |= {"labels": embeddings.labels.int()} if embeddings.classes else {}
        tensors |= {"splits": torch.tensor(list(map(SPLIT_NAMES.index, splits)), dtype=torch.uint8)} if splits else {}
        write_tensors(path, tensors, header | {"classes": list(embeddings.classes)})
        return
    arrays: dict[str, Any] = {key: x.numpy() for key, x in rows.items()} | {"header": json.dumps(header)}
    arrays["paths"] = [embeddings.path(row) for row in range(len(embeddings))]
    arrays |= {"labels": np.array(embeddings.classes)[embeddings.labels.numpy()]} if embeddings.classes else {}
    with writing_atomically(path) as file:
        np.savez(file, **arrays, **({"splits": splits} if splits else {}))  # type: ignore[arg-type]


def _check_shards(files: list[Path]) -> None:
    sets = {(match[1], file.suffix, int(match[2])) for file in files if (match := SHARD.fullmatch(file.stem))}
    for stem, suffix, ranks in sets:
        whole = files[0].with_name(stem + suffix)
        if sum(other[:2] == (stem, suffix) for other in sets) > 1:
            raise InputError(f"{whole} has shards of two jobs. Remove those of the older.")
        if missing := [shard.name for rank in range(ranks) if (shard := shard_path(whole, rank, ranks)) not in files]:
            raise InputError(f"{whole} lacks some of its {ranks} shards: {listed(missing)}. Embed it again.")


def _fields(path: Path, mapped: bool) -> Mapping[str, Any]:
    suffix = path.suffix.lower()
    if suffix == ".mat":
        return read_xlsa(path)
    if suffix == ".npy":
        beside = [file for file in _label_files(path) if file.exists()]
        return {"embeddings": _npy(path, mapped), "labels": _npy(beside[0], mapped) if beside else None}
    if suffix == ".safetensors":
        tensors, header = read_tensors(path, FORMAT, or_foreign=True, mapped=mapped)
        return header | tensors
    with path.open("rb") as file:
        fields: dict[str, Any] = dict(_npz(file, mapped))
    fields |= json.loads(str(fields.pop("header", "{}")))
    if fields.get("format") == FORMAT.name:
        FORMAT.check(fields, path)
    return fields


def _npy(path: Path, mapped: bool) -> np.ndarray:
    with path.open("rb") as file:
        if npy_header(file)[2].hasobject:
            return OBJECTS
        array = npy_view(file, memory_map(file))
    return array if mapped else np.array(array)


def _npz(file: IO[bytes], mapped: bool) -> Iterator[tuple[str, np.ndarray]]:
    """NumPy maps no member of an .npz, though one that is not compressed lies in the file as it is."""
    with zipfile.ZipFile(file) as archive:
        check_expansion(Path(file.name), [member for member in archive.infolist() if member.compress_type])
        content = memory_map(file) if mapped else None
        for member in (member for member in archive.infolist() if member.filename.endswith(".npy")):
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
    rows = rows[:, :, 0, 0] if rows.shape[2:] == (1, 1) else rows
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
