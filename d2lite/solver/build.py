"""The builders, at Detectron2's import path."""

from .lr_scheduler import build_lr_scheduler
from .optimizer import build_optimizer, get_default_optimizer_params, maybe_add_gradient_clipping

__all__ = [
    "build_lr_scheduler",
    "build_optimizer",
    "get_default_optimizer_params",
    "maybe_add_gradient_clipping",
]
