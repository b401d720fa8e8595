"""The engine model's unit of work, and the observer of its caches."""

from collections.abc import Iterable
from typing import Protocol


class Sequence:
    """One prompt and its output.

    `block_hashes` has a chained, non-negative hash for each full prompt block, and may continue into the
    output. Output blocks without a hash occupy the cache but match no other sequence.
    """

    def __init__(self, block_hashes: Iterable[int], prompt_tokens: int, output_tokens: int) -> None:
        self.block_hashes = list(block_hashes)
        self.prompt_tokens = prompt_tokens
        self.output_tokens = output_tokens
        self.cached_tokens: int | None = None  # Set at first admission. Includes loads from the CPU tier.
        self.block_ids: list[int] = []
        self.cached_block_count = 0  # Leading blocks that are registered in the prefix cache.
        self.cpu_block_range = slice(0, 0)  # The blocks that it loaded from, or stored in, the CPU tier.
        # During decode these two are updated lazily, and are current as of step `synced_at_step`.
        self.computed_tokens = self.generated_tokens = 0
        self.synced_at_step: int | None = None  # None unless the sequence is decoding.
        self.event_id = 0  # Entries in the engine's event heap with another ID are stale.

    @property
    def token_count(self) -> int:
        return self.prompt_tokens + self.generated_tokens


class CacheListener(Protocol):
    """Receives each hit and change in an engine's caches, in order."""

    def on_gpu_hit(self, sequence: Sequence, block_count: int) -> None:
        """`sequence` reuses its first `block_count` blocks, which is at least 1."""

    def on_gpu_store(self, sequence: Sequence, start: int, end: int) -> None:
        """`sequence.block_hashes[start:end]` were computed or loaded."""

    def on_gpu_evict(self, block_hash: int) -> None: ...

    def on_cpu_store(self, block_hashes: list[int]) -> None: ...

    def on_cpu_evict(self, block_hashes: list[int]) -> None: ...
