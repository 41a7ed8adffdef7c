import importlib
import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from fsl_fast.bench import jobs
from fsl_fast.bench.cases import named_cases
from fsl_fast.bench.operations import Row
from fsl_fast.bench.timing import Timing
from fsl_fast.datasets.episodes import EpisodeSampler
from fsl_fast.datasets.images import Data, ImageSet
from tests import conftest
from tests.library.parts import clusters, write_look_alikes

CPU = torch.device("cpu")


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module


def million_rows(times, graphed):
    case, kinds = named_cases("million", "float32")[0], {"triton": "fslfast", "eager": "peer"}
    return [
        Row(case, impl, kinds.get(impl, "limit"), graphed, timing=time and Timing(time, None, 1)).as_json()
        for impl, time in times.items()
    ]


@pytest.mark.parametrize(
    ("device", "time", "measured", "verdict"),
    [
        ("cpu", 2.4, 100 / 1.2, "met"),
        ("cpu", 4.0, 50, "missed"),
        ("cuda", 2.5, 80, "met"),
        ("cuda", 4.0, 50, "missed"),
        ("cuda", None, None, "not measured"),
    ],
)
def test_targets_follow_the_rows(script, device, time, measured, verdict):
    times = {"triton": time, "eager": 9.0, "matmul": 3.0, "matmul-transposed": 2.0, "copy": 4.0}
    rows = json.loads(json.dumps(million_rows(times, graphed=device == "cuda")))
    result = {"part": "million", "rows": rows, "device_type": device, "device": "x", "threads": 2, "versions": {}}
    (target,) = script("targets").targets(result)
    assert (target.measured, target.verdict) == (pytest.approx(measured), verdict)
    assert f"| {verdict} |" in script("report").markdown(result)


def test_the_gpu_check_goes_on_past_a_failure(script, monkeypatch, tmp_path):
    check = script("gpu_check")
    programs = {"tests": "raise SystemExit('broken')", "memory": "print('fine')"}
    monkeypatch.setattr(check, "commands", lambda part, out, rehearse: [["-c", programs[part]]])
    assert not check.check(list(programs), tmp_path / "check.json", 100)
    result = json.loads((tmp_path / "check.json").read_text())
    assert result["device"] and result["versions"]["torch"]
    outcomes = [(part["status"], part["log"]) for part in result["parts"].values()]
    assert outcomes == [("failed", "broken\n"), ("passed", "fine\n")]


def test_the_gpu_check_runs_a_parts_processes_together_and_reports_the_worst(script, tmp_path):
    def status(*programs, seconds=100):
        outcome = script("gpu_check").run([["-c", program] for program in programs], seconds)
        return outcome["status"], outcome["log"]

    waits = f"import os, time\nwhile not os.path.exists({str(tmp_path / 'made')!r}): time.sleep(0.01)"
    assert status(waits, seconds=0.01) == ("out of time", "")
    assert status(waits, f"open({str(tmp_path / 'made')!r}, 'w')") == ("passed", "")
    assert status("print('fine')", "raise SystemExit('broken')", "pass") == ("failed", "broken\n")


def test_the_gpu_checks_shards_hold_each_test_once(script, monkeypatch):
    def shard(option):
        tests = list(range(100))
        conftest.pytest_collection_modifyitems(SimpleNamespace(getoption=lambda _: option.partition("=")[2]), tests)
        return tests

    monkeypatch.setattr(script("gpu_check"), "TEST_PROCESSES", 3)
    shards = [shard(command[-1]) for command in script("gpu_check").commands("tests", Path(), rehearse=False)]
    assert sorted(test for tests in shards for test in tests) == list(range(100)) and max(map(len, shards)) == 34


def test_the_gpu_check_finds_faults_in_rows(script):
    def faults(row):
        return script("gpu_check").faults([row], rehearse=False)

    assert not faults({"backend": "triton", "accuracy": {"5-way 1-shot": 0.98}})
    assert faults({"backend": "blocked", "accuracy": {"5-way 1-shot": 0.98}})
    assert faults({"backend": "triton", "accuracy": {"5-way 1-shot": 0.4}})
    assert faults({"impl": "triton", "kind": "fslfast", "op": "nearest", "status": "mismatch", "note": "off"})


def test_easyfsl_must_agree_before_it_is_timed(script, monkeypatch):
    pytest.importorskip("easyfsl")
    whole_job, generator = script("whole_job"), torch.Generator().manual_seed(0)
    pixels = torch.randint(200, (6, 1, 1, 16, 16), generator=generator) + torch.arange(4).view(4, 1, 1, 1)
    images = ImageSet(pixels.flatten(0, 1).to(torch.uint8), list("abcdef"), [4] * 6)
    data = Data("glyphs", "glyphs", images, ["train"] * 3 + ["test"] * 3, drawings=True)
    step = jobs.training_step("proto", data, CPU, way=3, shot=1, query=2)
    testing = jobs.Testing("proto", data, CPU, way=3)
    features = ImageSet(testing.episodes.query.embedding, testing.images.names, testing.images.counts)
    checks = [
        lambda: whole_job.check_same_loss(step),
        lambda: whole_job.check_same_accuracy(testing, EpisodeSampler(features, 3, 1, 3)),
    ]
    for check in checks:
        check()
    distances = whole_job.peer.PrototypicalNetworks.l2_distance_to_prototypes
    wrong = lambda *given: distances(*given).roll(1, -1)  # noqa: E731
    monkeypatch.setattr(whole_job.peer.PrototypicalNetworks, "l2_distance_to_prototypes", wrong)
    for check in checks:
        with pytest.raises(AssertionError):
            check()


def test_the_heads_agree_with_their_peers_and_a_wrong_one_is_caught(script, monkeypatch, tmp_path, capsys):
    pytest.importorskip("easyfsl")
    heads, (rows, labels) = script("heads"), clusters(6, 20, 32, noise=3)  # Sinkhorn converges where classes overlap
    np.savez(tmp_path / "rows.npz", embeddings=rows, labels=labels)
    monkeypatch.setattr(heads, "CHECKED", 2)
    monkeypatch.setattr(heads, "tune_process", lambda: None)
    monkeypatch.setattr("sys.argv", ["heads", str(tmp_path / "rows.npz"), "--split", "all", "--episodes", "0"])
    for pairs, fails in ((heads.PAIRS, False), ([replace(heads.PAIRS[0], as_logits=lambda scores: scores)], True)):
        monkeypatch.setattr(heads, "PAIRS", pairs)
        with pytest.raises(SystemExit) as stop:
            heads.main()
        assert stop.value.code == fails, capsys.readouterr().out


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux's peak of the resident size")
def test_the_patch_search_is_checked_while_it_is_timed(script, monkeypatch, capsys):
    speed = script("patch_speed")
    monkeypatch.setattr(
        "sys.argv", ["patch_speed", "--bank", "300", "--patches", "64", "--width", "16", "--rounds", "1"]
    )
    speed.main()
    assert json.loads(capsys.readouterr().out)["results"].keys() >= {"fslfast", "eager"}
    nearest = speed.PatchBank.nearest
    monkeypatch.setattr(speed.PatchBank, "nearest", lambda bank, query: nearest(bank, query.roll(1, 1)))
    with pytest.raises(AssertionError):
        speed.main()


def test_the_plain_rules_for_patches_follow_their_papers(script):
    patches, axes = script("patches"), torch.eye(2)
    photo = axes[[0] * 99 + [1]]  # one patch in a hundred is unlike the others
    banks = [axes[:1], axes[1:]]
    torch.testing.assert_close(patches.dn4([photo], banks), torch.tensor([[98.0, -98]]))
    torch.testing.assert_close(patches.anomaly_dino([photo], [axes[:1], axes]), torch.tensor([[-1.0, 0]]))


@pytest.mark.parametrize(
    "command", ["photos --shot 2", "labelling", "patches --shot 2 --images 4", "patches --good a --shot 2 --images 4"]
)
def test_accuracy_on_photos_is_the_same_from_the_cache(script, dinov2, monkeypatch, tmp_path, command):
    name, *flags = command.split()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(script(name), "tune_process", lambda: None)
    write_look_alikes(Path("set"), "abcd", range(45))
    results = []
    for out in (Path("cold.json"), Path("warm.json")):
        monkeypatch.setattr(
            "sys.argv", [name, "set", *flags, "--backbone", dinov2[0], "--draws", "1", "--json", str(out)]
        )
        script(name).main()
        results.append(out.read_text())
    assert results[0] == results[1] and '"set"' in results[0]
