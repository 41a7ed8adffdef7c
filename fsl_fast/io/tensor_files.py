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

MAX_COPIED = 1 << 28  # bytes of a file that is read into memory; a larger one is mapped
# By the names that safetensors gives them.
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "BOOL": torch.bool,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
}


@dataclass(frozen=True)
class Format:
    """A kind of file that fslfast writes."""

    name: str
    version: int  # the newest, which is the one written

    def stamp(self) -> dict[str, Any]:
        """Return the entries that mark a header as being of this format."""
        return {"format": self.name, "format_version": self.version}

    def check(self, header: Mapping[str, Any], path: Path) -> None:
        """Refuse a header of another format, or of a newer version."""
        version = header.get("format_version")
        if header.get("format") != self.name or not isinstance(version, int):
            kind = self.name.removeprefix("fslfast-")
            raise InputError(f"{path} is damaged, or is not the {kind} format that fslfast writes.")
        if version > self.version:
            raise InputError(
                f"{path} has format version {version}, and this fslfast reads up to {self.version}. Upgrade fslfast."
            )


def write_tensors(path: Path, tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> None:
    """Write the tensors atomically, with a checksum. Each value of `header` is stored as JSON."""
    # safetensors takes neither channels-last nor tied tensors. Others are not copied: they may exceed memory.
    storage_users = Counter(tensor.untyped_storage().data_ptr() for tensor in tensors.values())
    plain_tensors = {}
    for key, tensor in tensors.items():
        is_tied = storage_users[tensor.untyped_storage().data_ptr()] > 1
        plain_tensors[key] = tensor.detach().to("cpu", copy=is_tied).contiguous()
    metadata = {key: value if key == "format" else json.dumps(value) for key, value in header.items()}
    metadata["crc32"] = _file_checksum(plain_tensors, metadata)
    with replacing(path) as partial:
        try:
            safetensors.torch.save_file(plain_tensors, partial, metadata)
        except SafetensorError as error:
            raise OSError(f"{path} cannot be written: {error}") from error


def read_tensors(
    path: Path, kind: Format | None = None, *, or_foreign: bool = False, mapped: bool = False
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return a file's tensors and its header, and refuse it if it is damaged or not of that `kind`.

    `or_foreign` also accepts another program's file, which has no checksum, and whose metadata need not be JSON.
    A small file is copied into memory unless `mapped`.
    """
    try:
        with path.open("rb") as file, safe_open(path, "pt", backend="pread") as stored:
            metadata = stored.metadata() or {}
            if not mapped and os.fstat(file.fileno()).st_size <= MAX_COPIED:
                tensors = stored.get_tensors()
            elif _is_replaced(file):  # then `file` and `stored` may be different files
                return read_tensors(path, kind, or_foreign=or_foreign, mapped=mapped)
            else:
                tensors = _mapped_tensors(stored, memory_map(file), path)
    except SafetensorError as error:
        raise InputError(f"{path} is damaged, or is no safetensors file ({error}).") from error

    header = {key: _parse_if_json(value) for key, value in metadata.items()}
    if kind and (header.get("format") == kind.name or not or_foreign):
        kind.check(header, path)
        metadata.setdefault("crc32", "lost")  # our own files have one, so this fails the check below
    expected = metadata.pop("crc32", None)
    if expected and expected != _file_checksum(tensors, metadata):
        raise InputError(f"{path} is damaged: it has changed since it was written. Restore it, or make it again.")
    return tensors, header


def memory_map(file: IO[bytes]) -> np.ndarray:
    """Map a file, and return its bytes as an array.

    PyTorch's map is tried first: NumPy's keeps the file open, and a store may have more files than a process may open.
    """
    size = os.fstat(file.fileno()).st_size
    if size <= MAX_COPIED:  # PyTorch maps writably, which the system refuses beyond the size of memory
        name: Any = os.fsencode(file.name)  # as text, PyTorch takes only UTF-8
        with suppress(RuntimeError):
            content = torch.from_file(name, shared=False, size=size, dtype=torch.uint8).numpy()
            if not _is_replaced(file):
                return content
    return np.memmap(file, mode="r")


def npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Return an .npy file's shape, whether it is stored by column, and its dtype. Leave the file at its data."""
    file.seek(0)
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)


def npy_view(file: IO[bytes], content: np.ndarray) -> np.ndarray:
    """Return the array of an .npy file as a view of its mapped `content`. NumPy maps only whole files, by name."""
    shape, by_column, dtype = npy_header(file)
    values = np.frombuffer(content, dtype, count=math.prod(shape), offset=file.tell())
    return values.reshape(shape, order="F" if by_column else "C")


def read_only(array: np.ndarray) -> Tensor:
    """Return a tensor that shares the array's memory, and that nothing may write to."""
    with warnings.catch_warnings(action="ignore"):  # that the array is not writable
        return torch.from_numpy(array)


def checksum(tensor: Tensor, so_far: int = 0) -> int:
    """Return the CRC-32 of the tensor's bytes, continued from `so_far`."""
    values = tensor.detach().cpu().reshape(-1).contiguous()
    values = values.as_strided(values.shape, (1,))  # a single value counts as contiguous with any stride
    return zlib.crc32(values.view(torch.uint8).numpy().data, so_far)


def _file_checksum(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> str:
    """Return one checksum of the metadata and of the tensors' names, dtypes, shapes and values."""
    layout = {key: [str(tensor.dtype), *tensor.shape] for key, tensor in tensors.items()}
    total = zlib.crc32(json.dumps([metadata, layout], sort_keys=True).encode())
    for key in sorted(tensors):
        if tensors[key].numel():
            total = checksum(tensors[key], total)
    return f"{total:08x}"


def _mapped_tensors(stored: safe_open, content: np.ndarray, path: Path) -> dict[str, Tensor]:
    """Return the tensors as views of the file's mapped `content`.

    safetensors' own map is PyTorch's, so it fails for a file larger than memory, and for a name not in UTF-8.
    """
    tensors = {}
    end = len(content)
    for key in reversed(stored.offset_keys()):  # they fill the file to its end with no gaps, as safetensors has checked
        entry = stored.get_slice(key)
        dtype = DTYPES.get(entry.get_dtype())
        if dtype is None:
            raise InputError(f"{path} holds values of type {entry.get_dtype()}, which fslfast cannot read.")
        size = math.prod(entry.get_shape()) * dtype.itemsize
        values = read_only(content[end - size : end]).view(dtype) if size else torch.empty(0, dtype=dtype)
        tensors[key] = values.view(entry.get_shape())
        end -= size
    return tensors


def _is_replaced(file: IO[bytes]) -> bool:
    """Return whether another file has taken this one's name since it was opened."""
    return not os.path.samestat(os.fstat(file.fileno()), Path(file.name).stat())


def _parse_if_json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text
