"""The scheduler, which the proxy and the simulator both drive.

    add_request      filter, select, admit; returns an Attempt, or queues the request, or raises
    finish_attempt   releases what the attempt reserved
    schedule         returns the queued requests that start now, and when to call it again

While any request is queued, call `schedule` after each other call, on a ScheduleRequested event, and at
`next_schedule_at`. No call blocks, and a selection and its reservation happen in one call.
"""

import msgspec

from prefix_router.protocol.api import Usage
from prefix_router.scheduling import admission, overload
from prefix_router.scheduling.affinity import UNKNOWN_USE_TIME, AffinityTable
from prefix_router.scheduling.attempt import Attempt, Outcome
from prefix_router.scheduling.attempt_manager import AttemptManager
from prefix_router.scheduling.eligibility import filter_candidates
from prefix_router.scheduling.errors import MaxHoldError, SchedulingError
from prefix_router.scheduling.events import (
    EventBus,
    LoadChanged,
    RemoteLoadChanged,
    RemotePlacementApplied,
    ReplicasChanged,
    ScheduleRequested,
)
from prefix_router.scheduling.fair_share import FairShare
from prefix_router.scheduling.placement import PlacementRecord
from prefix_router.scheduling.policy import Policy, Reason, Selection
from prefix_router.scheduling.queue import QueueEntry, RequestQueue
from prefix_router.scheduling.registry import ReplicaRegistry
from prefix_router.scheduling.replica import Replica
from prefix_router.scheduling.request import Request

DEADLINE_SHARE = 0.99  # Of max_hold, which is an upper bound although timers fire late.
POLLS_PER_TTFT = 25  # Slack also grows with time, which no event announces.
MIN_POLL_INTERVAL_S = 0.005
MAX_LIVE_PLACEMENT_AGE_S = 2.0  # An older placement is already in the engine's scraped counters.

_LOAD_CHANGED = LoadChanged()


class SchedulerOutput(msgspec.Struct, gc=False):
    attempts: list[Attempt] = []  # To be started.
    rejections: list[tuple[Request, SchedulingError]] = []
    next_schedule_at: float | None = None


class Scheduler:
    def __init__(self, policy: Policy, max_hold_s: float, events: EventBus) -> None:
        self.policy = policy
        self.max_hold_s = max_hold_s
        self.rejects_at_max_hold = False
        self.registry = ReplicaRegistry(events)
        self._events = events
        self._fair_share = FairShare()
        self._queue = RequestQueue(self._fair_share)
        self._affinity = AffinityTable()
        self._attempts = AttemptManager(self._affinity, self._fair_share, events)
        self._poll_times: dict[str | None, float] = {}  # For each model that has queued requests.
        self._freed_models: set[str | None] = set()
        self._replicas_changed = False
        events.subscribe(ReplicasChanged, self._on_replicas_changed)
        events.subscribe(RemoteLoadChanged, lambda event: self._request_poll())

    @property
    def queue_length(self) -> int:
        return len(self._queue.entries)

    def add_request(self, request: Request, now: float, previous: Attempt | None = None) -> Attempt | None:
        """Returns None if the request was queued. A retry of `previous` goes to another replica at once."""
        selection = self._select_replica(request, previous, now)
        max_hold_s = self.max_hold_s if request.max_hold_s is None else request.max_hold_s
        attempt = None
        if (
            previous
            or not (max_hold_s or self.rejects_at_max_hold)
            or self._should_start(request, selection, now)
        ):
            attempt = self._start_attempt(request, selection, previous, now)
        else:
            self._enqueue(request, selection, now + max_hold_s * DEADLINE_SHARE, now)
        self._events.publish(_LOAD_CHANGED)
        return attempt

    def abort_request(self, request: Request) -> None:
        """Removes a queued request."""
        self._queue.discard(request)
        self._events.publish(_LOAD_CHANGED)

    def record_first_token(self, attempt: Attempt, now: float) -> None:
        """Only for a streamed response."""
        self._attempts.record_first_token(attempt, now)
        if self._poll_times:
            self._mark_freed(attempt.replica)
        self._events.publish(_LOAD_CHANGED)

    def finish_attempt(
        self,
        attempt: Attempt,
        outcome: Outcome,
        now: float,
        usage: Usage | None = None,
        response_bytes: int = 0,
        output_tokens: float = 0.0,
    ) -> None:
        """`output_tokens` is an estimate, for a response with no usage."""
        attempt.outcome, attempt.usage, attempt.response_bytes = outcome, usage, response_bytes
        attempt.output_tokens = usage.output_tokens if usage else output_tokens
        self._attempts.finish_attempt(attempt, now)
        if self._poll_times:
            self._mark_freed(attempt.replica)
        self._events.publish(_LOAD_CHANGED)

    def schedule(self, now: float) -> SchedulerOutput:
        output, queue = SchedulerOutput(), self._queue
        if self._replicas_changed:
            self._replicas_changed = False
            self._reject_unschedulable(output)
        while entry := queue.pop_due_entry(now):
            self._handle_timer(entry, output, now)
        for model, poll_at in list(self._poll_times.items()):
            if poll_at <= now or model not in queue.models:
                self._poll_model(model, output, now)
            elif model in self._freed_models:
                while (entries := queue.list_next_entries(model)) and not self._try_dispatch(
                    entries[0], output, now
                ):
                    pass
        self._freed_models.clear()
        if output.attempts or output.rejections:
            self._events.publish(_LOAD_CHANGED)
        if (timer_at := queue.next_timer_at) is not None:
            output.next_schedule_at = min(timer_at, *self._poll_times.values())
        return output

    def set_policy(self, policy: Policy, max_hold_s: float) -> None:
        """A queued request keeps the `max_hold` that it was queued with, unless the new one is shorter."""
        self.policy, self.max_hold_s = policy, max_hold_s
        for request, entry in self._queue.entries.items():
            if request.max_hold_s is None:
                entry.expires_at = min(entry.expires_at, request.arrived_at + max_hold_s * DEADLINE_SHARE)
                if entry.expires_at < entry.timer_at:
                    self._queue.set_timer(entry, entry.expires_at)
        self._request_poll()

    def apply_remote_placement(self, record: PlacementRecord, age_s: float, now: float) -> None:
        """Applies what another router, or this one before a restart, published `age_s` ago."""
        replica, placed_at = self.registry.replicas.get(record.replica), now - age_s
        if replica is None:
            return
        if record.hashes:
            if age_s < MAX_LIVE_PLACEMENT_AGE_S:
                replica.record_remote_request(record.hashes, record.size, now)
            replica.cache.insert_remote(
                record.hashes, record.size, replica.token_estimator.mean_output_bytes, placed_at
            )
        self._affinity.record_placement(
            replica, record.hashes, record.size, record.conversation_key, placed_at
        )
        self._events.publish(RemotePlacementApplied(record))

    def restore_affinity(
        self, name: str, last_hashes: list[int], size: int, conversation_key: int | None
    ) -> None:
        """A replica's KV events showed a prompt that this router did not send, by its last two hashes."""
        if replica := self.registry.replicas.get(name):
            self._affinity.record_placement(replica, last_hashes, size, conversation_key, UNKNOWN_USE_TIME)

    def _select_replica(self, request: Request, previous: Attempt | None, now: float) -> Selection:
        excluded = previous.list_attempted_replicas() if previous else ()
        candidates = filter_candidates(self.registry, request, excluded)
        if request.pinned_replica:
            return Selection(candidates[0], Reason.PINNED)
        selection = self.policy.select(request, candidates, self._affinity, now)
        if selection.has_interleaved_turns:
            self._affinity.first_turns.has_interleaved_turns = True
        return selection

    def _should_start(
        self, request: Request, selection: Selection, now: float, is_last_chance: bool = False
    ) -> bool:
        if selection.forecast is None or selection.replica.load.is_idle:
            return True
        return self._queue.has_turn(request) and admission.should_start(
            request, selection, is_last_chance, self._get_backlog_s(request), now
        )

    def _get_backlog_s(self, request: Request) -> float:
        """The GPU time that its model's queued requests need from each replica."""
        backlog_s = self._queue.get_backlog_s(request.prompt.model)
        return backlog_s and backlog_s / max(1, len(self.registry.get_pool(request.prompt.model, None)))

    def _start_attempt(
        self, request: Request, selection: Selection, previous: Attempt | None, now: float
    ) -> Attempt:
        return self._attempts.start_attempt(request, selection.replica, selection, previous, now)

    def _enqueue(self, request: Request, selection: Selection, expires_at: float, now: float) -> None:
        assert selection.forecast
        prefill_s = selection.forecast.prefill_s
        entry = self._queue.add(
            request, prefill_s, selection.replica.predict_gpu_s(request, prefill_s), expires_at
        )
        self._set_timer(entry, selection, now)
        model, poll_at = request.prompt.model, _get_next_poll_time(request, now)
        self._poll_times[model] = min(poll_at, self._poll_times.get(model, poll_at))

    def _handle_timer(self, entry: QueueEntry, output: SchedulerOutput, now: float) -> None:
        """The request is at its last chance to be on time, near its prefix's eviction, or at `max_hold`."""
        request = entry.request
        is_last_chance = not entry.is_late and now >= min(entry.latest_start_at, entry.expires_at)
        selection = self._try_dispatch(entry, output, now, is_last_chance)
        if selection is None:
            return
        if is_last_chance:
            self._queue.mark_late(entry)
        if self.rejects_at_max_hold and entry.is_late:
            # Most of the backlog goes before a request that has only just become late.
            backlog_s = self._get_backlog_s(request)
            if now + (backlog_s / 2 if is_last_chance else 0) >= entry.expires_at:
                output.rejections.append((request, MaxHoldError(backlog_s)))
                self._queue.discard(request)
                return
        self._set_timer(entry, selection, now)

    def _set_timer(self, entry: QueueEntry, selection: Selection, now: float) -> None:
        request = entry.request
        assert selection.forecast
        eviction_at = admission.get_eviction_time(request, selection, now)
        # That is an extrapolation, so it is checked again halfway. Past it, the request waits only for its
        # turn, which polling detects, so its own timer backs off.
        when = (now + eviction_at) / 2 if eviction_at > now else 2 * now - request.arrived_at
        when = max(when, _get_next_poll_time(request, now))
        if not entry.is_late:
            entry.latest_start_at = admission.get_latest_start(request, selection.forecast)
            when = min(when, entry.latest_start_at)
        self._queue.set_timer(entry, min(when, entry.expires_at))

    def _poll_model(self, model: str | None, output: SchedulerOutput, now: float) -> None:
        while entries := self._queue.list_next_entries(model):
            if all(self._try_dispatch(entry, output, now) for entry in entries):
                self._poll_times[model] = min([_get_next_poll_time(entry.request, now) for entry in entries])
                return
        del self._poll_times[model]

    def _try_dispatch(
        self, entry: QueueEntry, output: SchedulerOutput, now: float, is_last_chance: bool = False
    ) -> Selection | None:
        """Returns None if the request left the queue, and otherwise the replica that it waits for."""
        request = entry.request
        try:
            selection = self._select_replica(request, None, now)
        except SchedulingError as error:
            output.rejections.append((request, error))
        else:
            is_forced = now >= entry.expires_at and not self.rejects_at_max_hold
            if not (is_forced or self._should_start(request, selection, now, is_last_chance)):
                return selection
            if entry.is_late and self._get_backlog_s(request) > entry.expires_at - request.arrived_at:
                candidates = overload.find_overflow_replicas(self.registry, request, selection)
                if candidates and not is_forced:
                    return selection
                if candidates:
                    selection = self.policy.select(request, candidates, self._affinity, now)
            output.attempts.append(self._start_attempt(request, selection, None, now))
        self._queue.discard(request)
        return None

    def _mark_freed(self, replica: Replica) -> None:
        self._affinity.last_freed_replica = replica
        self._freed_models.update(filter(replica.serves_model, self._poll_times))

    def _reject_unschedulable(self, output: SchedulerOutput) -> None:
        for request in list(self._queue.entries):
            try:
                filter_candidates(self.registry, request)
            except SchedulingError as error:
                output.rejections.append((request, error))
                self._queue.discard(request)

    def _on_replicas_changed(self, event: ReplicasChanged) -> None:
        self._affinity.set_replicas(self.registry.replicas, self.registry.weights)
        self._replicas_changed = bool(self._queue.entries)
        self._request_poll()

    def _request_poll(self) -> None:
        if self._queue.entries:
            self._poll_times = dict.fromkeys(self._poll_times, 0.0)
            self._events.publish(ScheduleRequested())


def _get_next_poll_time(request: Request, now: float) -> float:
    return now + max(MIN_POLL_INTERVAL_S, request.slo.ttft_s / POLLS_PER_TTFT)
