"""From the sources that a user names, as with --data, to dataset names and to their labels."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ...config import get_cfg
from ...runtime.errors import UserError
from ...runtime.files import StrPath, without_folders
from ...runtime.wording import suggest
from ...utils.catalog import DatasetCatalog
from .class_mapping import check_class_names
from .dataset import CleanDataset
from .merging import MergedSource, parts_of
from .reader import ReadOptions
from .sources import FileSource
from .splits import SPLITS, split_named_in
from .store import DatasetStore, registered_source, source_of

Data = StrPath | Sequence[StrPath]  # paths and registered names


def read_options(overrides: Sequence[Any] = ()) -> ReadOptions:
    """Returns the options that some `KEY VALUE` words give, such as those of `class_overrides`."""
    cfg = get_cfg()
    cfg.merge_from_list(overrides)
    return ReadOptions.from_config(cfg)


def open_dataset(
    data: Data, options: ReadOptions | None = None, split: str | None = None
) -> CleanDataset:
    """Returns one or more sources as one dataset: cleaned, merged, and with their classes mapped.

    Args:
        data: a path as --data takes it, a registered dataset's name, or a list of them.
        options: how to read them, from `read_options`.
        split: "train", "val" or "test". None is every image.
    """
    return _opened(MergedSource(names_in(data)), [split], options or ReadOptions())[0]


def open_splits(data: Data, options: ReadOptions | None = None) -> dict[str, CleanDataset]:
    """As `open_dataset`, for each split that `splits_of` gives. They share one class list."""
    options, names = options or ReadOptions(), names_in(data)
    splits = splits_of(names, options)
    return dict(zip(splits, _opened(MergedSource(names), splits, options)))


def _opened(
    whole: MergedSource, splits: Sequence[str | None], options: ReadOptions
) -> list[CleanDataset]:
    store, names = DatasetStore(), [replace(whole, split=split).name for split in splits]
    check_class_names(options, store.source_classes(names, options), whole.name)
    return [store.load(name, options) for name in names]


def splits_of(names: Sequence[str], options: ReadOptions) -> list[str]:
    """Returns the splits that some sources have together. "val" is always there."""
    said = _own_splits(names, options)
    if said == {"val", "test"}:
        return ["val", "test"]
    return list(SPLITS if {"val", "test"} <= said else SPLITS[:2])


def _own_splits(names: Sequence[str], options: ReadOptions) -> set[str | None]:
    return {split for name in names for split in parts_of(name, source_of(name), options)}


def names_in(data: Data, flag: str = "--data ") -> tuple[str, ...]:
    """Returns the name of each source, once. One that does not exist is refused."""
    given = [data] if isinstance(data, str | os.PathLike) else data
    names = [name.rstrip("/") or name for name in (os.fspath(each) for each in given)]
    if not names:
        raise UserError("the list of data is empty. Name at least one export.")
    for name in (each for each in names if source_of(each) is None):
        hint = suggest(name, DatasetCatalog)
        hint = f" Nor is it a registered dataset. {hint}" if hint.startswith("Did") else ""
        raise UserError(f"{flag}{name} does not exist.{hint}")
    return tuple(reversed(dict.fromkeys(reversed(names))))  # the later mention is what counts


def sources_in(name: str) -> tuple[str, ...]:
    """Returns the sources of a dataset's name, as --data took them."""
    source = source_of(name)
    if isinstance(source, MergedSource):
        return source.members
    return (name if registered_source(name) else name.removesuffix("@train"),)


def name_to_share(name: str) -> str:
    """Returns a dataset's name with no folder of this machine in it."""
    source = source_of(name)
    if isinstance(source, MergedSource):
        return replace(source, members=tuple(map(without_folders, source.members))).name
    return without_folders(name)


def only_export_in(names: Sequence[str]) -> FileSource | None:
    """Returns the source, if `names` is just one path."""
    source = source_of(names[0])
    is_path = isinstance(source, FileSource) and not registered_source(names[0])
    return source if is_path and len(names) == 1 else None


def train_and_test_names(
    data: Data, options: ReadOptions, eval_only: bool = False
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Returns DATASETS.TRAIN and DATASETS.TEST for --data.

    With `eval_only`, sets that are all named as held out, such as val.json, are scored whole.
    """
    names = names_in(data)
    source = only_export_in(names)
    if source is None:
        if eval_only and _own_splits(names, options) <= {"val", "test"}:
            return (), (name_to_evaluate(names, options),)
        return (MergedSource(names, "train").name,), (MergedSource(names, "val").name,)
    is_unsplit = len(source.parts(options)) == 1
    is_held_out = is_unsplit and split_named_in(source.path.name) in ("val", "test")
    if eval_only and (source.split or is_held_out):
        return (), (source.name,)
    if source.split:
        raise UserError(
            f"--data takes a whole export, but {source.name} names one split.\n"
            f"Use: --data {source.name.rpartition('@')[0]}"
        )
    return (f"{source.name}@train",), (f"{source.name}@val",)


def name_with_none_held_out(names: Sequence[str], options: ReadOptions) -> str | None:
    """Returns the whole of some unsplit sources, for a user who names the test set apart."""
    return None if only_export_in(names) else name_of_unsplit(names, options)


def name_of_unsplit(names: Sequence[str], options: ReadOptions) -> str | None:
    """Returns the name of all the sources' images, or None if any holds some out."""
    if not _own_splits(names, options) <= {"train", None}:
        return None
    return names[0] if len(names) == 1 else MergedSource(tuple(names)).name


def name_to_evaluate(data: Data, options: ReadOptions) -> str:
    """Returns the name of the sources' validation splits, with the whole of any that has none."""
    names = [_scored_part(name, options) for name in names_in(data)]
    return names[0] if len(names) == 1 else MergedSource(tuple(names)).name


def _scored_part(name: str, options: ReadOptions) -> str:
    source = source_of(name)
    has_splits = isinstance(source, FileSource) and len(parts_of(name, source, options)) > 1
    return f"{name}@val" if has_splits else name
