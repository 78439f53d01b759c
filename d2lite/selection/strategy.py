"""Which photos would teach most: those that the model is unsure of, and that stand for many others.

A photo's worth is the model's uncertainty in it, times the number of photos that it resembles more
than any labelled or picked photo does. Picking the best photo each time spreads the picks out.
"""

import heapq
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image

from ..data.near_duplicates import nearest_duplicates
from ..inference.result import Result

APPEARANCE_LENGTH = 19
SAMPLE_SIZE = 1024  # photos that stand for a larger set, so that time and memory stay linear

_NEGLIGIBLE_SCORE = 0.1
_LARGEST_SIDE = 6144  # pixels. Of a larger image, such as a map, only the middle is read
_SIDE, _OCTAVES = 128, 5
_BLANK_SIDE, _NOISE = 384, 10  # a thumbnail that shows small objects, and a blank one's levels
_COLOR_UNITS = (64, 16, 16)  # levels of Y, Cb and Cr that count as much as e times the contrast
_NEIGHBOURS = 0.1  # the share of pairs of photos that count as alike
_ALWAYS_ALIKE = 0.3  # a distance between appearances, such as that of 10 grey levels
_LEAST_COVERAGE = 0.25  # so that uncertainty still decides once every kind of photo is covered
_MOST_RARITY = 3


class Choice(NamedTuple):
    """A picked photo.

    Attributes:
        row: its position among the candidates.
        similar: about how many other candidates look like it.
        is_novel: whether no labelled photo and no earlier pick looks like it.
    """

    row: int
    similar: int
    is_novel: bool


def appearance(image: np.ndarray) -> np.ndarray:
    """Returns (19,) numbers for the colours and textures of an (H, W, 3) uint8 RGB image."""
    pixels = np.asarray(_thumbnail(image, _SIDE).convert("YCbCr"), np.float32)
    colors = np.quantile(pixels, [0.1, 0.5, 0.9], axis=(0, 1)) / _COLOR_UNITS
    grey, textures = pixels[..., 0], []
    for _ in range(_OCTAVES):
        blocks = grey.reshape(len(grey) // 2, 2, -1, 2)
        grey = blocks.mean(axis=(1, 3))
        detail = np.abs(blocks - grey[:, None, :, None]) + 0.5  # less is rounding noise
        # How much detail there is at this scale, and whether it is in a few places or all over.
        textures += [detail.mean(), (detail**2).mean() / detail.mean() ** 2]
    return np.concatenate([colors.ravel(), np.log(textures) / 2])


def blank_shade(image: np.ndarray) -> int | None:
    """Returns a brightness from 0 to 7 for a photo with nothing in it, as under a lens cap."""
    pixels = np.asarray(_thumbnail(image, _BLANK_SIDE))
    return int(pixels.mean()) // 32 if np.ptp(pixels, axis=(0, 1)).max() <= _NOISE else None


def _thumbnail(image: np.ndarray, side: int) -> Image.Image:
    top, left = (max(each - _LARGEST_SIDE, 0) // 2 for each in image.shape[:2])
    middle = image[top : top + _LARGEST_SIDE, left : left + _LARGEST_SIDE]
    return Image.fromarray(middle).resize((side, side), Image.Resampling.BOX)


def uncertainty_by_class(result: Result) -> dict[str, float]:
    """Counts the uncertain objects: a score of 0.5 counts as one, and 0.2 or 0.8 as a quarter."""
    totals: dict[str, float] = {}
    for name, score in zip(result.class_names, result.scores.tolist()):
        if score > _NEGLIGIBLE_SCORE:
            totals[name] = totals.get(name, 0) + (4 * score * (1 - score)) ** 3
    return totals


def class_weights(objects_by_class: dict[str, int]) -> dict[str, float]:
    """Returns from 1 for a class with the average number of labels or more, to 3 for a rare one."""
    average = sum(objects_by_class.values()) / max(len(objects_by_class), 1)
    return {
        name: float(np.clip(np.sqrt(average / (count + 1)), 1, _MOST_RARITY))
        for name, count in objects_by_class.items()
    }


def best_first(
    uncertainties: np.ndarray, appearances: np.ndarray, signatures: np.ndarray, labelled: np.ndarray
) -> Iterator[Choice]:
    """Yields N candidates in the order to label them, without near-duplicates of earlier ones.

    Args:
        uncertainties: (N,) the weighted number of uncertain objects in each.
        appearances: (N, D) their `appearance`. The first rows must be a fair sample of all.
        signatures: (N, 256) their signatures as near-duplicates.
        labelled: (L, D) the `appearance` of the labelled photos, or of a sample of them.
    """
    coverage = _Coverage(appearances[:SAMPLE_SIZE])
    for each in labelled:
        coverage.add(each)
    weights = np.sqrt(1 + uncertainties)  # the objects of one photo teach much the same

    def worth(index: int) -> float:
        return float(weights[index] * (coverage.gain(appearances[index]) + _LEAST_COVERAGE))

    # A photo's worth only falls, so only the one at the top needs to be worked out again.
    queue = [(-worth(index), index) for index in range(len(weights))]
    heapq.heapify(queue)
    picked: list[int] = []
    while queue:
        _, index = heapq.heappop(queue)
        if queue and (entry := (-worth(index), index)) > queue[0]:
            heapq.heappush(queue, entry)
        elif nearest_duplicates(signatures[[index]], signatures[picked])[0] < 0:
            own, known = appearances[index], np.concatenate([labelled, appearances[picked]])
            similar = int(coverage.is_alike(own, appearances).sum()) - 1
            yield Choice(index, similar, not coverage.is_alike(own, known).any())
            picked.append(index)
            coverage.add(own)


class _Coverage:
    """How much each photo of a (S, D) sample resembles the nearest known one, from 0 to 1."""

    def __init__(self, sample: np.ndarray) -> None:
        self._sample, self._covered = sample, np.zeros(len(sample), np.float32)
        pairs = np.array([_squared_distances(each, sample) for each in sample])
        self._reach = max(float(np.quantile(pairs, _NEIGHBOURS)), _ALWAYS_ALIKE**2)

    def add(self, photo: np.ndarray) -> None:
        """Makes a photo known."""
        self._covered = np.maximum(self._covered, self._likeness(photo))

    def gain(self, photo: np.ndarray) -> float:
        """How many photos of the sample `add` would newly cover."""
        return float((self._likeness(photo) - self._covered).clip(min=0).sum())

    def is_alike(self, photo: np.ndarray, others: np.ndarray) -> np.ndarray:
        """(N,): which of (N, D) others look like a photo."""
        return _squared_distances(photo, others) <= self._reach

    def _likeness(self, photo: np.ndarray) -> np.ndarray:
        return np.exp(-_squared_distances(photo, self._sample) / self._reach)


def _squared_distances(row: np.ndarray, rows: np.ndarray) -> np.ndarray:
    differences = rows - row
    return np.einsum("nd,nd->n", differences, differences)
