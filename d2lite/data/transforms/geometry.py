"""Transforms that move pixels. Coordinates are continuous: a pixel's centre is at a half."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from fvcore.transforms import transform as fvcore_transforms
from fvcore.transforms.transform import Transform
from PIL import Image

BILINEAR, NEAREST = Image.Resampling.BILINEAR, Image.Resampling.NEAREST


def _through_pillow(
    image: np.ndarray, operation: Callable[[Image.Image], Image.Image]
) -> np.ndarray:
    """Applies `operation` to an (H, W) or (H, W, C) array of any type and channel count."""
    if image.dtype == bool:
        return _through_pillow(image.view(np.uint8), operation).astype(bool)
    if image.dtype == np.uint8 and image.shape[2:] in ((), (3,)):
        return np.array(operation(Image.fromarray(image)))
    if image.ndim == 3:
        return np.dstack([_through_pillow(plane, operation) for plane in image.transpose(2, 0, 1)])
    return np.array(operation(Image.fromarray(image.astype(np.float32))), dtype=image.dtype)


class _Resampling(Transform):
    def apply_segmentation(self, segmentation: np.ndarray) -> np.ndarray:
        return self.apply_image(segmentation, interp=NEAREST)


class ResizeTransform(_Resampling):
    def __init__(self, h: int, w: int, new_h: int, new_w: int, interp: Any = None) -> None:
        self.h, self.w, self.new_h, self.new_w = h, w, new_h, new_w
        self.interp = BILINEAR if interp is None else interp

    def apply_image(self, img: np.ndarray, interp: Any = None) -> np.ndarray:
        size, method = (self.new_w, self.new_h), self.interp if interp is None else interp
        if img.shape[1::-1] == size:
            return img
        return _through_pillow(img, lambda image: image.resize(size, method))

    def apply_coords(self, coords: np.ndarray) -> np.ndarray:
        return coords * np.array([self.new_w / self.w, self.new_h / self.h])

    def inverse(self) -> "ResizeTransform":
        return ResizeTransform(self.new_h, self.new_w, self.h, self.w, self.interp)


class CropTransform(fvcore_transforms.CropTransform):
    """fvcore's, with polygons clipped here, since its own method needs Shapely."""

    def apply_polygons(self, polygons: Sequence[np.ndarray]) -> list[np.ndarray]:
        shifted = (np.asarray(polygon, dtype=float) - (self.x0, self.y0) for polygon in polygons)
        clipped = (clip_polygon(polygon, self.w, self.h) for polygon in shifted)
        return [polygon for polygon in clipped if len(polygon) >= 3]


def clip_polygon(points: np.ndarray, width: float, height: float) -> np.ndarray:
    """The part of an (N, 2) polygon inside the image, by Sutherland and Hodgman's method."""
    for axis, sign, limit in ((0, 1, 0), (0, -1, width), (1, 1, 0), (1, -1, height)):
        depth = sign * (points[:, axis] - limit)
        if (depth >= 0).all():
            continue
        following, next_depth = np.roll(points, -1, axis=0), np.roll(depth, -1)
        crosses = (depth >= 0) != (next_depth >= 0)
        along = depth / np.where(crosses, depth - next_depth, 1)
        crossings = points + along[:, None] * (following - points)
        points = np.stack([points, crossings], axis=1)[np.stack([depth >= 0, crosses], axis=1)]
    return points


class _AffineTransform(_Resampling):
    """`matrix` is 3x3, from old coordinates to new. `size` is the new width and height."""

    def __init__(
        self, matrix: np.ndarray, size: tuple[int, int], interp: Any, fill: Any = 0
    ) -> None:
        self.matrix, self.size, self.fill = matrix, size, fill
        self.interp = BILINEAR if interp is None else interp

    def apply_image(self, img: np.ndarray, interp: Any = None) -> np.ndarray:
        backwards = np.linalg.inv(self.matrix)[:2].ravel().tolist()
        method, fill = (self.interp, self.fill) if interp is None else (interp, 0)

        def warp(image: Image.Image) -> Image.Image:
            color: Any = (fill,) * 3 if image.mode == "RGB" and np.isscalar(fill) else fill
            return image.transform(
                self.size, Image.Transform.AFFINE, backwards, method, fillcolor=color
            )

        return _through_pillow(img, warp)

    def apply_coords(self, coords: np.ndarray) -> np.ndarray:
        return np.asarray(coords, dtype=float) @ self.matrix[:2, :2].T + self.matrix[:2, 2]


class ExtentTransform(_AffineTransform):
    """Maps `src_rect` (x0, y0, x1, y1), which may pass the image's edge, to (height, width)."""

    def __init__(
        self,
        src_rect: Sequence[float],
        output_size: Sequence[int],
        interp: Any = BILINEAR,
        fill: Any = 0,
    ) -> None:
        (x0, y0, x1, y1), (height, width) = src_rect, output_size
        zoom_x, zoom_y = width / (x1 - x0), height / (y1 - y0)
        matrix = np.array([[zoom_x, 0, -x0 * zoom_x], [0, zoom_y, -y0 * zoom_y], [0, 0, 1]])
        super().__init__(matrix, (width, height), interp, fill)


class RotationTransform(_AffineTransform):
    """Turns by `angle` degrees anticlockwise. With `expand`, the image grows to hold it all."""

    def __init__(
        self,
        h: int,
        w: int,
        angle: float,
        expand: bool = True,
        center: Sequence[float] | None = None,
        interp: Any = None,
    ) -> None:
        cos, sin = math.cos(math.radians(angle)), math.sin(math.radians(angle))
        turn = np.array([[cos, sin], [-sin, cos]])
        size = (np.abs(turn) @ (w, h)).round() if expand else np.array([w, h])
        pivot = np.array((w / 2, h / 2) if center is None or expand else center)
        matrix = np.eye(3)
        matrix[:2] = np.column_stack([turn, (size / 2 if expand else pivot) - turn @ pivot])
        super().__init__(matrix, (int(size[0]), int(size[1])), interp)
