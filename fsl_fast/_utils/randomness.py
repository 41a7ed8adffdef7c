"""Random numbers as a pure function of (seed, rank, purpose, step).

They are SplitMix64 (Steele, Lea and Flood, 2014) written in int64 tensor operations. With no state and no host
work, they are the same on every device, and a CUDA graph draws new ones whenever its step tensor moves on.
"""

import hashlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from fsl_kernels.native import selection

# The generator's unsigned constants as int64, whose products wrap to the same bits.
INCREMENT = 0x9E3779B97F4A7C15 - 2**64
FIRST_MULTIPLIER = 0xBF58476D1CE4E5B9 - 2**64
SECOND_MULTIPLIER = 0x94D049BB133111EB - 2**64

_GENERATORS_LOCK = threading.RLock()


def stream_key(purpose: str, seed: int, rank: int = 0) -> int:
    """Return the key of one stream of numbers. Streams with different keys are unrelated."""
    digest = hashlib.sha256(f"{purpose} {seed} {rank}".encode()).digest()
    return int.from_bytes(digest[:8], "little", signed=True)


def random_bits(key: int, steps: Tensor, count: int) -> Tensor:
    """Return `[*steps.shape, count]` int64 values. Those of one step all differ, so sorting them has no ties."""
    return _bits(stream_starts(key, steps), count)


def stream_starts(key: int, steps: Tensor) -> Tensor:
    """Return the state at which each step's values begin. Adding `n * INCREMENT` to it skips n of them."""
    return _mix(steps * INCREMENT + key)


def draw(starts: Tensor, counts: Tensor, largest: int, k: int, *, may_lack: bool = False) -> Tensor:
    """Draw k different numbers below each of the `counts`, and return them as `[*starts.shape, k]`.

    A count is from k to `largest`. With `may_lack` it may be less than k: all the numbers below it then come first,
    and those that fill the rest are not below it.

    The k smallest of n random values are a uniform draw without replacement, with static shapes.
    """
    if selection.can_select(starts) and not may_lack:
        return selection.draw(starts, counts, k)
    absent = torch.arange(largest, device=starts.device) >= counts.unsqueeze(-1)
    values = _bits(starts, largest).masked_fill_(absent, torch.iinfo(torch.int64).max)
    return values.topk(k, largest=False).indices


def random_uniform(key: int, steps: Tensor, count: int) -> Tensor:
    """Return `[*steps.shape, count]` float32 values in [−1, 1)."""
    return (random_bits(key, steps, count) >> 40).float() * 2.0**-23


def shuffled(count: int, seeds: Tensor) -> Tensor:
    """Return a permutation of `count` items for each seed, as `[*seeds.shape, count]`."""
    return random_bits(0, seeds, count).argsort()


@contextmanager
def seeded_torch(seed: int, device: torch.device, purpose: str = "torch", rank: int = 0) -> Iterator[None]:
    """Seed PyTorch's own generators (initial weights, dropout), and give the caller's state back afterwards.

    They belong to the process, so threads take turns.
    """
    key = stream_key(purpose, seed, rank)
    gpus = [device.index] if device.type == "cuda" else []
    with _GENERATORS_LOCK, torch.random.fork_rng(gpus, device_type="cuda"):
        torch.default_generator.manual_seed(key)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(key)
        yield


def _bits(starts: Tensor, count: int) -> Tensor:
    return _mix(starts.unsqueeze(-1) + torch.arange(count, device=starts.device) * INCREMENT)


def _mix(state: Tensor) -> Tensor:
    """Apply SplitMix64's output function, in place."""
    _xor_shift(state, 30).mul_(FIRST_MULTIPLIER)
    _xor_shift(state, 27).mul_(SECOND_MULTIPLIER)
    return _xor_shift(state, 31)


def _xor_shift(state: Tensor, shift: int) -> Tensor:
    # The mask turns int64's arithmetic shift into a logical one.
    return state.bitwise_xor_((state >> shift).bitwise_and_(2 ** (64 - shift) - 1))
