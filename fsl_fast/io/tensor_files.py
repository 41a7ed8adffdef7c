"""Safetensors files with a versioned header and a checksum. Large tensors are read through a memory map."""

import json
import math
import os
import warnings
import zlib
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fsl_fast._utils.errors import InputError
from fsl_fast._utils.files import replacing

MAX_COPIED = 1 << 28  # bytes
DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "BOOL": torch.bool},
    **{"U64": torch.uint64, "U32": torch.uint32, "U16": torch.uint16, "U8": torch.uint8},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "C64": torch.complex64},
}


@dataclass(frozen=True)
class Format:
    name: str
    version: int  # the newest, which is the one written

    def stamp(self) -> dict[str, Any]:
        return {"format": self.name, "format_version": self.version}

    def check(self, header: Mapping[str, Any], path: Path) -> None:
        version = header.get("format_version")
        if header.get("format") != self.name or not isinstance(version, int):
            kind = self.name.removeprefix("fslfast-")
            raise InputError(f"{path} is damaged, or is not the {kind} format that fslfast writes.")
        if version > self.version:
            raise InputError(
                f"{path} has format version {version}, and this fslfast reads up to {self.version}. Upgrade fslfast."
            )


def write_tensors(path: Path, tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> None:
    """Each value of `header` is stored as JSON."""
    # safetensors takes neither channels-last nor tied tensors. Others are not copied: they may exceed memory.
    users = Counter(tensor.untyped_storage().data_ptr() for tensor in tensors.values())
    plain = {
        key: tensor.detach().to("cpu", copy=users[tensor.untyped_storage().data_ptr()] > 1).contiguous()
        for key, tensor in tensors.items()
    }
    metadata = {key: value if key == "format" else json.dumps(value) for key, value in header.items()}
    with replacing(path) as partial:
        try:
            safetensors.torch.save_file(plain, partial, metadata | {"crc32": _checksum(plain, metadata)})
        except SafetensorError as error:
            raise OSError(f"{path} cannot be written: {error}") from error


def read_tensors(
    path: Path, kind: Format | None = None, *, or_foreign: bool = False, mapped: bool = False
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """A small file is copied unless `mapped`. Another program's has no checksum, and its metadata need not be JSON."""
    try:
        with path.open("rb") as file, safe_open(path, "pt", backend="pread") as stored:
            metadata = stored.metadata() or {}
            is_copied = not mapped and os.fstat(file.fileno()).st_size <= MAX_COPIED
            if not is_copied and _is_replaced(file):  # then the two may be different files
                return read_tensors(path, kind, or_foreign=or_foreign, mapped=mapped)
            tensors = stored.get_tensors() if is_copied else _mapped_tensors(stored, memory_map(file), path)
    except SafetensorError as error:
        raise InputError(f"{path} is damaged, or is no safetensors file ({error}).") from error
    header = {key: _parsed(value) for key, value in metadata.items()}
    if kind and (header.get("format") == kind.name or not or_foreign):
        kind.check(header, path)
        metadata.setdefault("crc32", "lost")
    if (expected := metadata.pop("crc32", None)) and expected != _checksum(tensors, metadata):
        raise InputError(f"{path} is damaged: it has changed since it was written. Restore it, or make it again.")
    return tensors, header


def memory_map(file: IO[bytes]) -> np.ndarray:
    """Its bytes. NumPy's map keeps the file open, and a store may have more files than a process may open."""
    size = os.fstat(file.fileno()).st_size
    if size <= MAX_COPIED:  # PyTorch maps writably, which the system refuses beyond the size of memory
        name: Any = os.fsencode(file.name)  # as text, PyTorch takes only UTF-8
        with suppress(RuntimeError):
            content = torch.from_file(name, shared=False, size=size, dtype=torch.uint8).numpy()
            if not _is_replaced(file):
                return content
    return np.memmap(file, mode="r")


def npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    file.seek(0)
    is_first_version = np.lib.format.read_magic(file) == (1, 0)
    return (np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0)(file)


def npy_view(file: IO[bytes], content: np.ndarray) -> np.ndarray:
    """The array of an .npy file, within its mapped `content`. NumPy maps only whole files, by their name."""
    shape, by_column, dtype = npy_header(file)
    return np.frombuffer(content, dtype, math.prod(shape), file.tell()).reshape(shape, order="F" if by_column else "C")


def read_only(array: np.ndarray) -> Tensor:
    with warnings.catch_warnings(action="ignore"):  # that it is not writable; nothing writes to it
        return torch.from_numpy(array)


def checksum(tensor: Tensor, so_far: int = 0) -> int:
    return zlib.crc32(tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data, so_far)


def _checksum(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> str:
    layout = {key: [str(tensor.dtype), *tensor.shape] for key, tensor in tensors.items()}
    total = zlib.crc32(json.dumps([metadata, layout], sort_keys=True).encode())
    for key in sorted(tensors):
        total = checksum(tensors[key], total) if tensors[key].numel() else total
    return f"{total:08x}"


def _mapped_tensors(stored: safe_open, content: np.ndarray, path: Path) -> dict[str, Tensor]:
    """safetensors' own map is PyTorch's, so it fails for a file larger than memory, and for a name not in UTF-8."""
    tensors, end = {}, len(content)
    for key in reversed(stored.offset_keys()):  # they fill the file to its end with no gaps, as it has checked
        entry = stored.get_slice(key)
        if (dtype := DTYPES.get(entry.get_dtype())) is None:
            raise InputError(f"{path} holds values of type {entry.get_dtype()}, which fslfast cannot read.")
        size = math.prod(entry.get_shape()) * dtype.itemsize
        values = read_only(content[end - size : end]).view(dtype) if size else torch.empty(0, dtype=dtype)
        tensors[key], end = values.view(entry.get_shape()), end - size
    return tensors


def _is_replaced(file: IO[bytes]) -> bool:
    return not os.path.samestat(os.fstat(file.fileno()), Path(file.name).stat())


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text
