"""Overload, long prompts and fleet changes, in virtual time."""

from collections import Counter
from functools import partial
from statistics import fmean, median

import pytest

from prefix_router.scheduling.errors import MaxHoldError
from prefix_router.scheduling.slo import Slo
from tests.scheduling.simulated_fleet import SimulatedFleet

PROMPT_TOKENS = 8000
REPLICA_REQUESTS_PER_S = 4  # The throughput of one replica, for PROMPT_TOKENS in and 100 tokens out.


def start_cold_arrivals(fleet, requests_per_s, duration_s, **fields):
    return fleet.start_arrivals(requests_per_s, duration_s, partial(fleet.send_cold, PROMPT_TOKENS, **fields))


def test_long_prompts_are_not_starved_by_short_ones():
    fleet, long_results = SimulatedFleet(), []
    start_cold_arrivals(fleet, 6, 100)
    for _ in range(8):
        fleet.run_for(10)
        long_results.append(fleet.send_cold(30_000))
    fleet.run_for(50)
    assert max(result.ttft_s for result in long_results) < 10


def test_sustained_overload_leaves_some_requests_on_time():
    fleet = SimulatedFleet(2, max_hold_s=15)
    results = start_cold_arrivals(fleet, 3 * 2 * REPLICA_REQUESTS_PER_S, 90)
    fleet.run_for(100)
    on_time_count = sum(result.is_on_time for result in results if result.request.arrived_at > 60)
    assert on_time_count / 30 > REPLICA_REQUESTS_PER_S / 4


def test_reject_sheds_before_max_hold_and_keeps_the_rest_on_time():
    goodputs = []
    for load_factor in 0.75, 3:
        fleet = SimulatedFleet(1, max_hold_s=20)
        fleet.scheduler.rejects_at_max_hold = True
        results = start_cold_arrivals(fleet, load_factor * REPLICA_REQUESTS_PER_S, 100)
        fleet.run_for(130)
        results = [result for result in results if result.request.arrived_at > 40]
        goodputs.append(sum(result.is_on_time for result in results))
    rejected = [result for result in results if result.error]
    assert {type(result.error) for result in rejected} == {MaxHoldError}
    assert median(result.latency_s for result in rejected) < 10
    assert max(result.latency_s for result in rejected) <= 20
    assert 1 < median(result.error.retry_after_s for result in rejected) < 60
    assert fleet.max_engine_waiting < 20
    assert goodputs[1] > 0.9 * goodputs[0]


@pytest.mark.parametrize("slo", [Slo(0.01, 0.05), Slo(5, 0.001), Slo(0.01, 0.001)], ids=str)
def test_infeasible_slo_keeps_the_throughput_of_never_queueing(slo):
    completed_counts = []
    for policy in "prefix", "least_load":
        fleet = SimulatedFleet(1, policy=policy)
        fleet.start_clients(24, 4000, 200, slo=slo)
        fleet.run_for(60)
        completed_counts.append(sum(result.ended_at is not None for result in fleet.results))
    assert completed_counts[0] >= 0.9 * completed_counts[1]


def test_light_load_is_never_queued_and_is_as_fast_as_least_load():
    mean_ttfts_s = []
    for policy in "least_load", "prefix":
        fleet = SimulatedFleet(policy=policy)
        results = fleet.start_arrivals(6, 60, partial(fleet.send_cold, 3000, 280))
        fleet.run_for(80)
        mean_ttfts_s.append(fmean(result.ttft_s for result in results))
    assert all(result.attempt.started_at == result.request.arrived_at for result in results)
    assert mean_ttfts_s[1] <= 1.05 * mean_ttfts_s[0]


def test_added_replica_takes_over_running_conversations_from_busy_ones():
    fleet = SimulatedFleet()

    def send_turn(history):
        block_ids = history + fleet.create_blocks(500)
        fleet.send(block_ids, 150, on_end=partial(send_turn, block_ids))

    for _ in range(24):
        send_turn(fleet.create_blocks(32_000))
    fleet.run_for(20)
    fleet.add_replicas(1)
    fleet.run_for(40)
    counts = Counter(r.attempt.replica.name for r in fleet.results if r.attempt and r.request.arrived_at > 40)
    assert counts["r2"] > 0.15 * counts.total()


def test_concurrent_samples_of_one_prompt_share_a_replica():
    fleet = SimulatedFleet(4)
    prompts = [fleet.create_blocks(4000) for _ in range(32)]
    groups = [[fleet.send(block_ids, 300) for _ in range(8)] for block_ids in prompts]
    fleet.run_for(60)
    assert fmean(len({result.attempt.replica for result in group}) for group in groups) <= 1.1
    assert max(Counter(result.attempt.replica for result in fleet.results).values()) <= 0.35 * 32 * 8
