"""Request statistics.

The event handlers run for every request, so they do little more than append a record. Records are aggregated
in batches, and at high request rates tokens are attributed only for a weighted sample.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable

from prefix_router.observability.counters import ReplicaCounters, TrafficCounters
from prefix_router.observability.miss_attribution import CachePrediction, MissAttributor
from prefix_router.observability.prefix_divergence.detector import DivergenceDetector
from prefix_router.observability.prefix_history import PrefixHistory
from prefix_router.observability.request_log import RequestLog
from prefix_router.observability.request_record import RequestRecord
from prefix_router.observability.sampler import AdaptiveSampler
from prefix_router.observability.slo_tracker import SloTracker
from prefix_router.scheduling.attempt import Outcome
from prefix_router.scheduling.events import AttemptStarted, EventBus, RemotePlacementApplied, RequestFinished
from prefix_router.scheduling.registry import ReplicaRegistry
from prefix_router.scheduling.request import Request

MAX_RECORDS = 4096
BATCH_SIZE = 256
SAMPLE_BURST, SAMPLES_PER_S = 150, 30
HEALTH_CHECK_PATHS = ("/health", "/ready")
STATUS_CLIENT_CLOSED = 499


class RequestStats:
    """`traffic` and `records` are current only after `flush`."""

    def __init__(self, registry: ReplicaRegistry, detector: DivergenceDetector, events: EventBus) -> None:
        self.traffic = TrafficCounters()
        self.records: deque[RequestRecord] = deque(maxlen=MAX_RECORDS)
        self.request_log: RequestLog | None = None  # While it is set, every request is sampled.
        self.slo_tracker = SloTracker(registry, self.traffic)
        self._registry = registry
        self._history = PrefixHistory()
        self._sampler = AdaptiveSampler(SAMPLE_BURST, SAMPLES_PER_S)
        self._attributor = MissAttributor(registry, self.traffic, self._history, detector)
        self._predictions: dict[Request, CachePrediction] = {}  # For the sampled requests in flight.
        self._batch: list[RequestRecord] = []
        events.subscribe(AttemptStarted, self._on_attempt_started)
        events.subscribe(RemotePlacementApplied, self._on_remote_placement)
        events.subscribe(RequestFinished, self._on_request_finished)

    def flush(self) -> None:
        self._aggregate_batch()
        self._attributor.flush_unseen_tokens()

    def _on_attempt_started(self, event: AttemptStarted) -> None:
        attempt = event.attempt
        blocks = attempt.request.prompt.blocks
        if blocks is None or attempt.reservation.allocation is None:
            return
        if attempt.previous:
            previous = self._predictions.get(attempt.request)
            weight = previous.sample_weight if previous else 0
        else:
            previous, weight = None, 1 if self.request_log else self._sampler.sample_event(attempt.started_at)
        if weight:
            self._predictions[attempt.request] = self._attributor.predict_cache(
                attempt, blocks, weight, previous
            )
        else:
            self._history.insert_hashes(blocks.hashes[-2:], attempt.replica)

    def _on_remote_placement(self, event: RemotePlacementApplied) -> None:
        self._history.insert_hashes(event.record.hashes[-2:], self._registry.replicas[event.record.replica])

    def _on_request_finished(self, event: RequestFinished) -> None:
        attempt, path, status = event.attempt, event.route.path, event.status or STATUS_CLIENT_CLOSED
        prediction = self._predictions.pop(event.request, None) if event.request else None
        self.slo_tracker.record_request(event)
        if attempt:
            has_succeeded = attempt.outcome is Outcome.SUCCEEDED
            record = RequestRecord(
                event.request_id,
                path,
                event.tenant,
                status,
                None if has_succeeded else _classify_error(event),
                attempt.usage,
                event.finished_at,
                event.queued_s,
                attempt.replica.name,
                attempt.reason,
                attempt.selection.costs,
                attempt.previous.list_attempted_replicas() if attempt.previous else (),
                event.arrived_at,
                attempt.first_token_at,
            )
            if prediction and (has_succeeded or attempt.first_token_at):
                record.breakdown = self._attributor.attribute_tokens(attempt, prediction)
        elif path in HEALTH_CHECK_PATHS:
            return
        else:
            error = _classify_error(event)
            record = RequestRecord(
                event.request_id, path, event.tenant, status, error, None, event.finished_at, event.queued_s
            )
        if self.request_log:
            self.request_log.add_record(record, event.traceparent)
        self._batch.append(record)
        if len(self._batch) >= BATCH_SIZE:
            self._aggregate_batch()

    def _aggregate_batch(self) -> None:
        batch, self._batch, traffic = self._batch, [], self.traffic
        self.records += batch
        _increment_counts(traffic.statuses, [r.status for r in batch])
        _increment_counts(traffic.errors, [r.error for r in batch if r.error])
        _increment_counts(traffic.reasons, [r.reason for r in batch if r.reason])
        traffic.queue_time.observe_batch([r.queued_s for r in batch if r.replica or r.queued_s])
        traffic.duration.observe_batch([r.finished_at - r.arrived_at for r in batch if r.arrived_at])
        traffic.ttft.observe_batch(
            [r.first_token_at - r.arrived_at for r in batch if r.first_token_at and r.arrived_at]
        )
        by_replica: defaultdict[str, ReplicaCounters] = defaultdict(ReplicaCounters, traffic.by_replica)
        for record in batch:
            if record.replica and record.arrived_at:
                counters = by_replica[record.replica]
                counters.requests += 1
                if record.error:
                    counters.errors += 1
                if record.first_token_at:
                    counters.streams += 1
                    counters.ttft_sum_s += record.first_token_at - record.arrived_at
        traffic.by_replica.update(by_replica)


def _increment_counts[K](counts: dict[K, int], keys: Iterable[K]) -> None:
    for key, count in Counter(keys).items():
        counts[key] = counts.get(key, 0) + count


def _classify_error(event: RequestFinished) -> str | None:
    """None for a client error or a client disconnect."""
    if event.attempt and event.attempt.outcome is Outcome.FAILED:
        return "replica"
    if event.status == 429:
        return "overloaded"
    return "unavailable" if event.status >= 500 else None
