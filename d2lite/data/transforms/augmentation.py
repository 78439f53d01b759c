"""How augmentations are defined, chained and applied."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
from fvcore.transforms.transform import NoOpTransform, Transform, TransformList


class AugInput:
    """What an augmentation may look at. Each transform drawn is applied to it at once."""

    def __init__(
        self,
        image: np.ndarray,
        *,
        boxes: np.ndarray | None = None,
        sem_seg: np.ndarray | None = None,
    ) -> None:
        self.image = image
        self.boxes = boxes
        self.sem_seg = sem_seg

    def transform(self, tfm: Transform) -> None:
        self.image = tfm.apply_image(self.image)
        self.boxes = None if self.boxes is None else tfm.apply_box(self.boxes)
        self.sem_seg = None if self.sem_seg is None else tfm.apply_segmentation(self.sem_seg)

    def apply_augmentations(self, augmentations: Sequence[Any]) -> TransformList:
        return AugmentationList(augmentations)(self)


class Augmentation:
    """A subclass defines `get_transform(image)`, or names the AugInput attributes that it needs."""

    input_args: tuple[str, ...] | None = None

    def get_transform(self, *args: Any) -> Transform:
        raise NotImplementedError

    def __call__(self, aug_input: AugInput) -> Transform:
        """Changes `aug_input`, and returns the transform, to be applied to the labels."""
        if self.input_args is None:
            names = tuple(inspect.signature(self.get_transform).parameters)
            self.input_args = names if len(names) > 1 else ("image",)
        transform = self.get_transform(*(getattr(aug_input, name) for name in self.input_args))
        aug_input.transform(transform)
        return transform

    def _init(self, params: dict[str, Any] | None = None) -> None:
        """`self._init(locals())` keeps a constructor's arguments as attributes."""
        public = {name: value for name, value in (params or {}).items() if name[0] != "_"}
        vars(self).update({name: value for name, value in public.items() if value is not self})

    def _rand_range(self, low: float = 1.0, high: float | None = None, size: Any = None) -> Any:
        """Uniform from `low` to `high`, or from 0 to `low`."""
        low, high = (0, low) if high is None else (low, high)
        return np.random.uniform(low, high, size)

    def __repr__(self) -> str:
        shown = (f"{name}={value!r}" for name, value in vars(self).items() if name != "input_args")
        return f"{type(self).__name__}({', '.join(shown)})"


def _apply(step: Augmentation | Transform, aug_input: AugInput) -> Transform:
    if isinstance(step, Transform):
        aug_input.transform(step)
        return step
    return step(aug_input)


class AugmentationList(Augmentation):
    """Augmentations and transforms in a row. Each sees the result of those before it."""

    def __init__(self, augs: Sequence[Augmentation | Transform]) -> None:
        self.augs = list(augs)

    def __call__(self, aug_input: AugInput) -> TransformList:
        return TransformList([_apply(step, aug_input) for step in self.augs])


class RandomApply(Augmentation):
    def __init__(self, tfm_or_aug: Augmentation | Transform, prob: float = 0.5) -> None:
        self.aug = tfm_or_aug
        self.prob = prob

    def __call__(self, aug_input: AugInput) -> Transform:
        return _apply(self.aug, aug_input) if np.random.random() < self.prob else NoOpTransform()


def apply_augmentations(augmentations: Sequence[Any], inputs: Any) -> tuple[Any, TransformList]:
    """Returns the changed image or AugInput, whichever was given, and the transforms."""
    aug_input = AugInput(inputs) if isinstance(inputs, np.ndarray) else inputs
    transforms = aug_input.apply_augmentations(augmentations)
    return (inputs if aug_input is inputs else aug_input.image), transforms


# Older names, which many scripts still use.
StandardAugInput = AugInput
TransformGen = Augmentation
apply_transform_gens = apply_augmentations
