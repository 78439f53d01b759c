"""Outlines the object in each box with SAM 2.1, through transformers."""

import argparse
import hashlib
import math
import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from ..data.images.windows import WindowedImage
from ..modeling.transformers.settings import import_transformers, quietly
from ..runtime import progress
from ..runtime.errors import UserError
from ..runtime.extras import import_extra
from ..runtime.files import StrPath
from ..runtime.hub import HUB, explaining_hub_refusals
from ..runtime.machine import default_device
from ..structures.rle import Rle, patch_to_rle

DEFAULT_SAM = "hf://facebook/sam2.1-hiera-tiny"

_MEAN, _STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)  # ImageNet's, from 0 to 255
# SAM sees a square of 1024 pixels, and draws masks on a grid of 256. An object that would be small
# there is cut out with its surroundings, and enlarged. Such close-ups share a square, as a mosaic.
_SMALL = 56 / 1024  # of the image's width and height
_CONTEXT, _LEAST_WINDOW = 3, 40  # a close-up's side: times its object's, and in pixels
_LEAST_COLUMNS, _MOST_COLUMNS = 2, 5
_BOXES_AT_ONCE_ON_CPU, _BOXES_AT_ONCE_ON_GPU = 2, 32
_PIXELS_AT_ONCE = 2**22


class Outline(NamedTuple):
    """An object's mask, and SAM's own estimate of its IoU with the true one."""

    mask: Rle
    score: float


class _Placement(NamedTuple):
    """Where the object of row `row` is shown: pixel x, y is at `scale * (x, y) + shift`."""

    row: int
    scale: np.ndarray  # (2,)
    shift: np.ndarray  # (2,)


class Outliner:
    """SAM 2.1, loaded on the GPU if there is one.

    Args:
        source: "hf://owner/name", or a folder that transformers saved.
        device: where it runs, such as "cuda".
    """

    def __init__(self, source: StrPath = DEFAULT_SAM, device: str | None = None) -> None:
        self.device = torch.device(device or default_device())
        self._sam = _load_sam(os.fspath(source)).to(self.device)
        self._side: int = self._sam.config.prompt_encoder_config.image_size

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of the weights."""
        digest = hashlib.sha256()
        for tensor in self._sam.state_dict().values():
            digest.update(tensor.cpu().contiguous().numpy().data)
        return digest.hexdigest()

    def __call__(self, image: np.ndarray, boxes: np.ndarray, margin: float = 0) -> list[Outline]:
        """Returns an outline for each box. Where SAM finds nothing, it is the box, with score 0.

        Args:
            image: (H, W, 3) uint8 RGB pixels.
            boxes: (N, 4) rows of x0, y0, x1, y1.
            margin: how far a mask may pass each side of its box, as a share of the box's size.
        """
        size, outlines = image.shape[:2], {}
        for view, placements in _views(image, boxes, self._side):
            shown = [boxes[row].reshape(2, 2) * scale + shift for row, scale, shift in placements]
            for placement, (logits, score) in zip(placements, self._segment(view, np.array(shown))):
                box = boxes[placement.row]
                pixels, top, left = _paste(logits, box, margin, placement, self._side, size)
                if not pixels.any():
                    pixels, top, left = _paste(logits * 0 + 1, box, 0, placement, self._side, size)
                    score = 0
                outlines[placement.row] = Outline(patch_to_rle(pixels, top, left, *size), score)
        return [outlines[row] for row in range(len(boxes))]

    @torch.no_grad()
    def _segment(self, view: Image.Image, boxes: np.ndarray) -> Iterator[tuple[np.ndarray, float]]:
        """Yields (M, M) logits over the whole view, and a score, for each of (N, 2, 2) boxes."""
        sam, is_cpu = self._sam, self.device.type == "cpu"
        pixels = (np.asarray(view, np.float32) - _MEAN) / _STD
        with self._autocast():
            *details, features = sam.get_image_embeddings(self._tensor(pixels).movedim(2, 0)[None])
        positions = sam.get_image_wide_positional_embeddings()
        corners = self._tensor(boxes.reshape(-1, 4) - 0.5)  # SAM takes the indices of pixels
        for part in corners.split(_BOXES_AT_ONCE_ON_CPU if is_cpu else _BOXES_AT_ONCE_ON_GPU):
            # Outside autocast, since bfloat16 would move a corner by several pixels.
            prompts = sam.get_prompt_embeddings(input_boxes=part[None])
            with self._autocast():
                logits, scores, *_ = sam.mask_decoder(
                    features,
                    positions,
                    *prompts,
                    multimask_output=False,
                    high_resolution_features=details,
                )
            yield from zip(logits[0, :, 0].float().cpu().numpy(), scores[0, :, 0].tolist())

    def _tensor(self, values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(values).float().to(self.device)

    def _autocast(self) -> torch.autocast:
        if self.device.type == "cuda":
            is_fast = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            is_fast = self.device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
        return torch.autocast(self.device.type, torch.bfloat16, enabled=is_fast)


def add_sam_argument(parser: argparse.ArgumentParser) -> None:
    """Adds --sam-model, as `sam_model`."""
    parser.add_argument(
        "--sam-model",
        default=DEFAULT_SAM,
        metavar="MODEL",
        help=f"the SAM 2 or 2.1 that outlines, or its folder ({DEFAULT_SAM})",
    )


def _load_sam(source: str) -> Any:
    import_extra("transformers", "outlining with SAM")
    is_on_hub = source.startswith(HUB)
    name = source.removeprefix(HUB) if is_on_hub else os.path.expanduser(source)
    advice = f"Name a SAM 2 or 2.1 model, or its folder, such as: --sam-model {DEFAULT_SAM}"
    if not is_on_hub and not os.path.isdir(name):
        raise UserError(f"{source} is not a folder.\n{advice}")
    try:
        with progress.phase("loading SAM"), quietly(), explaining_hub_refusals():
            sam, report = import_transformers().Sam2Model.from_pretrained(
                name,
                dtype=torch.float32,
                attn_implementation="sdpa",  # the model's own config could name code to download
                use_safetensors=True,
                output_loading_info=True,
            )
    except UserError:
        raise
    except Exception as error:  # transformers raises the classes of several libraries
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"cannot load {source}: {cause}\n{advice}") from error
    if report["missing_keys"]:
        raise UserError(f"{source} does not hold the weights of SAM 2.\n{advice}")
    # A box says which object is meant, so the masks for its parts and wholes are never wanted.
    sam.mask_decoder.dynamic_multimask_via_stability = False
    return sam.eval()


def _views(
    image: np.ndarray, boxes: np.ndarray, side: int
) -> Iterator[tuple[Image.Image, list[_Placement]]]:
    """Yields squares for SAM to look at, each with the objects to outline in it."""
    size = np.array(image.shape[1::-1])
    sides = size.clip(min=size.max() / 2)  # a long strip is squashed, however tall its objects are
    is_small = (boxes[:, 2:] - boxes[:, :2] < _SMALL * sides).all(axis=1)
    is_small |= isinstance(image, WindowedImage)  # which is too large to be read whole
    if large := np.flatnonzero(~is_small).tolist():
        whole = Image.fromarray(image).resize((side, side), Image.Resampling.BICUBIC)
        yield whole, [_Placement(row, side / size, np.zeros(2)) for row in large]
    if mosaics := math.ceil(is_small.sum() / _MOST_COLUMNS**2):
        for rows in np.array_split(np.flatnonzero(is_small), mosaics):
            yield _mosaic(image, boxes, rows.tolist(), side)


def _mosaic(
    image: np.ndarray, boxes: np.ndarray, rows: Sequence[int], side: int
) -> tuple[Image.Image, list[_Placement]]:
    size = np.array(image.shape[1::-1])
    columns = max(math.ceil(math.sqrt(len(rows))), _LEAST_COLUMNS)
    cell, mosaic, placements = side // columns, Image.new("RGB", (side, side)), []
    for number, row in enumerate(rows):
        start, end = boxes[row].reshape(2, 2)
        window = np.minimum(math.ceil(max(_CONTEXT * max(end - start), _LEAST_WINDOW)), size)
        corner = np.clip((start + end - window) // 2, 0, size - window).astype(int)
        (x0, y0), (x1, y1) = corner.tolist(), (corner + window).tolist()
        close_up = Image.fromarray(image[y0:y1, x0:x1])
        place = np.array([number % columns, number // columns]) * cell
        mosaic.paste(close_up.resize((cell, cell), Image.Resampling.BICUBIC), tuple(place.tolist()))
        placements.append(_Placement(row, cell / window, place - corner * cell / window))
    return mosaic, placements


def _paste(
    logits: np.ndarray,
    box: np.ndarray,
    margin: float,
    placement: _Placement,
    side: int,
    size: Sequence[int],
) -> tuple[np.ndarray, int, int]:
    """The image's pixels within a box at which a view's `logits` are positive; its top and left."""
    cells, firsts, weights = np.arange(len(logits), dtype=np.float32), [], []
    for axis, limit in enumerate(size[::-1]):
        start, end = box[axis::2] + margin * (box[axis + 2] - box[axis]) * np.array([-1, 1])
        first = int(np.clip(round(start), 0, limit - 1))
        centres = np.arange(first, np.clip(round(end), first + 1, limit)) + 0.5
        shown = centres * placement.scale[axis] + placement.shift[axis]
        places = (shown * len(cells) / side - 0.5).clip(0, cells[-1]).astype(np.float32)
        firsts.append(first)
        weights.append((1 - np.abs(places[:, None] - cells)).clip(min=0))  # bilinear
    widened = logits @ weights[0].T
    bands = np.array_split(weights[1], len(weights[0]) * len(weights[1]) // _PIXELS_AT_ONCE + 1)
    return np.concatenate([band @ widened > 0 for band in bands]), firsts[1], firsts[0]
