import random

import pytest

from prefix_router.scheduling.attempt import Outcome
from tests.scheduling.metered_cluster import MeteredCluster


def test_bypass_of_an_idle_replica_is_detected_and_clears():
    cluster = MeteredCluster(2)
    bypassed, other = (replica.bypass_detector for replica in cluster.registry.replicas.values())
    for _ in range(36):
        cluster.bypass_router("r0", 7500)
        cluster.advance_clock(0.2)
    assert (bypassed.is_bypassed, bypassed.share) == (True, pytest.approx(1))
    assert (other.is_bypassed, other.share) == (False, 0)
    cluster.advance_clock(180)
    assert not bypassed.is_bypassed


def test_bypass_clears_while_scrapes_fail():
    cluster = MeteredCluster()
    replica = cluster.registry.replicas["r0"]
    cluster.bypass_router("r0", 10**12)
    cluster.advance_clock(3)
    assert replica.bypass_detector.is_bypassed
    cluster.registry.set_metrics("r0", replica.metrics, cluster.now + 300)
    assert not replica.bypass_detector.is_bypassed


@pytest.mark.parametrize(("has_usage", "router_count"), [(False, 1), (True, 1), (False, 2)])
def test_bypass_share_is_measured_alongside_routed_traffic(has_usage, router_count):
    cluster = MeteredCluster(1, has_usage, bytes_per_token=4, router_count=router_count)
    replica = cluster.registry.replicas["r0"]
    for bypass_count, expected_share in (4, 0.5), (0, 0):
        cluster.metrics["r0"].running = bypass_count
        for index in range(400):
            cluster.bypass_router("r0", 2000 * bypass_count, 100 * bypass_count)
            prompt_texts = [cluster.generate_unique_text(8000) for _ in range(4)]
            cluster.serve_requests(prompt_texts, index % router_count)
        assert replica.bypass_detector.share == pytest.approx(expected_share, abs=0.1)
        assert replica.bypass_detector.is_bypassed is bool(bypass_count)
        assert replica.token_estimator.bytes_per_token == pytest.approx(4, rel=0.1)


def test_short_bypassing_requests_are_detected_from_usage():
    cluster = MeteredCluster(has_usage=True)
    for _ in range(60):
        cluster.bypass_router("r0", 2000)
        cluster.serve_requests([cluster.generate_unique_text(6000)])
        cluster.advance_clock(1.0 - cluster.now % 1)
    assert cluster.registry.replicas["r0"].bypass_detector.share == pytest.approx(0.5, abs=0.05)


ROUTED_REQUESTS = {
    "text": {"size": 8000},
    "one token per byte": {"size": 8000, "prompt_tokens": 8000},
    "image": {"size": 2100, "prompt_tokens": 16_000},
    "embedding": {"size": 0, "prompt_tokens": 50_000},
    "long prefill": {"size": 90_000, "prefill_s": 20},
    "long response": {"size": 2100, "prompt_tokens": 16_000, "decode_s": 100},
    "disconnect": {"size": 30_000, "prompt_tokens": 30_000, "outcome": Outcome.CANCELLED},
}


@pytest.mark.parametrize("router_count", [1, 3])
@pytest.mark.parametrize("has_usage", [False, True])
@pytest.mark.parametrize("kind", [*ROUTED_REQUESTS, "mixed"])
def test_routed_traffic_is_never_reported_as_bypass(kind, has_usage, router_count):
    cluster, rng = MeteredCluster(1, has_usage, router_count=router_count), random.Random(0)
    for _ in range(8):  # Probes at replica start-up.
        cluster.bypass_router("r0", 1000, 1)
        cluster.advance_clock(0.5)
    for _ in range(40):
        options = dict(ROUTED_REQUESTS.get(kind) or rng.choice(list(ROUTED_REQUESTS.values())))
        size = options.pop("size")
        prompt_texts = [cluster.generate_unique_text(size) for _ in range(rng.choice([1, 1, 6]))]
        cluster.serve_requests(prompt_texts, rng.randrange(router_count), **options)
        cluster.bypass_router("r0", 10, 1)  # A health probe.
        cluster.advance_clock(rng.choice([0, 0, 1, 10]))
    assert not cluster.has_reported_bypass


def test_parallel_sampling_is_not_reported_as_bypass():
    cluster = MeteredCluster(has_usage=True)
    metrics = cluster.metrics["r0"]
    metrics.finished_requests = metrics.finished_sequences = 0
    cluster.advance_clock(1)
    for _ in range(100):
        metrics.running += 15
        cluster.bypass_router("r0", 15 * 2000)  # The engine counts the prompt once for each of n = 16.
        cluster.serve_requests([cluster.generate_unique_text(6000)])
        metrics.running -= 15
        metrics.finished_requests += 1
        metrics.finished_sequences += 16
    assert not cluster.has_reported_bypass
