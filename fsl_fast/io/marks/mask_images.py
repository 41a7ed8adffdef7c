"""Marks that are images or arrays. Their kind is decided over the whole set."""

import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from fsl_fast._utils.errors import InputError, listed
from fsl_fast.io.marks.colours import BLACK, WHITE, colour_of, hex_code, names_for, pack
from fsl_fast.io.marks.instances import are_instances, count_things, instance_marks
from fsl_fast.io.marks.legend import BACKGROUND, UNMARKED, Legend, Marks
from fsl_fast.io.marks.name_files import NameFile
from fsl_fast.io.marks.numbering import FOREGROUND, OBJECT, MarkedClass, make_legend, plain_name
from fsl_fast.io.marks.pairing import Size
from fsl_fast.io.marks.pixels import CLEAR, read_pixels
from fsl_fast.io.marks.snapping import MAX_VALUES, SAME_COLOUR, is_noisy, real_colours, snapped_numbers, too_many_values
from fsl_fast.io.marks.sources import Source
from fsl_fast.io.marks.strips import count_values, look_up

WHITE_CODE = 0xFFFFFF


class Survey(NamedTuple):
    """What is kept of a mask until its pixels are needed."""

    source: Source
    size: Size
    colours: dict[int, int]  # the count of each real colour, packed; empty if its numbers can be no colours
    numbers: list[int] | None = None  # None if it has only colours
    palette: dict[int, int] | None = None  # the colour of each of those numbers
    is_noisy: bool = False
    thing_count: int | None = None


def survey(source: Source) -> Survey:
    """Read a mask, and return which numbers and colours it holds."""
    pixels = read_pixels(source)
    size = pixels.values.shape[1], pixels.values.shape[0]
    values, counts = count_values(pixels.values)
    if is_noisy(pixels, values, counts):
        return Survey(source, size, real_colours(pixels, source.path), is_noisy=True)
    colours: Counter[int] = Counter()
    codes = pixels._replace(values=values).as_colours().tolist()
    if pixels.is_coloured or 0 <= values[0] <= values[-1] <= 255:
        for code, count in zip(codes, counts.tolist(), strict=True):
            colours[code] += count
    if pixels.is_coloured:
        return Survey(source, size, colours)
    palette = None if pixels.palette is None else dict(zip(values.tolist(), codes, strict=True))
    return Survey(source, size, colours, values.tolist(), palette, thing_count=count_things(pixels.values, values))


def read_masks(
    masks: Sequence[Survey], name_file: NameFile | None, known: Legend, names: Sequence[str]
) -> tuple[Legend, list[Callable[[], Marks]]]:
    """Return the legend of a set of masks, and a function that reads each."""
    if _are_colours(masks, known):
        return _read_colours(masks, name_file, known, names)

    values = {value for mask in masks for value in mask.numbers or ()}
    finds = [name for name in names or (name_file or known).names.values() if plain_name(name) != BACKGROUND]
    is_expected = finds == [OBJECT]
    counts = [mask.thing_count for mask in masks]
    has_several = bool(values - {0, 1, UNMARKED}) or is_expected
    if len(finds) <= 1 and has_several and are_instances(counts, is_expected):
        return _read_instances(masks, finds, known, names)
    for mask in masks:
        if len(mask.numbers or ()) > MAX_VALUES:
            raise too_many_values(mask.source.path, len(mask.numbers or ()))

    palette = {value: code for mask in masks for value, code in (mask.palette or {}).items() if code != CLEAR}
    classes: dict[Hashable, MarkedClass] = {}
    table = {}
    white = _white_value(masks, palette, known)
    for value in sorted(values):
        colour = colour_of(palette[value]) if value in palette else None
        if value == white:
            number = known.finds[0] if len(known.finds) == 1 else 1
            classes[value] = MarkedClass(FOREGROUND, number, WHITE, is_numbered=value == 1 or len(known.finds) == 1)
        elif value == 0:
            classes[value] = MarkedClass(BACKGROUND, 0, colour if white is None else BLACK, is_numbered=True)
        elif value < 0 or value == UNMARKED:
            table[value] = UNMARKED
        else:
            classes[value] = MarkedClass(str(value), value, colour, is_numbered=True)
    if name_file and not names:
        classes = _named_by_number(classes, name_file)
    legend, numbers = make_legend(classes, known, names)
    table |= {value: numbers[value] for value in values if value in numbers}
    return legend, [partial(_number_marks, mask.source, table) for mask in masks]


def _are_colours(masks: Sequence[Survey], known: Legend) -> bool:
    """Return whether the masks tell their classes by colours, and not by numbers. Refuse a mix of the two."""
    coloured = [mask for mask in masks if mask.numbers is None]
    greys = [mask for mask in masks if mask.numbers is not None and mask.palette is None]
    entries = {entry for mask in masks for entry in (mask.palette or {}).items() if entry[0] != UNMARKED}
    numbered = [mask for mask in greys if not mask.colours or any(0 < value < 32 for value in mask.numbers or ())]
    if coloured and numbered:
        raise InputError(
            f"{numbered[0].source.path} holds class numbers, but {coloured[0].source.path} holds colours or soft "
            "edges. Save all masks in one way."
        )
    if coloured:
        return True
    if entries:
        # A program that only shrinks a file orders each palette as it likes, and then the indices mean nothing.
        colour_at = dict(entries)
        codes = set(colour_at.values())
        is_shuffled = len(colour_at) < len(entries) or (len(codes) < len(entries) and len(masks) > 1)
        has_late_black = 0 in codes and colour_at.get(0, 0) != 0
        is_beside_white = any(255 in (mask.numbers or ()) for mask in greys) and codes <= {0, WHITE_CODE}
        return not numbered and (is_shuffled or has_late_black or is_beside_white or CLEAR in codes)
    known_colours = set(known.colours.values())
    return not numbered and all(colour_of(code) in known_colours for mask in masks for code in mask.colours)


def _white_value(masks: Sequence[Survey], palette: Mapping[int, int], known: Legend) -> int | None:
    """Return the value that is white, if the masks are black and white."""
    values = {value for mask in masks for value in mask.numbers or ()}
    if values - {0} not in ({1}, {255}):
        return None
    top = max(values)
    if palette.get(top, WHITE_CODE) != WHITE_CODE:
        return None
    is_known_by_numbers = not known.colours or any(name.isdecimal() for name in known.names.values())
    if not known.names or WHITE in known.colours.values():
        return top
    if top == 1:
        return None if 1 in known.names else top
    # Strokes on a photo that holds nothing leave most of it at 255.
    black, white = (sum(mask.colours.get(code, 0) for mask in masks) for code in (0, WHITE_CODE))
    if not is_known_by_numbers or (len(known.finds) == 1 and white < black):
        return top
    warnings.warn(
        "The masks hold no value but 0 and 255. The known classes are numbers, so 255 is read as unmarked. "
        "If it is a class, give it that class's number.",
        stacklevel=2,
    )
    return None


def _named_by_number(classes: Mapping[Hashable, MarkedClass], file: NameFile) -> dict[Hashable, MarkedClass]:
    """Name the classes by a file, whose first line may be of number 0 or of number 1."""
    top = max((found.number or 0 for found in classes.values()), default=0)
    names = file.names
    starts_at_0 = file.has_pixel_values or BACKGROUND in map(plain_name, names.values())
    if not starts_at_0 and (len(names) == top or 0 not in classes or not top):
        names = {0: BACKGROUND} | {number + 1: name for number, name in names.items()}
    elif not starts_at_0 and len(names) > top + 1:
        raise InputError(
            f"{file.path} names more classes than the masks hold, so its first may be number 0 or 1. "
            f"Put '{BACKGROUND}' first in it, or give --classes."
        )
    unnamed = [str(found.number) for found in classes.values() if found.number and found.number not in names]
    if unnamed:
        raise InputError(f"{file.path} has no name for these numbers of the masks: {listed(unnamed)}. Add them.")
    return {key: found.named(names[found.number]) if found.number in names else found for key, found in classes.items()}


def _read_instances(
    masks: Sequence[Survey], finds: Sequence[str], known: Legend, names: Sequence[str]
) -> tuple[Legend, list[Callable[[], Marks]]]:
    thing = MarkedClass(OBJECT, 1, is_numbered=True)
    classes: dict[Hashable, MarkedClass] = {0: MarkedClass(BACKGROUND, 0), 1: thing.named(finds[0]) if finds else thing}
    legend, numbers = make_legend(classes, known, names)
    return legend, [partial(_instance_marks, mask, numbers[0], numbers[1]) for mask in masks]


def _read_colours(
    masks: Sequence[Survey], name_file: NameFile | None, known: Legend, names: Sequence[str]
) -> tuple[Legend, list[Callable[[], Marks]]]:
    number_of = name_file.colours if name_file else {}
    counts = _real_colours(masks, [int(pack(colour)) for colour in (*known.colours.values(), *number_of)])
    codes = sorted(counts.keys() - {CLEAR})
    # One colour on nothing is a cut-out, since strokes of a single class could teach nothing.
    is_cut_out = len(codes) == 1
    if known.names:
        is_cut_out = bool(known.colours) and known.background is not None and known.background not in known.colours
    is_cut_out = is_cut_out and CLEAR in counts

    background = None
    if is_cut_out:
        background = CLEAR
    elif known.background is not None and known.background in known.colours:
        background = int(pack(known.colours[known.background]))
    elif 0 in counts:
        background = 0
    elif max(counts, key=counts.__getitem__) == WHITE_CODE:
        background = WHITE_CODE

    classes: dict[Hashable, MarkedClass] = {}
    if background is not None and background in counts:
        classes[background] = MarkedClass(BACKGROUND, 0, None if is_cut_out else colour_of(background))
    finds = [code for code in codes if code != background]
    for code, name in zip(finds, names_for([colour_of(code) for code in finds]), strict=True):
        classes[code] = MarkedClass(FOREGROUND if finds == [WHITE_CODE] else name, None, colour_of(code))
    if name_file and number_of:
        classes = _named_by_colour(classes, name_file)
    elif name_file and not names:
        names = list(name_file.names.values())
        if not known.names and len(names) not in (len(finds), len(finds) + 1):
            raise InputError(f"{name_file.path} does not name the {len(finds)} colours of the masks. Give --classes.")
    elif finds and not names and known.finds and known.colours.keys().isdisjoint(known.finds):
        _check_is_clear([classes[code].name for code in finds], known)
        classes[finds[0]] = classes[finds[0]]._replace(number=known.finds[0], is_numbered=True)

    legend, numbers = make_legend(classes, known, names)
    table = {CLEAR: UNMARKED} | {code: numbers[code] for code in counts if code in numbers}
    return legend, [partial(_colour_marks, mask, table) for mask in masks]


def _check_is_clear(colours: Sequence[str], known: Legend) -> None:
    """Refuse colours for classes that are known without any, unless there is only one of each."""
    if len(colours) > 1 or len(known.finds) > 1:
        raise InputError(
            f"These masks are in colours ({listed(colours, 20)}), and nothing says which of the known classes "
            f"({listed([known.names[number] for number in known.finds], 20)}) each is. Name them in that order, with "
            "--classes or in a classes.txt beside them."
        )


def _real_colours(masks: Sequence[Survey], expected: Sequence[int]) -> Counter[int]:
    """Count the set's colours. That of a noisy mask counts as a like one that is exact, or more common."""
    counts: Counter[int] = Counter()
    noisy: Counter[int] = Counter()
    for mask in masks:
        if mask.is_noisy:
            noisy.update(mask.colours)
        else:
            counts.update(mask.colours)
    for code, count in noisy.most_common():
        others = [other for other in (*expected, *counts) if CLEAR not in (code, other)]
        gaps = {other: np.abs(np.subtract(colour_of(code), colour_of(other))).max() for other in others}
        nearest = min(gaps, key=gaps.__getitem__, default=None)
        if nearest is not None and gaps[nearest] <= SAME_COLOUR:
            code = nearest
        counts[code] += count
    return counts


def _named_by_colour(classes: Mapping[Hashable, MarkedClass], file: NameFile) -> dict[Hashable, MarkedClass]:
    named = {}
    for key, found in classes.items():
        if found.colour in file.colours:
            number = file.colours[found.colour]
            named[key] = found._replace(number=number).named(file.names[number])
        elif found.name == BACKGROUND or found.colour is None:
            named[key] = found
        else:
            raise InputError(f"{file.path} has no name for the colour {hex_code(found.colour)} of the masks. Add it.")
    return named


def _number_marks(source: Source, table: dict[int, int]) -> Marks:
    return Marks(look_up(read_pixels(source).values, table))


def _instance_marks(mask: Survey, background: int, number: int) -> Marks:
    return instance_marks(read_pixels(mask.source).values, np.array(mask.numbers), background, number)


def _colour_marks(mask: Survey, table: dict[int, int]) -> Marks:
    codes = read_pixels(mask.source).as_colours()
    return Marks(snapped_numbers(codes, table) if mask.is_noisy else look_up(codes, table))
