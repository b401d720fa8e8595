"""A Scheduler on a clock that the test advances."""

import random
from dataclasses import dataclass

from prefix_router.protocol.block_hashes import BlockHashes
from prefix_router.protocol.engine_metrics import EngineMetrics
from prefix_router.protocol.prompt import Prompt
from prefix_router.scheduling.attempt import Attempt, Outcome
from prefix_router.scheduling.errors import SchedulingError
from prefix_router.scheduling.events import EventBus, ScheduleRequested
from prefix_router.scheduling.policies import POLICIES
from prefix_router.scheduling.request import Request, hash_conversation
from prefix_router.scheduling.scheduler import Scheduler

PART_BYTES = 4096


def generate_text(*parts, size=PART_BYTES):
    """`size` seeded random bytes for each part, so that equal leading parts give a shared prefix."""
    return b"".join(random.Random(str(part)).randbytes(size) for part in parts)


@dataclass(eq=False)
class Submission:
    """A request, and what the scheduler has decided for it so far."""

    request: Request
    attempt: Attempt | None = None
    error: SchedulingError | None = None

    @property
    def replica(self):
        return self.attempt and self.attempt.replica


class SchedulerHarness:
    def __init__(self, replicas=4, policy="prefix", cache_parts=1000, max_hold_s=45.0):
        self.now, self.next_schedule_at, self.events = 0.0, None, EventBus()
        self.scheduler = Scheduler(POLICIES[policy](), max_hold_s, self.events)
        self.registry = self.scheduler.registry
        self._queued = {}
        self.events.subscribe(ScheduleRequested, lambda event: self.schedule())
        weights = replicas if isinstance(replicas, dict) else {f"r{index}": 1.0 for index in range(replicas)}
        self.registry.set_replicas(weights)
        for name in weights:
            self.registry.set_metrics(name, EngineMetrics(cache_tokens=cache_parts * PART_BYTES // 4), 0.0)

    def submit(self, prompt, previous=None, conversation_id=None, **request_fields):
        key = conversation_id and hash_conversation(request_fields.get("tenant", ""), conversation_id)
        request = Request(prompt, self.now, conversation_key=key, **request_fields)
        submission = Submission(request, self.scheduler.add_request(request, self.now, previous))
        if submission.attempt is None:
            self._queued[request] = submission
            self.schedule()
        return submission

    def send(self, *parts, size=PART_BYTES, model=None, stream=True, **fields):
        return self.submit(
            Prompt(model, BlockHashes(generate_text(*parts, size=size)), stream=stream), **fields
        )

    def start_stream(self, *parts, **fields):
        """Sends a request and advances the clock to its first token."""
        submission = self.send(*parts, **fields)
        self.now += 0.02 + submission.attempt.reservation.prefill_s
        self.record_first_token(submission)
        return submission

    def complete_request(self, *parts, **fields):
        submission = self.start_stream(*parts, **fields)
        self.finish(submission)
        return submission

    def record_first_token(self, submission):
        self.scheduler.record_first_token(submission.attempt, self.now)
        if self._queued:
            self.schedule()

    def finish(self, submission, outcome=Outcome.SUCCEEDED, usage=None, response_bytes=0, output_tokens=0):
        """Finishes its attempt, or aborts it if it is still queued."""
        if self._queued.pop(submission.request, None):
            self.scheduler.abort_request(submission.request)
        else:
            self.scheduler.finish_attempt(
                submission.attempt, outcome, self.now, usage, response_bytes, output_tokens
            )
            if self._queued:
                self.schedule()

    def schedule(self):
        output = self.scheduler.schedule(self.now)
        for attempt in output.attempts:
            self._queued.pop(attempt.request).attempt = attempt
        for request, error in output.rejections:
            self._queued.pop(request).error = error
        self.next_schedule_at = output.next_schedule_at

    def advance_clock(self, seconds):
        end = self.now + seconds
        while self.next_schedule_at is not None and self.next_schedule_at <= end:
            self.now = max(self.now, self.next_schedule_at)
            self.schedule()
        self.now = end


def create_full_fleet(replica_count=2, **options):
    """A harness and its running requests: one on each replica, whose prefill is predicted to take minutes."""
    harness, running = SchedulerHarness(replica_count, **options), []
    for name, replica in harness.registry.replicas.items():
        replica.cost_model.latency_factor = 10_000
        running.append(harness.send(name, pinned_replica=name))
        replica.cost_model.reset_latency_factor()
    return harness, running


def assert_no_load(replica, now):
    load, gpu = replica.load, replica.cache.gpu
    assert (load.in_flight, load.local_sequences, load.total_in_flight) == (0, 0, 0)
    assert (load.context_bytes, load.unindexed_bytes, load.on_time, load.classes) == (0, 0, {}, {})
    assert max(load.get_queued_prefill_s(now), load.get_queued_prefill_s(now + 1)) < 1e-9
    assert load.read_counters(now).byte_seconds == load.read_counters(now + 1).byte_seconds
    assert (gpu.active_bytes, gpu.sum_active_prompt_bytes(), gpu.list_local_last_hashes()) == (0, 0, [])
    assert replica.bypass_detector.unindexed_requests == 0
