"""A prompt as a chain of block hashes, each seeded by the one before.

Equal hashes mean equal text up to the end of that block, and appending text changes no full block's hash.
Blocks widen from 256 bytes to 2 KB, so a short prompt is matched precisely and a long one cheaply.
"""

from bisect import bisect_left, bisect_right
from itertools import pairwise

from xxhash import xxh3_64_intdigest

ALIGNMENT_BYTES = 64  # The resolution of a prompt's end inside its last block.
MAX_HASHED_BYTES = 16 << 20  # About four million tokens. Text past this does not affect routing.

# Block i covers the bytes from BLOCK_OFFSETS[i] up to BLOCK_OFFSETS[i + 1].
BLOCK_OFFSETS = [
    *range(0, 2048, 256),
    *range(2048, 4096, 512),
    *range(4096, 12288, 1024),
    *range(12288, MAX_HASHED_BYTES + 1, 2048),
]
# Indexes of the blocks that are tracked where tracking all would cost too much. Offsets grow by 1.5x.
SAMPLED_BLOCKS = sorted({bisect_right(BLOCK_OFFSETS, 700 * 1.5**step) - 2 for step in range(25)})
_MAX_COPIED_BYTES = 16 << 10  # Up to this prompt size, copying a block is faster than creating a view of it.
_BLOCK_SLICES = [slice(start, end) for start, end in pairwise(BLOCK_OFFSETS)]


class BlockHashes:
    """`hashes` has one entry for each full block, then one for the partial last block if there is one.

    `preamble_bytes` is the offset at which the tools and the system text end. It is at most `size`.
    `skips_cache_lookup` means that the engine computes the whole prompt, and then caches it as usual.
    """

    __slots__ = ("_partial_hashes", "hashes", "preamble_bytes", "seed", "size", "skips_cache_lookup", "text")

    def __init__(
        self, text: bytes, seed: int = 0, preamble_bytes: int = 0, skips_cache_lookup: bool = False
    ) -> None:
        self.text = text
        self.seed = seed
        self.skips_cache_lookup = skips_cache_lookup
        self.size = size = min(len(text), MAX_HASHED_BYTES) // ALIGNMENT_BYTES * ALIGNMENT_BYTES
        self.preamble_bytes = preamble_bytes if preamble_bytes < size else size
        full_block_count = bisect_right(BLOCK_OFFSETS, size) - 1
        view = memoryview(text) if size > _MAX_COPIED_BYTES else text
        self.hashes = [
            seed := xxh3_64_intdigest(view[block], seed) for block in _BLOCK_SLICES[:full_block_count]
        ]
        if size > BLOCK_OFFSETS[full_block_count]:
            self.hashes.append(xxh3_64_intdigest(view[BLOCK_OFFSETS[full_block_count] : size], seed))
        self._partial_hashes: dict[int, dict[int, int]] = {}

    def get_block_hash(self, size: int) -> int:
        """The hash of the block in which the first `size` bytes end."""
        return self.hashes[bisect_left(BLOCK_OFFSETS, size) - 1] if size else self.seed

    def hash_prefix(self, size: int) -> int:
        """The last hash of a prompt that consists of this one's first `size` bytes."""
        block = bisect_left(BLOCK_OFFSETS, size) - 1
        return xxh3_64_intdigest(
            self.text[BLOCK_OFFSETS[block] : size], self.hashes[block - 1] if block else self.seed
        )

    def drop_text(self) -> None:
        """Frees the text, which is needed only until no further attempt can follow."""
        self.text = b""
        self._partial_hashes.clear()

    def hash_partial_blocks(self, block: int) -> dict[int, int]:
        """The last hash of each shorter prompt that would end inside this block, with that prompt's size."""
        partial_hashes = self._partial_hashes.get(block)
        if partial_hashes is None:
            start = BLOCK_OFFSETS[block]
            text = self.text[start : min(BLOCK_OFFSETS[block + 1], self.size)]
            seed = self.hashes[block - 1] if block else self.seed
            partial_hashes = self._partial_hashes[block] = {
                xxh3_64_intdigest(text[:length], seed): start + length
                for length in range(ALIGNMENT_BYTES, len(text), ALIGNMENT_BYTES)
            }
        return partial_hashes
