import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch

from tests.cli.processes import python, read_until, start
from tests.library.parts import write_look_alikes

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and permissions")
TRAIN = "train proto --data photos --image-size 8 --train-on all --device cpu"


@pytest.fixture(autouse=True)
def photos(fslfast):
    write_look_alikes(Path("photos"), list("abc"), range(3))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_a_checkpoint_and_says_how_to_go_on(fslfast, number, tmp_path):
    process = start("-m", "fsl_cli", *TRAIN.split(), "--episodes", "400", "--checkpoint-every", "999", cwd=tmp_path)
    read_until(process, "episode 25/")
    process.send_signal(number)
    err = process.communicate(timeout=60)[1]
    assert process.returncode == 128 + number and "Traceback" not in err
    result = json.loads(fslfast(err.rpartition("Go on with: fslfast ")[2] + " --json")[1])
    assert result["episodes"] == 400 and f"Stopped at step {result['resumed_from']} " in err


def test_a_read_only_folder(tmp_path):
    is_root = os.geteuid() == 0
    if is_root and not shutil.which("setpriv"):
        pytest.skip("root ignores permissions, and there is no setpriv to change that")
    (tmp_path / "locked").mkdir(0o555)
    lines = [f"{TRAIN} --out locked/run", "fit photos --out locked/shop", "embed photos --out locked/rows.npz"]
    lines += ["predict photos --support photos --sort-into locked", "predict photos --support photos --backbone conv4"]
    program = f"from fsl_cli.main import main\nfor line in {lines}:\n"
    program += " try: main(line.split())\n except SystemExit as end: print('status', end.code)"
    prefix = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"] * is_root
    result = python("-c", program, cwd=tmp_path, prefix=prefix, XDG_CACHE_HOME="locked")
    assert [line[-1] for line in result.stdout.splitlines() if line.startswith("status")] == list("11110"), (
        result.stderr
    )
    assert (
        result.stderr.count("locked is not a folder that can be written to") == 4
        and "cannot be cached" in result.stderr
    )


@pytest.mark.parametrize(
    ("line", "option"), [(TRAIN, "--way"), ("embed photos --backbone conv4 --out a.npz", "--image-size")]
)
def test_running_out_of_memory_names_what_to_lower(fslfast, line, option, monkeypatch):
    monkeypatch.setattr(
        "fsl_fast.encoders.backbones.conv4.Conv4.forward", lambda *_: torch.empty(2**60, dtype=torch.uint8)
    )
    status, _, err = fslfast(line)
    assert status == 1 and f"Out of memory. Lower {option}" in err
