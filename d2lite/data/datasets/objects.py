"""Builds the fields of an object in a dataset dict from the shapes that labelling tools draw.

Coordinates are in pixels, a flat polygon is x, y, x, y and so on, and angles are clockwise.
"""

import cmath
import math
import os
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...runtime.wording import some_of
from ...structures import BoxMode, polygons_to_bitmask
from ...structures.masks import polygon_area
from ...structures.oriented import RBOX, from_parallelogram, is_tilted, smallest_around
from ...structures.rle import encode_rle
from ...utils.catalog import DatasetDict
from ..annotations.classes import NAMELESS
from ..annotations.cleaner import HAS_DROPPED_SHAPES, BadValue, Faults, Report, to_numbers
from ..annotations.cleaner.objects import FARTHEST
from ..annotations.splits import warn_once
from ..images import MAX_PIXELS, image_size

WITH_NO_CLASS = "shapes with a null or empty label"  # as the report counts them

_ELLIPSE_POINTS = 64
_MOST_SKEW = 0.02  # of its short side, by which a parallelogram's opposite sides may differ
_LEAST_FILL = 0.9  # of its smallest rectangle, for four corners that were clicked as one


class Patch(NamedTuple):
    """A painted part of a mask.

    Args:
        pixels: (h, w) bool.
        left: the column of the image at which it starts.
        top: the row of the image at which it starts.
    """

    pixels: np.ndarray
    left: int
    top: int


def box_fields(x0: float, y0: float, x1: float, y1: float) -> dict[str, Any]:
    """Returns the fields of an object that has only a box."""
    return {"bbox": [x0, y0, x1, y1], "bbox_mode": BoxMode.XYXY_ABS}


def box_around(points: Sequence[float]) -> dict[str, Any]:
    """Returns the fields of the upright box around some points, or {} if there are none."""
    xs, ys = points[0::2], points[1::2]
    return box_fields(min(xs), min(ys), max(xs), max(ys)) if len(ys) else {}


def oriented_fields(corners: Sequence[float]) -> dict[str, Any]:
    """Returns the oriented and the upright box of a rectangle, which is given as a flat polygon."""
    box = from_parallelogram(np.reshape(corners, (4, 2))).round(6)
    return {RBOX: box.tolist(), **box_around(corners)}


def quadrilateral_fields(corners: Sequence[float]) -> dict[str, Any]:
    """As `oriented_fields`, for corners in any order that may make no exact rectangle."""
    box = smallest_around(to_numbers(corners, "corners").reshape(-1, 2)).round(6)
    return {RBOX: box.tolist(), **box_around(corners)}


def add_oriented_boxes(records: Sequence[DatasetDict]) -> bool:
    """Gives polygons an oriented box, if they are a set of such boxes. Returns whether they are.

    YOLO writes both alike. They are boxes if all have four corners, most are nearly rectangles, and
    some are tilted.
    """
    objects = [e for record in records for e in record["annotations"] if "segmentation" in e]
    polygons = [np.array(each["segmentation"][0]) for each in objects]
    if not polygons or any(len(polygon) != 8 for polygon in polygons):
        return False
    boxes = [quadrilateral_fields(polygon.tolist())[RBOX] for polygon in polygons]
    are_rectangles = list(map(_was_a_rectangle, polygons, boxes))
    if np.mean(are_rectangles) <= 0.5 or not any(is_tilted(box[4]) for box in boxes):
        return False
    for each, box in zip(objects, boxes):
        each[RBOX] = box
    return True


def _was_a_rectangle(polygon: np.ndarray, box: Sequence[float]) -> bool:
    """Roboflow stretches images to squares, which leaves a parallelogram of a tilted rectangle."""
    first, second, third, fourth = polygon.reshape(4, 2)
    is_parallelogram = math.dist(second - first, third - fourth) <= _MOST_SKEW * min(box[2:4])
    return is_parallelogram or polygon_area(polygon) >= _LEAST_FILL * box[2] * box[3]


def polygon_fields(*polygons: Sequence[float]) -> dict[str, Any]:
    """Returns the mask and the box of an object."""
    parts = [[float(value) for value in polygon] for polygon in polygons]
    return {"segmentation": parts, **box_around([value for part in parts for value in part])}


def mask_fields(parts: Sequence[Patch | list[float]], width: int, height: int) -> dict[str, Any]:
    """Returns the fields of an object made of polygons, painted patches or both."""
    polygons = [part for part in parts if not isinstance(part, Patch)]
    if len(polygons) == len(parts):
        return polygon_fields(*polygons)
    require_usable_size(width, height)
    farthest = max((abs(value) for polygon in polygons for value in polygon), default=0)
    if not farthest <= FARTHEST * max(width, height):
        raise BadValue("a polygon reaches far outside the image")
    canvas = polygons_to_bitmask([each for each in polygons if len(each) >= 6], height, width)
    for pixels, left, top in (part for part in parts if isinstance(part, Patch)):
        inside = pixels[max(-top, 0) :, max(-left, 0) :]
        window = canvas[max(top, 0) :, max(left, 0) :][: inside.shape[0], : inside.shape[1]]
        window |= inside[: window.shape[0], : window.shape[1]]
    return {"segmentation": encode_rle(canvas)}


def require_usable_size(width: int, height: int) -> None:
    """Refuses a mask that is empty or too large to hold in memory."""
    if min(width, height) < 1 or width * height > MAX_PIXELS:
        raise BadValue(f"the size {width}x{height} is not usable")


def given_or_real_size(width: Any, height: Any, image: str) -> tuple[int, int]:
    """Returns the width and height in the labels, or else those of the image's file."""
    return (int(width), int(height)) if width and height else image_size(image)


def rectangle(x0: float, y0: float, x1: float, y1: float) -> list[float]:
    """Returns the four corners of a box as a flat polygon."""
    return [x0, y0, x1, y0, x1, y1, x0, y1]


def turned(polygon: Sequence[float], degrees: float, x: float, y: float) -> list[float]:
    """Returns a flat polygon turned clockwise, as seen on the screen."""
    pivot, turn = complex(x, y), cmath.rect(1, math.radians(degrees))
    points = (pivot + turn * (complex(*each) - pivot) for each in zip(polygon[::2], polygon[1::2]))
    # Rounding keeps a quarter turn exact.
    return [round(value, 9) for point in points for value in (point.real, point.imag)]


def turned_about_centre(box: Sequence[float], degrees: float) -> list[float]:
    """Returns the corners of a rotated box as a flat polygon."""
    x0, y0, x1, y1 = box
    return turned(rectangle(x0, y0, x1, y1), degrees, (x0 + x1) / 2, (y0 + y1) / 2)


def ellipse(x: float, y: float, rx: float, ry: float, degrees: float = 0.0) -> list[float]:
    """Returns an ellipse as a flat polygon."""
    angles = (math.tau * step / _ELLIPSE_POINTS for step in range(_ELLIPSE_POINTS))
    upright = [value for a in angles for value in (x + rx * math.cos(a), y + ry * math.sin(a))]
    return turned(upright, degrees, x, y) if degrees else upright


def note_dropped(record: DatasetDict, shapes: str, report: Report) -> None:
    """Counts a shape that is not read. Its image is then not taken to be a background."""
    report.note(f"{shapes}, dropped", os.path.basename(record["file_name"]))
    record[HAS_DROPPED_SHAPES] = True


def note_skeletons(metadata: dict[str, Any], source: object, report: Report) -> None:
    """Counts a set whose `keypoint_metadata` shows that its classes name their points otherwise."""
    if "other_keypoint_names" in metadata:
        report.note("files with several skeletons, all named as the first is", source)


def number_classes(
    records: Sequence[DatasetDict], report: Report, listed: Sequence[str] = ()
) -> list[str]:
    """Replaces each object's "category" name by a "category_id", and returns the class names.

    Objects whose name is "" are dropped and counted, unless no object has a name. The classes
    that the export has `listed` come first, and the rest are sorted.
    """
    used = {_composed(each["category"]) for record in records for each in record["annotations"]}
    names = list(dict.fromkeys((*map(_composed, listed), *sorted(used - {""}))))
    if used == {""} and not names:
        names, indices = [NAMELESS], {"": 0}
    else:
        indices = {name: index for index, name in enumerate(names)}
    for record in records:
        for each in record["annotations"]:
            each["category_id"] = indices.get(_composed(each.pop("category")))
            if each["category_id"] is None:
                note_dropped(record, WITH_NO_CLASS, report)
        record["annotations"] = [e for e in record["annotations"] if e["category_id"] is not None]
    return names


def _composed(name: str) -> str:
    """macOS may spell an accented letter as two characters, which must not make a second class."""
    return unicodedata.normalize("NFC", name)


def require_one_label_file_each(images: Sequence[str], label_files: Sequence[object]) -> None:
    """Refuses a set in which two label files describe one image."""
    first: dict[str, object] = {}
    with Faults() as faults:
        for image, file in zip(images, label_files):
            if first.setdefault(image, file) != file:
                faults.add(f"{first[image]} and {file}", f"both label {image}. Remove one of them.")


def note_unused_fields(source: object, fields: Sequence[str]) -> None:
    """Warns that labels with no class have other `fields`, of which one may be meant as it."""
    if fields:
        warn_once(
            f'{source} has no field called "class", so all its objects are of one class. '
            f"If one of its others gives the class, rename it: {some_of(fields)}"
        )
