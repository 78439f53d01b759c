"""From a request to a config: a file's, a model's, a resumed run's, or one fitted to the data."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ...checkpoint.run_folder import config_of_run, folder_of_run
from ...checkpoint.stored_config import NO_WEIGHTS, stored_config
from ...checkpoint.weights import read_weights
from ...config import CfgNode, get_cfg
from ...config.node import flatten, mutable_copy, to_dict, with_overrides
from ...data.annotations.configuring import load_for_config
from ...data.annotations.opening import (
    name_of_unsplit,
    name_with_none_held_out,
    names_in,
    train_and_test_names,
)
from ...data.annotations.reader import ReadOptions
from ...data.annotations.store import DatasetStore, StoreHandover, with_store
from ...model_zoo.models import use_model
from ...model_zoo.zoo import find_config
from ...runtime import comm, process
from ...runtime.errors import UserError
from ...runtime.gpus import check_device
from ...runtime.launchers import launch_environment, launcher_in, print_once, reporting_errors_once
from ...runtime.machine import default_device
from ...runtime.output_folder import local_folder
from ...runtime.wording import count_of
from ..parallel.agreement import shared_settings
from .arguments import Replaced, Request
from .classes import LearnedClasses, classes_for_new_run
from .plan import scaling_to
from .recipe_choice import choose_recipe
from .recipe_fitting import describe_choices, fit_recipe
from .resuming import SavedRun, newest_saved_run
from .time_budget import check_budget

_BACKGROUND_SHARE = 0.25
_OF_THE_MACHINE = ("OUTPUT_DIR", "MODEL.DEVICE")


def config_from_args(args: argparse.Namespace, cfg: CfgNode | None = None) -> CfgNode:
    """Returns the frozen config that --config-file, --data and the overrides ask for.

    Args:
        args: the command line, from `default_argument_parser`.
        cfg: for a project that adds keys, the result of `get_cfg()` with those keys added.
    """
    return config_for(Request().with_flags(args), cfg)


def config_for(request: Request, cfg: CfgNode | None = None) -> CfgNode:
    """Returns the frozen config that a request asks for, with that request attached."""
    process.set_up()
    with reporting_errors_once():
        cfg, store = get_cfg() if cfg is None else cfg, request.labels.take()
        check_budget(request.minutes_budget, request.overrides(cfg), request.eval_only)
        if request.config_file or (request.model and not _is_fitted(request)):
            cfg, replaced = _named_config(cfg, request)
        elif _is_fitted(request):
            cfg, replaced = _config_for_data(cfg, request, store)
        else:
            cfg, replaced = _stored_config(cfg, request, store)
        local_folder(cfg.OUTPUT_DIR, "OUTPUT_DIR")  # refused here, before any worker starts
    replace(request, replaced=replaced, labels=StoreHandover(store)).attach_to(cfg)
    cfg.freeze()
    return cfg


def _is_fitted(request: Request) -> bool:
    return bool(request.data) and not request.config_file and not request.eval_only


def _named_config(cfg: CfgNode, request: Request) -> tuple[CfgNode, Replaced]:
    """The config of a file or a model, and what the request replaced in it."""
    if request.model:
        use_model(cfg, request.model)
    if request.config_file:
        path = find_config(request.config_file)
        cfg.merge_from_file(path)
        cfg.OUTPUT_DIR = folder_of_run(path, cfg.OUTPUT_DIR) or cfg.OUTPUT_DIR
    base = flatten(to_dict(cfg))
    asked = with_overrides(cfg, request.overrides(cfg))
    saved = newest_saved_run(asked) if request.resume else None
    if saved:
        # An earlier command's override holds, unless the file has since been edited there.
        holding = {key: new for key, (old, new) in saved.overrides.items() if base.get(key) == old}
        cfg.merge_from_other_cfg({key: holding[key] for key in holding.keys() & flatten(cfg)})
    _use_data(cfg, request, asked, is_resumed=bool(saved))
    cfg.merge_from_list(request.opts)
    return cfg, _replaced(base, cfg)


def _stored_config(cfg: CfgNode, request: Request, store: DatasetStore) -> tuple[CfgNode, Replaced]:
    """The config of the weights to score, or of the run to resume."""
    asked = with_overrides(cfg, request.overrides(cfg))
    if request.eval_only and (asked.MODEL.WEIGHTS or not request.resume):
        if not (path := asked.MODEL.WEIGHTS):
            raise UserError(NO_WEIGHTS)
        stored = mutable_copy(stored_config(read_weights(path.partition("?classes=")[0])))
        stored.OUTPUT_DIR = folder_of_run(path, stored.OUTPUT_DIR) or cfg.OUTPUT_DIR
        _use_data(stored, request, asked, is_resumed=False)
        stored.merge_from_list(request.opts)
        return stored, {}
    if request.resume and (of_run := config_of_run(asked.OUTPUT_DIR, cfg)):
        return _resumed_config(of_run, request, asked, newest_saved_run(asked), store)
    raise UserError(
        "say what to train. Use one of:\n  --data path/to/export\n"
        "  --config-file COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml"
    )


def _resumed_config(
    cfg: CfgNode, request: Request, asked: CfgNode, saved: SavedRun | None, store: DatasetStore
) -> tuple[CfgNode, Replaced]:
    """A run's own config `cfg`, changed only by what the request sets anew."""
    before = cfg.clone()
    if asked.SOLVER.REFERENCE_WORLD_SIZE:  # the overrides are for the run before its scaling
        cfg.merge_from_other_cfg(scaling_to(cfg, asked.SOLVER.REFERENCE_WORLD_SIZE))
    if not cfg.MODEL.DEVICE.startswith(("cpu", default_device())):
        cfg.MODEL.DEVICE = default_device()
    _use_data(cfg, request, asked, is_resumed=True)
    cfg.merge_from_list(request.opts)

    # The recipe is fitted again only where that follows from a key that has changed.
    follows = {
        ("SOLVER.MAX_ITER", "SOLVER.STEPS"): cfg.RECIPE.EPOCHS != before.RECIPE.EPOCHS,
        ("SOLVER.AMP.ENABLED", "SOLVER.AMP.DTYPE"): cfg.MODEL.DEVICE != before.MODEL.DEVICE,
    }
    stale = {key for keys in follows if follows[keys] for key in keys}
    if stale and cfg.RECIPE.NAME and not request.eval_only:
        kept = {key: value for key, value in flatten(cfg).items() if key not in stale}
        _fit(cfg, before, request, kept, store)

    earlier = saved.overrides if saved else {}
    now = _replaced(flatten(to_dict(before)), cfg).items()
    return cfg, earlier | {key: [earlier.get(key, pair)[0], pair[1]] for key, pair in now}


def _replaced(base: dict[str, Any], cfg: CfgNode) -> Replaced:
    values = flatten(to_dict(cfg)).items()
    changed = {key: [base.get(key), value] for key, value in values if value != base.get(key)}
    return {key: pair for key, pair in changed.items() if key not in _OF_THE_MACHINE}


def _use_data(cfg: CfgNode, request: Request, asked: CfgNode, is_resumed: bool) -> None:
    """Names the datasets of --data in `cfg`. `asked` has the overrides, which say how to read."""
    if not request.data:
        return
    names, options = names_in(request.data), ReadOptions.from_config(asked)
    train, test = train_and_test_names(names, options, request.eval_only)
    if train and request.overrides(cfg).get("DATASETS.TEST"):
        train = (name_with_none_held_out(names, options) or train[0],)
    if train and (whole := _whole_if_none_is_held_out(cfg, names, options, is_resumed)):
        train, test = (whole,), cfg.DATASETS.TEST if is_resumed else ()
    earlier = [name.removesuffix("@train") for name in cfg.DATASETS.TRAIN if "@train" in name]
    has_own_test_sets = earlier and list(cfg.DATASETS.TEST) != [f"{earlier[0]}@val"]
    cfg.DATASETS.TRAIN = train
    if request.eval_only or not (is_resumed and has_own_test_sets):
        cfg.DATASETS.TEST = test
    if not is_resumed and "DATALOADER.FILTER_EMPTY_ANNOTATIONS" not in request.overrides(cfg):
        cfg.DATALOADER.BACKGROUND_SHARE = cfg.DATALOADER.BACKGROUND_SHARE or _BACKGROUND_SHARE


def _whole_if_none_is_held_out(
    cfg: CfgNode, names: Sequence[str], options: ReadOptions, is_resumed: bool
) -> str | None:
    """The name of all the images of unsplit sources, if DATASETS.VAL_FRACTION is 0."""
    if is_resumed:  # it goes on as it began
        is_wanted = cfg.DATASETS.TRAIN and not cfg.DATASETS.TRAIN[0].endswith("@train")
        is_wanted = is_wanted and ReadOptions.from_config(cfg).val_fraction == 0
    else:
        is_wanted = options.val_fraction == 0
    return name_of_unsplit(names, options) if is_wanted else None


# --data with no config file


def _config_for_data(
    cfg: CfgNode, request: Request, store: DatasetStore
) -> tuple[CfgNode, Replaced]:
    asked = with_overrides(cfg, request.overrides(cfg))
    saved = newest_saved_run(asked) if request.resume else None
    if saved and request.model not in (None, saved.recipe or request.model):
        raise UserError(
            f"the run in {asked.OUTPUT_DIR} trains {saved.recipe}, so it cannot resume as "
            f"{request.model}.\nLeave out --model, or start a new run with another OUTPUT_DIR."
        )
    if saved and (of_run := config_of_run(asked.OUTPUT_DIR, cfg)):
        return _resumed_config(of_run, request, asked, saved, store)
    name, kept = choose_recipe(asked, request.overrides(cfg), request.model)
    use_model(cfg, name)
    cfg.merge_from_other_cfg({**kept, "RECIPE.NAME": name, "DATASETS.IGNORE_CROWDS": True})
    _use_data(cfg, request, asked, is_resumed=False)
    recipe = cfg.clone()
    cfg.merge_from_list(request.opts)
    _fit(cfg, recipe, request, kept, store, is_new=True)
    return cfg, {}


def _fit(
    cfg: CfgNode,
    recipe: CfgNode,
    request: Request,
    kept: dict[str, Any],
    store: DatasetStore,
    is_new: bool = False,
) -> None:
    # Reading may take minutes. Under a launcher, each rank checks its own GPU as it joins.
    if default_device() == cfg.MODEL.DEVICE and not launcher_in(launch_environment()):
        check_device(cfg.MODEL.DEVICE)
    reading = with_store(cfg, store)
    if is_new:  # the plan does this again, but the recipe has to fit the classes that are kept
        learned, typed = LearnedClasses.at(cfg.MODEL.WEIGHTS), request.overrides(cfg)
        if classes := classes_for_new_run(reading, learned, typed):
            cfg.merge_from_other_cfg(classes)
            reading = with_store(cfg, store)
    train = [load_for_config(reading, name) for name in cfg.DATASETS.TRAIN]
    test = [load_for_config(reading, name) for name in cfg.DATASETS.TEST]
    choices = fit_recipe(cfg, recipe, train, test, request.overrides(cfg), kept, _workers(request))
    images = count_of(sum(len(each.records) for each in train), "training image")
    steps = count_of(cfg.SOLVER.MAX_ITER, "step")
    if request.minutes_budget:  # the length is chosen later, once steps have been timed
        steps, choices = "batches", [each for each in choices if each.key != "SOLVER.MAX_ITER"]
    print_once(
        f"chose {cfg.RECIPE.NAME} for {images}: {steps} of {cfg.SOLVER.IMS_PER_BATCH}. "
        f"To overrule a choice, add its key and a value.\n{describe_choices(choices)}"
    )


def _workers(request: Request) -> int | None:
    """How many workers the request asks for, or None if others may join them."""
    env = launch_environment()
    is_launched = launcher_in(env) or "WORLD_SIZE" in env or "PET_NNODES" in env
    return None if is_launched or request.num_machines > 1 else request.num_gpus


def take_choices_of_rank_0(cfg: CfgNode, request: Request) -> None:
    """Gives `cfg` the values that rank 0 fitted or took from the run. Every rank must call it.

    Only rank 0 need see the run's folder and weights, and its processor may differ from the others.
    """
    settings, given = shared_settings(cfg), request.overrides(cfg)
    chosen = settings.keys() if _is_fitted(request) else request.replaced.keys() & settings.keys()
    first = comm.broadcast({key: settings[key] for key in chosen if key not in given})
    if changes := {k: v for k, v in first.items() if k not in given and settings.get(k) != v}:
        cfg.defrost()
        cfg.merge_from_other_cfg(changes)
        cfg.freeze()
