"""The health state machine alone, in simulated time."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prefix_router.cluster.health import (
    FLAP_WINDOW_S,
    MAX_BACKOFF_S,
    MAX_STALL_TIMEOUT_S,
    STALL_TIMEOUT_S,
    Health,
    ProbeResult,
    State,
)
from prefix_router.scheduling.events import EventBus


def create_stable_health(has_fallback=True):
    health = Health("a", EventBus())
    health.has_fallback = has_fallback
    health.mark_reachable()
    advance_time(health, FLAP_WINDOW_S)
    return health


def advance_time(health, seconds, in_flight=0):
    for _ in range(int(seconds * 4)):
        health.advance_time(0.25, in_flight)


def measure_seconds_until_usable(health):
    return next(step / 4 for step in range(1000) if health.is_usable or advance_time(health, 0.25))


def test_first_outage_has_no_backoff_and_each_repeat_doubles_it():
    health, backoffs_s = create_stable_health(), []
    for _ in range(6):
        health.mark_down("refused")
        assert not health.is_usable
        health.mark_reachable()
        backoffs_s.append(measure_seconds_until_usable(health))
    assert backoffs_s == [0, 2, 4, 8, 16, 16]
    advance_time(health, FLAP_WINDOW_S)
    health.mark_down("refused")
    health.mark_reachable()
    assert health.is_usable


def test_stalled_replica_is_probed_then_hung_and_a_poll_does_not_restore_it():
    health = create_stable_health()
    advance_time(health, STALL_TIMEOUT_S / 2, in_flight=1)
    assert health.is_probe_due and health.is_usable
    advance_time(health, STALL_TIMEOUT_S / 2)  # Its client has disconnected.
    health.mark_reachable()
    assert (health.state, health.is_usable) == (State.HUNG, False)
    health.record_probe_result(ProbeResult.SUCCEEDED)
    assert health.state is State.UP


def test_replica_without_a_fallback_gets_the_maximum_stall_timeout():
    health = create_stable_health(has_fallback=False)
    advance_time(health, MAX_STALL_TIMEOUT_S - 1, in_flight=1)
    assert health.is_usable
    advance_time(health, 1, in_flight=1)
    assert not health.is_usable


def test_earlier_stalls_extend_the_stall_timeout():
    health = create_stable_health()
    for stall_s in 9, 15, 25:
        advance_time(health, stall_s, in_flight=1)
        assert health.state is State.UP
        health.record_progress()


def test_output_keeps_a_busy_replica_up():
    health = create_stable_health()
    for _ in range(100):
        health.has_new_output = True
        advance_time(health, 2, in_flight=50)
    assert health.state is State.UP and not health.is_probe_due


@pytest.mark.parametrize(("prompt_hashes", "expected"), [([7] * 9, State.UP), ([1, 2, 3], State.FAILING)])
def test_with_probes_declined_only_distinct_prompts_mark_it_failing(prompt_hashes, expected):
    health = create_stable_health()
    for prompt_hash in prompt_hashes:
        health.record_failure(prompt_hash)
    health.record_probe_result(ProbeResult.DECLINED)
    assert health.state is expected


def test_with_probes_declined_one_client_request_at_a_time_is_the_trial():
    health = create_stable_health()
    advance_time(health, STALL_TIMEOUT_S, in_flight=1)
    health.record_probe_result(ProbeResult.DECLINED)
    assert measure_seconds_until_usable(health) == 5
    health.record_request()
    assert not health.is_usable
    health.record_success()
    assert health.state is State.UP


OPERATIONS = [
    Health.mark_reachable,
    Health.record_restart,
    Health.record_request,
    Health.record_success,
    Health.record_busy_response,
    Health.record_progress,
    *(lambda health, prompt_hash=prompt_hash: health.record_failure(prompt_hash) for prompt_hash in range(3)),
    *(lambda health, result=result: health.record_probe_result(result) for result in ProbeResult),
    lambda health: health.mark_down("refused"),
    lambda health: advance_time(health, 6, in_flight=1),
]


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.sampled_from(OPERATIONS), max_size=25), st.booleans())
def test_working_replica_recovers_from_any_history(operations, accepts_probes):
    health = create_stable_health()
    for operation in operations:
        operation(health)
    for _ in range(int(3 * MAX_BACKOFF_S)):
        health.mark_reachable()
        if health.is_probe_due:
            health.record_probe_result(ProbeResult.SUCCEEDED if accepts_probes else ProbeResult.DECLINED)
        if health.is_usable:
            health.record_request()
            health.record_success()
        advance_time(health, 1)
    assert health.is_healthy
