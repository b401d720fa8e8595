"""One replica, as the scheduler sees it.

The registry writes its name, weight, health, models and metrics. The scheduler changes the rest through the
methods below: each `reserve` is ended by one `release`, after `revert` if the engine did no work for it.
"""

from itertools import takewhile
from math import inf

from prefix_router.kvcache.capacity import DEFAULT_CAPACITY_BYTES
from prefix_router.kvcache.sizing import CacheSizer
from prefix_router.kvcache.tiers import NO_MATCH, PrefixMatch, TieredCache
from prefix_router.protocol.api import Usage
from prefix_router.protocol.block_hashes import BLOCK_OFFSETS
from prefix_router.protocol.engine_metrics import EngineMetrics
from prefix_router.scheduling.bypass_detector import BypassDetector
from prefix_router.scheduling.cost_model import CostModel
from prefix_router.scheduling.latency_model import LatencyModel
from prefix_router.scheduling.load_tracker import LoadTracker
from prefix_router.scheduling.request import Request
from prefix_router.scheduling.reservation import Reservation
from prefix_router.scheduling.token_estimator import DEFAULT_BYTES_PER_TOKEN, TokenEstimator

MIN_SAMPLED_HIT_BYTES = 4096  # A shorter hit says little about a cache's capacity.
STACK_SAMPLE_INTERVAL_S = 0.05  # Computing a stack distance walks the cache index.
HISTORY_LEARNING_RATE = 0.2
CONTEXT_TOLERANCE = 1.25  # For error in estimating a prompt's tokens.


class Replica:
    def __init__(self, name: str, fleet_latency: LatencyModel, cache_sizer: CacheSizer) -> None:
        self.name = name
        self.weight = 1.0  # Normalized so that the fleet's mean is 1.
        self.is_healthy = True
        self.is_draining = False
        self.models: frozenset[str] | None = None  # None matches every model.
        self.context_tokens: int | None = None
        self.isolated_routes: frozenset[str] = frozenset()  # Those verified to honor cache_salt.
        self.metrics = EngineMetrics()

        self.cache = TieredCache(DEFAULT_CAPACITY_BYTES)
        self.cost_model = CostModel(fleet_latency)
        self.load = LoadTracker(self.cost_model)
        self.token_estimator = TokenEstimator()
        self.cache_sizer = cache_sizer
        self.bypass_detector = BypassDetector()
        self.last_attempt_failed = False  # The last indexed attempt ended with no token.
        self._stack_sampled_at = -inf
        self._history_bytes = 0.0  # The mean size of the history before a follow-up's own input.

    @property
    def is_schedulable(self) -> bool:
        return self.is_healthy and not self.is_draining

    @property
    def active_bytes(self) -> int:
        """The GPU cache that requests in flight use."""
        return self.cache.gpu.active_bytes + self.load.unindexed_bytes

    def predict_gpu_s(self, request: Request, prefill_s: float, output_tokens: float = 0.0) -> float:
        """Its prefill, its own context in each step, and its share of the rest of each step."""
        output_tokens = (
            output_tokens or self.token_estimator.mean_output_tokens * request.prompt.sequence_count
        )
        shared_s = self.cost_model.predict_step_s(0) / max(1, self.load.total_in_flight)
        return prefill_s + output_tokens * (
            shared_s + self.cost_model.predict_context_s(request.prompt_bytes)
        )

    def serves_model(self, model: str | None) -> bool:
        return model is None or self.models is None or model in self.models

    def may_fit_context(self, size: int) -> bool:
        """False for a prompt that the engine will almost certainly reject as too long."""
        max_tokens = CONTEXT_TOLERANCE * (
            self.context_tokens or self.cache_sizer.gpu_estimator.reported_tokens
        )
        if not max_tokens:
            return size <= DEFAULT_CAPACITY_BYTES
        return (
            size <= max_tokens * DEFAULT_BYTES_PER_TOKEN
            or size <= max_tokens * self.token_estimator.bytes_per_token
        )

    def reserve(self, request: Request, match: PrefixMatch | None, now: float) -> Reservation:
        """`match` is the result of `cache.match`, if the policy has already computed it."""
        blocks, load, cache = request.prompt.blocks, self.load, self.cache
        reservation = Reservation(request, now)
        load.add_request(reservation, now)
        self.bypass_detector.record_concurrency(load.routed_sequences)
        if blocks is None:
            self.token_estimator.skip_counter_sample()
            if request.prompt.previous_response_id:
                self._reserve_follow_up(reservation, now)
        else:
            reservation.counter_sample = self.token_estimator.record_request(blocks.size)
        if blocks is None or not self.may_fit_context(blocks.size):
            self.bypass_detector.unindexed_requests += 1
            return reservation
        size, match = blocks.size, match or cache.match(blocks)
        reservation.match = match
        if cache.cpu:
            self.cache_sizer.record_predicted_load(match.local_bytes - match.gpu_bytes)
        reservation.fits = self._has_free_memory(size)
        load.add_prefill(reservation, size, match.hit_bytes, now)
        is_sample_due = now > self._stack_sampled_at + STACK_SAMPLE_INTERVAL_S
        if is_sample_due and match.local_bytes > max(MIN_SAMPLED_HIT_BYTES, size / 2):
            self._stack_sampled_at = now
            reservation.stack_distance = cache.largest_local_tier.get_stack_distance(
                blocks, match.local_bytes
            )
        output_bytes = self.token_estimator.mean_output_bytes * request.prompt.sequence_count
        reservation.allocation = cache.allocate(
            blocks, match, min(output_bytes, cache.gpu.capacity_bytes // 2), now
        )
        return reservation

    def revert(self, reservation: Reservation, now: float) -> None:
        if reservation.counter_sample:
            self.token_estimator.revert_request(reservation.request.prompt_bytes, reservation.counter_sample)
        self.load.revert_prefill(reservation, now)
        if reservation.allocation:
            self.cache.revert(reservation.allocation, now)

    def release(
        self,
        reservation: Reservation,
        succeeded: bool,
        had_first_token: bool,
        usage: Usage | None,
        now: float,
    ) -> None:
        blocks, tokens = reservation.request.prompt.blocks, self.token_estimator
        self.load.remove_request(reservation, now)
        prompt = reservation.request.prompt
        if succeeded and prompt.is_background:  # The engine runs it after the response.
            self.bypass_detector.record_background_job(prompt.sequence_count)
            sequence_count = self.load.unrouted_sequences + prompt.sequence_count
            self.load.set_unrouted(sequence_count, self.load.unrouted_bytes + reservation.context_bytes, now)
        self.bypass_detector.record_finished_request(blocks.size if blocks else None, usage)
        if blocks and reservation.allocation:
            self.last_attempt_failed = not succeeded and not had_first_token
            retained_bytes = None
            if self.last_attempt_failed:
                retained_bytes = reservation.match.cached_bytes
            elif usage:
                retained_bytes = blocks.size + int(usage.output_tokens * tokens.bytes_per_token)
            self.cache.release(reservation.allocation, retained_bytes, now)
            return
        self.bypass_detector.unindexed_requests -= 1
        if blocks is None:
            tokens.skip_counter_sample()
            if usage and reservation.request.prompt.previous_response_id:
                history_bytes = usage.prompt_tokens * tokens.bytes_per_token - reservation.prefill_bytes
                self._history_bytes += HISTORY_LEARNING_RATE * (max(0.0, history_bytes) - self._history_bytes)
        elif succeeded:  # `may_fit_context` was wrong, and this is the sample that corrects it.
            if usage:
                tokens.record_usage(blocks.size, usage)
            self.cache.release(
                self.cache.allocate(blocks, NO_MATCH, tokens.mean_output_bytes, now), None, now
            )

    def record_remote_request(self, hashes: list[int], size: int, now: float) -> None:
        """Another router has just sent this prompt, which is not in the cache index yet."""
        self.token_estimator.record_request(size)
        self.bypass_detector.record_remote_request(size)
        tier = self.cache.store or self.cache.largest_local_tier
        hit_count = len(list(takewhile(tier.__contains__, hashes)))
        self.load.record_remote_prefill(size, min(size, BLOCK_OFFSETS[hit_count]), now)

    def reset_cache(self) -> None:
        """The engine restarted. Releasing an allocation of the old index has no effect on the new one."""
        exact_index, self.cache = self.cache.exact_index, TieredCache(self.cache.gpu.capacity_bytes)
        self.cache.exact_index = exact_index  # Its event stream reports the restart too.
        self.cache_sizer.reset_reports()
        self.cost_model.reset_latency_factor()

    def _reserve_follow_up(self, reservation: Reservation, now: float) -> None:
        """Only the replica has the history of a `previous_response_id`. It is taken to be cached."""
        history_bytes = int(self._history_bytes)
        size = history_bytes + reservation.request.prompt.follow_up_bytes
        reservation.fits, reservation.unindexed_bytes = self._has_free_memory(size), size
        self.load.add_prefill(reservation, size, history_bytes, now)

    def _has_free_memory(self, size: int) -> bool:
        """With a margin for error in the sizes."""
        return (
            self.active_bytes + size < 0.95 * self.cache.gpu.capacity_bytes or self.load.total_in_flight == 1
        )
