"""What the user has said about how to read their files. Whatever is None is found from the files."""

import codecs
import math
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, Self

from fsl_fast._utils.errors import InputError


@dataclass(frozen=True)
class ValueMapping:
    """How an image of more than 8 bits a value, or of many bands, becomes one that an encoder takes."""

    value_range: tuple[float, float] | None = None  # the values that become black and white
    bands: tuple[int, ...] | None = None  # for grey, or for red, green and blue; counted from 1

    def __bool__(self) -> bool:
        return bool(self.value_range or self.bands)

    def __or__(self, other: "ValueMapping") -> "ValueMapping":
        return ValueMapping(self.value_range or other.value_range, self.bands or other.bands)

    def __str__(self) -> str:
        values = ["values {:.8g} to {:.8g}".format(*self.value_range)] if self.value_range else []
        return ", ".join(values + ([f"bands {','.join(map(str, self.bands))}"] if self.bands else []))

    @classmethod
    def of(cls, stored: dict[str, Any] | None) -> Self:
        """From JSON that may hold other things too."""
        return cls(*(tuple(x) if (x := (stored or {}).get(key)) else None for key in ("value_range", "bands")))

    def as_json(self) -> dict[str, Any]:
        return {key: list(value) for key, value in asdict(self).items() if value}


@dataclass(frozen=True)
class LoadOptions:
    value_mapping: ValueMapping = ValueMapping()  # it is frozen
    path_column: str | int | None = None
    label_column: str | int | None = None
    encoding: str | None = None

    @classmethod
    def of(
        cls,
        value_range: Any = None,
        bands: Any = None,
        path_column: str | int | None = None,
        label_column: str | int | None = None,
        encoding: str | None = None,
    ) -> Self:
        """From the flags or keywords of these names."""
        ends, numbers = _numbers(value_range, float), _numbers(bands, int)
        if ends is not None and not (len(ends) == 2 and -math.inf < ends[0] < ends[1] < math.inf):
            raise InputError(
                f"--value-range must be the lowest and the highest value, such as 0,4095, not {value_range!r}."
            )
        if numbers is not None and not (1 <= len(numbers) <= 3 and min(numbers) >= 1):
            raise InputError(f"--bands must be one to three numbers, counted from 1, such as 4,3,2, not {bands!r}.")
        try:
            "".encode(codecs.lookup("utf-8" if encoding is None else encoding).name)
        except (LookupError, TypeError):
            raise InputError(f"Unknown encoding {encoding!r}. Give one such as utf-8, gbk or cp1250.") from None
        return cls(ValueMapping(ends, numbers), path_column, label_column, encoding)

    def as_json(self) -> dict[str, Any]:
        """As `of` takes it."""
        return self.value_mapping.as_json() | {
            key: x for key, x in vars(self).items() if key != "value_mapping" and x is not None
        }


KEYWORDS = ("value_range", "bands", "path_column", "label_column", "encoding")
AS_FOUND = LoadOptions()


def _numbers(given: Any, kind: type) -> Any:
    if given is None:
        return None
    parts = re.split(r"[,:;\s]+", given.strip()) if isinstance(given, str) else given
    try:
        return tuple(kind(str(part)) for part in (parts if isinstance(parts, Iterable) else [parts]))
    except ValueError:
        return ()
