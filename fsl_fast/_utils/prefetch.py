"""Threads that read and decode the next inputs while a device works."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch

MAX_THREADS_BESIDE_CPU = 16  # that decode while the encoder runs on the CPU too

Item = TypeVar("Item")
Result = TypeVar("Result")


def decoding_threads(device: torch.device) -> int:
    """Return how many threads decode for an encoder on this device. A GPU leaves every core free for them."""
    if device.type != "cuda":
        return min(torch.get_num_threads(), MAX_THREADS_BESIDE_CPU)
    from joblib import cpu_count  # it knows of a container's limits, but is slow to import

    # PyTorch's own count would not do: torchrun sets it to 1.
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return max(cpu_count() // processes, 1)


def ahead(
    load: Callable[[Item], Result], items: Iterable[Item], lead: int, threads: int
) -> Generator[Future[Result], None, None]:
    """Yield a future for each item in order, by which time `lead` further items have been given to the threads."""
    pool = ThreadPoolExecutor(threads)
    futures: deque[Future[Result]] = deque()
    try:
        for item in items:
            futures.append(pool.submit(load, item))
            if len(futures) > lead:
                yield futures.popleft()
        yield from futures
    finally:
        pool.shutdown(cancel_futures=True)
