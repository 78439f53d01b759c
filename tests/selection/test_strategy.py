"""Which photos are picked, from their uncertainty and their looks alone."""

import itertools
import tracemalloc

import numpy as np
import pytest

from d2lite.selection.strategy import APPEARANCE_LENGTH, appearance, best_first, class_weights


def pick(count, uncertainties, looks, labelled=(), signatures=None):
    looks = np.array(looks, np.float32).reshape(len(uncertainties), -1)
    if signatures is None:
        signatures = np.random.default_rng(0).integers(0, 256, (len(looks), 256), np.uint8)
    labelled = np.array(labelled, np.float32).reshape(-1, looks.shape[1])
    order = best_first(np.array(uncertainties, float), looks, signatures, labelled)
    return list(itertools.islice(order, count))


def test_among_photos_that_look_alike_the_least_certain_come_first():
    assert [each.row for each in pick(9, [1, 5, 0, 3], [0, 0, 0, 0])] == [1, 3, 0, 2]


def test_each_kind_of_photo_is_picked_before_any_is_picked_twice():
    looks = np.repeat([0, 10, 20], 10) + np.tile(np.linspace(0, 0.1, 10), 3)
    picks = pick(3, np.repeat([3, 1, 0], 10), looks)
    assert [each.row // 10 for each in picks] == [0, 1, 2]
    assert all(each.is_novel and each.similar == 9 for each in picks)


def test_a_new_kind_in_which_the_model_sees_nothing_beats_a_kind_that_is_labelled():
    looks = np.repeat([0, 10], 10) + np.tile(np.linspace(0, 0.1, 10), 2)
    (first,) = pick(1, np.repeat([2, 0], 10), looks, labelled=looks[:10])
    assert first.row >= 10


def test_near_duplicates_of_a_pick_are_never_picked_however_uncertain():
    scenes = np.random.default_rng(0).integers(0, 250, (3, 256), np.uint8)
    signatures = scenes[[0, 0, 0, 1, 1, 2]] + np.arange(6, dtype=np.uint8)[:, None]
    picks = pick(6, [9, 8, 7, 1, 2, 0], np.zeros(6), signatures=signatures)
    assert [each.row for each in picks] == [0, 4, 5]


def test_rare_classes_weigh_more_up_to_a_limit():
    weights = class_weights({"car": 1000, "bus": 99, "tram": 0})
    assert weights == {"car": 1, "bus": pytest.approx(1.91, abs=0.01), "tram": 3}


def test_appearance_tells_textures_apart_and_ignores_where_things_are():
    noise = np.random.default_rng(0).integers(0, 256, (128, 128, 3), np.uint8)
    smooth = np.sort(noise, axis=0)
    own, moved, other = map(appearance, (noise, noise[::-1].copy(), smooth))
    assert own.shape == (APPEARANCE_LENGTH,)
    assert np.linalg.norm(own - moved) < 0.01 and np.linalg.norm(own - other) > 1
    assert np.isfinite(appearance(np.zeros((1, 1, 3), np.uint8))).all()


@pytest.mark.long
def test_picking_among_100_000_photos_takes_under_100_mb():
    random = np.random.default_rng(0)
    uncertainties, looks = random.exponential(3, 100_000), random.normal(size=(100_000, 19))
    tracemalloc.start()
    picks = pick(20, uncertainties, looks)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len({each.row for each in picks}) == 20 and peak < 100e6
