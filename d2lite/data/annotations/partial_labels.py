"""The classes that a merged source never labelled, of which its images say nothing."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from ...runtime.output_folder import OutputFolder
from ...runtime.wording import some_of
from ...structures.ignored_regions import UNLABELLED_CLASSES
from ...utils.catalog import DatasetDict
from .classes import find_class
from .cleaner import Report
from .dataset import CleanDataset
from .reader import ReadOptions


def labelled_by_source(
    parts: Iterable[tuple[str, CleanDataset]], classes: Sequence[str]
) -> dict[str, set[int]]:
    """The indices in `classes` of those that each source has labelled, in any of its `parts`."""
    labelled: dict[str, set[int]] = defaultdict(set)
    for source, dataset in parts:
        names = dataset.names_to_match(classes)
        own = [names[index] for index in +dataset.stats.objects_by_class]
        if _began_as_predictions(dataset):  # whoever corrected them deleted the false ones
            own += dataset.real_classes()
        found = (find_class(name, classes) for name in own)
        labelled[source] |= {index for index in found if index is not None}
    return labelled


def mark_unlabelled(
    records: list[DatasetDict],
    sources: list[str],
    labelled: dict[str, set[int]],
    classes: Sequence[str],
    options: ReadOptions,
    report: Report,
) -> None:
    """Adds to each record the classes of which others have objects, and its source has none."""
    complete = {os.path.normpath(name) for name in options.fully_labelled}
    present = {each["category_id"] for one in records for each in one.get("annotations") or ()}
    for record, source in zip(records, sources):
        if os.path.normpath(source.removesuffix("@val")) in complete:
            record.pop(UNLABELLED_CLASSES, None)
        # A source with no object at all is a set of backgrounds, which says that none is there.
        elif labelled[source] and (unlabelled := present - labelled[source]):
            record[UNLABELLED_CLASSES] = sorted(
                unlabelled.union(record.get(UNLABELLED_CLASSES, ()))
            )
            names = some_of(repr(classes[index]) for index in sorted(unlabelled))
            change = f"images that say nothing about {names}, which {source} never labels"
            report.note(change, os.path.basename(str(record.get("file_name"))))


def _began_as_predictions(dataset: CleanDataset) -> bool:
    """Whether `d2lite predict` or `select` wrote the dataset's photos, beside a model's labels."""
    photo = Path(dataset.stats.images[0].file_name)
    return photo.is_file() and OutputFolder(photo.parent, "").owner_of(photo) in (
        "predict",
        "select",
    )
