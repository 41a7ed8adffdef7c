import os
from pathlib import Path


def cache_dir() -> Path:
    """Where fslfast keeps what it can make again. The folder may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fslfast"
