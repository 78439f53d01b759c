"""Outlining boxes: what SAM is shown, and how its masks get back into the image."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from d2lite.inference.outlining import Outliner
from d2lite.structures.rle import decode_rle
from tests.helpers import refused
from tests.inference.sam import BrightOutliner, discs, iou, save_tiny_sam


def assert_outlines_discs(outliner, size, boxes, least_iou):
    outlines = outliner(discs(size, boxes), np.array(boxes, float))
    for box, each in zip(boxes, outlines, strict=True):
        assert iou(decode_rle(each.mask), discs(size, [box])[..., 0] > 0) > least_iou, box


def test_large_and_small_objects_come_back_in_place_and_in_order():
    """On the grid of the whole image, each small disc would be about one cell."""
    small = [[40 * n, 0, 40 * n + 9, 12] for n in range(26)] + [[1190, 290, 1200, 300]]
    outliner = BrightOutliner()
    assert_outlines_discs(outliner, (300, 1200), [*small[:9], [100, 60, 500, 280], *small[9:]], 0.9)
    assert outliner.views_seen == 3  # the whole image, and two mosaics


def test_in_a_long_strip_an_object_of_half_its_height_gets_a_close_up():
    assert_outlines_discs(BrightOutliner(), (48, 4096), [[1000, 10, 1024, 34]], 0.9)


def test_a_mask_stays_within_its_box_and_margin():
    image, box = np.full((40, 60, 3), 255, np.uint8), np.array([[10.0, 10, 30, 20]])
    for margin, expected in ((0, np.s_[10:20, 10:30]), (0.1, np.s_[9:21, 8:32]), (9, np.s_[:])):
        mask = decode_rle(BrightOutliner()(image, box, margin)[0].mask)
        assert mask[expected].all() and mask.sum() == mask[expected].size


@pytest.mark.parametrize("box", [[10, 10, 30, 20], [59.7, 39.8, 60, 40], [5.1, 5.1, 5.2, 30]])
def test_where_sam_finds_nothing_the_mask_is_the_box_with_no_confidence(box):
    ((mask, score),) = BrightOutliner()(np.zeros((40, 60, 3), np.uint8), np.array([box], float))
    width, height = np.subtract(box[2:], box[:2]).round().clip(min=1)
    assert (decode_rle(mask).sum(), score) == (width * height, 0)


@pytest.mark.slow
def test_a_folder_of_sam_is_run_and_one_that_lacks_weights_is_refused():
    boxes = np.array([[5.0, 5, 50, 30], [1, 1, 3, 3], [20, 20, 40, 40], [0, 0, 60, 40]])
    outlines = Outliner(save_tiny_sam())(discs((40, 60), boxes[:1]), boxes)
    assert [decode_rle(each.mask).shape for each in outlines] == [(40, 60)] * 4
    weights = load_file("sam/model.safetensors")
    save_file(dict(list(weights.items())[:5]), "sam/model.safetensors")
    with refused("does not hold the weights of SAM 2"):
        Outliner("sam")
    Path("sam/model.safetensors").unlink()
    with refused("cannot load sam.*--sam-model"):
        Outliner("sam")
    with refused("absent is not a folder"):
        Outliner("absent")


@pytest.mark.long
def test_the_real_sam_outlines_discs():
    assert_outlines_discs(Outliner(), (600, 800), [[100, 60, 500, 380], [700, 500, 720, 524]], 0.9)


@pytest.mark.gpu
def test_the_real_sam_outlines_discs_on_a_gpu():
    outliner = Outliner()
    assert outliner.device.type == "cuda"
    assert_outlines_discs(outliner, (600, 800), [[100, 60, 500, 380], [700, 500, 720, 524]], 0.9)
