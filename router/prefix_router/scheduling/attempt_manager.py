"""Starts and finishes attempts: makes and releases all of their reservations."""

from prefix_router.scheduling import feedback
from prefix_router.scheduling.affinity import UNKNOWN_USE_TIME, AffinityTable
from prefix_router.scheduling.attempt import Attempt, Outcome
from prefix_router.scheduling.events import AttemptStarted, EventBus, PlacementRecorded
from prefix_router.scheduling.fair_share import FairShare
from prefix_router.scheduling.placement import PlacementRecord
from prefix_router.scheduling.policy import Selection
from prefix_router.scheduling.replica import Replica
from prefix_router.scheduling.request import Request

MIN_SAMPLE_INTERVAL_S = 0.01  # Estimators sample at most one attempt in this time, to bound CPU cost.
MAX_UNCONFIRMED_SHARE = 0.25  # Of a cache. A placement that adds more is published only once it is accepted.


class AttemptManager:
    def __init__(self, affinity: AffinityTable, fair_share: FairShare, events: EventBus) -> None:
        self._fair_share = fair_share
        self._affinity = affinity
        self._events = events
        self._next_sample_at = 0.0

    def start_attempt(
        self, request: Request, replica: Replica, selection: Selection, previous: Attempt | None, now: float
    ) -> Attempt:
        affinity, blocks, key = self._affinity, request.prompt.blocks, request.conversation_key
        reservation = replica.reserve(request, selection.matches.get(replica), now)
        previous_owner = None if key is None else affinity.get_owner_name(key)
        size, hashes = (blocks.size, blocks.hashes if reservation.allocation else []) if blocks else (0, [])
        hint = affinity.record_placement(replica, hashes, size, key, now)
        attempt = Attempt(
            request, replica, selection.reason, selection, reservation, now, previous, previous_owner, hint
        )
        use = selection.previous_use
        if selection.forecast and not (use and use.used_at == UNKNOWN_USE_TIME):
            affinity.reuse.record_prompt(request.arrived_at - use.used_at if use else None)
        if request.tenant:
            attempt.charged_s = replica.predict_gpu_s(request, reservation.prefill_s)
            self._fair_share.record_start(request, attempt.charged_s)
        if selection.first_turn_prefix is not None:
            affinity.first_turns.add(selection.first_turn_prefix, replica.name, len(affinity.replicas))
        self._events.publish(AttemptStarted(attempt))
        if self._events.has_subscribers(PlacementRecorded):
            # A placement cannot be retracted, so it is deferred if it is large or likely to be rejected.
            is_large = (
                size - reservation.match.cached_bytes
                > MAX_UNCONFIRMED_SHARE * replica.cache.gpu.capacity_bytes
            )
            if size and (is_large or replica.last_attempt_failed or not hashes):
                attempt.is_placement_deferred = True
            else:
                self._publish_placement(attempt)
        return attempt

    def record_first_token(self, attempt: Attempt, now: float) -> None:
        attempt.first_token_at = now
        attempt.replica.load.record_first_token(attempt.reservation, now)
        if attempt.is_placement_deferred and attempt.reservation.allocation:
            self._publish_placement(attempt)

    def finish_attempt(self, attempt: Attempt, now: float) -> None:
        """`attempt.outcome` must be set."""
        replica, reservation = attempt.replica, attempt.reservation
        succeeded = attempt.outcome is Outcome.SUCCEEDED
        if not succeeded:
            if _ended_before_prefill(attempt, now):
                self._revert_attempt(attempt, now)
        elif reservation.allocation and (reservation.stack_distance or now >= self._next_sample_at):
            self._next_sample_at = now + MIN_SAMPLE_INTERVAL_S
            feedback.record_latency_samples(attempt, now)
        if attempt.request.tenant:
            self._fair_share.record_correction(attempt.request, _measure_gpu_s(attempt) - attempt.charged_s)
        replica.release(reservation, succeeded, attempt.first_token_at is not None, attempt.usage, now)
        attempt.hint.used_at = now
        if succeeded and attempt.is_placement_deferred:
            self._publish_placement(attempt)

    def _revert_attempt(self, attempt: Attempt, now: float) -> None:
        """Its hints can stay, since each is verified against the cache index on use."""
        replica, key = attempt.replica, attempt.request.conversation_key
        replica.revert(attempt.reservation, now)
        if key is not None:
            self._affinity.restore_owner(key, replica, attempt.previous_owner)
        if attempt.selection.first_turn_prefix is not None:
            self._affinity.first_turns.remove(attempt.selection.first_turn_prefix, replica.name)

    def _publish_placement(self, attempt: Attempt) -> None:
        attempt.is_placement_deferred = False
        blocks, key = attempt.request.prompt.blocks, attempt.request.conversation_key
        if blocks or key is not None:
            hashes, size = (blocks.hashes, blocks.size) if blocks else ([], 0)
            self._events.publish(PlacementRecorded(PlacementRecord(attempt.replica.name, hashes, size, key)))


def _measure_gpu_s(attempt: Attempt) -> float:
    """A cancelled request keeps at least its predicted charge, since its output may be unknown."""
    if attempt.outcome not in (Outcome.SUCCEEDED, Outcome.CANCELLED):
        return 0.0
    gpu_s = attempt.reservation.prefill_s
    # The prefill produces each sequence's first token.
    if decoded_tokens := attempt.output_tokens - attempt.request.prompt.sequence_count:
        gpu_s = attempt.replica.predict_gpu_s(attempt.request, gpu_s, max(0.0, decoded_tokens))
    return gpu_s if attempt.outcome is Outcome.SUCCEEDED else max(gpu_s, attempt.charged_s)


def _ended_before_prefill(attempt: Attempt, now: float) -> bool:
    if attempt.first_token_at is not None:
        return False
    if attempt.request.prompt.stream or attempt.outcome in (Outcome.REJECTED, Outcome.UNDELIVERED):
        return True
    # An unstreamed attempt with no response after its predicted prefill is one whose client disconnected.
    return attempt.response_bytes > 0 or not 0 < attempt.reservation.prefill_end <= now
