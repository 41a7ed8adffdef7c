"""Names what is remembered about a GPU. A record holds for one card, one set of versions and one source."""

import hashlib
from pathlib import Path

import torch
import triton

from fsl_kernels.cache import cache_dir


def setting(device: torch.device) -> str:
    return f"{torch.cuda.get_device_name(device)} with torch {torch.__version__} and Triton {triton.__version__}"


def record_path(kind: str, own_setting: str) -> Path:
    """Return the file for a record of this kind. Its name depends on the source, so an edited kernel has none."""
    source = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    return cache_dir() / kind / f"{hashlib.sha256(own_setting.encode() + source).hexdigest()[:20]}.json"
