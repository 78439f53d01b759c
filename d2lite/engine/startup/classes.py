"""What a run's classes take from its start weights, or from the run that it resumes."""

import logging
import os
import shlex
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from ...checkpoint.class_rows import are_placeholders
from ...checkpoint.weights import Weights, read_weights
from ...config import CfgNode
from ...config.class_map import (
    CLASS_MAP,
    IGNORE_CLASSES,
    Groups,
    groups_of,
    names_in_map,
    to_entries,
)
from ...config.node import flatten, with_overrides
from ...config.reading import settings_of
from ...data.annotations.class_mapping import check_class_names, for_labels, targets_of
from ...data.annotations.classes import find_class
from ...data.annotations.configuring import training_classes, user_class_count
from ...data.annotations.opening import sources_in
from ...data.annotations.reader import ReadOptions
from ...data.annotations.store import store_of
from ...runtime.errors import UserError
from ...runtime.wording import some_of, suggest
from ...utils.logger import log_first_n

_NAMES, _UNLABELLED = "MODEL.CLASS_NAMES", "DATASETS.UNLABELLED_CLASSES"
_CROWDS, _FULLY_LABELLED = "DATASETS.IGNORE_CROWDS", "DATASETS.FULLY_LABELLED"


class LearnedClasses(NamedTuple):
    """The classes of a model that the user trained, and how its labels were mapped to them."""

    names: tuple[str, ...] = ()
    class_map: tuple[str, ...] = ()
    ignore_classes: tuple[str, ...] = ()

    @classmethod
    def of(cls, weights: Weights) -> "LearnedClasses":
        """A published model has none: nobody who starts from COCO wants to keep its 80 classes."""
        if not weights.is_from_d2lite or are_placeholders(weights.class_names):
            return cls()
        saved = flatten(weights.extras.get("config", {}))
        maps = (tuple(saved.get(key, ())) for key in (CLASS_MAP, IGNORE_CLASSES))
        return cls(weights.class_names, *maps)

    @classmethod
    def at(cls, path: str) -> "LearnedClasses":
        """Reads them from a file on this machine, if there is one."""
        if os.path.exists(os.path.expanduser(path.partition("?")[0])):
            with suppress(UserError):  # loading it will say what is wrong
                return cls.of(read_weights(path))
        return cls()


def classes_for_new_run(
    cfg: CfgNode, learned: LearnedClasses, typed: Collection[str]
) -> dict[str, Any]:
    """Returns the keys with which fine-tuning keeps the weights' classes and class map.

    They are kept if the data shares a class with the weights. Otherwise the task is a new one.
    A name in the user's own class map that nothing has is refused.
    """
    store, options = store_of(cfg), ReadOptions.from_config(cfg)
    _check_fully_labelled(cfg)
    nothing_kept = {_UNLABELLED: ()} if options.unlabelled_classes else {}
    if not (cfg.DATASETS.TRAIN and (learned.names or options.class_map or options.ignore_classes)):
        return nothing_kept
    in_data = store.source_classes((*cfg.DATASETS.TRAIN, *cfg.DATASETS.TEST), options)
    known = [*learned.names, *names_in_map(learned.class_map)]
    everywhere = [*in_data, *known, *learned.ignore_classes, *settings_of(cfg).MODEL.CLASS_NAMES]
    check_class_names(options, everywhere, " and ".join(cfg.DATASETS.TRAIN))
    if len(_missing(in_data, known)) == len(in_data):
        return nothing_kept
    keys = _inherited_maps(options, learned, typed, in_data)
    cfg = with_overrides(cfg, keys)
    keys |= _kept_classes(cfg, learned)
    return keys | {_UNLABELLED: _unlabelled(with_overrides(cfg, keys), learned)}


def _sources_of(names: Sequence[str]) -> set[str]:
    return {os.path.normpath(each) for name in names for each in sources_in(name)}


def _check_fully_labelled(cfg: CfgNode) -> None:
    for name in settings_of(cfg)[_FULLY_LABELLED]:
        if os.path.normpath(name) not in (
            sources := _sources_of([*cfg.DATASETS.TRAIN, *cfg.DATASETS.TEST])
        ):
            raise UserError(
                f"{_FULLY_LABELLED} names {name}, which is not a source of this run. "
                f"{suggest(name, sources)}"
            )


def _inherited_maps(
    options: ReadOptions, learned: LearnedClasses, typed: Collection[str], in_data: Sequence[str]
) -> dict[str, Any]:
    """The labels are read as the weights' were, and then go through the user's own class map."""
    keys: dict[str, Any] = {}
    ignored = _missing(learned.ignore_classes, names_in_map(options.class_map))
    if ignored and not (options.ignore_classes or IGNORE_CLASSES in typed):
        keys[IGNORE_CLASSES] = ignored
        _say(f"As MODEL.WEIGHTS was trained, {IGNORE_CLASSES} is {','.join(ignored)}.")
    theirs = {
        name: tuple(kept)
        for name, members in groups_of(learned.class_map).items()
        if (kept := _missing(members, options.ignore_classes))
    }
    if theirs and options.class_map:
        own = groups_of(options.class_map)  # in which vehicle=car takes no truck, but vehicle does
        unlisted = _missing(list(theirs), [each for members in own.values() for each in members])
        listed = {name: members for name, members in theirs.items() if name not in unlisted}
        keys[CLASS_MAP] = entries = to_entries(for_labels(listed, own))
        _say(f"With the classes that MODEL.WEIGHTS merged, {CLASS_MAP} is {','.join(entries)}.")
    elif theirs and CLASS_MAP not in typed:
        keys[CLASS_MAP] = entries = to_entries(theirs)
        _say(f"As MODEL.WEIGHTS was trained, {CLASS_MAP} is {','.join(entries)}.")
        if new := _missing(in_data, [*names_in_map(entries), *ignored, *options.ignore_classes]):
            wider = ",".join(to_entries({name: [name] for name in (*theirs, new[0])}))
            _say(
                f"That leaves out {some_of(map(repr, new))}. To learn a class, list it after the "
                f"model's own: --classes {shlex.quote(wider)}"
            )
    return keys


def _kept_classes(cfg: CfgNode, learned: LearnedClasses) -> dict[str, Any]:
    """The weights' classes and then the new ones, unless the user has chosen the classes."""
    keys = settings_of(cfg)
    if keys.MODEL.CLASS_NAMES or keys.DATASETS.CLASS_MAP:
        return {}
    own = training_classes(cfg, store_of(cfg), len(learned.names))
    theirs = _missing(learned.names, keys.DATASETS.IGNORE_CLASSES)
    classes, absent = (*theirs, *_missing(own, theirs)), _missing(theirs, own)
    if not absent or user_class_count(cfg) not in (None, len(classes)):
        return {}
    _say(
        f"The data lacks {some_of(map(repr, absent))}, which the model keeps from MODEL.WEIGHTS. "
        "To choose the classes, add --classes."
    )
    return {_NAMES: classes}


def _unlabelled(cfg: CfgNode, learned: LearnedClasses) -> list[str]:
    """The learned classes with no training object, which would otherwise be unlearned."""
    complete = set(map(os.path.normpath, settings_of(cfg)[_FULLY_LABELLED]))
    if _sources_of(cfg.DATASETS.TRAIN) <= complete:
        return []
    names = list(learned.names)
    if groups := groups_of(settings_of(cfg)[CLASS_MAP]):
        taken = set(targets_of(groups, names).values())
        names = [name for index, name in enumerate(groups) if index in taken]
    return _missing(names, _with_objects(cfg))


def _with_objects(cfg: CfgNode) -> list[str]:
    datasets = (store_of(cfg).read(n, ReadOptions.from_config(cfg)) for n in cfg.DATASETS.TRAIN)
    return [each.classes[index] for each in datasets for index in +each.stats.objects_by_class]


def _missing(names: Sequence[str], among: Sequence[str]) -> list[str]:
    return [name for name in names if find_class(name, among) is None]


def _say(message: str) -> None:
    log_first_n(logging.INFO, message, key="message")


def _was_widened(own: Groups, saved: Groups) -> bool:
    """Whether `saved` is `own` with the further members that `_inherited_maps` appends."""
    starts = {name: members[: len(own.get(name, ()))] for name, members in saved.items()}
    return own != saved and list(own.items()) == list(starts.items())


def with_saved_classes(
    cfg: CfgNode, saved_cfg: Mapping[str, Any], names: Sequence[str], typed: Collection[str]
) -> CfgNode:
    """Returns `cfg` reading its labels as a saved run with the classes `names` did."""
    saved, own = flatten(saved_cfg), settings_of(cfg)
    keys = {key: own[key] or saved.get(key, ()) for key in (CLASS_MAP, IGNORE_CLASSES)}
    # Runs of earlier releases lack these keys, and taught as background whatever had no label.
    keys |= {_CROWDS: saved.get(_CROWDS, False), _UNLABELLED: saved.get(_UNLABELLED, ())}
    keys[_FULLY_LABELLED] = own[_FULLY_LABELLED] or saved.get(_FULLY_LABELLED, ())
    keys = {key: keys[key] for key in keys if key not in typed}
    if _was_widened(groups_of(own[CLASS_MAP]), groups_of(saved.get(CLASS_MAP, ()))):
        keys[CLASS_MAP] = saved[CLASS_MAP]
        _say(f"As the run began, {CLASS_MAP} is {','.join(saved[CLASS_MAP])}.")
    cfg = with_overrides(cfg, keys)
    if own.MODEL.CLASS_NAMES or are_placeholders(names) or not cfg.DATASETS.TRAIN:
        return cfg
    # A class with no object may have come from the start weights, or be listed only since.
    listed = training_classes(cfg, store_of(cfg), len(names))
    is_changed = _missing(_with_objects(cfg), names) or _missing(
        names, [*listed, *saved.get(_UNLABELLED, ())]
    )
    is_same_set = len(listed) == len(names) and not _missing(listed, names)
    return cfg if is_changed or is_same_set else with_overrides(cfg, {_NAMES: names})
