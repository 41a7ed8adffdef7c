"""The processes that share one job, over `torch.distributed`. One process alone is a group too."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from fsl_fast._utils.errors import InputError, ProcessGroupError

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class ProcessGroup:
    """This process's place in its job, and the exchanges with the others. Every process must make each exchange."""

    rank: int = 0
    size: int = 1
    cpu_group: Any = None  # gloo: agreeing through it does not wait for a GPU, and it notices a death at once

    @classmethod
    def of(cls, is_distributed: bool) -> "ProcessGroup":
        if not is_distributed:
            return cls()
        if not distributed.is_initialized():
            raise InputError("distributed=True needs torch.distributed.init_process_group() first.")
        with _reporting_lost_processes():
            return cls(distributed.get_rank(), distributed.get_world_size(), _cpu_group(distributed.group.WORLD))

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def shard(self, items: Sequence[Item]) -> Sequence[Item]:
        """Return this process's part of the items. In the order of the ranks, the parts make up the whole."""
        start = len(items) * self.rank // self.size
        stop = len(items) * (self.rank + 1) // self.size
        return items[start:stop]

    def map_shards(self, function: Callable[[Sequence[Item]], Iterable[Result]], items: Sequence[Item]) -> list[Result]:
        """Apply `function` to this process's shard, and return every process's results. Tensors must be on the CPU."""
        local_results = list(function(self.shard(items)))
        return [result for results in self.gather(local_results) for result in results]

    def gather(self, value: Result) -> list[Result]:
        """Return every process's value, in the order of the ranks."""
        values = [value] * self.size
        if self.size > 1:
            with _reporting_lost_processes():
                distributed.all_gather_object(values, value, self.cpu_group)
        return values

    def any(self, *flags: bool) -> Sequence[bool]:
        """Return for each flag whether any process has it set."""
        if self.size == 1:
            return flags
        votes = torch.tensor(flags, dtype=torch.int32)
        with _reporting_lost_processes():
            distributed.all_reduce(votes, group=self.cpu_group)
        return votes.bool().tolist()

    @torch.no_grad()
    def average_(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor, in place, by its mean over the processes."""
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        with _reporting_lost_processes():
            distributed.all_reduce(flat)
        means = flat.div_(self.size).split([tensor.numel() for tensor in tensors])
        for tensor, mean in zip(tensors, means, strict=True):
            tensor.copy_(mean.view(tensor.shape))

    @torch.no_grad()
    def broadcast_(self, module: torch.nn.Module) -> None:
        """Replace the module's weights and buffers, in place, by those of the main process."""
        if self.size == 1:
            return
        for tensor in [*module.parameters(), *module.buffers()]:
            received = tensor.detach().contiguous()
            with _reporting_lost_processes():
                distributed.broadcast(received, 0)
            tensor.copy_(received)


SINGLE_PROCESS = ProcessGroup()


@lru_cache(maxsize=1)
def _cpu_group(world: Any) -> Any:
    """Return a gloo group of all the processes. `world` is only the cache's key, so that each job makes one."""
    return distributed.new_group(backend="gloo")


@contextmanager
def _reporting_lost_processes() -> Iterator[None]:
    """Turn a failed exchange with the other processes into a `ProcessGroupError`."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise ProcessGroupError(f"Another process of this job has ended, or cannot be reached. {cause}") from error
