"""One replica's cache tiers: GPU memory, a CPU tier, and a store that it may share with other replicas.

vLLM copies a prompt's blocks to its lower tiers as it computes them, and not when it evicts them. So each
tier is a separate LRU cache that repeats the one above, and only the GPU holds generated tokens.
"""

from itertools import takewhile
from typing import Protocol

import msgspec

from prefix_router.kvcache.approximate_index import ApproximateCacheIndex, BlockRange
from prefix_router.kvcache.checkpoints import StateCheckpoints
from prefix_router.kvcache.index import CacheMatch
from prefix_router.protocol.block_hashes import BlockHashes


class PrefixMatch(msgspec.Struct, frozen=True, order=True, gc=False):
    """How much of a prompt one replica has cached. `gpu_bytes <= local_bytes <= cached_bytes`."""

    cached_bytes: int = 0  # In any tier.
    is_continuation: bool = False  # They contain the whole of an earlier prompt (a previous turn).
    local_bytes: int = 0  # In the GPU or the CPU tier. The rest is in the store.
    gpu_bytes: int = 0
    # The end of `cached_bytes` that is computed again, since window or Mamba layers kept no state for it.
    # Sending the prompt here anyway makes the engine keep that state, so later prompts hit.
    stateless_bytes: int = 0
    exact_tokens: int = 0  # The tokens that will hit, if an exact index knows them. Otherwise 0.

    @property
    def hit_bytes(self) -> int:
        """What the engine will not compute."""
        return self.cached_bytes - self.stateless_bytes

    @property
    def loaded_bytes(self) -> int:
        """What has to be copied to the GPU first."""
        return max(0, self.cached_bytes - self.stateless_bytes - self.gpu_bytes)


NO_MATCH = PrefixMatch()


class ExactIndex(Protocol):
    """A replica's cache contents, as its KV events report them."""

    def correct_match(self, blocks: BlockHashes, estimate: PrefixMatch) -> PrefixMatch:
        """`estimate` is the approximate indexes' result, and stands wherever the events say nothing."""


class TieredAllocation(msgspec.Struct, gc=False):
    gpu_range: BlockRange
    lower_ranges: list[tuple[ApproximateCacheIndex, BlockRange]]
    checkpoint_hashes: list[int] | None = None


class TieredCache:
    """Every allocation is ended by `release`, after `revert` if the engine did not compute it."""

    def __init__(self, gpu_capacity_bytes: int) -> None:
        self.gpu = ApproximateCacheIndex(gpu_capacity_bytes)
        self.cpu: ApproximateCacheIndex | None = None
        self.store: ApproximateCacheIndex | None = None
        self.checkpoints: StateCheckpoints | None = None  # Only for a model with window or Mamba layers.
        self.exact_index: ExactIndex | None = None

    @property
    def largest_local_tier(self) -> ApproximateCacheIndex:
        """The tier whose evictions cause misses."""
        return self.cpu if self.cpu and self.cpu.capacity_bytes > self.gpu.capacity_bytes else self.gpu

    def match(self, blocks: BlockHashes) -> PrefixMatch:
        if blocks.skips_cache_lookup:
            return NO_MATCH
        gpu = local = best = self.gpu.match(blocks)
        if self.cpu:
            local = best = max(gpu, self.cpu.match(blocks))
        if self.store:
            best = max(local, self.store.match(blocks))
        stateless_bytes = 0
        if self.checkpoints and best[0] and not best[1]:  # A previous turn ends at a checkpoint.
            evicted_before = (self.store or self.largest_local_tier).evicted_before
            stateless_bytes = best[0] - self.checkpoints.find_hit_bytes(blocks, best[0], evicted_before)
        estimate = PrefixMatch(*best, local[0], gpu[0], stateless_bytes)
        return self.exact_index.correct_match(blocks, estimate) if self.exact_index else estimate

    def match_previous_turn(self, blocks: BlockHashes, size: int) -> PrefixMatch | None:
        """As `match`, if the earlier prompt that consists of the first `size` bytes is still cached whole."""
        last_hash = blocks.hash_prefix(size)
        if not (self.exact_index or blocks.skips_cache_lookup):
            if last_hash in self.gpu:
                return PrefixMatch(size, True, size, size)
            if not (self.cpu and last_hash in self.cpu):
                return None
        match = self.match(blocks)
        return match if match.is_continuation and match.local_bytes >= size else None

    def allocate(
        self, blocks: BlockHashes, match: PrefixMatch, output_bytes: int, now: float
    ) -> TieredAllocation:
        """Records that a prompt was sent to the replica, with an output expected to take `output_bytes`."""
        gpu_match: CacheMatch = match.cached_bytes, match.is_continuation
        if match.gpu_bytes < match.cached_bytes or self.exact_index or blocks.skips_cache_lookup:
            gpu_match = self.gpu.match(blocks)
        allocation = TieredAllocation(
            self.gpu.allocate(blocks, gpu_match, output_bytes, now),
            [(tier, tier.allocate(blocks, tier.match(blocks), 0, now)) for tier in self._list_lower_tiers()],
        )
        if self.checkpoints:
            sizes = {match.hit_bytes, match.cached_bytes, blocks.size} - {0}
            allocation.checkpoint_hashes = [blocks.hash_prefix(size) for size in sizes]
            self.checkpoints.record_use(allocation.checkpoint_hashes, now)
        return allocation

    def release(self, allocation: TieredAllocation, retained_bytes: int | None, now: float) -> None:
        """The request left its first `retained_bytes` cached. None means all that it allocated."""
        self.gpu.release(allocation.gpu_range, retained_bytes, now)
        if self.checkpoints and allocation.checkpoint_hashes:
            self.checkpoints.record_use(allocation.checkpoint_hashes, now)
        for tier, block_range in allocation.lower_ranges:
            is_whole = retained_bytes is None or retained_bytes >= block_range.prompt_size
            tier.release(block_range, None if is_whole else retained_bytes, now)

    def revert(self, allocation: TieredAllocation, now: float) -> None:
        """Undoes `allocate`, including the evictions that it caused."""
        for tier, block_range in (self.gpu, allocation.gpu_range), *allocation.lower_ranges:
            tier.revert(block_range, now)

    def insert_remote(self, hashes: list[int], size: int, output_bytes: int, now: float) -> None:
        """Records another router's prompt."""
        if self.checkpoints:
            cached_hashes = list(takewhile(self.largest_local_tier.__contains__, hashes))
            self.checkpoints.record_use([*cached_hashes[-1:], hashes[-1]], now)
        self.gpu.insert_remote(hashes, size, output_bytes, now)
        for tier in self._list_lower_tiers():
            tier.insert_remote(hashes, size, 0, now)

    def compact(self) -> None:
        for tier in self.gpu, *self._list_lower_tiers():
            tier.compact()

    def _list_lower_tiers(self) -> list[ApproximateCacheIndex]:
        return [tier for tier in (self.cpu, self.store) if tier]
