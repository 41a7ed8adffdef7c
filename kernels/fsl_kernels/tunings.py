"""What `fslfast bench --tune` has found on a GPU: its best tiles, and the size classes in which `blocked` wins."""

import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch

from fsl_kernels import gpu_records
from fsl_kernels.size_classes import SizeClass


class Tile(NamedTuple):
    queries: int  # in the gradient kernel, the rows that a program owns; for the means, its classes
    rows: int  # in the gradient kernel, the rows of the other side, which it walks
    warps: int
    stages: int
    fill: int = 2  # the support axis is split until there are this many programs to a multiprocessor

    def is_valid(self) -> bool:
        """Return whether the kernels can take this tile. No side may be longer than the padding of the rows' terms."""
        sides = (16, 32, 64, 128)
        allowed = (sides, sides, (4, 8), range(1, 6), range(1, 17))
        return all(type(value) is int and value in choices for value, choices in zip(self, allowed, strict=True))


class Use(NamedTuple):
    """A use of a kernel, for which one tile is chosen."""

    kernel: str
    precision: str  # of the product: "half" or "float32"
    size: str  # "few", "episode", "batch" of episodes, or "large"
    width: str  # "short" up to 64 values; "long" if one step still takes a whole row; else "wide"


@dataclass(frozen=True)
class Tunings:
    tiles: dict[Use, Tile | None]  # None where the table's tile has been timed, and stays
    fastest: dict[SizeClass, str]  # the backend, for each size class that has been tuned

    @cached_property
    def slow_classes(self) -> tuple[tuple[str, ...], ...]:
        """The size classes in which Triton loses, as constants for `torch.compile`."""
        return tuple(tuple(size_class) for size_class, backend in self.fastest.items() if backend != "triton")


NONE = Tunings({}, {})

_known: dict[torch.device, Tunings] = {}
_on_trial: list[Tunings] = []


def of(device: torch.device) -> Tunings:
    """Return the tunings that are in force on a device. Their file is read once in a process."""
    last = _on_trial[-1:]  # in one step, since another thread may end its trial meanwhile
    if last:
        return last[0]
    if device not in _known:
        _known[device] = _read(device) if device.type == "cuda" else NONE
    return _known[device]


@contextmanager
def trying(tunings: Tunings) -> Iterator[None]:
    """Put these tunings in force for all threads, since a backward pass runs in one of its own."""
    _on_trial.append(tunings)
    try:
        yield
    finally:
        _on_trial.pop()


def is_on_trial() -> bool:
    """Return whether candidates are being tried. A thread that has fallen back to the table's tiles does not count."""
    return any(tunings is not NONE for tunings in _on_trial)


def forget() -> None:
    """Drop the tunings that have been read, so that their files are read again."""
    _known.clear()


def path(device: torch.device) -> Path:
    return gpu_records.record_path("tunings", gpu_records.setting(device))


def encode(tunings: Tunings, device: torch.device) -> bytes:
    content = {
        "setting": gpu_records.setting(device),
        "record": path(device).stem,
        "tiles": {" ".join(use): tile for use, tile in tunings.tiles.items()},
        "fastest": {" ".join(size_class): backend for size_class, backend in tunings.fastest.items()},
    }
    return json.dumps(content, indent=1).encode()


def _read(device: torch.device) -> Tunings:
    file = path(device)
    try:
        content = json.loads(file.read_bytes())
        found = Tunings(
            {Use(*use.split()): None if tile is None else Tile(*tile) for use, tile in content["tiles"].items()},
            {SizeClass(*name.split()): backend for name, backend in content["fastest"].items()},
        )
        are_valid = all(tile is None or tile.is_valid() for tile in found.tiles.values())
        if (content["setting"], content["record"]) != (gpu_records.setting(device), file.stem):
            reason = "they were made for another GPU or other versions"
        elif are_valid and set(found.fastest.values()) <= {"triton", "blocked"}:
            return found
        else:
            reason = "the file is damaged"
    except (FileNotFoundError, NotADirectoryError):
        return NONE
    except OSError as error:
        reason = f"the file cannot be read ({error.strerror})"
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        reason = "the file is damaged"
    warnings.warn(
        f"Ignoring the tunings in {file}, since {reason}. `fslfast bench --tune` makes new ones.", stacklevel=2
    )
    return NONE
