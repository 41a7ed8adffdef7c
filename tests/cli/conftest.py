import shlex

import pytest

from fsl_cli.main import main
from fsl_fast.datasets import glyphs


@pytest.fixture
def fslfast(tmp_path, monkeypatch, capsys):
    """Runs a command line in an empty folder with no data and no network; gives exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FSLFAST_OFFLINE", "1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("FSLFAST_DATA", raising=False)
    monkeypatch.setattr(glyphs, "CLASSES", {"train": 8, "val": 2, "test": 5})
    for command in ("train", "eval", "reproduce", "predict", "fit", "embed", "compare", "serve", "suggest", "label"):
        monkeypatch.setattr(f"fsl_cli.{command}.tune_process", lambda: None)  # the other tests share this process

    def run(line):
        with pytest.raises(SystemExit) as stop:
            main(shlex.split(line))
        return stop.value.code, *capsys.readouterr()

    return run
