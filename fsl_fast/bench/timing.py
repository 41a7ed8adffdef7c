"""Timing several calls against each other."""

import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

ROUNDS = 15


@dataclass(frozen=True)
class Timing:
    seconds: float  # the median, for one call
    spread: float | None  # the interquartile range over the median
    samples: int

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Timing":
        median = statistics.median(samples)
        if len(samples) < 2:
            return cls(median, None, len(samples))
        low, _, high = statistics.quantiles(samples, method="inclusive")
        return cls(median, (high - low) / median, len(samples))


def time_calls(call: Callable[[], object], count: int, device: torch.device) -> float:
    """Seconds a call, over `count` in a row. On a GPU that includes any wait for the host's launches."""
    if device.type != "cuda":
        started = time.perf_counter()
        for _ in range(count):
            call()
        return (time.perf_counter() - started) / count
    stream = torch.cuda.current_stream(device)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize(device)
    start.record(stream)
    for _ in range(count):
        call()
    end.record(stream)
    end.synchronize()
    return start.elapsed_time(end) / 1000 / count


def time_interleaved(calls: Sequence[Callable[[], object]], device: torch.device, seconds: float) -> list[Timing]:
    """Time warmed-up calls for about `seconds` each. They take turns, so that a machine's drift hits all alike."""
    first = [time_calls(call, 1, device) for call in calls]
    counts = [max(1, int(seconds / ROUNDS / once)) for once in first]
    # A slow call sits out some rounds, but keeps three samples unless it is slower by far.
    rounds = [min(ROUNDS, max(math.ceil(seconds / once), 3 if once < 4 * seconds else 0)) for once in first]
    samples: list[list[float]] = [[] for _ in calls]
    order, shuffler = list(range(len(calls))), random.Random(0)
    for number in range(ROUNDS):
        shuffler.shuffle(order)  # so that none always follows the same rival
        for index in order:
            turns = rounds[index]
            if turns > 1 and (number + 1) * turns // ROUNDS > number * turns // ROUNDS:
                if counts[index] > 1:
                    calls[index]()  # brings its own data back into the caches
                samples[index].append(time_calls(calls[index], counts[index], device))
    return [Timing.of(taken or [once]) for taken, once in zip(samples, first, strict=True)]
