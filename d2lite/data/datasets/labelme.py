"""labelme: a JSON file of shapes for each image."""

import base64
import hashlib
import io
import itertools
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ...runtime.downloads import cache_dir
from ...runtime.files import atomic_write
from ...structures.fields import MASK_SCORE
from ...structures.ignored_regions import IGNORED_REGIONS
from ...utils.catalog import DatasetDict
from ..annotations.classes import find_class
from ..annotations.cleaner import BadValue, Faults, Report, to_numbers
from ..annotations.reader import WHOLE, DatasetReader, RawDataset
from ..annotations.splits import group_by_split
from ..images import IMAGE_SUFFIXES
from ..progress import with_progress
from .files import files_under, mentions, read_json, read_lines, sample_files
from .image_finder import ImageFinder
from .objects import (
    Patch,
    box_around,
    ellipse,
    given_or_real_size,
    mask_fields,
    note_dropped,
    number_classes,
    quadrilateral_fields,
    rectangle,
    require_one_label_file_each,
    require_usable_size,
)

IGNORE, BACKGROUND = "__ignore__", "_background_"  # labelme's two labels that are no classes

MODELS_MASK = "a model's mask, score "  # how the description of such a shape starts
_CLASS_LIST = "labels.txt"
_NO_AREA = ("line", "linestrip", "point", "points")

_ORIENTED = ("oriented_rectangle", "rotation")  # as labelme and X-AnyLabeling call it


class LabelmeReader(DatasetReader):
    """Reads labelme's files. A location is the set's folder, a split's name and its files."""

    def find(self, path: Path) -> dict[str, Any]:
        samples = sample_files(path, ".json")
        if (path / _CLASS_LIST).is_file():  # it marks the set's root, however deep the files lie
            samples = itertools.chain(samples, itertools.islice(files_under(path, ".json"), 1))
        if not any(mentions(file, "shapes") for file in samples):
            return {}
        if path.is_file():
            return {WHOLE: (path.parent, WHOLE, [path])}
        by_split = group_by_split(files_under(path, ".json"), path)
        return {split: (path, split, files) for split, files in by_split.items()}

    def read(self, location: Any, image_root: Path | None) -> RawDataset:
        root, split, files = location
        report, contents, images = Report(), {}, {}
        with Faults() as faults:
            for file in with_progress(files, "Reading label files"):
                with faults.of(file):
                    content = read_json(file, self.read_options.encoding)
                    if isinstance(content, dict) and "shapes" in content:
                        images[file] = _image_of(file, content, report)
                        contents[file] = {**content, "imageData": None}  # which may be megabytes
                    elif not content and _image_named_as(file, file):
                        raise BadValue("it is empty. Save that image's labels again")
                    else:
                        report.unused_files[str(file)] = "not labelme files, having no shapes"
            finder = ImageFinder([image_root or root], report, split or None)
            paths, records = _with_moved_images(images, contents, root, finder), []
            for image, (file, content) in zip(paths, contents.items()):
                with faults.of(file):
                    records.append(_record(content, image, report))
        require_one_label_file_each(paths, list(contents))
        report.label_files.update(map(str, contents))
        listed = []
        if (root / _CLASS_LIST).is_file():
            report.label_files.add(str(root / _CLASS_LIST))
            lines = read_lines(root / _CLASS_LIST, self.read_options.encoding)
            listed = _listed_classes(lines, contents.values())
        classes = number_classes(records, report, listed)
        return RawDataset(str(root), records, classes, report=report)


def _listed_classes(lines: Iterable[str], contents: Iterable[dict[str, Any]]) -> list[str]:
    """The classes in labels.txt, spelled as the shapes spell them. It may list keypoints too."""
    shapes = [shape for content in contents for shape in content["shapes"] or ()]
    of_objects, of_points = (
        sorted({_label(shape) for shape in shapes if (_kind(shape) in _NO_AREA) == is_point})
        for is_point in (False, True)
    )
    names = []
    for name in lines:
        if (index := find_class(name, of_objects)) is not None:
            name = of_objects[index]
        if name not in (IGNORE, BACKGROUND) and (index is not None or name not in of_points):
            names.append(name)
    return names


def _label(shape: dict[str, Any]) -> str:
    return "" if shape.get("label") is None else str(shape["label"]).strip()


def _written_path(file: Path, content: dict[str, Any]) -> Path:
    written = Path(str(content.get("imagePath") or "").replace("\\", "/"))
    return written if written.suffix.lower() in IMAGE_SUFFIXES else Path(file.stem)


def _image_of(file: Path, content: dict[str, Any], report: Report) -> Path | None:
    """The image that lies where a label file says, or that is stored within it."""
    written = _written_path(file, content)
    is_lost = not (file.parent / written).is_file()
    twin = _image_named_as(file, file.parent / written)
    if is_lost and not twin and not content.get("imageData"):
        twin = _image_named_as(file, file.with_name(written.name))
    if twin and written.stem != file.stem:
        # Renaming an image and its labels, or copying the labels, leaves the old name inside.
        report.note("images named as their label file is, and not as it says", twin)
        return twin
    if not is_lost:
        return file.parent / written
    if content.get("imageData"):
        report.note("images taken from imageData", file.name)
        return _extracted(file, base64.b64decode(content["imageData"]))
    return None


def _with_moved_images(
    images: dict[Path, Path | None], contents: dict[Path, Any], root: Path, finder: ImageFinder
) -> list[str]:
    """The path of each label file's image. Those that `images` lacks are searched for."""
    if all(images.values()):
        return [str(image) for image in images.values()]
    # The finder gets every name, so that it takes no other file's image for a missing one.
    names = [
        os.path.normpath(file.parent.relative_to(root) / _written_path(file, content))
        for file, content in contents.items()
    ]
    return [str(known or found) for known, found in zip(images.values(), finder.find_all(names))]


def _image_named_as(file: Path, written: Path) -> Path | None:
    """The image in the folder of `written` that has the label file's own name."""
    suffixes = (written.suffix.lower(), written.suffix, *IMAGE_SUFFIXES)
    paths = (written.parent / f"{file.stem}{suffix}" for suffix in suffixes)
    return next((p for p in paths if p.suffix.lower() in IMAGE_SUFFIXES and p.is_file()), None)


def _extracted(file: Path, pixels: bytes) -> Path:
    digest = hashlib.sha256(pixels).hexdigest()[:16]
    path = cache_dir().absolute() / "labelme" / digest / f"{file.stem}.jpg"
    if not path.exists():
        with atomic_write(path) as output:
            output.write(pixels)
    return path


def _record(content: dict[str, Any], image: str, report: Report) -> DatasetDict:
    width, height = given_or_real_size(content.get("imageWidth"), content.get("imageHeight"), image)
    record: DatasetDict = {"file_name": image, "width": width, "height": height}
    groups = defaultdict(list)
    for position, shape in enumerate(content["shapes"] or ()):
        label = _label(shape)
        if label == BACKGROUND:
            report.note("_background_ regions, dropped", os.path.basename(image))
        elif _kind(shape) in _NO_AREA:
            note_dropped(record, "lines and points", report)
        else:
            group = shape.get("group_id")
            groups[label, ("alone", position) if group is None else str(group)].append(shape)
    objects = []
    for (label, _), shapes in groups.items():
        fields = _object(shapes, width, height)
        if label == IGNORE:
            record.setdefault(IGNORED_REGIONS, []).append(fields)
            report.note(f"{IGNORE} shapes, read as regions to ignore", os.path.basename(image))
        else:
            objects.append({"category": label, **fields, **_mask_score(shapes[0])})
    return {**record, "annotations": objects}


def _mask_score(shape: dict[str, Any]) -> dict[str, float]:
    match = re.fullmatch(rf"{MODELS_MASK}(\d\.\d+)", str(shape.get("description")))
    return {MASK_SCORE: float(match[1])} if match else {}


def _kind(shape: dict[str, Any]) -> str:
    return shape.get("shape_type") or "polygon"


def _object(shapes: list[dict[str, Any]], width: int, height: int) -> dict[str, Any]:
    if all(_kind(shape) == "rectangle" and shape == shapes[0] for shape in shapes):
        return box_around(_points(shapes[0]))
    fields = mask_fields([_part(shape) for shape in shapes], width, height)
    is_oriented = len(shapes) == 1 and _kind(shapes[0]) in _ORIENTED and shapes[0]["points"]
    return fields | quadrilateral_fields(_points(shapes[0])) if is_oriented else fields


def _points(shape: dict[str, Any]) -> list[float]:
    return to_numbers(shape["points"], "list of points").reshape(-1, 2).ravel().tolist()


def _part(shape: dict[str, Any]) -> Patch | list[float]:
    kind, points = _kind(shape), _points(shape)
    if kind == "mask":
        picture = Image.open(io.BytesIO(base64.b64decode(shape["mask"])))
        require_usable_size(*picture.size)
        pixels = np.asarray(picture.convert("L")) > 0
        return Patch(pixels, left=int(min(points[::2])), top=int(min(points[1::2])))
    if kind == "circle":
        x, y, *rim = points
        return ellipse(x, y, *[math.dist((x, y), rim)] * 2)
    if kind == "rectangle":
        return rectangle(*box_around(points)["bbox"])
    if kind not in ("polygon", *_ORIENTED):
        raise BadValue(f"a shape has the shape_type {kind!r}, which d2lite does not know")
    return points
