"""Joins the other processes of a `torchrun` job. Only the main process prints, but any may report an error."""

import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress

from fsl_cli.console import stderr

COMMANDS = ("train", "eval", "embed")


def is_distributed() -> bool:
    return int(os.environ.get("WORLD_SIZE", "1")) > 1 and "LOCAL_RANK" in os.environ


def is_main() -> bool:
    return not is_distributed() or os.environ["RANK"] == "0"


@contextmanager
def joining() -> Iterator[Callable[[], bool]]:
    """Join the job, if there is one. Yield a function that tells whether this process has the first error to report."""
    if not is_distributed():
        yield lambda: True
        return
    import torch
    from torch import distributed

    store, rank, size = next(distributed.rendezvous("env://"))
    store = distributed.PrefixStore(f"fslfast {os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and distributed.is_nccl_available() else "gloo"
    distributed.init_process_group(backend, store=store, rank=rank, world_size=size)

    def is_first() -> bool:
        with suppress(RuntimeError):  # the store's own machine may be what has died
            return store.add("errors", 1) == 1
        return True

    stderr.quiet = rank > 0
    try:
        with redirect_stdout(sys.stdout if rank == 0 else io.StringIO()):
            yield is_first
    except SystemExit as end:  # which is how Typer ends a success too
        if not end.code:  # after a failure, NCCL could wait here for a process that has died
            distributed.destroy_process_group()
        raise


def own_device(device: str) -> str:
    """Return this process's device. Under torchrun, a GPU is that of its local rank."""
    import torch

    from fsl_fast._utils.devices import choose_device
    from fsl_fast._utils.errors import InputError

    if not is_distributed() or choose_device(device).type == "cpu":
        return device
    if ":" in device:
        raise InputError("Under torchrun each process takes its own GPU. Use --device cuda, and CUDA_VISIBLE_DEVICES.")
    gpus = torch.cuda.device_count()
    if int(os.environ["LOCAL_RANK"]) >= gpus:
        raise InputError(
            f"Under torchrun each process takes its own GPU, and PyTorch sees {gpus}. "
            "Lower --nproc-per-node, or use --device cpu."
        )
    device = f"cuda:{os.environ['LOCAL_RANK']}"
    torch.cuda.set_device(choose_device(device))
    return device


def refuse_if_distributed(what: str) -> None:
    if is_distributed():
        from fsl_fast._utils.errors import InputError

        raise InputError(f"{what} runs in one process. Under torchrun, use {', '.join(COMMANDS)}.")
