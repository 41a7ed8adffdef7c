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
    """Return the mean seconds of `count` calls in a row. On a GPU that includes any wait for the host's launches."""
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
    first_times = [time_calls(call, 1, device) for call in calls]
    calls_per_sample = [max(1, int(seconds / ROUNDS / first_time)) for first_time in first_times]
    turns = [_number_of_turns(first_time, seconds) for first_time in first_times]
    samples: list[list[float]] = [[] for _ in calls]
    order = list(range(len(calls)))
    shuffler = random.Random(0)
    for round_number in range(ROUNDS):
        shuffler.shuffle(order)  # so that none always follows the same rival
        for index in order:
            if _has_turn(turns[index], round_number):
                if calls_per_sample[index] > 1:
                    calls[index]()  # brings its own data back into the caches
                samples[index].append(time_calls(calls[index], calls_per_sample[index], device))
    return [Timing.of(taken or [first_time]) for taken, first_time in zip(samples, first_times, strict=True)]


def _number_of_turns(call_seconds: float, budget_seconds: float) -> int:
    """Return in how many rounds a call is timed. A slow one sits some out, but keeps three unless it is very slow."""
    fewest = 3 if call_seconds < 4 * budget_seconds else 0
    return min(ROUNDS, max(math.ceil(budget_seconds / call_seconds), fewest))


def _has_turn(turns: int, round_number: int) -> bool:
    """Spread a call's turns evenly over the rounds. If it has only one, its first time stands for that."""
    return turns > 1 and (round_number + 1) * turns // ROUNDS > round_number * turns // ROUNDS
