import json
import re

import pytest
import torch
from PIL import Image

from fsl_cli import bench
from fsl_cli.main import main

TINY = ["--query-size", "8", "--dim", "8", "--way", "4", "--seconds", "0.001", "--device", "cpu"]
JOB = ["--data", "glyphs", "--way", "3", "--shot", "1", "--query", "2", "--device", "cpu", "--json"]


@pytest.fixture
def run(capsys, monkeypatch):
    monkeypatch.setattr(bench, "tune_process", lambda: None)
    monkeypatch.setenv("COLUMNS", "80")

    def run(*arguments):
        with pytest.raises(SystemExit) as stopped:
            main(["bench", *map(str, arguments)])
        return stopped.value.code, *capsys.readouterr()

    return run


def test_a_sweep_gives_json_and_a_plot(run, tmp_path):
    code, out, _ = run("--support-size", 8, "--support-size", 16, *TINY, "--json", "--plot", tmp_path / "sweep.png")
    result = json.loads(out)
    assert code == 0
    assert result["device"] and result["threads"] == torch.get_num_threads() and result["versions"]["torch"]
    ours = {(row["op"], row["pass"], row["support_size"]) for row in result["rows"] if row["impl"] == "native"}
    assert len(ours) == 8
    assert all(row["median_ms"] > 0 and row["peak_bytes"] is not None for row in result["rows"])
    assert "triton" not in {row["impl"] for row in result["rows"]}
    assert Image.open(tmp_path / "sweep.png").width > 1000


def test_the_table_fits_80_columns(run):
    code, out, _ = run("--support-size", 8, "--op", "matching_log_probs", "--full", *TINY)
    assert code == 0
    assert "fslfast native" in out and "fslfast blocked" in out and "forward+backward" in out and "…" not in out
    assert max(map(len, out.splitlines())) <= 80


def test_the_summary_has_a_line_for_each_operation_and_pass(run):
    code, out, _ = run("--support-size", 8, "--op", "matching_log_probs", "--op", "nearest", *TINY)
    shape, _, _, *lines, _, machine = out.splitlines()
    assert (code, shape) == (0, "8 × 8, D = 8, 4-way, float32")
    assert [line.split()[0] for line in lines] == ["matching_log_probs", "+", "nearest"]
    for line in lines:
        ours, _, theirs, ratio = re.search(r"([\d.]+) +([a-z-]+) +([\d.]+) +([\d.]+)×.*B.*B", line).groups()
        assert float(ratio) == pytest.approx(float(theirs) / float(ours), rel=0.02, abs=0.06)
    assert machine.endswith("native backend") and "thread" in machine
    assert max(map(len, lines)) <= 80 and "…" not in out


def test_a_wrong_backend_fails_the_command(run, monkeypatch):
    from fsl_kernels import ops

    right = ops.proto_loss
    monkeypatch.setattr(ops, "proto_loss", lambda *rows, backend: right(*rows, backend=backend) + (backend == "native"))
    code, out, _ = run("--support-size", 8, "--op", "proto_loss", *TINY)
    assert code == 1
    assert "proto_loss, forward, fslfast native: mismatch" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--support-size", 3], "Raise --support-size"),
        (["--dim", 0], "dim must be"),
        (["--dtype", "int8"], "Unknown dtype"),
        (["--op", "softmax"], "Unknown operation"),
        (["--case", "huge"], "Unknown case"),
        (["--case", "large", "--dim", 8], "--dim"),
        (["--way", 5, "train"], "--way"),
        (["--prepared", "--op", "nca_loss"], "prepared support set"),
        (["--plot", "sweep.txt"], ".png"),
        (["--plot", f"{__file__}/plot.png"], "not a folder"),
        (["--backend", "triton", "--device", "cpu"], "TRITON_INTERPRET"),
    ],
)
def test_bad_input_names_the_fix(run, arguments, message):
    code, out, err = run(*arguments)
    assert code != 0 and out == ""
    assert message in err


def test_whole_jobs(run, monkeypatch):
    from fsl_fast.datasets import sources
    from fsl_fast.datasets.images import Data, ImageSet
    from fsl_fast.io.decoding import drawing_decoding

    images = ImageSet(torch.randint(256, (24, 1, 16, 16), dtype=torch.uint8), list("abcdef"), [4] * 6)
    data = Data("glyphs", "glyphs", images, ["train"] * 3 + ["test"] * 3, drawings=True, decoding=drawing_decoding(16))
    monkeypatch.setitem(sources.BUILT_IN, "glyphs", lambda _: data)

    (step,) = json.loads(run("train", *JOB, "--seconds", 0.001)[1])["rows"]
    assert step["images_per_second"] == pytest.approx(9 * 1000 / step["median_ms"])
    rows = json.loads(run("eval", *JOB, "--episodes", 7, "--repeats", 1)[1])["rows"]
    assert [row["impl"] for row in rows] == ["from images", "from features"]
    assert all(row["episodes_per_second"] == pytest.approx(7 * 1000 / row["median_ms"]) for row in rows)
