"""Other routers' selection rules, for comparison. None of them queues a request.

Each gets its best case: session IDs, exact token counts and, where it would subscribe to KV events, the true
contents of every cache, in both tiers.
"""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from math import sqrt
from random import Random

from prefix_router.scheduling.affinity import AffinityTable
from prefix_router.scheduling.attempt import Attempt
from prefix_router.scheduling.policy import Reason, Selection
from prefix_router.scheduling.replica import Replica
from prefix_router.scheduling.request import Request
from prefix_router.simulation.engine import Engine
from prefix_router.simulation.workload import WorkloadRequest


class BaselinePolicy(ABC):
    """A policy that reads the simulator's own request instead of the prompt text."""

    request: WorkloadRequest
    engines: Mapping[str, Engine]
    random: Random

    def select(
        self, request: Request, candidates: Sequence[Replica], affinity: AffinityTable, now: float
    ) -> Selection:
        # Shuffled, so that ties favor no replica.
        return Selection(
            self.select_replica(self.random.sample(candidates, len(candidates))), Reason.LEAST_LOAD
        )

    def record_attempt(self, attempt: Attempt) -> None:  # noqa: B027
        """Called right after `select`."""

    @abstractmethod
    def select_replica(self, replicas: list[Replica]) -> Replica: ...


class SglangCacheAware(BaselinePolicy):
    """The longest match's owner, if the match is long enough and load is even. Else the least loaded."""

    def __init__(self, cache_threshold: float = 0.3, balance_abs: int = 64, balance_rel: float = 1.5) -> None:
        self.cache_threshold = cache_threshold
        self.balance_abs = balance_abs
        self.balance_rel = balance_rel
        self._owners: dict[int, Replica] = {}

    def select_replica(self, replicas: list[Replica]) -> Replica:
        blocks = self.request.block_ids
        matched = bisect_left(blocks, True, key=lambda block: block not in self._owners)
        chosen = min(replicas, key=lambda replica: replica.load.in_flight)
        matched_tokens = matched * self.engines[chosen.name].profile.block_tokens
        if matched_tokens > self.cache_threshold * self.request.prompt_tokens:
            owner = self._owners[blocks[matched - 1]]
            if not self.is_imbalanced(owner, [replica.load.in_flight for replica in replicas]):
                chosen = owner
        self._owners.update(dict.fromkeys(blocks, chosen))
        return chosen

    def is_imbalanced(self, owner: Replica, loads: list[int]) -> bool:
        return max(loads) - min(loads) > self.balance_abs and max(loads) > min(loads) * self.balance_rel


class SmgCacheAware(SglangCacheAware):
    """The same, but only an owner that is itself well above the mean load is skipped."""

    def is_imbalanced(self, owner: Replica, loads: list[int]) -> bool:
        mean = sum(loads) / len(loads)
        margin = min(self.balance_abs, max(4, 2 * sqrt(mean)))
        return owner.load.in_flight > mean + margin and owner.load.in_flight > mean * self.balance_rel


class StickyLeastLoaded(BaselinePolicy):
    """vllm-router: a session stays on the replica that had the fewest sessions when it began."""

    def __init__(self) -> None:
        self._session_replicas: dict[int, Replica] = {}
        self._sessions: Counter[Replica] = Counter()

    def select_replica(self, replicas: list[Replica]) -> Replica:
        replica = self._session_replicas.get(self.request.session_id)
        if replica is None:
            replica = self._session_replicas[self.request.session_id] = min(
                replicas, key=self._sessions.__getitem__
            )
            self._sessions[replica] += 1
        return replica


class _LowestCost(BaselinePolicy):
    def __init__(self) -> None:
        # Each unfinished attempt, with its uncached tokens and its prompt tokens.
        self._attempts: defaultdict[Replica, list[tuple[Attempt, int, int]]] = defaultdict(list)

    def select_replica(self, replicas: list[Replica]) -> Replica:
        return min(replicas, key=self._compute_replica_cost)

    def record_attempt(self, attempt: Attempt) -> None:
        uncached_tokens = self._count_uncached_tokens(attempt.replica)
        self._attempts[attempt.replica].append((attempt, uncached_tokens, self.request.prompt_tokens))

    @abstractmethod
    def compute_cost(self, prefill_tokens: int, active_tokens: int, in_flight: int) -> int: ...

    def _compute_replica_cost(self, replica: Replica) -> int:
        running = self._attempts[replica] = [
            entry for entry in self._attempts[replica] if not entry[0].outcome
        ]
        queued_tokens = sum(uncached for attempt, uncached, _ in running if attempt.first_token_at is None)
        prefill_tokens = queued_tokens + self._count_uncached_tokens(replica)
        return self.compute_cost(prefill_tokens, sum(tokens for _, _, tokens in running), len(running))

    def _count_uncached_tokens(self, replica: Replica) -> int:
        """A token in the CPU tier counts as the ratio of its load time to its prefill time."""
        engine, block_ids = self.engines[replica.name], self.request.block_ids
        profile = engine.profile
        gpu_block_count = len(engine.block_pool.find_cached_prefix(block_ids))
        cpu_block_count = len(engine.cpu_tier.find_cached_prefix(block_ids[gpu_block_count:]))
        saved_share = (
            1 - profile.load_token_s / profile.token_s if profile.load_token_s < profile.token_s else 0
        )
        cached_tokens = int((gpu_block_count + saved_share * cpu_block_count) * profile.block_tokens)
        return max(1, self.request.prompt_tokens - cached_tokens)


class LMetric(_LowestCost):
    def compute_cost(self, prefill_tokens: int, active_tokens: int, in_flight: int) -> int:
        return prefill_tokens * (in_flight + 1)


class Dynamo(_LowestCost):
    def compute_cost(self, prefill_tokens: int, active_tokens: int, in_flight: int) -> int:
        return prefill_tokens + active_tokens


BASELINE_POLICIES: dict[str, Callable[[], BaselinePolicy]] = {
    "sglang-router": SglangCacheAware,
    "smg": SmgCacheAware,
    "vllm-router": StickyLeastLoaded,
    "lmetric": LMetric,
    "dynamo": Dynamo,
}
