"""Marks that are the files of annotation tools: COCO, YOLO, LabelMe and Pascal VOC."""

import base64
import json
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fsl_fast._utils.errors import InputError
from fsl_fast.io.annotation_formats import Coco, CocoImage, voc_root, yolo_rows
from fsl_fast.io.image_files import ImageFile
from fsl_fast.io.marks import shapes
from fsl_fast.io.marks.legend import BACKGROUND, UNMARKED, Legend, Marks
from fsl_fast.io.marks.name_files import NameFile
from fsl_fast.io.marks.numbering import MarkedClass, make_legend, plain_name
from fsl_fast.io.marks.pairing import Size, check_fit
from fsl_fast.io.marks.shapes import Footprint, Shape
from fsl_fast.io.opening import open_unconverted

IGNORED = "__ignore__"  # LabelMe's label for what is no class at all
HOLE = "_background_"  # its label for a hole in a thing, which says nothing of the rest of the photo
SAME_BOX = 0.7  # the IoU from which two boxes are of one thing
REST = MarkedClass(BACKGROUND, 0, is_named=True)


class Drawing(NamedTuple):
    """The shapes of one photo. The key of each is the `MarkedClass` of its class."""

    shapes: list[Shape]
    size: Size
    marks_background: bool  # its file does, so the rest of the photo is unmarked


def read_drawings(
    drawings: Sequence[Drawing], known: Legend, names: Sequence[str]
) -> tuple[Legend, list[Callable[[], Marks]]]:
    """Return the legend of the drawings, and a function that paints each."""
    keys = {shape.key for drawing in drawings for shape in drawing.shapes}
    found = [key for key in keys | {REST} if isinstance(key, MarkedClass) and key.name != IGNORED]
    found.sort(key=lambda key: (key.number is None, key.number, key.name))
    legend, numbers = make_legend({key: key for key in found}, known, names)
    numbers |= dict.fromkeys(keys - numbers.keys(), UNMARKED)
    painters: list[Callable[[], Marks]] = []
    for drawing in drawings:
        rest = UNMARKED if drawing.marks_background and drawing.shapes else numbers[REST]
        background = numbers[REST] if legend.background is None else legend.background
        painters.append(partial(shapes.paint, drawing.shapes, drawing.size, numbers, rest, background))
    return legend, painters


def is_labelme(content: bytes) -> bool:
    return b'"shapes"' in content


def coco_marks_background(coco: Coco) -> bool:
    used = {entry["category_id"] for image in coco.images for entry in image.annotations}
    return _marks_background([coco.names[category] for category in used])


def coco_shapes(coco: Coco, image: CocoImage, file: str, photo: ImageFile, size: Size) -> list[Shape]:
    found = []
    with _naming_faults(f"{file}, at {image.path},", "COCO"):
        _check_declared_size(file, image.entry.get("width"), image.entry.get("height"), photo, size)
        for entry in _without_boxes_of_outlines(image.annotations):
            category = entry["category_id"]
            is_kept = isinstance(category, int) and 0 < category < UNMARKED
            key = _named(coco.names[category], category if is_kept else None)
            outline = entry.get("segmentation") or []
            if isinstance(outline, dict):
                _check_declared_size(file, outline["size"][1], outline["size"][0], photo, size)
                shape = Shape(key, partial(shapes.decode_runs, outline, size))
                shape.draw()  # so that a fault shows now
            else:
                polygons = [outline] if outline and not isinstance(outline[0], list) else outline
                polygons = [polygon for polygon in polygons if np.size(polygon) >= 6]
                if polygons:
                    shape = shapes.outline(key, polygons, size)
                else:
                    left, top, width, height = map(float, entry["bbox"])
                    shape = shapes.box(key, [left, top, left + width, top + height], size)
            found.append(shape._replace(is_single=not entry.get("iscrowd")))
    return found


def yolo_drawing(file: ImageFile, size: Size, name_file: NameFile | None) -> Drawing:
    rows = yolo_rows(file.content())
    if rows is None:
        raise InputError(f"{file.path} is not a whole YOLO annotation. Mend or remove it.")
    found = []
    labels = []
    with _naming_faults(file.path, "YOLO"):
        coordinates = [np.array(row, np.float64) for _, row in rows]
        # An odd one out at the end is a model's confidence.
        coordinates = [row[: len(row) // 2 * 2].reshape(-1, 2) for row in coordinates]
        if any(abs(row - 0.5).max() > 1 for row in coordinates):
            raise InputError(f"{file.path} must hold boxes or outlines, as fractions of the photo's width and height.")
        are_turned_boxes = all(_is_rectangle(row * size) for row in coordinates)
        for (number, _), row in zip(rows, coordinates, strict=True):
            key = MarkedClass(str(number), number + 1, is_numbered=True)
            if name_file:
                if number not in name_file.names:
                    raise InputError(f"{name_file.path} has no name for class {number} of {file.path}. Add it.")
                labels.append(name_file.names[number])
                key = REST if plain_name(labels[-1]) == BACKGROUND else key.named(labels[-1])
            points = row * size
            if len(points) == 2:
                found.append(shapes.box(key, [points[0] - points[1] / 2, points[0] + points[1] / 2], size))
            elif are_turned_boxes:
                found.append(shapes.turned_box(key, points, size))
            else:
                found.append(shapes.outline(key, [points], size))
    return Drawing(found, size, _marks_background(labels))


def labelme_drawing(file: ImageFile, photo: ImageFile, size: Size) -> Drawing:
    with _naming_faults(file.path, "LabelMe"):
        content = json.loads(file.content())
        _check_declared_size(file.path, content.get("imageWidth"), content.get("imageHeight"), photo, size)
        found = [_labelme_shape(entry, file.path, size) for entry in content["shapes"]]
        return Drawing(found, size, _marks_background([str(entry["label"]) for entry in content["shapes"]]))


def voc_drawing(file: ImageFile, photo: ImageFile, size: Size) -> Drawing:
    root = voc_root(file.content())
    if root is None:
        raise InputError(f"{file.path} is not a whole Pascal VOC annotation. Mend or remove it.")
    with _naming_faults(file.path, "Pascal VOC"):
        _check_declared_size(file.path, root.findtext("size/width"), root.findtext("size/height"), photo, size)
        labels = [item.findtext("name", "") for item in root.findall("object")]
        ends = [
            [float(item.findtext(f"bndbox/{end}", "")) for end in ("xmin", "ymin", "xmax", "ymax")]
            for item in root.findall("object")
        ]
        found = [shapes.box(_named(label), box, size) for label, box in zip(labels, ends, strict=True)]
    return Drawing(found, size, _marks_background(labels))


def _without_boxes_of_outlines(entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Drop the boxes that only repeat an outline. Label Studio makes both of each region that it imports."""
    from pycocotools import mask as coco_mask

    outlines = [entry for entry in entries if entry.get("segmentation") and entry.get("bbox")]
    kept = []
    for entry in entries:
        boxes = []
        if not entry.get("segmentation"):
            boxes = [other["bbox"] for other in outlines if other["category_id"] == entry["category_id"]]
        if boxes:
            overlaps = coco_mask.iou(np.array([entry["bbox"]], float), np.array(boxes, float), [0] * len(boxes))
            if overlaps.max() >= SAME_BOX:
                continue
        kept.append(entry)
    return kept


def _labelme_shape(entry: Mapping[str, Any], name: str, size: Size) -> Shape:
    key, kind, points = _named(entry["label"]), entry.get("shape_type") or "polygon", entry["points"]
    if kind in ("line", "linestrip", "point") or (kind == "polygon" and len(points) < 3):
        return shapes.stroke(key, points, size)
    if kind == "polygon":
        return shapes.outline(key, [points], size)
    if kind == "mask":
        left, top = np.min(points, axis=0).astype(int).tolist()
        shape = Shape(key, partial(_decode_png, entry["mask"], left, top, name, size))
        shape.draw()  # so that a fault shows now
        return shape
    makers: dict[str, Callable[[Hashable, Any, Size], Shape]] = {"rectangle": shapes.box, "circle": shapes.circle}
    makers |= dict.fromkeys(("oriented_rectangle", "rotation"), shapes.turned_box)
    if kind not in makers:
        raise InputError(f"{name} has a shape of the kind {kind!r}, which is not read. Draw it as a polygon.")
    return makers[kind](key, points, size)


def _decode_png(encoded: str, left: int, top: int, name: str, size: Size) -> Footprint:
    image = open_unconverted(base64.b64decode(encoded), f"A mask in {name}")
    return shapes.cropped(left, top, np.asarray(image.convert("L")) > 0, size)


def _named(label: object, number: int | None = None) -> MarkedClass:
    name = plain_name(str(label))
    if not name:
        raise ValueError("A class has no name.")
    return REST if name == BACKGROUND else MarkedClass(name, number, is_named=True)


def _marks_background(labels: Sequence[str]) -> bool:
    return any(plain_name(label) == BACKGROUND and label != HOLE for label in labels)


def _is_rectangle(points: np.ndarray) -> bool:
    """Return whether they are four corners whose diagonals are as long as each other, and halve each other."""
    if len(points) != 4:
        return False
    first, second = np.linalg.norm(points[2:] - points[:2], axis=1)
    offset = np.linalg.norm(points[0] + points[2] - points[1] - points[3])
    return bool(max(abs(first - second), offset) <= 0.02 * first)


def _check_declared_size(name: str, width: Any, height: Any, photo: ImageFile, size: Size) -> None:
    declared = (0, 0)
    with suppress(TypeError, ValueError):  # many tools leave it out
        declared = int(float(width)), int(float(height))
    if all(declared):
        check_fit(name, declared, photo, size)


@contextmanager
def _naming_faults(name: str, kind: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
        raise InputError(f"{name} is not a whole {kind} annotation. Mend or remove it.") from error
