"""Fetching a data set's archive."""

import logging
import os
import urllib.request
from http.client import HTTPException

from fsl_fast._utils.errors import DataUnavailableError

TIMEOUT_SECONDS = 5  # of silence, not of the whole transfer: with no network, a first run must not hang

logger = logging.getLogger(__name__)


def is_offline() -> bool:
    """Return whether FSLFAST_OFFLINE forbids downloading data sets."""
    return os.environ.get("FSLFAST_OFFLINE", "") not in ("", "0")


def download(url: str) -> bytes:
    """Return what is at the URL. The message of a failure is a clause, for the caller to put in a sentence."""
    if is_offline():
        raise DataUnavailableError("FSLFAST_OFFLINE forbids downloads")
    logger.info("Downloading %s", url)
    try:
        with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response:
            return response.read()
    except (OSError, HTTPException) as error:
        raise DataUnavailableError(f"the download failed: {error}") from error
