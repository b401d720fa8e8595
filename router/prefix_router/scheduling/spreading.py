"""Spreads new conversations, each of which will stay on the replica where it starts."""

from bisect import bisect_right
from collections.abc import Collection, Sequence

from prefix_router.protocol.block_hashes import BLOCK_OFFSETS, BlockHashes
from prefix_router.scheduling.affinity import MAX_COMPARED_REPLICAS, AffinityTable
from prefix_router.scheduling.first_turns import FirstTurnWindow
from prefix_router.scheduling.load_balance import find_least_loaded
from prefix_router.scheduling.replica import Replica

# A first turn avoids replicas with over SPREAD_FACTOR x the fewest conversations + SPREAD_SLACK / popularity.
SPREAD_FACTOR = 1.25
SPREAD_SLACK = 3


def needs_second_replica(size: int, best_match: Replica, replicas: Collection[Replica]) -> bool:
    """A single sequential client gains nothing from one, until the cache of the first is full."""
    return (
        any(replica.load.total_in_flight for replica in replicas)
        or best_match.cache.largest_local_tier.free_bytes <= size
    )


def filter_by_conversation_count(
    replicas: Collection[Replica], popularity: float, first_turns: FirstTurnWindow
) -> list[Replica]:
    """Spreading may cost a copy of the shared prefix, so a rarer prefix is allowed more imbalance."""

    def count_conversations(replica: Replica) -> float:
        penalty = max(1.0, replica.cost_model.latency_factor / SPREAD_FACTOR)  # A slow replica gets fewer.
        recent_count = first_turns.count_on_replica(replica.name) * penalty
        return (recent_count + 2 * replica.load.total_in_flight) / replica.weight

    counts = {replica: count_conversations(replica) for replica in replicas}
    max_count = SPREAD_FACTOR * min(counts.values()) + SPREAD_SLACK / popularity
    return [replica for replica in replicas if counts[replica] <= max_count]


def break_tie(
    ties: Sequence[Replica],
    blocks: BlockHashes,
    conversation_key: int | None,
    max_cached_bytes: int,
    affinity: AffinityTable,
) -> Replica:
    """By ring order among the replicas with free cache, or else to the least recently used cache."""
    with_free_cache = [r for r in ties if r.cache.largest_local_tier.free_bytes > blocks.size]
    if not with_free_cache:
        best = min(ties, key=lambda replica: replica.cache.largest_local_tier.oldest_idle_at)
    elif len(affinity.replicas) > MAX_COMPARED_REPLICAS:  # Finding so small a sample on the ring is slow.
        best = find_least_loaded(with_free_cache)
    else:
        first_uncached = min(bisect_right(BLOCK_OFFSETS, max_cached_bytes), len(blocks.hashes)) - 1
        best = next(affinity.walk_ring(conversation_key or blocks.hashes[first_uncached], with_free_cache))
    # A replica that rejects everything keeps its cache free or old, and would win every tie.
    return find_least_loaded(ties) if best.last_attempt_failed else best
