"""Replays a workload through the router's Scheduler, in virtual time, in front of modelled engines."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from random import Random

from prefix_router.protocol.api import Usage
from prefix_router.protocol.block_hashes import BlockHashes
from prefix_router.protocol.prompt import Prompt
from prefix_router.scheduling.attempt import Attempt, Outcome
from prefix_router.scheduling.errors import SchedulingError
from prefix_router.scheduling.events import AttemptStarted, EventBus
from prefix_router.scheduling.policies import POLICIES
from prefix_router.scheduling.policy import Policy
from prefix_router.scheduling.request import Request
from prefix_router.scheduling.scheduler import Scheduler
from prefix_router.scheduling.slo import DEFAULT_SLO, Slo
from prefix_router.simulation.baselines import BASELINE_POLICIES, BaselinePolicy
from prefix_router.simulation.clock import ClockedEngine, Timer, VirtualClock
from prefix_router.simulation.engine import Engine, Sequence, Step
from prefix_router.simulation.profile import EngineProfile
from prefix_router.simulation.scoring import RequestResult, Score, compute_score
from prefix_router.simulation.workload import BYTES_PER_TOKEN, MAX_DURATION_FACTOR, Workload, WorkloadRequest

ALL_POLICIES: dict[str, Callable[[], Policy]] = {**POLICIES, **BASELINE_POLICIES}

# The approximate size of one vLLM stream event.
EVENT_BYTES = 230
RESPONSE_ENVELOPE_BYTES = 600

RETRY_AFTER_S = 1.0
DEFAULT_MAX_HOLD_S = 45.0  # As in Config, which is slow to import.


@dataclass(frozen=True)
class RouterVisibility:
    """What the router can observe."""

    is_streamed: bool = True
    has_usage: bool = False
    has_metrics: bool = True
    scrape_interval_s: float = 1.0


@dataclass(frozen=True)
class SimulationResult:
    score: Score
    records: list[RequestResult]
    preemptions: int
    scheduler: Scheduler


def run_simulation(
    workload: Workload,
    policy: str | Policy,
    profiles: list[EngineProfile],
    max_hold_s: float = DEFAULT_MAX_HOLD_S,
    seed: int = 0,
    visibility: RouterVisibility | None = None,
    time_scale: float = 1.0,
    on_progress: Callable[[float], None] | None = None,
    slo: Slo = DEFAULT_SLO,
) -> SimulationResult:
    """`time_scale` runs the workload's clock, and so its deadlines, that much faster than the router's.

    `slo` and the result are on the workload's clock; `profiles`, `max_hold_s` and scrapes on the router's.
    """
    policy = ALL_POLICIES[policy]() if isinstance(policy, str) else policy
    simulation = Simulation(
        workload, policy, profiles, max_hold_s, visibility or RouterVisibility(), time_scale, slo
    )
    engines = {name: replica.engine for name, replica in simulation.replicas.items()}
    if isinstance(policy, BaselinePolicy):
        policy.engines, policy.random = engines, Random(seed)
    simulation.run(on_progress or (lambda share: None))
    preemptions = sum(engine.preemptions for engine in engines.values())
    return SimulationResult(
        compute_score(workload, simulation.records, slo),
        simulation.records,
        preemptions,
        simulation.scheduler,
    )


@dataclass(slots=True)
class _ClientRequest:
    record: RequestResult
    user: Iterator[WorkloadRequest]  # The client's further requests.


class Simulation:
    def __init__(
        self,
        workload: Workload,
        policy: Policy,
        profiles: list[EngineProfile],
        max_hold_s: float,
        visibility: RouterVisibility,
        time_scale: float,
        slo: Slo = DEFAULT_SLO,
    ) -> None:
        self.workload, self.visibility, self.time_scale = workload, visibility, time_scale
        self.slo = Slo(slo.ttft_s / time_scale, slo.tpot_s / time_scale)
        self.clock, self.events = VirtualClock(), EventBus()
        self._baseline = baseline = policy if isinstance(policy, BaselinePolicy) else None
        if baseline:
            self.events.subscribe(AttemptStarted, lambda event: baseline.record_attempt(event.attempt))
        self.scheduler = Scheduler(policy, 0 if baseline else max_hold_s, self.events)
        self.replicas = {
            f"r{index:02}": ClockedEngine(
                Engine(replace(profile, block_tokens=workload.block_tokens)), self.clock, self._on_step
            )
            for index, profile in enumerate(profiles)
        }
        self.scheduler.registry.set_replicas(dict.fromkeys(self.replicas, 1.0))
        self.records: list[RequestResult] = []
        self._schedule_timer = Timer(self.clock, self.schedule)
        self._queued: dict[Request, _ClientRequest] = {}
        self._running: dict[Sequence, tuple[_ClientRequest, Attempt]] = {}
        self._unfinished_count = 0  # Of the requests sent before the end of the run.

    def run(self, on_progress: Callable[[float], None]) -> None:
        if self.visibility.has_metrics:
            self._scrape_metrics()
        for user in self.workload.create_users():
            self._plan_next_request(user)
        for percent in range(1, 101):
            self.clock.run_until(self.workload.duration_s / self.time_scale * percent / 100)
            on_progress(percent / 100)
        while self._unfinished_count:
            self.clock.run_next()

    def schedule(self) -> None:
        output = self.scheduler.schedule(self.clock.now)
        # As in the proxy, a dequeued request continues only after the current call has returned.
        for attempt in output.attempts:
            self.clock.call_at(0, partial(self._start_attempt, self._queued.pop(attempt.request), attempt))
        for request, _ in output.rejections:
            self.clock.call_at(0, partial(self._finish_request, self._queued.pop(request)))
        if output.next_schedule_at is not None:
            self._schedule_timer.set_deadline(output.next_schedule_at)

    def _scrape_metrics(self) -> None:
        for name, replica in self.replicas.items():
            self.scheduler.registry.set_metrics(name, replica.get_metrics(), self.clock.now)
        self.clock.call_at(self.clock.now + self.visibility.scrape_interval_s, self._scrape_metrics)

    def _plan_next_request(self, user: Iterator[WorkloadRequest], extra_pause_s: float = 0.0) -> None:
        if workload_request := next(user, None):
            send_at_s = self.clock.now * self.time_scale + workload_request.pause_s + extra_pause_s
            if send_at_s < self.workload.duration_s * MAX_DURATION_FACTOR:
                self.clock.call_at(
                    send_at_s / self.time_scale, partial(self._send_request, user, workload_request)
                )

    def _send_request(self, user: Iterator[WorkloadRequest], workload_request: WorkloadRequest) -> None:
        now = self.clock.now
        client = _ClientRequest(RequestResult(workload_request, now * self.time_scale), user)
        self.records.append(client.record)
        self._unfinished_count += client.record.sent_s < self.workload.duration_s
        prompt = Prompt(stream=self.visibility.is_streamed)
        if self._baseline:
            self._baseline.request = workload_request
        elif (blocks := BlockHashes(self.workload.render_prompt(workload_request))).size:
            prompt.blocks = blocks
        request = Request(
            prompt, now, body_bytes=workload_request.prompt_tokens * BYTES_PER_TOKEN, slo=self.slo
        )
        try:
            attempt = self.scheduler.add_request(request, now)
        except SchedulingError:
            self._finish_request(client)
            return
        if attempt:
            self._start_attempt(client, attempt)
        else:
            self._queued[request] = client
            self.schedule()

    def _start_attempt(self, client: _ClientRequest, attempt: Attempt) -> None:
        record, replica = client.record, self.replicas[attempt.replica.name]
        request = record.request
        record.queued_s = self.clock.now * self.time_scale - record.sent_s
        if request.prompt_tokens + request.output_tokens > replica.engine.max_tokens:
            self._finish_attempt(client, attempt, Outcome.REJECTED)
            return
        hashes = (*self.workload.get_full_block_ids(request), *request.output_block_ids)
        sequence = Sequence(hashes, request.prompt_tokens, request.output_tokens)
        self._running[sequence] = client, attempt
        replica.add_sequence(sequence)

    def _on_step(self, step: Step) -> None:
        now_s, visibility = self.clock.now * self.time_scale, self.visibility
        for sequence in step.started:
            client, attempt = self._running[sequence]
            client.record.ttft_s = now_s - client.record.sent_s
            if visibility.is_streamed:
                self.scheduler.record_first_token(attempt, self.clock.now)
                if self.scheduler.queue_length:
                    self.schedule()
        for sequence in step.finished:
            client, attempt = self._running.pop(sequence)
            record = client.record
            record.end_to_end_s = now_s - record.sent_s
            record.cached_tokens, record.replica = sequence.cached_tokens or 0, attempt.replica.name
            usage = Usage(sequence.prompt_tokens, sequence.cached_tokens, sequence.output_tokens)
            token_bytes = EVENT_BYTES if visibility.is_streamed else BYTES_PER_TOKEN
            response_bytes = RESPONSE_ENVELOPE_BYTES + token_bytes * sequence.output_tokens
            self._finish_attempt(
                client, attempt, Outcome.SUCCEEDED, usage if visibility.has_usage else None, response_bytes
            )

    def _finish_attempt(
        self,
        client: _ClientRequest,
        attempt: Attempt,
        outcome: Outcome,
        usage: Usage | None = None,
        response_bytes: int = 0,
    ) -> None:
        self.scheduler.finish_attempt(
            attempt, outcome, self.clock.now, usage, response_bytes, client.record.request.output_tokens
        )
        if self.scheduler.queue_length:
            self.schedule()
        self._finish_request(client)

    def _finish_request(self, client: _ClientRequest) -> None:
        self._unfinished_count -= client.record.sent_s < self.workload.duration_s
        self._plan_next_request(client.user, RETRY_AFTER_S if client.record.end_to_end_s is None else 0.0)
