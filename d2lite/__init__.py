"""d2lite trains object detection and instance segmentation models."""

__version__ = "0.1.0"
