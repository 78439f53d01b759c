"""COCO JSON, as COCO, Roboflow, CVAT and Label Studio write it, to and from dataset dicts."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...runtime.errors import UserError
from ...runtime.files import StrPath, write_text
from ...runtime.wording import some_of
from ...structures import BoxMode
from ...structures.fields import KEYPOINT_SHIFT, MASK_SCORE
from ...utils.catalog import DatasetDict, MetadataCatalog
from ..annotations.classes import NAMELESS
from ..annotations.cleaner import BadValue, Faults, Report, id_key, reading, to_numbers
from ..annotations.dataset import IGNORED_REGIONS, UNLABELLED_CLASSES, CleanDataset
from ..annotations.reader import WHOLE, DatasetReader, RawDataset
from ..annotations.sources import is_blank, subfolders
from ..annotations.splits import may_be_a_split, one_for_each_split, split_called, split_named_in
from ..annotations.store import load_dataset
from ..keypoints import keypoint_metadata
from ..progress import with_progress
from .files import (
    LABEL_FOLDERS,
    MOST_FILES_TRIED,
    files_in,
    holds_a_list,
    is_geojson,
    mentions,
    parent_of,
    read_json,
)
from .image_finder import ImageFinder
from .label_studio import is_label_studio_file
from .objects import (
    WITH_NO_CLASS,
    note_dropped,
    note_skeletons,
    oriented_fields,
    turned_about_centre,
)
from .predicted import is_predicted, locate_photos
from .register import register_coco_instances
from .sem_seg import load_sem_seg
from .via import VIA_KEYS

__all__ = [
    "convert_to_coco_dict",
    "convert_to_coco_json",
    "load_coco_json",
    "load_sem_seg",
    "register_coco_instances",
]

OBJECT_KEYS = ("bbox", "rbox", "segmentation", "area", "iscrowd")
UNLABELLED_IDS = "unlabelled_category_ids"  # of an image, in a file that d2lite wrote

# Files with these names lie beside instances_*.json, and label the same images for other tasks.
_OTHER_TASKS = ("person_keypoints_", "captions_", "panoptic_", "stuff_", "image_info_", "labels_")
_LONGEST_LIST_OF_CLASSES = 2**17  # bytes. A larger file with "categories" holds labels too.


def load_coco_json(
    json_file: StrPath,
    image_root: StrPath,
    dataset_name: str | None = None,
    extra_annotation_keys: Sequence[str] | None = None,
) -> list[DatasetDict]:
    """Returns a COCO file's dataset dicts. They are cleaned when a loader or evaluator uses them.

    Args:
        json_file: the COCO file.
        image_root: the folder that its file names are relative to.
        dataset_name: if given, classes are numbered from 0 and put in this dataset's metadata.
            Otherwise objects keep the file's own category ids.
        extra_annotation_keys: further keys to copy from each annotation.
    """
    raw = CocoReader(extra_annotation_keys or ()).read(Path(json_file), Path(image_root))
    if dataset_name is None:
        for each in (each for record in raw.records for each in record["annotations"]):
            each["category_id"] = raw.category_ids[each["category_id"]]
    else:
        ids = {own: index for index, own in enumerate(raw.category_ids)}
        facts = {"thing_classes": list(raw.classes), "thing_dataset_id_to_contiguous_id": ids}
        MetadataCatalog.get(dataset_name).set(**facts, **raw.metadata)
    return list(raw.records)


def to_coco_object(each: dict[str, Any]) -> dict[str, Any]:
    """Returns an object's fields as COCO writes them, without its ids."""
    fields = {key: each[key] for key in OBJECT_KEYS if key in each}
    fields["bbox"] = BoxMode.convert(each["bbox"], each["bbox_mode"], BoxMode.XYWH_ABS)
    if "keypoints" in each:
        points = to_numbers(each["keypoints"], "keypoints").reshape(-1, 3)
        fields["keypoints"] = ((points - KEYPOINT_SHIFT) * (points[:, 2:] > 0)).ravel().tolist()
        fields["num_keypoints"] = int((points[:, 2] > 0).sum())
    return fields


def to_coco(dataset: CleanDataset) -> dict[str, Any]:
    """Returns the contents of a COCO file."""
    images, annotations = [], []
    for record in dataset.records:
        sizes = {key: record.get(key) for key in ("file_name", "width", "height")}
        images.append({"id": record["image_id"], **sizes})
        for each in record.get("annotations") or ():
            ids = {
                "image_id": record["image_id"],
                "category_id": dataset.category_ids[each["category_id"]],
            }
            annotations.append({**ids, **to_coco_object(each)})
    return {
        "info": {},
        "images": images,
        "annotations": [{"id": number, **each} for number, each in enumerate(annotations, 1)],
        "categories": [{"id": i, "name": n} for i, n in zip(dataset.category_ids, dataset.classes)],
    }


def convert_to_coco_dict(dataset_name: str) -> dict[str, Any]:
    """Returns any dataset, cleaned, as the contents of a COCO file.

    Args:
        dataset_name: a registered name, or a path.
    """
    return to_coco(load_dataset(dataset_name))


def convert_to_coco_json(
    dataset_name: str, output_file: StrPath, allow_cached: bool = True
) -> None:
    """Writes any dataset, cleaned, as a COCO file.

    Args:
        dataset_name: a registered name, or a path.
        output_file: the file to write.
        allow_cached: whether a file that is there already is kept. If false, it is replaced.
    """
    if not (allow_cached and Path(output_file).exists()):
        write_text(output_file, json.dumps(convert_to_coco_dict(dataset_name)))


class CocoReader(DatasetReader):
    """Reads a COCO file, and copies `extra_keys` from each annotation. A location is its path."""

    def __init__(self, extra_keys: Sequence[str] = ()) -> None:
        self._keys = (*OBJECT_KEYS, MASK_SCORE, *extra_keys)

    def find(self, path: Path) -> dict[str, Any]:
        if path.is_file():
            is_other = mentions(path, *VIA_KEYS, "shapes") or is_label_studio_file(path)
            is_other = is_other or is_geojson(path)
            return {WHOLE: path} if files_in(path, ".json") and not is_other else {}
        files = coco_files_in(path)
        if any(file.name.startswith("instances_") for file in files):
            files = [file for file in files if not file.name.startswith(_OTHER_TASKS)]
        return one_for_each_split(files, "COCO files")

    def read(self, location: Path, image_root: Path | None) -> RawDataset:
        content, report = read_json(location, self.read_options.encoding), Report()
        if not content:
            raise UserError(f"{location} is empty: it lists no image. Export the labels again.")
        if not isinstance(content, dict) or not isinstance(content.get("images"), list):
            held = "a list, as detection results do"
            if not isinstance(content, list):
                held = f"the keys {some_of(content)}" if isinstance(content, dict) else "one value"
            raise UserError(
                f'{location} has no list of "images", as COCO labels do: it holds {held}.'
            )
        report.label_files.add(str(location))
        objects = content.get("annotations") or []
        with reading(location, "categories"):
            categories = sorted_categories(content.get("categories") or [])
        with reading(location, "annotations"):
            if objects and not categories and not any(map(_has_class, objects)):
                categories = [{"id": 1, "name": NAMELESS}]
                objects = [{**each, "category_id": 1} for each in objects]
        with reading(location, "categories"):
            names = [str(each.get("name") or each["id"]).strip() for each in categories]
            parents = _parents(categories, names)
            metadata = _keypoint_metadata(categories)
        note_skeletons(metadata, location, report)
        with reading(location, "annotations"), Faults() as faults:
            records = images_in(location, content["images"], faults)
            self._add_objects(location, objects, records, categories, report, faults)
        with reading(location, "images"):
            _add_gaps(records, content["images"], categories, report)
        if image_root is None and is_predicted(content):
            locate_photos(location, records, content["images"])
        else:
            find_images(records, location, image_root, report)
        ids = [each["id"] for each in categories]
        return RawDataset(str(location), records, names, ids, parents, metadata, report)

    def _add_objects(
        self,
        path: Path,
        given: list[Any],
        records: list[DatasetDict],
        categories: list[Any],
        report: Report,
        faults: Faults,
    ) -> None:
        """The loop runs a million times for COCO, so what is rare is left to other functions."""
        record_of = _ById((id_key(each["image_id"]), each) for each in records)
        index_of = _ById((id_key(each["id"]), index) for index, each in enumerate(categories))
        keys, mode = self._keys, BoxMode.XYWH_ABS
        for position, annotation in enumerate(with_progress(given, f"Reading {path.name}")):
            try:
                record = record_of[annotation["image_id"]]
                if record is None:
                    example = f"image_id {annotation['image_id']}"
                    report.note("objects of images that the file does not list, dropped", example)
                    continue
                index = index_of[annotation.get("category_id")]
                if index is None:
                    _require_no_class(annotation, categories)
                    note_dropped(record, WITH_NO_CLASS, report)
                    continue
                each = {key: annotation[key] for key in keys if key in annotation}
                each["category_id"], each["bbox_mode"] = index, mode
                if annotation.get("keypoints"):
                    each["keypoints"] = _keypoints(annotation["keypoints"], categories[index])
                if type(box := each.get("bbox")) is list and len(box) == 5:
                    each["bbox_mode"] = BoxMode.XYWHA_ABS  # as Detectron2 writes an oriented box
                elif "attributes" in annotation:
                    _apply_rotation(each, annotation["attributes"])
                record["annotations"].append(each)
            except Exception:
                with faults.of(path, f"annotations[{position}]"):
                    raise


def _add_gaps(
    records: list[DatasetDict], images: list[Any], categories: list[Any], report: Report
) -> None:
    """Reads what `d2lite convert` says of partly labelled images, in keys that COCO lacks."""
    partial = [each for each in images if UNLABELLED_IDS in each or IGNORED_REGIONS in each]
    record_of = {id_key(each["image_id"]): each for each in records if partial}
    index_of = {id_key(each["id"]): index for index, each in enumerate(categories)}
    for image in partial:
        record, name = record_of[id_key(image["id"])], image["file_name"]
        if ids := image.get(UNLABELLED_IDS):
            record[UNLABELLED_CLASSES] = sorted(index_of[id_key(each)] for each in ids)
            report.note("images that say nothing about some classes", name)
        for each in image.get(IGNORED_REGIONS) or ():
            box = to_numbers(each["bbox"], "bbox").reshape(4).tolist()
            region = {**each, "bbox": box, "bbox_mode": BoxMode.XYWH_ABS}
            record.setdefault(IGNORED_REGIONS, []).append(region)
            report.note("regions to ignore", name)


def _has_class(annotation: dict[str, Any]) -> bool:
    return annotation.get("category_id") not in (None, "")


def _require_no_class(annotation: dict[str, Any], categories: list[Any]) -> None:
    """An id that is not listed may be any class, as when all the ids are off by one."""
    if _has_class(annotation):
        ids = some_of(category["id"] for category in categories) or "of none"
        raise BadValue(
            f'its category_id is {annotation["category_id"]}, but "categories" has the ids {ids}'
        )


class _ById(dict[Any, Any]):
    """A table in which 1, 1.0, "1" and "001" are one id, and an unknown id gives None."""

    def __missing__(self, written: Any) -> Any:
        self[written] = self.get(id_key(written))
        return self[written]


def coco_files_in(path: Path) -> list[Path]:
    """Returns the COCO files in a folder, and in its folder of labels."""
    folders = [path, *(f for f in subfolders(path) if f.name.lower() in LABEL_FOLDERS)]
    files = [file for folder in folders for file in files_in(folder, ".json")][:MOST_FILES_TRIED]
    return [file for file in files if _is_coco(file) and not is_label_studio_file(file)]


def find_images(
    records: list[DatasetDict], path: Path, image_root: Path | None, report: Report
) -> None:
    """Replaces each record's file name, as a COCO file writes it, with the image's path."""
    split = split_named_in(path.stem) or split_called(path.parent.name)
    ImageFinder([image_root] if image_root else _likely_roots(path), report, split).find_in(records)


def _is_coco(file: Path) -> bool:
    if is_blank(file):  # passing over what a failed export left would lose a whole split
        return may_be_a_split(file.stem) or "coco" in file.name
    if holds_a_list(file):
        return False
    is_large = file.stat().st_size > _LONGEST_LIST_OF_CLASSES
    return mentions(file, "images", "annotations") or (is_large and mentions(file, "categories"))


def images_in(path: Path, images: list[Any], faults: Faults) -> list[DatasetDict]:
    """Returns a dataset dict for each image, in the order of the ids, with its name as written."""
    records: dict[str, DatasetDict] = {}
    for position, image in enumerate(images):
        with faults.of(path, f"images[{position}]"):
            record = {
                "file_name": str(image["file_name"]),
                "height": image.get("height"),
                "width": image.get("width"),
                "image_id": image["id"],
                "annotations": [],
            }
            first = records.setdefault(id_key(_usable_id(image["id"])), record)
            if first["file_name"] != record["file_name"]:
                both = f"{first['file_name']} and {record['file_name']}"
                raise BadValue(f"{both} both have the id {image['id']}. Give each its own")
    return [records[key] for key in sorted(records, key=_id_order)]


def _keypoints(given: Any, category: dict[str, Any]) -> list[float]:
    """Flat x, y, visibility triples. Some tools leave out the visibility."""
    values, count = to_numbers(given, "keypoints").ravel(), len(category.get("keypoints") or ())
    if values.size == 2 * count:
        pairs = values.reshape(-1, 2).tolist()
        values = to_numbers([(x, y, 2 if x > 0 or y > 0 else 0) for x, y in pairs], "keypoints")
    elif values.size % 3:
        raise BadValue(f"its keypoints are {values.size} numbers, not x, y, visibility triples")
    return (values.reshape(-1, 3) + KEYPOINT_SHIFT).ravel().tolist()


def _apply_rotation(each: dict[str, Any], attributes: Any) -> None:
    """CVAT writes a rotated box as it was before it was turned clockwise about its centre."""
    degrees = float(attributes.get("rotation") or 0) if isinstance(attributes, dict) else 0
    if not degrees or each.get("segmentation") or not each.get("bbox"):
        return
    x, y, width, height = to_numbers(each["bbox"], "bbox").tolist()
    fields = oriented_fields(turned_about_centre((x, y, x + width, y + height), degrees))
    each["bbox"] = BoxMode.convert(fields["bbox"], BoxMode.XYXY_ABS, BoxMode.XYWH_ABS)
    each["rbox"] = fields["rbox"]
    each.pop("area", None)


def _usable_id(value: Any) -> Any:
    if not isinstance(value, int | float | str):
        raise BadValue(f"the id {value!r:.40} is neither a number nor text")
    return value


def _id_order(key: str) -> tuple[bool, int, str]:
    """Numbers in their own order, then other ids."""
    return not key.isdecimal(), len(key) * key.isdecimal(), key


def sorted_categories(categories: list[Any]) -> list[Any]:
    """Returns a COCO file's categories in the order of their ids, each once."""
    by_id: dict[str, Any] = {}
    for each in categories:
        first = by_id.setdefault(id_key(_usable_id(each["id"])), each)
        if first.get("name") != each.get("name"):
            raise BadValue(
                f"{first.get('name')} and {each.get('name')} both have the id {each['id']}"
            )
    return [by_id[key] for key in sorted(by_id, key=_id_order)]


def _parents(categories: list[Any], names: list[str]) -> set[str]:
    """The names given as a supercategory, but not by the only category of that name."""
    parents = (str(each.get("supercategory")) for each in categories)
    return {
        parent for parent, name in zip(parents, names) if parent != name or names.count(name) > 1
    }


def _keypoint_metadata(categories: list[Any]) -> dict[str, Any]:
    posed = [each for each in categories if each.get("keypoints")]
    if not posed:
        return {}
    skeletons, pairs = (
        [list(map(str, each["keypoints"])) for each in posed],
        posed[0].get("skeleton"),
    )
    count = len(skeletons[0])
    bones = [(a - 1, b - 1) for a, b in pairs or () if 0 < min(a, b) <= max(a, b) <= count]
    return keypoint_metadata(skeletons, bones)


def _likely_roots(path: Path) -> list[Path]:
    """train/ beside train.json, val2017/ beside annotations/, images/, or the file's own folder."""
    base = path.parent
    if base.resolve().name.lower() in LABEL_FOLDERS:
        base = parent_of(base)
    part = path.stem.rpartition("_")[2]
    guesses = (base / path.stem, base / part, base / "images" / part, base / "images")
    return [*(guess for guess in guesses if guess.is_dir()), base]
