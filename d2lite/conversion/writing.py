"""Writes labelled images as a dataset, with the file contents that `d2lite predict` writes."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from ..data.annotations.cleaner import HAS_DROPPED_SHAPES, Report
from ..data.annotations.cleaner.objects import is_quadrilateral
from ..data.annotations.dataset import IGNORED_REGIONS, UNLABELLED_CLASSES, CleanDataset
from ..data.datasets.coco import UNLABELLED_IDS, to_coco_object
from ..data.datasets.dota import CLASS_LIST
from ..data.datasets.labelme import BACKGROUND, IGNORE, MODELS_MASK
from ..data.images.copying import shareable_copy
from ..data.progress import with_progress
from ..inference.formats.base import write_json_lists
from ..inference.formats.dota import dota_file
from ..inference.formats.polygons import data_yaml, labelme_file, yolo_file, yolo_label_name
from ..inference.formats.tables import coco_categories
from ..runtime.output_folder import OutputFolder
from ..runtime.paths import PathManager
from ..structures.fields import MASK_SCORE, CocoObject
from ..structures.oriented import rbox_of
from ..utils.catalog import DatasetDict
from .naming import unique_stems

PROPOSALS = "proposals"  # in a record: a model's guesses, which stay background until relabelled

_KEPT_KEYS = ("category_id", "rbox", "description", MASK_SCORE)
_CLASS_MAPS = ("sem_seg_file_name", "pan_seg_file_name")
_TRACED = "painted masks, traced as polygons with an IoU of 0.99 or more"


class DatasetWriter(ABC):
    """Writes each split's images and labels, and counts what its format cannot hold.

    Args:
        folder: where to write.
        splits: the datasets by the name of their split. They share one class list.
        description: a sentence about the labels, for a format that has a place for one.

    Attributes:
        lost: how often each kind of thing was left out or changed.
        written: the number of images in each split.
    """

    name: str  # as `--format` takes it
    image_folder = "images"  # which has a subfolder for each split

    def __init__(
        self, folder: OutputFolder, splits: Mapping[str, CleanDataset], description: str = ""
    ) -> None:
        self.folder, self.splits, self.description = folder, splits, description
        self.lost, self.written = Report(), dict.fromkeys(splits, 0)
        first = next(iter(splits.values()))
        self.classes, self.category_ids = list(first.classes), _rising(first.category_ids)
        self.metadata = first.metadata
        count = max((n for each in splits.values() for n in each.stats.keypoint_counts), default=0)
        names = self.metadata.get("keypoint_names") or [f"point{i}" for i in range(count)]
        self.point_names = list(names) if count else []

    def write(self) -> None:
        """Writes the whole dataset."""
        for split, dataset in self.splits.items():
            self.write_split(split, self._copied(split, dataset))
        self.finish()

    @abstractmethod
    def write_split(self, split: str, images: Iterator[tuple[str, DatasetDict]]) -> None:
        """Writes the labels of `images`: each one's path in the folder, with its record."""

    def finish(self) -> None:  # noqa: B027
        """Writes what describes all the splits."""

    def holds_labels_of(self, record: DatasetDict) -> bool:
        """Whether the format has a place for any of the image's labels."""
        return bool(record.get("annotations") or record.get(IGNORED_REGIONS))

    def _copied(self, split: str, dataset: CleanDataset) -> Iterator[tuple[str, DatasetDict]]:
        stems = unique_stems([image.file_name for image in dataset.stats.images])
        for stem, record in zip(with_progress(stems, f"Writing {split}"), dataset.records):
            if any(key in record for key in _CLASS_MAPS):
                self.note("stuff and class maps, left out", record)
            if not (self.holds_labels_of(record) or _is_background(record)):
                self.note("images with no label that fits, left out as no background", record)
                continue
            self.written[split] += 1
            name = PurePath(self.image_folder, split, stem).as_posix()
            yield copy_image(record, self.folder, name), record

    def note(self, loss: str, record: DatasetDict) -> None:
        """Counts one thing that the format cannot hold."""
        self.lost.note(loss, os.path.basename(record["file_name"]))

    def note_lost_regions(self, record: DatasetDict) -> None:
        """Counts what is lost in a format that has only objects and background."""
        self.note_unlabelled_classes(record)
        for _ in _regions_of(record):
            self.note("crowds and regions to ignore, which are now background", record)

    def note_unlabelled_classes(self, record: DatasetDict) -> None:
        """Counts an image whose missing classes would be learnt as background from these files."""
        if record.get(UNLABELLED_CLASSES):
            self.note("images that say nothing about a class, which is now background", record)


class CocoWriter(DatasetWriter):
    """annotations/instances_SPLIT.json and images/SPLIT/. Masks stay polygons or RLE."""

    name = "coco"

    def write_split(self, split: str, images: Iterator[tuple[str, DatasetDict]]) -> None:
        entries: list[dict[str, Any]] = []

        def annotations() -> Iterator[CocoObject]:
            for image_id, (name, record) in enumerate(images, 1):
                entries.append({"id": image_id, **self._image(name, record)})
                for each in map(as_label, record.get("annotations") or ()):
                    ids = {"image_id": image_id, "category_id": self._id_of(each["category_id"])}
                    yield {"segmentation": [], **each, **ids}

        rules = self.metadata.get("keypoint_connection_rules")
        with self.folder.writing(f"annotations/instances_{split}.json") as file:
            write_json_lists(
                file,
                info={"description": self.description or "Written by d2lite convert"},
                categories=coco_categories(
                    self.category_ids, self.classes, self.point_names, rules
                ),
                annotations=({"id": n, **each} for n, each in enumerate(annotations(), 1)),
                images=entries,  # which the annotations have filled in by now
            )

    def _id_of(self, index: int) -> Any:
        return self.category_ids[index]

    def _image(self, name: str, record: DatasetDict) -> dict[str, Any]:
        image = {"file_name": PurePath(name).name} | {k: record[k] for k in ("width", "height")}
        if regions := record.get(IGNORED_REGIONS):
            image[IGNORED_REGIONS] = list(map(as_label, regions))
            self.note("images with regions to ignore, in a key that only d2lite reads", record)
        if classes := record.get(UNLABELLED_CLASSES):
            image[UNLABELLED_IDS] = list(map(self._id_of, classes))
            self.note("images with unlabelled classes, in a key that only d2lite reads", record)
        return image


class YoloWriter(DatasetWriter):
    """data.yaml, images/SPLIT/ and labels/SPLIT/. All rows are of one kind, such as polygons."""

    name = "yolo"

    def holds_labels_of(self, record: DatasetDict) -> bool:
        return any(not each["iscrowd"] for each in record.get("annotations") or ())

    def write_split(self, split: str, images: Iterator[tuple[str, DatasetDict]]) -> None:
        stats = [each.stats for each in self.splits.values()]
        has_masks = any(each.with_mask > each.quadrilaterals for each in stats)
        is_oriented = any(each.tilted for each in stats)
        for name, record in images:
            self.note_lost_regions(record)
            rows = [self._row(each, has_masks, is_oriented, record) for each in _objects_of(record)]
            with self.folder.writing(yolo_label_name(name)) as file:
                file.write(yolo_file(rows, (record["width"], record["height"])))

    def _row(
        self, each: CocoObject, has_masks: bool, is_oriented: bool, record: DatasetDict
    ) -> CocoObject:
        if is_oriented and not (has_masks or self.point_names):
            return {**each, "rbox": rbox_of(each)}
        if "rbox" in each and is_oriented:
            self.note("oriented boxes, which rows of polygons or poses do not mark as such", record)
        elif "rbox" in each:
            del each["rbox"]  # it is upright, as the other rows are
        if self.point_names:
            if "segmentation" in each:
                self.note("masks, left out since the rows are poses", record)
            points = each.get("keypoints", [])
            return {**each, "keypoints": points + [0] * (3 * len(self.point_names) - len(points))}
        if has_a_models_mask(each):
            self.note("a model's masks, marked only in a comment, which is not read back", record)
        mask = each.get("segmentation")
        if has_masks and mask is None:
            self.note("boxes with no mask, written as polygons of four corners", record)
            return {**each, "segmentation": []}
        if isinstance(mask, dict):
            self.note(_TRACED, record)
        elif mask and len(mask) > 1:
            self.note("masks in several parts, joined by lines of no width", record)
        return each

    def finish(self) -> None:
        folders = {split: f"{self.image_folder}/{split}" for split in self.splits}
        only = next(iter(folders.values()))  # Ultralytics needs both keys
        folders = {"train": only, "val": only} | folders
        pairs = self.metadata.get("keypoint_flip_map")
        text = data_yaml(folders, self.classes, self.point_names, pairs)
        comment = "".join(f"# {line}\n" for line in self.description.splitlines())
        self.folder.write_text("data.yaml", comment + text)


class LabelmeWriter(DatasetWriter):
    """labels.txt, and SPLIT/ with a JSON file beside each image."""

    name, image_folder = "labelme", ""

    def write_split(self, split: str, images: Iterator[tuple[str, DatasetDict]]) -> None:
        for name, record in images:
            self.note_unlabelled_classes(record)
            for each in record.get("annotations") or ():
                if each["iscrowd"]:
                    self.note(f"crowds, written as {IGNORE}, which has no class", record)
                if isinstance(each.get("segmentation"), dict):
                    self.note(_TRACED, record)
                mask = each.get("segmentation")
                if "rbox" in each and mask and not is_quadrilateral(mask):
                    self.note("oriented boxes, left out for their objects' masks", record)
                if any(each.get("keypoints", ())[2::3]):
                    self.note("poses, written as points, which d2lite does not read back", record)
            write_labelme(record, self.folder, name, self.classes, self.point_names)

    def finish(self) -> None:
        lines = (f"{' '.join(name.split())}\n" for name in self.classes)
        self.folder.write_text("labels.txt", "".join(lines))


class DotaWriter(DatasetWriter):
    """classes.txt, images/SPLIT/ and labelTxt/SPLIT/. Each object becomes an oriented box."""

    name, holds_labels_of = "dota", YoloWriter.holds_labels_of

    def write_split(self, split: str, images: Iterator[tuple[str, DatasetDict]]) -> None:
        for name, record in images:
            self.note_lost_regions(record)
            objects = [each for each in record["annotations"] if not each["iscrowd"]]
            for each in objects:
                if "segmentation" in each and not is_quadrilateral(each["segmentation"]):
                    around = "written as the smallest rectangle around each"
                    self.note(f"masks, {'left out' if 'rbox' in each else around}", record)
                if "keypoints" in each:
                    self.note("poses, left out", record)
            with self.folder.writing(f"labelTxt/{split}/{PurePath(name).stem}.txt") as file:
                file.write(dota_file(objects, self.classes))

    def finish(self) -> None:
        lines = (f"{' '.join(name.split())}\n" for name in self.classes)
        self.folder.write_text(CLASS_LIST, "".join(lines))


WRITERS: dict[str, type[DatasetWriter]] = {
    kind.name: kind for kind in (CocoWriter, YoloWriter, LabelmeWriter, DotaWriter)
}


def copy_image(record: DatasetDict, folder: OutputFolder, stem: str) -> str:
    """Copies a record's image without its private tags. Returns `stem` with the copy's suffix."""
    size = record["width"], record["height"]
    suffix, content = shareable_copy(PathManager.get_local_path(record["file_name"]), size)
    with folder.writing(stem + suffix) as file:
        file.write(content)
    return stem + suffix


def write_labelme(
    record: DatasetDict,
    folder: OutputFolder,
    image_name: str,
    classes: Sequence[str],
    point_names: Sequence[str] = (),
) -> None:
    """Writes a cleaned record's labels beside the copy of its image, which `copy_image` named."""
    objects, size = _objects_of(record), (record["width"], record["height"])
    for index, shapes in enumerate([_regions_of(record), map(as_label, record.get(PROPOSALS, ()))]):
        objects += [{**each, "category_id": len(classes) + index} for each in shapes]
    names = [*classes, IGNORE, BACKGROUND]
    for each in filter(has_a_models_mask, objects):
        each.setdefault("description", f"{MODELS_MASK}{each[MASK_SCORE]:.3f}")
    with folder.writing(f"{os.path.splitext(image_name)[0]}.json") as file:
        file.write(labelme_file(objects, image_name, size, names, point_names))


def has_a_models_mask(each: dict[str, Any]) -> bool:
    """Whether `--masks-from-boxes` outlined an object, in this conversion or an earlier one."""
    return isinstance(each.get(MASK_SCORE), int | float)


def as_label(each: dict[str, Any]) -> CocoObject:
    """Returns a cleaned object in COCO's form, but with its class index as "category_id"."""
    return to_coco_object(each) | {key: each[key] for key in _KEPT_KEYS if key in each}


def _rising(ids: Sequence[Any]) -> Sequence[Any]:
    """The user's own ids, unless readers, which sort classes by id, would then reorder them."""
    is_disordered = all(isinstance(each, int) for each in ids) and list(ids) != sorted(ids)
    return range(1, len(ids) + 1) if is_disordered else ids


def _objects_of(record: DatasetDict) -> list[CocoObject]:
    return [as_label(each) for each in record.get("annotations") or () if not each["iscrowd"]]


def _regions_of(record: DatasetDict) -> list[CocoObject]:
    crowds = (each for each in record.get("annotations") or () if each["iscrowd"])
    return [as_label(each) for each in (*crowds, *record.get(IGNORED_REGIONS, ()))]


def _is_background(record: DatasetDict) -> bool:
    """Whether the labels say that there is nothing in the image."""
    has_more = record.get(HAS_DROPPED_SHAPES) or record.get(IGNORED_REGIONS)
    return record.get("annotations") == [] and not has_more
