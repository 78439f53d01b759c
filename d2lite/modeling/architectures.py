"""The description that each architecture gives of itself, and the registries that it reads."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from ..config import CfgNode, get_cfg
from ..config.reading import settings_of
from ..utils.registry import Registry

META_ARCH_REGISTRY = Registry("META_ARCH")
PROPOSAL_GENERATOR_REGISTRY = Registry("PROPOSAL_GENERATOR")

PROPOSALS_A_DETECTION = 3  # with fewer, the proposals cap the detections


@dataclass(frozen=True)
class ClassRows:
    """Says how the output channels of a layer belong to classes.

    The channels are one or more equal groups, such as one for each anchor. A group holds
    `per_class` channels for each class in order, and then `extra` channels.

    Args:
        per_class: channels for each class: 1 for scores or masks, 4 for boxes.
        extra: channels that belong to no class, such as 1 for the background.
        groups: the number of groups, or None if the architecture cannot tell from its config.
    """

    per_class: int = 1
    extra: int = 0
    groups: int | None = 1


@dataclass(frozen=True)
class ModelDescription:
    """Describes a model to the rest of d2lite. Its classmethod `describe(cfg)` returns this.

    Args:
        tasks: what it predicts, among "bbox", "rbox" (oriented boxes), "segm", "keypoints",
            "sem_seg" and "panoptic_seg". The last is its main task.
        task_keys: for each task that can be turned on and off, the config key that does it.
        class_count_keys: the config keys that hold its number of classes, its own first. d2lite
            sets them from the data or the weights. In a project's own key, 0 means "not set".
        score_threshold_keys: the config keys that hold the lowest score of a detection.
        class_layers: the layers or parameters whose shape depends on the classes, each as a glob
            pattern of its name, with the class scores first. When weights have other classes,
            their rows are matched by name.
        optional_layers: the starts of parameter names that weights may have though the model has
            not, such as those of a mask head that is turned off.
        anchor_sizes: the square roots of its anchors' areas in pixels, if it has anchors.
        needs_p6_p7: whether its FPN ends in two learned levels, in place of one pooled level.
        backbone_layers: the starts of the names of its pretrained trunk's parameters, each a
            module's name and a dot, in depth order. An FPN there stands for the network under it.
            `backbone_depths` divides them further, into the blocks of the built model.
        stretches_to: the (height, width) in pixels that it stretches every image to, with the
            smoothing of Pillow's bilinear resize, if it does. Mappers, predictors and exported
            graphs then resize straight to it, in place of the sizes under `INPUT`.
        count_in_sample: if a loss is divided by a count over the batch, a function that counts in
            one training sample, such as its objects. The trainer then adds "step_counts" to each
            sample: that count for each of the step's images, on all ranks, in rising order.
        proposal_keys: the config keys that cap the candidates from which an image's detections are
            picked, such as an RPN's proposals. They must rise with `TEST.DETECTIONS_PER_IMAGE`.
        max_detections: the most detections that it can give for an image whatever the config says,
            such as its number of queries, or None if there is no such limit.
        keypoint_count_key: the config key that holds the number of keypoints of an object.
        min_keypoints_key: the config key that holds the fewest labelled keypoints of an image that
            it trains on.
        anchor_levels: the number of feature levels that have anchors.
        anchor_keys: the config keys that hold its anchors' sizes and aspect ratios, if it has any.
        sampled_regions_key: the config key that holds the number of regions that it samples in a
            training image, if it does.
    """

    tasks: tuple[str, ...] = ("bbox",)
    task_keys: Mapping[str, str] = field(default_factory=dict)
    class_count_keys: tuple[str, ...] = ()
    score_threshold_keys: tuple[str, ...] = ()
    class_layers: Mapping[str, ClassRows] = field(default_factory=dict)
    optional_layers: tuple[str, ...] = ()
    anchor_sizes: tuple[float, ...] = ()
    needs_p6_p7: bool = False
    backbone_layers: tuple[str, ...] = ("backbone.",)
    stretches_to: tuple[int, int] | None = None
    count_in_sample: Callable[[dict[str, Any]], int] | None = None
    proposal_keys: tuple[str, ...] = ()
    max_detections: int | None = None
    keypoint_count_key: str = "MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS"
    min_keypoints_key: str = "MODEL.ROI_KEYPOINT_HEAD.MIN_KEYPOINTS_PER_IMAGE"
    anchor_levels: int = 0
    anchor_keys: tuple[str, ...] = ()
    sampled_regions_key: str = ""

    def detection_limit_for(self, objects: int) -> int:
        """Returns the limit on detections that leaves room to spare, as far as the model allows.

        Args:
            objects: the number of objects in the most crowded image.
        """
        return min(2 * objects, self.max_detections or 2 * objects)


def standard_description(cfg: CfgNode) -> ModelDescription:
    """Describes a model that follows the standard keys, as an R-CNN does.

    A model that has no `describe` is taken to be of this kind.
    """
    model = cfg.MODEL
    class_layers = {"*box_predictor*.cls_score": ClassRows(extra=1)}
    task_keys = {"segm": "MODEL.MASK_ON", "keypoints": "MODEL.KEYPOINT_ON"}
    is_rotated = model.ROI_BOX_HEAD.POOLER_TYPE.lower() == "roialignrotated"  # as in RROIHeads
    if model.ROI_HEADS.NAME in ("StandardROIHeads", "RefiningROIHeads"):
        task_keys["rbox"] = "MODEL.ORIENTED_ON"
    is_oriented = "rbox" in task_keys and settings_of(cfg).MODEL.ORIENTED_ON
    if not model.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG:
        class_layers["*box_predictor*.bbox_pred"] = ClassRows(per_class=5 if is_rotated else 4)
    if not model.ROI_MASK_HEAD.CLS_AGNOSTIC_MASK:
        class_layers["*mask_head.predictor"] = ClassRows()
    anchors: dict[str, Any] = {}
    generator = _registered(PROPOSAL_GENERATOR_REGISTRY, model.PROPOSAL_GENERATOR.NAME)
    for name, rows in getattr(generator, "class_layers", {}).items():
        class_layers[f"proposal_generator.{name}"] = rows
    if getattr(generator, "has_anchors", True):
        sizes = {size for row in model.ANCHOR_GENERATOR.SIZES for size in row}
        anchors = {
            "anchor_sizes": tuple(sorted(sizes)),
            "anchor_levels": len(model.RPN.IN_FEATURES),
            "anchor_keys": ("MODEL.ANCHOR_GENERATOR.SIZES", "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS"),
        }
    is_on = {"bbox": True, "rbox": is_oriented or is_rotated}
    is_on |= {"segm": model.MASK_ON, "keypoints": model.KEYPOINT_ON}
    return ModelDescription(
        tasks=tuple(task for task in is_on if is_on[task]),
        task_keys=task_keys,
        class_count_keys=("MODEL.ROI_HEADS.NUM_CLASSES", "MODEL.RETINANET.NUM_CLASSES"),
        score_threshold_keys=(
            "MODEL.ROI_HEADS.SCORE_THRESH_TEST",
            "MODEL.RETINANET.SCORE_THRESH_TEST",
        ),
        class_layers=class_layers,
        optional_layers=tuple(f"roi_heads.{own}_head." for own in ("mask", "keypoint", "oriented")),
        backbone_layers=("backbone.", "roi_heads.res5."),  # a C4 model's last stage is in its heads
        proposal_keys=("MODEL.RPN.PRE_NMS_TOPK_TEST", "MODEL.RPN.POST_NMS_TOPK_TEST"),
        sampled_regions_key="MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE",
        **anchors,
    )


_ORIGIN = "_d2lite_origin"
_NUMBERED_BLOCK = re.compile(r".*?\b\d+\.")


class _Origin(NamedTuple):
    cfg: CfgNode
    description: ModelDescription


def describe_model(cfg: CfgNode) -> ModelDescription:
    """Returns what the architecture that `cfg` names says about the model that it would build.

    An architecture without a classmethod `describe` gets `standard_description`.
    """
    architecture = _registered(META_ARCH_REGISTRY, cfg.MODEL.META_ARCHITECTURE)
    describe = getattr(architecture, "describe", None)
    is_classmethod = getattr(describe, "__self__", None) is architecture
    return describe(cfg) if describe and is_classmethod else standard_description(cfg)


def _registered(registry: Registry, name: str) -> Any:
    """None for a part that a script registers only in its workers, after the config is made."""
    return registry.get(name) if name in registry else None


def attach_description(model: nn.Module, cfg: CfgNode) -> nn.Module:
    """Records on a model the config that it was built from and its description, and returns it.

    `DetectionCheckpointer` and `inference_on_dataset` need both, and are given only the model.
    """
    setattr(model, _ORIGIN, _Origin(cfg.clone(), describe_model(cfg)))
    return model


def description_of(model: nn.Module) -> tuple[ModelDescription, tuple[str, ...]]:
    """Returns a model's description and class names, or the standard description and no names."""
    if origin := getattr(model, _ORIGIN, None):
        return origin.description, tuple(origin.cfg.MODEL.CLASS_NAMES)
    return standard_description(get_cfg()), ()


def config_of(model: nn.Module) -> CfgNode | None:
    """Returns the config that `build_model` built a model from, or None if it did not."""
    origin = getattr(model, _ORIGIN, None)
    return origin.cfg if origin else None


def backbone_depths(model: nn.Module) -> dict[str, int]:
    """Returns the depth of each parameter of a model's pretrained trunk, by the parameter's name.

    The stem has depth 0. Each numbered block, such as "res3.1" or "blocks.7", is one deeper than
    the last. What follows a block and has no number, such as a final norm, shares its depth.
    """
    names = [name for name, _ in model.named_parameters()]
    depths: dict[str, int] = {}
    blocks: set[str] = set()
    for start in description_of(model)[0].backbone_layers:
        under_pyramid = (start + "bottom_up.", start + "net.")
        trunk = next((t for t in under_pyramid if any(n.startswith(t) for n in names)), start)
        for name in names:
            if name.startswith(trunk):
                if block := _NUMBERED_BLOCK.match(name, len(trunk)):
                    blocks.add(trunk + block[0])
                depths[name] = len(blocks)
    return depths
