"""What a client is told when its request fails."""

import logging
import traceback
from typing import NamedTuple

import torch

from fsl_fast._utils.errors import ImageTooLargeError, InputError

logger = logging.getLogger(__name__)


class Refusal(NamedTuple):
    """A failure's HTTP status and message. It is kept in place of the error, whose traceback would hold the pixels."""

    status: int
    detail: str

    @classmethod
    def of(cls, error: Exception) -> "Refusal":
        """Return the refusal for an error of any kind. An unexpected one is logged, and its text is not passed on."""
        if isinstance(error, ImageTooLargeError):
            return cls(413, str(error))
        if isinstance(error, InputError):
            return cls(422, str(error).removesuffix(" --skip-broken goes on without it."))  # a server skips nothing
        if isinstance(error, torch.OutOfMemoryError):
            return cls(503, str(error))
        # PyTorch has no class of its own for a failed allocation on the CPU.
        if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
            return cls(503, "The server is out of memory. Try again shortly, or send fewer or smaller images.")
        logger.error("A request has failed.\n%s", "".join(traceback.format_exception(error)).rstrip())
        return cls(500, "The server has failed on this request. Its log says why.")
