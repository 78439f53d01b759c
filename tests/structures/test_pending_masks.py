"""Masks that are pasted only when they are read."""

import pytest
import torch

from d2lite.structures.pending_masks import EncodedMasks, PendingMasks
from tests.helpers import refused


@pytest.mark.parametrize("size", [(40, 60), (2000, 3000)])
def test_pasted_masks_are_ordinary_tensors_at_any_size(size):
    boxes = torch.tensor([[10.0, 20, 30, 25], [0, 0, 4, 4]])
    masks = PendingMasks(torch.ones(2, 28, 28), boxes, size, 0.5).paste()
    assert masks.shape == (2, *size) and masks.sum((1, 2)).tolist() == [100, 16]
    masks[1, -1, -1] = True
    assert masks[0, 20:25, 10:30].all() and masks[1].sum() == 17


def test_masks_that_no_memory_could_hold_are_refused():
    side = 10**8
    with refused("would take 10,000,000 GB"):
        EncodedMasks([{"size": [side, side], "counts": [side**2]}], (side, side)).paste()
