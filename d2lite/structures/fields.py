"""The fields that a detection may have: how each is written, read back and moved out of a tile.

To give detections something new, such as another geometry, add it to `FIELDS`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from .boxes import Boxes, BoxMode
from .instances import Instances
from .oriented import RBOX
from .pending_masks import EncodedMasks, UnpastedMasks, patches_of
from .rle import encode_rle, patch_to_rle
from .rotated_boxes import RotatedBoxes

# From COCO's keypoints, which are pixel indices, to the coordinates that boxes have.
KEYPOINT_SHIFT = (0.5, 0.5, 0)

MASK_SCORE = "mask_score"  # of a label whose mask a model drew

# One detection as COCO writes it, but with a class index as its "category_id".
CocoObject = dict[str, Any]


class View(NamedTuple):
    """A part of an image, from the corner x, y. Its pixel covers `zoom` by `zoom` of those."""

    x: int
    y: int
    zoom: Any  # a whole number, where there are masks
    image_size: tuple[int, int]


@dataclass(frozen=True)
class Field:
    """A field with one number for each object. A geometry overrides the methods.

    Args:
        name: its name in `Instances`.
        coco_key: its key in a COCO annotation.
        dict_key: its key in `Result.to_dicts`.
    """

    name: str
    coco_key: str
    dict_key: str

    @property
    def output_name(self) -> str:
        """Its name among the outputs of an exported graph."""
        return self.name.removeprefix("pred_")

    def from_array(self, values: torch.Tensor) -> Any:
        """The field that an exported graph's (N, ...) output stands for."""
        return values

    def to_plain(self, values: Any) -> list[Any]:
        """Each object's value for `Result.to_dicts`."""
        return values.tolist()

    def to_coco(self, values: Any) -> list[Any]:
        """Each object's value in a COCO annotation."""
        return self.to_plain(values)

    def from_coco(self, values: list[Any], image_size: tuple[int, int]) -> Any:
        """The inverse of `to_coco`."""
        return torch.tensor(values, dtype=None if values else torch.int64)

    def in_image(self, values: Any, view: View) -> Any:
        """Moves values from the pixels of `view` to those of its image."""
        return values.float() if values.is_floating_point() else values


class _BoxField(Field):
    def from_array(self, values: torch.Tensor) -> Boxes:
        return Boxes(values)

    def to_plain(self, values: Boxes) -> list[Any]:
        return values.tensor.tolist()

    def to_coco(self, values: Boxes) -> list[Any]:
        boxes = BoxMode.convert(values.tensor, BoxMode.XYXY_ABS, BoxMode.XYWH_ABS)
        return boxes.double().numpy().round(3).tolist()  # further digits are float32's noise

    def from_coco(self, values: list[Any], image_size: tuple[int, int]) -> Boxes:
        corners, sides = np.hsplit(np.reshape(values, (-1, 4)), 2)
        return Boxes(torch.from_numpy(np.hstack([corners, corners + sides])))

    def in_image(self, values: Boxes, view: View) -> Boxes:
        boxes = Boxes(values.tensor.float() * view.zoom + torch.tensor([view.x, view.y] * 2))
        boxes.clip(view.image_size)
        return boxes


class _OrientedBoxField(Field):
    def from_array(self, values: torch.Tensor) -> RotatedBoxes:
        return RotatedBoxes(values)

    def to_plain(self, values: RotatedBoxes) -> list[Any]:
        return values.tensor.tolist()

    def to_coco(self, values: RotatedBoxes) -> list[Any]:
        return values.tensor.double().numpy().round(3).tolist()

    def from_coco(self, values: list[Any], image_size: tuple[int, int]) -> RotatedBoxes:
        return RotatedBoxes(values)

    def in_image(self, values: RotatedBoxes, view: View) -> RotatedBoxes:
        zoom = torch.tensor([view.zoom] * 4 + [1])
        return RotatedBoxes(values.tensor * zoom + torch.tensor([view.x, view.y, 0, 0, 0]))


class _MaskField(Field):
    def to_plain(self, values: Any) -> list[Any]:
        if isinstance(values, UnpastedMasks):
            return values.to_rles()
        return [encode_rle(np.asarray(mask)) for mask in values]

    def from_coco(self, values: list[Any], image_size: tuple[int, int]) -> EncodedMasks:
        return EncodedMasks(values, image_size)

    def in_image(self, values: Any, view: View) -> EncodedMasks:
        x, y, zoom, size = view
        rles = [
            patch_to_rle(patch, y + zoom * top, x + zoom * left, *size, zoom)
            for patch, top, left in patches_of(values)
        ]
        return EncodedMasks(rles, size)


class _KeypointField(Field):
    def to_coco(self, values: torch.Tensor) -> list[Any]:
        return (values.float() - torch.tensor(KEYPOINT_SHIFT)).flatten(1).tolist()

    def from_coco(self, values: list[Any], image_size: tuple[int, int]) -> torch.Tensor:
        return torch.tensor(values).unflatten(1, (-1, 3)) + torch.tensor(KEYPOINT_SHIFT)

    def in_image(self, values: torch.Tensor, view: View) -> torch.Tensor:
        zoom = torch.tensor([view.zoom, view.zoom, 1])
        return values.float() * zoom + torch.tensor([view.x, view.y, 0])


_ALWAYS = [
    Field("pred_classes", "category_id", "class_index"),
    _BoxField("pred_boxes", "bbox", "box"),
    Field("scores", "score", "score"),
]
FIELDS = [
    *_ALWAYS,
    _OrientedBoxField("pred_oriented_boxes", RBOX, "oriented_box"),
    _MaskField("pred_masks", "segmentation", "mask"),
    _KeypointField("pred_keypoints", "keypoints", "keypoints"),
    Field("track_ids", "track_id", "track_id"),
]


def with_upright_boxes(found: Instances) -> Instances:
    """Moves oriented `pred_boxes`, as Detectron2's rotated heads give, to `pred_oriented_boxes`."""
    fields = found.get_fields(paste=False)
    if not isinstance(boxes := fields.get("pred_boxes"), RotatedBoxes):
        return found
    found = found[:]
    found.pred_boxes, found.pred_oriented_boxes = boxes.upright(), boxes
    found.pred_boxes.clip(found.image_size)
    return found


def to_coco(found: Instances) -> list[CocoObject]:
    """Encodes detections, on any device, without pasting their masks into the image."""
    fields = _fields_of(found.to("cpu"))
    return _rows({field.coco_key: field.to_coco(values) for field, values in fields})


def to_dicts(found: Instances) -> list[dict[str, Any]]:
    """A dict of plain types for each detection, with its box as corners."""
    return _rows({field.dict_key: field.to_plain(values) for field, values in _fields_of(found)})


def from_coco(objects: Sequence[CocoObject], image_size: tuple[int, int]) -> Instances:
    """The inverse of `to_coco`, for an image of that (height, width)."""
    found = Instances(image_size)
    for field in FIELDS:
        if field in _ALWAYS or (objects and field.coco_key in objects[0]):
            values = [each[field.coco_key] for each in objects]
            found.set(field.name, field.from_coco(values, image_size))
    return found


def in_image(found: Instances, view: View) -> Instances:
    """Moves detections from the pixels of `view` to those of its image, on the CPU."""
    found = found.to("cpu")
    moved = {field.name: field.in_image(values, view) for field, values in _fields_of(found)}
    return Instances(view.image_size, **found.get_fields(paste=False) | moved)


def _fields_of(found: Instances) -> list[tuple[Field, Any]]:
    found = with_upright_boxes(found)
    return [(each, found.get(each.name, paste=False)) for each in FIELDS if found.has(each.name)]


def _rows(columns: dict[str, list[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(columns, row)) for row in zip(*columns.values())]
