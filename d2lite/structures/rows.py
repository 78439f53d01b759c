"""The base of containers that hold one tensor row per object."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch

Rows = TypeVar("Rows", bound="TensorRows")


class TensorRows:
    """Indexing always gives a container again, also with an int."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    def __len__(self) -> int:
        return len(self.tensor)

    def __iter__(self) -> Iterator[torch.Tensor]:
        return iter(self.tensor)

    def __getitem__(self: Rows, item: Any) -> Rows:
        rows = self.tensor[item]
        return type(self)(rows if rows.dim() == self.tensor.dim() else rows[None])

    def __repr__(self) -> str:
        return f"{type(self).__name__}(num_instances={len(self)})"

    @property
    def device(self) -> torch.device:
        return self.tensor.device

    def to(self: Rows, *args: Any, **kwargs: Any) -> Rows:
        return type(self)(self.tensor.to(*args, **kwargs))

    def clone(self: Rows) -> Rows:
        return type(self)(self.tensor.clone())

    def pin_memory(self: Rows) -> Rows:
        return type(self)(self.tensor.pin_memory())

    @classmethod
    def cat(cls: type[Rows], parts: Sequence[Rows], /) -> Rows:
        return cls(torch.cat([part.tensor for part in parts]) if parts else torch.empty(0))
