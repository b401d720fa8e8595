"""The prefixes of recent prompts: an approximation of one cache with no size limit.

Every prompt inserts its last two block hashes, since the next turn or question diverges near them. A sampled
prompt also inserts those at SAMPLED_BLOCKS, which are geometrically spaced, and at its point of divergence.
"""

from bisect import bisect_right
from weakref import ref

from prefix_router.kvcache.tiers import TieredCache
from prefix_router.observability.prefix_table import PrefixTable
from prefix_router.protocol.block_hashes import BLOCK_OFFSETS, SAMPLED_BLOCKS, BlockHashes
from prefix_router.scheduling.replica import Replica

MAX_BLOCKS_PER_GENERATION = 80_000  # Small enough to resize or free without stalling the event loop.

type CacheLocation = tuple[str, ref[TieredCache]]  # A replica's name and index, which a restart replaces.


class PrefixHistory:
    def __init__(self) -> None:
        self._locations: PrefixTable[CacheLocation] = PrefixTable(MAX_BLOCKS_PER_GENERATION)

    def insert_hashes(self, hashes: list[int], replica: Replica) -> None:
        self._locations.insert_hashes(hashes, (replica.name, ref(replica.cache)))

    def match_and_insert(
        self, blocks: BlockHashes, known_bytes: int, replica: Replica
    ) -> tuple[int, CacheLocation | None]:
        """Returns the bytes shared with an earlier prompt, and where that prompt was sent.

        The first `known_bytes` are known to be shared. If nothing after them matches, the location is None.
        """
        hashes = blocks.hashes
        seen_bytes, location = self._locations.find_longest_prefix(blocks, known_bytes, blocks.size)
        divergence_index = bisect_right(BLOCK_OFFSETS, seen_bytes) - 1
        sampled = [hashes[index] for index in SAMPLED_BLOCKS[: bisect_right(SAMPLED_BLOCKS, len(hashes) - 1)]]
        divergent = hashes[max(0, divergence_index - 1) : divergence_index + 1]
        self.insert_hashes([*sampled, *divergent, *hashes[-3:]], replica)
        return seen_bytes, location if seen_bytes > known_bytes else None
