from importlib.util import find_spec

import pytest
import torch

from fsl_kernels import backends, size_classes
from fsl_kernels.blocked import blocks, products
from fsl_kernels.blocked import means as blocked_means
from fsl_kernels.native import library
from tests.kernels.cases import DEVICE

HAS_TRITON = find_spec("triton") is not None
NATIVE = [f"native-{variant}" for variant in (*library.instruction_sets(), "steps")]
NEED_TRITON = ["watch", "fused", "plans", "first_use", "compile_audit", "instruction_counts"]
collect_ignore = [] if HAS_TRITON else [f"test_{name}.py" for name in NEED_TRITON]


@pytest.fixture(autouse=True)
def launched(request):
    """On a CPU, every test of this folder has its kernels' memory watched, and its fresh tensors filled with NaN."""
    if DEVICE.type == "cuda" or not HAS_TRITON or request.node.get_closest_marker("unwatched"):
        yield None
        return
    from tests.kernels.watch import watching

    torch.use_deterministic_algorithms(True)  # which makes `torch.empty` fill its result
    with watching() as kernels:
        yield kernels
    torch.use_deterministic_algorithms(False)


def force_small_tiles(monkeypatch, split):
    """A small test then takes the paths of a large problem, with several tiles to each loop."""
    if not HAS_TRITON:
        pytest.skip("Triton is not installed")
    from fsl_kernels.fused import gradient_sums, grouping, loss_reduction, masked, means, normalise, tiles

    monkeypatch.setattr(tiles, "choose", lambda kernel, shape: tiles.Tile(1 if kernel == "one_mean" else 16, 16, 4, 2))
    monkeypatch.setattr(tiles, "split", lambda steps, *_: (-(-steps // 2), 2) if split else (1, steps))
    monkeypatch.setattr(loss_reduction, "BLOCK_SPLITS", 1)
    monkeypatch.setattr(grouping, "MIN_LENGTH", 3)
    if split:
        monkeypatch.setattr(size_classes, "size_of", lambda queries, rows: "large")
        monkeypatch.setattr(means, "LITTLE_WORK", 0)
        monkeypatch.setattr(masked, "MAX_WORK", 0)
        monkeypatch.setattr(tiles, "WORKSPACE", 300)
        monkeypatch.setattr(loss_reduction, "BLOCK_QUERIES", 16)
        monkeypatch.setattr(normalise, "TILE", 512)
        monkeypatch.setattr(gradient_sums, "TILE", 1024)


def force_small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "CPU_BLOCK", 200)
    monkeypatch.setattr(blocks, "DEVICE_BLOCK", 200)
    monkeypatch.setattr(blocks, "MAX_QUERIES", 8)
    monkeypatch.setattr(blocked_means, "CHUNK_ELEMENTS", 200)


def force_onednn(monkeypatch):
    """The products that large problems get on AMD processors. oneDNN itself runs on any."""
    if not hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        pytest.skip("this PyTorch has no oneDNN")
    monkeypatch.setattr(products, "PREFERS_ONEDNN", True)
    monkeypatch.setattr(products, "MIN_PRODUCTS", 0)


def choose_native(monkeypatch, variant):
    """An instruction set, or the steps that torch.compile takes."""
    if DEVICE.type != "cpu":
        pytest.skip("the native backend is for CPUs")
    if variant == "steps":
        monkeypatch.setitem(backends.TABLE, "native", backends.TABLE["native"]._replace(one_call=None))
    elif variant:
        chosen = library.load(variant)
        monkeypatch.setattr(library, "current", lambda: chosen)


def set_up_backend(name, monkeypatch):
    backend, _, tiling = name.partition("-")
    if backend == "triton" and not HAS_TRITON:
        pytest.skip("Triton is not installed")
    if backend == "triton" and tiling:
        force_small_tiles(monkeypatch, split=tiling == "split")
    if backend == "native":
        choose_native(monkeypatch, tiling)
    if name in ("blocked-small", "blocked-onednn"):
        force_small_blocks(monkeypatch)
    if name == "blocked-onednn":
        force_onednn(monkeypatch)
    return backend


@pytest.fixture(
    params=[
        "reference",
        "blocked",
        *NATIVE,
        "blocked-small",
        "blocked-onednn",
        "triton",
        "triton-unsplit",
        "triton-split",
    ]
)
def any_tiling(request, monkeypatch):
    """Each backend, with its own block sizes and with small ones."""
    return set_up_backend(request.param, monkeypatch)


@pytest.fixture(params=["reference", "blocked", "blocked-small", *NATIVE, "triton-unsplit", "triton-split"])
def backend(request, monkeypatch):
    return set_up_backend(request.param, monkeypatch)


@pytest.fixture(params=["reference", "blocked", *NATIVE, "triton"])
def plain_backend(request, monkeypatch):
    """Each backend as users get it."""
    return set_up_backend(request.param, monkeypatch)
