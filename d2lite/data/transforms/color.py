"""Transforms and augmentations that change colours and leave labels alone."""

from collections.abc import Callable
from typing import Any

import numpy as np
from fvcore.transforms.transform import BlendTransform, NoOpTransform, Transform
from PIL import Image

from .augmentation import Augmentation

_LUMA = np.array([0.299, 0.587, 0.114], dtype=np.float32)
# The principal components of ImageNet's RGB values, as columns, and their eigenvalues.
_COLOR_AXES = np.array(
    [[-0.5675, 0.7192, 0.4009], [-0.5808, -0.0045, -0.8140], [-0.5836, -0.6948, 0.4203]]
)
_COLOR_SPREADS = np.array([0.2175, 0.0188, 0.0045])


class ColorTransform(Transform):
    """Applies `op` to the image's array."""

    def __init__(self, op: Callable[[Any], Any]) -> None:
        self.op = op

    def apply_image(self, img: np.ndarray) -> np.ndarray:
        return self.op(img)

    def apply_coords(self, coords: np.ndarray) -> np.ndarray:
        return coords

    apply_segmentation = apply_coords

    def inverse(self) -> Transform:
        return NoOpTransform()


class PILColorTransform(ColorTransform):
    """Applies `op` to the image as a Pillow image."""

    def apply_image(self, img: np.ndarray) -> np.ndarray:
        return np.array(self.op(Image.fromarray(img)))


class _RandomBlend(Augmentation):
    """Moves the image away from a dull version of it: 0 is that version, and 1 is no change."""

    def __init__(self, intensity_min: float, intensity_max: float) -> None:
        self.intensity_min, self.intensity_max = intensity_min, intensity_max

    def dull_version(self, image: np.ndarray) -> Any:
        raise NotImplementedError

    def get_transform(self, image: np.ndarray) -> Transform:
        intensity = np.random.uniform(self.intensity_min, self.intensity_max)
        return BlendTransform(self.dull_version(image), 1 - intensity, intensity)


class RandomBrightness(_RandomBlend):
    def dull_version(self, image: np.ndarray) -> float:
        return 0.0


class RandomContrast(_RandomBlend):
    def dull_version(self, image: np.ndarray) -> float:
        return float(image.mean())


class RandomSaturation(_RandomBlend):
    """Weighs the channels as RGB."""

    def dull_version(self, image: np.ndarray) -> np.ndarray:
        return (image @ _LUMA)[..., None] if image.shape[2:] == (3,) else image


class RandomLighting(Augmentation):
    """AlexNet's colour noise, for RGB images. `scale` is its standard deviation."""

    def __init__(self, scale: float) -> None:
        self.scale = scale

    def get_transform(self, image: np.ndarray) -> Transform:
        tint = _COLOR_AXES @ (_COLOR_SPREADS * np.random.normal(0, self.scale, 3))
        return BlendTransform(tint, 1.0, 1.0)
