"""Results go to stdout; progress, warnings and errors to stderr."""

import logging
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise

from rich.cells import cell_len
from rich.console import Console

# Messages quote the user's paths and labels, which must not be read as markup or broken across lines.
stderr = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)

CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
FOR_EMBEDDINGS = "Use fewer rows, or an uncompressed file with the default head, which reads it in blocks."
FOR_IMAGES = "Lower --image-size, or use a smaller --backbone or fewer examples."
FOR_A_GPU = "It is the GPU's memory, so you can also free some of that, or use --device cpu."
TO_LOWER = {
    "train": "Lower --way, --shot, --query or --image-size.",
    "eval": "Lower --way, --shot, --query or --image-size.",
    "compare": "Lower --way, --shot, --query or --image-size.",
    "bench": "Lower --support-size, --query-size or --dim.",
}


def as_text(text: str) -> str:
    """A label or a path may hold what a terminal would obey, or what its encoding lacks."""
    text, encoding = CONTROL.sub(lambda match: ascii(match[0])[1:-1], text), sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def say(*lines: str) -> None:
    for line in lines:
        print(as_text(line))


def notice(message: str, style: str | None = None) -> None:
    stderr.print("\n".join(map(as_text, message.split("\n"))), style=style)


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]], *, right: int) -> None:
    """Nothing is cut or wrapped, so that it can be searched. The column `right` is aligned to the right."""
    table = [list(map(as_text, row)) for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
    for row in table:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        print("  ".join(gaps[at] + cell if at == right else cell + gaps[at] for at, cell in enumerate(row)).rstrip())


class _NoticeHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        notice(record.getMessage())


@contextmanager
def showing_notices() -> Iterator[None]:
    """Show the library's log messages and warnings as plain lines."""
    logger, handler = logging.getLogger("fsl_fast"), _NoticeHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: notice(f"Warning: {message}", "yellow")
            yield
    finally:
        logger.removeHandler(handler)


def explain(error: Exception, arguments: Sequence[str]) -> str | None:
    """The message for a failure that the user can mend; None for a bug, which keeps its traceback."""
    import torch

    from fsl_fast._utils.batches import GpuMemoryError
    from fsl_fast._utils.errors import DivergedError, InputError, ProcessGroupError
    from fsl_kernels.backends import BackendError

    if isinstance(error, InputError | DivergedError | BackendError | ProcessGroupError | GpuMemoryError):
        return str(error)
    if isinstance(error, OSError):
        return f"{error.filename}: {error.strerror}." if error.filename else str(error)
    # PyTorch has no class of its own for a failed allocation on the CPU.
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
        inputs = [x for before, x in pairwise(arguments) if before != "--out" and not x.startswith("--out=")]
        of_gpu = f" {FOR_A_GPU}" if "CUDA" in str(error) else ""
        if any(x.lower().endswith((".npy", ".npz", ".safetensors", ".mat")) for x in inputs):
            return f"Out of memory for the stored embeddings. {FOR_EMBEDDINGS}{of_gpu}"
        return f"Out of memory. {TO_LOWER.get(arguments[0], FOR_IMAGES)}{of_gpu}"
    return None
