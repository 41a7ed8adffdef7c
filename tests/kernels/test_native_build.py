"""Building and finding the compiled library, with a source of a few lines in place of the real one."""

import subprocess

import pytest
import torch

from fsl_kernels import backends, ops
from fsl_kernels.native import build, library

SOURCE = """
#define EXPORT extern "C" __attribute__((visibility("default")))
EXPORT int fsl_self_check() { return %d; }
EXPORT int fsl_meter_memory(int) { return %d; }
EXPORT void fsl_use_openmp(void*) {}
"""


@pytest.fixture
def source(monkeypatch, tmp_path):
    """As in a new process, in which nothing has been built."""
    (tmp_path / "src").mkdir()
    monkeypatch.setattr(build, "SOURCE", tmp_path / "src")
    monkeypatch.setattr(build, "INSTALLED", tmp_path / "lib")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("FSLFAST_CXXFLAGS", raising=False)
    monkeypatch.setattr(library, "_loaded", [])
    for name in ("failure", "current", "load"):
        monkeypatch.setattr(library, name, getattr(library, name).__wrapped__)
    return tmp_path / "src" / "native.cpp"


def test_an_edited_source_never_runs_a_stale_build(source, monkeypatch):
    source.write_text(SOURCE % (0, 1))
    first = build.install()
    with monkeypatch.context() as patch:
        patch.setenv("CXX", "no-such-compiler")  # what is installed needs none
        assert library.current().fsl_meter_memory(0) == 1
    source.write_text(SOURCE % (0, 2))
    assert library.current().fsl_meter_memory(0) == 2
    assert set(build.install()) == set(build.INSTALLED.iterdir()) and not any(path.exists() for path in first)


@pytest.mark.parametrize(
    ("text", "message"), [("no C++", "could not compile it: .*error"), (SOURCE % (4, 0), "wrong results")]
)
def test_after_a_bad_build_auto_warns_and_native_raises(source, text, message):
    source.write_text(text)
    rows, labels = torch.eye(2), torch.arange(2)
    with pytest.warns(UserWarning, match=message):
        assert ops.matching_log_probs(rows, rows, labels, 2).argmax(1).tolist() == [0, 1]
    with pytest.warns(UserWarning), pytest.raises(backends.BackendError, match=message):
        ops.matching_log_probs(rows, rows, labels, 2, backend="native")


@pytest.mark.parametrize(
    ("capability", "best"), [("AVX512", "avx512"), ("AVX2", "avx2"), ("DEFAULT", "portable"), ("SVE256", "portable")]
)
def test_the_instruction_set_is_one_that_the_processor_has(capability, best, monkeypatch):
    monkeypatch.setattr(build, "INSTRUCTION_SETS", dict.fromkeys(["avx512", "avx2", "portable"]))
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    assert library.instruction_sets()[0] == best


def test_it_links_against_neither_pytorch_nor_python_nor_openmp():
    try:
        linked = subprocess.run(["ldd", library.current()._name], capture_output=True, text=True, check=True).stdout
    except FileNotFoundError:
        pytest.skip("needs ldd")
    names = [line.split()[0] for line in linked.splitlines()]
    assert any("libc." in name for name in names)
    assert [name for name in names if any(word in name for word in ("torch", "c10", "python", "omp"))] == []
