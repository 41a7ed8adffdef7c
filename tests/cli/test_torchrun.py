"""Two real processes on loopback. They compute on the CPU, since each would need a GPU of its own."""

import json
import socket
from pathlib import Path

import numpy as np
import pytest
import torch

from fsl_cli.torchrun import own_device
from fsl_fast import FewShotClassifier
from fsl_fast._utils.errors import InputError
from fsl_fast.store.embedding_files import read_embeddings, write_embeddings
from tests.cli.processes import python, start
from tests.library.parts import write_look_alikes

SCRIPT = str(Path(__file__).with_name("two_ranks.py"))
TRAIN = "train matching --data photos --image-size 8 --way 3 --episodes 8 --device cpu"


@pytest.fixture(autouse=True)
def photos(fslfast):
    write_look_alikes(Path("photos"), list("abcdefghijklmnopqrstu"), range(5))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def torchrun(line, program=("-m", "fsl_cli"), **variables):
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    return python(*launcher, *program, *line.split(), cwd=Path.cwd(), CUDA_VISIBLE_DEVICES="", **variables)


def ranks():
    return [json.loads(Path(f"rank{rank}.json").read_text()) for rank in range(2)]


def test_ranks_draw_their_own_episodes_end_equal_and_resume(fslfast):
    done = torchrun(f"{TRAIN} --json", [SCRIPT])
    assert done.returncode == 0 and done.stderr.count("Training matching") == 1, done.stderr
    result, (first, second) = json.loads(done.stdout), ranks()
    assert first["drawn"] != second["drawn"] and len(first["drawn"]) == 8 and first["weights"] == second["weights"]
    assert result["images"] == 2 * 8 * 12 and [path.name for path in Path("runs").iterdir()] == ["matching-1"]
    assert json.loads(fslfast("eval runs/matching-1 --device cpu --json")[1])["accuracy"] == result["test"]["accuracy"]

    assert "Stopped at step 5" in torchrun(f"{TRAIN} --out run", [SCRIPT], SIGNAL="SIGTERM").stderr
    assert "processes is 2, not 1" in fslfast("train matching --out run --resume")[2]
    assert json.loads(torchrun(f"{TRAIN} --out run --resume --json", [SCRIPT]).stdout)["resumed_from"] == 5
    assert ranks()[1]["weights"] == first["weights"]


def test_evaluation_gives_the_figure_of_one_process(fslfast):
    line = "eval --data photos --backbone conv4 --split all --shot 2 --episodes 20000 --open-set --device cpu --json"
    alone, shared = json.loads(fslfast(line)[1]), json.loads(torchrun(line).stdout)
    assert alone.pop("options") == shared.pop("options") and shared == pytest.approx(alone, abs=1e-6)


def test_embed_writes_shards_that_read_as_one_store(fslfast):
    fslfast("embed photos --backbone pixels --device cpu --out whole.safetensors")
    Path("photos/u/broken.png").touch()
    done = torchrun("embed photos --backbone pixels --device cpu --out rows.safetensors --skip-broken --json")
    assert len(json.loads(done.stdout)["files"]) == 2 and done.stderr.count("broken.png") == 1
    shards, whole = (
        FewShotClassifier().fit(name).predict_proba("photos/a") for name in ("rows.safetensors", "whole.safetensors")
    )
    np.testing.assert_allclose(shards, whole, atol=1e-6)
    second = Path("rows-00001-of-00002.safetensors")
    write_embeddings(second, read_embeddings([second], labelled=True), job="an earlier one")
    assert "is of another job" in fslfast("predict photos/a --support rows.safetensors")[2]
    second.unlink()
    assert "lacks some of its 2 shards" in fslfast("predict photos/a --support rows.safetensors")[2]


def test_a_rank_that_dies_ends_the_others_with_an_error():
    """With no launcher to end them, as when the dead rank was on another machine."""
    world = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "SIGNAL": "SIGKILL"}
    first, second = (
        start(SCRIPT, *TRAIN.split(), cwd=Path.cwd(), RANK=rank, LOCAL_RANK=rank, **world) for rank in "01"
    )
    err = first.communicate(timeout=120)[1]
    second.communicate()
    assert first.returncode == 1 and "Error: Another process of this job has ended" in err


def test_an_error_is_printed_once():
    done = torchrun(f"{TRAIN} --way 99")
    assert done.returncode and done.stderr.count("Error: 99-way episodes need") == 1


def test_more_processes_than_cards_is_explained(monkeypatch, gpu):
    gpus = torch.cuda.device_count()
    monkeypatch.setenv("WORLD_SIZE", str(gpus + 1))
    monkeypatch.setenv("LOCAL_RANK", str(gpus))
    with pytest.raises(InputError, match=f"sees {gpus}. Lower --nproc-per-node, or use --device cpu"):
        own_device("auto")
