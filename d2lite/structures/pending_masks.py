"""Predicted masks that are pasted into the image only when they are read."""

import math
import mmap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ..runtime.errors import UserError
from .batch_pasting import paste_together
from .rle import Patch, Rle, crop_to_patch, patch_to_rle, rle_to_patch

_HUGE_PAGES_FROM = 2**22  # bytes. In a larger array of NumPy's, one write clears 2 MB
_PIXELS_AT_ONCE = 2**22


@dataclass(frozen=True)
class PendingMasks:
    """Holds predicted masks at their small size until someone needs them at the image's size.

    Pasted, 100 masks of a 12-megapixel photo take 1.2 GB. `Instances` pastes them when the field is
    first read. An evaluator calls `to_rles`, and so never needs that memory.

    Args:
        probabilities: (N, M, M) values from 0 to 1, on a grid laid over each box.
        boxes: (N, 4) rows of x0, y0, x1, y1 in pixels.
        image_size: the image's (height, width), in pixels.
        threshold: the least probability of a pixel that belongs to the object.
    """

    probabilities: torch.Tensor  # (N, M, M)
    boxes: torch.Tensor  # (N, 4)
    image_size: tuple[int, int]
    threshold: float

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, item: Any) -> "PendingMasks":
        return replace(self, probabilities=self.probabilities[item], boxes=self.boxes[item])

    def to(self, *args: Any, **kwargs: Any) -> "PendingMasks":
        """Returns the masks on another device, still unpasted.

        Args:
            *args: as for `torch.Tensor.to`, such as a device.
            **kwargs: as for `torch.Tensor.to`, such as `non_blocking`.
        """
        probabilities, boxes = (t.to(*args, **kwargs) for t in (self.probabilities, self.boxes))
        return replace(self, probabilities=probabilities, boxes=boxes)

    def paste(self) -> torch.Tensor:
        """Returns the masks at the image's size, as an (N, H, W) bool tensor."""
        if not self.boxes.is_cpu:
            return paste_together(self.probabilities, self.boxes, self.image_size, self.threshold)
        return _paste(self.patches(), len(self), self.image_size)

    def to_rles(self) -> list[Rle]:
        """Returns each mask in COCO's run-length encoding, without pasting it."""
        return [patch_to_rle(*patch, *self.image_size) for patch in self.patches()]

    def patches(self) -> Iterator[Patch]:
        """Yields the pixels around each box as a bool patch, with the patch's top and left."""
        height, width = self.image_size
        for cells, (x0, y0, x1, y1) in zip(self.probabilities.detach().cpu(), self.boxes.tolist()):
            top, row_weights = _bilinear_weights(y0, y1, height, cells)
            left, column_weights = _bilinear_weights(x0, x1, width, cells)
            widened = cells.float() @ column_weights.T
            bands = row_weights.split(max(_PIXELS_AT_ONCE // max(len(column_weights), 1), 1))
            yield torch.cat([band @ widened >= self.threshold for band in bands]).numpy(), top, left


@dataclass(frozen=True)
class EncodedMasks:
    """Holds masks as run lengths until someone needs them at the image's size, as PendingMasks do.

    A mask that was joined from pieces has this form, since no small grid could hold it.

    Args:
        rles: N masks in COCO's run-length encoding.
        image_size: the image's (height, width), in pixels.
    """

    rles: Sequence[Rle]
    image_size: tuple[int, int]

    def __len__(self) -> int:
        return len(self.rles)

    def __getitem__(self, item: Any) -> "EncodedMasks":
        item = item.cpu() if isinstance(item, torch.Tensor) else item
        indices = torch.arange(len(self), device="cpu")[item].reshape(-1).tolist()
        return replace(self, rles=[self.rles[index] for index in indices])

    def paste(self) -> torch.Tensor:
        """Returns the masks at the image's size, as an (N, H, W) bool tensor on the CPU."""
        return _paste(self.patches(), len(self), self.image_size)

    def to_rles(self) -> list[Rle]:
        """Returns each mask in COCO's run-length encoding."""
        return [dict(rle) for rle in self.rles]

    def patches(self) -> Iterator[Patch]:
        """Yields the pixels in each mask's box as a bool patch, with the patch's top and left."""
        return map(rle_to_patch, self.rles)


UnpastedMasks = PendingMasks | EncodedMasks


def patches_of(masks: Any) -> Iterator[Patch]:
    """Yields each mask, pasted or not, as the bool pixels around it, with their top and left."""
    if isinstance(masks, UnpastedMasks):
        return masks.patches()
    return (crop_to_patch(torch.as_tensor(mask).cpu().numpy() > 0.5) for mask in masks)


def join_unpasted(parts: Sequence[UnpastedMasks]) -> UnpastedMasks:
    """The masks of one or more parts of an image, in order, and still unpasted."""
    grids = [part for part in parts if isinstance(part, PendingMasks)]
    kinds = {(part.probabilities.shape[1:], part.threshold) for part in grids}
    if len(grids) < len(parts) or len(kinds) > 1:
        return EncodedMasks([rle for part in parts for rle in part.to_rles()], parts[0].image_size)
    probabilities = torch.cat([part.probabilities for part in grids])
    boxes = torch.cat([part.boxes for part in grids])
    return replace(grids[0], probabilities=probabilities, boxes=boxes)


def _paste(patches: Iterable[Patch], count: int, size: tuple[int, int]) -> torch.Tensor:
    try:
        masks = _sparse_zeros((count, *size))
    except (OSError, OverflowError):
        raise UserError(
            f"{count:,} masks of {size[1]}x{size[0]} pixels would take "
            f"{count * math.prod(size) / 1e9:,.0f} GB.\nSelect a few objects first, as in "
            "found[:10], or use a Result's mask_patches() or to_dicts()."
        ) from None
    for mask, (patch, top, left) in zip(masks, patches):
        mask[top : top + patch.shape[0], left : left + patch.shape[1]] = patch
    return torch.from_numpy(masks)


def _sparse_zeros(shape: tuple[int, ...]) -> np.ndarray:
    """Bools that cost only the small pages that are written to."""
    if math.prod(shape) < _HUGE_PAGES_FROM:
        return np.zeros(shape, bool)
    pages = mmap.mmap(-1, math.prod(shape), access=mmap.ACCESS_COPY)
    return np.frombuffer(pages, bool).reshape(shape)


def _bilinear_weights(
    start: float, end: float, limit: int, cells: torch.Tensor
) -> tuple[int, torch.Tensor]:
    """Returns, along one axis, the first pixel near a box and the (pixels, M) cell weights."""
    first = min(max(math.floor(start) - 1, 0), limit)
    stop = max(min(math.ceil(end) + 1, limit), first)
    centres = torch.arange(first, stop, device=cells.device) + 0.5
    positions = (centres - start) / max(end - start, 1e-6) * len(cells) - 0.5
    distances = positions[:, None] - torch.arange(len(cells), device=cells.device)
    return first, (1 - distances.abs()).clamp(min=0)
