"""A Scheduler in front of modelled engines, in virtual time, with clients that each test defines."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from random import Random

from prefix_router.protocol.api import Usage
from prefix_router.protocol.block_hashes import BlockHashes
from prefix_router.protocol.prompt import Prompt
from prefix_router.scheduling.attempt import Attempt, Outcome
from prefix_router.scheduling.errors import SchedulingError
from prefix_router.scheduling.events import EventBus, ScheduleRequested
from prefix_router.scheduling.policies import POLICIES
from prefix_router.scheduling.request import Request
from prefix_router.scheduling.scheduler import Scheduler
from prefix_router.simulation.clock import ClockedEngine, Timer, VirtualClock
from prefix_router.simulation.engine import Engine, Sequence
from prefix_router.simulation.profile import EngineProfile

BLOCK_TOKENS = 250
BYTES_PER_TOKEN = 4
DEFAULT_PROFILE = EngineProfile()


@dataclass(eq=False)
class Result:
    request: Request
    sequence: Sequence
    on_end: object = None
    attempt: Attempt | None = None
    error: SchedulingError | None = None
    ttft_s: float | None = None
    ended_at: float | None = None

    @property
    def latency_s(self):
        return self.ended_at - self.request.arrived_at

    @property
    def is_on_time(self):
        if self.error or self.ended_at is None:
            return False
        return self.request.slo.is_met(self.ttft_s, self.latency_s - self.ttft_s, self.sequence.output_tokens)


class SimulatedFleet:
    def __init__(self, replica_count=2, profile=DEFAULT_PROFILE, policy="prefix", max_hold_s=45.0):
        self.clock, self.rng, events = VirtualClock(), Random(0), EventBus()
        self.scheduler = Scheduler(POLICIES[policy](), max_hold_s, events)
        self.profile, self.engines, self.results = replace(profile, block_tokens=BLOCK_TOKENS), {}, []
        self.max_engine_waiting = 0
        self._queued, self._running, self._block_ids = {}, {}, count()
        self._timer = Timer(self.clock, self._schedule)
        events.subscribe(ScheduleRequested, lambda event: self._schedule())
        self.add_replicas(replica_count)
        self._scrape_metrics()

    def add_replicas(self, replica_count):
        for _ in range(replica_count):
            self.engines[f"r{len(self.engines)}"] = ClockedEngine(
                Engine(self.profile), self.clock, self._on_step
            )
        self.scheduler.registry.set_replicas(dict.fromkeys(self.engines, 1.0))

    def create_blocks(self, token_count):
        return [next(self._block_ids) for _ in range(token_count // BLOCK_TOKENS)]

    def send(self, block_ids, output_tokens=100, stream=True, on_end=None, **request_fields):
        text = b"".join(
            [b"%10d" % block_id * (BLOCK_TOKENS * BYTES_PER_TOKEN // 10) for block_id in block_ids]
        )
        request = Request(Prompt(blocks=BlockHashes(text), stream=stream), self.clock.now, **request_fields)
        result = Result(request, Sequence(block_ids, len(block_ids) * BLOCK_TOKENS, output_tokens), on_end)
        self.results.append(result)
        if attempt := self.scheduler.add_request(request, self.clock.now):
            self._start_attempt(result, attempt)
        else:
            self._queued[request] = result
            self._schedule()
        return result

    def send_cold(self, prompt_tokens, output_tokens=100, **fields):
        return self.send(self.create_blocks(prompt_tokens), output_tokens, **fields)

    def start_arrivals(self, requests_per_s, duration_s, send):
        """Calls `send` at Poisson times. Returns a list that collects what it returns."""
        results, when, end = [], self.clock.now, self.clock.now + duration_s
        while (when := when + self.rng.expovariate(requests_per_s)) < end:
            self.clock.call_at(when, lambda: results.append(send()))
        return results

    def start_clients(self, client_count, *arguments, **fields):
        """Each client sends its next cold prompt when its previous response ends."""
        for _ in range(client_count):
            self.send_cold(*arguments, on_end=partial(self.start_clients, 1, *arguments, **fields), **fields)

    def run_for(self, seconds):
        self.clock.run_until(self.clock.now + seconds)

    def _schedule(self):
        output = self.scheduler.schedule(self.clock.now)
        for attempt in output.attempts:
            self.clock.call_at(0, partial(self._start_attempt, self._queued.pop(attempt.request), attempt))
        for request, error in output.rejections:
            result = self._queued.pop(request)
            result.error, result.ended_at = error, self.clock.now
        if output.next_schedule_at is not None:
            self._timer.set_deadline(output.next_schedule_at)

    def _start_attempt(self, result, attempt):
        result.attempt, self._running[result.sequence] = attempt, result
        self.engines[attempt.replica.name].add_sequence(result.sequence)

    def _scrape_metrics(self):
        for name, engine in self.engines.items():
            metrics = engine.get_metrics()
            self.max_engine_waiting = max(self.max_engine_waiting, metrics.waiting)
            self.scheduler.registry.set_metrics(name, metrics, self.clock.now)
        self.clock.call_at(self.clock.now + max(1.0, 1 / self.profile.speed), self._scrape_metrics)

    def _on_step(self, step):
        now = self.clock.now
        for result in map(self._running.get, step.started):
            result.ttft_s = now - result.request.arrived_at
            if result.request.prompt.stream:
                self.scheduler.record_first_token(result.attempt, now)
        for sequence in step.finished:
            result = self._running.pop(sequence)
            result.ended_at = now
            usage = Usage(sequence.prompt_tokens, sequence.cached_tokens, sequence.output_tokens)
            self.scheduler.finish_attempt(result.attempt, Outcome.SUCCEEDED, now, usage)
            if result.on_end:
                self.clock.call_at(0, result.on_end)
        if self._queued and (step.started or step.finished):
            self._schedule()


def compute_attainment(results):
    return sum(result.is_on_time for result in results) / len(results)
