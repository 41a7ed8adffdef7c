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

# Control characters, those that change the direction of text, and lone surrogates.
CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

# What to do when memory runs out.
FOR_EMBEDDINGS = "Use fewer rows, or an uncompressed file with the default method, which reads it in blocks."
FOR_IMAGES = "Lower --image-size, or use a smaller --backbone or fewer examples."
FOR_A_GPU = "It is the GPU's memory, so you can also free some of that, or use --device cpu."
FOR_EPISODES = "Lower --way, --shot, --query or --image-size."
FOR_COMMANDS = {
    "train": FOR_EPISODES,
    "eval": FOR_EPISODES,
    "compare": FOR_EPISODES,
    "bench": "Lower --support-size, --query-size or --dim.",
}


def as_text(text: str) -> str:
    """Escape the characters that a terminal would obey or that its encoding lacks. A label or a path may hold them."""
    text = CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def say(*lines: str) -> None:
    """Print lines of a result on stdout."""
    for line in lines:
        print(as_text(line))


def notice(message: str, style: str | None = None) -> None:
    """Print a message on stderr."""
    stderr.print("\n".join(map(as_text, message.split("\n"))), style=style)


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]], *, right: int) -> None:
    """Print a table, with the column `right` aligned to the right. Nothing is cut or wrapped, so it can be searched."""
    table = [list(map(as_text, row)) for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
    for row in table:
        cells = []
        for column, cell in enumerate(row):
            padding = " " * (widths[column] - cell_len(cell))
            cells.append(padding + cell if column == right else cell + padding)
        print("  ".join(cells).rstrip())


class _NoticeHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        notice(record.getMessage())


@contextmanager
def showing_notices() -> Iterator[None]:
    """Show the library's log messages and warnings as plain lines."""
    logger = logging.getLogger("fsl_fast")
    handler = _NoticeHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: notice(f"Warning: {message}", "yellow")
            warnings.filterwarnings("ignore", "Image size .* decompression bomb")  # a slide is no attack
            yield
    finally:
        logger.removeHandler(handler)


def explain(error: Exception, arguments: Sequence[str]) -> str | None:
    """Return the message for a failure that the user can mend, or None for a bug, which keeps its traceback."""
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
        if _reads_embeddings(arguments):
            message = f"Out of memory for the stored embeddings. {FOR_EMBEDDINGS}"
        else:
            message = f"Out of memory. {FOR_COMMANDS.get(arguments[0], FOR_IMAGES)}"
        return f"{message} {FOR_A_GPU}" if "CUDA" in str(error) else message
    return None


def _reads_embeddings(arguments: Sequence[str]) -> bool:
    """Return whether a command line names a file of embeddings as anything but its output."""
    for previous, argument in pairwise(arguments):
        is_output = previous == "--out" or argument.startswith("--out=")
        if not is_output and argument.lower().endswith((".npy", ".npz", ".safetensors", ".mat")):
            return True
    return False
