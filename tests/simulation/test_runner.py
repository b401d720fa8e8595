from itertools import islice, pairwise
from statistics import fmean

import msgspec
import pytest

from prefix_router.config.schema import Config
from prefix_router.simulation.profile import EngineProfile
from prefix_router.simulation.runner import ALL_POLICIES, DEFAULT_MAX_HOLD_S, RouterVisibility, run_simulation
from prefix_router.simulation.scoring import RequestResult, compute_score
from prefix_router.simulation.workload import Workload, WorkloadError, WorkloadRequest
from prefix_router.simulation.workloads import build_workload

CHAT = build_workload("chat", 30, duration_s=100)
PROFILES = [EngineProfile(cache_tokens=100_000)] * 3


@pytest.mark.parametrize("policy", ALL_POLICIES)
def test_every_policy_serves_all_requests_deterministically(policy):
    first, second = (run_simulation(CHAT, policy, PROFILES).score for _ in range(2))
    assert first == second
    assert first.request_count > 100 and first.failed_count == 0
    assert 0 < first.hit_rate <= first.best_hit_rate < 1


@pytest.mark.parametrize("policy", ["prefix", "sglang-router", "smg", "vllm-router", "lmetric"])
def test_cache_aware_policies_have_a_higher_hit_rate_than_round_robin(policy):
    assert (
        run_simulation(CHAT, policy, PROFILES).score.hit_rate
        > run_simulation(CHAT, "round_robin", PROFILES).score.hit_rate + 0.1
    )


def test_single_cache_without_evictions_reaches_the_best_hit_rate():
    result = run_simulation(CHAT, "round_robin", [EngineProfile(cache_tokens=4_000_000)]).score
    assert result.hit_rate == result.best_hit_rate


def test_scaling_engine_speed_and_time_equally_preserves_the_score():
    slow = run_simulation(CHAT, "round_robin", [EngineProfile()] * 2).score
    fast = run_simulation(CHAT, "round_robin", [EngineProfile(speed=16)] * 2, time_scale=16).score
    assert msgspec.structs.astuple(fast) == pytest.approx(msgspec.structs.astuple(slow))


@pytest.mark.parametrize(
    "visibility", [RouterVisibility(), RouterVisibility(is_streamed=False, has_usage=True, has_metrics=False)]
)
def test_overloaded_run_completes_every_measured_request(visibility):
    workload = build_workload("documents", 6, duration_s=40)
    result = run_simulation(workload, "prefix", [EngineProfile()], max_hold_s=3, visibility=visibility)
    assert result.score.slo_attainment < 0.9 and result.score.failed_count == 0
    assert result.score.max_queued_s <= 3 + 1e-6
    assert result.records[-1].sent_s > 40  # Requests kept arriving after duration_s.


def test_prompt_larger_than_the_cache_counts_as_failed():
    result = run_simulation(
        build_workload("documents", 1, duration_s=60), "prefix", [EngineProfile(cache_tokens=10_000)]
    )
    assert 0 < result.score.failed_count < result.score.request_count


def test_score_applies_both_slos_within_the_measurement_window():
    request = WorkloadRequest(0, [1], 10, 100, 0)
    records = [
        RequestResult(request, 1.9, 1, 2),  # Warm-up.
        RequestResult(request, 2, 5, 10.5),  # Exactly at both SLO limits.
        RequestResult(request, 3, 5.1, 6),
        RequestResult(request, 4, 1, 6.6),
        RequestResult(request, 5),
        RequestResult(request, 10, 1, 2),  # After the measurement window.
    ]
    result = compute_score(Workload("test", 1, "users", 10, 64, list), records)
    assert (result.request_count, result.failed_count, result.goodput, result.slo_attainment) == (
        4,
        1,
        1 / 8,
        0.25,
    )
    assert (result.completed_per_s, result.ttft_p99_s) == (2 / 8, 5.1)


def test_chat_turn_extends_the_previous_turn_of_its_session():
    turns = list(islice(CHAT.create_users()[0], 40))
    assert len({turn.session_id for turn in turns}) > 1
    for earlier, later in pairwise(turns):
        assert len(CHAT.render_prompt(later)) == 4 * later.prompt_tokens
        assert CHAT.render_prompt(later).startswith(CHAT.render_prompt(earlier)) == (
            earlier.session_id == later.session_id
        )


def test_documents_workload_has_long_prompts_and_two_thirds_reuse():
    workload = build_workload("documents", 16)
    records = [RequestResult(request, request.pause_s, 1, 2) for (request,) in workload.create_users()]
    assert fmean(record.request.prompt_tokens for record in records) == pytest.approx(15_000, rel=0.06)
    assert compute_score(workload, records).best_hit_rate == pytest.approx(2 / 3, abs=0.03)


def test_workload_with_too_many_requests_raises():
    with pytest.raises(WorkloadError, match="lower the load"):
        build_workload("documents", 100_000)


def test_default_max_hold_matches_the_config_default():
    assert Config.max_hold == DEFAULT_MAX_HOLD_S
