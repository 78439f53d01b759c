"""Keeps, renames, merges and ignores a dataset's classes, as --classes and --ignore-classes ask."""

import copy
import os
from collections.abc import Collection, Sequence
from dataclasses import replace

from ...config.class_map import Groups, groups_of
from ...runtime.errors import UserError
from ...runtime.wording import some_of, suggest
from ...structures.ignored_regions import IGNORED_REGIONS, UNLABELLED_CLASSES
from ...utils.catalog import DatasetDict
from .classes import find_class, ids_in_order
from .dataset import CleanDataset
from .reader import ReadOptions


def targets_of(groups: Groups, names: Sequence[str]) -> dict[int, int]:
    """Returns, for each index in `names` that is kept, the index of its group.

    A group also takes its own name, so labels that were mapped before stay as they are.
    """
    members = [(member, group) for group, each in enumerate(groups.values()) for member in each]
    # `find_class` returns the last match, so a name that is listed as a member wins.
    pairs = [*((name, group) for group, name in enumerate(groups)), *members]
    listed = [name for name, _ in pairs]
    found = {index: find_class(name, listed) for index, name in enumerate(names)}
    return {index: pairs[match][1] for index, match in found.items() if match is not None}


def followed_by(first: Groups, second: Groups) -> Groups:
    """For each group of `second`, the members of those groups of `first` that it takes."""
    targets, members = targets_of(second, list(first)), list(first.values())
    return {
        name: tuple(each for old, new in targets.items() if new == index for each in members[old])
        for index, name in enumerate(second)
    }


def for_labels(first: Groups, second: Groups) -> Groups:
    """One map for labels that have the classes from before `first`, or from after it."""
    listed = [each for members in second.values() for each in members]
    return {
        name: (*second[name], *(each for each in earlier if find_class(each, listed) is None))
        for name, earlier in followed_by(first, second).items()
    }


def check_class_names(options: ReadOptions, known: Collection[str], owner: str) -> None:
    """Refuses a name in the class map, or among the ignored classes, that `owner` does not have."""
    known, groups = list(known), groups_of(options.class_map)
    members = [member for each in groups.values() for member in each]
    for name, parts in groups.items():
        missing = [part for part in parts if find_class(part, known) is None]
        was_mapped = missing == list(parts) and name not in members
        if missing and not (was_mapped and len(parts) > 1 and find_class(name, known) is not None):
            raise unknown_class(missing[0], known, owner)
    for name in options.ignore_classes:
        if find_class(name, known) is None:
            raise UserError(
                f"--ignore-classes names {name!r}, which is not a class of {owner}. "
                f"{suggest(name, known)}"
            )
        if find_class(name, members) is not None:
            raise UserError(f"{name!r} is in --classes and in --ignore-classes. Keep it in one.")


def unknown_class(name: str, known: Collection[str], owner: str) -> UserError:
    """Returns the refusal of a name in a class map."""
    return UserError(
        f"--classes names {name!r}, which is not a class of {owner}. {suggest(name, known)}\n"
        "Write a class to keep as NAME, and one to rename or merge as NEW=OLD+OLD."
    )


def _ignored_among(names: Sequence[str], options: ReadOptions) -> set[int]:
    """The indices of the classes that are ignored, under their own name or their mapped one."""
    groups = groups_of(options.class_map)
    new_names = list(groups)
    mapped = {index: new_names[group] for index, group in targets_of(groups, names).items()}
    return {
        index
        for index, name in (*enumerate(names), *mapped.items())
        if find_class(name, options.ignore_classes) is not None
    }


def with_mapped_classes(dataset: CleanDataset, options: ReadOptions) -> CleanDataset:
    """Returns the dataset with the options' class map, and its ignored classes as regions."""
    own, counts = dataset.classes, dataset.stats.objects_by_class
    ignored = _ignored_among(own, options)
    if not (options.class_map or ignored):
        return dataset
    others = [name for index, name in enumerate(own) if index not in ignored]
    kept: Groups = {name: (name,) for name in others if name in dataset.real_classes()}
    groups = groups_of(options.class_map) or kept
    targets = {own: new for own, new in targets_of(groups, own).items() if own not in ignored}
    report, classes = copy.deepcopy(dataset.report), tuple(groups)

    def mapped(record: DatasetDict) -> DatasetDict:
        objects, name = [], os.path.basename(str(record.get("file_name")))
        for each in record.get("annotations") or ():
            index = each.pop("category_id")
            if index in targets:
                objects.append({**each, "category_id": targets[index]})
            elif index in ignored:
                record.setdefault(IGNORED_REGIONS, []).append(each)
                report.note(f"objects of {own[index]!r}, read as regions to ignore", name)
            else:
                report.note(left_out, name)
        if unlabelled := record.pop(UNLABELLED_CLASSES, None):
            # One labelled member is enough, since two sources may have two names for one class.
            labelled = {targets.get(index) for index in counts if index not in unlabelled}
            if still := {targets[index] for index in unlabelled if index in targets} - labelled:
                record[UNLABELLED_CLASSES] = sorted(still)
        return {**record, "annotations": objects} if "annotations" in record else record

    dropped = [own[index] for index in sorted(counts.keys() - targets.keys() - ignored)]
    left_out = f"objects of {some_of(map(repr, dropped))}, which --classes leaves out"
    return replace(
        dataset.with_records(map(mapped, dataset.records), classes),
        category_ids=ids_in_order(dataset.category_ids, targets, classes, counts),
        placeholders=(),
        report=report,
        has_class_names=True,
    )


def with_unlabelled_classes(dataset: CleanDataset, names: Sequence[str]) -> CleanDataset:
    """Returns the dataset saying nothing about those of `names` that it has no object of."""
    found = {find_class(name, dataset.classes) for name in names}
    absent = {i for i in found if i is not None and not dataset.stats.objects_by_class[i]}
    if not absent:
        return dataset
    records = (
        {**each, UNLABELLED_CLASSES: sorted({*each.get(UNLABELLED_CLASSES, ()), *absent})}
        for each in dataset.records
    )
    return dataset.with_records(records)
