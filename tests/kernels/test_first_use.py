"""The check of a GPU's first use, rehearsed with the interpreter standing in for the GPU."""

import warnings
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.runtime.errors import PTXASError

from fsl_kernels import backends, dispatch, first_use, parity
from fsl_kernels.fused import gpu, plans, tiles
from tests.kernels.cases import DEVICE, kernel_names

GPU = torch.device("cuda", 0)


@pytest.fixture
def checks(monkeypatch, tmp_path):
    """A GPU that has not been seen before. Yields a list with an entry for each check that is run."""
    runs, disagreement = [], parity.disagreement
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(first_use, "_verdicts", {})
    monkeypatch.setattr(dispatch, "_warned", set())
    monkeypatch.setattr(backends, "_unsuitable_device", lambda device: None)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Test GPU")
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device=None: None)
    monkeypatch.setattr(
        parity, "disagreement", lambda backend, device: runs.append(device) or disagreement(backend, DEVICE)
    )
    return runs


def test_a_pass_is_remembered_for_that_gpu_and_version(checks, monkeypatch):
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        assert dispatch.resolve("auto", GPU) == "triton"
    first_use._verdicts.clear()  # a new process
    assert dispatch.resolve("triton", GPU) == "triton"
    assert len(checks) == 1
    monkeypatch.setattr(parity, "disagreement", lambda backend, device: checks.append(device))
    for owner, name, value in (
        (torch.cuda, "get_device_name", lambda device: "Another"),
        (triton, "__version__", "99"),
        (torch.backends.cuda, "matmul", SimpleNamespace(fp32_precision="tf32")),
    ):
        monkeypatch.setattr(owner, name, value)
        first_use._verdicts.clear()
        dispatch.resolve("auto", GPU)
    assert len(checks) == 4


def break_launches(monkeypatch, launch):
    """On a GPU too, every launch then goes through this function."""
    plans.forget()
    monkeypatch.setattr(plans.Plan, "build", lambda plan: plan)
    monkeypatch.setattr(gpu, "launch", launch)


def fail_to_compile(monkeypatch):
    def launch(*_, **__):
        raise PTXASError("ptxas fatal: out of registers")

    break_launches(monkeypatch, launch)
    return "ptxas fatal"


def compute_wrongly(monkeypatch):
    real_launch = gpu.launch

    def launch(*where, **arguments):
        if "fixed_scale" in arguments:
            arguments["fixed_scale"] *= 1.01
        real_launch(*where, **arguments)

    break_launches(monkeypatch, launch)
    return "the result of proto_loss .* is off by"


@pytest.mark.parametrize("fault", [fail_to_compile, compute_wrongly])
def test_after_a_failure_auto_warns_once_and_triton_raises(checks, monkeypatch, fault):
    with monkeypatch.context() as broken:
        message = fault(broken)
        with pytest.warns(UserWarning, match=f"(?s)blocked backend.*Test GPU with torch .*{message}.*report"):
            assert dispatch.resolve("auto", GPU) == "blocked"
    first_use._verdicts.clear()
    with warnings.catch_warnings(action="error"):
        assert dispatch.resolve("auto", GPU) == "blocked"
    with pytest.raises(backends.BackendError, match=message):
        dispatch.resolve("triton", GPU)
    assert len(checks) == 1
    assert first_use.check(GPU) is None  # as `fslfast doctor` does, once the cause is mended
    assert dispatch.resolve("auto", GPU) == "triton"


def test_a_missing_c_compiler_is_not_held_against_the_next_process(checks, monkeypatch):
    def launch(*_, **__):
        raise RuntimeError("Failed to find C compiler")

    with monkeypatch.context() as broken, pytest.warns(UserWarning, match="C compiler"):
        break_launches(broken, launch)
        assert dispatch.resolve("auto", GPU) == "blocked"
    first_use._verdicts.clear()
    assert dispatch.resolve("auto", GPU) == "triton"


ILLEGAL_ACCESS = "CUDA error: an illegal memory access was encountered\n" + "Advice on debugging.\n" * 40


def lose_the_gpu(monkeypatch, error=torch.AcceleratorError):
    def fail(*_):
        raise torch.AcceleratorError(ILLEGAL_ACCESS)

    monkeypatch.setattr(torch.cuda, "synchronize", fail)
    return error(ILLEGAL_ACCESS)


@pytest.mark.parametrize("error", [torch.AcceleratorError, RuntimeError])  # met by PyTorch, or by Triton's launcher
def test_an_illegal_access_ends_this_process_and_spares_the_next(checks, monkeypatch, error):
    def launch(*_, **__):
        raise lose_the_gpu(broken, error)

    with monkeypatch.context() as broken:
        break_launches(broken, launch)
        with pytest.raises(backends.BackendError, match=r"Start it again, and it will.*illegal memory access"):
            dispatch.resolve("auto", GPU)
    first_use._verdicts.clear()
    with pytest.warns(UserWarning, match="illegal memory access"):
        assert dispatch.resolve("auto", GPU) == "blocked"
    assert len(checks) == 1


def test_the_callers_own_illegal_access_is_no_verdict(checks, monkeypatch):
    lose_the_gpu(monkeypatch)
    with pytest.raises(torch.AcceleratorError):
        dispatch.resolve("auto", GPU)
    assert first_use._verdicts == {} and not first_use._record(GPU).exists()


@pytest.fixture
def cases(monkeypatch):
    with monkeypatch.context() as patch:
        if DEVICE.type != "cuda":
            patch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
        return list(parity._cases(GPU))


@pytest.mark.unwatched
def test_a_gpus_cases_pass(cases, monkeypatch):
    monkeypatch.setattr(parity, "_cases", lambda device: cases)
    assert parity.disagreement("blocked", DEVICE) is None  # so the tolerances are fair
    if DEVICE.type != "cuda":  # the interpreter takes half a minute over the small gradient tiles of these
        cases[:] = [case for case in cases if case.dtype != torch.float32 or case.rows < 1000]
    assert parity.disagreement("triton", DEVICE) is None


def test_a_gpus_cases_reach_every_kernel_and_the_large_tiles_of_both_precisions(cases, monkeypatch):
    launched, large, choose = set(), set(), tiles.choose

    def note(kernel, shape):
        if shape.size_class == "large":
            large.add((kernel, shape.dot_dtype.itemsize))
        return choose(kernel, shape)

    monkeypatch.setattr(tiles, "choose", note)
    monkeypatch.setattr(gpu, "describe", lambda device: gpu.Properties(90, 132))
    monkeypatch.setattr(gpu, "launch", lambda kernel, *_, **__: launched.add(kernel.__name__))
    for case in cases:
        rows = torch.zeros(case.queries + case.rows, case.width, dtype=case.dtype, device="meta")
        parity._results(case.operation, *rows.split([case.queries, case.rows]), "triton")
    assert launched == kernel_names()
    assert large >= {(kernel, size) for kernel in ("loss", "columns", "dots", "gradient") for size in (2, 4)}
    assert large >= {("cosine_loss", 2), ("nearest_one", 2)}


def test_running_out_of_memory_is_no_verdict(checks, monkeypatch):
    def out_of_memory(*_, **__):
        raise torch.OutOfMemoryError

    break_launches(monkeypatch, out_of_memory)
    with pytest.raises(torch.OutOfMemoryError):
        dispatch.resolve("auto", GPU)
    assert first_use._verdicts == {} and not first_use._record(GPU).exists()


def test_a_damaged_record_or_an_unwritable_cache_means_checking_again(checks, monkeypatch, tmp_path):
    monkeypatch.setattr(parity, "disagreement", lambda backend, device: checks.append(device))
    dispatch.resolve("auto", GPU)
    first_use._record(GPU).write_text('{"fail')
    for cache in (tmp_path, first_use._record(GPU)):  # the second is a file, so no folder can be made in it
        monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
        first_use._verdicts.clear()
        assert dispatch.resolve("auto", GPU) == "triton"
    assert len(checks) == 3
