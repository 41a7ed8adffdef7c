"""Tensors and arrays that are read through a map."""

import json
import os
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

from fsl_fast._utils.errors import InputError
from fsl_fast.io import tensor_files
from fsl_fast.io.tensor_files import read_tensors, write_tensors
from fsl_fast.store.embedding_files import read_embeddings

ROWS = np.arange(24, dtype=np.float32).reshape(6, 4)
SUFFIXES = [".safetensors", ".npz", ".npy"]


def save(path, rows):
    if path.suffix == ".safetensors":
        safetensors.numpy.save_file({"embeddings": rows}, path)
    else:
        np.save(path, rows) if path.suffix == ".npy" else np.savez(path, embeddings=rows)
    return path


def mapped_rows(path):
    return read_embeddings([path], labelled=False, mapped=True).parts[0].features.embedding.numpy()


@pytest.mark.parametrize("mapped", [False, True])
def test_every_type_and_shape_comes_back(mapped, tmp_path):
    tensors = {name: torch.arange(1, 4).to(dtype) for name, dtype in tensor_files.DTYPES.items()}
    tensors |= {"scalar": torch.tensor(2.5), "empty": torch.ones(0, 3), "matrix": torch.tensor(ROWS)}
    write_tensors(tmp_path / "file", tensors, {"note": [1]})
    found, header = read_tensors(tmp_path / "file", mapped=mapped)
    torch.testing.assert_close(found, tensors, rtol=0, atol=0)
    assert header["note"] == [1]


@pytest.mark.skipif(not Path("/proc/meminfo").exists(), reason="needs Linux's sparse files")
def test_a_file_larger_than_memory_is_mapped(tmp_path):
    size = 4 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    header = json.dumps({"rows": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    with (tmp_path / "file").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.seek(size - 1, os.SEEK_CUR)
        file.write(b"\7")
    rows = read_tensors(tmp_path / "file")[0]["rows"]
    (tmp_path / "file").unlink()
    assert (len(rows), rows[0], rows[-1]) == (size, 0, 7)


@pytest.mark.skipif(os.name != "posix", reason="an open file cannot be replaced")
@pytest.mark.parametrize(
    ("suffix", "module", "step"),
    [*((suffix, torch, "from_file") for suffix in SUFFIXES), (".safetensors", tensor_files, "safe_open")],
)
@pytest.mark.parametrize("count", [2, 50])
def test_a_file_replaced_while_it_is_read_is_the_old_or_the_new(count, suffix, module, step, tmp_path, monkeypatch):
    new_rows = np.full((count, 3), 7, np.float32)
    path, new = save(tmp_path / f"rows{suffix}", ROWS), save(tmp_path / f"new{suffix}", new_rows)
    original = getattr(module, step)

    def replacing_first(*arguments, **options):
        if new.exists():
            new.replace(path)
        return original(*arguments, **options)

    monkeypatch.setattr(module, step, replacing_first)
    assert mapped_rows(path).tolist() in (ROWS.tolist(), new_rows.tolist()) and not new.exists()


@pytest.mark.parametrize("version", [(1, 0), (2, 0)])
def test_a_member_is_found_whatever_stands_before_it(version, tmp_path):
    member = zipfile.ZipInfo("embeddings.npy")
    member.extra = b"\xfe\xca\3\0abc"
    with zipfile.ZipFile(tmp_path / "rows.npz", "w") as archive:
        archive.writestr("notes.txt", "mine")
        with archive.open(member, "w", force_zip64=True) as file:
            np.lib.format.write_array(file, np.asfortranarray(ROWS), version)
    np.testing.assert_array_equal(mapped_rows(tmp_path / "rows.npz"), ROWS)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_damaged_file_is_not_mapped(suffix, tmp_path):
    path = save(tmp_path / f"rows{suffix}", ROWS)
    whole = path.read_bytes()
    damages = [b"", whole[:9], whole[:-5], whole.replace(b"}", b"(", 1)]
    for damaged in damages + [whole.replace(ROWS.tobytes(), ROWS[::-1].tobytes())] * (suffix == ".npz"):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match="damaged"):
            mapped_rows(path)


@pytest.mark.parametrize("suffix", [".npz", ".npy"])
def test_python_objects_are_not_mapped(suffix, tmp_path):
    with pytest.raises(InputError, match="Python objects"):
        mapped_rows(save(tmp_path / f"rows{suffix}", ROWS.astype(object)))
