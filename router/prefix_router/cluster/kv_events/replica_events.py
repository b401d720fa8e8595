"""One subscribed replica in the worker: tags its attempts, and installs its exact index while it is live."""

import random
from collections import deque

from prefix_router.cluster.endpoint import Endpoint
from prefix_router.cluster.kv_events.messages import SubscriptionUpdate
from prefix_router.cluster.kv_events.status import KvEventState, KvEventStatus
from prefix_router.kvcache.exact.prompt_tracker import PromptTracker, TrackedPrompt
from prefix_router.protocol.kv_events import EventSource
from prefix_router.protocol.session_id import format_session_id
from prefix_router.scheduling.attempt import Attempt, Outcome
from prefix_router.scheduling.scheduler import Scheduler

EXPIRY_TICKS = 2  # A finished attempt waits at least one whole tick for its events.
MAX_UNREPORTED_PROMPTS = 8  # After so many in a row, the publisher is silent or is another engine's.


class ReplicaEvents:
    def __init__(self, endpoint: Endpoint, source: EventSource, scheduler: Scheduler) -> None:
        self.endpoint = endpoint
        self.source = source
        self.state = KvEventState.CONNECTING
        self._scheduler = scheduler
        self._tracker = PromptTracker()
        self._in_flight: dict[Attempt, TrackedPrompt] = {}
        self._finished: deque[list[TrackedPrompt]] = deque([] for _ in range(EXPIRY_TICKS))
        self._is_connected = False
        self._gap_count = self._block_count = 0
        endpoint.attempt_tracker = self

    @property
    def status(self) -> KvEventStatus:
        return KvEventStatus(self.state, self._gap_count, self._block_count)

    def track_attempt(self, attempt: Attempt) -> str | None:
        request = attempt.request
        blocks, session_id = request.prompt.blocks, None
        if blocks is None:
            return None
        if not (event_session_id := request.prompt.body_session_id):
            event_session_id = session_id = format_session_id(
                blocks.hashes, blocks.size, request.conversation_key, random.getrandbits(64)
            )
        self._in_flight[attempt] = self._tracker.start_prompt(event_session_id, blocks)
        return session_id

    def finish_attempt(self, attempt: Attempt) -> None:
        if prompt := self._in_flight.pop(attempt, None):
            was_computed = attempt.outcome is Outcome.SUCCEEDED or attempt.first_token_at is not None
            self._tracker.finish_prompt(
                prompt, was_computed, attempt.usage.prompt_tokens if attempt.usage else 0
            )
            self._finished[-1].append(prompt)

    def apply_update(self, update: SubscriptionUpdate) -> None:
        if update.table:
            self._block_count = update.table.block_count
            for prompt in self._tracker.apply_update(update.table):
                self._scheduler.restore_affinity(
                    self.endpoint.config.name, prompt.last_hashes, prompt.size, prompt.conversation_key
                )
        self._gap_count = max(self._gap_count, update.gap_count)
        if update.is_live != self._is_connected:
            self._is_connected, self._tracker.unreported_count = update.is_live, 0
            self._update_state()

    def advance_time(self) -> None:
        """Called once a tick."""
        for prompt in self._finished.popleft():
            self._tracker.expire_prompt(prompt)
        self._finished.append([])
        self._update_state()

    def close(self) -> None:
        self.endpoint.attempt_tracker, self.state = None, KvEventState.OFF
        self._update_registry()

    def _update_state(self) -> None:
        if self._is_connected and self._tracker.unreported_count < MAX_UNREPORTED_PROMPTS:
            self.state = KvEventState.LIVE
        elif self.state is KvEventState.LIVE:
            self.state = KvEventState.STALE
        self._update_registry()

    def _update_registry(self) -> None:
        registry, name, index = self._scheduler.registry, self.endpoint.config.name, self._tracker.index
        if replica := registry.replicas.get(name):
            index.bytes_per_token = replica.token_estimator.bytes_per_token
            index.has_cpu_tier, index.has_store = bool(replica.cache.cpu), bool(replica.cache.store)
            registry.set_exact_index(name, index if self.state is KvEventState.LIVE else None)
