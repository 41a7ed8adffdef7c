"""Real processes, on this checkout."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def environment(**variables):
    folders = [str(ROOT / folder) for folder in (".", "kernels", "cli")] + os.environ.get("PYTHONPATH", "").split(
        os.pathsep
    )
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, folders)), "FSLFAST_OFFLINE": "1"} | variables


def python(*arguments, cwd, prefix=(), **variables):
    command = [*prefix, sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=environment(**variables), capture_output=True, text=True, timeout=300)


def start(*arguments, cwd, **variables):
    command, pipes = [sys.executable, *arguments], {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=cwd, env=environment(**variables), text=True, **pipes)


def read_until(process, words):
    for line in process.stderr:
        if words in line:
            return
    raise AssertionError(f"The process ended without saying {words!r}.")
