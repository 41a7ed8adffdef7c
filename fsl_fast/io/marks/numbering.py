"""From the classes that a set of marks holds to a legend, with the user's names and the numbers that are known."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from fsl_fast._utils.errors import InputError, listed
from fsl_fast.io.marks.colours import Colour, hex_code, word_for
from fsl_fast.io.marks.legend import BACKGROUND, UNMARKED, Legend, as_listed

FOREGROUND = "foreground"  # the white of black and white masks
OBJECT = "object"  # the one class of masks that number single things


class MarkedClass(NamedTuple):
    """A class as one set of marks has it."""

    name: str
    number: int | None = None  # that it gets if that is free
    colour: Colour | None = None
    is_named: bool = False  # by the user, so that the name says which class it is
    is_numbered: bool = False  # likewise for the number

    def named(self, name: str) -> "MarkedClass":
        return self._replace(name=plain_name(name), is_named=True)


def plain_name(name: str) -> str:
    name = str(name).strip()
    return BACKGROUND if name.strip("_").casefold() == BACKGROUND else name


def make_legend(
    classes: Mapping[Hashable, MarkedClass], known: Legend, names: Sequence[str]
) -> tuple[Legend, dict[Hashable, int]]:
    """Return the legend, and the number of each class by its key. The classes come in the order of their numbers."""
    if not names:
        return _merge(classes, known)
    names = [plain_name(name) for name in names]
    if len(set(names)) < len(names) or not all(names):
        raise InputError(f"--classes must give each class a name of its own, not {listed(names)}.")

    if known.names:  # the names may be those of all classes, though this set holds only some
        legend, numbers = _merge(classes, known)
        name_of = _by_count(legend.names, names)
        if name_of and all(name_of.get(number, name) == name for number, name in known.names.items()):
            return Legend({**legend.names, **name_of}, legend.colours), numbers

    legend, numbers = _merge(classes, Legend())
    name_of = _by_count(legend.names, names)
    held = listed([f"{name} ({number})" for number, name in legend.names.items()], 20)
    if not name_of:
        raise InputError(
            f"--classes gives {listed(names, 20)}, but the marks hold {len(legend.names)}: {held}. "
            "Name each in that order, with or without the background."
        )
    if name_of.get(0, BACKGROUND) != BACKGROUND and max(legend.names) == len(names):
        raise InputError(
            f"The marks hold {held}, so --classes may name those, or the numbers 1 to {len(names)}. "
            "Name only the classes that they hold, without the background."
        )
    renamed = {
        key: found.named(name_of[numbers[key]]) if numbers[key] in name_of else found for key, found in classes.items()
    }
    return _merge(renamed, known)


def _by_count(classes: Mapping[int, str], names: Sequence[str]) -> dict[int, str]:
    """Pair the names with the classes' numbers, with or without the background. If neither count fits, pair none."""
    finds = [number for number, name in classes.items() if name != BACKGROUND]
    if len(names) == len(classes):
        return dict(zip(classes, names, strict=True))
    if len(names) == len(finds) and BACKGROUND not in names:
        return dict(zip(finds, names, strict=True))
    if names[0] == BACKGROUND and len(names) == len(finds) + 1:  # strokes need not mark any background
        return dict(zip(finds, names[1:], strict=True))
    return {}


def _merge(classes: Mapping[Hashable, MarkedClass], known: Legend) -> tuple[Legend, dict[Hashable, int]]:
    numbers = _recognise(classes, known)
    names, colours = dict(known.names), dict(known.colours)
    new = [key for key in classes if key not in numbers]
    # Those whose own numbers are free come first, so that no other class takes them.
    for key in sorted(new, key=lambda key: not _is_free(classes[key].number, known.names)):
        found = classes[key]
        namesake = _number_of(found.name, names)
        if namesake is not None and (found.is_named or found.name == BACKGROUND):
            numbers[key] = namesake
            continue
        choices = [found.number, *range(0 if found.name == BACKGROUND else 1, UNMARKED)]
        number = next((choice for choice in choices if _is_free(choice, names)), None)
        if number is None:
            raise InputError(f"The marks hold over {UNMARKED - 1} classes. Merge some, or leave some out.")
        numbers[key], names[number] = number, found.name
        if namesake is not None:
            names[number] = hex_code(found.colour) if found.colour else f"{found.name} ({number})"
        if found.colour and found.colour not in colours.values():
            colours[number] = found.colour
    return Legend(dict(sorted(names.items())), dict(sorted(colours.items()))), numbers


def _recognise(classes: Mapping[Hashable, MarkedClass], known: Legend) -> dict[Hashable, int]:
    """Return the numbers of the classes that are known: by name, or else by colour, or else by number."""
    numbers = {}
    for key, found in classes.items():
        is_too_large = found.is_numbered and (found.number or 0) >= UNMARKED  # then only its name has kept it
        number = _number_of(found.name, known.names)
        if number is None:
            number = _number_of(found.name, {number: as_listed(name) for number, name in known.names.items()})
        if number is not None and (found.is_named or is_too_large):
            numbers[key] = number
    by_colour = [(key, _number_of(found.colour, known.colours)) for key, found in classes.items()]
    by_number = [(key, found.number) for key, found in classes.items() if found.is_numbered]
    for key, number in by_colour + by_number:
        if key in numbers or number is None or number not in known.names or number in numbers.values():
            continue
        # Two classes that the user has named differently are two classes.
        if not classes[key].is_named or _has_no_name(number, known):
            numbers[key] = number
    return numbers


def _has_no_name(number: int, legend: Legend) -> bool:
    name, colour = legend.names[number], legend.colours.get(number)
    is_of_colour = colour is not None and name in (word_for(colour), hex_code(colour))
    return is_of_colour or name.isdecimal() or name in (FOREGROUND, OBJECT)


def _number_of(value: object, by_number: Mapping[int, object]) -> int | None:
    return next((number for number, other in by_number.items() if other == value), None)


def _is_free(number: int | None, names: Mapping[int, str]) -> bool:
    return number is not None and 0 <= number < UNMARKED and number not in names
