"""One replica's timeline, predicted from the routers' own attempts. The engine's gauges lag by a step.

The replica is taken to prefill its queued prompts in order until `prefill_end`, and otherwise to decode. Each
first token corrects the timeline. A running request's *slack* is how much longer it could be stalled and
still meet its SLO: the grace, plus `tpot_s` for each step so far, less the time since its first token.
"""

from itertools import takewhile
from math import exp

from prefix_router.scheduling.cost_model import CostModel, count_attention_pairs
from prefix_router.scheduling.placement import LoadSnapshot
from prefix_router.scheduling.reservation import Reservation, WorkCounters
from prefix_router.scheduling.slo import GRACE_TOKENS

HORIZON_STEPS = 500  # Recent load is averaged over this many decode steps.
OCCUPANCY_HORIZONS = 4  # The context is averaged over longer, to include conversations between turns.


class LoadTracker:
    def __init__(self, cost_model: CostModel) -> None:
        self.in_flight = 0  # This router's requests.
        self.local_sequences = 0  # Theirs: a request has one for each prompt and sample.
        self.total_in_flight = 0  # Sequences from all routers, and unrouted ones.
        self.context_bytes = 0  # Of all those.
        self.unindexed_bytes = 0  # The KV memory in use that the cache index does not have.
        self.remote = LoadSnapshot()  # The sum over the other routers.
        self.unrouted_sequences = self.unrouted_bytes = 0  # What the engine runs for no router's request.
        self.last_reserved_at = 0.0
        self.on_time: dict[Reservation, None] = {}  # Those whose first token is not late, oldest first.
        self.classes: dict[
            tuple[int, float], int
        ] = {}  # This router's requests by priority class and `ttft_s`.
        self.prefill_end = 0.0
        # These are current as of the last `advance`.
        self.steps = 0.0  # Decode steps so far.
        self.prefill_share = 0.0  # Of recent time.
        self.stall_variance = 0.0  # Of the prefill time in one second.
        self.request_rate = 0.0
        self.mean_context_bytes = 0.0
        self._cost_model = cost_model
        self._horizon_s = HORIZON_STEPS * cost_model.predict_step_s(0)
        self._updated_at = self._byte_seconds = 0.0
        self._prefill_bytes = self._prefill_pairs = 0.0  # Dispatched so far.
        self._pairs_per_byte = 0.0  # Of the queued prefill.
        self._pending_prefills: dict[Reservation, None] = {}  # Not known to have ended, oldest first.
        self._prefilling_bytes = 0  # Of this router's streams that have had no token yet.
        self._prefilling_count = 0  # Those of them that do not wait for KV memory.
        self._remote_prefill_end = 0.0
        self._remote_context_bytes = 0

    @property
    def is_idle(self) -> bool:
        """Whether no router has a request on it."""
        return not (self.in_flight or self.remote.in_flight)

    @property
    def routed_sequences(self) -> int:
        return self.total_in_flight - self.unrouted_sequences

    @property
    def decode_resumes_at(self) -> float:
        return max(self._updated_at, self.prefill_end)

    def advance(self, now: float) -> None:
        elapsed_s = now - self._updated_at
        if elapsed_s <= 0:
            return
        decoding_bytes = self.context_bytes - self._prefilling_bytes
        step_s = self._cost_model.predict_step_s(decoding_bytes)
        if now > self.prefill_end:
            self.steps += min(elapsed_s, now - self.prefill_end) / step_s
        self._updated_at, self._horizon_s = now, HORIZON_STEPS * step_s
        self._byte_seconds += decoding_bytes * elapsed_s
        decay = exp(-elapsed_s / self._horizon_s)
        self.prefill_share *= decay
        self.stall_variance *= decay
        self.request_rate *= decay
        rate = 1 - decay ** (1 / OCCUPANCY_HORIZONS)
        self.mean_context_bytes += rate * (self.context_bytes - self.mean_context_bytes)

    def get_queued_prefill_s(self, now: float) -> float:
        """What a new request would wait for. An overdue prefill is expected to be as overdue again."""
        remaining_s = self.prefill_end - now
        return remaining_s if remaining_s > 0 else -remaining_s if self._prefilling_count else 0.0

    def get_local_prefill_s(self, now: float) -> float:
        """This router's part of the queued prefill."""
        return max(0.0, self.prefill_end - max(now, self._remote_prefill_end))

    def read_counters(self, now: float) -> WorkCounters:
        self.advance(now)
        queued_bytes, queued_pairs = self.convert_to_work(max(0.0, self.prefill_end - now))
        return WorkCounters(
            now, self._byte_seconds, self._prefill_bytes - queued_bytes, self._prefill_pairs - queued_pairs
        )

    def convert_to_work(self, prefill_s: float) -> tuple[float, float]:
        """The bytes and attention pairs that take `prefill_s`, in the proportion of recent prompts."""
        fleet = self._cost_model.fleet
        byte_s = (fleet.byte_s + fleet.pair_s * self._pairs_per_byte) * self._cost_model.latency_factor
        return prefill_s / byte_s, prefill_s / byte_s * self._pairs_per_byte

    def set_remote(self, remote: LoadSnapshot, prefill_s: float, context_bytes: int, now: float) -> None:
        """`prefill_s` and `context_bytes` are the other routers' queued prefill and bytes in flight."""
        self.advance(now)
        if remote.prefill_backlog != self.remote.prefill_backlog:  # An unchanged snapshot is an old one.
            change_s = prefill_s - max(0.0, self._remote_prefill_end - now)
            self._remote_prefill_end = now + prefill_s
            self.prefill_end = max(now, self.prefill_end) + change_s
        self.context_bytes += context_bytes - self._remote_context_bytes
        self.total_in_flight += remote.in_flight - self.remote.in_flight
        self.unindexed_bytes += remote.extra_active_bytes - self.remote.extra_active_bytes
        self.remote, self._remote_context_bytes = remote, context_bytes

    def record_remote_prefill(self, size: int, cached_bytes: int, now: float) -> None:
        """From a placement, since a prefill can start and end between two snapshots."""
        self.advance(now)
        self.request_rate += 1 / self._horizon_s
        prefill_s = self._cost_model.predict_prefill_s(size, cached_bytes)
        self._add_stall(prefill_s, size - cached_bytes, count_attention_pairs(size, cached_bytes))

    def set_unrouted(self, sequence_count: int, size: int, now: float) -> None:
        self.advance(now)
        self.total_in_flight += sequence_count - self.unrouted_sequences
        self.context_bytes += size - self.unrouted_bytes
        self.unindexed_bytes += size - self.unrouted_bytes
        self.unrouted_sequences, self.unrouted_bytes = sequence_count, size

    def add_request(self, reservation: Reservation, now: float) -> None:
        request = reservation.request
        key = request.priority_class, request.slo.ttft_s
        self.classes[key] = self.classes.get(key, 0) + 1
        self.in_flight += 1
        self.local_sequences += request.prompt.sequence_count
        self.total_in_flight += request.prompt.sequence_count
        self.last_reserved_at = now

    def add_prefill(self, reservation: Reservation, size: int, cached_bytes: int, now: float) -> None:
        self.advance(now)
        prompt = reservation.request.prompt
        if not prompt.stream:
            reservation.decode_start = self.read_counters(now)
        prefill_s = reservation.prefill_s = self._cost_model.predict_prefill_s(size, cached_bytes)
        queued_s = reservation.queued_prefill_s = self.get_queued_prefill_s(now)
        reservation.prefill_bytes = size - cached_bytes
        reservation.prefill_pairs = count_attention_pairs(size, cached_bytes)
        reservation.context_bytes = size * prompt.samples_per_prompt
        self.prefill_end = now + queued_s + prefill_s
        self._pending_prefills[reservation] = None
        self.context_bytes += reservation.context_bytes
        self.unindexed_bytes += reservation.unindexed_bytes
        self.request_rate += 1 / self._horizon_s
        self._add_stall(prefill_s, reservation.prefill_bytes, reservation.prefill_pairs)
        if prefill_s:
            share = prefill_s / (queued_s + prefill_s)
            self._pairs_per_byte += share * ((size + cached_bytes) / 2 - self._pairs_per_byte)
        if prompt.stream:
            reservation.is_prefilling = True
            self._prefilling_bytes += reservation.context_bytes
            self._prefilling_count += reservation.fits
        self._start_decode(reservation, self.prefill_end)

    def record_first_token(self, reservation: Reservation, now: float) -> None:
        if not reservation.is_prefilling:
            return
        self.advance(now)
        self._remove_streamed_prefill(reservation)
        if reservation.fits and (self.prefill_end > now or self._prefilling_count):
            # Its delay was prefill, and what was dispatched after it starts now.
            behind = takewhile(lambda other: other is not reservation, reversed(self._pending_prefills))
            behind_s = sum([other.prefill_s for other in behind])
            self.prefill_end = max(now + behind_s, self._remote_prefill_end)
        del self._pending_prefills[reservation]
        self._start_decode(reservation, now)
        reservation.decode_start = self.read_counters(now)

    def revert_prefill(self, reservation: Reservation, now: float) -> None:
        """The engine did not compute the prompt."""
        self.advance(now)
        prefill_s, horizon_s = reservation.prefill_s, self._horizon_s
        decayed_share = prefill_s / horizon_s * exp((reservation.reserved_at - now) / horizon_s)
        self.prefill_share = max(0.0, self.prefill_share - decayed_share)
        self.stall_variance = max(0.0, self.stall_variance - decayed_share * prefill_s)
        self._prefill_bytes -= reservation.prefill_bytes
        self._prefill_pairs -= reservation.prefill_pairs

    def remove_request(self, reservation: Reservation, now: float) -> None:
        self.advance(now)
        request = reservation.request
        key = request.priority_class, request.slo.ttft_s
        if count := self.classes.pop(key) - 1:
            self.classes[key] = count
        self.in_flight -= 1
        self.local_sequences -= request.prompt.sequence_count
        self.total_in_flight -= request.prompt.sequence_count
        self.context_bytes -= reservation.context_bytes
        self.unindexed_bytes -= reservation.unindexed_bytes
        self.on_time.pop(reservation, None)
        self._pending_prefills.pop(reservation, None)
        if reservation.is_prefilling:
            self._remove_streamed_prefill(reservation)
        if not self.in_flight:
            self.prefill_end = min(self.prefill_end, max(now, self._remote_prefill_end))
        elif (remaining_s := min(reservation.prefill_end, self.prefill_end) - now) > 0:
            self.prefill_end -= min(reservation.prefill_s, remaining_s)  # The rest of it leaves the queue.

    def _add_stall(self, prefill_s: float, prefill_bytes: float, prefill_pairs: float) -> None:
        share = prefill_s / self._horizon_s
        self.prefill_share += share
        self.stall_variance += share * prefill_s
        self._prefill_bytes += prefill_bytes
        self._prefill_pairs += prefill_pairs

    def _start_decode(self, reservation: Reservation, first_token_at: float) -> None:
        request = reservation.request
        reservation.prefill_end = first_token_at
        reservation.slack_offset_s = first_token_at + request.slo.tpot_s * (GRACE_TOKENS - self.steps)
        if first_token_at <= request.arrived_at + request.slo.ttft_s:
            self.on_time[reservation] = None
        else:
            self.on_time.pop(reservation, None)

    def _remove_streamed_prefill(self, reservation: Reservation) -> None:
        reservation.is_prefilling = False
        self._prefilling_bytes -= reservation.context_bytes
        self._prefilling_count -= reservation.fits
