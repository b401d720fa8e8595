"""Bypassing traffic, rejected requests and wrong probe results leave no lasting error."""

import random

import pytest

from prefix_router.protocol.api import Usage
from prefix_router.protocol.block_hashes import BlockHashes
from prefix_router.protocol.engine_metrics import EngineMetrics
from prefix_router.scheduling.attempt import Outcome
from prefix_router.scheduling.events import PlacementRecorded
from prefix_router.scheduling.policy import Reason
from tests.scheduling.metered_cluster import (
    CACHE_TOKENS,
    CONTEXT_TOKENS,
    OUTPUT_TOKENS,
    TOKEN_PREFILL_S,
    MeteredCluster,
    get_follow_up_routes,
)
from tests.support.scheduler_harness import PART_BYTES, SchedulerHarness, generate_text

ROUTED_TO_OWNER = {(Reason.PREFIX, True)}
ERROR_BODY_BYTES = 150
MAX_RECOVERY_REQUESTS_PER_REPLICA = 1500


def reject_request(harness, submission):
    harness.finish(submission, Outcome.REJECTED, response_bytes=ERROR_BODY_BYTES)


def get_prefill_share(replica, now):
    replica.load.advance(now)
    return replica.load.prefill_share


@pytest.mark.parametrize("has_usage", [False, True])
def test_follow_ups_are_routed_by_prefix_after_bypassing_traffic(has_usage):
    cluster = MeteredCluster(4, has_usage, bytes_per_token=4)
    for index in range(144):
        cluster.bypass_router(f"r{index % 4}", 7500)
        cluster.advance_clock(0.1)
    for _ in range(8):
        assert get_follow_up_routes(cluster.serve_conversation(30_000)) == ROUTED_TO_OWNER
    estimates = [replica.token_estimator.bytes_per_token for replica in cluster.registry.replicas.values()]
    assert estimates == pytest.approx([4] * 4, rel=0.3)


@pytest.mark.parametrize("has_usage", [False, True])
def test_served_prompt_that_was_estimated_too_long_corrects_bytes_per_token(has_usage):
    cluster = MeteredCluster(1, has_usage, bytes_per_token=8)
    assert get_follow_up_routes(cluster.serve_conversation(200_000, turn_count=40)) == ROUTED_TO_OWNER
    assert cluster.registry.replicas["r0"].token_estimator.bytes_per_token == pytest.approx(8, rel=0.1)


def test_low_bytes_per_token_does_not_exclude_a_replica_with_a_shorter_context():
    harness = SchedulerHarness(2, "round_robin")
    harness.registry.set_models("r0", None, 8192)
    harness.registry.set_models("r1", None, 32_768)
    harness.registry.replicas["r0"].token_estimator.record_usage(64, Usage(8000, None, 1))
    assert {harness.complete_request(index).replica.name for index in range(4)} == {"r0", "r1"}


def test_capacity_estimate_too_small_for_any_hit_expires():
    harness = SchedulerHarness(1, cache_parts=0)
    replica = harness.registry.replicas["r0"]
    for _ in range(6):
        replica.cache_sizer.gpu_estimator.record_sample(18_000, is_miss=False)
        replica.cache_sizer.gpu_estimator.record_sample(20_000, is_miss=True)
    harness.registry.set_metrics("r0", EngineMetrics(), harness.now)
    assert replica.cache.gpu.capacity_bytes < 20_000
    for index in range(250):
        harness.complete_request(index, size=60_000)
    assert harness.complete_request(249, size=60_000).attempt.reservation.match.cached_bytes > 59_000


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("concurrency", [1, 50])
def test_rejected_prompts_leave_no_prefill_work(stream, concurrency):
    harness = SchedulerHarness(1, max_hold_s=0)
    replica = harness.start_stream("open stream").replica
    expected_share = get_prefill_share(replica, harness.now)
    expected_bytes = replica.load.read_counters(harness.now).prefill_bytes
    for batch in range(50 // concurrency):
        submissions = [
            harness.send((batch, index), size=100_000, stream=stream) for index in range(concurrency)
        ]
        for submission in submissions:
            reject_request(harness, submission)
    assert replica.load.get_queued_prefill_s(harness.now) == pytest.approx(0, abs=1e-6)
    assert get_prefill_share(replica, harness.now) == pytest.approx(expected_share)
    assert replica.load.read_counters(harness.now).prefill_bytes == pytest.approx(expected_bytes)


def test_disconnect_after_the_predicted_prefill_keeps_the_work_of_other_requests():
    harness = SchedulerHarness(1)
    first = harness.send("a", size=100_000, stream=False)
    harness.now += 5
    second = harness.send("b", size=100_000, stream=False)
    replica = first.replica
    expected_share = get_prefill_share(replica, harness.now)
    harness.finish(first, Outcome.CANCELLED)
    assert replica.load.get_queued_prefill_s(harness.now) == pytest.approx(
        second.attempt.reservation.prefill_s
    )
    assert get_prefill_share(replica, harness.now) == expected_share


@pytest.mark.parametrize("order", [[0], [0, 1, 2], [2, 1, 0], [1, 0, 2]], ids=str)
@pytest.mark.parametrize("is_repeat", [False, True])
def test_rejected_prompts_evict_nothing(order, is_repeat):
    harness = SchedulerHarness(1, cache_parts=410, max_hold_s=0)
    cache = harness.registry.replicas["r0"].cache.gpu
    cached_prompts = [harness.complete_request(index, size=20_000).request.prompt for index in range(100)]

    def snapshot_cache():
        matches = [cache.match(prompt.blocks) for prompt in cached_prompts]
        return matches, cache.idle_bytes, cache.oldest_idle_at

    expected = snapshot_cache()
    rejected = [
        harness.send(is_repeat or -1 - index, size=600_000, stream=False) for index in range(len(order))
    ]
    harness.registry.set_metrics("r0", EngineMetrics(), harness.now)
    for index in order:
        reject_request(harness, rejected[index])
    assert snapshot_cache() == expected
    assert cache.match(rejected[0].request.prompt.blocks) == (0, False)


@pytest.mark.parametrize("size", [PART_BYTES, 5000])
def test_rejected_follow_up_keeps_the_previous_turn(size):
    harness = SchedulerHarness(1)
    first = harness.complete_request("a", size=size)
    cache = first.replica.cache.gpu
    expected_idle_bytes = cache.idle_bytes
    reject_request(harness, harness.send("a", "too long", size=size))
    assert cache.match(BlockHashes(generate_text("a", "b", size=size))) == (first.request.prompt_bytes, True)
    assert cache.idle_bytes == expected_idle_bytes


def test_rejected_request_changes_no_conversation_owner_or_first_turn_count():
    harness = SchedulerHarness(2)
    affinity = harness.scheduler._affinity

    def snapshot_affinity():
        first_turn_counts = [affinity.first_turns.count_on_replica(name) for name in affinity.replicas]
        return dict(affinity._conversations), first_turn_counts

    first = harness.start_stream("a", conversation_id="known")
    expected = snapshot_affinity()
    harness.registry.set_state(first.replica.name, is_healthy=True, is_draining=True)
    reject_request(harness, harness.send("b", conversation_id="known"))
    reject_request(harness, harness.send("c", conversation_id="new"))
    assert snapshot_affinity() == expected


def test_rejection_that_spans_a_scrape_does_not_change_bytes_per_token():
    cluster = MeteredCluster(bytes_per_token=4)
    submission = cluster.submit_request(cluster.generate_unique_text(150_000))
    cluster.serve_requests([cluster.generate_unique_text(4096)], decode_s=1.5)
    cluster.harness.finish(submission, Outcome.REJECTED)
    assert submission.replica.token_estimator.bytes_per_token == pytest.approx(4, rel=0.01)


def test_large_or_repeated_rejection_is_not_published_to_other_routers():
    harness, records = SchedulerHarness(1, cache_parts=410), []
    harness.events.subscribe(PlacementRecorded, lambda event: records.append(event.record))
    reject_request(harness, harness.send("large", size=600_000))
    reject_request(harness, harness.send("small"))
    assert records == []
    accepted = harness.complete_request("accepted", size=600_000)
    assert [record.size for record in records] == [accepted.request.prompt_bytes]


def inject_fault(cluster, rng):
    name = rng.choice(list(cluster.metrics))
    match rng.choice(["bypass", "concurrent bypass", "rejection", "metrics", "context"]):
        case "bypass":
            cluster.bypass_router(name, int(10 ** rng.uniform(2, 9)), int(10 ** rng.uniform(0, 7)))
        case "concurrent bypass":
            for _ in range(rng.randint(1, 20)):
                cluster.bypass_router(name, int(10 ** rng.uniform(3, 5)), int(10 ** rng.uniform(0, 7)))
                cluster.serve_conversation()
        case "rejection":
            size, stream = int(10 ** rng.uniform(2, 6.3)), rng.random() < 0.5
            rejected = [
                cluster.submit_request(cluster.generate_unique_text(size), stream=stream) for _ in range(5)
            ]
            cluster.serve_requests([cluster.generate_unique_text(2000)], decode_s=rng.choice([0, 1.5]))
            for submission in rejected:
                reject_request(cluster.harness, submission)
        case "metrics":
            fields = "cache_tokens", "running", "prompt_tokens", "output_tokens"
            values = {field: rng.choice([None, 0, 1, 10**7, 2**52]) for field in fields}
            cluster.registry.set_metrics(name, EngineMetrics(**values), cluster.now)
            cluster.serve_conversation()
        case "context":
            cluster.registry.set_models(name, None, rng.choice([1, 2**31]))
            cluster.serve_conversation()
            cluster.registry.set_models(name, None, CONTEXT_TOKENS)
    cluster.advance_clock(rng.choice([0, 0.5, 3]))


def has_recovered(cluster, replica):
    actual_ratio, estimator = cluster.bytes_per_token, replica.token_estimator
    actual_prefill_s = 30_000 / actual_ratio * TOKEN_PREFILL_S
    return (
        estimator.bytes_per_token == pytest.approx(actual_ratio, rel=0.15)
        and estimator.mean_output_bytes == pytest.approx(OUTPUT_TOKENS * actual_ratio, rel=1)
        and replica.cache.gpu.capacity_bytes == pytest.approx(CACHE_TOKENS * actual_ratio, rel=0.2)
        and 0.5 < replica.cost_model.predict_prefill_s(30_000, 0) / actual_prefill_s < 2
        and not replica.bypass_detector.is_bypassed
    )


@pytest.mark.parametrize("seed", range(12))
def test_normal_traffic_restores_routing_after_random_faults(seed):
    rng = random.Random(seed)
    cluster = MeteredCluster(2, has_usage=bool(seed % 2), bytes_per_token=rng.choice([2, 3, 5]))
    replicas = cluster.registry.replicas.values()
    for _ in range(2):  # With a request in flight, a replica's prefill backlog is never reset to 0.
        cluster.harness.record_first_token(cluster.submit_request(cluster.generate_unique_text(2000)))
    for _ in range(30):
        inject_fault(cluster, rng)
    assert [replica.load.get_queued_prefill_s(cluster.now) for replica in replicas] == pytest.approx(
        [0, 0], abs=1e-6
    )
    request_count = 0
    while not all(has_recovered(cluster, replica) for replica in replicas):
        request_count += len(cluster.serve_conversation(rng.randint(20_000, 40_000)))
        assert request_count <= MAX_RECOVERY_REQUESTS_PER_REPLICA * len(replicas)
    for _ in range(5):
        assert get_follow_up_routes(cluster.serve_conversation(30_000)) == ROUTED_TO_OWNER
