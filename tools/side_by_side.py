"""What parity.py and benchmark.py share: the same calls, made through either library."""

import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from d2lite.data.datasets import load_coco_json


class Library:
    """d2lite or detectron2, with its modules as attributes: `library.modeling.build_model`."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __getattr__(self, module: str) -> Any:
        return importlib.import_module(f"{self.name}.{module.replace('__', '.')}")

    def config_of(self, recipe: str | Path, overrides: Sequence[Any] = ()) -> Any:
        """A file, or this library's own copy of a shipped recipe."""
        cfg = self.config.get_cfg()
        is_file = isinstance(recipe, Path)
        cfg.merge_from_file(str(recipe) if is_file else self.model_zoo.get_config_file(recipe))
        cfg.merge_from_list(["MODEL.DEVICE", "cpu", "MODEL.WEIGHTS", "", *overrides])
        return cfg

    def samples(self, cfg: Any, records: list[dict[str, Any]], is_train: bool) -> list[Any]:
        mapper = self.data.DatasetMapper(cfg, is_train)
        return [mapper(record) for record in self.records(records)]

    def records(self, records: list[dict[str, Any]]) -> list[dict[str, Any]]:
        mode = self.structures.BoxMode.XYWH_ABS
        return [
            {
                **record,
                "annotations": [{**each, "bbox_mode": mode} for each in record["annotations"]],
            }
            for record in records
        ]


def coco_records(data: Path, kind: str = "instances") -> list[dict[str, Any]]:
    """The images of coco50's validation split that have objects."""
    labels = data / "coco50" / "annotations" / f"{kind}_val2017.json"
    records = load_coco_json(labels, data / "coco50" / "val2017", f"side_by_side_{kind}")
    return [record for record in records if record["annotations"]]


@torch.no_grad()
def plausible_weights(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Random weights under which activations stay in range, and scores differ from each other."""
    state = model.state_dict()
    for name, value in state.items():
        if name.endswith(("norm.running_var", "norm.weight")):
            value.uniform_(0.6, 1.0)
        elif name.endswith(("norm.running_mean", "bias")) and "head.cls_score" not in name:
            value.normal_(std=0.05)
        if name.endswith("conv3.norm.weight"):
            value *= 0.25
        elif name.endswith("stem.conv1.weight"):
            value /= 10 / model.pixel_std.mean().sqrt()
        elif name.endswith(("cls_score.weight", "objectness_logits.weight", "predictor.weight")):
            value *= 4
    return state
