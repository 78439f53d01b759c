#!/usr/bin/env python
"""Trains with torchvision's transforms, scores how well the model counts, and logs to MLflow.

python projects/tracking/train.py --num-gpus 2 --data output/demo/shapes
"""

import os
from pathlib import Path
from typing import Any

import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

from d2lite.config import CfgNode
from d2lite.data import build_detection_train_loader, get_detection_dataset_dicts
from d2lite.data import detection_utils as utils
from d2lite.engine import (
    DefaultTrainer,
    config_from_args,
    default_argument_parser,
    default_setup,
    launch,
)
from d2lite.evaluation import DatasetEvaluator, DatasetEvaluators
from d2lite.structures import BitMasks, Instances
from d2lite.utils import comm
from d2lite.utils.events import EventWriter, get_event_storage


class TorchvisionMapper:
    """d2lite seeds torch around each call, so a resumed run gets the same augmentations."""

    def __init__(self, cfg: CfgNode) -> None:
        self.transform = v2.Compose(
            [
                v2.RandomShortestSize(cfg.INPUT.MIN_SIZE_TRAIN, cfg.INPUT.MAX_SIZE_TRAIN),
                v2.RandomAffine(degrees=10, scale=(0.8, 1.1)),
                v2.RandomPhotometricDistort(),
            ]
        )

    def __call__(self, record: dict[str, Any]) -> dict[str, Any]:
        pixels = utils.read_image(record["file_name"], "RGB")
        objects = [each for each in record["annotations"] if not each["iscrowd"]]
        given = utils.annotations_to_instances(objects, pixels.shape[:2], "bitmask")
        image, masks = self.transform(v2.ToImage()(pixels), tv_tensors.Mask(given.gt_masks.tensor))
        moved = Instances(image.shape[1:], gt_classes=given.gt_classes)
        moved.gt_masks = BitMasks(masks.as_subclass(torch.Tensor))
        moved.gt_boxes = moved.gt_masks.get_bounding_boxes()
        return {
            "file_name": record["file_name"],
            "image": image.as_subclass(torch.Tensor),
            "instances": utils.filter_empty_instances(moved),
        }


class CountingEvaluator(DatasetEvaluator):
    """By how many objects an image's count is off."""

    def __init__(self, dataset_name: str) -> None:
        records = get_detection_dataset_dicts(dataset_name, filter_empty=False)
        self.true_counts = {each["image_id"]: len(each["annotations"]) for each in records}

    def reset(self) -> None:
        self.errors: list[int] = []

    def process(self, inputs: list[Any], outputs: list[Any]) -> None:
        for given, found in zip(inputs, outputs):
            count = int((found["instances"].scores > 0.5).sum())
            self.errors.append(abs(count - self.true_counts[given["image_id"]]))

    def evaluate(self) -> dict[str, Any]:
        errors = [error for of_rank in comm.all_gather(self.errors) for error in of_rank]
        return {"counting": {"mean_error": sum(errors) / len(errors)}}


class MLflowWriter(EventWriter):
    """Logs to OUTPUT_DIR/mlruns. A resumed run goes on in the same MLflow run."""

    def __init__(self, output_dir: str) -> None:
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        from mlflow import MlflowClient  # here, since only rank 0 needs it

        self.client = MlflowClient(Path(output_dir, "mlruns").absolute().as_uri())
        self.run_id: str | None = None
        self.written: dict[str, int] = {}

    def write(self) -> None:
        storage = get_event_storage()
        if self.run_id is None:
            earlier = self.client.search_runs(["0"], max_results=1) if storage.start_iter else []
            self.run_id = (earlier[0] if earlier else self.client.create_run("0")).info.run_id
        for name, (value, step) in storage.latest_with_smoothing_hint().items():
            if step > self.written.get(name, storage.start_iter - 1):
                self.client.log_metric(self.run_id, name, value, step=step)
                self.written[name] = step

    def close(self) -> None:
        if self.run_id is not None:
            self.client.set_terminated(self.run_id)


class Trainer(DefaultTrainer):
    @classmethod
    def build_train_loader(cls, cfg: CfgNode) -> Any:
        return build_detection_train_loader(cfg, mapper=TorchvisionMapper(cfg))

    @classmethod
    def build_evaluator(cls, cfg: CfgNode, dataset_name: str) -> DatasetEvaluator:
        coco = super().build_evaluator(cfg, dataset_name)
        return DatasetEvaluators([coco, CountingEvaluator(dataset_name)])

    def build_writers(self) -> list[EventWriter]:
        return [*super().build_writers(), MLflowWriter(self.cfg.OUTPUT_DIR)]


def main(cfg: CfgNode, resume: bool) -> Any:
    default_setup(cfg)
    trainer = Trainer(cfg)
    trainer.resume_or_load(resume=resume)
    return trainer.train()


if __name__ == "__main__":
    parser = default_argument_parser(epilog=__doc__)
    parser.set_defaults(config_file=str(Path(__file__).with_name("config.yaml")))
    args = parser.parse_args()
    flags = (args.num_gpus, args.num_machines, args.machine_rank, args.dist_url)
    launch(main, *flags, args=(config_from_args(args), args.resume))
