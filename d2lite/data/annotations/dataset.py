"""A dataset after cleaning, and how its classes are renumbered to match a model's."""

import hashlib
import marshal
import os
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from ...runtime.errors import UserError
from ...runtime.wording import count_of
from ...structures import BoxMode
from ...structures.ignored_regions import IGNORED_REGIONS, UNLABELLED_CLASSES
from ...structures.oriented import RBOX, is_tilted
from ...utils.catalog import DatasetDict
from ..common import DatasetFromList
from ..identity import file_digests
from ..progress import with_progress
from .classes import NAMELESS, grouping_classes, ids_in_order, match_classes
from .cleaner import HAS_DROPPED_SHAPES, Cleaner, Report
from .cleaner.objects import is_quadrilateral
from .reader import RawDataset

# This version of marshal's format writes equal values as equal bytes, in every Python.
_MARSHAL_VERSION = 2
_DIGITS = 12


class ImageFacts(NamedTuple):
    """What start-up needs to know about an image, kept so that no record is unpacked for it.

    Args:
        file_name: the image's path, or an empty text if the record has none.
        width: its width in pixels.
        height: its height in pixels.
        objects: its number of objects, without crowds. None if the record has no "annotations".
        keypoints: its number of labelled keypoints.
        is_background: whether its labels say that it holds no object.
    """

    file_name: str
    width: int
    height: int
    objects: int | None
    keypoints: int
    is_background: bool = False


@dataclass
class DatasetStatistics:
    """Facts about cleaned labels, which `counting` fills in.

    Attributes:
        images: the facts about each image, in order.
        objects_by_class: the number of objects for each class index, crowds included.
        crowds: the number of objects that are marked as crowds.
        partly_labelled: the number of images that say nothing about some class.
        with_mask: the number of objects that have a mask.
        tilted: the number of objects whose oriented box is not upright.
        quadrilaterals: the number of oriented boxes whose mask is only their four corners.
        keypoint_counts: the different numbers of keypoints that objects have.
        empty_images: the number of images with no object.
        most_in_an_image: the largest number of objects in one image.
        fingerprint: a hash of each image's file name and size, and of each object's class name,
            box, area, mask, keypoints and crowd flag. It does not depend on where the files lie,
            on ids, or on the order of images, objects and classes.
        ordered_fingerprint: the same, but it also depends on the order of the images.
    """

    images: list[ImageFacts] = field(default_factory=list, repr=False)
    objects_by_class: Counter[int] = field(default_factory=Counter)
    crowds: int = 0
    partly_labelled: int = 0
    with_mask: int = 0
    tilted: int = 0
    quadrilaterals: int = 0
    keypoint_counts: set[int] = field(default_factory=set)
    empty_images: int = 0
    most_in_an_image: int = 0
    fingerprint: str = ""
    ordered_fingerprint: str = ""
    _hashes: list[bytes] = field(default_factory=list, repr=False)  # of each image's labels

    @property
    def objects(self) -> int:
        """The number of objects, crowds included."""
        return sum(self.objects_by_class.values())

    def counting(
        self, records: Iterable[DatasetDict], classes: Sequence[str]
    ) -> Iterator[DatasetDict]:
        """Yields the records, and counts each on its way."""
        names, hashes = dict(enumerate(classes)), self._hashes
        for record in records:
            objects = record.get("annotations") or []
            self._count(record, objects)
            labels = [_labels_of(each, names) for each in objects]
            hashes.append(_image_digest(record, labels + _gaps_of(record, names)))
            yield record
        self.fingerprint = self.fingerprint_of(range(len(hashes)))
        self.ordered_fingerprint = hashlib.sha256(b"".join(hashes)).hexdigest()[:_DIGITS]

    def fingerprint_of(self, positions: Iterable[int]) -> str:
        """Returns the fingerprint that a set of only these images would have."""
        hashes = sorted(self._hashes[each] for each in positions)
        return hashlib.sha256(b"".join(hashes)).hexdigest()[:_DIGITS]

    def _count(self, record: DatasetDict, objects: list[dict[str, Any]]) -> None:
        crowds = keypoints = 0
        for each in objects:
            self.objects_by_class[each["category_id"]] += 1
            self.with_mask += "segmentation" in each
            crowds += each["iscrowd"]
            if RBOX in each:
                self.tilted += is_tilted(each[RBOX][4])
                self.quadrilaterals += is_quadrilateral(each.get("segmentation"))
            if "keypoints" in each:
                self.keypoint_counts.add(len(each["keypoints"]) // 3)
                keypoints += sum(visibility > 0 for visibility in each["keypoints"][2::3])
        self.crowds += crowds
        self.partly_labelled += bool(record.get(UNLABELLED_CLASSES))
        self.empty_images += not objects
        self.most_in_an_image = max(self.most_in_an_image, len(objects))
        plain = len(objects) - crowds if "annotations" in record else None
        name = str(record.get("file_name", ""))
        is_background = plain == 0 and not objects and not record.get(HAS_DROPPED_SHAPES)
        size = record["width"], record["height"]
        self.images.append(ImageFacts(name, *size, plain, keypoints, is_background))


def _labels_of(each: dict[str, Any], names: dict[int, str]) -> bytes:
    labels = (
        names.get(each["category_id"], each["category_id"]),
        each["bbox"],
        each["bbox_mode"] is BoxMode.XYWH_ABS,
        each["area"],
        each["iscrowd"],
        each.get("segmentation") or _tilted_box_of(each),
        each.get("keypoints"),
    )
    return marshal.dumps(labels, _MARSHAL_VERSION)


def _tilted_box_of(each: dict[str, Any]) -> Any:
    """The upright box and the area do not tell an oriented box from its mirror image."""
    return each[RBOX] if RBOX in each and is_tilted(each[RBOX][4]) else None


def _gaps_of(record: DatasetDict, names: dict[int, str]) -> list[bytes]:
    regions = [(each["bbox"], each.get("segmentation")) for each in record.get(IGNORED_REGIONS, ())]
    classes = [names.get(index, index) for index in record.get(UNLABELLED_CLASSES, ())]
    return [marshal.dumps(each, _MARSHAL_VERSION) for each in (*regions, *classes)]


def _image_digest(record: DatasetDict, labels: list[bytes]) -> bytes:
    name = os.path.basename(str(record.get("file_name")))
    header = ascii((name, record["width"], record["height"])).encode()
    return hashlib.sha256(b"".join([header, *sorted(labels)])).digest()


@dataclass(frozen=True)
class CleanDataset:
    """The cleaned labels of one dataset, which training and evaluation both use.

    Args:
        name: the registered name or the path that the dataset was asked for by.
        records: its dataset dicts. Each access gives a fresh copy.
        classes: the name of each `category_id` in the records.
        category_ids: the id that the user's own files give each of those classes.
        placeholders: the indices of classes that hold no object, and only stand for a parent
            category or for the background.
        stats: counts of the labels, and their fingerprint.
        report: what the reader and the cleaner changed.
        metadata: what the files say about the whole set, such as the names of keypoints.
        is_from_files: whether a reader read it, as opposed to a function of the user's.
        has_class_names: false if `classes` are only the numbers "0", "1" and so on.
    """

    name: str
    records: DatasetFromList
    classes: tuple[str, ...]
    category_ids: tuple[Any, ...]
    placeholders: tuple[int, ...]
    stats: DatasetStatistics
    report: Report
    metadata: dict[str, Any]
    is_from_files: bool
    has_class_names: bool = True

    @cached_property
    def digests(self) -> tuple[str, ...]:
        """The `file_digest` of each record's image, or "" where there is no file to read."""
        return tuple(file_digests(image.file_name for image in self.stats.images))

    def without_images(self, digests: Container[str]) -> "CleanDataset":
        """Returns the dataset less the images with these digests. It may be left with none."""
        kept = [index for index, own in enumerate(self.digests) if not own or own not in digests]
        return self if len(kept) == len(self.records) else self.subset(kept)

    def subset(self, kept: Iterable[int]) -> "CleanDataset":
        """Returns the dataset with only the images at these positions."""
        return self.with_records(self.records[index] for index in kept)

    def with_records(
        self, records: Iterable[DatasetDict], classes: tuple[str, ...] | None = None
    ) -> "CleanDataset":
        """Returns the dataset with other cleaned records, which may index other `classes`."""
        stats, classes = DatasetStatistics(), self.classes if classes is None else classes
        packed = DatasetFromList(stats.counting(records, classes))
        return replace(self, records=packed, classes=classes, stats=stats)

    def describe_size(self) -> str:
        """Returns a text such as "61 images, 255 objects"."""
        images = count_of(len(self.records), "image")
        return f"{images}, {count_of(self.stats.objects, 'object')}"

    def summary(self) -> dict[str, Any]:
        """Returns the fingerprint and the counts as plain values, which can be saved as JSON."""
        by_name: Counter[str] = Counter()
        for index, count in sorted(self.stats.objects_by_class.items()):
            by_name[self.classes[index]] += count
        return {
            "fingerprint": self.stats.fingerprint,
            "images": len(self.records),
            "objects": self.stats.objects,
            "objects_by_class": dict(by_name),
        }

    def real_classes(self) -> tuple[str, ...]:
        """Returns the classes without the placeholders."""
        return tuple(name for i, name in enumerate(self.classes) if i not in self.placeholders)

    def with_classes(self, wanted: Sequence[str]) -> "CleanDataset":
        """Returns the dataset with its classes numbered as in `wanted`, matched by name."""
        wanted, counts = tuple(wanted), self.stats.objects_by_class
        if wanted == self.classes:
            return self
        mapping = match_classes(self.name, self.names_to_match(wanted), wanted, counts)
        records = self.records
        if self.stats.partly_labelled or any(mapping[index] != index for index in counts):
            records = DatasetFromList(_renumbered(record, mapping) for record in records)
        new_counts: Counter[int] = Counter()
        for index, count in counts.items():
            new_counts[mapping[index]] += count
        return replace(
            self,
            records=records,
            classes=wanted,
            category_ids=ids_in_order(self.category_ids, mapping, wanted, counts),
            placeholders=(),
            stats=replace(self.stats, objects_by_class=new_counts),
        )

    def category_ids_for(self, wanted: Sequence[str]) -> tuple[Any, ...]:
        """Returns the user's own id for each of some classes, without renumbering the records."""
        own = self.names_to_match(wanted)
        mapping = match_classes(self.name, own, wanted, required=())
        return ids_in_order(self.category_ids, mapping, wanted, self.stats.objects_by_class)

    def names_to_match(self, wanted: Sequence[str]) -> tuple[str, ...]:
        """The dataset's names, or those of `wanted` by position if one side has no names."""
        wanted = tuple(wanted)
        is_one_nameless_class = self.classes == (NAMELESS,) and len(wanted) == 1
        only_numbers_wanted = wanted == tuple(map(str, range(len(wanted))))
        if is_one_nameless_class or only_numbers_wanted or not self.has_class_names:
            return wanted[: len(self.classes)] + self.classes[len(wanted) :]
        return self.classes


def clean_dataset(
    name: str, raw: RawDataset, crowd_as_objects: bool, is_from_files: bool
) -> CleanDataset:
    """Passes what a reader or a function returned through the cleaner."""
    stats, cleaner = DatasetStatistics(), Cleaner(raw.source, raw.report, crowd_as_objects)
    cleaned = cleaner.clean(with_progress(raw.records, f"Cleaning {name}"))
    records = DatasetFromList(stats.counting(cleaned, list(map(str, raw.classes))))
    if len(records) == 0:
        raise UserError(f"{raw.source} is empty: it has no images.")
    needed = max(stats.objects_by_class, default=-1) + 1
    classes = tuple(raw.classes or map(str, range(needed)))
    if needed > len(classes):
        raise UserError(
            f"{raw.source} has objects with category_id {needed - 1}, but {len(classes)} classes.\n"
            f"In dataset dicts, classes are numbered from 0 to {len(classes) - 1}."
        )
    unused = grouping_classes(classes, raw.parents, stats.objects_by_class) if is_from_files else ()
    return CleanDataset(
        name,
        records,
        classes,
        category_ids=tuple(raw.category_ids or range(len(classes))),
        placeholders=tuple(unused),
        stats=stats,
        report=raw.report,
        metadata=raw.metadata,
        is_from_files=is_from_files,
        has_class_names=bool(raw.classes),
    )


def _renumbered(record: DatasetDict, mapping: dict[int, int]) -> DatasetDict:
    for each in record.get("annotations") or ():
        each["category_id"] = mapping[each["category_id"]]
    if unlabelled := record.get(UNLABELLED_CLASSES):
        record[UNLABELLED_CLASSES] = sorted(mapping[i] for i in unlabelled if i in mapping)
    return record
