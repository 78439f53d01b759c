"""Images of different sizes, padded into one tensor."""

from collections.abc import Sequence
from typing import Any

import torch


class ImageList:
    """`tensor` is (N, ..., H, W); `image_sizes` has each image's height and width within it."""

    def __init__(self, tensor: torch.Tensor, image_sizes: list[tuple[int, int]]) -> None:
        self.tensor = tensor
        self.image_sizes = image_sizes

    def __len__(self) -> int:
        return len(self.image_sizes)

    def __getitem__(self, index: int) -> torch.Tensor:
        """One image without its padding."""
        height, width = self.image_sizes[index]
        return self.tensor[index][..., :height, :width]

    @property
    def device(self) -> torch.device:
        return self.tensor.device

    def to(self, *args: Any, **kwargs: Any) -> "ImageList":
        return ImageList(self.tensor.to(*args, **kwargs), self.image_sizes)

    @staticmethod
    def from_tensors(
        tensors: Sequence[torch.Tensor], size_divisibility: int = 0, pad_value: float = 0.0
    ) -> "ImageList":
        """Pads at the bottom and right, up to a multiple of `size_divisibility`."""
        sizes = [(image.shape[-2], image.shape[-1]) for image in tensors]
        unit = max(size_divisibility, 1)
        padded_size = [-(-max(sides) // unit) * unit for sides in zip(*sizes)]
        shape = (len(tensors), *tensors[0].shape[:-2], *padded_size)
        images = ImageList(tensors[0].new_full(shape, pad_value), sizes)
        for index, image in enumerate(tensors):
            images[index].copy_(image)
        return images
