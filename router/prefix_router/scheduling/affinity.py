"""Where recent prompts and conversations went. The scheduler writes it, and policies read it."""

from bisect import bisect_left
from collections.abc import Container, Iterator, Mapping
from math import inf

import msgspec

from prefix_router.protocol.block_hashes import SAMPLED_BLOCKS, BlockHashes
from prefix_router.protocol.lru_cache import LruCache
from prefix_router.scheduling.first_turns import FirstTurnWindow
from prefix_router.scheduling.hash_ring import HashRing
from prefix_router.scheduling.replica import Replica
from prefix_router.scheduling.reuse_estimator import ReuseEstimator

MAX_CONVERSATIONS = 100_000
HINTS_PER_REPLICA = 2048
UNKNOWN_USE_TIME = -inf  # Of a hint restored from KV events.
MAX_COMPARED_REPLICAS = 16  # A larger fleet is sampled, so that a decision costs the same at any size.


class Hint(msgspec.Struct, eq=False, gc=False):
    """The last prompt that had some block."""

    replica: Replica
    size: int
    last_hash: int
    used_at: float  # When its response ended, or else when it was sent.

    def is_continued_by(self, blocks: BlockHashes) -> bool:
        return self.size < blocks.size and blocks.hash_prefix(self.size) == self.last_hash


class AffinityTable:
    def __init__(self) -> None:
        self.replicas: Mapping[str, Replica] = {}
        self.first_turns = FirstTurnWindow()
        self.reuse = ReuseEstimator()
        self.latest_hint: Hint | None = None
        self.last_freed_replica: Replica | None = None  # The likeliest to admit a queued request.
        self._conversations: LruCache[int, str] = LruCache(MAX_CONVERSATIONS)
        self._hints: LruCache[int, Hint] = LruCache(0)  # By block hash. Verified against the index on use.
        self._weights: Mapping[str, float] = {}
        self._ring = HashRing({})

    def set_replicas(self, replicas: Mapping[str, Replica], weights: Mapping[str, float]) -> None:
        self.replicas, self._hints.limit = replicas, HINTS_PER_REPLICA * len(replicas)
        idle = (replica for replica in replicas.values() if replica.is_schedulable and replica.load.is_idle)
        self.last_freed_replica = next(idle, None)  # It may be new, or have recovered.
        if weights is not self._weights:
            self._weights, self._ring = weights, HashRing(weights)

    def walk_ring(self, key: int, candidates: Container[Replica]) -> Iterator[Replica]:
        """`candidates` in the key's consistent-hash order, on which all routers agree."""
        return (replica for name in self._ring.walk(key) if (replica := self.replicas[name]) in candidates)

    def get_owner_name(self, conversation_key: int) -> str | None:
        return self._conversations.get(conversation_key)

    def get_owner(self, conversation_key: int | None) -> Replica | None:
        """The replica that served the conversation last."""
        if conversation_key is None:
            return None
        return self.replicas.get(self._conversations.get(conversation_key, ""))

    def find_previous_use(self, blocks: BlockHashes) -> Hint | None:
        """The earlier prompt that shares the most with this one. It may since have been evicted."""
        return next(filter(None, map(self._hints.get, reversed(blocks.hashes))), None)

    def find_hinted_replicas(self, blocks: BlockHashes) -> list[Replica]:
        hints = self._hints
        indexes = [index for index, block_hash in enumerate(blocks.hashes) if block_hash in hints][-3:]
        hashes = [blocks.hashes[index] for index in indexes]
        next_index = indexes[-1] + 1 if indexes else 0
        if next_index < len(blocks.hashes):
            hashes += [
                last_hash for last_hash in blocks.hash_partial_blocks(next_index) if last_hash in hints
            ]
        return [hints[block_hash].replica for block_hash in hashes]

    def record_placement(
        self, replica: Replica, hashes: list[int], size: int, conversation_key: int | None, now: float
    ) -> Hint:
        if conversation_key is not None:
            self._conversations.put(conversation_key, replica.name)
        hint = self.latest_hint = Hint(replica, size, hashes[-1] if hashes else 0, now)
        if len(hashes) > 1:
            self._hints.put(hashes[-2], hint)  # The last block is partial, so the next turn may not share it.
        if hashes and len(self.replicas) > MAX_COMPARED_REPLICAS:
            count = bisect_left(SAMPLED_BLOCKS, len(hashes))
            for index in SAMPLED_BLOCKS[max(0, count - 3) : count]:
                self._hints.put(hashes[index], hint)
            self._hints.put(hashes[-1], hint)
        return hint

    def restore_owner(self, conversation_key: int, replica: Replica, previous_owner: str | None) -> None:
        """Reverts a conversation's placement on `replica`, unless it has since moved to another."""
        if self._conversations.get(conversation_key) != replica.name:
            return
        if previous_owner is None:
            del self._conversations[conversation_key]
        else:
            self._conversations[conversation_key] = previous_owner
