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
    rank: int = 0
    size: int = 1
    cpu_group: Any = None  # gloo: agreeing through it does not wait for a GPU, and it notices a death at once

    @classmethod
    def of(cls, is_distributed: bool) -> "ProcessGroup":
        if not is_distributed:
            return cls()
        if not distributed.is_initialized():
            raise InputError("distributed=True needs torch.distributed.init_process_group() first.")
        with _contact():
            return cls(distributed.get_rank(), distributed.get_world_size(), _cpu_group(distributed.group.WORLD))

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def shard(self, items: Sequence[Item]) -> Sequence[Item]:
        """This process's part. In the order of the ranks, the parts make up the whole."""
        return items[len(items) * self.rank // self.size : len(items) * (self.rank + 1) // self.size]

    def map_shards(self, function: Callable[[Sequence[Item]], Iterable[Result]], items: Sequence[Item]) -> list[Result]:
        """Each process applies `function` to its shard, and gets every result. Tensors must be on the CPU."""
        return [result for part in self.gather(list(function(self.shard(items)))) for result in part]

    def gather(self, value: Result) -> list[Result]:
        values = [value] * self.size
        if self.size > 1:
            with _contact():
                distributed.all_gather_object(values, value, self.cpu_group)
        return values

    def any(self, *flags: bool) -> Sequence[bool]:
        """For each flag, whether any process has it set."""
        if self.size == 1:
            return flags
        votes = torch.tensor(flags, dtype=torch.int32)
        with _contact():
            distributed.all_reduce(votes, group=self.cpu_group)
        return votes.bool().tolist()

    @torch.no_grad()
    def average_(self, tensors: Sequence[Tensor]) -> None:
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        with _contact():
            distributed.all_reduce(flat)
        for tensor, mean in zip(tensors, flat.div_(self.size).split([x.numel() for x in tensors]), strict=True):
            tensor.copy_(mean.view(tensor.shape))

    @torch.no_grad()
    def broadcast_(self, module: torch.nn.Module) -> None:
        for tensor in [*module.parameters(), *module.buffers()] if self.size > 1 else []:
            first = tensor.detach().contiguous()
            with _contact():
                distributed.broadcast(first, 0)
            tensor.copy_(first)


SINGLE_PROCESS = ProcessGroup()


@lru_cache(maxsize=1)
def _cpu_group(world: Any) -> Any:
    return distributed.new_group(backend="gloo")


@contextmanager
def _contact() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise ProcessGroupError(f"Another process of this job has ended, or cannot be reached. {cause}") from error
