"""A CSV file with a row for each box, as Roboflow writes it for TensorFlow and for RetinaNet."""

import csv
import io
import posixpath
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...runtime.errors import UserError
from ...runtime.paths import read_text
from ...utils.catalog import DatasetDict
from ..annotations.cleaner import BadValue, Faults, Report
from ..annotations.reader import DatasetReader, RawDataset
from ..annotations.sources import subfolders
from ..annotations.splits import one_for_each_split
from ..images import IMAGE_SUFFIXES
from .coco import find_images
from .files import LABEL_FOLDERS, MOST_FILES_TRIED, files_in, peek
from .objects import box_fields, note_unused_fields, number_classes

_ROBOFLOW_NAME = "_annotations.csv"
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_UNTITLED = ("filename", *_CORNERS, "class")  # the columns of RetinaNet's file, which has no header
_OTHER_TITLES = {
    **dict.fromkeys(("file", "image", "imagename", "imagepath", "path"), "filename"),
    **dict.fromkeys(("label", "classname", "category"), "class"),
    **dict(zip(("x1", "y1", "x2", "y2"), _CORNERS)),
}
# In order, the columns that give the class in a table with no better one.
_STAND_INS = ("labelname", "categoryname", "classid", "categoryid", "labelid")
_HAS_CORNERS = re.compile(r"\b(x.?min\b.*\bx.?max|x1\b.*\bx2)\b", re.IGNORECASE)
_DELIMITERS = ",;\t"
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")  # a thousand and more, or one and a fraction

_Row = dict[str, str]


class BoxTableReader(DatasetReader):
    """Reads a table of boxes, whose corners are in pixels. A location is its path."""

    _is_tried_last = True  # a reader of the user's knows their own table better

    def find(self, path: Path) -> dict[str, Any]:
        folders = [path, *(each for each in subfolders(path) if each.name.lower() in LABEL_FOLDERS)]
        files = [file for folder in folders for file in files_in(folder, ".csv", ".tsv")]
        return one_for_each_split(list(filter(_is_table, files[:MOST_FILES_TRIED])), "CSV files")

    def read(self, location: Path, image_root: Path | None) -> RawDataset:
        report, by_name = Report(), dict[str, DatasetDict]()
        report.label_files.add(str(location))
        with Faults() as faults:
            for line, row in _rows(location, self.read_options.encoding, faults):
                with faults.of(location, f"line {line}"):
                    _add_row(row, by_name)
        records = list(by_name.values())
        find_images(records, location, image_root, report)
        if location.name == _ROBOFLOW_NAME and records:
            records += _images_with_no_row(image_root or location.parent, records, report)
        classes = number_classes(records, report)
        spellings = Counter(name.casefold() for name in classes)
        for name in (each for each in classes if spellings[each.casefold()] > 1):
            report.note("classes that differ only in letter case (--classes merges them)", name)
        return RawDataset(str(location), records, classes, report=report)


def _is_table(file: Path) -> bool:
    text = peek(file)
    is_untitled = any(_is_untitled_row(line.split(",")) for line in text.splitlines()[:1])
    has_scores = re.search(r"\b(score|conf(idence)?)\b", text.partition("\n")[0], re.IGNORECASE)
    is_labels = bool(is_untitled or _HAS_CORNERS.search(text)) and not has_scores
    return file.name == _ROBOFLOW_NAME or is_labels


def _is_untitled_row(cells: list[str]) -> bool:
    return len(cells) == len(_UNTITLED) and cells[0].strip('" ').lower().endswith(IMAGE_SUFFIXES)


def _title(cell: str) -> str:
    word = re.sub(r"[\W_]", "", cell.lower())
    return _OTHER_TITLES.get(word, word)


def _lines(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The number and the cells of each line that has any."""
    table = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    for row in table:
        if any(cells := [cell.strip().strip("\x1a") for cell in row]):
            yield table.line_num, cells


def _columns(file: Path, text: str) -> tuple[str, list[str], int]:
    """The delimiter, each column's title, and the number of the header's line, or 0."""
    start = "".join(text.splitlines(keepends=True)[:20])  # a title may stand above the header
    for delimiter in _DELIMITERS:
        for position, (line, cells) in enumerate(_lines(start, delimiter)):
            titles = list(map(_title, cells))
            if {"filename", *_CORNERS} <= set(titles):
                if repeated := [t for t in (*_UNTITLED, "width", "height") if titles.count(t) > 1]:
                    raise UserError(f"{file} has two columns for {repeated[0]}. Remove one.")
                return delimiter, titles, line
            if position == 0 and _is_untitled_row(cells):
                return delimiter, list(_UNTITLED), 0
    raise UserError(
        f"{file} has no header that names its columns.\n"
        "Give it one such as: filename,width,height,class,xmin,ymin,xmax,ymax"
    )


def _rows(file: Path, encoding: str, faults: Faults) -> Iterator[tuple[int, _Row]]:
    text = read_text(file, encoding)
    try:
        delimiter, titles, header = _columns(file, text)
        count = max(index for index, title in enumerate(titles, 1) if title)
        keys = _with_class_column(file, titles)
        for line, cells in _lines(text, delimiter):
            if line <= header or list(map(_title, cells)) == titles:  # joined files repeat it
                continue
            if len(cells) < count or any(cells[len(titles) :]):
                problem = f"it has {len(cells)} cells, but the table has {count} columns."
                faults.add(f"{file}, line {line}", problem)
            else:
                yield line, dict(zip(keys, cells))
    except csv.Error as error:
        raise UserError(f"{file} is not valid CSV: {error}. Export it again.") from None


def _with_class_column(file: Path, titles: list[str]) -> list[str]:
    """The titles, with "class" for the column that gives it, if there is one."""
    if own := next((each for each in ("class", *_STAND_INS) if each in titles), None):
        return ["class" if title == own else title for title in titles]
    if "name" in titles:
        raise UserError(
            f"{file} has a column called name, which may give each box's class, or its own name.\n"
            "Rename it to class, or remove it."
        )
    note_unused_fields(file, [t for t in titles if t not in ("", "width", "height", *_UNTITLED)])
    return titles


def _add_row(row: _Row, by_name: dict[str, DatasetDict]) -> None:
    """A row with no corners stands for an image with no object."""
    if not (name := row["filename"]):
        raise BadValue("it names no image")
    has_box = row.get("class") or any(row[key] for key in _CORNERS)
    if not (row.get("class") or name.lower().endswith(IMAGE_SUFFIXES)):
        raise BadValue(f"{name!r:.40} is not an image's name. If the row is a total, remove it")
    size = {key: _number(row, key) if row.get(key) else 0 for key in ("width", "height")}
    path = posixpath.normpath(name.replace("\\", "/"))  # a.jpg and ./a.jpg are one image
    record = by_name.setdefault(path, {"file_name": name, **size, "annotations": []})
    if any(size[key] not in (0, record[key] or size[key]) for key in size):
        raise BadValue(f"an earlier row gives {name} another width or height")
    if has_box:
        box = box_fields(*(_number(row, key) for key in _CORNERS))
        record["annotations"].append({"category": " ".join(row.get("class", "").split()), **box})


def _number(row: _Row, title: str) -> float:
    text = row[title]
    if _GROUPED.fullmatch(text):
        raise BadValue(
            f"its {title} is {text}, where the comma may mark thousands or decimals. "
            "Write numbers as 1234.5"
        )
    if not _NUMBER.fullmatch(text):
        raise BadValue(f"its {title} is {text!r:.40}, which is not a number such as 1234.5")
    return float(text.replace(",", "."))


def _images_with_no_row(
    folder: Path, records: list[DatasetDict], report: Report
) -> list[DatasetDict]:
    """Roboflow exports only labelled images, and writes no row for one that is marked as empty."""
    used = {Path(record["file_name"]).name for record in records}
    others = [file for file in files_in(folder, *IMAGE_SUFFIXES) if file.name not in used]
    for file in others:
        report.note("images with no row, taken to hold no object", file.name)
    return [{"file_name": str(file), "annotations": []} for file in others]
