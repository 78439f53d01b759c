"""Describes datasets in text: their contents, classes, object sizes, files and shared images."""

import itertools
import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tabulate import tabulate

from ...config import CfgNode
from ...config.reading import settings_of
from ...data.annotations.archives import unzipped
from ...data.annotations.dataset import CleanDataset
from ...data.annotations.groups import RelatedImages, related_images
from ...data.annotations.merging import MergedSource
from ...data.annotations.opening import sources_in
from ...data.annotations.reader import ReadOptions
from ...data.annotations.sources import FileSource
from ...data.annotations.store import source_of
from ...data.datasets.files import LABEL_SUFFIXES, files_in, files_under
from ...data.images import IMAGE_SUFFIXES
from ...modeling.architectures import describe_model
from ...runtime.wording import count_of, indented_lines, some_of
from ..startup.object_sizes import ObjectSizes

_PAIRS_SHOWN = 10
_MOST_MISFITS = 0.1  # the share of objects that may fit no anchor before the user is told
_OTHER_IMAGE_SUFFIXES = (".dng", ".cr2", ".cr3", ".nef", ".arw", ".jxl", ".dcm", ".psd", ".exr")
_NOT_LABELS = re.compile(r"readme|licen[cs]e|requirements", re.IGNORECASE)


def describe_contents(datasets: Sequence[CleanDataset]) -> str:
    """Returns each dataset's counts, and what its reader and the cleaner changed."""
    lines = []
    for dataset in datasets:
        stats = dataset.stats
        lines.append(
            f"{dataset.name}: {dataset.describe_size()} ({stats.with_mask:,} with masks, "
            f"{count_of(stats.crowds, 'crowd')}, {count_of(stats.empty_images, 'empty image')})"
        )
        if stats.tilted:
            lines.append(f"  oriented boxes that are tilted: {stats.tilted:,}")
        if stats.keypoint_counts:
            lines.append(f"  keypoints in an object: {some_of(sorted(stats.keypoint_counts))}")
        lines += [f"  {line}" for line in dataset.report.lines() or ["nothing needed cleaning"]]
    return "\n".join(lines)


def describe_classes(datasets: Sequence[CleanDataset]) -> str:
    """Returns a table of each class's id and its number of objects in each dataset."""
    first = datasets[0]
    rows = [
        (name, str(own), *(each.stats.objects_by_class[index] for each in datasets))
        for index, (name, own) in enumerate(zip(first.classes, first.category_ids))
    ]
    header = ["class", "id", *(_short_name(each.name) for each in datasets)]
    return tabulate(rows, header, disable_numparse=[0, 1]) if rows else "There are no classes."


def _short_name(name: str) -> str:
    source = source_of(name)
    is_merged = isinstance(source, MergedSource) and source.split
    return source.split if is_merged else os.path.basename(name.rstrip("/"))


def describe_sizes(cfg: CfgNode, dataset: CleanDataset) -> str:
    """Returns a table of the objects' sizes, by the nearest anchor if the model has anchors."""
    objects = ObjectSizes.measure([dataset])
    sizes = objects.in_input(cfg).tolist()
    if (model := describe_model(cfg)).anchor_sizes:
        table = _sizes_by_anchor(sizes, model.anchor_sizes, model.anchor_keys)
    else:
        quartiles = np.percentile(sizes or [0], [0, 25, 50, 75, 100]).round().astype(int).tolist()
        header = ["smallest", "25%", "median", "75%", "largest"]
        table = f"Object sizes in pixels after resizing:\n{tabulate([quartiles], header)}"
    if not settings_of(cfg).INPUT.TILE.SIZE and (advice := objects.tile_advice(cfg)):
        return f"{table}\nTrain with --tile {advice.size}: {advice.reason}."
    return table


def _sizes_by_anchor(sizes: list[float], anchors: Sequence[float], keys: Sequence[str]) -> str:
    between = (math.sqrt(a * b) for a, b in itertools.pairwise(anchors))
    edges = [anchors[0] / 2, *between, anchors[-1] * 2]
    counts = np.bincount(np.searchsorted(edges, sizes), minlength=len(edges) + 1).tolist()
    header = [f"under {edges[0]:.0f}", *(f"{a:.0f}" for a in anchors), f"over {edges[-1]:.0f}"]
    lines = [
        "Object sizes in pixels after resizing, by nearest anchor:",
        tabulate([counts], header),
    ]
    if counts[0] + counts[-1] > _MOST_MISFITS * len(sizes):
        change = " or ".join(["INPUT's sizes", *keys[:1]])
        lines.append(f"Over a tenth fit no anchor. Change {change}.")
    return "\n".join(lines)


def find_shared_images(datasets: Sequence[CleanDataset]) -> list[list[Path]]:
    """Returns the paths of each picture whose bytes are in several datasets, under any names."""
    copies: dict[str, dict[str, Path]] = defaultdict(dict)
    for dataset in datasets if len(datasets) > 1 else ():
        for digest, image in zip(dataset.digests, dataset.stats.images):
            if digest:
                copies[digest][dataset.name] = Path(image.file_name)
    return [list(paths.values()) for paths in copies.values() if len(paths) > 1]


def find_related_images(datasets: Sequence[CleanDataset]) -> list[RelatedImages]:
    """Returns a pair for each image that has a near-duplicate or the like in an earlier dataset."""
    files = [[image.file_name for image in each.stats.images] for each in datasets]
    earlier = itertools.accumulate(files)
    return [pair for both in zip(earlier, files[1:]) for pair in related_images(*both)]


def describe_overlap(shared: list[list[Path]], related: list[RelatedImages]) -> str:
    """Returns what the splits have in common."""
    if not shared and not related:
        return "No image is in two splits. No near-duplicates or frames were found in two, either."
    parts = [_describe_shared(shared)] if shared else []
    return "\n".join(parts + ([_describe_related(related)] if related else []))


def _describe_related(related: list[RelatedImages]) -> str:
    lines = [f"{count_of(len(related), 'image')} with a close relative in another split:"]
    for relation, count in Counter(each.relation for each in related).items():
        pairs = (f"  {e.second} ~ {e.first}" for e in related if e.relation == relation)
        lines.append(f"  {relation}: {count:,}{indented_lines(pairs, _PAIRS_SHOWN)}")
    lines.append(
        "Scores on these are higher than on new photos. Move each to its relative's split, or "
        "export one set with no splits, which d2lite divides with relatives together."
    )
    return "\n".join(lines)


def _describe_shared(shared: list[list[Path]]) -> str:
    examples = some_of(" = ".join(map(str, dict.fromkeys(paths))) for paths in shared)
    return (
        f"{count_of(len(shared), 'image')} in two splits: {examples}\n"
        "A model is not scored on images that it was trained on, so keep each in one split only."
    )


@dataclass(frozen=True)
class FileAccount:
    """How many of an export's images and label files are used, and why each other one is not."""

    images: int
    label_files: int
    unused: dict[Path, str]

    def describe(self) -> str:
        """Returns the counts, with some examples for each reason."""
        used = f"{count_of(self.images, 'image')} and {count_of(self.label_files, 'label file')}"
        if not self.unused:
            return f"Files: {used}, all used."
        by_reason = defaultdict(list)
        for path, reason in self.unused.items():
            by_reason[reason].append(path)
        lines = [f"Files: {used} are used. Not used:"]
        for reason, paths in by_reason.items():
            names = some_of(path.name for path in paths)
            lines.append(f"  {reason}: {len(paths):,} ({names}; the first is in {paths[0].parent})")
        return "\n".join(lines)


def account_for_files(datasets: Sequence[CleanDataset], options: ReadOptions) -> FileAccount:
    """Compares the files that some datasets use with those that lie in their exports.

    A folder or a zip file is searched whole. For a dataset that is named by its label file, only
    the folders that it uses are, since that file may lie anywhere.
    """
    images = {record["file_name"] for dataset in datasets for record in dataset.records}
    labels = {file for dataset in datasets for file in dataset.report.label_files}
    used = {os.path.abspath(file) for file in images | labels}
    known_reasons = {
        os.path.abspath(file): reason
        for dataset in datasets
        for file, reason in dataset.report.unused_files.items()
    }
    present = {
        os.path.abspath(file): file for file in _files_of(datasets, images | labels, options)
    }
    stems = _Stems(
        images={Path(f).stem for f in (*present, *images) if f.lower().endswith(IMAGE_SUFFIXES)},
        used_labels={Path(file).stem for file in labels},
        unused_labels={f.stem for key, f in present.items() if _is_label(f) and key not in used},
    )
    per_image = {Path(file).suffix for file in labels if Path(file).stem in stems.images}
    unused = {
        file: known_reasons.get(key) or _reason(file, stems, per_image)
        for key, file in sorted(present.items())
        if key not in used
    }
    return FileAccount(len(images), len(labels), unused)


@dataclass(frozen=True)
class _Stems:
    images: set[str]
    used_labels: set[str]
    unused_labels: set[str]


def _is_label(file: Path) -> bool:
    return file.name.lower().endswith(LABEL_SUFFIXES)


def _files_of(
    datasets: Sequence[CleanDataset], used: set[str], options: ReadOptions
) -> Iterator[Path]:
    suffixes = (*IMAGE_SUFFIXES, *_OTHER_IMAGE_SUFFIXES, *LABEL_SUFFIXES)
    sources = (source_of(name) for each in datasets for name in sources_in(each.name))
    roots = set()
    for source in (each for each in sources if isinstance(each, FileSource)):
        path = unzipped(source.path, options)
        roots.add(path.parent if path.name == "data.yaml" else path)
    for root in roots:
        yield from (f for f in files_under(root, *suffixes) if not _NOT_LABELS.match(f.name))
    for folder in {os.path.dirname(file) for file in used if "://" not in file}:
        yield from (f for f in files_in(Path(folder), *suffixes) if not _NOT_LABELS.match(f.name))


def _reason(file: Path, stems: _Stems, per_image_suffixes: set[str]) -> str:
    if file.name.lower().endswith(_OTHER_IMAGE_SUFFIXES):
        return f"images of a type that d2lite does not read ({file.suffix.lower()})"
    if _is_label(file):
        if file.stem in stems.images:
            return "label files of an image or a format that the splits read do not include"
        if file.suffix in per_image_suffixes:
            return "label files with no image of their name"
        return "other label files, which are not part of the splits read"
    if file.stem in stems.unused_labels:
        return "images that have a label file, but are not listed in the splits read"
    if file.stem in stems.used_labels:
        return "images with the name of one that is used, such as copies or masks"
    return "images that no labels name"
