import shlex
from pathlib import Path

import pytest

from fsl_cli.main import main
from fsl_fast.datasets import glyphs
from tests.library.parts import write_look_alikes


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


@pytest.fixture
def open_tab(fslfast, browser):
    """Opens the labelling page on 90 photos of three kinds. The first call starts `open_tab.server`."""
    from tests.cli.label_page import LAPTOP, Server, Tab

    write_look_alikes(Path("photos"), "abc", range(10, 40), flat=True)
    context, server, tabs = browser.new_context(viewport=LAPTOP), Server(), []

    def opened(port=None):
        if not (port or server.port):
            server.start()
        tabs.append(Tab(context, f"http://127.0.0.1:{port or server.port}/"))
        return tabs[-1]

    opened.server, opened.context = server, context
    yield opened
    context.close()
    if server.port:
        server.stop()
    assert not [fault for tab in tabs for fault in tab.faults]
