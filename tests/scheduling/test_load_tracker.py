"""What counts as a replica's load."""

from itertools import permutations

import pytest

from prefix_router.protocol.api import Api, Usage
from prefix_router.protocol.engine_metrics import EngineMetrics
from prefix_router.protocol.prompt import Prompt, parse_prompt
from prefix_router.scheduling.attempt import Outcome
from tests.support.scheduler_harness import SchedulerHarness

TEXT = b"word " * 1000


def scrape_twice(harness, name, **fields):
    """One scrape can overtake a response, so unrouted load may need a second."""
    for _ in range(2):
        harness.now += 1
        harness.registry.set_metrics(name, EngineMetrics(**fields), harness.now)


@pytest.mark.parametrize(
    "body",
    [
        b'{"prompt": "%s", "n": 8}' % TEXT,
        b'{"prompt": [%s]}' % b",".join([b'"%d %s"' % (index, TEXT) for index in range(8)]),
        b'{"prompt": ["a %s", "b %s"], "n": 4}' % (TEXT, TEXT),
    ],
    ids=["n", "batch", "both"],
)
def test_every_sequence_of_a_request_counts_as_load(body):
    harness = SchedulerHarness(2)
    large = harness.submit(parse_prompt(Api.COMPLETIONS, body))
    load = large.replica.load
    assert (load.in_flight, load.total_in_flight) == (1, 8)
    assert load.context_bytes == pytest.approx(8 * len(TEXT), rel=0.05)
    harness.advance_clock(1)
    assert all(harness.start_stream(index).replica is not large.replica for index in range(3))
    harness.finish(large)
    assert (load.total_in_flight, load.context_bytes) == (0, 0)


def test_follow_up_to_a_stored_response_counts_its_input_and_its_history():
    harness = SchedulerHarness(1)
    prompt, history_bytes = Prompt(previous_response_id="resp_1", follow_up_bytes=2000), 40_000
    for _ in range(30):
        harness.finish(harness.submit(prompt, pinned_replica="r0"), usage=Usage(42_000 // 4, None, 10))
    replica = harness.submit(prompt, pinned_replica="r0").replica
    assert replica.active_bytes == replica.load.context_bytes == pytest.approx(42_000, rel=0.01)
    expected_prefill_s = replica.cost_model.predict_prefill_s(42_000, history_bytes)
    assert replica.load.get_queued_prefill_s(harness.now) == pytest.approx(expected_prefill_s, rel=0.01)


def test_background_job_counts_as_load_until_the_engine_ends_it():
    harness = SchedulerHarness(1)
    job = harness.submit(parse_prompt(Api.RESPONSES, b'{"input": "%s", "background": true}' % TEXT))
    harness.finish(job)
    load = job.replica.load
    assert (load.in_flight, load.total_in_flight) == (0, 1)
    for _ in range(3):
        harness.now += 1
        harness.registry.set_metrics("r0", EngineMetrics(running=1), harness.now)
        assert load.total_in_flight == 1
    scrape_twice(harness, "r0", running=0)
    assert (load.total_in_flight, load.context_bytes) == (0, 0)


def test_unrouted_engine_load_is_avoided_until_it_ends():
    harness = SchedulerHarness(2)
    replica = harness.registry.replicas["r0"]
    scrape_twice(harness, "r0", running=30, kv_usage=0.5)
    assert replica.active_bytes == pytest.approx(replica.cache.gpu.capacity_bytes / 2, abs=1)
    assert {harness.start_stream(index).replica.name for index in range(8)} == {"r1"}
    scrape_twice(harness, "r0", running=0, kv_usage=0)
    assert (replica.active_bytes, harness.send("next").replica) == (0, replica)


@pytest.mark.parametrize("order", list(permutations(range(3))), ids=str)
def test_first_tokens_of_one_step_leave_no_queued_prefill_in_any_order(order):
    harness = SchedulerHarness(1)
    submissions = [harness.send(index) for index in range(3)]
    harness.now += 0.01
    for index in order:
        harness.record_first_token(submissions[index])
    assert submissions[0].replica.load.get_queued_prefill_s(harness.now) == 0


def test_prompts_rejected_during_a_prefill_are_not_queued_after_it():
    harness = SchedulerHarness(1, max_hold_s=0)
    accepted = harness.send("accepted")
    for index in range(10):
        harness.finish(harness.send(index, size=100_000), Outcome.REJECTED)
    harness.record_first_token(accepted)
    assert accepted.replica.load.get_queued_prefill_s(harness.now) == 0
