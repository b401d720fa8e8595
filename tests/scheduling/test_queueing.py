import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prefix_router.protocol.api import Usage
from prefix_router.scheduling import queue
from prefix_router.scheduling.attempt import Outcome
from prefix_router.scheduling.errors import MaxHoldError, NoReplicaError, QueueFullError, SchedulingError
from prefix_router.scheduling.events import AttemptStarted
from prefix_router.scheduling.placement import LoadSnapshot
from prefix_router.scheduling.policies import POLICIES
from prefix_router.scheduling.slo import Slo
from tests.support.scheduler_harness import PART_BYTES, SchedulerHarness, assert_no_load, create_full_fleet


def get_queued_s(submission):
    return submission.attempt.started_at - submission.request.arrived_at


def test_no_request_is_queued_while_the_fleet_has_capacity():
    harness = SchedulerHarness(2, cache_parts=100)
    assert all(harness.send(index, "b", "c").replica for index in range(25))


@pytest.mark.parametrize("replica_count", [2, 40])
def test_queued_request_starts_on_the_first_replica_that_is_freed(replica_count):
    harness, running = create_full_fleet(replica_count)
    cold = harness.send("cold")
    harness.advance_clock(3)
    harness.finish(running[1])
    assert (cold.replica, get_queued_s(cold)) == (running[1].replica, pytest.approx(3))


def test_tenants_max_hold_overrides_the_schedulers():
    harness, _ = create_full_fleet(max_hold_s=10)
    submissions = [harness.send(seconds, tenant=str(seconds), max_hold_s=seconds) for seconds in (0, 2, 30)]
    harness.advance_clock(40)
    assert list(map(get_queued_s, submissions)) == pytest.approx([0, 2, 30], rel=0.02)


@pytest.mark.parametrize("max_hold_s", [0, 10])
def test_reject_returns_an_error_by_max_hold(max_hold_s):
    harness, _ = create_full_fleet(max_hold_s=max_hold_s)
    harness.scheduler.rejects_at_max_hold = True
    cold = harness.send("cold")
    harness.advance_clock(max_hold_s)
    assert (type(cold.error), harness.scheduler.queue_length) == (MaxHoldError, 0)


class CountingPolicy:
    def __init__(self, policy):
        self.policy, self.call_count = policy, 0

    def select(self, *arguments):
        self.call_count += 1
        return self.policy.select(*arguments)


def test_backlog_of_one_model_costs_another_no_policy_calls():
    harness, _ = create_full_fleet(1)
    registry = harness.registry
    registry.set_replicas({f"r{index}": 1.0 for index in range(49)})
    for name in registry.replicas:
        registry.set_models(name, frozenset({"busy" if name == "r0" else "idle"}))
    for index in range(500):
        harness.send(index, size=256, model="busy")
    counter = harness.scheduler.policy = CountingPolicy(harness.scheduler.policy)
    for index in range(20):
        submission = harness.send(index, model="idle")
        harness.record_first_token(submission)
        harness.finish(submission)
    assert (counter.call_count, harness.scheduler.queue_length) == (20, 500)


@pytest.mark.parametrize("is_warm", [False, True])
def test_requests_that_wait_for_their_turn_are_rarely_reconsidered(is_warm):
    harness, _ = create_full_fleet(1)
    if is_warm:
        harness.finish(harness.send(*range(8), pinned_replica="r0"), Outcome.SUCCEEDED)
    harness.send("urgent")
    for index in range(100):
        harness.send(*range(8), f"question {index}", priority=1, priority_class=1)
    counter = harness.scheduler.policy = CountingPolicy(harness.scheduler.policy)
    harness.advance_clock(40)
    assert harness.scheduler.queue_length == 101
    assert counter.call_count < 20 * 100


@pytest.mark.parametrize("max_hold_s", [0.25, 45])
def test_no_request_is_queued_longer_than_max_hold(max_hold_s):
    harness, _ = create_full_fleet(max_hold_s=max_hold_s)
    submissions = []
    for index in range(5):
        submissions.append(harness.send(f"cold{index}"))
        harness.advance_clock(max_hold_s / 7)
    harness.advance_clock(max_hold_s)
    assert all(0.9 * max_hold_s < get_queued_s(submission) <= max_hold_s for submission in submissions)


def test_max_hold_of_zero_disables_queueing():
    harness, _ = create_full_fleet(max_hold_s=0)
    assert harness.send("cold").replica


@pytest.mark.parametrize("policy", sorted(set(POLICIES) - {"prefix"}))
def test_other_policies_never_queue(policy):
    harness = SchedulerHarness(2, policy, cache_parts=4)
    assert all(harness.send(index, "b", "c").replica for index in range(10))


@pytest.mark.parametrize("replica_count", [2, 40])
def test_queued_request_is_dispatched_to_an_added_replica_immediately(replica_count):
    harness, _ = create_full_fleet(replica_count)
    cold = harness.send("cold")
    assert cold.replica is None
    harness.registry.set_replicas(dict.fromkeys([*harness.registry.replicas, "new"], 1.0))
    assert cold.replica.name == "new"


def test_queued_request_is_rejected_when_its_replicas_become_unhealthy():
    harness, _ = create_full_fleet(1)
    cold = harness.send("cold")
    harness.registry.set_state("r0", is_healthy=False, is_draining=False)
    assert isinstance(cold.error, NoReplicaError)


def drain_queue(harness, running, queued):
    """Finishes `running`, then each request once it starts. Returns indexes into `queued`, in start order."""
    indexes, order = {submission.request: index for index, submission in enumerate(queued)}, []
    harness.events.subscribe(AttemptStarted, lambda event: order.append(indexes[event.attempt.request]))
    harness.finish(running)
    for index in order:
        harness.finish(queued[index])
    return order


def test_dispatch_order_is_shortest_prefill_first_with_aging():
    harness, (running,) = create_full_fleet(1)
    oldest = harness.send("old", size=50_000)
    harness.advance_clock(20)
    queued = [oldest, harness.send("large", size=48_000), harness.send("small", size=40_000)]
    assert drain_queue(harness, running, queued) == [0, 2, 1]


def test_warm_request_is_dispatched_before_an_older_cold_one():
    harness, (running,) = create_full_fleet(1)
    queued = [harness.send("cold", size=2 * PART_BYTES), harness.send("r0", "next turn")]
    assert drain_queue(harness, running, queued) == [1, 0]


def test_priority_class_orders_across_tenants_and_priority_only_within_one():
    harness, (running,) = create_full_fleet(1)
    queued = [
        harness.send("last", size=1000, tenant="c", priority_class=1),
        harness.send("first", size=40_000, tenant="a", priority=5),
        harness.send("third", size=44_000, tenant="b", priority=0),
        harness.send("second", size=48_000, tenant="b", priority=-100),
    ]
    assert drain_queue(harness, running, queued) == [1, 3, 2, 0]


def test_urgent_request_is_not_queued_behind_a_less_urgent_class_in_the_engine():
    """The engine's own priority scheduler puts it first."""
    harness, _ = create_full_fleet(1)
    assert harness.send("urgent", priority=-1, priority_class=-1).replica


def test_queue_length_is_bounded_and_an_abort_frees_an_entry(monkeypatch):
    monkeypatch.setattr(queue, "MAX_QUEUED_REQUESTS", 3)
    harness, _ = create_full_fleet()
    queued = [harness.send(f"cold {index}") for index in range(3)]
    with pytest.raises(QueueFullError):
        harness.send("one more")
    harness.finish(queued[1], Outcome.CANCELLED)
    harness.send("one more")
    assert harness.scheduler.queue_length == 3


def test_one_tenant_cannot_exhaust_the_queue_byte_limit():
    harness, _ = create_full_fleet()
    body_bytes = queue.MAX_QUEUED_BYTES // 8
    with pytest.raises(QueueFullError):
        for index in range(9):
            harness.send(f"cold {index}", tenant="a", body_bytes=body_bytes)
    previous_length = harness.scheduler.queue_length
    harness.send("other", tenant="b", body_bytes=body_bytes)
    assert harness.scheduler.queue_length == previous_length + 1


def test_queue_byte_limit_counts_body_and_prompt(monkeypatch):
    monkeypatch.setattr(queue, "MAX_QUEUED_BYTES", 2 * (PART_BYTES + 100))
    harness, _ = create_full_fleet()
    queued = [harness.send(f"cold {index}", body_bytes=100) for index in range(2)]
    with pytest.raises(QueueFullError):
        harness.send("one more", body_bytes=100)
    harness.finish(queued[0], Outcome.CANCELLED)
    harness.send("one more", body_bytes=100)
    assert harness.scheduler.queue_length == 2


@pytest.mark.parametrize(
    "load", [LoadSnapshot(3, extra_active_bytes=100 * PART_BYTES), LoadSnapshot(3, prefill_backlog=1e7)]
)
def test_remote_load_counts_toward_admission_until_it_is_removed(load):
    harness = SchedulerHarness(1, cache_parts=20)
    harness.registry.set_remote_loads([{"r0": load}], harness.now)
    cold = harness.send("cold")
    assert cold.replica is None
    harness.registry.set_remote_loads([], harness.now)
    assert cold.replica


send_operations = st.tuples(
    st.just("send"),
    st.text("abc", min_size=1, max_size=6),
    st.sampled_from(["", "t"]),
    st.sampled_from([None, "m"]),
)
other_operations = st.tuples(
    st.sampled_from(["token", "succeed", "fail", "wait", "down", "up", "restart", "resize"]),
    st.integers(0, 9),
)


@settings(derandomize=True, deadline=None, max_examples=120)
@given(
    st.sampled_from(sorted(POLICIES)),
    st.lists(send_operations | send_operations | other_operations, min_size=10, max_size=60),
)
def test_scheduler_is_work_conserving_and_leaks_no_load_for_any_order_of_operations(policy, operations):
    harness = SchedulerHarness(3, policy, cache_parts=8, max_hold_s=5)
    registry, unfinished = harness.registry, []
    registry.set_models("r0", frozenset({"other"}))
    all_replicas = set(registry.replicas.values())  # Including those that are later removed.
    for operation in operations:
        match operation:
            case "send", parts, tenant, model:
                try:
                    submission = harness.send(
                        *parts, tenant=tenant, model=model, priority=len(parts) % 2, slo=Slo(0.5)
                    )
                except SchedulingError:
                    continue
                unfinished.append(submission)
            case "wait", seconds:
                harness.advance_clock(seconds)
            case "resize", count:
                registry.set_replicas({f"r{index}": 1.0 for index in range(1 + count % 4)})
                all_replicas |= set(registry.replicas.values())
            case (("down" | "up" | "restart") as kind, index):
                name = list(registry.replicas)[index % len(registry.replicas)]
                if kind == "restart":
                    registry.reset_cache(name)
                else:
                    registry.set_state(name, is_healthy=kind == "up", is_draining=False)
            case "token", index if unfinished:
                submission = unfinished[index % len(unfinished)]
                if submission.attempt and submission.attempt.first_token_at is None:
                    harness.record_first_token(submission)
            case kind, index if unfinished:
                submission = unfinished.pop(index % len(unfinished))
                usage = Usage(submission.request.prompt_bytes // 4 + 1, 0, 10)
                harness.finish(submission, Outcome.SUCCEEDED if kind == "succeed" else Outcome.FAILED, usage)
        unfinished = [submission for submission in unfinished if not submission.error]
        queued = [submission.request for submission in unfinished if not submission.attempt]
        idle = [r for r in registry.replicas.values() if r.is_schedulable and not r.load.in_flight]
        assert len(queued) == harness.scheduler.queue_length
        assert all(harness.now - request.arrived_at <= 5 for request in queued)
        # A request may wait for a replica that has its prefix, but not past its SLO while another is idle.
        late = [request for request in queued if harness.now - request.arrived_at > request.slo.ttft_s]
        assert not any(replica.serves_model(request.prompt.model) for replica in idle for request in late)
    for submission in unfinished:
        harness.finish(submission, Outcome.CANCELLED)
    assert harness.scheduler.queue_length == 0
    for replica in all_replicas:
        assert_no_load(replica, harness.now)
