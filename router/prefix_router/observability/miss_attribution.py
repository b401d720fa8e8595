"""Splits the tokens of a sampled prompt into cached ones and uncached ones by miss cause."""

import msgspec

from prefix_router.kvcache.tiers import PrefixMatch
from prefix_router.observability.counters import (
    ReplicaCounters,
    TierTokens,
    TokenCounters,
    TrafficCounters,
    get_model_counters,
)
from prefix_router.observability.miss_causes import MissCause
from prefix_router.observability.prefix_divergence.detector import DivergenceDetector
from prefix_router.observability.prefix_history import PrefixHistory
from prefix_router.observability.request_record import TokenBreakdown
from prefix_router.observability.token_predictor import TokenPrediction, TokenPredictor
from prefix_router.protocol.block_hashes import BlockHashes
from prefix_router.scheduling.attempt import Attempt
from prefix_router.scheduling.registry import ReplicaRegistry

PREDICTION_TOLERANCE = 0.1  # Fraction of a prompt. A smaller shortfall is not an unexpected miss.


class CachePrediction(msgspec.Struct, gc=False):
    """The cache state for a prompt when its attempt started."""

    sample_weight: int  # The number of requests that this one represents.
    tokens: TokenPrediction
    seen_bytes: int  # The longest prefix shared with any earlier prompt.
    max_cached_bytes: int  # The longest prefix still cached on any replica.
    miss_cause: MissCause = MissCause.EVICTED  # For the bytes from `max_cached_bytes` to `seen_bytes`.


class MissAttributor:
    def __init__(
        self,
        registry: ReplicaRegistry,
        traffic: TrafficCounters,
        history: PrefixHistory,
        detector: DivergenceDetector,
    ) -> None:
        self._registry = registry
        self._traffic = traffic
        self._history = history
        self._detector = detector
        self._unseen_tokens = 0.0  # Not yet split into NEW and PREFIX_BROKEN.
        self._token_predictor = TokenPredictor()

    def predict_cache(
        self, attempt: Attempt, blocks: BlockHashes, sample_weight: int, previous: CachePrediction | None
    ) -> CachePrediction:
        """Also records the prompt. For a retry, `previous` is the prediction for the attempt before."""
        replica = attempt.replica
        max_cached_bytes = max(attempt.selection.max_cached_bytes, attempt.reservation.match.cached_bytes)
        seen_bytes, location = self._history.match_and_insert(blocks, max_cached_bytes, replica)
        if previous:  # Otherwise a retry would match its own first attempt.
            seen_bytes = max(max_cached_bytes, previous.seen_bytes)
        else:
            self._detector.sample_prompt(attempt, blocks, seen_bytes, sample_weight)
        tokens = self._token_predictor.predict_tokens(attempt, blocks)
        prediction = CachePrediction(sample_weight, tokens, seen_bytes, max_cached_bytes)
        if location:
            owner_name, cache_ref = location
            owner = self._registry.replicas.get(owner_name)
            if owner is None or owner.cache is not cache_ref() or not owner.is_schedulable:
                prediction.miss_cause = MissCause.REPLICA_LOST
            elif owner is not replica and owner not in attempt.selection.matches:  # The policy skipped it.
                owner_bytes = min(seen_bytes, owner.cache.match(blocks).cached_bytes)
                prediction.max_cached_bytes = max(max_cached_bytes, owner_bytes)
        return prediction

    def attribute_tokens(self, attempt: Attempt, prediction: CachePrediction) -> TokenBreakdown:
        """Adds the tokens of a finished attempt to the traffic counters, scaled by its sample weight."""
        request, replica, usage = attempt.request, attempt.replica, attempt.usage
        block_tokens, predicted_tokens = replica.metrics.block_tokens or 1, prediction.tokens.cached_tokens
        if usage:
            self._token_predictor.record_usage(prediction.tokens, usage, block_tokens)
            prompt_tokens: float = usage.prompt_tokens
            reported_tokens = usage.cached_tokens
        else:
            prompt_tokens = max(prediction.tokens.prompt_tokens, predicted_tokens + 1)
            reported_tokens = None
        cached_tokens = _count_cacheable_tokens(predicted_tokens, prompt_tokens, block_tokens)
        if reported_tokens is not None:
            cached_tokens = reported_tokens
        _, cpu_tokens, store_tokens = _split_by_tier(attempt.reservation.match, cached_tokens)
        misses = _attribute_misses(attempt, prediction, prompt_tokens, cached_tokens)
        unseen_tokens = max(0.0, prompt_tokens - cached_tokens - sum(misses.values()))

        traffic, weight = self._traffic, prediction.sample_weight
        model, model_counters = get_model_counters(
            traffic.by_model, request.prompt.model or "", request.tenant, TokenCounters
        )
        for counters in model_counters, traffic.by_replica.setdefault(replica.name, ReplicaCounters()):
            counters.prompt_tokens += weight * prompt_tokens
            counters.predicted_tokens += weight * predicted_tokens
            counters.cached_tokens += weight * cached_tokens
            counters.cpu_tokens += weight * cpu_tokens
            counters.store_tokens += weight * store_tokens
            counters.reported_tokens += 0 if reported_tokens is None else weight * prompt_tokens
        for cause, tokens in misses.items():
            traffic.uncached_tokens[cause] += weight * tokens
        self._unseen_tokens += weight * unseen_tokens
        bytes_per_token, cost_model = request.prompt_bytes / prompt_tokens, replica.cost_model
        prefill_s = cost_model.predict_prefill_s(int(cached_tokens * bytes_per_token), 0)
        load_s = cost_model.predict_load_s(int((cpu_tokens + store_tokens) * bytes_per_token))
        traffic.saved_prefill_s += weight * max(0.0, prefill_s - load_s)
        predicted_by_tier = _split_by_tier(attempt.reservation.match, predicted_tokens)
        return TokenBreakdown(
            model, prompt_tokens, predicted_by_tier, {MissCause.NEW: unseen_tokens, **misses}
        )

    def flush_unseen_tokens(self) -> None:
        """Splits the tokens that matched no earlier prompt into NEW and PREFIX_BROKEN."""
        unseen_tokens, self._unseen_tokens = self._unseen_tokens, 0.0
        broken_tokens = self._detector.consume_lost_tokens(unseen_tokens)
        self._traffic.uncached_tokens[MissCause.PREFIX_BROKEN] += broken_tokens
        self._traffic.uncached_tokens[MissCause.NEW] += unseen_tokens - broken_tokens


def _split_by_tier(match: PrefixMatch, cached_tokens: float) -> TierTokens:
    """In the proportions of the match. If nothing was predicted, the tier is unknown and taken as the GPU."""
    if not (hit_bytes := match.hit_bytes):
        return cached_tokens, 0.0, 0.0
    gpu_tokens = cached_tokens * min(1, match.gpu_bytes / hit_bytes)
    local_tokens = cached_tokens * min(1, match.local_bytes / hit_bytes)
    return gpu_tokens, local_tokens - gpu_tokens, cached_tokens - local_tokens


def _attribute_misses(
    attempt: Attempt, prediction: CachePrediction, prompt_tokens: float, cached_tokens: float
) -> dict[MissCause, float]:
    """Divides the prompt after `cached_tokens` into consecutive ranges, each with one cause except NEW."""
    metrics, match, prompt_bytes = (
        attempt.replica.metrics,
        attempt.reservation.match,
        attempt.request.prompt_bytes,
    )
    block_tokens, hit_bytes = metrics.block_tokens or 1, match.hit_bytes
    expected_tokens = _count_cacheable_tokens(prediction.tokens.cached_tokens, prompt_tokens, block_tokens)
    # Evicting a prompt's last blocks also makes its state unreachable.
    is_truncated = prediction.seen_bytes > prediction.max_cached_bytes
    ranges = [
        (match.cached_bytes, prediction.miss_cause if is_truncated else MissCause.STATE_NOT_KEPT),
        (prediction.max_cached_bytes, MissCause.MOVED),
        (prediction.seen_bytes, prediction.miss_cause),
    ]
    misses: dict[MissCause, float] = {}
    if metrics.prefix_caching is False:
        hit_bytes, ranges = 0, [(prediction.seen_bytes, MissCause.CACHING_OFF)]
    elif (blocks := attempt.request.prompt.blocks) and blocks.skips_cache_lookup:
        ranges = [(prediction.seen_bytes, MissCause.LOOKUP_SKIPPED)]
    elif expected_tokens - cached_tokens > block_tokens + PREDICTION_TOLERANCE * prompt_tokens:
        misses[MissCause.UNEXPECTED] = expected_tokens - cached_tokens
    start_token = max(cached_tokens, expected_tokens)
    for end_bytes, cause in ranges:
        if end_bytes <= hit_bytes:
            continue
        fraction = (end_bytes - hit_bytes) / (prompt_bytes - hit_bytes)
        end_token = expected_tokens + fraction * (prompt_tokens - expected_tokens)
        end_token = _count_cacheable_tokens(end_token, prompt_tokens, block_tokens)
        if end_token > start_token:
            misses[cause] = misses.get(cause, 0.0) + end_token - start_token
            start_token = end_token
    return misses


def _count_cacheable_tokens(tokens: float, prompt_tokens: float, block_tokens: int) -> float:
    """An engine caches only full blocks, and always computes a prompt's last token."""
    return max(0.0, min(tokens, prompt_tokens - 1)) // block_tokens * block_tokens
