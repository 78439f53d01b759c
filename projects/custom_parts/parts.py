"""A backbone and a mask head. Importing this file registers them."""

import itertools
from typing import Any

import torch
from torch import nn

from d2lite.config import CfgNode, configurable
from d2lite.layers import Conv2d, ShapeSpec, get_norm
from d2lite.modeling import (
    BACKBONE_REGISTRY,
    FPN,
    ROI_MASK_HEAD_REGISTRY,
    Backbone,
    BaseMaskRCNNHead,
)


def add_keys(cfg: CfgNode) -> CfgNode:
    cfg.MODEL.PLAIN_NET = CfgNode({"WIDTHS": [16, 32, 64, 128]})
    cfg.MODEL.DILATED_MASK_HEAD = CfgNode({"DILATIONS": [1, 2, 4]})
    return cfg


def conv_block(in_channels: int, out_channels: int, stride: int = 1, dilation: int = 1) -> Conv2d:
    finish = {"norm": get_norm("GN", out_channels), "activation": torch.relu}
    return Conv2d(in_channels, out_channels, 3, stride, dilation, dilation, bias=False, **finish)


class PlainNet(Backbone):
    """Stages of two convolutions. Stage n is named "c<n>", and has a stride of 2**n."""

    def __init__(self, in_channels: int, widths: list[int]) -> None:
        super().__init__()
        self.stages = nn.ModuleDict()
        self._shapes = {}
        for number, (before, after) in enumerate(itertools.pairwise([in_channels, *widths]), 1):
            layers = conv_block(before, after, stride=2), conv_block(after, after)
            self.stages[f"c{number}"] = nn.Sequential(*layers)
            self._shapes[f"c{number}"] = ShapeSpec(channels=after, stride=2**number)

    def output_shape(self) -> dict[str, ShapeSpec]:
        return self._shapes

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        features = {}
        for name, stage in self.stages.items():
            x = features[name] = stage(x)
        return features


@BACKBONE_REGISTRY.register()
def build_plain_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> Backbone:
    bottom_up = PlainNet(input_shape.channels, cfg.MODEL.PLAIN_NET.WIDTHS)
    return FPN(bottom_up, cfg.MODEL.FPN.IN_FEATURES, cfg.MODEL.FPN.OUT_CHANNELS)


@ROI_MASK_HEAD_REGISTRY.register()
class DilatedMaskHead(BaseMaskRCNNHead):
    """Sees the whole region in few layers. The base class has the loss and the inference."""

    @configurable
    def __init__(self, *, channels: int, dilations: list[int], classes: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.body = nn.Sequential(*(conv_block(channels, channels, dilation=d) for d in dilations))
        self.predictor = nn.ConvTranspose2d(channels, classes, 2, stride=2)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        return super().from_config(cfg, input_shape) | {
            "channels": input_shape.channels,
            "dilations": cfg.MODEL.DILATED_MASK_HEAD.DILATIONS,
            "classes": cfg.MODEL.ROI_HEADS.NUM_CLASSES,
        }

    def layers(self, x: torch.Tensor) -> torch.Tensor:
        return self.predictor(self.body(x))
