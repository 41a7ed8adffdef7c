import json

import torch

from fsl_kernels.native import build, calls, library


def test_doctor_names_versions_backend_and_data(fslfast, tmp_path, monkeypatch):
    archive = tmp_path / "[red]data" / "omniglot" / "images_background.zip"
    archive.parent.mkdir(parents=True)
    archive.touch()
    monkeypatch.setenv("FSLFAST_DATA", str(archive.parents[1]))
    code, out, _ = fslfast("doctor --device cpu")
    assert code == 0
    for text in (f"torch {torch.__version__}", "native: compiled for", "NVIDIA GPU", "Parity    ok", str(archive)):
        assert text in out
    assert "images_evaluation: not found; FSLFAST_OFFLINE" in out
    found = json.loads(fslfast("doctor --backend reference --json")[1])
    assert (found["backend"], found["parity_failure"]) == ("reference", None)
    assert found["omniglot"] == {"images_background": str(archive), "images_evaluation": None}


def test_doctor_fails_when_the_backend_is_wrong(fslfast, monkeypatch):
    forward = calls.forward
    monkeypatch.setattr(calls, "forward", lambda query, rows, scale, *rest: forward(query, rows, scale * 1.01, *rest))
    code, out, _ = fslfast("doctor --device cpu")
    assert code == 1 and "FAILED: the result of proto_loss" in out


def test_doctor_says_what_a_missing_compiler_costs(fslfast, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(build, "INSTALLED", tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for name in ("failure", "current", "load"):  # as in a new process
        monkeypatch.setattr(library, name, getattr(library, name).__wrapped__)
    code, out, _ = fslfast("doctor --device cpu")
    assert code == 0
    for text in ("blocked: ", "no-such-compiler was not found", "Install g++", "times as long", "Parity    ok"):
        assert text in out
