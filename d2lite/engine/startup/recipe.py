"""From a command line to a config."""

import argparse
from typing import Any

from ...checkpoint.stored_config import config_in_checkpoint, config_of_run, folder_of_run
from ...config import CfgNode, get_cfg
from ...config.node import flatten, with_overrides
from ...config.overrides import parse_overrides
from ...data.annotations.configuring import load_for_config
from ...data.annotations.options import ReadOptions
from ...data.annotations.sources import train_and_test_names
from ...model_zoo.lookup import find_config
from ...model_zoo.models import use_model
from ...runtime import comm, process
from ...runtime.errors import UserError
from ...runtime.launchers import print_once, reporting_errors_once
from ...runtime.output_folder import local_folder
from ...runtime.siblings import launch_environment, launcher_in
from ...runtime.wording import count_of
from ..parallel.agreement import shared_settings
from .fitting import describe_choices, fit_recipe
from .recipe_choice import choose_recipe


def config_from_args(args: argparse.Namespace, cfg: CfgNode | None = None) -> CfgNode:
    """Returns the frozen config that --config-file, --data and the overrides ask for.

    Args:
        args: the command line, from `default_argument_parser`.
        cfg: for a project that adds keys, the result of `get_cfg()` with those keys added.
    """
    process.set_up()
    with reporting_errors_once():
        cfg = get_cfg() if cfg is None else cfg
        if _is_fitted(args):
            _use_fitted_recipe(cfg, args)
        else:
            cfg = _base_config(args, cfg)
            _use_data(cfg, args)
            cfg.merge_from_list(args.opts)
        local_folder(cfg.OUTPUT_DIR, "OUTPUT_DIR")  # refused here, before any worker starts
    cfg.freeze()
    return cfg


def overrides_in(args: argparse.Namespace, cfg: CfgNode) -> dict[str, object]:
    """Returns the keys of `cfg` that the command line `args` sets, with their values as typed."""
    return dict(parse_overrides(getattr(args, "opts", None) or [], flatten(cfg)))


def _is_fitted(args: Any) -> bool:
    """Whether the command leaves the recipe to be fitted to its data."""
    has_data = bool(getattr(args, "data", None))
    return has_data and not getattr(args, "config_file", "") and not getattr(args, "eval_only", 0)


def _use_fitted_recipe(cfg: CfgNode, args: argparse.Namespace) -> None:
    given = overrides_in(args, cfg)
    model, resume = getattr(args, "model", None), getattr(args, "resume", False)
    name, kept = choose_recipe(with_overrides(cfg, given), model, resume)
    use_model(cfg, name)
    cfg.RECIPE.NAME = name
    _use_data(cfg, args)
    recipe = cfg.clone()
    cfg.merge_from_list(args.opts)
    dataset = load_for_config(cfg, cfg.DATASETS.TRAIN[0])
    choices = fit_recipe(cfg, recipe, dataset, given, kept, _workers(args))
    print_once(
        f"chose {name} for {count_of(len(dataset.records), 'training image')}: "
        f"{count_of(cfg.SOLVER.MAX_ITER, 'step')} of {cfg.SOLVER.IMS_PER_BATCH}. "
        f"To overrule a choice, add its key and a value.\n{describe_choices(choices)}"
    )


def _workers(args: argparse.Namespace) -> int | None:
    """How many workers the flags ask for, or None if others may join them."""
    env = launch_environment()
    is_launched = launcher_in(env) or "WORLD_SIZE" in env or "PET_NNODES" in env
    if is_launched or getattr(args, "num_machines", 1) > 1:
        return None
    return getattr(args, "num_gpus", None)


def _base_config(args: argparse.Namespace, cfg: CfgNode) -> CfgNode:
    """The config before --data and the overrides: a file's, a model's or a run's."""
    if model := getattr(args, "model", None):
        use_model(cfg, model)
    if args.config_file:
        path = find_config(args.config_file)
        cfg.merge_from_file(path)
        cfg.OUTPUT_DIR = folder_of_run(path, cfg.OUTPUT_DIR) or cfg.OUTPUT_DIR
        return cfg
    if model:
        return cfg
    asked = with_overrides(cfg, overrides_in(args, cfg))
    if args.eval_only and (asked.MODEL.WEIGHTS or not getattr(args, "resume", False)):
        stored = config_in_checkpoint(asked.MODEL.WEIGHTS)
        stored.OUTPUT_DIR = folder_of_run(asked.MODEL.WEIGHTS, stored.OUTPUT_DIR) or cfg.OUTPUT_DIR
        return stored
    if getattr(args, "resume", False) and (of_run := config_of_run(asked.OUTPUT_DIR, cfg)):
        return of_run
    raise UserError(
        "say what to train. Use one of:\n  --data path/to/export\n"
        "  --config-file COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml"
    )


def _use_data(cfg: CfgNode, args: argparse.Namespace) -> None:
    if path := getattr(args, "data", None):
        options = ReadOptions.from_config(with_overrides(cfg, overrides_in(args, cfg)))
        cfg.DATASETS.TRAIN, cfg.DATASETS.TEST = train_and_test_names(path, options, args.eval_only)


def take_choices_of_rank_0(cfg: CfgNode, args: Any) -> None:
    """Gives a fitted `cfg` the values that rank 0 chose. Every rank must call it.

    Only rank 0 need see the run's folder and weights, and its processor may differ from the others.

    Args:
        cfg: the config, which is changed in place.
        args: the command line, if there is one.
    """
    chosen = {}
    if _is_fitted(args):
        given = overrides_in(args, cfg)
        chosen = {key: value for key, value in shared_settings(cfg).items() if key not in given}
    first = comm.broadcast(chosen)
    if changes := {key: first[key] for key in chosen if first.get(key, chosen[key]) != chosen[key]}:
        cfg.defrost()
        cfg.merge_from_other_cfg(changes)
        cfg.freeze()
