import random
from collections import Counter

import pytest

from prefix_router.protocol.api import Usage
from prefix_router.protocol.block_hashes import BlockHashes
from prefix_router.scheduling.attempt import Outcome
from prefix_router.scheduling.latency_model import LatencyModel, LatencySample
from prefix_router.scheduling.reuse_estimator import ReuseEstimator
from prefix_router.scheduling.token_estimator import TokenEstimator
from tests.support.scheduler_harness import SchedulerHarness, generate_text


def draw_prefill_sample(rng):
    """A sample, and its latency at an engine speed of 1."""
    size = rng.uniform(100, 100_000)
    return LatencySample(1, size), 0.01 + 9e-6 * size


@pytest.mark.parametrize("speed", [0.01, 1, 15])
def test_prefill_cost_is_fitted_at_any_engine_speed(speed):
    model, rng = LatencyModel(), random.Random(0)
    for _ in range(300):
        sample, latency_s = draw_prefill_sample(rng)
        model.record_sample(sample, latency_s * rng.uniform(0.8, 1.2) / speed)
    assert model.byte_s == pytest.approx(9e-6 / speed, rel=0.15)


@pytest.mark.parametrize("latency_scale", [1e-4, 100])
def test_prefill_cost_recovers_after_a_temporary_latency_change(latency_scale):
    model, rng = LatencyModel(), random.Random(4)
    for index in range(1400):
        sample, latency_s = draw_prefill_sample(rng)
        model.record_sample(sample, latency_scale * latency_s + 0.002 if 300 <= index < 900 else latency_s)
    assert 0.5 < model.byte_s / 9e-6 < 2


def test_bytes_per_token_is_estimated_from_usage_or_from_counters():
    by_usage, by_counters = TokenEstimator(), TokenEstimator()
    for index in range(50):
        by_usage.record_usage(6000, Usage(3000, None, 100))
        by_counters.record_counters(3000 * index, 100 * index)
        by_counters.record_request(6000)
    assert [by_usage.bytes_per_token, by_counters.bytes_per_token] == pytest.approx([2, 2], rel=0.02)


def test_implausible_counter_increase_is_ignored():
    """It occurs when one URL is load balanced across several servers."""
    estimator, initial = TokenEstimator(), TokenEstimator()
    for token_count in 1000, 3 * 10**9:
        estimator.record_request(6000)
        estimator.record_counters(token_count, token_count // 10)
    assert estimator.bytes_per_token == initial.bytes_per_token
    assert estimator.mean_output_bytes == initial.mean_output_bytes


def test_counters_that_include_requests_without_prompt_text_are_ignored():
    estimator = TokenEstimator()
    for index in range(50):
        estimator.record_counters(10_000 * index, 0)
        estimator.record_request(4000)
        estimator.skip_counter_sample()
    assert estimator.bytes_per_token == 4


@pytest.mark.parametrize("return_share", [0.1, 0.8])
def test_return_probability_starts_at_the_return_share_and_decays_with_idle_time(return_share):
    estimator, rng = ReuseEstimator(), random.Random(2)
    for _ in range(2000):
        estimator.record_prompt(rng.expovariate(1 / 7) if rng.random() < return_share else None)
    assert estimator.idle_s == pytest.approx(7, rel=0.25)
    assert estimator.estimate_return_probability(0) == pytest.approx(return_share, abs=0.08)
    assert estimator.estimate_return_probability(70) < 0.01


@pytest.mark.parametrize("buffered_interval", [1000, 4], ids=["none buffered", "a quarter buffered"])
def test_buffered_responses_are_excluded_from_the_step_time(buffered_interval):
    harness = SchedulerHarness(1)
    for index in range(1, 200):
        submission = harness.send(*((index, part) for part in range(1 + index % 7)))
        size = submission.request.prompt_bytes
        decode_s = 100 * (0.02 + 1e-8 * size)
        buffered_s = 0 if index % buffered_interval else 0.9999 * decode_s
        harness.now += 0.04 + 5e-6 * size + buffered_s
        harness.record_first_token(submission)
        harness.now += decode_s - buffered_s
        harness.finish(submission, usage=Usage(size // 4, None, 100))
    assert submission.replica.cost_model.predict_step_s(16_000) == pytest.approx(0.02, rel=0.3)


def serve_cold_requests(harness, request_count, get_ttft_s):
    """Serves them sequentially. Returns each replica's share of them, by name."""
    shares = Counter()
    for _ in range(request_count):
        submission = harness.send(harness.now)
        harness.now += get_ttft_s(submission.replica.name)
        harness.record_first_token(submission)
        harness.finish(submission)
        shares[submission.replica.name] += 1 / request_count
    return shares


@pytest.mark.parametrize("replica_count", [2, 8])
@pytest.mark.parametrize("latency_scale", [0.02, 0.3, 3, 50])
def test_fleet_wide_latency_change_alters_no_latency_factor(replica_count, latency_scale):
    harness, rng = SchedulerHarness(replica_count), random.Random(3)
    serve_cold_requests(harness, 300, lambda _: rng.uniform(0.8, 1.2))
    shares = serve_cold_requests(harness, 400, lambda _: latency_scale * rng.uniform(0.8, 1.2))
    assert max(shares.values()) < 1.5 / replica_count
    assert {replica.cost_model.latency_factor for replica in harness.registry.replicas.values()} == {1}


@pytest.mark.parametrize("replica_count", [2, 8])
def test_single_slow_replica_gets_fewer_requests(replica_count):
    harness = SchedulerHarness(replica_count)
    serve_cold_requests(harness, 300, lambda _: 1)
    shares = serve_cold_requests(harness, 400, lambda name: 3 if name == "r0" else 1)
    assert shares["r0"] < 0.5 / replica_count


def test_fleet_wide_slowdown_is_not_inferred_as_cache_misses():
    harness = SchedulerHarness(1)
    replica = harness.registry.replicas["r0"]
    reported_bytes = replica.cache.gpu.capacity_bytes

    def serve_request(slowdown, *parts):
        submission = harness.send(*parts)
        harness.now += slowdown * (0.02 + 5e-6 * submission.attempt.reservation.prefill_bytes)
        harness.record_first_token(submission)
        harness.finish(submission)

    for index in range(150):
        serve_request(1, index, "a", "b")
    for index in reversed(range(150)):  # In order of increasing stack distance.
        slowdown = 1 if index > 100 else 2.5
        serve_request(slowdown, f"new {index}")
        serve_request(slowdown, f"newer {index}")
        serve_request(slowdown, index, "a", "b", "c")
        assert replica.cache.gpu.capacity_bytes == reported_bytes


@pytest.mark.parametrize("replica_count", [2, 8])
def test_replica_that_rejects_every_request_gets_no_excess_traffic(replica_count):
    harness, request_counts = SchedulerHarness(replica_count, cache_parts=10), Counter()
    for index in range(400):
        submission = harness.send(index)
        harness.now += 1
        harness.finish(submission, Outcome.REJECTED if submission.replica.name == "r0" else Outcome.SUCCEEDED)
        request_counts[submission.replica.name] += 1
    assert request_counts["r0"] < 1.2 * 400 / replica_count


def test_turn_restored_from_kv_events_does_not_change_the_idle_time_estimate():
    harness, blocks = SchedulerHarness(1), BlockHashes(generate_text("a", "b"))
    harness.now, reuse = 1e6, harness.scheduler._affinity.reuse
    harness.scheduler.restore_affinity("r0", blocks.hashes[-2:], blocks.size, None)
    expected_idle_s = reuse.idle_s
    assert harness.send("a", "b", "c").attempt.selection.previous_use
    assert reuse.idle_s == expected_idle_s
