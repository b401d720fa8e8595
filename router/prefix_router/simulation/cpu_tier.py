"""A model of vLLM's CPU tier (OffloadingConnector) with its default settings.

Prompt blocks are stored when they are computed; generated blocks are never stored. Eviction is LRU, and takes
a sequence's tail before its head. A sequence touches its blocks when it loads or stores them, and again when
it ends. A sequence that loads skips its GPU hit; any other stores its GPU hit too.

Unlike vLLM's, a store completes at once, and the part of a prompt that exceeds the tier is not retried.
"""

from collections import OrderedDict, deque
from itertools import filterfalse, takewhile

import msgspec

from prefix_router.simulation.profile import EngineProfile
from prefix_router.simulation.sequence import CacheListener, Sequence


class _Load(msgspec.Struct, gc=False):
    sequence: Sequence
    block_hashes: list[int]
    duration_s: float
    remaining_s: float


class CpuTier:
    def __init__(self, profile: EngineProfile, listener: CacheListener | None = None) -> None:
        self.block_count = profile.cpu_cache_tokens // profile.block_tokens
        self.loads: deque[_Load] = deque()  # They share one link, in FIFO order.
        self.load_s = 0.0  # The total duration of completed loads, without their time in the queue.
        self._block_tokens = profile.block_tokens
        self._load_block_s = profile.load_token_s * profile.block_tokens / profile.speed
        self._listener = listener
        self._blocks: OrderedDict[int, None] = OrderedDict()  # By hash, least recently used first.
        self._loading_hashes: set[int] = set()

    def find_cached_prefix(self, block_hashes: list[int]) -> list[int]:
        """Returns the longest prefix of `block_hashes` that is in the tier."""
        return list(takewhile(self._blocks.__contains__, block_hashes))

    def is_loading_any(self, block_hashes: list[int]) -> bool:
        return not self._loading_hashes.isdisjoint(block_hashes)

    def start_load(self, sequence: Sequence, start: int, end: int) -> None:
        """Queues the copy of `sequence.block_hashes[start:end]` to the GPU."""
        sequence.cpu_block_range = slice(start, end)
        block_hashes, duration_s = sequence.block_hashes[start:end], (end - start) * self._load_block_s
        self.touch_blocks(sequence)
        self._loading_hashes.update(block_hashes)
        self.loads.append(_Load(sequence, block_hashes, duration_s, duration_s))

    def advance_loads(self, elapsed_s: float) -> list[Sequence]:
        """Runs the link for `elapsed_s`, and returns the sequences whose loads completed."""
        loaded = []
        while self.loads and self.loads[0].remaining_s <= elapsed_s:
            load = self.loads.popleft()
            elapsed_s -= load.remaining_s
            self.load_s += load.duration_s
            self._loading_hashes.difference_update(load.block_hashes)
            loaded.append(load.sequence)
        if self.loads:
            self.loads[0].remaining_s -= elapsed_s
        return loaded

    def store_computed_blocks(self, sequence: Sequence) -> None:
        start = sequence.cpu_block_range.start
        end = min(sequence.computed_tokens, sequence.prompt_tokens) // self._block_tokens
        end = min(end, start + self.block_count)
        if end <= sequence.cpu_block_range.stop:
            return
        sequence.cpu_block_range = slice(start, end)
        blocks, block_hashes = self._blocks, sequence.block_hashes[start:end]
        new_hashes = list(filterfalse(blocks.__contains__, block_hashes))
        for block_hash in new_hashes:
            blocks[block_hash] = None
        self.touch_blocks(sequence)
        evicted_hashes = [blocks.popitem(False)[0] for _ in range(len(blocks) - self.block_count)]
        if self._listener and evicted_hashes:
            self._listener.on_cpu_evict(evicted_hashes)
        if self._listener and new_hashes:
            self._listener.on_cpu_store(new_hashes)

    def touch_blocks(self, sequence: Sequence) -> None:
        blocks, block_hashes = self._blocks, sequence.block_hashes[sequence.cpu_block_range]
        # An empty deque consumes the iterator without a Python loop.
        deque(map(blocks.move_to_end, filter(blocks.__contains__, reversed(block_hashes))), maxlen=0)
