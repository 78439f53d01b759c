"""Recognises the names that tools give to splits, and splits a set that has none."""

import functools
import itertools
import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...runtime.errors import UserError
from ...runtime.seeding import derive_seed
from ...runtime.wording import count_of, some_of
from ...utils.logger import log_first_n
from ..identity import file_digests
from ..near_duplicates import nearest_duplicates, signatures
from .dataset import CleanDataset
from .groups import group_keys, with_stretches
from .reader import WHOLE, RawDataset, ReadOptions

SPLITS = ("train", "val", "test")
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "eval"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
TRAINVAL = "trainval"  # VOC's name for training and validation together

_SEEDS = 2**63  # how many values `derive_seed` has
# Shares of a set. A large group may be lent to the other side, and the largest is cut up.
_LARGE_GROUP, _LARGEST_GROUP = 0.05, 0.9

# Words that tools put beside a split's name, as in instances_val2017 and obj_train_data.
_FILLER = re.compile(r"instances|annotations?|coco|data(set)?|set|split|obj|images?|imgs?|labels?")


class TooFewImages(UserError):
    """A set that cannot be split."""


def warn_once(message: str) -> None:
    """Logs a warning, unless this very text has been logged before."""
    log_first_n(logging.WARNING, message, key="message")


def _words(name: str) -> list[str]:
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return re.findall("[a-z]+", re.sub(r"train[\W_]*val(id|idation)?", TRAINVAL, spaced))


def split_named_in(name: str) -> str | None:
    """Returns the split that a name mentions, such as "val" for cats_valid.json, or None."""
    return next((SPLIT_WORDS[word] for word in reversed(_words(name)) if word in SPLIT_WORDS), None)


@functools.lru_cache(1024)
def split_called(name: str) -> str | None:
    """Returns the split that a name stands for and nothing else, as val2017 does, or None."""
    words = [word for word in _words(name) if not _FILLER.fullmatch(word)]
    return SPLIT_WORDS.get(words[0]) if len(words) == 1 else None


def split_of_folders(folders: Sequence[str]) -> str | None:
    """Returns the split that the innermost of some nested folders stands for, or None."""
    return next(filter(None, map(split_called, reversed(folders))), None)


def may_be_a_split(name: str) -> bool:
    """Whether a name mentions a split, or is VOC's "trainval"."""
    return split_named_in(name) is not None or TRAINVAL in _words(name)


def one_for_each_split(paths: Sequence[Path], kind: str) -> dict[str, Path]:
    """Assigns label files or folders to splits by their names, and refuses if that is ambiguous."""
    if len(paths) < 2:
        return {WHOLE: paths[0]} if paths else {}
    candidates = defaultdict(list)
    for path in paths:
        candidates[split_named_in(path.name)].append(path)
    if "train" not in candidates and "val" not in candidates:
        candidates["train"] = [path for path in paths if TRAINVAL in _words(path.name)]
    chosen = {split: _plainest(candidates[split], kind) for split in SPLITS if candidates[split]}
    if len(chosen) < 2 and "train" not in chosen:
        raise UserError(f"{paths[0].parent} holds several {kind}. Name one of: {some_of(paths)}")
    if others := [path for path in paths if path not in chosen.values()]:
        warn_once(f"Using {some_of(chosen.values())}, and not {some_of(others)}.")
    return chosen


def _plainest(paths: list[Path], kind: str) -> Path:
    """The only path, or the only one whose name is the split's and no more."""
    plain = [path for path in paths if split_called(path.stem)] or paths
    if len(plain) > 1:
        raise UserError(
            f"{paths[0].parent} holds several {kind} for one split: {some_of(plain)}.\n"
            "Remove the extra ones, or name those to use in DATASETS.TRAIN and DATASETS.TEST."
        )
    return plain[0]


def group_by_split(files: Iterable[Path], root: Path) -> dict[str, list[Path]]:
    """Groups the files of a set by the split folders that they lie in, if there are several."""
    groups, depth, listed = defaultdict(list), len(root.parts), list(files)
    for file in listed:
        groups[split_of_folders(file.parts[depth:-1]) or WHOLE].append(file)
    if len(groups.keys() - {WHOLE}) < 2:
        if not groups.keys() & {"val", "test"} or WHOLE not in groups:
            return {WHOLE: listed} if listed else {}
        groups["train"] = groups.pop(WHOLE)  # what is not held out is for training
    if strays := groups.pop(WHOLE, None):
        warn_once(f"Not using {count_of(len(strays), 'file')} outside any split: {some_of(strays)}")
    return dict(groups)


def side_of(raw: RawDataset, split: str, options: ReadOptions) -> RawDataset:
    """Returns the "train" or "val" side of a set that has no splits of its own."""
    files = [str(record.get("file_name")) for record in raw.records]
    names = _names_of(files)
    if len(set(names)) < 2:
        raise TooFewImages(
            f"{raw.source} has too few images to split into train and val.\n"
            "Label more. To train on it with no score, add: DATASETS.VAL_FRACTION 0"
        )
    if options.split_by == "name":
        is_held_out = _held_out_by_rank(names, options)
    else:
        digests, trained = file_digests(files), set(options.keep_in_training)
        keys = []
        if options.split_by == "group":
            keys = with_lone_scene_cut(files, group_keys(files), raw.source)
        if len(set(keys)) < 2:
            keys = [digest or name for digest, name in zip(digests, names)]
        if len(set(keys)) < 2:
            keys = names
        trained_keys = {key for key, digest in zip(keys, digests) if digest in trained}
        is_held_out = _held_out_by_hash(keys, trained_keys, options)
    numbered = ({"image_id": position, **record} for position, record in enumerate(raw.records))
    kept = [each for each, is_val in zip(numbered, is_held_out) if is_val == (split == "val")]
    share = f"@{split} is {len(kept):,} of its {len(names):,} images"
    log_first_n(logging.INFO, f"{raw.source} has no splits, so {share}.", key="message")
    return replace(raw, records=kept)


def sides_beside_splits(files: list[str], sides: list[str], source: str) -> list[str]:
    """Returns `sides` with a split for each new image, whose own is "".

    It trains, unless it belongs with held-out images. Where its group is on several sides already,
    it goes with the image that it is most like.
    """
    keys = group_keys(files)
    if "train" not in sides:  # a set of one scene would be held out whole
        keys = with_lone_scene_cut(files, keys, source)
    claims: defaultdict[object, set[str]] = defaultdict(set)
    for key, side in zip(keys, sides):
        claims[key] |= {side} - {""}
    placed = [
        side or min(claims[key], key=SPLITS.index, default="train")
        for key, side in zip(keys, sides)
    ]
    disputed = [row for row, key in enumerate(keys) if len(claims[key]) > 1]
    new, old = ([row for row in disputed if bool(sides[row]) == is_old] for is_old in (False, True))
    if new:
        queries, references = (signatures(files[row] for row in rows) for rows in (new, old))
        for row, match in zip(new, nearest_duplicates(queries, references).tolist()):
            placed[row] = sides[old[match]] if match >= 0 else placed[row]
    return placed


def _names_of(files: list[str]) -> list[str]:
    names = [os.path.basename(file) for file in files]
    if len(set(names)) != 1:
        return names
    paths = [os.path.abspath(file) for file in files]  # each image has a folder of its own
    common = os.path.commonpath(paths)
    return [os.path.relpath(path, common) for path in paths]


def with_lone_scene_cut(files: list[str], whole: list[str], source: str) -> list[str]:
    """Returns the keys of `whole` groups, with one that is nearly all of `source` in stretches."""
    keys = with_stretches(files, whole, _LARGEST_GROUP)
    if len(set(keys)) > len(set(whole)):
        warn_once(
            f"Nearly all the images of {source} are frames of one video, or show one scene, so "
            "stretches of them are held out. Scores on those say little about another scene."
        )
    return keys


def _held_out_by_hash(keys: list[str], kept: set[str], options: ReadOptions) -> list[bool]:
    """A side depends on the key alone, unless that is `kept` in training or a side is too small."""
    sizes = Counter(keys)
    draws = {key: _SEEDS if key in kept else derive_seed(options.split_seed, key) for key in sizes}
    ranked = sorted(sizes, key=draws.__getitem__)
    held_out = {key for key in ranked if draws[key] < options.val_fraction * _SEEDS}
    if options.split_by == "group":
        free = {key: sizes[key] for key in ranked if key not in kept}
        _lend_large_groups(held_out, free, len(keys), options.val_fraction)
        ranked.sort(key=lambda key: 2 * sizes[key] > len(keys))  # most of a set is never lent
    held_out = held_out or {ranked[0]}
    if len(held_out) == len(ranked):
        held_out.remove(ranked[-1])
    return [key in held_out for key in keys]


def _lend_large_groups(
    held_out: set[str], sizes: dict[str, int], total: int, fraction: float
) -> None:
    """Moves whole groups if chance would hold out most of a set, or next to none of it.

    `sizes` has the groups that may move, in the order of their draws.
    """
    count = sum(sizes[key] for key in held_out)
    least, most = fraction / 4 * total, max(0.5, 1.5 * fraction) * total
    large = [key for key, size in sizes.items() if size > max(_LARGE_GROUP * total, 1)]
    for key in sorted(large, key=sizes.__getitem__)[::-1]:
        if key in held_out and count > most:
            held_out.remove(key)
            count -= sizes[key]
    for key in large:
        if key not in held_out and count < least and count + sizes[key] <= most:
            held_out.add(key)
            count += sizes[key]


def _held_out_by_rank(names: list[str], options: ReadOptions) -> list[bool]:
    """The names with the lowest hashes, as the runs of release 0.2 and earlier were split."""
    counts = Counter(names)
    ranked = sorted(counts, key=lambda name: derive_seed(options.split_seed, name))
    size = min(max(round(len(ranked) * options.val_fraction), 1), len(ranked) - 1)
    if options.max_val_images:  # holding out more than the run did would take its training images
        totals = itertools.accumulate(counts[name] for name in ranked[:size])
        size = max(sum(total <= options.max_val_images for total in totals), 1)
    held_out = set(ranked[:size])
    return [name in held_out for name in names]


def before_growth(
    whole: CleanDataset, summaries: Mapping[str, Sequence[Any]], name: str, seed: int
) -> tuple[CleanDataset, int] | None:
    """Finds a run's split by name in a set that has grown since, or returns None.

    A checkpoint's `summaries` hold only each side's size and fingerprint. The guesses that those
    can confirm are that the run had the images that are listed first, or the oldest files.

    Returns the run's training set `name`, and how many images now rank with its held-out ones.
    """
    stored = {each["name"]: each for sets in summaries.values() for each in sets}
    train, val = stored.get(name), stored.get(name.removesuffix("@train") + "@val")
    files = [image.file_name for image in whole.stats.images]
    if not (train and val) or train["images"] + val["images"] >= len(files):
        return None
    draws = [derive_seed(seed, each) for each in _names_of(files)]
    times = [os.path.getmtime(file) if os.path.exists(file) else 0 for file in files]
    for order in (range(len(files)), sorted(range(len(files)), key=times.__getitem__)):
        ranked = sorted(order[: train["images"] + val["images"]], key=draws.__getitem__)
        trained, limit = ranked[val["images"] :], draws[ranked[val["images"] - 1]]
        if whole.stats.fingerprint_of(trained) == train["fingerprint"]:
            return whole.subset(trained), sum(draw <= limit for draw in draws)
    return None
