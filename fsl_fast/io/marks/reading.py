"""From photos and whatever holds their marks to a legend, and the marks of each photo."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from fsl_fast._utils.errors import InputError, listed
from fsl_fast.io.annotation_formats import Coco, read_coco, voc_root, yolo_rows
from fsl_fast.io.image_files import ImageFile
from fsl_fast.io.load_options import AS_FOUND, LoadOptions
from fsl_fast.io.marks import annotations
from fsl_fast.io.marks.annotations import Drawing
from fsl_fast.io.marks.legend import BACKGROUND, Legend, Marks
from fsl_fast.io.marks.mask_images import read_masks, survey
from fsl_fast.io.marks.name_files import NameFile, find_name_file, is_name_file
from fsl_fast.io.marks.numbering import plain_name
from fsl_fast.io.marks.pairing import check_fit, pair, size_of
from fsl_fast.io.marks.sources import Source, Sources, gather, is_mask
from fsl_fast.io.mask_names import LIKELY_WORD, suffix_of

# The kinds of annotation of which each photo has a file, by their suffix, and what tells them from other such files.
SIDECARS: dict[str, Callable[[bytes], bool]] = {
    "json": annotations.is_labelme,
    "txt": lambda content: yolo_rows(content) is not None,
    "xml": lambda content: voc_root(content) is not None,
}
OF_BROKEN_PHOTO = Drawing([], (1, 1), marks_background=False)  # so that the photo is named as broken, not as unmarked


class MarkedPhotos(NamedTuple):
    legend: Legend
    marks: list[Callable[[], Marks] | None]  # for each photo, read when it is called; None if the photo has no marks


def read_marks(
    photos: Sequence[ImageFile],
    given: Any,
    known: Legend | None = None,
    *,
    names: Sequence[str] = (),
    options: LoadOptions = AS_FOUND,
) -> MarkedPhotos:
    """Pair the photos with their marks, and check them all.

    `given` is a path or a list of paths, or has an array, an image, a path or None for each photo. Classes that are
    `known` keep their numbers. `names` are those of the classes, in the order of their numbers.
    """
    sources = gather(given, photos)
    known, names = known or Legend(), list(names)
    cocos = _coco_files(sources.files)
    drawings = _coco_drawings(photos, cocos, options)
    paired = _pair_files(photos, sources, has_coco=bool(drawings), may_be_in_order=not cocos)
    masks = {index: source for index, source in paired.items() if is_mask(source)}
    sidecars = {index: file for index, file in paired.items() if isinstance(file, ImageFile) and index not in masks}
    if not paired and not drawings:
        raise _nothing_pairs(photos, sources, cocos)
    if masks and sidecars:
        raise InputError("Some of the marks are masks, and others are annotation files. Give all in one way.")

    if masks:
        surveys = [survey(source) for source in masks.values()]
        for index, mask in zip(masks, surveys, strict=True):
            check_fit(mask.source.path, mask.size, photos[index], size_of(photos[index], options))
        legend, readers = read_masks(surveys, find_name_file(sources, levels=1), known, names)
    else:
        if sidecars:
            drawings, names = _sidecar_drawings(photos, sidecars, sources, names, options)
        legend, readers = annotations.read_drawings(list(drawings.values()), known, names)
    reader_of = dict(zip(masks or drawings, readers, strict=True))
    return MarkedPhotos(legend, [reader_of.get(index) for index in range(len(photos))])


def _pair_files(
    photos: Sequence[ImageFile], sources: Sources, *, has_coco: bool, may_be_in_order: bool
) -> Mapping[int, Source]:
    """Return the mask or the annotation file of each photo that has one. Return none if a COCO file comes first."""
    if sources.in_order is None or not may_be_in_order:
        return _pair_by_name(photos, sources.files, has_coco)
    in_order = {index: source for index, source in enumerate(sources.in_order) if source is not None}
    # Paths may come in any order, as from a glob. So their names count, if they contradict it.
    pairs = {}
    with suppress(InputError):  # the order settles what is ambiguous
        pairs = pair(photos, [file.path for file in sources.files])
    if any(sources.files[number].path != in_order[index].path for index, number in pairs.items()):
        return _pair_by_name(photos, sources.files, has_coco)
    return in_order


def _pair_by_name(photos: Sequence[ImageFile], files: Sequence[ImageFile], has_coco: bool) -> Mapping[int, Source]:
    """Pair the photos with the first kind of file of which any is named after one, and warn of those left over."""
    masks = [file for file in files if is_mask(file)]
    # Beside annotation files, an image is a copy of a photo unless it is called a mask.
    root = os.path.commonpath([Path(file.path).absolute() for file in files] or [Path.cwd()])
    called = [file for file in masks if LIKELY_WORD.search(os.path.relpath(file.path, root))]
    sidecars = [] if has_coco else [_sidecars(files, suffix) for suffix in SIDECARS]
    if has_coco:
        groups = [called]
    elif any(sidecars):
        groups = [called, *sidecars, masks]
    else:
        groups = [masks]
    for group in groups:
        pairs = pair(photos, [file.path for file in group])
        if pairs:
            used = set(pairs.values())
            left = [file.path for number, file in enumerate(group) if number not in used and _may_be_marks(file)]
            if left:
                warnings.warn(
                    f"Marks that have no photo are left out: {len(left):,} ({listed(left, 3)}).", stacklevel=2
                )
            return {index: group[number] for index, number in sorted(pairs.items())}
    return {}


def _sidecars(files: Sequence[ImageFile], suffix: str) -> list[ImageFile]:
    """Return the files with a suffix, if any is an annotation. The broken ones are refused when they are read."""
    group = [file for file in files if suffix_of(file.path) == suffix and not is_name_file(file.path)]
    return group if any(SIDECARS[suffix](file.content()) for file in group) else []


def _may_be_marks(file: ImageFile) -> bool:
    return is_mask(file) or SIDECARS[suffix_of(file.path)](file.content())


def _coco_files(files: Sequence[ImageFile]) -> dict[str, Coco]:
    read = {file.path: read_coco(file.content(), file.path) for file in files if suffix_of(file.path) == "json"}
    return {path: coco for path, coco in read.items() if coco}


def _coco_drawings(photos: Sequence[ImageFile], cocos: Mapping[str, Coco], options: LoadOptions) -> dict[int, Drawing]:
    entries = [(file, image) for file, coco in cocos.items() for image in coco.images]
    # The file's name counts as a folder, since instances_train.json lists the photos of train/.
    paths = [str(Path(file).parent / Path(file).stem.split("_")[-1] / image.path) for file, image in entries]
    marks_background = {file: annotations.coco_marks_background(coco) for file, coco in cocos.items()}
    drawings = {}
    for index, number in sorted(pair(photos, paths, are_listed=True).items()):
        file, image = entries[number]
        size = size_of(photos[index], options)
        drawings[index] = OF_BROKEN_PHOTO
        if size is not None:
            shapes = annotations.coco_shapes(cocos[file], image, file, photos[index], size)
            drawings[index] = Drawing(shapes, size, marks_background[file])
    return drawings


def _sidecar_drawings(
    photos: Sequence[ImageFile],
    files: Mapping[int, ImageFile],
    sources: Sources,
    names: list[str],
    options: LoadOptions,
) -> tuple[dict[int, Drawing], list[str]]:
    """Return the drawing of each photo, and the names that are still to be given."""
    name_file = None
    yolo_files = [file for file in files.values() if suffix_of(file.path) == "txt"]
    if yolo_files:
        finds = [name for name in names if plain_name(name) != BACKGROUND]
        # YOLO counts from 0, so names for all its numbers are clear even if these photos lack some class.
        used = {number for file in yolo_files for number, _ in yolo_rows(file.content()) or ()}
        class_count = max(used, default=0) + 1
        names_all = len(finds) == len(set(finds)) == class_count
        if names_all and len(used) < class_count:
            name_file, names = NameFile("--classes", dict(enumerate(finds)), {}), []
        else:
            name_file = find_name_file(sources, levels=2)

    drawings = {}
    for index, file in files.items():
        photo, suffix = photos[index], suffix_of(file.path)
        size = size_of(photo, options)
        if size is None:
            drawings[index] = OF_BROKEN_PHOTO
        elif suffix == "txt":
            drawings[index] = annotations.yolo_drawing(file, size, name_file)
        elif suffix == "json":
            drawings[index] = annotations.labelme_drawing(file, photo, size)
        elif suffix == "xml":
            drawings[index] = annotations.voc_drawing(file, photo, size)
        else:
            raise InputError(f"{file.path} is neither a mask nor a COCO, YOLO, LabelMe or Pascal VOC file.")
    return drawings, names


def _nothing_pairs(photos: Sequence[ImageFile], sources: Sources, cocos: Mapping[str, Coco]) -> InputError:
    marks = [image.path for coco in cocos.values() for image in coco.images]
    marks += [file.path for file in sources.files if is_mask(file)]
    marks += [file.path for suffix in SIDECARS for file in _sidecars(sources.files, suffix)]
    if not marks:
        where = listed(sorted({str(folder) for folder in sources.folders}), 3) or "what was given"
        return InputError(f"There are no marks in {where}. Give masks, or COCO, YOLO, LabelMe or Pascal VOC files.")
    return InputError(
        f"None of the marks ({listed(marks, 3)}) is named like one of the photos "
        f"({listed([photo.path for photo in photos], 3)}). Name each mask after its photo."
    )
