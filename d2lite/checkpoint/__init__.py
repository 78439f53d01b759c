"""Saving and loading: d2lite's checkpoints, and weights from elsewhere."""

from .checkpointer import Checkpointer, DetectionCheckpointer
from .periodic import PeriodicCheckpointer

__all__ = ["Checkpointer", "DetectionCheckpointer", "PeriodicCheckpointer"]
