"""The shape of a feature map, as far as it is known when a model is built."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ShapeSpec:
    """Each field is an int, or None where it is unknown."""

    channels: Any = None
    height: Any = None
    width: Any = None
    stride: Any = None
