"""What the user has said about how to read their files. Whatever is None is left to the files themselves."""

import codecs
import math
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, Self, TypeVar

from fsl_fast._utils.errors import InputError
from fsl_fast.io.marks.legend import Legend

Number = TypeVar("Number", int, float)


@dataclass(frozen=True)
class ValueMapping:
    """How an image of more than 8 bits a value, or of many bands, becomes one that an encoder takes."""

    value_range: tuple[float, float] | None = None  # the values that become black and white
    bands: tuple[int, ...] | None = None  # for grey, or for red, green and blue; counted from 1
    # These two are learnt from the examples. They change no pixel, and tell which images are unlike them.
    doubted_top: int | None = None  # of a lesser depth, which every example goes far beyond
    has_channels: bool = False  # the bands are the examples' channels, and so no slices or frames

    def __bool__(self) -> bool:
        return bool(self.value_range or self.bands)

    def __or__(self, other: "ValueMapping") -> "ValueMapping":
        """Return this mapping, with whatever it leaves unset taken from the other."""
        of_range = self if self.value_range else other  # a range that is set anew settles the other's doubt
        has_channels = self.has_channels or (other.has_channels and self.bands in (None, other.bands))
        return ValueMapping(of_range.value_range, self.bands or other.bands, of_range.doubted_top, has_channels)

    def conflicts_with(self, other: "ValueMapping") -> bool:
        """Return whether both have a range, or both have bands, and those differ."""
        pairs = (self.value_range, other.value_range), (self.bands, other.bands)
        return any(own and others and own != others for own, others in pairs)

    def __str__(self) -> str:
        parts = []
        if self.value_range:
            low, high = self.value_range
            parts.append(f"values {low:.8g} to {high:.8g}")
        if self.bands:
            parts.append(f"bands {','.join(map(str, self.bands))}")
        return ", ".join(parts)

    @classmethod
    def of(cls, stored: dict[str, Any] | None) -> Self:
        """Rebuild a mapping from JSON, which may hold other things too."""
        if not stored:
            return cls()
        value_range = stored.get("value_range")
        bands = stored.get("bands")
        return cls(
            value_range=tuple(value_range) if value_range else None,
            bands=tuple(bands) if bands else None,
            doubted_top=stored.get("doubted_top"),
            has_channels=stored.get("has_channels", False),
        )

    def as_json(self) -> dict[str, Any]:
        settings = {key: value for key, value in asdict(self).items() if value}
        return {key: list(value) if isinstance(value, tuple) else value for key, value in settings.items()}


@dataclass(frozen=True)
class LoadOptions:
    """How to read images and tables. A column is given by its heading, or by its number from 1."""

    value_mapping: ValueMapping = ValueMapping()  # it is frozen
    path_column: str | int | None = None
    label_column: str | int | None = None
    encoding: str | None = None
    group_column: str | None = None  # it is set for one reading, from that call's `groups`
    legend: Legend | None = None  # and so are these: what the marks so far have meant,
    mark_names: tuple[str, ...] = ()  # and the user's names for the classes of marks
    multi_label: bool | None = None  # whether a table gives each photo a set of labels, or one class
    has_multi_label_flag: bool = False  # the job can be told that, so a table which leaves it in doubt is refused
    known_classes: tuple[str, ...] = ()  # those so far, which help to tell whether "rust, miner" is one more

    @classmethod
    def of(
        cls,
        value_range: Any = None,
        bands: Any = None,
        path_column: str | int | None = None,
        label_column: str | int | None = None,
        encoding: str | None = None,
    ) -> Self:
        """Check the flags or keywords of these names, and return them as options."""
        value_mapping = ValueMapping(_parse_value_range(value_range), _parse_bands(bands))
        if encoding is not None:
            _check_encoding(encoding)
        return cls(value_mapping, path_column, label_column, encoding)

    def as_json(self) -> dict[str, Any]:
        """Return the options that are set, as the keywords of `of`."""
        of_tables = {"path_column": self.path_column, "label_column": self.label_column, "encoding": self.encoding}
        return self.value_mapping.as_json() | {key: value for key, value in of_tables.items() if value is not None}


KEYWORDS = ("value_range", "bands", "path_column", "label_column", "encoding")  # of `LoadOptions.of`
AS_FOUND = LoadOptions()


def _parse_value_range(given: Any) -> tuple[float, float] | None:
    if given is None:
        return None
    ends = _parse_numbers(given, float)
    if len(ends) != 2 or not -math.inf < ends[0] < ends[1] < math.inf:
        raise InputError(f"--value-range must be the lowest and the highest value, such as 0,4095, not {given!r}.")
    return ends[0], ends[1]


def _parse_bands(given: Any) -> tuple[int, ...] | None:
    if given is None:
        return None
    bands = _parse_numbers(given, int)
    if not 1 <= len(bands) <= 3 or min(bands) < 1:
        raise InputError(f"--bands must be one to three numbers, counted from 1, such as 4,3,2, not {given!r}.")
    return bands


def _parse_numbers(given: Any, kind: type[Number]) -> tuple[Number, ...]:
    """Return the numbers in text, in a sequence or in a single value. Return none if any part is no such number."""
    if isinstance(given, str):
        parts = re.split(r"[,:;\s]+", given.strip())
    elif isinstance(given, Iterable):
        parts = list(given)
    else:
        parts = [given]
    try:
        return tuple(kind(str(part)) for part in parts)
    except ValueError:
        return ()


def _check_encoding(encoding: str) -> None:
    try:
        "".encode(codecs.lookup(encoding).name)  # the lookup alone would accept a codec such as base64
    except (LookupError, TypeError):
        raise InputError(f"Unknown encoding {encoding!r}. Give one such as utf-8, gbk or cp1250.") from None
