"""The interface through which scheduling reads and updates one tier of a replica's prefix cache.

Sizes are bytes of rendered prompt text, a proxy for tokens because the router has no tokenizer.
"""

from collections.abc import Sequence
from typing import Protocol

from prefix_router.protocol.block_hashes import BlockHashes

# The cached bytes of a prompt, and whether they contain the whole of an earlier prompt (a previous turn).
type CacheMatch = tuple[int, bool]


class CacheIndex[Allocation](Protocol):
    """Every allocation is ended by `release`, after `revert` if the engine did not compute it."""

    capacity_bytes: int
    active_bytes: int  # Used by requests in flight.

    @property
    def free_bytes(self) -> int: ...

    @property
    def oldest_idle_at(self) -> float:
        """When the next block to be evicted was last used."""

    def __contains__(self, block_hash: int) -> bool: ...

    def match(self, blocks: BlockHashes) -> CacheMatch: ...

    def can_allocate(self, size: int, idle_before: float) -> bool:
        """Whether `size` more bytes would evict only blocks last used at or before `idle_before`."""

    def get_stack_distance(self, blocks: BlockHashes, cached_bytes: int) -> int:
        """The smallest capacity that would have kept these cached bytes, or 0 if they are in use."""

    def allocate(self, blocks: BlockHashes, match: CacheMatch, output_bytes: int, now: float) -> Allocation:
        """Records that a prompt was sent to the replica, with an output expected to take `output_bytes`."""

    def release(self, allocation: Allocation, retained_bytes: int | None, now: float) -> None:
        """The request left its first `retained_bytes` cached. None means all that it allocated."""

    def revert(self, allocation: Allocation, now: float) -> None:
        """Undoes `allocate`, including the evictions that it caused."""

    def insert_remote(self, hashes: list[int], size: int, output_bytes: int, now: float) -> None:
        """Records another router's prompt. It is active only while `set_remote_prompts` lists it."""

    def set_remote_prompts(self, router_id: bytes, last_hashes: Sequence[int], now: float) -> None:
        """Replaces another router's prompts in flight. Their blocks stay active while they are listed."""

    def list_local_last_hashes(self) -> list[int]:
        """The last hash of each prompt that this router has in flight."""

    def sum_active_prompt_bytes(self) -> int:
        """The total size of the prompts in flight, with a shared prefix counted once for each."""

    def compact(self) -> None:
        """Applies a lowered capacity and frees bookkeeping. Called after each scrape."""
