"""The scheduler's contracts: immutable requests, released reservations, and the output of `schedule`."""

import random
from collections import Counter

import pytest

from prefix_router.protocol.api import Usage
from prefix_router.protocol.block_hashes import BlockHashes
from prefix_router.protocol.engine_metrics import EngineMetrics
from prefix_router.protocol.prompt import Prompt
from prefix_router.scheduling.attempt import Outcome
from prefix_router.scheduling.errors import NoReplicaError, SchedulingError
from prefix_router.scheduling.events import EventBus
from prefix_router.scheduling.placement import LoadSnapshot
from prefix_router.scheduling.policies import POLICIES
from prefix_router.scheduling.request import Request
from prefix_router.scheduling.scheduler import MIN_POLL_INTERVAL_S, Scheduler
from prefix_router.scheduling.slo import Slo
from tests.support.scheduler_harness import PART_BYTES, assert_no_load, create_full_fleet, generate_text

MAX_HOLD_S = 5.0
CACHE_PARTS = 12


@pytest.mark.parametrize("field", Request.__struct_fields__)
def test_request_is_immutable(field):
    request = Request(Prompt())
    with pytest.raises(AttributeError, match="immutable"):
        setattr(request, field, getattr(request, field))


def test_requests_with_equal_fields_are_queued_separately():
    harness, _ = create_full_fleet()
    prompt = Prompt(blocks=BlockHashes(generate_text("cold")))
    for _ in range(2):
        harness.submit(prompt, id="duplicate")
    assert harness.scheduler.queue_length == 2


def test_retry_is_never_queued_and_excludes_attempted_replicas():
    harness, _ = create_full_fleet()
    submission = harness.send("cold")
    harness.advance_clock(harness.scheduler.max_hold_s)
    scheduler, request, first = harness.scheduler, submission.request, submission.attempt
    scheduler.finish_attempt(first, Outcome.UNDELIVERED, harness.now)
    second = scheduler.add_request(request, harness.now, previous=first)
    assert (second.request, second.previous) == (request, first)
    assert sorted(second.list_attempted_replicas()) == ["r0", "r1"]
    scheduler.finish_attempt(second, Outcome.UNDELIVERED, harness.now)
    with pytest.raises(NoReplicaError):
        scheduler.add_request(request, harness.now, previous=second)


class RandomDriver:
    """Calls a Scheduler in a seeded random order. Unlike the proxy, it also delays calls to `schedule`."""

    def __init__(self, policy, seed):
        self.rng, self.now = random.Random(seed), 0.0
        self.scheduler = Scheduler(POLICIES[policy](), MAX_HOLD_S, EventBus())
        self.registry = self.scheduler.registry
        self.registry.set_replicas({f"r{index}": 1.0 for index in range(3)})
        for name in self.registry.replicas:
            self.registry.set_metrics(name, EngineMetrics(cache_tokens=CACHE_PARTS * PART_BYTES // 4), 0.0)
        self.queued, self.running = [], []
        self.enqueued, self.aborted = set(), set()
        self.returned = Counter()  # How often `schedule` returned each request, as an attempt or a rejection.

    def run_operations(self, operation_count):
        weights = {
            self.add_request: 8,
            self.record_first_token: 3,
            self.abort_request: 1,
            self.finish_attempt: 5,
            self.schedule: 4,
            self.set_replica_health: 0.5,
            self.set_remote_load: 0.5,
            self.scrape_replica: 0.5,
            self.follow_timers: 0.5,
        }
        for operation in self.rng.choices(list(weights), list(weights.values()), k=operation_count):
            self.now += self.rng.choice([0, 0, 0.01, 0.3])
            operation()
            assert self.scheduler.queue_length == len(self.queued)

    def drain(self):
        self.now += MAX_HOLD_S
        self.schedule()
        while self.running:
            self.finish_attempt()
        self.registry.set_remote_loads([], self.now)
        for name in self.registry.replicas:
            self.registry.set_metrics(name, EngineMetrics(running=0), self.now)

    def add_request(self):
        rng = self.rng
        # No prompt text, shared prefixes of several lengths, and a prompt too long to be indexed.
        parts = rng.choices("abcdef", k=rng.choice([0, 1, 2, 3, 4, 6, 2 * CACHE_PARTS]))
        blocks = BlockHashes(generate_text(*parts, size=rng.choice([PART_BYTES, 3000]))) if parts else None
        sample_count = rng.choice([1, 1, 4])
        prompt = Prompt(
            rng.choice([None, "m"]),
            blocks,
            previous_response_id=None if blocks else rng.choice([None, "resp_1"]),
            stream=rng.random() < 0.7,
            sequence_count=sample_count,
            is_background=rng.random() < 0.05,
            follow_up_bytes=1000,
            samples_per_prompt=sample_count,
        )
        request = Request(
            prompt,
            self.now,
            tenant=rng.choice(["", "a", "b"]),
            priority=rng.randrange(2),
            conversation_key=rng.choice([None, None, 1, 2]),
            pinned_replica="r0" if rng.random() < 0.05 else None,
            slo=rng.choice([Slo(), Slo(0.5, 0.01), Slo(0.001, 0.001), Slo(600, 1)]),
            priority_class=rng.choice([0, 0, 0, 1]),
            weight=rng.choice([1.0, 2.0]),
            max_hold_s=rng.choice([None, None, 0, 1.0]),
        )
        self._submit_request(request, None)

    def record_first_token(self):
        if waiting := [a for a in self.running if a.request.prompt.stream and a.first_token_at is None]:
            self.scheduler.record_first_token(self.rng.choice(waiting), self.now)

    def abort_request(self):
        if self.queued:
            request = self.queued.pop(self.rng.randrange(len(self.queued)))
            self.scheduler.abort_request(request)
            self.aborted.add(request)

    def finish_attempt(self):
        if not self.running:
            return
        rng = self.rng
        attempt, outcome = self.running.pop(rng.randrange(len(self.running))), rng.choice(list(Outcome))
        usage = rng.choice([None, Usage(attempt.request.prompt_bytes // 4 + 1, 0, 50)])
        self.scheduler.finish_attempt(attempt, outcome, self.now, usage, rng.choice([0, 150]))
        if outcome in (Outcome.REJECTED, Outcome.UNDELIVERED) and rng.random() < 0.7:
            self._submit_request(attempt.request, attempt)

    def schedule(self):
        output = self.scheduler.schedule(self.now)
        self.running += output.attempts
        requests = [attempt.request for attempt in output.attempts]
        requests += [request for request, _ in output.rejections]
        self.returned.update(requests)
        self.queued = [request for request in self.queued if request not in requests]
        for request in self.queued:
            max_hold_s = MAX_HOLD_S if request.max_hold_s is None else request.max_hold_s
            assert self.now < output.next_schedule_at <= request.arrived_at + max_hold_s
        return output.next_schedule_at

    def follow_timers(self):
        """Calls `schedule` exactly when it asks to be called, for one second."""
        end, call_count = self.now + 1, 0
        max_call_count = 2 / MIN_POLL_INTERVAL_S + 20 * len(self.queued)  # Each of two models is polled.
        while (when := self.schedule()) is not None and when < end:
            self.now, call_count = when, call_count + 1
            assert call_count <= max_call_count

    def set_remote_load(self):
        load = LoadSnapshot(self.rng.randrange(1, 4), PART_BYTES, self.rng.choice([0, 1e3, 1e6]))
        self.registry.set_remote_loads([{self.rng.choice(list(self.registry.replicas)): load}], self.now)

    def scrape_replica(self):
        metrics = EngineMetrics(running=self.rng.randrange(20), kv_usage=self.rng.random())
        self.registry.set_metrics(self.rng.choice(list(self.registry.replicas)), metrics, self.now)

    def set_replica_health(self):
        """Makes all replicas unhealthy at times, so that `schedule` rejects the queued requests."""
        is_healthy = self.rng.random() < 0.8
        for name in self.registry.replicas:
            self.registry.set_state(name, is_healthy=is_healthy, is_draining=False)

    def _submit_request(self, request, previous):
        try:
            attempt = self.scheduler.add_request(request, self.now, previous)
        except SchedulingError:
            return
        if attempt:
            self.running.append(attempt)
        else:
            assert previous is None
            self.queued.append(request)
            self.enqueued.add(request)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("policy", POLICIES)
def test_every_reservation_is_released_after_any_order_of_calls(policy, seed):
    driver = RandomDriver(policy, seed)
    driver.run_operations(400)
    driver.drain()
    assert driver.scheduler.queue_length == 0
    assert driver.registry.snapshot_load(driver.now) == {}
    for replica in driver.registry.replicas.values():
        assert_no_load(replica, driver.now)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("rejects_at_max_hold", [False, True])
def test_schedule_returns_each_queued_request_exactly_once_unless_it_is_aborted(rejects_at_max_hold, seed):
    driver = RandomDriver("prefix", seed)
    driver.scheduler.rejects_at_max_hold = rejects_at_max_hold
    driver.run_operations(400)
    driver.drain()
    assert driver.aborted and driver.returned
    assert driver.returned == Counter(driver.enqueued - driver.aborted)
