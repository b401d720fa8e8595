"""Where a model with sliding-window or Mamba layers can resume a prompt.

vLLM keeps those layers' state at two checkpoints for each request: the prompt's end, and the end of the
prefix that the full-attention layers had cached (a junction). A hit ends at a checkpoint. So a shared system
prompt misses twice, and a prompt whose last blocks were evicted falls back to a junction.
"""

from bisect import bisect_right
from math import inf

from prefix_router.protocol.block_hashes import BLOCK_OFFSETS, BlockHashes
from prefix_router.protocol.lru_cache import LruCache

MAX_CHECKPOINTS = 16_384


class StateCheckpoints:
    def __init__(self) -> None:
        self._used_at: LruCache[int, float] = LruCache(MAX_CHECKPOINTS)  # By the hash of the prefix.

    def record_use(self, prefix_hashes: list[int], now: float) -> None:
        for prefix_hash in prefix_hashes:
            self._used_at.put(prefix_hash, now)

    def find_hit_bytes(self, blocks: BlockHashes, cached_bytes: int, evicted_before: float) -> int:
        """The longest part of `cached_bytes` that ends at a checkpoint used since `evicted_before`."""
        used_at, block_count = self._used_at, bisect_right(BLOCK_OFFSETS, cached_bytes) - 1

        def is_kept(prefix_hash: int) -> bool:
            return used_at.get(prefix_hash, -inf) > evicted_before

        if is_kept(blocks.hash_prefix(cached_bytes)):
            return cached_bytes
        # The index drops a previous turn's partial last block, but its checkpoint remains.
        if block_count < len(blocks.hashes) and any(
            map(is_kept, used_at.keys() & blocks.hash_partial_blocks(block_count))
        ):
            return cached_bytes
        counts = range(block_count, 0, -1)
        return next((BLOCK_OFFSETS[count] for count in counts if is_kept(blocks.hashes[count - 1])), 0)
