"""The steps of converting: open the sources, make room in the output folder, write, and report."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..config.data_flags import Classes, class_overrides
from ..data.annotations.checks import check_image_files
from ..data.annotations.dataset import CleanDataset
from ..data.annotations.opening import Data, names_in, open_dataset, open_splits, read_options
from ..data.annotations.reader import ReadOptions
from ..data.annotations.sources import FileSource
from ..data.annotations.splits import SPLITS, TooFewImages
from ..data.annotations.store import source_of
from ..data.datasets.files import LABEL_SUFFIXES, files_under
from ..data.images import IMAGE_SUFFIXES
from ..inference.loading import override_words
from ..inference.outlining import DEFAULT_SAM
from ..runtime.errors import UserError, choose
from ..runtime.files import StrPath
from ..runtime.output_folder import OutputFolder, local_folder
from ..runtime.wording import count_of, indented_lines, some_of
from ..utils.logger import ensure_logger
from .masks_from_boxes import describe_masks, list_least_certain, with_masks
from .writing import WRITERS

logger = logging.getLogger(__name__)

OWNER = "convert"

# What a dataset of any of the formats has at its top.
_DATASET_FOLDERS = ("annotations", "images", "labels", "labelTxt", *SPLITS)
_DATASET_ENTRIES = (*_DATASET_FOLDERS, "data.yaml", "labels.txt", "classes.txt")


@dataclass(frozen=True)
class Conversion:
    """What `d2lite.convert` wrote.

    Args:
        folder: the dataset's folder, which `data=` takes.
        images: the number of images in each split.
        lost: each kind of thing that the format could not hold as it was, with its count.
    """

    folder: Path
    images: dict[str, int]
    lost: dict[str, int]


def convert(
    data: Data,
    output: StrPath,
    *,
    format: str = "coco",
    classes: Classes | None = None,
    ignore_classes: str | Sequence[str] | None = None,
    overrides: Mapping[str, Any] | Sequence[Any] = (),
    masks_from_boxes: bool = False,
    sam_model: StrPath = DEFAULT_SAM,
    num_gpus: int = 1,
) -> Conversion:
    """Writes labelled images as one dataset, as `d2lite convert` does.

    It holds what training would see: the sources merged, cleaned and mapped, with their splits.

        done = d2lite.convert(["export.zip", "corrected"], "merged", format="yolo")
        print(done.images, done.lost)

    Args:
        data: labels in any format, a registered dataset's name, or a list of them to merge.
        output: the dataset's folder. An earlier conversion there is replaced, unless it was edited.
        format: "coco", "yolo", "labelme" or "dota".
        classes: the classes to keep, rename and merge, as "person,vehicle=car+truck".
        ignore_classes: classes that mark regions with no loss and no false positive.
        overrides: values of the keys under DATASETS, such as {"DATASETS.VAL_FRACTION": 0.1}.
        masks_from_boxes: whether SAM 2.1 outlines each object that has only a box. If that is
            stopped, the same call continues it.
        sam_model: the SAM 2 or 2.1 model that does so: "hf://owner/name", or its folder.
        num_gpus: the number of workers that share the outlining. With no GPU they use the CPU.
    """
    ensure_logger()
    kind, names = choose("format", format.lower(), WRITERS), names_in(data)
    options = read_options([*override_words(overrides), *class_overrides(classes, ignore_classes)])
    folder = OutputFolder(local_folder(output, "--output"), OWNER)
    _require_apart(folder.path, names)
    earlier = _earlier_dataset(folder)
    splits = _splits_of(names, options)
    for dataset in splits.values():
        check_image_files(dataset, headers=len(dataset.records))
        _require_images_outside(folder.path, dataset)
    sam = os.fspath(sam_model) if masks_from_boxes else None
    if sam is not None:
        splits = with_masks(splits, sam, folder.path, num_gpus)
        earlier = _earlier_dataset(folder)  # which may have been edited in all that time
    for path in earlier:  # first, so that no stop can leave an image in two splits
        folder.remove(path)
    writer = kind(folder, splits, describe_masks(splits, sam))
    writer.write()
    sizes = ", ".join(f"{split} {count_of(n, 'image')}" for split, n in writer.written.items())
    logger.info(
        "Wrote %s: %s. Its classes are: %s", folder.path, sizes, some_of(writer.classes, 20)
    )
    if lines := writer.lost.lines():
        logger.warning("%s cannot hold everything:%s", kind.name, indented_lines(lines, len(lines)))
    list_least_certain(splits, folder)
    return Conversion(folder.path, writer.written, dict(writer.lost.counts))


def _splits_of(names: Sequence[str], options: ReadOptions) -> dict[str, CleanDataset]:
    """The splits that training would use. What is one split already, or one image, is not split."""
    named = {getattr(source_of(name), "split", "") or "" for name in names}
    if len(named) == 1 and "" not in named:
        return {named.pop(): open_dataset(names, options)}
    if options.val_fraction == 0:
        return {"train": open_dataset(names, options)}
    try:
        return open_splits(names, options)
    except TooFewImages:
        return {"train": open_dataset(names, options)}


def _require_apart(output: Path, names: Sequence[str]) -> None:
    """A dataset within its source would be read as part of that source from then on."""
    for source in (each for each in map(source_of, names) if isinstance(each, FileSource)):
        own, target = source.path.resolve(), output.resolve()
        if target.is_relative_to(own) or own.is_relative_to(target):
            raise UserError(
                f"--output {output} and the source {source.path} lie one within the other, so "
                "their files would be mixed up.\nName a folder beside the source."
            )


def _require_images_outside(output: Path, dataset: CleanDataset) -> None:
    inside = os.path.join(output.resolve(), "")
    folders = {os.path.dirname(image.file_name) for image in dataset.stats.images}
    if any(os.path.join(os.path.realpath(each), "").startswith(inside) for each in folders):
        raise UserError(
            f"--output {output} holds the images of {dataset.name}, and converting would replace "
            "them.\nGive another --output."
        )


def _earlier_dataset(folder: OutputFolder) -> list[Path]:
    """The files to replace. Any other image or label file would become part of the dataset."""
    files = list(files_under(folder.path, *IMAGE_SUFFIXES, *LABEL_SUFFIXES))
    others = [file for file in files if folder.owner_of(file) != OWNER]
    if others := [each for each in others if not each.name.lower().startswith("readme")]:
        raise UserError(
            f"{folder.path} holds files that d2lite convert did not write, or that were edited "
            f"since: {some_of(others)}.\nGive another --output. To keep corrections, name "
            f"{folder.path} as the last source."
        )
    return [file for file in files if file.relative_to(folder.path).parts[0] in _DATASET_ENTRIES]
