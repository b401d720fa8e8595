"""The learned latencies, and the forecasts made from them."""

from random import Random

import pytest

from prefix_router.protocol.engine_metrics import EngineMetrics
from prefix_router.scheduling.forecast import compute_miss_probability
from prefix_router.scheduling.policy import Reason
from prefix_router.scheduling.slo import Slo
from prefix_router.simulation.profile import EngineProfile
from tests.scheduling.simulated_fleet import BYTES_PER_TOKEN, SimulatedFleet
from tests.support.scheduler_harness import PART_BYTES, SchedulerHarness


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("speed", [0.01, 15])
def test_cost_model_converges_at_any_engine_speed(speed, stream):
    fleet = SimulatedFleet(1, EngineProfile(speed=speed), max_hold_s=45 / speed)
    rng, slo = fleet.rng, Slo(5 / speed, 0.05 / speed)

    def send_request():
        return fleet.send_cold(rng.randint(1000, 16_000), rng.randint(20, 300), stream=stream, slo=slo)

    fleet.start_arrivals(2 * speed, 200 / speed, send_request)
    fleet.run_for(220 / speed)
    cost_model = fleet.scheduler.registry.replicas["r0"].cost_model
    expected_prefill_s = fleet.profile.estimate_prefill_s(8000)
    expected_step_s = fleet.profile.estimate_step_s(4, 0, 32_000)
    assert cost_model.predict_prefill_s(8000 * BYTES_PER_TOKEN, 0) == pytest.approx(
        expected_prefill_s, rel=0.2
    )
    assert cost_model.predict_step_s(32_000 * BYTES_PER_TOKEN) == pytest.approx(expected_step_s, rel=0.2)


@pytest.mark.parametrize("slack_s", [-1.0, 0.0, 0.3, 2.0])
@pytest.mark.parametrize(("mean_gain_s", "spread"), [(1.0, 0.5), (-0.8, 0.1), (0.0, 1.0)])
def test_miss_probability_matches_a_monte_carlo_estimate(slack_s, mean_gain_s, spread):
    """Slack is a Brownian motion with drift, stopped after an exponential time with a mean of 1."""
    rng, sample_count, miss_count = Random(0), 10_000, 0
    for _ in range(sample_count):
        duration = rng.expovariate(1)
        miss_count += slack_s + rng.gauss(mean_gain_s * duration, (2 * spread * duration) ** 0.5) < 0
    expected = miss_count / sample_count
    assert compute_miss_probability(slack_s, mean_gain_s, spread) == pytest.approx(expected, abs=0.015)


def test_prefix_in_the_cpu_tier_is_routed_as_a_hit_and_priced_as_a_load():
    harness, part_tokens = SchedulerHarness(2), PART_BYTES // BYTES_PER_TOKEN
    metrics = EngineMetrics(cache_tokens=20 * part_tokens, cpu_cache_tokens=200 * part_tokens)
    for name in harness.registry.replicas:
        harness.registry.set_metrics(name, metrics, harness.now)
    owner = harness.complete_request(*range(10)).replica
    for index in range(30):
        harness.complete_request(f"other {index}", pinned_replica=owner.name)
    harness.advance_clock(60)
    attempt = harness.send(*range(11)).attempt
    forecast, cost_model, hit_bytes = attempt.selection.forecast, owner.cost_model, 10 * PART_BYTES
    assert (attempt.replica, attempt.reason, forecast.match.loaded_bytes) == (owner, Reason.PREFIX, hit_bytes)
    assert forecast.prefill_s == cost_model.predict_prefill_s(11 * PART_BYTES, hit_bytes)
    load_s = forecast.ttft_s - forecast.prefill_s - 2 * forecast.step_s
    assert load_s == pytest.approx(cost_model.predict_load_s(hit_bytes))
    assert 0 < load_s < cost_model.predict_prefill_s(hit_bytes, 0) / 2
