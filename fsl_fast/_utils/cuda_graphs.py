"""The capture of a CUDA graph, which leaves the GPU fit for work if it fails."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")


def capture_graph(
    call: Callable[[], Result], warm_up: Callable[[], object], device: torch.device
) -> tuple[torch.cuda.CUDAGraph, Result]:
    """Return the graph of `call`, and the result that each replay overwrites. A refused capture is a RuntimeError.

    `warm_up` runs first, on the same stream: kernels compile and libraries allocate their workspaces on first use.
    `torch.cuda.graph` would not do, since a failure leaves its stream current and hides the error that caused it.
    """
    torch.cuda.synchronize(device)
    try:
        stream = torch.cuda.Stream(device)
        with torch.cuda.device(device), torch.cuda.stream(stream):
            warm_up()
            torch.cuda.synchronize(device)
            torch.cuda.empty_cache()  # the graph's pool cannot use what the allocator has kept
            return _capture(call, stream)
    finally:
        torch.cuda.synchronize(device)


def _capture(call: Callable[[], Result], stream: torch.cuda.Stream) -> tuple[torch.cuda.CUDAGraph, Result]:
    graph = torch.cuda.CUDAGraph()
    pool = torch.cuda.graph_pool_handle()
    device_index = torch.cuda.current_device()
    generator = torch.cuda.default_generators[device_index]
    random_state = generator.clone_state()
    try:
        graph.capture_begin(pool)
        result = call()
        graph.capture_end()
    except BaseException:
        with torch.cuda.stream(stream), suppress(RuntimeError):  # ending a spoilt capture raises, but does end it
            if torch.cuda.is_current_stream_capturing():
                graph.capture_end()
        graph.reset()
        _free_pool(device_index, pool)
        generator.graphsafe_set_state(random_state)  # or it would still count on being captured
        raise
    return graph, result


def _free_pool(device_index: int, pool: Any) -> None:
    """Release the memory pool of a spoilt capture.

    Otherwise torch 2.11's allocator takes the capture to be still under way, and never frees its cache.
    """
    with suppress(RuntimeError):  # the pool is closed already, and is then the graph's to release
        torch._C._cuda_endAllocateToPool(device_index, pool)
        torch._C._cuda_releasePool(device_index, pool)
