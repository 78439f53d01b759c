"""Colours that are easy to tell apart."""

import colorsys

import numpy as np

__all__ = ["colormap", "random_color"]

Color = tuple[int, ...]

_GOLDEN_RATIO = 0.618034  # steps of hue that keep any run of colours far apart
_COLORS = 80


def palette(index: int) -> Color:
    """RGB, from 0 to 255."""
    return tuple(round(255 * v) for v in colorsys.hsv_to_rgb(index * _GOLDEN_RATIO % 1, 0.8, 1))


def colormap(rgb: bool = False, maximum: float = 255) -> np.ndarray:
    """(N, 3) colours from 0 to `maximum`, in BGR unless `rgb`."""
    colors = np.array([palette(index) for index in range(_COLORS)], np.float32) * (maximum / 255)
    return colors if rgb else colors[:, ::-1]


def random_color(rgb: bool = False, maximum: float = 255) -> np.ndarray:
    return colormap(rgb, maximum)[np.random.randint(_COLORS)]
