"""Ctrl-C and SIGTERM let a training save a checkpoint. A second Ctrl-C ends the process at once."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from fsl_cli.console import notice


@contextmanager
def stopping_gently(how_to_go_on: str) -> Iterator[Callable[[], bool]]:
    """Handle the two signals, and yield the function for `train`'s `stop`, which is true once one has come."""
    from fsl_fast._utils.errors import StoppedError

    received: list[int] = []
    has_begun = False

    def stop() -> bool:
        nonlocal has_begun
        has_begun = True
        return bool(received)

    def receive(number: int, _: FrameType | None) -> None:
        # Before the first step there is nothing to save. A scheduler's SIGTERM also arrives through torchrun.
        if not has_begun or (received and number == signal.SIGINT):
            sys.exit(128 + number)
        received.append(number)

    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():  # no other thread may set a handler
        for number in (signal.SIGINT, signal.SIGTERM):
            previous_handlers[number] = signal.signal(number, receive)
    try:
        yield stop
    except StoppedError as error:
        notice(f"{error} A checkpoint is saved. {how_to_go_on}")
        cause = received[0] if received else signal.SIGTERM  # the signal may have gone to another process
        sys.exit(128 + cause)
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
    if received:  # during the last step, which has ended with the run saved
        sys.exit(128 + received[0])
