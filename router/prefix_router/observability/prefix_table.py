"""A bounded map from the hash of a prompt's prefix to a value."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable

from prefix_router.protocol.block_hashes import BLOCK_OFFSETS, BlockHashes


class PrefixTable[V]:
    """Keeps two generations, and drops the older one when the newer has over `generation_size` entries."""

    def __init__(self, generation_size: int) -> None:
        self._generation_size = generation_size
        self._young_generation: dict[int, V] = {}
        self._old_generation: dict[int, V] = {}

    def get(self, prefix_hash: int) -> V | None:
        return self._young_generation.get(prefix_hash) or self._old_generation.get(prefix_hash)

    def insert_hashes(self, hashes: Iterable[int], value: V) -> None:
        generation = self._young_generation
        for prefix_hash in hashes:
            generation[prefix_hash] = value
        if len(generation) > self._generation_size:
            self._young_generation, self._old_generation = {}, generation

    def find_longest_prefix(
        self, blocks: BlockHashes, min_bytes: int, max_bytes: int
    ) -> tuple[int, V | None]:
        """Searches the blocks from the one containing `min_bytes` to the last that begins before `max_bytes`.

        Returns the size and value of the longest prefix stored, or else `min_bytes` and None.
        """
        first_block = max(0, bisect_right(BLOCK_OFFSETS, min_bytes) - 1)
        hashes = blocks.hashes[: bisect_left(BLOCK_OFFSETS, max_bytes)]
        stored = self._filter_stored(hashes[first_block:])
        block_count, sizes = first_block, {}
        if stored:
            block_count = next(count for count in range(len(hashes), 0, -1) if hashes[count - 1] in stored)
            sizes[hashes[block_count - 1]] = min(BLOCK_OFFSETS[block_count], blocks.size)
        if block_count < len(hashes):  # An earlier prompt may have ended inside the next block.
            partial_sizes = blocks.hash_partial_blocks(block_count)
            sizes |= {partial: partial_sizes[partial] for partial in self._filter_stored(partial_sizes)}
        last_hash = max(sizes, key=sizes.__getitem__, default=0)
        size = sizes.get(last_hash, -1)
        return (size, self.get(last_hash)) if size >= min_bytes else (min_bytes, None)

    def _filter_stored(self, hashes: list[int] | dict[int, int]) -> set[int]:
        return (self._young_generation.keys() & hashes) | (self._old_generation.keys() & hashes)
