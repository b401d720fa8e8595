"""A model of vLLM's scheduler. It reads no clock: `step` runs one step and returns its duration.

A step decodes one token for every sequence that has finished prefill, then spends the rest of its token
budget on chunked prefill in FIFO order. A sequence is admitted only if its whole prompt fits in the KV cache.
When no block is free, the newest running sequence is preempted and later recomputed. Loads from
the CPU tier run concurrently with steps.

The CPU cost of a step does not depend on the number of decoding sequences: a sequence is updated only in a
step where it needs a new block or finishes. A step that only decodes, with no sequence admitted, extended or
finished, is *skippable*: `fast_forward` applies any number of them in constant time.
"""

from heapq import heappop, heappush
from itertools import count, islice
from math import sqrt

import msgspec

from prefix_router.protocol.engine_metrics import EngineMetrics
from prefix_router.simulation.block_pool import BlockPool
from prefix_router.simulation.cpu_tier import CpuTier
from prefix_router.simulation.profile import EngineProfile
from prefix_router.simulation.sequence import CacheListener, Sequence
from prefix_router.simulation.waiting_queue import WaitingQueue

__all__ = ["Engine", "Sequence", "Step"]

MAX_EMPTY_STEP_S = 0.005  # With only loads in progress, a new sequence waits at most this long for a step.


class Step(msgspec.Struct, gc=False):
    duration_s: float
    started: list[Sequence]  # Sequences that generated their first token in this step.
    finished: list[Sequence]


class Engine:
    def __init__(self, profile: EngineProfile, listener: CacheListener | None = None) -> None:
        self.profile = profile
        self.block_pool = BlockPool(profile.block_count, listener.on_gpu_evict if listener else None)
        self.cpu_tier = CpuTier(profile, listener)
        self.waiting = WaitingQueue(profile, self.block_pool, self.cpu_tier, listener)
        self.running: dict[Sequence, None] = {}  # An ordered set, oldest first.
        self.prompt_tokens = self.output_tokens = self.preemptions = 0
        self._listener = listener
        self._step_count = 0
        self._prefilling: Sequence | None = None  # Only the newest running sequence can be mid-prefill.
        self._decoding_count = self._decode_context_tokens = 0
        # (step, event_id, sequence): the next step in which each decoding sequence needs a block or finishes.
        self._event_heap: list[tuple[int, int, Sequence]] = []
        self._unique_ids = count(1)

    @property
    def has_unfinished_sequences(self) -> bool:
        return bool(self.running or self.waiting or self.cpu_tier.loads)

    @property
    def max_tokens(self) -> int:
        """The limit on a sequence's prompt_tokens + output_tokens."""
        return self.block_pool.block_count * self.profile.block_tokens

    def get_metrics(self) -> EngineMetrics:
        metrics = EngineMetrics(
            cache_tokens=self.max_tokens,
            prefix_caching=self.profile.prefix_caching,
            running=len(self.running),
            waiting=len(self.waiting),
            kv_usage=1 - self.block_pool.free_block_count / self.block_pool.block_count,
            queried_tokens=self.waiting.queried_tokens,
            hit_tokens=self.waiting.hit_tokens,
            prompt_tokens=self.prompt_tokens,
            output_tokens=self.output_tokens,
            preemptions=self.preemptions,
            block_tokens=self.profile.block_tokens,
        )
        if self.cpu_tier.block_count:
            metrics.cpu_cache_tokens = self.cpu_tier.block_count * self.profile.block_tokens
            metrics.external_hit_tokens = self.waiting.external_hit_tokens
            metrics.load_s = self.cpu_tier.load_s
        return metrics

    def add_sequence(self, sequence: Sequence) -> None:
        prompt_tokens, output_tokens = sequence.prompt_tokens, sequence.output_tokens
        if min(prompt_tokens, output_tokens) < 1:
            raise ValueError(
                f"prompt_tokens ({prompt_tokens}) and output_tokens ({output_tokens}) must be at least 1"
            )
        if prompt_tokens + output_tokens > self.max_tokens:
            raise ValueError(
                f"prompt_tokens + output_tokens ({prompt_tokens + output_tokens}) "
                f"exceeds the KV cache's {self.max_tokens} tokens"
            )
        self.waiting.add_sequence(sequence)

    def abort_sequence(self, sequence: Sequence) -> None:
        """A no-op if `sequence` has finished."""
        if sequence in self.running:
            self._free_sequence(sequence)
        else:
            self.waiting.remove_sequence(sequence)

    def count_generated_tokens(self, sequence: Sequence) -> int:
        synced_at_step = sequence.synced_at_step
        return sequence.generated_tokens + (
            0 if synced_at_step is None else self._step_count - synced_at_step
        )

    def step(self) -> Step:
        preemptions_before = self.preemptions
        due_sequences = self._allocate_decode_slots()
        batch_tokens, decode_context_tokens = self._decoding_count, self._decode_context_tokens
        prefill_pairs = 0
        prefilled = []
        while batch_tokens < self.profile.step_tokens:
            # As in vLLM, a step that preempts admits nothing.
            can_admit = self.preemptions == preemptions_before
            sequence = self._prefilling or (self._admit_next_sequence() if can_admit else None)
            if sequence is None:
                break
            remaining_tokens = sequence.token_count - sequence.computed_tokens
            chunk_tokens = min(remaining_tokens, self.profile.step_tokens - batch_tokens)
            if not self._allocate_slots(sequence, sequence.computed_tokens + chunk_tokens):
                break
            batch_tokens += chunk_tokens
            prefill_pairs += chunk_tokens * sequence.computed_tokens + chunk_tokens * (chunk_tokens - 1) // 2
            sequence.computed_tokens += chunk_tokens
            self._cache_full_blocks(sequence)
            if chunk_tokens == remaining_tokens:
                self._prefilling = None
                prefilled.append(sequence)
        if self.cpu_tier.block_count:  # As in vLLM, a step's stores follow all of its lookups.
            for sequence in [*prefilled, self._prefilling] if self._prefilling else prefilled:
                self.cpu_tier.store_computed_blocks(sequence)
        self._advance_decode(1)
        started = [sequence for sequence in prefilled if not sequence.generated_tokens]
        self.prompt_tokens += sum(sequence.prompt_tokens for sequence in started)
        for sequence in prefilled:
            self._start_decode(sequence)
        finished = [
            sequence
            for sequence in due_sequences + prefilled
            if sequence in self.running and self._finish_or_reschedule(sequence)
        ]
        duration_s = self.profile.estimate_step_s(batch_tokens, prefill_pairs, decode_context_tokens)
        if loads := self.cpu_tier.loads:
            if not batch_tokens:
                duration_s = min(loads[0].remaining_s, MAX_EMPTY_STEP_S / self.profile.speed)
            self.waiting.advance_loads(duration_s)
        return Step(duration_s, started, finished)

    def count_skippable_steps(self) -> int:
        if self._prefilling or not self._decoding_count or self.waiting.has_candidate:
            return 0
        step_count = self._event_heap[0][0] - self._step_count - 1
        if step_count and (loads := self.cpu_tier.loads):
            return min(step_count, self._count_decode_steps_within(loads[0].remaining_s))
        return step_count

    def count_skippable_steps_within(self, duration_s: float) -> int:
        """The inverse of `estimate_fast_forward_s`, rounded down and capped at `count_skippable_steps`."""
        return min(self._count_decode_steps_within(duration_s), self.count_skippable_steps())

    def fast_forward(self, step_count: int) -> None:
        """Applies `step_count` skippable steps."""
        if step_count and self.cpu_tier.loads:
            self.waiting.advance_loads(self.estimate_fast_forward_s(step_count))
        self._advance_decode(step_count)

    def estimate_fast_forward_s(self, step_count: int) -> float:
        first_step_s, increment_s = self._estimate_decode_step()
        return step_count * (first_step_s + increment_s * (step_count - 1) / 2)

    def _count_decode_steps_within(self, duration_s: float) -> int:
        first_step_s, increment_s = self._estimate_decode_step()
        linear_term_s = first_step_s - increment_s / 2
        return int(2 * duration_s / (linear_term_s + sqrt(linear_term_s**2 + 2 * increment_s * duration_s)))

    def _advance_decode(self, step_count: int) -> None:
        self._step_count += step_count
        self._decode_context_tokens += step_count * self._decoding_count
        self.output_tokens += step_count * self._decoding_count

    def _estimate_decode_step(self) -> tuple[float, float]:
        """Returns the duration of the next skippable step, and its increase per step as contexts grow."""
        profile = self.profile
        increment_s = profile.decode_context_s * self._decoding_count / profile.speed
        return profile.estimate_step_s(self._decoding_count, 0, self._decode_context_tokens), increment_s

    def _allocate_decode_slots(self) -> list[Sequence]:
        """Allocates one token for each decoding sequence whose event is due, and returns those sequences."""
        due_sequences = []
        while self._event_heap and self._event_heap[0][0] <= self._step_count + 1:
            _, event_id, sequence = heappop(self._event_heap)
            if event_id == sequence.event_id:
                self._sync_token_counts(sequence)
                self._cache_full_blocks(sequence)
                if self._allocate_slots(sequence, sequence.computed_tokens + 1):
                    due_sequences.append(sequence)
        return due_sequences

    def _admit_next_sequence(self) -> Sequence | None:
        sequence = self._prefilling = self.waiting.pop_admissible(len(self.running))
        if sequence:
            self.running[sequence] = None
            self._cache_full_blocks(sequence)  # The blocks that it loaded.
            sequence.computed_tokens = min(sequence.computed_tokens, sequence.token_count - 1)
        return sequence

    def _allocate_slots(self, sequence: Sequence, token_count: int) -> bool:
        """Extends `sequence` to hold `token_count` tokens. Returns False if it was itself preempted."""
        new_block_count = -(-token_count // self.profile.block_tokens) - len(sequence.block_ids)
        while new_block_count > self.block_pool.free_block_count:
            preempted = next(reversed(self.running))
            self._free_sequence(preempted)
            self.waiting.add_preempted(preempted)
            self.preemptions += 1
            if preempted is sequence:
                return False
        sequence.block_ids += self.block_pool.allocate_blocks(new_block_count)
        return True

    def _cache_full_blocks(self, sequence: Sequence) -> None:
        start, end = sequence.cached_block_count, sequence.computed_tokens // self.profile.block_tokens
        if end > start and self.profile.prefix_caching:
            # A block without a hash gets a unique negative one, which no lookup matches.
            unhashed_count = max(0, end - len(sequence.block_hashes))
            sequence.block_hashes += [-unique_id for unique_id in islice(self._unique_ids, unhashed_count)]
            self.block_pool.cache_blocks(sequence.block_ids[start:end], sequence.block_hashes[start:end])
            sequence.cached_block_count = end
            if self._listener:
                self._listener.on_gpu_store(sequence, start, end)

    def _start_decode(self, sequence: Sequence) -> None:
        sequence.generated_tokens += 1
        sequence.synced_at_step = self._step_count
        self.output_tokens += 1
        self._decoding_count += 1
        self._decode_context_tokens += sequence.computed_tokens

    def _sync_token_counts(self, sequence: Sequence) -> None:
        assert sequence.synced_at_step is not None
        elapsed_steps = self._step_count - sequence.synced_at_step
        sequence.computed_tokens += elapsed_steps
        sequence.generated_tokens += elapsed_steps
        sequence.synced_at_step = self._step_count

    def _finish_or_reschedule(self, sequence: Sequence) -> bool:
        """Frees `sequence` and returns True if its output is complete. Otherwise pushes its next event."""
        self._sync_token_counts(sequence)
        remaining_tokens = sequence.output_tokens - sequence.generated_tokens
        if not remaining_tokens:
            self._free_sequence(sequence)
            return True
        free_slots = len(sequence.block_ids) * self.profile.block_tokens - sequence.computed_tokens
        due_step = self._step_count + min(remaining_tokens, free_slots + 1)
        sequence.event_id = next(self._unique_ids)
        heappush(self._event_heap, (due_step, sequence.event_id, sequence))
        return False

    def _free_sequence(self, sequence: Sequence) -> None:
        if sequence is self._prefilling:
            self._prefilling = None
        else:
            self._sync_token_counts(sequence)
            self._cache_full_blocks(sequence)
            self._decoding_count -= 1
            self._decode_context_tokens -= sequence.computed_tokens
        del self.running[sequence]
        self.waiting.release_blocks(sequence)
        sequence.synced_at_step, sequence.event_id = None, 0
