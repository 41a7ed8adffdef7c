"""`fslfast --version`."""

import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_version_is_the_packages(fslfast, monkeypatch):
    monkeypatch.setattr(metadata, "version", {"fslfast": "1.2.3"}.get)
    assert fslfast("--version") == (0, "fslfast 1.2.3\n", "")


def test_a_checkout_that_is_not_installed_says_so(fslfast, monkeypatch):
    def version(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "version", version)
    status, out, _ = fslfast("--version")
    assert status == 0 and out.startswith("fslfast (not installed")


def test_the_version_does_not_wait_for_torch():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(str(ROOT / folder) for folder in (".", "kernels", "cli"))}
    command = [sys.executable, "-X", "importtime", "-m", "fsl_cli", "--version"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.stdout.startswith("fslfast ") and "typer" in imported and "torch" not in imported
