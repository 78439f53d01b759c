"""GeoJSON: QuPath's, in pixels, or a GIS's, on georeferenced images."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ...runtime.errors import UserError
from ...runtime.wording import some_of
from ...utils.catalog import DatasetDict
from ..annotations.cleaner import BadValue, Faults, Report
from ..annotations.dataset import IGNORED_REGIONS
from ..annotations.reader import WHOLE, DatasetReader, RawDataset
from ..annotations.splits import group_by_split, split_of_folders
from ..images import IMAGE_SUFFIXES, image_size
from ..images.georeference import Georeference, georeference_of
from ..progress import with_progress
from ..transforms.geometry import clip_polygon
from .files import LABEL_FOLDERS, files_in, files_under, folder_named, is_geojson, parent_of
from .geojson_features import Features, in_pixels, read_features, systems_of
from .objects import (
    note_dropped,
    note_unused_fields,
    number_classes,
    polygon_fields,
    quadrilateral_fields,
)
from .predicted import INPUTS_FILE, locate_photos, read_inputs

_SUFFIXES = (".geojson", ".json")
_ENDINGS = re.compile(
    rf"({'|'.join(map(re.escape, (*_SUFFIXES, *IMAGE_SUFFIXES, '.ome')))})+$", re.IGNORECASE
)
_FILES_TRIED = 5
_QUPATH_IGNORE = "Ignore*"


class GeoJsonReader(DatasetReader):
    """Reads GeoJSON. A location is the folder to find the images under, a split, and its files."""

    _is_tried_last = True  # a reader of the user's knows their own properties better

    def find(self, path: Path) -> dict[str, Any]:
        if path.is_file():
            return {WHOLE: (path.parent, WHOLE, [path])} if is_geojson(path) else {}
        folder = folder_named(path, *LABEL_FOLDERS)
        samples = files_in(path, ".geojson") or files_in(path, ".json")[:_FILES_TRIED]
        samples = samples or (list(files_under(folder, *_SUFFIXES)) if folder else [])
        if not any(map(is_geojson, samples[:_FILES_TRIED])):
            return {}
        files = filter(is_geojson, files_under(path, *_SUFFIXES))
        return {split: (path, split, each) for split, each in group_by_split(files, path).items()}

    def read(self, location: Any, image_root: Path | None) -> RawDataset:
        root, split, files = location
        report, by_image = Report(), defaultdict[Path, list[Features]](list)
        images = _Images(image_root or _folder_of_images(root), split)
        with Faults() as faults:
            for file in with_progress(files, "Reading label files"):
                with faults.of(file):
                    features = read_features(file, self.read_options.encoding)
                    photo = None if image_root else _predicted_photo(features)
                    for image, own in _placed(features, photo, images, len(files), report):
                        by_image[image].append(own)
        report.label_files.update(map(str, files))
        records = [_record(image, own, report) for image, own in by_image.items()]
        layers = [each for own in by_image.values() for each in own]
        if not any(outline.name for each in layers for outline in each.outlines):
            note_unused_fields(root, sorted({key for each in layers for key in each.texts}))
        return RawDataset(str(root), records, number_classes(records, report), report=report)


def _folder_of_images(root: Path) -> Path:
    """The labels' own folder, unless that has no image and lies beside images/."""
    beside = folder_named(parent_of(root), "images")
    return beside if beside and not any(files_under(root, *IMAGE_SUFFIXES)) else root


class _Images:
    """The images under a folder that may be of one split."""

    def __init__(self, folder: Path, split: str) -> None:
        def is_of_split(file: Path) -> bool:
            return split_of_folders(file.relative_to(folder).parts[:-1]) in (None, split)

        files = files_under(folder, *IMAGE_SUFFIXES)
        self.folder, self.files = folder, [each for each in files if not split or is_of_split(each)]
        self._by_name = defaultdict(list)
        for file in self.files:
            self._by_name[_bare_name(file)].append(file)

    def named_as(self, labels: Path) -> Path | None:
        """The image a.tif or a.ome.tif, for a.geojson or a.tif.geojson. The nearest is taken."""
        found = self._by_name.get(_bare_name(labels), [])
        found = [each for each in found if each.parent == labels.parent] or found
        found = [each for each in found if each.parent.name == labels.parent.name] or found
        found = [each for each in found if each.name == labels.stem] or found
        if len(found) > 1:
            raise UserError(
                f"{labels} could be of any of {some_of(found)}.\n"
                f"Name it after one, as {found[0].name}.geojson, or name their folder: "
                "LABELS::IMAGE_FOLDER"
            )
        return found[0] if found else None


def _bare_name(file: Path) -> str:
    return unicodedata.normalize("NFC", _ENDINGS.sub("", file.name)).casefold()


def _predicted_photo(features: Features) -> Path | None:
    """The photo of a file that `d2lite predict` wrote, whose overlay has the same name."""
    file, image = features.file.absolute(), features.image
    folder = next((each for each in file.parents if each.name == "geojson"), file)
    if "digest" not in image and (folder.parent / INPUTS_FILE).is_file():  # an editor dropped it
        name = os.path.splitext(file.relative_to(folder).as_posix())[0]
        place, digest = read_inputs(folder.parent).get(name, ("", ""))
        image = {"file_name": place, "digest": digest} if place else {}
    if "digest" not in image:
        return None
    if re.search(r"_(frame|page)\d{6}$", file.stem) and file.stem not in image["file_name"]:
        raise BadValue(
            f"it is of a frame or a page of {image['file_name']}, which is not an image file.\n"
            "To train on those, predict with: --format yolo"
        )
    record: DatasetDict = {"image_id": 0}
    locate_photos(folder, [record], [{**image, "id": 0}])
    return Path(record["file_name"])


def _placed(
    features: Features, photo: Path | None, images: _Images, label_files: int, report: Report
) -> Iterator[tuple[Path, Features]]:
    """Each image that a file labels, with its outlines in that image's pixels."""
    if image := photo or images.named_as(features.file):
        yield image, in_pixels(features, image, image_size(image), georeference_of(image))
        return
    if label_files > 1 and not any(each.name for each in features.outlines):
        # A GIS keeps each class as a layer, such as trees.geojson beside cars.geojson.
        named = [each._replace(name=features.file.stem) for each in features.outlines]
        features = replace(features, outlines=named)
        report.note("label files whose name is taken for their class", features.file.name)
    if len(images.files) == 1 and (label_files == 1 or georeference_of(images.files[0])):
        [image] = images.files
        report.note("label files taken to be of the only image", features.file.name)
        yield image, in_pixels(features, image, image_size(image), georeference_of(image))
    elif maps := {each: place for each in images.files if (place := georeference_of(each))}:
        yield from _on_maps(features, maps, report)
    else:
        raise BadValue(
            f"it has no image of the same name under {images.folder}. Restore that, or name the "
            "folder of the images: LABELS::IMAGE_FOLDER"
        )


def _on_maps(
    features: Features, maps: dict[Path, Georeference], report: Report
) -> Iterator[tuple[Path, Features]]:
    """Shares out one file's outlines among the georeferenced images that they lie on."""
    first, points = next(iter(maps.values())), features.points()
    if not len(points):
        return
    crs = next(iter(systems_of(features, points, first).values()))
    features = features.with_points(first.to_lon_lat(first.to_pixels(points, crs)))
    boxes, is_placed = features.boxes(), np.zeros(len(features.outlines), bool)
    for image, place in maps.items():
        corners = place.to_lon_lat(np.multiply([(0, 0), (1, 0), (0, 1), (1, 1)], image_size(image)))
        overlaps = ((boxes[:, 0] < corners.max(axis=0)) & (boxes[:, 1] > corners.min(axis=0))).all(
            1
        )
        if overlaps.any():
            own = replace(features, outlines=[features.outlines[i] for i in overlaps.nonzero()[0]])
            yield image, replace(own.with_points(place.to_pixels(own.points())), dropped=[])
        else:  # nothing says that anyone has looked at it
            report.unused_files[str(image)] = "georeferenced images on which no outline lies"
        is_placed |= overlaps
    if not is_placed.any():
        raise BadValue(f"it has no image of its name, and no outline lies on {some_of(maps)}")
    for shapes in features.dropped + ["outlines on no image"] * int((~is_placed).sum()):
        report.note(f"{shapes}, dropped", features.file.name)


def _record(image: Path, layers: Sequence[Features], report: Report) -> DatasetDict:
    width, height = image_size(image)
    record: DatasetDict = {"file_name": str(image), "width": width, "height": height}
    record["annotations"] = []
    for layer in layers:
        for shapes in layer.dropped:
            note_dropped(record, shapes, report)
        for name, parts, is_oriented_box in layer.outlines:
            clipped = [clip_polygon(part, width, height).round(3).ravel() for part in parts]
            if not (inside := [part.tolist() for part in clipped if len(part) >= 6]):
                note_dropped(record, "outlines outside the image, or of under 3 points", report)
            elif name == _QUPATH_IGNORE:
                record.setdefault(IGNORED_REGIONS, []).append(polygon_fields(*inside))
                report.note(f"objects of {name!r}, read as regions to ignore", image.name)
            elif is_oriented_box:  # clipping its corners would make it another box
                box = quadrilateral_fields(parts[0].ravel().tolist())
                record["annotations"].append({"category": name, **box})
            else:
                record["annotations"].append({"category": name, **polygon_fields(*inside)})
    return record
