"""A proposal stage that has no anchors, and whose scores estimate each proposal's overlap.

Each cell of the pyramid predicts one box. The cells around an object's centre learn its box, and
their score for its class learns that box's IoU with it (Li et al., Generalized Focal Loss, 2020).
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ...config import CfgNode, configurable
from ...config.reading import settings_of
from ...layers import ShapeSpec, cat, init
from ...layers.conv import conv_norm
from ...layers.norm import Norm
from ...structures import ImageList, Instances
from ...structures.boxes import Boxes, matched_pairwise_iou
from ...utils.event_storage import record
from ..architectures import PROPOSAL_GENERATOR_REGISTRY, ClassRows
from ..backbone.base import pick_shapes
from ..box_regression import Box2BoxTransform, box_loss_sum
from ..ignoring import unknown_classes, without_unknown
from .proposal_utils import best_of_each_level, gather_levels, select_proposals
from .rpn import per_anchor

# All in strides of a level.
_FIRST_BOX_SIDE = 4  # of the square that a cell's deltas move
_SIDES = (3, 12)  # the longer sides of the objects that a level learns, so two levels share each
_RADIUS = 1.5  # how far from an object's centre a cell may be, along each axis

_PRIOR = 0.01  # every score at the start
_CELLS_OF_AN_OBJECT = 9  # the least that an image's losses are divided by
_BOX_LOSS_WEIGHT = 2.0
_PAIRS_AT_ONCE = 2**22  # of an object and a cell, which bounds the memory of a crowded image


@PROPOSAL_GENERATOR_REGISTRY.register()
class AnchorFreeRPN(nn.Module):
    """Proposes one box for each cell, with the highest of the cell's class scores.

    It scores each class, so that a source which never labelled one teaches nothing about it.

    Args:
        input_shape: the channels and stride of each map that it reads, by name, finest first.
        num_classes: the number K of classes.
        conv_dims: the channels of each hidden 3x3 layer. -1 keeps the channels of the input.
        norm: their normalisation, as `get_norm` takes it.
        pre_nms_topk: how many cells enter NMS for each level, in training and in inference. The
            levels share those places.
        post_nms_topk: how many proposals each image keeps, in training and in inference.
        nms_thresh: the IoU above which the weaker of two proposals is dropped.
        min_box_size: the length in pixels that both sides of a proposal must exceed.
        loss_weight: the factor of both losses.
    """

    # For the model's description.
    has_anchors = False
    class_layers: Mapping[str, ClassRows] = {"cls_logits": ClassRows()}

    @configurable
    def __init__(
        self,
        input_shape: dict[str, ShapeSpec],
        *,
        num_classes: int,
        conv_dims: Sequence[int],
        norm: Norm,
        pre_nms_topk: tuple[int, int],
        post_nms_topk: tuple[int, int],
        nms_thresh: float,
        min_box_size: float = 0.0,
        loss_weight: float = 1.0,
    ) -> None:
        super().__init__()
        self.in_features = list(input_shape)
        self.strides = [shape.stride for shape in input_shape.values()]
        channels = input_shape[self.in_features[0]].channels
        widths = [channels, *(channels if dim == -1 else dim for dim in conv_dims)]
        layers = (conv_norm(*pair, 3, norm, relu=True) for pair in itertools.pairwise(widths))
        self.convs = nn.Sequential(*layers)
        self.cls_logits = init.normal(conv_norm(widths[-1], num_classes, 1), std=0.01)
        self.box_deltas = init.normal(conv_norm(widths[-1], 4, 1), std=0.01)
        nn.init.constant_(self.cls_logits.get_parameter("bias"), math.log(_PRIOR / (1 - _PRIOR)))
        self.box2box_transform = Box2BoxTransform((4.0, 4.0, 1.0, 1.0))
        self.pre_nms_topk = dict(zip((True, False), pre_nms_topk))
        self.post_nms_topk = dict(zip((True, False), post_nms_topk))
        self.nms_thresh, self.min_box_size = nms_thresh, min_box_size
        self.loss_weight = loss_weight

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        """Returns the constructor's arguments, from `MODEL.RPN`.

        Args:
            input_shape: the channels and stride of each of the backbone's maps, by name.
        """
        model = settings_of(cfg).MODEL
        rpn = model.RPN
        shapes = pick_shapes(input_shape, rpn.IN_FEATURES, "MODEL.RPN.IN_FEATURES")
        return {
            "input_shape": dict(zip(rpn.IN_FEATURES, shapes)),
            "num_classes": int(model.ROI_HEADS.NUM_CLASSES),
            "conv_dims": rpn.CONV_DIMS,
            "norm": model.FPN.NORM,
            "pre_nms_topk": (rpn.PRE_NMS_TOPK_TRAIN, rpn.PRE_NMS_TOPK_TEST),
            "post_nms_topk": (rpn.POST_NMS_TOPK_TRAIN, rpn.POST_NMS_TOPK_TEST),
            "nms_thresh": rpn.NMS_THRESH,
            "min_box_size": model.PROPOSAL_GENERATOR.MIN_SIZE,
            "loss_weight": rpn.LOSS_WEIGHT,
        }

    def forward(
        self,
        images: ImageList,
        features: dict[str, torch.Tensor],
        gt_instances: list[Instances] | None = None,
    ) -> tuple[list[Instances], dict[str, torch.Tensor]]:
        """Proposes boxes, and in training mode also computes the losses.

        Args:
            images: the padded batch. Only its image sizes are used.
            features: the backbone's (N, C, H, W) maps, by name.
            gt_instances: each image's true objects. Only training needs them.

        Returns:
            Each image's `Instances` with `proposal_boxes` and `objectness_logits`, best first, and
            a dict of losses, which is empty in inference.
        """
        hidden = [self.convs(features[name]) for name in self.in_features]
        classes = self.cls_logits.out_channels
        logits = cat([per_anchor(self.cls_logits(x), classes) for x in hidden], dim=1).float()
        deltas = cat([per_anchor(self.box_deltas(x), 4) for x in hidden], dim=1)
        squares = cat([squares_of(x, stride) for x, stride in zip(hidden, self.strides)])
        with torch.no_grad():
            boxes = self.box2box_transform.apply_deltas(deltas, squares)
            proposals = self._select(boxes, logits.amax(2), images.image_sizes)
        if not self.training:
            return proposals, {}
        if gt_instances is None:
            raise ValueError('In training each input needs "instances". Call model.eval() first?')
        by_image = [
            self._losses(squares, *each) for each in zip(logits, deltas, boxes, gt_instances)
        ]
        of_scores, of_boxes, cells = torch.stack(by_image).mean(0)
        record("rpn/num_pos_anchors", cells.detach())
        losses = {"loss_rpn_cls": of_scores, "loss_rpn_loc": _BOX_LOSS_WEIGHT * of_boxes}
        return proposals, {name: self.loss_weight * loss for name, loss in losses.items()}

    def _select(
        self, boxes: torch.Tensor, logits: torch.Tensor, sizes: list[tuple[int, int]]
    ) -> list[Instances]:
        """The levels compete in one NMS, since two of them learn each object."""
        most = self.pre_nms_topk[self.training] * len(self.strides)
        scores, best = best_of_each_level([logits], most)
        limits = (self.nms_thresh, self.post_nms_topk[self.training], self.min_box_size)
        return select_proposals(gather_levels([boxes], best), scores, sizes, *limits)

    def _losses(
        self,
        squares: torch.Tensor,
        logits: torch.Tensor,
        deltas: torch.Tensor,
        boxes: torch.Tensor,
        truth: Instances,
    ) -> torch.Tensor:
        """One image's score loss, box loss and number of cells that match an object."""
        if len(truth):
            objects, is_object = match_by_centre(squares, truth.gt_boxes.tensor, self.strides)
            targets, classes = truth.gt_boxes.tensor[objects], truth.gt_classes[objects]
        else:
            classes = torch.zeros_like(squares[:, 0], dtype=torch.long)
            targets, is_object = squares, classes.bool()
        overlaps = matched_pairwise_iou(Boxes(boxes), Boxes(targets)).where(is_object, 0.0)
        wanted = torch.zeros_like(logits).scatter_(1, classes[:, None], overlaps[:, None])
        if truth.ignored_regions:
            unknown = unknown_classes(truth.ignored_regions, boxes, logits.shape[1])
            logits = without_unknown(logits, unknown & ~is_object[:, None])
        errors = F.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
        of_scores = (errors * (logits.sigmoid() - wanted).square()).sum()
        of_boxes = box_loss_sum(
            self.box2box_transform, deltas, squares, targets, is_object, "giou", 0
        )
        cells = is_object.sum()
        share = 1 / cells.clamp(min=_CELLS_OF_AN_OBJECT)
        return torch.stack([of_scores * share, of_boxes * share, cells])


def squares_of(level: torch.Tensor, stride: int) -> torch.Tensor:
    """The (H * W, 4) square around each cell of an (N, C, H, W) map, in pixels."""
    ys, xs = (torch.arange(side, device=level.device) + 0.5 for side in level.shape[2:])
    centres = torch.stack(torch.meshgrid(xs, ys, indexing="xy"), dim=2).flatten(0, 1)
    return torch.cat([centres - _FIRST_BOX_SIDE / 2, centres + _FIRST_BOX_SIDE / 2], dim=1) * stride


def match_by_centre(
    squares: torch.Tensor, objects: torch.Tensor, strides: Sequence[int]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Gives each cell the nearest object among those that it lies in the middle of.

    An object too small or thin to hold a cell's centre is learnt by the cell that holds its own.

    Args:
        squares: the (R, 4) square around each cell of all levels.
        objects: (M, 4) true boxes, at least one.
        strides: those of the levels. The first takes all smaller objects, and the last all larger.

    Returns:
        The (R,) index of each cell's object, and whether it has one.
    """
    at_once = max(_PAIRS_AT_ONCE // len(squares), 1)
    nearest = torch.full_like(squares[:, 0], math.inf)
    index = torch.zeros_like(nearest, dtype=torch.long)
    for first in range(0, len(objects), at_once):
        distance, among = _distances(squares, objects[first : first + at_once], strides).min(0)
        index = index.where(nearest <= distance, among + first)
        nearest = nearest.minimum(distance)
    return index, nearest.isfinite()


def _distances(
    squares: torch.Tensor, objects: torch.Tensor, strides: Sequence[int]
) -> torch.Tensor:
    """(M, R) squared distances between centres, in strides. One that may not match is infinite."""
    stride = (squares[:, 2] - squares[:, 0]) / _FIRST_BOX_SIDE
    sizes = (objects[:, 2:] - objects[:, :2]).T[:, :, None] / stride
    centres = [(boxes[:, :2] + boxes[:, 2:]).T / 2 for boxes in (objects, squares)]
    offsets = (centres[0][:, :, None] - centres[1][:, None]).abs() / stride  # (2, M, R)
    is_near = (offsets <= (sizes / 2).clamp(0.5, _RADIUS)).all(0)
    longer = sizes.amax(0)
    is_large_enough = (longer >= _SIDES[0]) | (stride == strides[0])
    is_small_enough = (longer < _SIDES[1]) | (stride == strides[-1])
    return offsets.square().sum(0).where(is_near & is_large_enough & is_small_enough, math.inf)
