"""A model of vLLM's KV cache block pool, with prefix caching.

A block is empty, in use (reference count above 0) or evictable (reference count 0, but still cached under a
hash). Allocation takes empty blocks first, then evicts in LRU order. A hash that is computed twice is cached
in two blocks.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence


class BlockPool:
    def __init__(self, block_count: int, on_evict: Callable[[int], None] | None = None) -> None:
        self.block_count = block_count
        self._on_evict = on_evict  # Takes the evicted block's hash.
        self._ref_counts = [0] * block_count
        self._hash_by_block: list[int | None] = [None] * block_count
        self._blocks_by_hash: dict[int, list[int]] = {}
        self._empty_blocks = list(range(block_count))
        self._evictable_blocks: OrderedDict[int, None] = OrderedDict()  # Least recently used first.

    @property
    def free_block_count(self) -> int:
        return len(self._empty_blocks) + len(self._evictable_blocks)

    def find_cached_prefix(self, block_hashes: Sequence[int]) -> list[int]:
        """Returns the IDs of the blocks that hold the longest cached prefix of `block_hashes`."""
        hit_blocks = []
        for block_ids in map(self._blocks_by_hash.get, block_hashes):
            if block_ids is None:
                break
            hit_blocks.append(block_ids[0])
        return hit_blocks

    def count_free_blocks_excluding(self, block_ids: list[int]) -> int:
        return self.free_block_count - sum(map(self._evictable_blocks.__contains__, block_ids))

    def acquire_blocks(self, block_ids: list[int]) -> None:
        """Adds a reference to each cached block, which protects it from eviction."""
        ref_counts, evictable_blocks = self._ref_counts, self._evictable_blocks
        for block_id in block_ids:
            if not ref_counts[block_id]:
                del evictable_blocks[block_id]
            ref_counts[block_id] += 1

    def allocate_blocks(self, count: int) -> list[int]:
        empty_blocks = self._empty_blocks
        block_ids = [empty_blocks.pop() if empty_blocks else self._evict_block() for _ in range(count)]
        for block_id in block_ids:
            self._ref_counts[block_id] = 1
        return block_ids

    def cache_blocks(self, block_ids: list[int], block_hashes: Sequence[int]) -> None:
        """Registers full blocks under their hashes, so that `find_cached_prefix` finds them."""
        for block_id, block_hash in zip(block_ids, block_hashes, strict=True):
            self._hash_by_block[block_id] = block_hash
            self._blocks_by_hash.setdefault(block_hash, []).append(block_id)

    def release_blocks(self, block_ids: list[int]) -> None:
        """Drops one reference to each block, in reverse order, so a sequence's tail is evicted first."""
        ref_counts, hash_by_block = self._ref_counts, self._hash_by_block
        evictable_blocks = self._evictable_blocks
        for block_id in reversed(block_ids):
            ref_counts[block_id] -= 1
            if ref_counts[block_id]:
                continue
            if hash_by_block[block_id] is None:
                self._empty_blocks.append(block_id)
            else:
                evictable_blocks[block_id] = None

    def _evict_block(self) -> int:
        block_id, _ = self._evictable_blocks.popitem(last=False)
        block_hash = self._hash_by_block[block_id]
        assert block_hash is not None
        self._hash_by_block[block_id] = None
        duplicates = self._blocks_by_hash.pop(block_hash)
        if len(duplicates) > 1:
            duplicates.remove(block_id)
            self._blocks_by_hash[block_hash] = duplicates
        if self._on_evict:
            self._on_evict(block_hash)
        return block_id
