"""Datasets that wrap a list, or another dataset."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from .sharing import mapped

__all__ = ["DatasetFromList", "MapDataset"]


class DatasetFromList(Dataset):
    """Keeps its items pickled end to end in one buffer, and gives a fresh copy of each.

    Reading a Python object writes to its reference count, so each loader worker would slowly copy
    a plain list. A buffer stays shared. `copy` and `serialize` are accepted, and always hold.
    """

    def __init__(self, lst: Iterable[Any], copy: bool = True, serialize: bool = True) -> None:
        sizes = [0]

        def pack(item: Any) -> bytes:
            packed = pickle.dumps(item, pickle.HIGHEST_PROTOCOL)
            sizes.append(len(packed))
            return packed

        self._buffer = mapped(map(pack, lst))
        self._offsets = np.cumsum(sizes)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> Any:
        index = range(len(self))[index]
        return pickle.loads(self._buffer[self._offsets[index] : self._offsets[index + 1]])

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_buffer": self._buffer[: self._offsets[-1]]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _buffer=mapped([state["_buffer"]]))


class MapDataset(Dataset):
    """Applies `map_func` to each item. A training loader replaces an item that it maps to None."""

    def __init__(self, dataset: Sequence[Any] | Any, map_func: Callable[[Any], Any]) -> None:
        self.dataset = dataset
        self.map_func = map_func

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        return self.map_func(self.dataset[index])
