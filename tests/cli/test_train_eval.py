import io
import json
from pathlib import Path

import pytest
import torch
from rich.console import Console

from tests.cli.processes import python

QUICK = "--episodes 2 --way 5 --image-size 8"


@pytest.mark.parametrize(
    "command", [[], ["train"], ["eval"], ["predict"], ["fit"], ["embed"], ["bench"], ["reproduce"]]
)
def test_help_does_not_import_torch(command, tmp_path):
    result = python("-X", "importtime", "-m", "fsl_cli", *command, "--help", cwd=tmp_path)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0 and "Usage" in result.stdout
    assert "typer" in imported and not imported & {"torch", "numpy"}


def test_a_real_process_keeps_stdout_for_the_result(tmp_path):
    result = python("-m", "fsl_cli", "train", "nca", "--data", "glyphs", *QUICK.split(), "--json", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["images"] == 20
    assert "episode 2/2  loss" in result.stderr


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine where Triton cannot run")
def test_triton_without_a_gpu_is_refused_before_anything_is_written(tmp_path):
    arguments = ["-m", "fsl_cli", "train", "proto", "--backend", "triton", "--out", "run"]
    result = python(*arguments, cwd=tmp_path, TRITON_INTERPRET="0")
    assert result.returncode == 1 and result.stderr.startswith('Error: backend="triton" cannot run')
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("method", ["proto", "matching", "nca"])
def test_train_ends_with_a_test_and_a_next_command_that_works(fslfast, method):
    status, out, err = fslfast(f"train {method} --data glyphs {QUICK} --out '[red]my :smile: run'")
    assert status == 0 and "validation" in err and "left" in err
    assert "writing to [red]my :smile: run" in err and "saved to [red]my :smile: run" in out
    assert "5-way 1-shot accuracy on glyphs" in out
    status, out, _ = fslfast(out.splitlines()[-1].removeprefix("Next: fslfast "))
    assert status == 0 and "20-way 5-shot accuracy on glyphs" in out and "±" in out


def test_json_results(fslfast):
    trained = json.loads(fslfast(f"train proto --data glyphs {QUICK} --json")[1])
    expected = {
        "run": str(Path("runs/proto-1")),
        "dataset": "glyphs",
        "episodes": 2,
        "images": 40,
        "resumed_from": None,
    }
    assert trained.items() >= expected.items() and trained["seconds"] > 0
    assert json.loads(fslfast("eval runs/proto-1 --json")[1]) == trained["test"]
    flags = "--way 3 --shot 2 --query 4 --episodes 9 --seed 7 --split val --method matching"
    result = json.loads(fslfast(f"eval runs/proto-1 {flags} --json")[1])
    protocol = {"way": 3, "shot": 2, "query": 4, "episodes": 9, "seed": 7, "split": "val", "method": "matching"}
    protocol |= {"dataset": "glyphs", "backbone": "conv4", "image_size": 8, "trained_on": "train"}
    assert result.items() >= protocol.items() and 0 < result["ci95"] < result["accuracy"] <= 1


def test_flags_reach_the_run(fslfast):
    flags = "--recipe paper --shot 2 --lr 0.02 --optimizer sgd --weight-decay 0.1 --augment --no-rotations"
    flags += " --train-on all --metric cosine --seed 3 --backend reference --precision float32 --device cpu"
    status, out, _ = fslfast(f"train proto --data glyphs {QUICK} {flags} --out run")
    assert status == 0 and "No class is left to test on" in out
    config = json.loads(Path("run/config.json").read_text())
    expected = {"way": 5, "shot": 2, "query": 5, "episodes": 2, "optimizer": "sgd", "lr": 0.02, "weight_decay": 0.1}
    expected |= {"schedule": "halving", "augment": True, "mirror": False, "rotations": False, "train_on": "all"}
    assert config["settings"] == expected | {"batch": 1, "photos": False, "freeze": False}
    assert [config[key] for key in ("options", "seed", "backend")] == [{"metric": "cosine"}, 3, "reference"]


def test_the_fallback_is_said_on_stderr_in_the_result_and_in_the_run(fslfast):
    status, out, err = fslfast(f"train proto {QUICK} --out run")
    assert status == 0 and "Warning: Using the generated 'glyphs'" in err
    assert "Omniglot could not be had" in out and "glyphs (generated, not Omniglot)" in out
    config = json.loads(Path("run/config.json").read_text())
    assert config["dataset"] == "glyphs" and "FSLFAST_OFFLINE" in config["fallback_reason"]
    assert "glyphs (generated, not Omniglot)" in fslfast("eval run")[1]
    assert fslfast("eval run --data omniglot")[0] == 1


def test_no_figure_of_the_fallback_passes_for_omniglots(fslfast):
    assert "Mean of 2 seeds on glyphs: " in fslfast(f"train proto {QUICK} --seeds 0,1 --out run")[1]
    for line in (f"train proto {QUICK} --seeds 0,1 --out more", "eval run/seed-0 --episodes 2"):
        assert json.loads(fslfast(f"{line} --json")[1])["dataset"] == "glyphs"
    for table in ("table.tex", "table.md", "table.csv"):
        assert "glyphs" in fslfast(f"compare run --shot 1 --episodes 2 --out {table}")[1]
        assert "glyphs" in Path(table).read_text()
    for line in ("reproduce", "eval --backbone pixels", "compare --backbone pixels"):
        status, _, err = fslfast(line)
        assert status == 1 and "Omniglot was not found" in err


def test_runs_are_never_overwritten_unasked(fslfast):
    line = f"train proto --data glyphs {QUICK} --json"
    assert [Path(json.loads(fslfast(line)[1])["run"]).name for _ in range(2)] == ["proto-1", "proto-2"]
    status, _, err = fslfast(f"{line} --out runs/proto-1")
    assert status == 1 and "--overwrite" in err
    assert fslfast(f"{line} --out runs/proto-1 --overwrite")[0] == 0


def test_a_terminal_gets_a_bar(fslfast, monkeypatch):
    screen = io.StringIO()
    terminal = Console(file=screen, force_terminal=True, width=80, _environ={"TERM": "xterm"})
    monkeypatch.setattr("fsl_cli.progress.stderr", terminal)
    assert fslfast(f"train proto --data glyphs {QUICK}")[0] == 0
    assert all(part in screen.getvalue() for part in ("━", "2/2", "loss", "accuracy", "0:00:00 left"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train '[red]protonet'", "Unknown method '[red]protonet'. Choose from: proto, matching, nca"),
        ("train proto --data omniglot", "put them in"),
        ("train proto --data nowhere", "Unknown data set"),
        ("train proto --data glyphs --way 99", "Use --way 32"),
        ("train proto --data glyphs --shot 20", "at 20 or less"),
        ("train proto --data glyphs --episodes 0", "episodes must be"),
        ("train proto --data glyphs --episodes 100000000000000000000", "episodes must be at most"),
        ("train proto --data glyphs --lr nan", "lr must be"),
        ("train proto --data glyphs --image-size 0", "image_size must be"),
        ("train proto --data glyphs --image-size 301", "--image-size 300 or less"),
        ("train proto --data glyphs --metric l1", "Unknown metric"),
        ("train proto --data glyphs --optimizer lion", "Unknown optimizer"),
        ("train proto --data glyphs --recipe slow", "Unknown recipe"),
        ("train proto --data glyphs --backbone vgg", "Unknown backbone"),
        ("train proto --data glyphs --train-on test", "Unknown split to train on"),
        ("train proto --data glyphs --precision half", "Unknown precision"),
        ("train proto --device gpu", "Unknown device"),
        ("train proto --device cuda:99", "not available"),
        ("train proto --out file", "file is a file"),
        ("train proto --data glyphs --out file/run", "file"),
        ("eval '[red]missing'", "[red]missing is not a run folder"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(fslfast, line, message):
    Path("file").touch()
    status, out, err = fslfast(line)
    assert (status, out) == (1, "")
    assert err.startswith("Error: ") and message in err and err.count("\n") == 1
    assert list(Path().glob("runs/*")) == []


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--way 21", "Use --way 20"), ("--episodes 0", "episodes must be"), ("--split dev", "Unknown split")],
)
def test_eval_refuses_what_cannot_be_scored(fslfast, flags, message):
    fslfast(f"train proto --data glyphs {QUICK} --out run")
    status, out, err = fslfast(f"eval run {flags}")
    assert (status, out) == (1, "") and message in err
