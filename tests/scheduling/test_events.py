"""The events that the scheduler and the registry publish."""

import pytest

from prefix_router.protocol.prompt import Prompt
from prefix_router.scheduling.attempt import Outcome
from prefix_router.scheduling.errors import NoReplicaError
from prefix_router.scheduling.events import (
    AttemptStarted,
    Event,
    LoadChanged,
    PlacementRecorded,
    RemoteLoadChanged,
    RemotePlacementApplied,
    ReplicasChanged,
    ScheduleRequested,
)
from prefix_router.scheduling.placement import PlacementRecord
from tests.support.scheduler_harness import SchedulerHarness, create_full_fleet


class EventLog:
    def __init__(self, bus):
        self._events = []
        for event_type in Event.__subclasses__():
            bus.subscribe(event_type, self._events.append)

    def pop_all(self):
        events = self._events[:]
        self._events.clear()
        return events


def build_start_events(submission):
    request, blocks = submission.request, submission.request.prompt.blocks
    record = PlacementRecord(submission.replica.name, blocks.hashes, blocks.size, request.conversation_key)
    return [AttemptStarted(submission.attempt), PlacementRecorded(record), LoadChanged()]


def test_attempt_publishes_its_start_its_placement_and_each_load_change():
    harness = SchedulerHarness()
    log = EventLog(harness.events)
    submission = harness.send("a", conversation_id="id")
    assert log.pop_all() == build_start_events(submission)
    harness.record_first_token(submission)
    assert log.pop_all() == [LoadChanged()]
    harness.finish(submission)
    assert log.pop_all() == [LoadChanged()]


def test_request_without_prompt_text_or_conversation_publishes_no_placement():
    harness = SchedulerHarness()
    log = EventLog(harness.events)
    submission = harness.submit(Prompt())
    assert log.pop_all() == [AttemptStarted(submission.attempt), LoadChanged()]


@pytest.mark.parametrize("stream", [True, False])
def test_large_placement_is_published_once_when_the_replica_accepts_it(stream):
    harness = SchedulerHarness(1, cache_parts=10)
    log = EventLog(harness.events)
    submission = harness.send("a", "b", "c", stream=stream)
    started, placed, load_changed = build_start_events(submission)
    assert log.pop_all() == [started, load_changed]
    if stream:
        harness.record_first_token(submission)
        assert log.pop_all() == [placed, load_changed]
    harness.finish(submission)
    assert log.pop_all() == ([load_changed] if stream else [placed, load_changed])


def test_queued_request_publishes_only_load_changes_until_it_is_dispatched():
    harness, (running,) = create_full_fleet(1)
    log = EventLog(harness.events)
    aborted, dispatched = harness.send("aborted"), harness.send("dispatched")
    assert log.pop_all() == [LoadChanged()] * 2
    harness.finish(aborted, Outcome.CANCELLED)
    assert log.pop_all() == [LoadChanged()]
    harness.finish(running)
    assert log.pop_all() == [LoadChanged(), *build_start_events(dispatched)]


def test_unschedulable_request_publishes_nothing():
    harness = SchedulerHarness(0)
    log = EventLog(harness.events)
    with pytest.raises(NoReplicaError):
        harness.send("a")
    assert log.pop_all() == []


def test_remote_placement_is_not_republished_and_is_ignored_for_an_unknown_replica():
    harness = SchedulerHarness()
    log = EventLog(harness.events)
    known, unknown = (PlacementRecord(name, [1, 2], 512, None) for name in ("r0", "unknown"))
    for record in known, unknown:
        harness.scheduler.apply_remote_placement(record, 0, harness.now)
    assert log.pop_all() == [RemotePlacementApplied(known)]


@pytest.mark.parametrize(
    "update_registry",
    [
        lambda registry: registry.set_state("r0", is_healthy=True, is_draining=True),
        lambda registry: registry.set_models("r0", frozenset({"m"})),
        lambda registry: registry.set_isolated_routes("r0", frozenset({"/v1/completions"})),
    ],
    ids=["state", "models", "isolated routes"],
)
def test_replicas_changed_is_published_only_if_the_value_changes(update_registry):
    harness = SchedulerHarness()
    log = EventLog(harness.events)
    for _ in range(2):
        update_registry(harness.registry)
    assert log.pop_all() == [ReplicasChanged()]


@pytest.mark.parametrize("is_queued", [False, True])
@pytest.mark.parametrize(
    ("update_registry", "event"),
    [
        (lambda registry: registry.set_replicas({"r0": 2.0}), ReplicasChanged()),
        (lambda registry: registry.set_remote_loads([], 0.0), RemoteLoadChanged()),
    ],
    ids=["replicas", "remote load"],
)
def test_schedule_is_requested_only_while_a_request_is_queued(update_registry, event, is_queued):
    harness, _ = create_full_fleet(1)
    if is_queued:
        harness.send("cold")
    log = EventLog(harness.events)
    update_registry(harness.registry)
    events = log.pop_all()
    assert (events.count(event), events.count(ScheduleRequested())) == (1, int(is_queued))
