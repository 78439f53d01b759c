"""Keypoint heads, with their loss."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ...config import CfgNode, configurable
from ...layers import ShapeSpec, cat, init
from ...layers.conv import conv_norm, in_fast_layout
from ...structures import Boxes, Instances, Keypoints, heatmaps_to_keypoints
from ...utils.registry import Registry

__all__ = [
    "ROI_KEYPOINT_HEAD_REGISTRY",
    "BaseKeypointRCNNHead",
    "KRCNNConvDeconvUpsampleHead",
    "build_keypoint_head",
    "keypoint_rcnn_inference",
    "keypoint_rcnn_loss",
]

ROI_KEYPOINT_HEAD_REGISTRY = Registry("ROI_KEYPOINT_HEAD")


def build_keypoint_head(cfg: CfgNode, input_shape: ShapeSpec) -> nn.Module:
    return ROI_KEYPOINT_HEAD_REGISTRY.get(cfg.MODEL.ROI_KEYPOINT_HEAD.NAME)(cfg, input_shape)


def holds_a_keypoint(proposals: Instances) -> torch.Tensor:
    """(R,) bool: whether a proposal's box holds any labelled keypoint of its object."""
    boxes = proposals.proposal_boxes.tensor[:, None]
    if not proposals.has("gt_keypoints"):
        return boxes.new_zeros(len(boxes), dtype=torch.bool)
    points, labelled = proposals.gt_keypoints.tensor.split([2, 1], dim=-1)
    return ((points >= boxes[..., :2]) & (points <= boxes[..., 2:]) & (labelled > 0)).all(2).any(1)


def keypoint_rcnn_loss(
    pred_keypoint_logits: torch.Tensor, instances: list[Instances], normalizer: float | None
) -> torch.Tensor:
    """Cross-entropy over the cells of (R, K, S, S) logits. None divides by the keypoints seen."""
    if len(pred_keypoint_logits) == 0:
        return pred_keypoint_logits.sum()
    keypoints = Keypoints.cat([each.gt_keypoints for each in instances if len(each)])
    boxes = Boxes.cat([each.proposal_boxes for each in instances])
    cells, valid = keypoints.to_heatmap(boxes.tensor, pred_keypoint_logits.shape[-1])
    logits = pred_keypoint_logits.float().flatten(2).flatten(0, 1)
    total = F.cross_entropy(logits, cells.flatten(), reduction="none").mul(valid.flatten()).sum()
    return total / (valid.sum().clamp(min=1) if normalizer is None else normalizer)


def keypoint_rcnn_inference(
    pred_keypoint_logits: torch.Tensor, pred_instances: list[Instances]
) -> None:
    """Gives each image (R, K, 3) `pred_keypoints`, as x, y and score, and their heatmaps."""
    maps = pred_keypoint_logits.detach()
    found = heatmaps_to_keypoints(maps, cat([each.pred_boxes.tensor for each in pred_instances]))
    counts = [len(each) for each in pred_instances]
    for each, points, heatmaps in zip(pred_instances, found.split(counts), maps.split(counts)):
        each.pred_keypoints = points[..., [0, 1, 3]]
        each.pred_keypoint_heatmaps = heatmaps


class BaseKeypointRCNNHead(nn.Module):
    """A subclass defines `layers`, from (R, C, H, W) pooled features to (R, K, S, S) logits.

    `loss_normalizer` is "visible", or the keypoints per image that the loss is averaged over.
    """

    @configurable
    def __init__(
        self, *, num_keypoints: int, loss_weight: float = 1.0, loss_normalizer: float | str = 1.0
    ) -> None:
        super().__init__()
        self.num_keypoints = num_keypoints
        self.loss_weight = loss_weight
        self.loss_normalizer = loss_normalizer

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        head, heads = cfg.MODEL.ROI_KEYPOINT_HEAD, cfg.MODEL.ROI_HEADS
        most_objects = heads.BATCH_SIZE_PER_IMAGE * heads.POSITIVE_FRACTION
        by_visible = head.NORMALIZE_LOSS_BY_VISIBLE_KEYPOINTS
        return {
            "num_keypoints": head.NUM_KEYPOINTS,
            "loss_weight": head.LOSS_WEIGHT,
            "loss_normalizer": "visible" if by_visible else head.NUM_KEYPOINTS * most_objects,
        }

    def layers(self, x: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def forward(self, x: torch.Tensor, instances: list[Instances]) -> Any:
        """The losses in training, and otherwise `instances` with their keypoints."""
        logits = self.layers(x)
        if not self.training:
            keypoint_rcnn_inference(logits, instances)
            return instances
        per_image = self.loss_normalizer
        normalizer = None if isinstance(per_image, str) else per_image * len(instances)
        return {
            "loss_keypoint": self.loss_weight * keypoint_rcnn_loss(logits, instances, normalizer)
        }


@ROI_KEYPOINT_HEAD_REGISTRY.register()
class KRCNNConvDeconvUpsampleHead(BaseKeypointRCNNHead):
    """3x3 layers, a learned 2x upsampling, and a bilinear one."""

    @configurable
    def __init__(
        self, input_shape: ShapeSpec, *, num_keypoints: int, conv_dims: Sequence[int], **kwargs: Any
    ) -> None:
        super().__init__(num_keypoints=num_keypoints, **kwargs)
        widths = [input_shape.channels, *conv_dims]
        for number in range(1, len(widths)):
            layer = conv_norm(widths[number - 1], widths[number], 3, relu=True)
            self.add_module(f"conv_fcn{number}", layer)
        upsampling = nn.ConvTranspose2d(widths[-1], num_keypoints, 4, stride=2, padding=1)
        self.score_lowres = init.msra(upsampling)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        own = {"input_shape": input_shape, "conv_dims": cfg.MODEL.ROI_KEYPOINT_HEAD.CONV_DIMS}
        return super().from_config(cfg, input_shape) | own

    def layers(self, x: torch.Tensor) -> torch.Tensor:
        x = in_fast_layout(x)
        for layer in self.children():
            x = layer(x)
        return F.interpolate(x, scale_factor=2, mode="bilinear").contiguous()
