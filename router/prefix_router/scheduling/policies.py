"""The policies by their YAML names, and the three simple ones."""

from collections.abc import Callable, Sequence
from math import ceil
from weakref import WeakKeyDictionary

from prefix_router.scheduling.affinity import AffinityTable
from prefix_router.scheduling.load_balance import find_least_loaded, is_overloaded
from prefix_router.scheduling.policy import Policy, Reason, Selection
from prefix_router.scheduling.prefix_policy import PrefixPolicy
from prefix_router.scheduling.replica import Replica
from prefix_router.scheduling.request import Request

RING_LOAD_BOUND = 1.25
RING_KEY_BLOCKS = 8  # The first 2 KB.


class LeastLoadPolicy:
    def select(
        self, request: Request, candidates: Sequence[Replica], affinity: AffinityTable, now: float
    ) -> Selection:
        return Selection(find_least_loaded(candidates), Reason.LEAST_LOAD)


class RoundRobinPolicy:
    """Smooth weighted round robin: each request goes to the replica with the most credit."""

    def __init__(self) -> None:
        self._credits: WeakKeyDictionary[Replica, float] = WeakKeyDictionary()

    def select(
        self, request: Request, candidates: Sequence[Replica], affinity: AffinityTable, now: float
    ) -> Selection:
        credits = {replica: self._credits.get(replica, 0.0) + replica.weight for replica in candidates}
        best = max(credits, key=credits.__getitem__)
        credits[best] -= sum([replica.weight for replica in candidates])
        self._credits.update(credits)
        return Selection(best, Reason.ROUND_ROBIN)


class RingPolicy:
    """Consistent hashing with bounded loads. A conversation stays on the replica that last served it."""

    def select(
        self, request: Request, candidates: Sequence[Replica], affinity: AffinityTable, now: float
    ) -> Selection:
        blocks, key = request.prompt.blocks, request.conversation_key
        owner, matches, max_cached_bytes = affinity.get_owner(key), {}, 0
        if key is None:
            if blocks is None:
                return Selection(find_least_loaded(candidates), Reason.LEAST_LOAD)
            key = blocks.hashes[:RING_KEY_BLOCKS][-1]
            matches = {replica: replica.cache.match(blocks) for replica in candidates}
            best_match = max(matches, key=matches.__getitem__)
            max_cached_bytes, is_continuation = (
                matches[best_match].cached_bytes,
                matches[best_match].is_continuation,
            )
            owner = best_match if is_continuation else None
        if owner and owner in candidates and not is_overloaded(owner, candidates):
            return Selection(owner, Reason.RING, matches, max_cached_bytes)
        mean_load = (sum([r.load.total_in_flight for r in candidates]) + 1) / sum(
            [r.weight for r in candidates]
        )
        under_bound = {
            r for r in candidates if r.load.total_in_flight < ceil(RING_LOAD_BOUND * mean_load * r.weight)
        }
        best = next(affinity.walk_ring(key, under_bound))
        preferred = owner if owner in candidates else next(affinity.walk_ring(key, candidates))
        return Selection(best, Reason.RING if best is preferred else Reason.LOAD, matches, max_cached_bytes)


POLICIES: dict[str, Callable[[], Policy]] = {
    "prefix": PrefixPolicy,
    "ring": RingPolicy,
    "least_load": LeastLoadPolicy,
    "round_robin": RoundRobinPolicy,
}
