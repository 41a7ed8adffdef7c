"""Safetensors files with a versioned header and a checksum. Large tensors are read through a memory map."""

import json
import os
import warnings
import zlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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
    with path.open("rb") as file:  # once, since another process may replace it meanwhile
        try:
            with safe_open(path, "numpy"):  # which checks the layout
                pass
        except SafetensorError as error:
            raise InputError(f"{path} is damaged, or is no safetensors file ({error}).") from error
        # safetensors maps a file writably, which the system refuses if it is larger than memory.
        length = int.from_bytes(file.read(8), "little")
        entries = json.loads(file.read(length))
        whole = np.memmap(file, mode="r")
    content = (without_open_file(whole, path) if mapped else whole)[8 + length :]
    is_copied = not mapped and len(content) <= MAX_COPIED
    metadata = entries.pop("__metadata__", None) or {}
    header = {key: _parsed(value) for key, value in metadata.items()}
    if kind and (header.get("format") == kind.name or not or_foreign):
        kind.check(header, path)
        metadata.setdefault("crc32", "lost")
    tensors = {key: _tensor(content, entry, path, is_copied) for key, entry in entries.items()}
    if (stored := metadata.pop("crc32", None)) and stored != _checksum(tensors, metadata):
        raise InputError(f"{path} is damaged: it has changed since it was written. Restore it, or make it again.")
    return tensors, header


def without_open_file(array: np.memmap, path: Path) -> np.ndarray:
    """NumPy's map keeps its file open, and a store may have more files than a process may open."""
    size = path.stat().st_size
    if size > MAX_COPIED:  # PyTorch maps writably too; of such files there are few
        return array
    name: Any = os.fsencode(path)  # as text, PyTorch takes only UTF-8
    whole = torch.from_file(name, shared=False, size=size, dtype=torch.uint8)
    return np.ndarray(array.shape, array.dtype, whole.numpy(), array.offset, array.strides)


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


def _tensor(content: np.ndarray, entry: dict[str, Any], path: Path, is_copied: bool) -> Tensor:
    if entry["dtype"] not in DTYPES:
        raise InputError(f"{path} holds values of type {entry['dtype']}, which fslfast cannot read.")
    raw, dtype = content[slice(*entry["data_offsets"])], DTYPES[entry["dtype"]]
    if not len(raw):
        return torch.empty(entry["shape"], dtype=dtype)
    return read_only(np.array(raw) if is_copied else raw).view(dtype).view(entry["shape"])


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text
