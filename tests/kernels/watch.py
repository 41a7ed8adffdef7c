"""Watches each load and store of Triton's interpreter, for faults that can leave the values right."""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import torch
from triton.runtime.interpreter import InterpreterBuilder

from fsl_kernels.fused import gpu

SEVERAL = -1


class MemoryFault(Exception):
    pass


class Region:
    """One tensor of a launch, with the program that wrote and that read each element. Programs count from 1."""

    def __init__(self, name, tensor):
        if not tensor.is_contiguous():
            raise MemoryFault(f"{name} is not contiguous")
        self.name, self.start, self.size, self.count = name, tensor.data_ptr(), tensor.element_size(), tensor.numel()
        self.writers, self.readers = np.zeros(self.count, np.int32), np.zeros(self.count, np.int32)

    def holds(self, addresses):
        return self.start <= int(addresses.min()) and int(addresses.max()) < self.start + self.count * self.size

    def touch(self, addresses, program, is_store):
        elements = (addresses - self.start) // self.size
        writers, readers = self.writers[elements], self.readers[elements]
        if ((writers != 0) & (writers != program)).any():
            raise MemoryFault(f"a program {'writes' if is_store else 'reads'} what another wrote to {self.name}")
        read_by_another = (readers != 0) & (readers != program)
        if not is_store:
            self.readers[elements] = np.where(read_by_another, SEVERAL, program)
        elif read_by_another.any():
            raise MemoryFault(f"a program writes what another read from {self.name}")
        else:
            self.writers[elements] = program


@contextmanager
def watching():
    """Yields the names of the kernels launched. The patched names are private, so test_watch.py plants faults."""
    regions, launched = [], []
    launch, load, store = gpu.launch, InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store

    def watched_launch(kernel, programs, device, **arguments):
        regions[:] = [Region(name, value) for name, value in arguments.items() if isinstance(value, torch.Tensor)]
        launched.append(kernel.fn.__name__)
        launch(kernel, programs, device, **arguments)

    def check(builder, pointers, mask, is_store):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)].astype(np.int64)
        if addresses.size:
            holders = [region for region in regions if region.holds(addresses)]
            if not holders:
                raise MemoryFault(f"a {'store' if is_store else 'load'} out of bounds in {launched[-1]}")
            for region in holders:
                region.touch(addresses, builder.grid_idx[0] + 1, is_store)

    def watched_load(builder, pointers, mask, *rest, **named):
        check(builder, pointers, mask, is_store=False)
        return load(builder, pointers, mask, *rest, **named)

    def watched_store(builder, pointers, value, mask, *rest, **named):
        check(builder, pointers, mask, is_store=True)
        return store(builder, pointers, value, mask, *rest, **named)

    with (
        patch.object(gpu, "launch", watched_launch),
        patch.object(InterpreterBuilder, "create_masked_load", watched_load),
        patch.object(InterpreterBuilder, "create_masked_store", watched_store),
    ):
        yield launched
