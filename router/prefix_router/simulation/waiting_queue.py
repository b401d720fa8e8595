"""The engine model's waiting sequences: cache lookup, loads from the CPU tier, and admission.

A sequence leaves the queue only if its whole prompt fits in the KV cache. One that hits in the CPU tier first
takes GPU blocks and loads into them. It stays in the queue until then, while later sequences pass it.
"""

from collections import deque

from prefix_router.simulation.block_pool import BlockPool
from prefix_router.simulation.cpu_tier import CpuTier
from prefix_router.simulation.profile import EngineProfile
from prefix_router.simulation.sequence import CacheListener, Sequence


class WaitingQueue:
    def __init__(
        self, profile: EngineProfile, block_pool: BlockPool, cpu_tier: CpuTier, listener: CacheListener | None
    ) -> None:
        self.queried_tokens = self.hit_tokens = self.external_hit_tokens = 0
        self.is_blocked = False  # The next sequence did not fit, and nothing has been freed since.
        self._profile = profile
        self._block_pool = block_pool
        self._cpu_tier = cpu_tier
        self._listener = listener
        self._queued: deque[Sequence] = deque()
        self._deferred: list[Sequence] = []  # Another sequence is loading blocks that these need.
        self._loading: set[Sequence] = set()
        self._loaded: deque[Sequence] = deque()

    def __len__(self) -> int:
        return len(self._queued) + len(self._deferred) + len(self._loading) + len(self._loaded)

    @property
    def has_candidate(self) -> bool:
        return not self.is_blocked and bool(self._queued or self._loaded)

    def add_sequence(self, sequence: Sequence) -> None:
        self._queued.append(sequence)

    def add_preempted(self, sequence: Sequence) -> None:
        self._queued.appendleft(sequence)

    def remove_sequence(self, sequence: Sequence) -> None:
        """A no-op if `sequence` is absent. As in vLLM, a load keeps its blocks until it completes."""
        self._loading.discard(sequence)
        if sequence in self._loaded:
            self._loaded.remove(sequence)
            self.release_blocks(sequence)
        elif sequence in self._deferred:
            self._deferred.remove(sequence)
        elif sequence in self._queued:
            self._queued.remove(sequence)
            self.is_blocked = False

    def release_blocks(self, sequence: Sequence) -> None:
        self._block_pool.release_blocks(sequence.block_ids)
        if sequence.cpu_block_range.stop:
            self._cpu_tier.touch_blocks(sequence)
        sequence.block_ids, sequence.cpu_block_range = [], slice(0, 0)
        self.is_blocked = False

    def advance_loads(self, elapsed_s: float) -> None:
        for sequence in self._cpu_tier.advance_loads(elapsed_s):
            if sequence in self._loading:
                self._loading.remove(sequence)
                self._loaded.append(sequence)
            else:
                self.release_blocks(sequence)
            self._queued.extendleft(reversed(self._deferred))
            self._deferred.clear()
            self.is_blocked = False

    def pop_admissible(self, running_count: int) -> Sequence | None:
        """Returns the next sequence that can run, holding the blocks that it hit. Starts loads on the way."""
        while self.has_candidate:
            if running_count >= self._profile.max_sequences:
                self.is_blocked = True
            elif self._loaded:
                if self._count_missing_blocks(self._loaded[0]) <= self._block_pool.free_block_count:
                    return self._loaded.popleft()
                self.is_blocked = True
            elif sequence := self._look_up_next_sequence():
                return sequence
        return None

    def _count_missing_blocks(self, sequence: Sequence) -> int:
        return -(-sequence.token_count // self._profile.block_tokens) - len(sequence.block_ids)

    def _look_up_next_sequence(self) -> Sequence | None:
        """Returns the first queued sequence, unless it is deferred, does not fit, or starts a load."""
        sequence, block_pool, cpu_tier = self._queued[0], self._block_pool, self._cpu_tier
        token_count, block_tokens = sequence.token_count, self._profile.block_tokens
        # The last token is always recomputed, to get its logits. Only the CPU tier can supply its block.
        hit_blocks = block_pool.find_cached_prefix(sequence.block_hashes[: (token_count - 1) // block_tokens])
        required_count = self._count_missing_blocks(sequence) - len(hit_blocks)
        load_hashes = cpu_tier.find_cached_prefix(
            sequence.block_hashes[len(hit_blocks) : token_count // block_tokens]
        )
        if load_hashes:
            if cpu_tier.is_loading_any(load_hashes):
                self._deferred.append(self._queued.popleft())
                return None
            # A load cannot be preempted, so it leaves room for the prompts of earlier loads.
            required_count += sum(map(self._count_missing_blocks, self._loading))
        if required_count > block_pool.count_free_blocks_excluding(hit_blocks):
            self.is_blocked = True
            return None
        self._queued.popleft()
        block_pool.acquire_blocks(hit_blocks)
        hit_count, load_count = len(hit_blocks), len(load_hashes)
        sequence.block_ids, sequence.cached_block_count = hit_blocks, hit_count
        sequence.computed_tokens = (hit_count + load_count) * block_tokens
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed_tokens
            self.queried_tokens += token_count * self._profile.prefix_caching
            self.hit_tokens += hit_count * block_tokens
            self.external_hit_tokens += load_count * block_tokens
        if self._listener and hit_count:
            self._listener.on_gpu_hit(sequence, hit_count)
        if not load_count:
            return sequence
        sequence.block_ids += block_pool.allocate_blocks(load_count)
        cpu_tier.start_load(sequence, hit_count, hit_count + load_count)
        self._loading.add(sequence)
        return None
