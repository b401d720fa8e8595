import random

import pytest

from prefix_router.kvcache.capacity import DEFAULT_CAPACITY_BYTES, CapacityEstimator

BYTES_PER_TOKEN = 4


def train_estimator(estimator, actual_bytes, error_rate=0.0):
    """Records 1,500 samples, of which `error_rate` are mislabelled, and returns the estimate."""
    rng = random.Random(1)
    for _ in range(1500):
        stack_distance = rng.randint(1, estimator.estimate_bytes(BYTES_PER_TOKEN))
        is_miss = (stack_distance > actual_bytes) != (rng.random() < error_rate)
        estimator.record_sample(stack_distance, is_miss)
    return estimator.estimate_bytes(BYTES_PER_TOKEN)


@pytest.mark.parametrize("error_rate", [0, 0.1])
def test_unreported_capacity_is_estimated_from_misses(error_rate):
    assert train_estimator(CapacityEstimator(), 1_000_000, error_rate) == pytest.approx(1_000_000, rel=0.08)


def test_estimate_tracks_an_increase_in_capacity():
    estimator = CapacityEstimator()
    train_estimator(estimator, 1_000_000)
    for _ in range(15):
        estimated_bytes = train_estimator(estimator, 1_500_000)
    assert estimated_bytes == pytest.approx(1_500_000, rel=0.08)


def test_misses_lower_a_reported_capacity_by_at_most_30_percent():
    estimates = []
    for actual_bytes in (2_000_000, 850_000, 100_000):
        estimator = CapacityEstimator()
        estimator.reported_tokens = 250_000
        estimates.append(train_estimator(estimator, actual_bytes))
    assert estimates == [1_000_000, pytest.approx(850_000, rel=0.06), 700_000]


def test_misses_without_any_hit_keep_the_default_capacity():
    assert train_estimator(CapacityEstimator(), 0) == DEFAULT_CAPACITY_BYTES


def test_estimate_recovers_after_consecutive_misses():
    estimator = CapacityEstimator()
    train_estimator(estimator, 2_000_000)
    for stack_distance in range(2_000_000, 500_000, -2000):
        estimator.record_sample(stack_distance, is_miss=True)
    assert estimator.estimate_bytes(BYTES_PER_TOKEN) < 550_000
    assert train_estimator(estimator, 2_000_000) == pytest.approx(2_000_000, rel=0.08)
