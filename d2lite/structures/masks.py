"""True masks, as polygons or as pixels."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pycocotools.mask as coco_mask
import torch

from ..utils import vision_ops
from .boxes import Boxes
from .instances import select
from .rle import decode_rle, polygons_to_rle
from .rows import TensorRows


def polygons_to_bitmask(polygons: Sequence[Any], height: int, width: int) -> np.ndarray:
    """The (H, W) bool union of polygons, each a flat x0, y0, x1, y1, ... sequence."""
    return decode_rle(polygons_to_rle(polygons, height, width))


class BitMasks(TensorRows):
    """`tensor` is (N, H, W) bool."""

    def __init__(self, tensor: Any) -> None:
        super().__init__(torch.as_tensor(tensor).bool())
        if self.tensor.dim() != 3:
            raise ValueError(f"BitMasks takes an (N, H, W) tensor, not {tuple(tensor.shape)}.")
        self.image_size = self.tensor.shape[1:]

    @staticmethod
    def from_polygon_masks(polygon_masks: Any, height: int, width: int) -> "BitMasks":
        masks = [polygons_to_bitmask(polygons, height, width) for polygons in polygon_masks]
        return BitMasks(np.array(masks, dtype=bool).reshape(-1, height, width))

    def nonempty(self) -> torch.Tensor:
        return self.tensor.flatten(1).any(1)

    def get_bounding_boxes(self) -> Boxes:
        """Tight boxes; zeros for an empty mask."""
        x0, x1 = _extent(self.tensor.any(1))
        y0, y1 = _extent(self.tensor.any(2))
        return Boxes(torch.stack([x0, y0, x1, y1], dim=1) * self.nonempty()[:, None])

    def crop_and_resize(self, boxes: torch.Tensor, mask_size: int) -> torch.Tensor:
        """(N, mask_size, mask_size) bool: each mask within its own row of the (N, 4) `boxes`."""
        rows = torch.arange(len(self), device=self.device)[:, None]
        rois = torch.cat([rows, boxes.to(self.device)], dim=1)
        masks = self.tensor[:, None].float()
        return vision_ops.roi_align(masks, rois, mask_size, aligned=True)[:, 0] >= 0.5


def _extent(occupied: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The first index, and one past the last, that is true in each row."""
    occupied = occupied.byte()
    return occupied.argmax(1), occupied.shape[1] - occupied.flip(1).argmax(1)


class PolygonMasks:
    """`polygons[i]` lists object i's polygons, each a flat float64 array x0, y0, x1, y1, ..."""

    device = torch.device("cpu")

    def __init__(self, polygons: Sequence[Sequence[Any]]) -> None:
        self.polygons = [[np.asarray(part, np.float64) for part in parts] for parts in polygons]
        for parts in self.polygons:
            if any(part.ndim != 1 or part.size % 2 or part.size < 6 for part in parts):
                raise ValueError("A polygon is a flat list of three or more x, y pairs.")

    def __len__(self) -> int:
        return len(self.polygons)

    def __iter__(self) -> Iterator[list[np.ndarray]]:
        return iter(self.polygons)

    def __getitem__(self, item: Any) -> "PolygonMasks":
        selected = PolygonMasks([])
        selected.polygons = select(self.polygons, item)
        return selected

    def __repr__(self) -> str:
        return f"PolygonMasks(num_instances={len(self)})"

    def to(self, *args: Any, **kwargs: Any) -> "PolygonMasks":
        return self

    @staticmethod
    def cat(polymasks_list: Sequence["PolygonMasks"]) -> "PolygonMasks":
        return PolygonMasks([parts for masks in polymasks_list for parts in masks])

    def nonempty(self) -> torch.Tensor:
        return torch.tensor([bool(parts) for parts in self], dtype=torch.bool)

    def area(self) -> torch.Tensor:
        return torch.tensor([sum(map(polygon_area, parts)) for parts in self])

    def get_bounding_boxes(self) -> Boxes:
        """Tight boxes; zeros for an empty mask."""
        corners = [np.concatenate(parts or [np.zeros(2)]).reshape(-1, 2) for parts in self]
        return Boxes([[*points.min(0), *points.max(0)] for points in corners])

    def crop_and_resize(self, boxes: torch.Tensor, mask_size: int) -> torch.Tensor:
        """(N, mask_size, mask_size) bool: each mask within its own row of the (N, 4) `boxes`."""
        if not self.polygons:
            return torch.zeros(0, mask_size, mask_size, dtype=torch.bool, device=boxes.device)
        encoded = []
        for parts, box in zip(self, boxes.detach().cpu().numpy()):
            zoom = mask_size / np.maximum(box[2:] - box[:2], 0.1)
            in_box = [((part.reshape(-1, 2) - box[:2]) * zoom).ravel() for part in parts]
            encoded.append(polygons_to_rle(in_box, mask_size, mask_size))
        masks = torch.from_numpy(coco_mask.decode(encoded)).permute(2, 0, 1)
        return masks.bool().to(boxes.device, non_blocking=True)


def polygon_area(polygon: np.ndarray) -> float:
    """The shoelace formula, on a flat x0, y0, x1, y1, ... array."""
    x, y = polygon[0::2], polygon[1::2]
    return abs(float(x[:-1] @ y[1:] - x[1:] @ y[:-1] + x[-1] * y[0] - x[0] * y[-1])) / 2
