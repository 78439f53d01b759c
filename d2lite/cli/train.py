"""Trains or evaluates a model."""

import argparse
from typing import Any

from ..config import CfgNode
from ..engine import (
    DefaultTrainer,
    config_from_args,
    default_argument_parser,
    default_setup,
    launch,
)


def run(cfg: CfgNode, args: argparse.Namespace) -> Any:
    default_setup(cfg, args)
    if args.eval_only:
        return DefaultTrainer.evaluate(cfg, resume=args.resume)
    trainer = DefaultTrainer(cfg)
    trainer.resume_or_load(resume=args.resume)
    return trainer.train()


def main(argv: list[str]) -> Any:
    parser = default_argument_parser()
    parser.prog, parser.description = "d2lite train", __doc__
    args = parser.parse_args(argv)
    cfg = config_from_args(args)
    return launch(
        run, args.num_gpus, args.num_machines, args.machine_rank, args.dist_url, (cfg, args)
    )
