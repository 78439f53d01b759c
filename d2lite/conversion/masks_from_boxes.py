"""`d2lite convert --masks-from-boxes`: gives each object that has only a box a model's mask."""

import functools
import logging
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .. import __version__
from ..data.annotations.cleaner.objects import is_quadrilateral
from ..data.annotations.dataset import CleanDataset
from ..data.detection_utils import corners_of
from ..data.images.conversion import bands_used, find_range, sample_pixels
from ..data.images.reading import open_stored, read_image
from ..distributed.launch.launcher import launch
from ..inference.journal import Entry, Journal, detection_files, key_of
from ..inference.outlining import Outliner
from ..inference.prefetch import map_ahead
from ..inference.resumable import doing_once
from ..runtime.output_folder import OutputFolder
from ..runtime.spreadsheets import csv_text
from ..runtime.wording import count_of, indented_lines
from ..structures.fields import MASK_SCORE
from ..structures.oriented import RBOX
from ..structures.rle import rle_counts
from ..utils.catalog import DatasetDict
from ..utils.logger import ensure_logger
from .naming import unique_stems
from .writing import has_a_models_mask

logger = logging.getLogger(__name__)

SCORES_TABLE = "mask_scores.csv"

_COMMAND = "convert"
_COLUMNS = (MASK_SCORE, "split", "image", "class", "left", "top", "right", "bottom")
_LISTED = 5  # of the least certain masks, in the log

Splits = Mapping[str, CleanDataset]


class _Task(NamedTuple):
    file_name: str
    size: tuple[int, int]  # the width and height that the labels were made for
    boxes: list[list[float]]


@dataclass(frozen=True)
class _Job:
    sam: str
    tasks: dict[str, _Task]  # by their keys in the journal
    output: Path


def with_masks(splits: Splits, sam: str, output: Path, num_gpus: int) -> dict[str, CleanDataset]:
    """Returns the splits with a mask and a `MASK_SCORE` for each object that had only a box.

    The masks are kept in `output` as they come, so a later call outlines only what is new.
    """
    tasks = {
        _key_of(digest, task): task
        for dataset in splits.values()
        for digest, task in zip(dataset.digests, map(_task_of, dataset.records))
        if task.boxes
    }
    if not tasks:
        logger.warning("Every object has a mask already, so there is no box to outline.")
        return dict(splits)
    settings = launch(_run, num_gpus, args=(_Job(sam, tasks, output),))
    journal = Journal(detection_files(output, settings, _COMMAND))
    return {split: each.with_records(_outlined(each, journal)) for split, each in splits.items()}


def describe_masks(splits: Splits, sam: str | None) -> str:
    """The sentence with which a dataset says who made its masks, or "" if no model did.

    `sam` is None if they were outlined in an earlier conversion.
    """
    if not any(_scored_masks(splits)):
        return ""
    if sam is None:
        return f"Model-labelled masks: a model outlined the objects that have a {MASK_SCORE}."
    name = sam if "://" in sam else Path(sam).name  # a path is private
    return f"Model-labelled masks: SAM 2 ({name}) outlined the objects that had only a box."


def list_least_certain(splits: Splits, folder: OutputFolder) -> None:
    """Writes a table of any model's masks, the least certain first, and logs its first rows."""
    rows = sorted(_scored_masks(splits))
    if not rows:
        folder.remove(folder.path_for(SCORES_TABLE))  # an earlier conversion's
        return
    path = folder.write_text(SCORES_TABLE, csv_text([_COLUMNS, *rows]))
    lines = (
        f"{score:.2f}  {split}/{stem}: {name} at x {left}, y {top}"
        for score, split, stem, name, left, top, *_ in rows[:_LISTED]
    )
    message = "A model drew %s, so check them. %s has the least certain first:%s"
    logger.info(message, count_of(len(rows), "mask"), path, indented_lines(lines))


def _scored_masks(splits: Splits) -> Iterator[tuple[Any, ...]]:
    """A row of the table for each mask that a model drew."""
    for split, dataset in splits.items():
        stems = unique_stems([image.file_name for image in dataset.stats.images])
        for stem, record in zip(stems, dataset.records):
            for each in filter(has_a_models_mask, record.get("annotations") or ()):
                name, corners = dataset.classes[each["category_id"]], map(round, corners_of(each))
                yield each[MASK_SCORE], split, stem, name, *corners


def _has_only_a_box(each: dict[str, Any]) -> bool:
    """Formats that cannot mix boxes with polygons write a box as the polygon of its corners."""
    mask = each.get("segmentation")
    if each["iscrowd"] or not mask:
        return not each["iscrowd"]
    if RBOX in each and is_quadrilateral(mask):
        return True
    if isinstance(mask, dict) or len(mask) > 1:
        return False
    points = set(map(tuple, np.reshape(mask[0], (-1, 2)).round(2).tolist()))
    return len(points) == 4 and all(len(set(values)) == 2 for values in zip(*points))


def _boxed_objects(record: DatasetDict) -> list[dict[str, Any]]:
    return list(filter(_has_only_a_box, record.get("annotations") or ()))


def _task_of(record: DatasetDict) -> _Task:
    boxes = [list(map(float, corners_of(each))) for each in _boxed_objects(record)]
    return _Task(record["file_name"], (record["width"], record["height"]), boxes)


def _key_of(digest: str, task: _Task) -> str:
    return key_of(digest, task.size, task.boxes)


def _run(job: _Job) -> str:
    """What every rank does. It returns the key of the settings, which names the journal."""
    ensure_logger()
    outliner = Outliner(job.sam)
    settings, work = key_of(__version__, outliner.digest), functools.partial(_outline, outliner)
    logger.info(
        "Outlining the boxes of %s on %s.", count_of(len(job.tasks), "image"), outliner.device
    )
    with doing_once(work, job.tasks, job.output, _COMMAND, settings, "Outlining"):
        return settings


def _outline(outliner: Outliner, tasks: list[_Task]) -> Generator[Entry, None, None]:
    for task, image in zip(tasks, map_ahead(_read, tasks, threads=1, ahead=1)):
        yield {"outlines": outliner(image, np.array(task.boxes))}


def _read(task: _Task) -> np.ndarray:
    """(H, W, 3) uint8 RGB. An image of more than 8 bits is stretched over its own values."""
    with open_stored(task.file_name) as stored:
        ranges = []
        if stored.dtype != np.uint8:
            values = sample_pixels(bands_used(stored.samples(), "RGB"), stored.no_data)
            ranges = [find_range([values.ravel()])]
    pixels = read_image(task.file_name, "RGB", recorded_size=task.size, pixel_range=ranges)
    return pixels.astype(np.uint8, copy=False)


def _outlined(dataset: CleanDataset, journal: Journal) -> Iterator[DatasetDict]:
    for digest, record in zip(dataset.digests, dataset.records):
        if objects := _boxed_objects(record):
            entry = journal.find(_key_of(digest, _task_of(record)))
            assert entry, "the job ends only once every image is in the journal"
            for each, (mask, score) in zip(objects, entry["outlines"], strict=True):
                area = float(sum(rle_counts(mask)[1::2]))
                each.update({"segmentation": mask, "area": area, MASK_SCORE: round(score, 3)})
        yield record
