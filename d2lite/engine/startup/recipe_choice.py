"""Which recipe --data trains, given the device, the starting weights and the keys that are set."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple

from ...checkpoint.weights import read_weights
from ...config import CfgNode
from ...config.node import flatten
from ...modeling.architectures import standard_description
from ...runtime.errors import UserError

_ON_A_GPU, _ON_A_CPU = "mask_rcnn_R_50_FPN_gpu", "sharp"
_WITH_STANDARD_PARTS, _WITH_STANDARD_HEADS = "mask_rcnn_R_18_FPN_cpu", "mask_rcnn_R_18_FPN_small"

# The starts of the keys that describe or replace parts which the CPU default does not have.
_OF_STANDARD_PARTS = (
    "MODEL.META_ARCHITECTURE",
    "MODEL.BACKBONE.NAME",
    "MODEL.RESNETS.",
    "MODEL.FPN.IN_FEATURES",
    "MODEL.ANCHOR_GENERATOR.",
    "MODEL.PROPOSAL_GENERATOR.NAME",
    *(f"MODEL.RPN.{key}" for key in ("HEAD_NAME", "IN_FEATURES", "IOU_", "BOUNDARY_THRESH")),
    *(f"MODEL.RPN.{key}" for key in ("BATCH_SIZE", "POSITIVE_", "BBOX_REG_", "SMOOTH_L1_")),
    "MODEL.ROI_HEADS.NAME",
    "MODEL.ROI_HEADS.IN_FEATURES",
    *(f"MODEL.ROI_BOX_HEAD.{key}" for key in ("NAME", "FC_DIM")),
    *(f"MODEL.ROI_MASK_HEAD.{key}" for key in ("NAME", "CLS_", "POOLER_TYPE", "POOLER_SAMPLING")),
)
_LIGHT_RECIPES = (_ON_A_CPU, "fast")
# The sections that those never read, each with the key that would put its part in.
_NOT_IN_LIGHT_RECIPES = {
    "MODEL.RESNETS.": "MODEL.BACKBONE.NAME",
    "MODEL.ANCHOR_GENERATOR.": "MODEL.PROPOSAL_GENERATOR.NAME",
}
# A layer that only the default's backbone has, as timm and as d2lite name it.
_OF_ITS_BACKBONE = ("blocks.2.5.dw_start.conv.weight", "backbone.bottom_up.res4.5.dw_start.weight")


class Recipe(NamedTuple):
    """What `--model` would call a recipe, and the values that trained weights need it to keep."""

    name: str
    kept: dict[str, Any]


def choose_recipe(asked: CfgNode, given: Collection[str], model: str | None = None) -> Recipe:
    """Returns the recipe that `model` names, or else one that suits the user's settings.

    Args:
        asked: the default config with the user's overrides.
        given: the keys of those overrides.
        model: the value of `--model`.
    """
    if model:
        if model in _LIGHT_RECIPES:
            _refuse_keys_of_absent_parts(model, given)
        return Recipe(model, {})
    has_gpu = asked.MODEL.DEVICE.startswith("cuda")
    if recipe := _recipe_for_weights(asked, has_gpu):
        return recipe
    if has_gpu:
        return Recipe(_ON_A_GPU, {})
    needs_standard_parts = any(key.startswith(_OF_STANDARD_PARTS) for key in given)
    return Recipe(_WITH_STANDARD_PARTS if needs_standard_parts else _ON_A_CPU, {})


def _refuse_keys_of_absent_parts(model: str, given: Collection[str]) -> None:
    for start, replacement in _NOT_IN_LIGHT_RECIPES.items():
        unread = [key for key in given if key.startswith(start)]
        if unread and replacement not in given:
            raise UserError(
                f"{unread[0]} would have no effect, since {model} has no such part.\n"
                f"Leave it out, or use: --model {_WITH_STANDARD_PARTS}"
            )


def _recipe_for_weights(asked: CfgNode, has_gpu: bool) -> Recipe | None:
    """The recipe whose layers fit MODEL.WEIGHTS, if the user named weights to start from."""
    if not asked.MODEL.WEIGHTS:
        return None
    with suppress(UserError):  # loading them will say what is wrong
        weights = read_weights(asked.MODEL.WEIGHTS)
        trained = flatten(weights.extras.get("config", {}))
        if name := trained.get("RECIPE.NAME"):
            shapes = ["MODEL.ANCHOR_GENERATOR."]
            shapes += ["MODEL.ROI_KEYPOINT_HEAD.CONV_DIMS"] if trained["MODEL.KEYPOINT_ON"] else []
            return Recipe(name, {k: v for k, v in trained.items() if k.startswith(tuple(shapes))})
        is_its_backbone = any(name in weights.tensors for name in _OF_ITS_BACKBONE)
        if is_its_backbone and asked.MODEL.BACKBONE.NAME != "build_timm_fpn_backbone":
            return Recipe(_ON_A_CPU, {})
        if not has_gpu:  # the default for a GPU has Detectron2's standard heads already
            is_detector = weights.count_classes(standard_description(asked))
            return Recipe(_WITH_STANDARD_HEADS if is_detector else _WITH_STANDARD_PARTS, {})
    return None
