from dataclasses import replace
from functools import partial
from math import ceil, log

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefix_router.simulation.capacity import Capacity, LoadSample, create_load_sample, find_capacity
from prefix_router.simulation.capacity_bound import compute_min_gpu_time, find_capacity_bound
from prefix_router.simulation.profile import EngineProfile
from prefix_router.simulation.runner import run_simulation
from prefix_router.simulation.workload import Workload, WorkloadRequest
from prefix_router.simulation.workloads import build_workload

LINEAR_PROFILE = EngineProfile(cache_tokens=100, token_s=0.01, prefill_pair_s=0, decode_context_s=0)


def create_open_loop_workload(*arrivals):
    """Each arrival is (time, block ID), for a prompt of one 100-token block."""
    requests = [WorkloadRequest(sent_s, [block_id], 100, 1, 0) for sent_s, block_id in arrivals]
    return Workload("test", 1, "requests/s", 10, 100, lambda: [iter([request]) for request in requests], 0)


@given(true_load=st.floats(0.1, 1000), exponent=st.floats(0.5, 3))
def test_search_finds_the_root_of_a_monotonic_margin(true_load, exponent):
    def sample_load(load):
        return LoadSample(load, 2 * load, 1 - (load / true_load) ** exponent)

    capacity = find_capacity(sample_load, 10)

    assert capacity.load == pytest.approx(true_load, rel=0.03)
    assert capacity.requests_per_s == pytest.approx(2 * true_load, rel=0.03)
    assert not capacity.is_lower_bound


def test_search_from_a_close_load_takes_at_most_four_runs():
    loads = []

    def sample_load(load):
        loads.append(load)
        return LoadSample(load, load, log(108 / load))

    assert find_capacity(sample_load, 100).load == pytest.approx(108)
    assert len(loads) <= 4


@pytest.mark.parametrize(("initial_load", "true_load"), [(1, 2.5), (40, 1.5), (3, 3.5)])
def test_search_handles_loads_that_are_whole_users(initial_load, true_load):
    capacity = find_capacity(
        lambda load: LoadSample(ceil(load), ceil(load), true_load - ceil(load)), initial_load
    )
    assert true_load - 0.5 < capacity.load < true_load + 0.5


def test_search_reports_an_infeasible_slo_and_a_load_that_is_never_too_high():
    assert find_capacity(lambda load: LoadSample(load, load, -1), 10) == Capacity(0, 0)
    assert find_capacity(lambda load: LoadSample(load, load, 1), 10).is_lower_bound


def test_capacity_is_the_highest_sustained_rate_when_more_users_send_fewer_requests():
    capacity = find_capacity(lambda load: LoadSample(load, 100 / load, 20 - load), 10)
    assert capacity == Capacity(10, 10)


@pytest.mark.parametrize(
    ("changes", "ttft_s", "expected_gpu_s"),
    [
        ({}, 0, 2 + 0.75),  # The 1,000 token-seconds hold one hit of 800, and a quarter of the other.
        ({}, 3, 2),
        ({"cpu_cache_tokens": 100}, 0, 2),
        ({"prefix_caching": False}, 0, 4),
        ({"speed": 2}, 0, 2.75 / 2),
    ],
)
def test_min_gpu_time_keeps_the_hits_that_fit_the_mean_occupancy(changes, ttft_s, expected_gpu_s):
    workload = create_open_loop_workload((0, 1), (1, 2), (8, 1), (9, 2))
    request_count, gpu_s = compute_min_gpu_time(workload, replace(LINEAR_PROFILE, **changes), 1, ttft_s)
    assert (request_count, gpu_s) == (4, pytest.approx(expected_gpu_s))


def test_min_gpu_time_equals_the_engine_time_of_a_lone_request_without_a_minimum_step():
    profile, request = EngineProfile(min_step_s=0), WorkloadRequest(0, list(range(200)), 12_800, 50, 0)
    workload = Workload("test", 1, "users", 10, 64, lambda: [iter([request])], 0)
    (record,) = run_simulation(workload, "round_robin", [profile]).records
    assert compute_min_gpu_time(workload, profile, 1, 5) == (1, pytest.approx(record.end_to_end_s))


@pytest.mark.parametrize("policy", ["prefix", "vllm-router"])
def test_no_policy_exceeds_the_bound(policy):
    profile = EngineProfile(cpu_cache_tokens=800_000)
    create_workload = partial(build_workload, "documents", duration_s=100)

    def sample_load(load):
        workload = create_workload(load)
        return create_load_sample(workload, run_simulation(workload, policy, [profile] * 2).score)

    bound = find_capacity_bound(create_workload, 2, profile, 2, 5)
    assert bound / 4 < find_capacity(sample_load, 2).requests_per_s < bound
