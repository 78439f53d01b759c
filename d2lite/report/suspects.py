"""Takes the suspect labels out of a report: as a table, and as a labelme folder to correct."""

import csv
import io
import logging
import os
from pathlib import Path

import numpy as np

from ..conversion.naming import unique_stems
from ..conversion.writing import PROPOSALS, copy_image, write_labelme
from ..data.annotations.dataset import CleanDataset
from ..runtime.output_folder import OutputFolder
from ..runtime.wording import as_cell, count_of, some_of
from ..structures import BoxMode
from ..utils.catalog import DatasetDict
from .assessment import Assessment
from .words import Content

logger = logging.getLogger(__name__)

_SUBFOLDER = "labelme"
_COLUMNS = ("file", "problem", "predicted", "score", "labelled", "x0", "y0", "x1", "y1")
_PROBLEMS = {"unlabelled": "no matching label", "other_class": "another class"}


def suspects_table(content: Content) -> bytes:
    """Every suspect of report.json's `content` as CSV, with its box in the image's pixels."""
    text = io.StringIO()
    table = csv.writer(text)
    table.writerow(_COLUMNS)
    for key, problem in _PROBLEMS.items():
        for each in content["label_check"][key]:
            x, y, width, height = each["bbox"]
            file, predicted, labelled = (
                as_cell(each.get(name, "")) for name in ("file_name", "predicted", "labelled")
            )
            corners = x, y, round(x + width, 1), round(y + height, 1)
            table.writerow([file, problem, predicted, round(each["score"], 3), labelled, *corners])
    # Excel needs the mark to read UTF-8.
    return text.getvalue().encode("utf-8" if text.getvalue().isascii() else "utf-8-sig", "replace")


def write_labelme_folder(
    assessment: Assessment, dataset: CleanDataset, parent: OutputFolder
) -> tuple[Path, int]:
    """Writes each image that has a suspect, with its labels. Returns the folder and their number.

    What the model proposes is written as background, or as a note on the label. So a suspect that
    nobody has looked at changes no label and no score. A corrected file is left as it is.
    """
    folder = OutputFolder(parent.path / _SUBFOLDER, parent.owner)
    labels = [name for name in folder.recorded_names() if name.endswith(".json")]
    corrected = {os.path.splitext(name)[0] for name in labels if folder.is_taken(name)}
    for path in folder.files():
        if path.stem not in corrected:
            folder.remove(path)
    files = [image.file_name for image in dataset.stats.images]
    stems, records = dict(zip(files, unique_stems(files))), _marked_records(assessment, dataset)
    for record in records:
        stem = stems[str(record["file_name"])]
        if not folder.is_taken(f"{stem}.json"):
            points = dataset.metadata.get("keypoint_names", ())
            write_labelme(record, folder, copy_image(record, folder, stem), dataset.classes, points)
    folder.write_text("labels.txt", "".join(f"{' '.join(e.split())}\n" for e in dataset.classes))
    if corrected:
        names = some_of(f"{stem}.json" for stem in sorted(corrected))
        message = "In %s, your corrections to %s are left as they are: %s"
        logger.info(message, folder.path, count_of(len(corrected), "image"), names)
    return folder.path, len(records)


def _marked_records(assessment: Assessment, dataset: CleanDataset) -> list[DatasetDict]:
    """The records of the images that have suspects, with those marked in them."""
    labels, found = assessment.matches.labels, assessment.matches.detections
    suspects, position = (
        assessment.suspects,
        {e["image_id"]: n for n, e in enumerate(dataset.records)},
    )
    images = np.unique(found.image[np.append(suspects.unlabelled, suspects.relabelled)])
    records = {image: dataset.records[position[labels.images[image].image_id]] for image in images}

    def opinion(row: int) -> str:
        name = labels.classes[found.category[row]]
        return f"suspect: the model sees {name}, with a score of {found.score[row]:.2f}"

    for row in suspects.unlabelled:
        box = found.boxes[row]
        region = {
            "bbox": box.tolist(),
            "bbox_mode": BoxMode.XYWH_ABS,
            "area": float(box[2:].prod()),
        }
        region |= {"iscrowd": 0, "category_id": 0}
        region["description"] = f"{opinion(row)}. Give it that label, or delete it."
        if assessment.matches.task == "segm" and found.masks:
            region["segmentation"] = found.masks[row]
        if assessment.matches.task == "rbox":
            region["rbox"] = found.shapes("rbox", np.array([row]))[0].tolist()
        records[found.image[row]].setdefault(PROPOSALS, []).append(region)
    for row, label in zip(suspects.relabelled, suspects.disputed_labels):
        image = labels.image[label]
        own = records[image]["annotations"][label - labels.rows_of(image).start]
        own["description"] = f"{opinion(row)}."
    return list(records.values())
