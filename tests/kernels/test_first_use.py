"""The check of a card's first use, rehearsed with the interpreter standing in for the card."""

import warnings

import pytest
import torch
from triton.runtime.errors import PTXASError

from fsl_kernels import backends, first_use, fused, parity
from fsl_kernels.fused import card, scoring
from tests.kernels.cases import DEVICE, kernel_names

CARD = torch.device("cuda", 0)


@pytest.fixture
def checks(monkeypatch, tmp_path):
    """A card that has not been seen before. Yields a list with an entry for each check that is run."""
    runs, disagreement = [], parity.disagreement
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(first_use, "_verdicts", {})
    monkeypatch.setattr(backends, "_warned", set())
    monkeypatch.setattr(backends, "_unsupported_card", lambda device: None)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Test Card")
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(
        parity, "disagreement", lambda backend, device: runs.append(device) or disagreement(backend, DEVICE)
    )
    return runs


def test_a_pass_is_remembered_for_that_card_and_version(checks, monkeypatch):
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        assert backends.resolve("auto", CARD) == "triton"
    first_use._verdicts.clear()  # a new process
    assert backends.resolve("triton", CARD) == "triton"
    assert len(checks) == 1
    monkeypatch.setattr(parity, "disagreement", lambda backend, device: checks.append(device))
    for owner, name, value in (
        (torch.cuda, "get_device_name", lambda device: "Another"),
        (first_use.triton, "__version__", "99"),
    ):
        monkeypatch.setattr(owner, name, value)
        first_use._verdicts.clear()
        backends.resolve("auto", CARD)
    assert len(checks) == 3


def fail_to_compile(monkeypatch):
    def launch(*_, **__):
        raise PTXASError("ptxas fatal: out of registers")

    monkeypatch.setattr(card, "launch", launch)
    return "ptxas fatal"


def compute_wrongly(monkeypatch):
    monkeypatch.setattr(scoring, "scale_operands", lambda problem: {"learned_scale": None, "fixed_scale": 1.01})
    return "the result of proto_loss .* is off by"


@pytest.mark.parametrize("fault", [fail_to_compile, compute_wrongly])
def test_after_a_failure_auto_warns_once_and_triton_raises(checks, monkeypatch, fault):
    with monkeypatch.context() as broken:
        message = fault(broken)
        with pytest.warns(UserWarning, match=f"(?s)blocked backend.*Test Card with torch .*{message}.*report"):
            assert backends.resolve("auto", CARD) == "blocked"
    first_use._verdicts.clear()
    with warnings.catch_warnings(action="error"):
        assert backends.resolve("auto", CARD) == "blocked"
    with pytest.raises(backends.BackendError, match=message):
        backends.resolve("triton", CARD)
    assert len(checks) == 1
    assert first_use.check(CARD) is None  # as `fslfast doctor` does, once the cause is mended
    assert backends.resolve("auto", CARD) == "triton"


def test_a_missing_c_compiler_is_not_held_against_the_next_process(checks, monkeypatch):
    def launch(*_, **__):
        raise RuntimeError("Failed to find C compiler")

    with monkeypatch.context() as broken, pytest.warns(UserWarning, match="C compiler"):
        broken.setattr(card, "launch", launch)
        assert backends.resolve("auto", CARD) == "blocked"
    first_use._verdicts.clear()
    assert backends.resolve("auto", CARD) == "triton"


@pytest.mark.unwatched
def test_a_cards_cases_pass_and_reach_every_kernel(monkeypatch):
    with monkeypatch.context() as patch:
        if DEVICE.type != "cuda":
            patch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
        cases, launch, seen = list(parity._cases(CARD)), card.launch, set()

    def watch(kernel, *where, **arguments):
        seen.add(kernel.__name__)
        launch(kernel, *where, **arguments)

    monkeypatch.setattr(parity, "_cases", lambda device: cases)
    monkeypatch.setattr(card, "launch", watch)
    assert parity.disagreement("triton", DEVICE) is None
    assert seen == kernel_names()


def test_running_out_of_memory_is_no_verdict(checks, monkeypatch):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(fused, "prototypes", out_of_memory)
    with pytest.raises(torch.OutOfMemoryError):
        backends.resolve("auto", CARD)
    assert first_use._verdicts == {} and not first_use._record(CARD).exists()


def test_a_damaged_record_or_an_unwritable_cache_means_checking_again(checks, monkeypatch, tmp_path):
    monkeypatch.setattr(parity, "disagreement", lambda backend, device: checks.append(device))
    backends.resolve("auto", CARD)
    first_use._record(CARD).write_text('{"fail')
    for cache in (tmp_path, first_use._record(CARD)):  # the second is a file, so no folder can be made in it
        monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
        first_use._verdicts.clear()
        assert backends.resolve("auto", CARD) == "triton"
    assert len(checks) == 3
