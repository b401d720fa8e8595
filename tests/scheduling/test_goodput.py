"""The default policy on modelled engines, in virtual time."""

from collections import Counter
from functools import cache

import pytest

from prefix_router.simulation.profile import EngineProfile
from prefix_router.simulation.runner import RouterVisibility, run_simulation
from prefix_router.simulation.workloads import build_workload

OVERLOAD_WORKLOAD = build_workload("chat", 330, duration_s=100, seed=5)


@cache
def compute_best_baseline_goodput():
    return max(
        run_simulation(OVERLOAD_WORKLOAD, baseline, [EngineProfile()] * 2).score.goodput
        for baseline in ("sglang-router", "vllm-router")
    )


@pytest.mark.parametrize(
    ("speed", "visibility"),
    [(15, RouterVisibility(is_streamed=False)), (0.01, RouterVisibility(has_metrics=False))],
    ids=["fast, not streamed", "slow, no metrics or usage"],
)
def test_goodput_under_overload_exceeds_the_baselines(speed, visibility):
    profiles = [EngineProfile(speed=speed)] * 2
    score = run_simulation(OVERLOAD_WORKLOAD, "prefix", profiles, 45 / speed, 0, visibility, speed).score
    assert score.failed_count == 0
    assert score.goodput > 1.4 * compute_best_baseline_goodput()


@pytest.mark.parametrize("is_streamed", [True, False])
def test_slow_replica_gets_few_requests(is_streamed):
    workload = build_workload("chat", 150, duration_s=120, seed=1)
    profiles = [EngineProfile(speed=0.2), EngineProfile(), EngineProfile(), EngineProfile()]
    result = run_simulation(workload, "prefix", profiles, visibility=RouterVisibility(is_streamed))
    second_half_counts = Counter(record.replica for record in result.records if record.sent_s > 60)
    assert second_half_counts["r00"] < 0.08 * second_half_counts.total()
    assert result.score.slo_attainment > 0.93


def test_goodput_exceeds_the_baseline_if_decode_saturates_before_the_cache_is_full():
    workload = build_workload("chat", 450, duration_s=200, seed=3)
    profiles = [EngineProfile(cache_tokens=840_000)] * 2
    prefix, baseline = (
        run_simulation(workload, name, profiles).score for name in ("prefix", "sglang-router")
    )
    assert prefix.goodput > 1.25 * baseline.goodput
