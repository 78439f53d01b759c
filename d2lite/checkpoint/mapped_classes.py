"""--classes for a model that is already trained: it maps the detections, and the labels alike."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..config import CfgNode
from ..config.class_map import (
    CLASS_MAP,
    IGNORE_CLASSES,
    OUTPUT_CLASSES,
    Groups,
    groups_of,
    names_in_map,
    to_entries,
)
from ..config.node import flatten, with_overrides
from ..config.reading import settings_of
from ..data.annotations.class_mapping import followed_by, for_labels, targets_of, unknown_class
from ..data.annotations.classes import find_class
from ..data.annotations.configuring import user_class_count
from ..modeling.architectures import describe_model
from ..runtime.errors import UserError


def with_class_map(cfg: CfgNode, saved_cfg: Mapping[str, Any], source: str) -> CfgNode:
    """Returns `cfg` with the class map of its weights, followed by any other that it has.

    Args:
        cfg: a config whose MODEL.CLASS_NAMES are those of the network.
        saved_cfg: the config that the weights hold, if any.
        source: the weights' file, for messages.
    """
    saved, keys = flatten(saved_cfg), settings_of(cfg)
    trained, asked = tuple(saved.get(CLASS_MAP, ())), keys[CLASS_MAP]
    ignored = tuple(dict.fromkeys((*saved.get(IGNORE_CLASSES, ()), *keys[IGNORE_CLASSES])))
    outputs = keys[OUTPUT_CLASSES] or tuple(saved.get(OUTPUT_CLASSES, ()))
    values: dict[str, Any] = {CLASS_MAP: trained, IGNORE_CLASSES: ignored, OUTPUT_CLASSES: outputs}
    if asked and asked != trained:
        numbers = map(str, range(user_class_count(cfg) or 0))
        network = tuple(cfg.MODEL.CLASS_NAMES or numbers)
        own, wanted = groups_of(outputs) or {name: (name,) for name in network}, groups_of(asked)
        _check_names(wanted, list(own), names_in_map(trained), source)
        values[CLASS_MAP] = to_entries(for_labels(groups_of(trained), wanted))
        mapped = followed_by(own, wanted)
        if list(mapped.items()) != [(name, (name,)) for name in network]:
            _check_tasks(cfg, source)
            values |= {OUTPUT_CLASSES: to_entries(mapped), "MODEL.CLASS_NAMES": network}
    return with_overrides(cfg, values)


def classes_known_to(header: Mapping[str, Any]) -> list[str]:
    """Returns the classes in a model's file, and the names that its labels had for them."""
    saved = flatten(header.get("config", {}))
    mapped = [*names_in_map(saved.get(CLASS_MAP, ())), *saved.get(IGNORE_CLASSES, ())]
    return [*map(str, header.get("class_names", ())), *mapped]


def _check_names(wanted: Groups, classes: list[str], mapped: Sequence[str], source: str) -> None:
    """Each group needs a class of the model's. One that has such a name may list label names."""
    found = set(targets_of(wanted, classes).values())
    for index, (name, members) in enumerate(wanted.items()):
        known = [*classes, *mapped] if index in found else classes
        missing = [each for each in members if find_class(each, known) is None]
        if index not in found or (missing and find_class(name, classes) is None):
            raise unknown_class((*missing, name)[0], classes, source)


def _check_tasks(cfg: CfgNode, source: str) -> None:
    if "sem_seg" in describe_model(cfg).tasks:
        raise UserError(
            f"{source} classifies pixels, and --classes maps only a trained model's objects.\n"
            "Leave it out, or give it to: d2lite train"
        )
