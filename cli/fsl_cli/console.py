"""Results go to stdout; progress, warnings and errors to stderr."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console

# Messages quote the user's paths and labels, which must not be read as markup or broken across lines.
stderr = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


class _NoticeHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        stderr.print(record.getMessage())


@contextmanager
def showing_notices() -> Iterator[None]:
    """Show the library's log messages and warnings as plain lines."""
    logger, handler = logging.getLogger("fsl_fast"), _NoticeHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: stderr.print(f"Warning: {message}", style="yellow")
            yield
    finally:
        logger.removeHandler(handler)


def explain(error: Exception) -> str | None:
    """The message for a failure that the user can mend; None for a bug, which keeps its traceback."""
    import torch

    from fsl_fast.errors import DivergedError, InputError
    from fsl_kernels.backends import BackendError

    if isinstance(error, InputError | DivergedError | BackendError):
        return str(error)
    if isinstance(error, OSError):
        return f"{error.filename}: {error.strerror}." if error.filename else str(error)
    # PyTorch has no class of its own for a failed allocation on the CPU.
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
        return "Out of memory. Lower --way, --shot, --query or --image-size."
    return None
