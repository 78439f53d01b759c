"""Several sources as one dataset, which is named "(A + B)", "(A + B)@train" or "(A + B)@val"."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any, NamedTuple

from ...runtime.errors import UserError
from ...runtime.wording import some_of
from ...utils.catalog import MetadataCatalog
from ...utils.logger import log_first_n
from ..near_duplicates import SIMILARITY, signatures, similarities
from .classes import NAMELESS, find_class
from .cleaner import Report, id_key
from .dataset import CleanDataset
from .groups import originals_of
from .partial_labels import labelled_by_source, mark_unlabelled
from .reader import RawDataset, ReadOptions
from .sources import FileSource
from .splits import SPLIT_WORDS, SPLITS, side_of, sides_beside_splits, split_called, split_named_in

REPEATED_PHOTOS = "photos that a later source has too, used once with the later labels"
HELD_OUT_RELATIVES = "new near-duplicates or frames of held-out images, held out too"
MOVED_COPIES = "Roboflow's copies of an earlier source's photos, moved to those photos' split"

_PLUS = " + "
# What describes one source's own files or class numbers, and so not the merged set.
_OWN_METADATA = ("name", "json_file", "image_root", "published_classes", "user_classes")
_MUST_AGREE = ("keypoint_names", "stuff_classes", "ignore_label")


@dataclass(frozen=True)
class MergedSource:
    """The names of some sources, in order, and the split that is meant. None is every image."""

    members: tuple[str, ...]
    split: str | None = None

    @property
    def name(self) -> str:
        """The dataset's name, which `merged_source_named` reads back."""
        return f"({_PLUS.join(self.members)})" + (f"@{self.split}" if self.split else "")


def merged_source_named(name: str, exists: Callable[[str], object]) -> MergedSource | None:
    """Parses such a name, or "REGISTERED@SPLIT". `exists` says whether a text names one source."""
    listed, _, word = name.rpartition("@")
    if word in SPLIT_WORDS and exists(listed):
        return MergedSource((listed,), SPLIT_WORDS[word])
    listed, split = (listed, SPLIT_WORDS[word]) if word in SPLIT_WORDS else (name, None)
    if not (listed.startswith("(") and listed.endswith(")")):
        return None
    pieces, members = listed[1:-1].split(_PLUS), []
    while pieces:  # a path may have a plus of its own
        ends = range(len(pieces), 1, -1)
        end = next((end for end in ends if exists(_PLUS.join(pieces[:end]))), 1)
        members.append(_PLUS.join(pieces[:end]))
        pieces = pieces[end:]
    return MergedSource(tuple(members), split)


def split_in_name(name: str) -> str | None:
    """The split that a source's name says, as "cats_val" and "valid/labels.json" do, or None."""
    path = PurePath(name.partition("::")[0])
    split = split_named_in(path.name)
    if split == "test" and not split_called(re.split("[-_ .]", path.stem)[-1]):
        split = None  # "test_drive" is more likely a batch of photos than a test set
    return split or (split_called(path.parent.name) if path.suffix else None)


def parts_of(name: str, source: Any, options: ReadOptions) -> dict[str | None, Any]:
    """Returns what to read for each of a source's splits. The key is None if it has no say."""
    if isinstance(source, FileSource):
        if source.split:
            return {SPLIT_WORDS.get(source.split): source}
        if len(found := source.parts(options)) > 1:
            return {split: replace(source, split=split) for split in SPLITS if split in found}
    return {split_in_name(name): source}


class Part(NamedTuple):
    """One split of one source, cleaned. `split` is None if the source does not say which."""

    source: str
    split: str | None
    dataset: CleanDataset


class _Place(NamedTuple):
    part: int
    record: int


def merge(
    name: str,
    parts: Sequence[Part],
    split: str | None,
    options: ReadOptions,
    unused: Sequence[Part] = (),
) -> CleanDataset:
    """Returns one split of the sources together, or with None, all their images.

    `unused` are the other splits of a source such as "export@val". They show what it labels.
    """
    photos, report = _photos_in(parts), Report()
    if split:
        sides = _sides_of(name, parts, photos, options, report)
        photos = [places for places, side in zip(photos, sides) if side == split]
    if not photos:
        raise UserError(f"{name} is empty: its sources have no {split} images of their own.")
    chosen = []
    for places in photos:
        last = parts[places[-1].part].source
        chosen += [place for place in places if parts[place.part].source == last]
        if parts[places[0].part].source != last:
            image = parts[places[-1].part].dataset.stats.images[places[-1].record]
            report.note(REPEATED_PHOTOS, os.path.basename(image.file_name))
            for part, record in (each for each in places if parts[each.part].source != last):
                replaced = parts[part].dataset.stats.images[record].file_name
                report.unused_files[replaced] = "photos that a later source has too"
    chosen.sort()
    for position in sorted({place.part for place in chosen}):
        report.add(parts[position].dataset.report)
    classes, datasets = _with_common_classes(parts)
    records = [datasets[part].records[record] for part, record in chosen]
    labelled = labelled_by_source(((p.source, p.dataset) for p in (*parts, *unused)), classes)
    sources = [parts[part].source for part, _ in chosen]
    mark_unlabelled(records, sources, labelled, classes, options, report)
    if len({id_key(record["image_id"]) for record in records}) < len(records):
        records = [{**record, "image_id": number} for number, record in enumerate(records, 1)]
    return replace(
        datasets[0].with_records(records, classes),
        name=name,
        report=report,
        metadata=_common_metadata(parts),
        is_from_files=all(each.is_from_files for each in datasets),
    )


def _photos_in(parts: Sequence[Part]) -> list[list[_Place]]:
    """Where each photo is listed. Only between sources are equal bytes one photo."""
    by_digest: dict[object, list[_Place]] = {}
    for position, part in enumerate(parts):
        for index, digest in enumerate(part.dataset.digests):
            place = _Place(position, index)
            by_digest.setdefault(digest or place, []).append(place)
    photos = []
    for places in by_digest.values():
        is_shared = parts[places[0].part].source != parts[places[-1].part].source
        photos += [places] if is_shared else [[place] for place in places]
    return photos


def _sides_of(
    name: str,
    parts: Sequence[Part],
    photos: list[list[_Place]],
    options: ReadOptions,
    report: Report,
) -> list[str]:
    """Each photo's split. The first source that has a say decides, so a correction moves none."""
    said = [part.split for part in parts]
    if set(said) in ({"val"}, {"test"}):  # a lone "cats_val" is split as a lone val.json is
        said = [None] * len(parts)
    if "val" not in said:
        said = ["val" if split == "test" else split for split in said]
    files = [parts[part].dataset.stats.images[record].file_name for (part, record), *_ in photos]
    if "val" not in said:
        numbered = [
            {"file_name": file or index, "image_id": index} for index, file in enumerate(files)
        ]
        held_out = side_of(RawDataset(name.rpartition("@")[0], numbered, ()), "val", options)
        ids = {record["image_id"] for record in held_out.records}
        return ["val" if index in ids else "train" for index in range(len(photos))]
    for part in parts:
        is_whole = sum(each.source == part.source for each in parts) == 1
        if is_whole and part.split in ("val", "test"):
            message = (
                f"{part.source} is named as a {part.split} set, so it is not trained on. "
                "To train on it, rename it."
            )
            log_first_n(logging.INFO, message, key="message")
    sides = [next(filter(None, (said[part] for part, _ in places)), "") for places in photos]
    if options.split_by != "group" or not all(files):
        return [side or "train" for side in sides]
    sources = [parts[places[0].part].source for places in photos]
    sides = _with_copies_together(files, sources, sides, report)
    if all(sides):
        return sides
    placed = sides_beside_splits(files, sides, name.rpartition("@")[0])
    for before, side, file in zip(sides, placed, files):
        if not before and side != "train":
            report.note(HELD_OUT_RELATIVES, os.path.basename(file))
    return placed


def _with_copies_together(
    files: list[str], sources: list[str], sides: list[str], report: Report
) -> list[str]:
    """Two versions of a Roboflow set have one photo in other bytes, and maybe in other splits.

    Unrelated sets share names too. So names count only if some pair of namesakes looks the same.
    """
    firsts: dict[str, int] = {}
    namesakes = defaultdict(list)  # for each two sources, the rows of an earlier and a later file
    for row, original in enumerate(originals_of(files)):
        if original and sides[row] and sources[firsts.setdefault(original, row)] != sources[row]:
            namesakes[sources[firsts[original]], sources[row]].append((firsts[original], row))
    together = list(sides)
    for pairs in namesakes.values():
        disputed = [(first, row) for first, row in pairs if sides[first] != sides[row]]
        looks = (signatures(files[row] for row in rows) for rows in zip(*pairs))
        if disputed and similarities(*looks).max() > SIMILARITY:
            for first, row in disputed:
                together[row] = sides[first]
                report.note(MOVED_COPIES, os.path.basename(files[row]))
    return together


def _with_common_classes(parts: Sequence[Part]) -> tuple[tuple[str, ...], list[CleanDataset]]:
    """The first source's classes and then any that the others add, and each part numbered so."""
    datasets = [part.dataset for part in parts]
    named = [each for each in datasets if each.has_class_names and each.classes != (NAMELESS,)]
    classes: list[str] = []
    for dataset in named or datasets:
        classes += [name for name in dataset.real_classes() if find_class(name, classes) is None]
    for source, _, dataset in parts:
        is_nameless = named and all(dataset is not each for each in named)
        if is_nameless and dataset.stats.objects and len(classes) > 1:
            raise UserError(
                f"{source} does not name its classes, so they cannot be matched to the other "
                f"sources' {some_of(classes)}.\n"
                "Name them in its labels, or as thing_classes in a registered dataset's metadata. "
                f"Or convert it first, with: --classes NAME={dataset.classes[0]}"
            )
    return tuple(classes), [each.with_classes(classes) for each in datasets]


def _common_metadata(parts: Sequence[Part]) -> dict[str, Any]:
    """What the sources' files and their users' metadata say. The first to say a thing wins."""
    common: dict[str, Any] = {}
    for source, _, dataset in parts:
        for key, value in _metadata_of(source, dataset):
            if common.setdefault(key, value) is not value and key in _MUST_AGREE:
                _require_equal(key, source, value, common[key])
    return common


def _metadata_of(source: str, dataset: CleanDataset) -> Iterator[tuple[str, Any]]:
    for key, value in (dataset.metadata | MetadataCatalog.get(source).as_dict()).items():
        if key not in _OWN_METADATA and not key.startswith("thing_"):
            yield key, value


def _require_equal(key: str, source: str, own: Any, earlier: Any) -> None:
    first, second = (list(each) if isinstance(each, tuple) else each for each in (own, earlier))
    if first != second:
        raise UserError(
            f"the {key} of {source} is {own!r:.200}, but that of an earlier source is "
            f"{earlier!r:.200}.\nGive both the same, or use one of them."
        )
