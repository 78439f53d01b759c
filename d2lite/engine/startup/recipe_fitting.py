"""Fits a recipe to a training set and to the machine, with a reason for each choice."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from tabulate import tabulate

from ...config import CfgNode
from ...config.node import to_dict
from ...config.reading import settings_of
from ...data.annotations.dataset import CleanDataset, ImageFacts
from ...data.annotations.selection import images_in_epoch
from ...data.keypoints import keypoint_settings
from ...modeling.architectures import PROPOSALS_A_DETECTION, describe_model
from ...runtime.wording import count_of
from ...tiling.grid import TASKS, Tiling
from .object_sizes import ObjectSizes

_SURVEYED_IMAGES = 2000
_SMALL, _LARGE = 0.05, 0.95  # the quantiles that stand for small and for large objects
_LEGIBLE = 40  # pixels. A small object gains little from being shown larger
_BEYOND_A_WINDOW = 1.5  # how much larger than any in training an object may be, and still be found
_WIDEST_WINDOW = 1.5  # times the recipe's
_SMALL_INPUT = 384  # pixels. Only large objects are a reason to train on a smaller image
_STRIDE = 32  # pixels, of a backbone's last stage
_SMALLEST_ANCHOR, _LEAST_SPREAD = 12, 1.5
_STEPS_FOR_EPOCH, _MOST_STEPS = 10, 30_000  # an "epoch" of few images has at least these steps
_SMALL_BATCH = 2
# Fewer images get the fewest steps with either batch, and more have steps enough.
_IMAGES_FOR_SMALL_BATCH = range(40, 401)
_LEAST_SGD_RATE = 0.005
_CACHE_MB, _CACHED_IMAGES = 500, 500


class Choice(NamedTuple):
    """A value for a config key. It has no reason if it only follows from another choice."""

    key: str
    value: Any
    reason: str = ""


@dataclass(frozen=True)
class _Facts:
    train: Sequence[CleanDataset]
    test: Sequence[CleanDataset]
    images: list[ImageFacts]
    epoch_length: int  # images
    most_in_an_image: int  # objects, in training or validation
    sizes: ObjectSizes
    recipe: CfgNode
    given: Collection[str]
    workers: int | None


def fit_recipe(
    cfg: CfgNode,
    recipe: CfgNode,
    train: Sequence[CleanDataset],
    test: Sequence[CleanDataset],
    given: Collection[str],
    kept: Mapping[str, Any],
    workers: int | None = None,
) -> list[Choice]:
    """Sets the keys of `cfg` that depend on the data, and returns the choices that have a reason.

    Args:
        cfg: the recipe with the user's overrides. It is changed in place.
        recipe: the recipe without them.
        train: the training sets.
        test: the validation sets, whose most crowded image must fit the detection limit too.
        given: the keys that the user set, which are left as they are.
        kept: values by key that trained weights depend on. They replace what would be chosen.
        workers: how many will share each batch, if that is known.
    """
    images = [image for each in train for image in each.stats.images]
    most = max(each.stats.most_in_an_image for each in (*train, *test))
    sizes = ObjectSizes.measure(train, _SURVEYED_IMAGES)
    facts = _Facts(
        train, test, images, images_in_epoch(cfg, train), most, sizes, recipe, given, workers
    )
    steps, choices = _steps(cfg, facts), []
    # Each choice is applied before the next is made, which can then read the value that won.
    for key, value, reason in (choice for step in steps for choice in step(cfg, facts)):
        if key in given:
            reason = "set by you"
        elif to_dict(kept.get(key, value)) != to_dict(value):
            value, reason = kept[key], reason and "as the weights were trained"
        if key not in given:
            cfg.merge_from_other_cfg({key: value})
        if reason:
            choices.append(Choice(key, to_dict(attrgetter(key)(cfg)), reason))
    return choices


def describe_choices(choices: Sequence[Choice]) -> str:
    """Returns an indented table of the keys, their values and the reasons."""
    rows = [(key, str(value).replace(" ", ""), reason) for key, value, reason in choices]
    lines = tabulate(rows, tablefmt="plain", disable_numparse=True).splitlines()
    return "\n".join(f"  {line}" for line in lines)


def _steps(cfg: CfgNode, facts: _Facts) -> list[Callable[[CfgNode, _Facts], Iterator[Choice]]]:
    asked = settings_of(cfg).RECIPE.FIT
    by_size = [("input_size", _window), ("input_size", _input_size), ("anchors", _anchors)]
    named = [*(by_size if len(facts.sizes) else []), ("precision", _precision), ("batch", _batch)]
    optional = [step for name, step in named if name in asked]
    first = [_training_sizes, _optimizer, _schedule, _masks, _oriented_boxes, _keypoints, _tiles]
    return [*first, *optional, _detection_limit, _length, _scoring, _image_cache]


# Keys that the user set, and that the recipe as it stands would ignore or misread


def _first_given(facts: _Facts, *starts: str) -> str | None:
    return next((key for key in facts.given if key.startswith(starts)), None)


def _training_sizes(cfg: CfgNode, facts: _Facts) -> Iterator[Choice]:
    key = _first_given(facts, "INPUT.MIN_SIZE_TRAIN", "INPUT.MAX_SIZE_TRAIN", "INPUT.CROP")
    if key and settings_of(facts.recipe).INPUT.SCALE_JITTER.ENABLED:
        yield Choice("INPUT.SCALE_JITTER.ENABLED", False, f"it would ignore your {key}")
        if not settings_of(cfg).INPUT.SCALE_JITTER.ENABLED and not cfg.INPUT.CROP.ENABLED:
            size = min(max(cfg.INPUT.MIN_SIZE_TRAIN), cfg.INPUT.MAX_SIZE_TRAIN)
            yield Choice("INPUT.MIN_SIZE_TEST", size, "the largest size in training")
            yield Choice("INPUT.MAX_SIZE_TEST", cfg.INPUT.MAX_SIZE_TRAIN)


def _optimizer(cfg: CfgNode, facts: _Facts) -> Iterator[Choice]:
    if settings_of(facts.recipe).SOLVER.OPTIMIZER == "SGD":
        return
    if cfg.SOLVER.BASE_LR >= _LEAST_SGD_RATE:
        yield Choice("SOLVER.OPTIMIZER", "SGD", "your SOLVER.BASE_LR suits only SGD")
    elif cfg.SOLVER.NESTEROV:
        yield Choice("SOLVER.OPTIMIZER", "SGD", "only it has Nesterov momentum")
    if settings_of(cfg).SOLVER.OPTIMIZER == "SGD":
        yield Choice("SOLVER.BASE_LR", 0.01, "usual for SGD")
        yield Choice("SOLVER.WEIGHT_DECAY", 0.0001, "usual for SGD")
        yield Choice("SOLVER.BACKBONE_LR_FACTOR", 1.0)


def _schedule(cfg: CfgNode, facts: _Facts) -> Iterator[Choice]:
    key = _first_given(facts, "SOLVER.STEPS", "SOLVER.GAMMA")
    if key and facts.recipe.SOLVER.LR_SCHEDULER_NAME != "WarmupMultiStepLR":
        yield Choice("SOLVER.LR_SCHEDULER_NAME", "WarmupMultiStepLR", f"only it uses your {key}")


# What the model sees and predicts


def _masks(cfg: CfgNode, facts: _Facts) -> Iterator[Choice]:
    with_mask = sum(each.stats.with_mask for each in facts.train)
    if "rbox" in describe_model(cfg).task_keys and any(e.stats.tilted for e in facts.train):
        with_mask -= sum(each.stats.quadrilaterals for each in facts.train)  # they are the boxes
    objects = sum(each.stats.objects for each in facts.train)
    if key := describe_model(cfg).task_keys.get("segm"):
        yield Choice(key, 2 * with_mask > objects, f"{with_mask:,} of {objects:,} objects have one")


def _oriented_boxes(cfg: CfgNode, facts: _Facts) -> Iterator[Choice]:
    tilted = sum(each.stats.tilted for each in facts.train)
    objects = sum(each.stats.objects for each in facts.train)
    if tilted and (key := describe_model(cfg).task_keys.get("rbox")):
        yield Choice(key, True, f"{tilted:,} of {objects:,} boxes are tilted")


def _keypoints(cfg: CfgNode, facts: _Facts) -> Iterator[Choice]:
    key = describe_model(cfg).task_keys.get("keypoints")
    if not key or not any(image.keypoints for image in facts.images):
        return
    counts = sorted({count for each in facts.train for count in each.stats.keypoint_counts})
    reason = f"the objects have {' or '.join(map(str, counts))} keypoints"
    yield Choice(key, len(counts) == 1, reason + ", and a model has one number" * (len(counts) > 1))
    for key, value in keypoint_settings(cfg, facts.train).items():
        yield Choice(key, value)


def _tiles(cfg: CfgNode, facts: _Facts) -> Iterator[Choice]:
    if set(describe_model(cfg).tasks) <= set(TASKS):
        size, reason = facts.sizes.tile_advice(cfg) or (0, "whole images show the objects")
        yield Choice("INPUT.TILE.SIZE", size, reason)


def _window(cfg: CfgNode, facts: _Facts) -> Iterator[Choice]:
    """Widens the window for a class that is always large, which smaller objects cannot teach."""
    jitter, sizes = settings_of(cfg).INPUT.SCALE_JITTER, facts.sizes
    if not jitter.ENABLED:
        return
    least, shares = facts.recipe.INPUT.SCALE_JITTER.WINDOW, _shares(cfg, facts)
    size = min(_LEGIBLE / sizes.quantile(shares, _SMALL), facts.recipe.INPUT.MIN_SIZE_TEST)
    usual = sizes.largest_median(shares)
    window = _in_strides(usual * size, least, _WIDEST_WINDOW * least)
    reason = f"the largest class is usually {usual:.0%} as large as its image"
    yield Choice("INPUT.SCALE_JITTER.WINDOW", window, reason)
    if key := describe_model(cfg).sampled_regions_key:
        yield Choice(key, round(attrgetter(key)(facts.recipe) * _widening(cfg, facts)))


def _input_size(cfg: CfgNode, facts: _Facts) -> Iterator[Choice]:
    """Chooses a size that suits both small and large objects, and the scales to train at."""
    options, sizes, largest = settings_of(cfg).INPUT, facts.sizes, facts.recipe.INPUT.MIN_SIZE_TEST
    if not options.SCALE_JITTER.ENABLED:
        return
    shares, window = _shares(cfg, facts), options.SCALE_JITTER.WINDOW
    small, large = (sizes.quantile(shares, share) for share in (_SMALL, _LARGE))
    fits = min(_BEYOND_A_WINDOW * window / large, window / sizes.largest_median(shares))
    size = _in_strides(min(_LEGIBLE / small, fits), largest // 2, largest)
    reason = (
        f"small objects are then {small * size:.0f} pixels across, and large {large * size:.0f}"
    )
    if options.TILE.SIZE:
        size, reason = largest, "the size of a tile was chosen for it"
    yield Choice("INPUT.MIN_SIZE_TEST", min(size, options.MAX_SIZE_TEST), reason)
    size = options.MIN_SIZE_TEST or size
    yield Choice("INPUT.MAX_SIZE_TEST", size * facts.recipe.INPUT.MAX_SIZE_TEST // largest)

    large = sizes.quantile(sizes.in_input(cfg), _LARGE)
    low, high = options.SCALE_JITTER.RANGE
    # Any lower, and the window would be mostly padding, or the objects needlessly small.
    low = max(low, min(window / large / 2, _SMALL_INPUT / largest), min(0.85 * window / size, 0.75))
    reason = f"windows of {window} pixels then hold large objects, of {large:.0f}, whole"
    yield Choice("INPUT.SCALE_JITTER.RANGE", [round(low, 2), high], reason)


def _shares(cfg: CfgNode, facts: _Facts) -> np.ndarray:
    """Each object's size, as a share of the short side of the model's input."""
    return facts.sizes.in_input(cfg) / (cfg.INPUT.MIN_SIZE_TEST or facts.recipe.INPUT.MIN_SIZE_TEST)


def _in_strides(pixels: float, least: float, most: float) -> int:
    return int(np.clip(round(pixels / _STRIDE) * _STRIDE, least, most))


def _widening(cfg: CfgNode, facts: _Facts) -> float:
    """How many times wider than the recipe's the window is, if windows are fitted."""
    jitter = settings_of(cfg).INPUT.SCALE_JITTER
    if "input_size" not in settings_of(cfg).RECIPE.FIT:
        return 1
    widening = jitter.WINDOW / facts.recipe.INPUT.SCALE_JITTER.WINDOW
    return float(np.clip(widening, 1, _WIDEST_WINDOW)) if jitter.ENABLED else _WIDEST_WINDOW


def _anchors(cfg: CfgNode, facts: _Facts) -> Iterator[Choice]:
    model = describe_model(cfg)
    if not model.anchor_keys:
        return
    sizes, levels, (sizes_key, ratios_key) = facts.sizes, model.anchor_levels, model.anchor_keys
    small, large = (sizes.quantile(sizes.in_input(cfg), share) for share in (_SMALL, _LARGE))
    # One head serves every level, so the anchors double as the strides do. Each level has two.
    steps = 2 ** (np.arange(2 * levels).reshape(levels, 2) / 2)
    middle = math.sqrt(0.6 * small * large)  # scale jitter shows the objects smaller too
    least = np.clip(middle / math.sqrt(steps.max()), _SMALLEST_ANCHOR, _STRIDE)
    reason = f"most objects are {small:.0f} to {large:.0f} pixels across"
    yield Choice(sizes_key, (least * steps).round().astype(int).tolist(), reason)

    shapes = sizes.boxes[:, 1] / sizes.boxes[:, 0]
    wide, usual, tall = (sizes.quantile(shapes, share) for share in (0.1, 0.5, 0.9))
    ratios = np.clip(
        [min(wide, usual / _LEAST_SPREAD), usual, max(tall, usual * _LEAST_SPREAD)], 0.05, 20
    )
    reason = f"most are {wide:.2g} to {tall:.2g} times as tall as wide"
    yield Choice(ratios_key, [ratios.round(2).tolist()], reason)


def _tiles_in_an_image(cfg: CfgNode, facts: _Facts) -> int:
    """The number of tiles in an image of the middle size, which is 1 without tiles."""
    tiling, images = Tiling.from_config(cfg), facts.images
    if tiling is None or not images:
        return 1
    middle = sorted(images, key=lambda image: image.width * image.height)[len(images) // 2]
    return len(tiling.tiles(middle.width, middle.height))


def _detection_limit(cfg: CfgNode, facts: _Facts) -> Iterator[Choice]:
    most, tiles, model = facts.most_in_an_image, _tiles_in_an_image(cfg, facts), describe_model(cfg)
    reason = f"the most crowded image has {count_of(most, 'object')}"
    if tiles > 1:  # the limit is for each tile, and objects gather in a few of them
        most, reason = math.ceil(most / math.sqrt(tiles)), f"{reason}, in about {tiles} tiles"
    limit = model.detection_limit_for(most)
    if limit < most:
        reason += f", but this model finds at most {limit:,} at once. For more, add --tile"
    yield Choice("TEST.DETECTIONS_PER_IMAGE", max(cfg.TEST.DETECTIONS_PER_IMAGE, limit), reason)
    needed = PROPOSALS_A_DETECTION * cfg.TEST.DETECTIONS_PER_IMAGE
    for key in model.proposal_keys:
        own = attrgetter(key)(cfg)
        yield Choice(key, max(own, needed), "every detection needs proposals" * (own < needed))


# How the run goes


def _precision(cfg: CfgNode, facts: _Facts) -> Iterator[Choice]:
    if cfg.MODEL.DEVICE != "cpu":
        yield Choice("SOLVER.AMP.ENABLED", True, "a GPU needs less time and memory in float16")
        yield Choice("SOLVER.AMP.DTYPE", "float16")
        return
    is_fast = torch.cpu._is_avx512_bf16_supported()  # which processors with AMX have too
    reason = f"this processor has {'' if is_fast else 'no '}instructions for bfloat16"
    yield Choice("SOLVER.AMP.ENABLED", is_fast, reason)
    yield Choice("SOLVER.AMP.DTYPE", "bfloat16")


def _batch(cfg: CfgNode, facts: _Facts) -> Iterator[Choice]:
    """Gives a small set more steps from the same epochs."""
    can_be_shared = facts.workers is not None and facts.workers <= _SMALL_BATCH
    is_free = not _first_given(facts, "SOLVER.MAX_ITER", "SOLVER.REFERENCE_WORLD_SIZE")
    is_small = (
        facts.epoch_length in _IMAGES_FOR_SMALL_BATCH and not settings_of(cfg).INPUT.TILE.SIZE
    )
    if is_small and is_free and can_be_shared:
        yield Choice("SOLVER.IMS_PER_BATCH", _SMALL_BATCH, "a small set gains from more steps")
    else:  # a resumed run then keeps its own
        yield Choice("SOLVER.IMS_PER_BATCH", cfg.SOLVER.IMS_PER_BATCH)


def _length(cfg: CfgNode, facts: _Facts) -> Iterator[Choice]:
    solver, epochs = settings_of(cfg).SOLVER, settings_of(cfg).RECIPE.EPOCHS
    if "RECIPE.EPOCHS" not in facts.given:  # a wider window shows more of its image
        epochs = math.ceil(epochs / _widening(cfg, facts))
    steps_an_epoch = facts.epoch_length / solver.IMS_PER_BATCH
    reason = (
        f"{epochs} epochs of {count_of(facts.epoch_length, 'image')}, {solver.IMS_PER_BATCH} a step"
    )
    # The tiles of one image are much alike, so they count for less than as many images.
    repeats = round(math.sqrt(_tiles_in_an_image(cfg, facts)))
    if repeats > 1:
        reason += f", times {repeats} for their tiles"
    wanted = math.ceil(epochs * repeats * steps_an_epoch / 100) * 100
    steps = min(max(wanted, _STEPS_FOR_EPOCH * epochs), _MOST_STEPS)
    if steps != wanted:
        reason = f"the {'fewest' if steps > wanted else 'most'} steps, in place of {reason}"
    if solver.EPOCHS:
        steps = math.ceil(solver.EPOCHS * steps_an_epoch)
        reason = f"your SOLVER.EPOCHS of {count_of(facts.epoch_length, 'image')}"
    yield Choice("SOLVER.MAX_ITER", steps, reason)

    steps, recipe = steps if solver.EPOCHS else solver.MAX_ITER, facts.recipe.SOLVER
    yield Choice("SOLVER.STEPS", [step * steps / recipe.MAX_ITER for step in recipe.STEPS])
    yield Choice("SOLVER.WARMUP_ITERS", min(recipe.WARMUP_ITERS, steps // 4))
    yield Choice("SOLVER.CHECKPOINT_PERIOD", max(steps // 5, 50))
    yield Choice("TEST.EVAL_PERIOD", max(steps // (5 if repeats == 1 else 2), 50))


def _scoring(cfg: CfgNode, facts: _Facts) -> Iterator[Choice]:
    has_test_set = bool(facts.test)
    has_score = any(not image.is_background for each in facts.test for image in each.stats.images)
    why_not = f"there are no validation {'objects to score' if has_test_set else 'images'}"
    yield Choice("TEST.SAVE_BEST", has_score, "" if has_score else why_not)
    period = cfg.TEST.EVAL_PERIOD or cfg.SOLVER.CHECKPOINT_PERIOD
    yield Choice("TEST.LOSS_PERIOD", period if has_test_set else 0)


def _image_cache(cfg: CfgNode, facts: _Facts) -> Iterator[Choice]:
    """Spares a small set its decoding, which would take cores from a model on the CPU."""
    if "input_size" not in settings_of(cfg).RECIPE.FIT:
        return
    if len(facts.images) <= _CACHED_IMAGES and cfg.MODEL.DEVICE == "cpu":
        yield Choice("DATALOADER.IMAGE_CACHE_MB", _CACHE_MB)
