"""Saving and loading: d2lite's checkpoints, and weights from elsewhere."""

from ..utils.compat import also_importable_from
from .checkpointer import Checkpointer, DetectionCheckpointer
from .periodic import PeriodicCheckpointer

__all__ = ["Checkpointer", "DetectionCheckpointer", "PeriodicCheckpointer"]

also_importable_from(__name__, "detection_checkpoint")
