"""The folder of fslfast's caches."""

import os
from pathlib import Path


def cache_dir() -> Path:
    """Return the folder in which fslfast keeps what it can make again. It may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fslfast"
