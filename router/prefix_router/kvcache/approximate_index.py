"""A CacheIndex inferred from the requests sent to a replica, with the engine's own eviction order.

Invariants:
- Every cached block belongs to exactly one BlockRange: a contiguous part of the prompt that used it last.
- A range is active while its request is in flight, and idle afterwards.
- Idle ranges are evicted least recently used first, tail before head. So a block is present only together
  with all the blocks before it.
"""

from bisect import bisect_left, bisect_right
from collections import OrderedDict, deque
from collections.abc import Sequence
from itertools import repeat, takewhile
from math import inf

from prefix_router.kvcache.index import CacheMatch
from prefix_router.protocol.block_hashes import BLOCK_OFFSETS, BlockHashes

MAX_IDLE_RANGES = 16_384


class BlockRange:
    """The blocks in `hashes`, which begin at block `first_block`, and the bytes from `start` to `end`."""

    __slots__ = (
        "cached_bytes",
        "end",
        "first_block",
        "hashes",
        "previous_turn",
        "prompt_hashes",
        "prompt_size",
        "start",
        "used_at",
    )

    def activate(self, hashes: list[int], prompt_size: int, output_bytes: int, now: float) -> None:
        self.prompt_hashes: list[int] | None = hashes  # The whole prompt's. None once the range is idle.
        self.hashes = hashes[:]
        self.first_block = self.start = 0
        self.prompt_size = prompt_size
        self.end = prompt_size + output_bytes  # The engine caches the output too.
        self.used_at = now
        # For `revert`: the bytes that were cached before, and the last hash and end of the previous turn.
        self.cached_bytes = 0
        self.previous_turn: tuple[int, int] | None = None


class ApproximateCacheIndex:
    def __init__(self, capacity_bytes: int) -> None:
        self.capacity_bytes = capacity_bytes
        self.active_bytes = self.idle_bytes = 0
        self.evicted_before = -inf  # When the blocks that were evicted last had been used.
        self._owners: dict[int, BlockRange] = {}  # By block hash.
        self._active: dict[BlockRange, bool] = {}  # Whether the request is this router's.
        self._idle: OrderedDict[BlockRange, None] = OrderedDict()  # Least recently used first.
        # For each other router, its prompts in flight by last hash, with their ranges once inserted.
        self._remote_ranges: dict[bytes, dict[int, BlockRange | None]] = {}
        # The undo log for `revert`: a range, its `used_at`, its `end` before and after, the hashes removed.
        self._evictions: deque[tuple[BlockRange, float, int, int, list[int]]] = deque(maxlen=MAX_IDLE_RANGES)

    def __contains__(self, block_hash: int) -> bool:
        return block_hash in self._owners

    @property
    def free_bytes(self) -> int:
        return self.capacity_bytes - self.active_bytes - self.idle_bytes

    def can_allocate(self, size: int, idle_before: float) -> bool:
        shortfall = size - self.free_bytes
        for block_range in self._idle:
            if shortfall <= 0 or block_range.used_at > idle_before:
                break
            shortfall -= block_range.end - block_range.start
        return shortfall <= 0

    @property
    def oldest_idle_at(self) -> float:
        return next((block_range.used_at for block_range in self._idle), inf)

    def sum_active_prompt_bytes(self) -> int:
        return sum([block_range.prompt_size for block_range in self._active])

    def list_local_last_hashes(self) -> list[int]:
        return [
            block_range.prompt_hashes[-1]
            for block_range, is_local in self._active.items()
            if is_local and block_range.prompt_hashes
        ]

    def match(self, blocks: BlockHashes) -> CacheMatch:
        hashes, owners = blocks.hashes, self._owners
        block_count = self._count_cached_blocks(hashes)
        if block_count < len(hashes):
            partial_hashes = blocks.hash_partial_blocks(block_count)
            if not owners.keys().isdisjoint(partial_hashes):
                return max(size for last_hash, size in partial_hashes.items() if last_hash in owners), True
        if not block_count:
            return 0, False
        size = min(BLOCK_OFFSETS[block_count], blocks.size)
        return size, owners[hashes[block_count - 1]].prompt_size == size

    def get_stack_distance(self, blocks: BlockHashes, cached_bytes: int) -> int:
        block_range = self._owners.get(blocks.hash_prefix(cached_bytes))
        if block_range is None or block_range not in self._idle:
            return 0
        newer = takewhile(lambda other: other is not block_range, reversed(self._idle))
        return (
            self.active_bytes
            + cached_bytes
            - block_range.start
            + sum([other.end - other.start for other in newer])
        )

    def allocate(self, blocks: BlockHashes, match: CacheMatch, output_bytes: int, now: float) -> BlockRange:
        cached_bytes, is_continuation = match
        previous_turn = self._drop_previous_turn_tail(blocks, cached_bytes) if is_continuation else None
        block_range = self._activate(blocks.hashes, blocks.size, output_bytes, now)
        block_range.cached_bytes, block_range.previous_turn = cached_bytes, previous_turn
        return block_range

    def insert_remote(self, hashes: list[int], size: int, output_bytes: int, now: float) -> None:
        block_range, last_hash = self._activate(hashes, size, output_bytes, now, is_local=False), hashes[-1]
        for ranges in self._remote_ranges.values():
            if (
                last_hash in ranges
            ):  # A repeated prompt now owns the blocks, so it replaces the earlier range.
                earlier, ranges[last_hash] = ranges[last_hash], block_range
                if earlier is None:
                    return
                block_range = earlier
        self.release(block_range, None, now)

    def set_remote_prompts(self, router_id: bytes, last_hashes: Sequence[int], now: float) -> None:
        ranges = self._remote_ranges.pop(router_id, {})
        for finished_hash in ranges.keys() - last_hashes:
            if block_range := ranges.pop(finished_hash):
                self.release(block_range, None, now)
        if last_hashes:
            self._remote_ranges[router_id] = dict.fromkeys(last_hashes) | ranges

    def compact(self) -> None:
        self._evict_excess()
        self._drop_orphans()
        self._trim_undo_log()

    def release(self, block_range: BlockRange, retained_bytes: int | None, now: float) -> None:
        if block_range not in self._active:
            return
        if retained_bytes is not None:
            self._remove_tail(block_range, max(retained_bytes, block_range.start))
        if block_range.first_block:
            self._reclaim_prefix(block_range)
        del self._active[block_range]
        self.active_bytes -= block_range.end - block_range.start
        block_range.prompt_hashes, block_range.used_at = None, now
        if block_range.end > block_range.start:
            self._idle[block_range] = None
            self.idle_bytes += block_range.end - block_range.start
        self._evict_excess()

    def revert(self, block_range: BlockRange, now: float) -> None:
        hashes, cached_bytes = block_range.prompt_hashes, block_range.cached_bytes
        previous_turn = block_range.previous_turn
        if hashes is None or block_range not in self._active:
            return
        first_added = bisect_right(BLOCK_OFFSETS, cached_bytes) - 1
        added = slice(first_added, first_added + 1)
        overlapping = [
            other
            for other in self._active
            if other is not block_range and self._get_prefix_owner(other) is block_range
        ]
        for other in self._active:
            if other.prompt_hashes and other.prompt_hashes[added] == hashes[added] != []:
                other.cached_bytes = min(other.cached_bytes, cached_bytes)
        max_restored_bytes = block_range.prompt_size + block_range.end - cached_bytes
        self.release(block_range, cached_bytes, now)
        for other in overlapping:  # It may be reverted too, and can then remove only blocks that it owns.
            self._reclaim_prefix(other)
        if previous_turn and cached_bytes:
            last_hash, end = previous_turn
            previous = self._activate(
                [*hashes[: bisect_left(BLOCK_OFFSETS, cached_bytes) - 1], last_hash], cached_bytes, 0, now
            )
            self.release(previous, max(cached_bytes, end), now)
        self._restore_evictions(max_restored_bytes)

    def _activate(
        self, hashes: list[int], size: int, output_bytes: int, now: float, is_local: bool = True
    ) -> BlockRange:
        """Gives all the prompt's blocks to one active range."""
        block_count = self._count_cached_blocks(hashes)
        block_range = self._get_owner(hashes, block_count)
        if (
            block_range
            and block_range.prompt_hashes is None
            and block_range.first_block + len(block_range.hashes) == block_count
        ):
            # Reusing the previous turn's range saves rewriting its blocks' entries.
            self._resize(block_range, 0, 0)
            block_count, changed = (
                block_range.first_block,
                hashes[: block_range.first_block] + hashes[block_count:],
            )
        else:
            block_range, changed = BlockRange(), hashes
        while owner := self._get_owner(hashes, block_count):
            block_count = self._remove_head(owner, block_count)
        self._owners.update(zip(changed, repeat(block_range)))
        block_range.activate(hashes, size, output_bytes, now)
        self._active[block_range] = is_local
        self.active_bytes += block_range.end
        self._evict_excess()
        return block_range

    def _drop_previous_turn_tail(self, blocks: BlockHashes, size: int) -> tuple[int, int] | None:
        """Drops the partial last block and the output of the previous turn, which has `size` bytes.

        Returns that turn's last hash and end if it was idle, so that `revert` can restore it.
        """
        block_start = BLOCK_OFFSETS[bisect_right(BLOCK_OFFSETS, size) - 1]
        last_hash = blocks.hash_prefix(size) if size else blocks.seed
        owner = self._owners.get(last_hash)
        if owner is None or owner not in self._idle:
            return None
        previous_turn = last_hash, owner.end
        if block_start < size < blocks.size:
            self._remove_tail(owner, max(owner.start, block_start))
        return previous_turn

    def _evict_excess(self) -> None:
        while self._idle:
            excess = self.active_bytes + self.idle_bytes - self.capacity_bytes
            oldest = next(iter(self._idle))
            if len(self._idle) > MAX_IDLE_RANGES:
                excess = oldest.end
            if excess <= 0:
                return
            # A request that has been running for longer may still be using these blocks.
            for block_range in self._active:
                if block_range.used_at > oldest.used_at:
                    break
                self._reclaim_prefix(block_range)
            if oldest in self._idle:
                end, self.evicted_before = oldest.end, oldest.used_at
                removed = self._remove_tail(oldest, max(oldest.start, end - excess))
                self._evictions.append((oldest, oldest.used_at, end, oldest.end, removed))

    def _trim_undo_log(self) -> None:
        """Keeps only the evictions that reverting every request in flight could undo."""
        restorable_bytes, kept_count = self.active_bytes, 0
        for _, _, old_end, new_end, _ in reversed(self._evictions):
            if restorable_bytes <= 0:
                break
            restorable_bytes -= old_end - new_end
            kept_count += 1
        for _ in range(len(self._evictions) - kept_count):
            self._evictions.popleft()

    def _drop_orphans(self) -> None:
        """Hash collisions can leave entries that no range lists, which eviction would never remove."""
        whole_blocks = (self.active_bytes + self.idle_bytes) // BLOCK_OFFSETS[1]
        if len(self._owners) > whole_blocks + len(self._active) + len(self._idle):
            self._owners = {
                block_hash: block_range
                for block_range in (*self._idle, *self._active)
                for block_hash in block_range.hashes
            }

    def _restore_evictions(self, max_bytes: int) -> None:
        """Refills free capacity with the latest evictions, except those of ranges that were used since."""
        while self._evictions and max_bytes > 0 and self.free_bytes > 0:
            block_range, used_at, old_end, new_end, removed = self._evictions.pop()
            is_unchanged = block_range.prompt_hashes is None and (block_range.used_at, block_range.end) == (
                used_at,
                new_end,
            )
            if is_unchanged and old_end > new_end and self._owners.keys().isdisjoint(removed):
                self._owners.update(zip(removed, repeat(block_range)))
                block_range.hashes += removed
                self._resize(block_range, block_range.start, old_end)
                self._idle[block_range] = None
                self._idle.move_to_end(block_range, last=False)
                max_bytes -= old_end - new_end
        self._evict_excess()

    def _get_prefix_owner(self, block_range: BlockRange) -> BlockRange | None:
        return (
            self._get_owner(block_range.prompt_hashes, block_range.first_block)
            if block_range.prompt_hashes
            else None
        )

    def _count_cached_blocks(self, hashes: list[int]) -> int:
        owners = self._owners
        if not hashes or hashes[0] not in owners:
            return 0
        # A block is present only with all before it, so from the end the absent ones come first.
        return len(hashes) - bisect_right(hashes[::-1], False, key=owners.__contains__)

    def _get_owner(self, hashes: list[int], block_count: int) -> BlockRange | None:
        """The range that has block `block_count - 1`. Hashes can collide, so its position is checked."""
        block_range = self._owners.get(hashes[block_count - 1]) if block_count else None
        return (
            block_range
            if block_range
            and block_range.first_block < block_count <= block_range.first_block + len(block_range.hashes)
            else None
        )

    def _reclaim_prefix(self, block_range: BlockRange) -> None:
        """Extends an active range over the preceding blocks that idle ranges own."""
        hashes, block_count = block_range.prompt_hashes, block_range.first_block
        assert hashes is not None
        while (owner := self._get_owner(hashes, block_count)) and owner in self._idle:
            block_count = self._remove_head(owner, block_count)
        if block_count < block_range.first_block:
            reclaimed = hashes[block_count : block_range.first_block]
            self._owners.update(zip(reclaimed, repeat(block_range)))
            block_range.hashes[:0] = reclaimed
            self.active_bytes += block_range.start - BLOCK_OFFSETS[block_count]
            block_range.first_block, block_range.start = block_count, BLOCK_OFFSETS[block_count]

    def _remove_head(self, block_range: BlockRange, block_count: int) -> int:
        """Removes the first `block_count` blocks from the range. Returns its previous `first_block`."""
        first_block, start = block_range.first_block, min(BLOCK_OFFSETS[block_count], block_range.prompt_size)
        del block_range.hashes[: block_count - first_block]
        block_range.first_block = block_count
        self._resize(
            block_range,
            start,
            block_range.end if block_range.hashes or block_range.prompt_hashes is not None else start,
        )
        return first_block

    def _remove_tail(self, block_range: BlockRange, end: int) -> list[int]:
        """Returns the hashes removed."""
        removed = []
        if end < block_range.prompt_size:
            kept_count = max(0, bisect_right(BLOCK_OFFSETS, end) - 1 - block_range.first_block)
            removed = block_range.hashes[kept_count:]
            for block_hash in removed:
                self._owners.pop(block_hash, None)
            del block_range.hashes[kept_count:]
        self._resize(block_range, block_range.start, end)
        return removed

    def _resize(self, block_range: BlockRange, start: int, end: int) -> None:
        growth = (end - start) - (block_range.end - block_range.start)
        block_range.start, block_range.end = start, end
        if block_range.prompt_hashes is not None:
            self.active_bytes += growth
            return
        self.idle_bytes += growth
        if start == end:
            del self._idle[block_range]
