"""Checks that images are prepared as pretrained weights expect."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..config import CfgNode

logger = logging.getLogger(__name__)


def warn_if_unlike(cfg: CfgNode, source: str, trained_on: Mapping[str, Any]) -> None:
    """`trained_on` is timm's description: the "mean" and "std" of RGB values from 0 to 1."""
    wanted = {
        "INPUT.FORMAT": ("RGB", cfg.INPUT.FORMAT),
        "MODEL.PIXEL_MEAN": ([round(255 * v, 3) for v in trained_on["mean"]], cfg.MODEL.PIXEL_MEAN),
        "MODEL.PIXEL_STD": ([round(255 * v, 3) for v in trained_on["std"]], cfg.MODEL.PIXEL_STD),
    }
    fixes = [f'{key} "{right}"' for key, (right, used) in wanted.items() if _differ(right, used)]
    if fixes:
        logger.warning(
            "%s was trained on pixels prepared otherwise, so this run will learn poorly. Add: %s",
            source,
            " ".join(fixes),
        )


def _differ(right: Any, used: Any) -> bool:
    if isinstance(right, str) or len(right) != len(used):
        return right != used
    return not np.allclose(right, used, atol=1.0)
