"""The default policy: the replica where a request causes the fewest SLO misses, and then the least delay.

    cost   = delay + PREFILL_WEIGHT x prefill + MISS_WEIGHT x ttft x misses
    misses = its own + harm + eviction harm + DISPLACEMENT_SHARE x request rate x prefill
             + occupancy^2 + (MIGRATION_MISSES + the replica's fullness, if a conversation moves there)

The cost is in seconds. No constant depends on an engine's speed.
"""

from collections.abc import Collection, Mapping, Sequence
from math import inf

from prefix_router.kvcache.tiers import NO_MATCH, PrefixMatch
from prefix_router.protocol.block_hashes import BlockHashes
from prefix_router.scheduling import admission, spreading
from prefix_router.scheduling.affinity import MAX_COMPARED_REPLICAS, AffinityTable, Hint
from prefix_router.scheduling.forecast import (
    MODEL_ERROR,
    Forecast,
    forecast_evictions,
    forecast_latency,
    forecast_misses,
)
from prefix_router.scheduling.load_balance import find_least_loaded, is_overloaded
from prefix_router.scheduling.policy import Reason, Selection
from prefix_router.scheduling.replica import Replica
from prefix_router.scheduling.request import Request

MISS_WEIGHT = 40  # One SLO miss is as bad as this many times `ttft` of delay.
PREFILL_WEIGHT = 10  # A prefill also delays later requests, and leaves a second copy in the caches.
DISPLACEMENT_SHARE = 0.8  # Of the requests that arrive during a prefill, those that it makes late.
MIGRATION_MISSES = 0.2  # What moving a conversation must save, beyond the prefill that it causes.
TIE_RATIO = 1.02
SAMPLE_SIZE = 8  # Replicas compared in addition to the hinted ones, above MAX_COMPARED_REPLICAS.


class PrefixPolicy:
    def __init__(self) -> None:
        self._sample_offset = 0

    def select(
        self, request: Request, candidates: Sequence[Replica], affinity: AffinityTable, now: float
    ) -> Selection:
        blocks, owner = request.prompt.blocks, affinity.get_owner(request.conversation_key)
        if blocks is None:
            if owner and owner in candidates and not is_overloaded(owner, candidates):
                return Selection(owner, Reason.CONVERSATION)
            return Selection(
                find_least_loaded(self._sample_candidates(candidates, None, None, affinity)),
                Reason.LEAST_LOAD,
            )
        use, is_interleaved = affinity.find_previous_use(blocks), False
        if use and use.is_continued_by(blocks):
            is_interleaved = use is not affinity.latest_hint
            if owner in (use.replica, None) and (
                selection := _select_cache_hit(request, blocks, use, candidates, is_interleaved, now)
            ):
                return selection
        candidates = self._sample_candidates(candidates, blocks, owner, affinity)
        return _select_by_cost(request, blocks, candidates, owner, use, affinity, is_interleaved, now)

    def _sample_candidates(
        self,
        candidates: Sequence[Replica],
        blocks: BlockHashes | None,
        owner: Replica | None,
        affinity: AffinityTable,
    ) -> Sequence[Replica]:
        """In a large fleet: the owner, the hinted replicas, and the next SAMPLE_SIZE in rotation."""
        if len(candidates) <= MAX_COMPARED_REPLICAS:
            return candidates
        start = self._sample_offset = (self._sample_offset + SAMPLE_SIZE) % len(candidates)
        end = start + SAMPLE_SIZE
        sample = [*candidates[start:end], *candidates[: max(0, end - len(candidates))]]
        likely = [
            owner,
            affinity.last_freed_replica,
            *(affinity.find_hinted_replicas(blocks) if blocks else ()),
        ]
        return [*(r for r in dict.fromkeys(likely) if r and r not in sample and r in candidates), *sample]


def _select_cache_hit(
    request: Request,
    blocks: BlockHashes,
    turn: Hint,
    candidates: Sequence[Replica],
    is_interleaved: bool,
    now: float,
) -> Selection | None:
    """The fast path, which decides most requests: the previous turn's replica, if that risks little."""
    replica = turn.replica
    if 2 * turn.size < blocks.size or replica not in candidates or is_overloaded(replica, candidates):
        return None
    if (match := replica.cache.match_previous_turn(blocks, turn.size)) is None:
        return None
    forecast = forecast_latency(request, replica, match, now)
    forecast_misses(request, forecast)
    if not admission.is_low_risk(request, forecast):
        return None
    matches, costs = {replica: match}, {replica: forecast.delay_s}
    return Selection(
        replica, Reason.PREFIX, matches, match.cached_bytes, costs, None, is_interleaved, forecast, turn
    )


def _select_by_cost(
    request: Request,
    blocks: BlockHashes,
    candidates: Sequence[Replica],
    owner: Replica | None,
    use: Hint | None,
    affinity: AffinityTable,
    is_interleaved: bool,
    now: float,
) -> Selection:
    size, first_turns = blocks.size, affinity.first_turns
    matches = {replica: replica.cache.match(blocks) for replica in candidates}
    best_match = max(matches, key=matches.__getitem__)
    max_cached_bytes, is_continuation = matches[best_match].cached_bytes, matches[best_match].is_continuation

    prefix_hash, popularity = None, 0.0
    is_first_turn = not is_continuation or max_cached_bytes == size
    has_other_clients = is_interleaved or first_turns.has_interleaved_turns
    if is_first_turn and (has_other_clients or spreading.needs_second_replica(size, best_match, matches)):
        prefix_hash = blocks.get_block_hash(max_cached_bytes)
        popularity = first_turns.get_popularity(prefix_hash, max_cached_bytes == size)
        if popularity:  # Many clients send this one prompt.
            is_continuation = False
    if is_continuation:
        if not owner or matches.get(owner, NO_MATCH).local_bytes < matches[best_match].local_bytes:
            owner = best_match
    elif (
        not (owner or popularity)
        and use
        and use.replica is best_match
        and use.size < size <= 2 * max_cached_bytes
    ):
        owner = best_match  # A template may have rewritten the end of the previous turn.
    if owner and (owner not in matches or is_overloaded(owner, candidates)):
        owner = None
    allowed: Collection[Replica] = matches
    if not owner and popularity and 2 * max_cached_bytes >= size:
        allowed = spreading.filter_by_conversation_count(matches, popularity, first_turns)

    forecasts = {replica: forecast_latency(request, replica, matches[replica], now) for replica in allowed}
    costs = _compute_costs(request, forecasts, owner, affinity, now)
    max_tie_cost = min(costs.values()) * TIE_RATIO
    ties = [replica for replica, cost in costs.items() if cost <= max_tie_cost]
    if owner and owner in ties:
        best = owner
    elif len(ties) == 1:
        best = ties[0]
    else:
        best = spreading.break_tie(ties, blocks, request.conversation_key, max_cached_bytes, affinity)
    reason = _get_reason(matches[best], max_cached_bytes, best is owner)
    return Selection(
        best, reason, matches, max_cached_bytes, costs, prefix_hash, is_interleaved, forecasts[best], use
    )


def _compute_costs(
    request: Request,
    forecasts: Mapping[Replica, Forecast],
    owner: Replica | None,
    affinity: AffinityTable,
    now: float,
) -> dict[Replica, float]:
    """Completes the forecasts. The cost of a replica that cannot win is only a lower bound."""
    miss_s, reuse, costs = MISS_WEIGHT * request.slo.ttft_s, affinity.reuse, {}
    request_rate = sum([replica.load.request_rate for replica in forecasts]) / len(forecasts)
    prefill_price = PREFILL_WEIGHT + miss_s * DISPLACEMENT_SHARE * request_rate
    max_engine_wait_s = admission.MAX_ENGINE_WAIT_SHARE * request.slo.ttft_s
    # Left out of every cost, since it would widen the ties.
    min_prefill_s = min([forecast.prefill_s for forecast in forecasts.values()])
    for replica, forecast in forecasts.items():
        forecast_evictions(request, forecast, reuse, now)
        load, capacity_bytes = replica.load, replica.cache.gpu.capacity_bytes
        occupancy = (load.mean_context_bytes + load.context_bytes) / (2 * capacity_bytes)
        # Later turns will come here too. Moving between two full replicas balances nothing.
        misses = forecast.eviction_harm + (min(1.0, occupancy) if owner else occupancy) ** 2
        if owner not in (None, replica):  # On a replica that is full, it only displaces another request.
            fullness = forecast.queued_s / max_engine_wait_s + (load.mean_context_bytes / capacity_bytes) ** 4
            misses += MIGRATION_MISSES + min(1.0, fullness)
        costs[replica] = (
            forecast.delay_s + prefill_price * (forecast.prefill_s - min_prefill_s) + miss_s * misses
        )
    min_cost, max_ttft_s = inf, (request.arrived_at + request.slo.ttft_s - now) / (1 + MODEL_ERROR)
    for replica in sorted(costs, key=costs.__getitem__):
        if costs[replica] > min_cost * TIE_RATIO:
            break
        forecast = forecasts[replica]
        forecast_misses(request, forecast)
        own_miss = 1.0 if forecast.ttft_s > max_ttft_s else forecast.decode_miss
        costs[replica] += miss_s * max(0.0, forecast.harm + own_miss)
        min_cost = min(min_cost, costs[replica])
    return costs


def _get_reason(match: PrefixMatch, max_cached_bytes: int, is_owner: bool) -> Reason:
    if max_cached_bytes and match.cached_bytes == max_cached_bytes:
        return Reason.PREFIX
    return Reason.CONVERSATION if is_owner else Reason.LOAD if max_cached_bytes else Reason.NEW
