"""Priorities and weights on a saturated fleet, in virtual time."""

from functools import partial
from statistics import median

import pytest

from prefix_router.scheduling.slo import Slo
from tests.scheduling.simulated_fleet import SimulatedFleet, compute_attainment
from tests.support.scheduler_harness import SchedulerHarness


def sum_prefill_s(fleet, tenant=None, start_s=0):
    """For the completed prompts of `tenant`, or of all. With one output token, it is their whole GPU time."""
    return sum(
        fleet.profile.estimate_prefill_s(result.sequence.prompt_tokens)
        for result in fleet.results
        if tenant in (None, result.request.tenant) and (result.ended_at or 0) > start_s
    )


def test_urgent_tenant_meets_its_slo_while_a_batch_tenant_fills_the_rest_of_the_fleet():
    batch_only, shared = SimulatedFleet(), SimulatedFleet()
    for fleet in batch_only, shared:
        fleet.start_clients(24, 12_000, 50, tenant="batch", priority=10, priority_class=10)
        fleet.run_for(10)
    chat = shared.start_arrivals(3, 50, partial(shared.send_cold, 5000, tenant="chat"))
    for fleet in batch_only, shared:
        fleet.run_for(60)
    assert median(result.ttft_s for result in chat) < 1.5
    assert compute_attainment(chat) >= 0.95
    assert sum_prefill_s(shared) >= 0.9 * sum_prefill_s(batch_only)


def test_single_request_waits_for_few_of_another_tenants_backlog():
    fleet = SimulatedFleet(1)
    backlog = [fleet.send_cold(12_000, tenant="a") for _ in range(60)]
    single = fleet.send_cold(12_000, tenant="b")
    fleet.run_for(60)
    assert sum(result.ttft_s < single.ttft_s for result in backlog) <= 10


@pytest.mark.parametrize(("heavy_tokens", "light_tokens"), [(8000, 8000), (4000, 16_000), (16_000, 4000)])
def test_flooding_tenants_get_gpu_time_in_proportion_to_weight(heavy_tokens, light_tokens):
    fleet = SimulatedFleet(1)
    fleet.start_clients(200_000 // heavy_tokens, heavy_tokens, 1, tenant="heavy", weight=2.0)
    fleet.start_clients(200_000 // light_tokens, light_tokens, 1, tenant="light", weight=1.0)
    fleet.run_for(120)
    assert sum_prefill_s(fleet, "heavy", 20) / sum_prefill_s(fleet, "light", 20) == pytest.approx(2, rel=0.1)


def test_weights_hold_below_a_busier_priority_class():
    fleet = SimulatedFleet(1)
    fleet.start_arrivals(2.5, 200, partial(fleet.send_cold, 8000, 1, tenant="chat"))
    for tenant, weight in {"heavy": 2.0, "light": 1.0}.items():
        fleet.start_clients(15, 8000, 1, tenant=tenant, weight=weight, priority=10, priority_class=10)
    fleet.run_for(200)
    assert sum_prefill_s(fleet, "heavy", 80) / sum_prefill_s(fleet, "light", 80) == pytest.approx(2, rel=0.1)


def test_idle_tenant_earns_bounded_credit():
    fleet = SimulatedFleet(1)
    fleet.start_clients(20, 8000, 1, tenant="early")
    fleet.run_for(60)
    fleet.start_clients(20, 8000, 1, tenant="late")
    fleet.run_for(50)
    assert sum_prefill_s(fleet, "late", 80) == pytest.approx(sum_prefill_s(fleet, "early", 80), rel=0.15)


def test_tenant_with_a_tight_slo_meets_it_beside_one_with_a_loose_slo():
    fleet = SimulatedFleet()
    fleet.start_clients(24, 8000, 50, tenant="loose", slo=Slo(300, 1))
    fleet.run_for(10)
    tight = fleet.start_arrivals(1, 40, partial(fleet.send_cold, 2000, tenant="tight", slo=Slo(2, 0.1)))
    fleet.run_for(60)
    assert compute_attainment(tight) >= 0.9


def test_tiny_ttft_of_one_tenant_does_not_queue_another_tenants_requests():
    harness = SchedulerHarness(1)
    harness.send("a", tenant="a", slo=Slo(ttft_s=0.001))
    assert all(harness.send("b", index, tenant="b").attempt for index in range(4))
