#!/usr/bin/env python
"""Trains on the balloon photos, with a dataset function, a trainer and a hook of our own.

python projects/balloon/train.py --num-gpus 2 --photos path/to/balloon
"""

import argparse
import functools
import json
from pathlib import Path
from typing import Any

import numpy as np

from d2lite.config import CfgNode
from d2lite.data import DatasetCatalog, MetadataCatalog
from d2lite.engine import (
    DefaultTrainer,
    HookBase,
    config_from_args,
    default_argument_parser,
    default_setup,
    launch,
)


def read_balloons(folder: Path) -> list[dict[str, Any]]:
    """Dataset dicts. d2lite fills in what is left out here: ids, sizes and boxes."""
    images = json.loads((folder / "via_region_data.json").read_text()).values()
    return [
        {
            "file_name": folder / image["filename"],
            "annotations": [to_object(region) for region in image["regions"].values()],
        }
        for image in images
    ]


def to_object(region: dict[str, Any]) -> dict[str, Any]:
    outline = region["shape_attributes"]
    centres = np.column_stack([outline["all_points_x"], outline["all_points_y"]]) + 0.5
    return {"category_id": 0, "segmentation": [centres.ravel()]}


class ImageCounter(HookBase):
    """Logs how many images the run has seen. The count survives --resume."""

    def __init__(self) -> None:
        self.images = 0

    def after_step(self) -> None:
        self.images += self.trainer.cfg.SOLVER.IMS_PER_BATCH
        self.trainer.storage.put_scalar("images_seen", self.images, smoothing_hint=False)

    def state_dict(self) -> dict[str, Any]:
        return {"images": self.images}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.images = state_dict["images"]


class BalloonTrainer(DefaultTrainer):
    def build_hooks(self) -> list[HookBase]:
        hooks = super().build_hooks()
        hooks.insert(-1, ImageCounter())  # before the writers, so that they see its metric
        return hooks


def main(cfg: CfgNode, args: argparse.Namespace) -> Any:
    default_setup(cfg, args)
    trainer = BalloonTrainer(cfg)
    trainer.resume_or_load(resume=args.resume)
    return trainer.train()


if __name__ == "__main__":
    parser = default_argument_parser(epilog=__doc__)
    parser.add_argument("--photos", type=Path, required=True, help="holds train/ and val/")
    parser.set_defaults(config_file=str(Path(__file__).with_name("balloon.yaml")))
    args = parser.parse_args()
    for split in ("train", "val"):
        name = f"balloon_{split}"
        DatasetCatalog.register(name, functools.partial(read_balloons, args.photos / split))
        MetadataCatalog.get(name).thing_classes = ["balloon"]
    flags = (args.num_gpus, args.num_machines, args.machine_rank, args.dist_url)
    launch(main, *flags, args=(config_from_args(args), args))
