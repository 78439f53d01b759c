"""The measuring tools, at small sizes."""

from tools import benchmark_scale


def test_100_masks_of_a_large_photo_add_under_300_mb():
    assert benchmark_scale.memory_to_encode_masks() < 300


def test_the_lead_hears_1024_ranks_in_a_fraction_of_a_core():
    assert 0 < benchmark_scale.heartbeat_cost(1024, beats=3) < 0.5
