#!/usr/bin/env python
"""Trains a model with the backbone and the mask head of parts.py.

python projects/custom_parts/train.py --num-gpus 2 --data output/demo/shapes
"""

from pathlib import Path
from typing import Any

from parts import add_keys

from d2lite.config import CfgNode, get_cfg
from d2lite.engine import (
    DefaultTrainer,
    config_from_args,
    default_argument_parser,
    default_setup,
    launch,
)


def main(cfg: CfgNode, resume: bool) -> Any:
    default_setup(cfg)
    trainer = DefaultTrainer(cfg)
    trainer.resume_or_load(resume=resume)
    return trainer.train()


if __name__ == "__main__":
    parser = default_argument_parser(epilog=__doc__)
    parser.set_defaults(config_file=str(Path(__file__).with_name("config.yaml")))
    args = parser.parse_args()
    cfg = config_from_args(args, add_keys(get_cfg()))
    launch(
        main, args.num_gpus, args.num_machines, args.machine_rank, args.dist_url, (cfg, args.resume)
    )
