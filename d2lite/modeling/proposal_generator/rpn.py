"""The region proposal network."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ...config import CfgNode, configurable
from ...layers import ShapeSpec, cat
from ...structures import Boxes, ImageList, Instances
from ...utils.event_storage import record
from ..anchor_generator import build_anchor_generator
from ..architectures import PROPOSAL_GENERATOR_REGISTRY
from ..backbone.base import pick_shapes
from ..batching import is_overridden, rows_at
from ..box_regression import Box2BoxTransform, box_loss_sum
from ..ignoring import skip_ignored_
from ..matcher import Matcher, match_batch
from ..sampling import draw_samples
from .proposal_utils import (
    best_of_each_level,
    find_top_rpn_proposals,
    gather_levels,
    select_proposals,
)
from .rpn_head import (
    RPN_HEAD_REGISTRY,
    StandardRPNHead,
    build_rpn_head,
    can_run_on_samples,
    run_on_samples,
)

__all__ = ["RPN", "RPN_HEAD_REGISTRY", "StandardRPNHead", "build_rpn_head"]

Tensors = list[torch.Tensor]
Losses = dict[str, torch.Tensor]


def build_proposal_generator(cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> Any:
    """Builds the proposal generator that `MODEL.PROPOSAL_GENERATOR.NAME` names.

    For "PrecomputedProposals" there is none, and the inputs must bring their own "proposals".

    Args:
        input_shape: the channels and stride of each of the backbone's maps, by name.
    """
    name = cfg.MODEL.PROPOSAL_GENERATOR.NAME
    if name == "PrecomputedProposals":
        return None
    return PROPOSAL_GENERATOR_REGISTRY.get(name)(cfg, input_shape)


def per_anchor(prediction: torch.Tensor, values: int) -> torch.Tensor:
    """Rearranges a head's output as (N, H * W * A, values), which is the order of the anchors.

    Args:
        prediction: (N, A * values, H, W) outputs for A anchors at each cell.
        values: the number of outputs for each anchor.
    """
    return prediction.permute(0, 2, 3, 1).reshape(len(prediction), -1, values)


@PROPOSAL_GENERATOR_REGISTRY.register()
class RPN(nn.Module):
    """Proposes boxes that may hold an object of any class, by scoring and refining anchors.

    Args:
        in_features: the names of the backbone's maps that it reads, finest first.
        head: the module that predicts for each anchor, such as a `StandardRPNHead`.
        anchor_generator: the module that returns each level's anchors.
        anchor_matcher: what labels each anchor as an object, background or ignored.
        box2box_transform: what converts between boxes and predicted deltas.
        batch_size_per_image: how many anchors of each image are sampled for the loss.
        positive_fraction: the largest share of that sample that may be objects.
        pre_nms_topk: how many anchors of each level enter NMS, in training and in inference.
        post_nms_topk: how many proposals each image keeps, in training and in inference.
        nms_thresh: the IoU above which the weaker of two proposals of one level is dropped.
        min_box_size: the length in pixels that both sides of a proposal must exceed.
        anchor_boundary_thresh: anchors that reach more pixels than this outside the image are left
            out of the loss. A negative value keeps them all.
        loss_weight: one factor for both losses, or factors for "loss_rpn_cls" and "loss_rpn_loc".
        box_reg_loss_type: "smooth_l1", "giou", "diou" or "ciou".
        smooth_l1_beta: the error below which the "smooth_l1" loss is quadratic. 0 gives the L1
            loss.
    """

    @configurable
    def __init__(
        self,
        *,
        in_features: Sequence[str],
        head: nn.Module,
        anchor_generator: nn.Module,
        anchor_matcher: Matcher,
        box2box_transform: Box2BoxTransform,
        batch_size_per_image: int,
        positive_fraction: float,
        pre_nms_topk: tuple[int, int],
        post_nms_topk: tuple[int, int],
        nms_thresh: float = 0.7,
        min_box_size: float = 0.0,
        anchor_boundary_thresh: float = -1.0,
        loss_weight: float | dict[str, float] = 1.0,
        box_reg_loss_type: str = "smooth_l1",
        smooth_l1_beta: float = 0.0,
    ) -> None:
        super().__init__()
        self.rpn_head = head
        self.pre_nms_topk = dict(zip((True, False), pre_nms_topk))
        self.post_nms_topk = dict(zip((True, False), post_nms_topk))
        self.in_features = in_features
        self.anchor_generator = anchor_generator
        self.anchor_matcher = anchor_matcher
        self.box2box_transform = box2box_transform
        self.batch_size_per_image = batch_size_per_image
        self.positive_fraction = positive_fraction
        self.nms_thresh = nms_thresh
        self.min_box_size = min_box_size
        self.anchor_boundary_thresh = anchor_boundary_thresh
        self.box_reg_loss_type = box_reg_loss_type
        self.smooth_l1_beta = smooth_l1_beta
        names = ("loss_rpn_cls", "loss_rpn_loc")
        self.loss_weight = (
            loss_weight if isinstance(loss_weight, dict) else dict.fromkeys(names, loss_weight)
        )

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        """Builds the RPN's parts, and returns them with the constructor's other arguments.

        Args:
            input_shape: the channels and stride of each of the backbone's maps, by name.
        """
        rpn = cfg.MODEL.RPN
        shapes = pick_shapes(input_shape, rpn.IN_FEATURES, "MODEL.RPN.IN_FEATURES")
        return {
            "in_features": rpn.IN_FEATURES,
            "head": build_rpn_head(cfg, shapes),
            "anchor_generator": build_anchor_generator(cfg, shapes),
            "anchor_matcher": Matcher(rpn.IOU_THRESHOLDS, rpn.IOU_LABELS, True),
            "box2box_transform": Box2BoxTransform(rpn.BBOX_REG_WEIGHTS),
            "batch_size_per_image": rpn.BATCH_SIZE_PER_IMAGE,
            "positive_fraction": rpn.POSITIVE_FRACTION,
            "pre_nms_topk": (rpn.PRE_NMS_TOPK_TRAIN, rpn.PRE_NMS_TOPK_TEST),
            "post_nms_topk": (rpn.POST_NMS_TOPK_TRAIN, rpn.POST_NMS_TOPK_TEST),
            "nms_thresh": rpn.NMS_THRESH,
            "min_box_size": cfg.MODEL.PROPOSAL_GENERATOR.MIN_SIZE,
            "anchor_boundary_thresh": rpn.BOUNDARY_THRESH,
            "loss_weight": {
                "loss_rpn_cls": rpn.LOSS_WEIGHT,
                "loss_rpn_loc": rpn.LOSS_WEIGHT * rpn.BBOX_REG_LOSS_WEIGHT,
            },
            "box_reg_loss_type": rpn.BBOX_REG_LOSS_TYPE,
            "smooth_l1_beta": rpn.SMOOTH_L1_BETA,
        }

    def forward(
        self,
        images: ImageList,
        features: dict[str, torch.Tensor],
        gt_instances: list[Instances] | None = None,
    ) -> tuple[list[Instances], Losses]:
        """Proposes boxes, and in training mode also computes the losses.

        Args:
            images: the padded batch. Only its image sizes are used.
            features: the backbone's (N, C, H, W) maps, by name.
            gt_instances: each image's true objects, with `gt_boxes`. Only training needs them.

        Returns:
            Each image's `Instances` with `proposal_boxes` and `objectness_logits`, best first, and
            a dict of losses, which is empty in inference.
        """
        levels = [features[name] for name in self.in_features]
        anchors = self.anchor_generator(levels)
        is_sparse = self.training and self._can_train_on_samples()
        with torch.set_grad_enabled(torch.is_grad_enabled() and not is_sparse):
            logit_maps, delta_maps = self.rpn_head(levels)
        logits = [per_anchor(level, 1)[..., 0] for level in logit_maps]
        deltas = [per_anchor(level, anchors[0].tensor.shape[1]) for level in delta_maps]
        proposals = self.predict_proposals(anchors, logits, deltas, images.image_sizes)
        if not self.training:
            return proposals, {}
        if gt_instances is None:
            raise ValueError('In training each input needs "instances". Call model.eval() first?')
        labels, targets = self.label_and_sample_anchors(anchors, gt_instances)
        if is_sparse:
            return proposals, self._losses_of_samples(levels, anchors, labels, targets)
        return proposals, self.losses(anchors, logits, labels, deltas, targets)

    def label_and_sample_anchors(
        self, anchors: list[Boxes], gt_instances: list[Instances]
    ) -> tuple[Tensors, Tensors]:
        """Matches anchors with objects, and draws the sample that enters the loss.

        Args:
            anchors: the R anchors of each level, where R is H * W * A.
            gt_instances: each image's true objects, with `gt_boxes`.

        Returns:
            Each image's (all anchors,) labels, where 1 is an object, 0 is background and -1 is not
            in the sample, and each image's (all anchors, 4) target boxes.
        """
        all_anchors = type(anchors[0]).cat(anchors)
        objects = [truth.gt_boxes for truth in gt_instances]
        matches, labels = match_batch(self.anchor_matcher, objects, all_anchors)
        skip_ignored_(labels, gt_instances, all_anchors)
        if self.anchor_boundary_thresh >= 0:
            for row, truth in zip(labels, gt_instances):
                inside = all_anchors.inside_box(truth.image_size, self.anchor_boundary_thresh)
                row.masked_fill_(~inside, -1)
        if is_overridden(self._subsample_labels):
            sampled = [self._subsample_labels(row) for row in labels]
        else:
            sampled = list(self._subsample_labels(labels))
        return sampled, list(rows_at([boxes.tensor.detach() for boxes in objects], matches))

    def _subsample_labels(self, label: torch.Tensor) -> torch.Tensor:
        """Sets to -1, in place, the labels of the anchors that are not drawn, and returns all.

        An override is given one image's (all anchors,) labels at a time.
        """
        indices, drawn = draw_samples(
            label, self.batch_size_per_image, self.positive_fraction, bg_label=0
        )
        times_drawn = torch.zeros_like(label).scatter_add_(-1, indices, drawn.to(label.dtype))
        return label.masked_fill_(times_drawn == 0, -1)

    def losses(
        self,
        anchors: list[Boxes],
        pred_objectness_logits: Tensors,
        gt_labels: Tensors,
        pred_anchor_deltas: Tensors,
        gt_boxes: Tensors,
    ) -> Losses:
        """Returns "loss_rpn_cls" and "loss_rpn_loc", each divided by the size of a full sample.

        Args:
            anchors: the R anchors of each level, where R is H * W * A.
            pred_objectness_logits: each level's (N, R) logits.
            gt_labels: each image's (all anchors,) labels, from `label_and_sample_anchors`.
            pred_anchor_deltas: each level's (N, R, 4) deltas.
            gt_boxes: each image's (all anchors, 4) target boxes, in pixels.
        """
        return self._losses(
            cat(pred_objectness_logits, dim=1),
            cat(pred_anchor_deltas, dim=1),
            cat([level.tensor for level in anchors]),
            torch.stack(gt_labels),
            torch.stack(gt_boxes),
        )

    @torch.no_grad()
    def predict_proposals(
        self,
        anchors: list[Boxes],
        pred_objectness_logits: Tensors,
        pred_anchor_deltas: Tensors,
        image_sizes: list[tuple[int, int]],
    ) -> list[Instances]:
        """Refines the best anchors of each level, and applies NMS within each level.

        Args:
            anchors: the R anchors of each level, where R is H * W * A.
            pred_objectness_logits: each level's (N, R) logits.
            pred_anchor_deltas: each level's (N, R, 4) deltas.
            image_sizes: each image's (height, width) in pixels, to which its boxes are clipped.

        Returns:
            Each image's `Instances` with `proposal_boxes` and `objectness_logits`, best first.
        """
        before, after = self.pre_nms_topk[self.training], self.post_nms_topk[self.training]
        if is_overridden(self._decode_proposals):
            decoded = self._decode_proposals(anchors, pred_anchor_deltas)
            limits = (self.nms_thresh, before, after, self.min_box_size, self.training)
            return find_top_rpn_proposals(decoded, pred_objectness_logits, image_sizes, *limits)
        # Only the few anchors that enter NMS are refined, and those of all levels together.
        scores, best = best_of_each_level(pred_objectness_logits, before)
        references = cat([level.tensor[rows] for level, rows in zip(anchors, best)], dim=1)
        boxes = self._refine(references, gather_levels(pred_anchor_deltas, best))
        return select_proposals(
            boxes, scores, image_sizes, self.nms_thresh, after, self.min_box_size
        )

    def _decode_proposals(self, anchors: list[Boxes], pred_anchor_deltas: Tensors) -> Tensors:
        """Returns each level's (N, R, 4) refined anchors, given its R anchors and their deltas."""
        by_level = zip(anchors, pred_anchor_deltas)
        return [self._refine(level.tensor.expand_as(deltas), deltas) for level, deltas in by_level]

    def _refine(self, anchors: torch.Tensor, deltas: torch.Tensor) -> torch.Tensor:
        rows = (deltas.flatten(0, 1), anchors.flatten(0, 1))
        return self.box2box_transform.apply_deltas(*rows).reshape(deltas.shape)

    def _can_train_on_samples(self) -> bool:
        steps = (
            self.label_and_sample_anchors,
            self._subsample_labels,
            self.losses,
            self._decode_proposals,
        )
        return type(self) is RPN and not is_overridden(*steps) and can_run_on_samples(self.rpn_head)

    def _losses_of_samples(
        self, levels: Tensors, anchors: list[Boxes], gt_labels: Tensors, gt_boxes: Tensors
    ) -> Losses:
        labels = torch.stack(gt_labels)
        labels, used = labels.topk(min(self.batch_size_per_image, labels.shape[1]))
        logits, deltas = run_on_samples(self.rpn_head, levels, used)
        targets = torch.stack([boxes[rows] for boxes, rows in zip(gt_boxes, used)])
        return self._losses(logits, deltas, Boxes.cat(anchors).tensor[used], labels, targets)

    def _losses(
        self,
        logits: torch.Tensor,
        deltas: torch.Tensor,
        anchors: torch.Tensor,
        labels: torch.Tensor,
        targets: torch.Tensor,
    ) -> Losses:
        is_object = labels == 1
        record("rpn/num_pos_anchors", is_object.sum() / len(labels))
        record("rpn/num_neg_anchors", (labels == 0).sum() / len(labels))
        box_options = (self.box_reg_loss_type, self.smooth_l1_beta)
        sums = {
            "loss_rpn_cls": F.binary_cross_entropy_with_logits(
                logits.float(), is_object.float(), weight=(labels >= 0).float(), reduction="sum"
            ),
            "loss_rpn_loc": box_loss_sum(
                self.box2box_transform, deltas, anchors, targets, is_object, *box_options
            ),
        }
        slots = self.batch_size_per_image * len(labels)
        return {name: total / slots * self.loss_weight.get(name, 1) for name, total in sums.items()}
