import json

import torch

from fsl_kernels import blocked


def test_doctor_names_versions_backend_and_data(fslfast, tmp_path, monkeypatch):
    archive = tmp_path / "[red]data" / "omniglot" / "images_background.zip"
    archive.parent.mkdir(parents=True)
    archive.touch()
    monkeypatch.setenv("FSLFAST_DATA", str(archive.parents[1]))
    code, out, _ = fslfast("doctor --device cpu")
    assert code == 0
    for text in (f"torch {torch.__version__}", "blocked: ", "NVIDIA GPU", "Parity    ok", str(archive)):
        assert text in out
    assert "images_evaluation: not found; FSLFAST_OFFLINE" in out
    found = json.loads(fslfast("doctor --backend reference --json")[1])
    assert (found["backend"], found["parity_failure"]) == ("reference", None)
    assert found["omniglot"] == {"images_background": str(archive), "images_evaluation": None}


def test_doctor_fails_when_the_backend_is_wrong(fslfast, monkeypatch):
    log_probs = blocked.log_probs
    monkeypatch.setattr(blocked, "log_probs", lambda problem: log_probs(problem._replace(fixed_scale=10.1)))
    code, out, _ = fslfast("doctor --device cpu")
    assert code == 1 and "FAILED: the result of matching_log_probs" in out
