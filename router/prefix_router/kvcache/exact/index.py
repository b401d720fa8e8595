"""Answers how much of a prompt a replica has cached, from its KV events.

Bytes are offsets in the prompt's text, as in the approximate indexes. The engine's blocks end elsewhere, and
may include a previous turn's output, so the predicted hit is given separately, in tokens.
"""

from prefix_router.kvcache.exact.cached_runs import (
    ANY_STATE,
    GPU_STATE,
    CachedRun,
    CachedRuns,
    find_cached_depths,
    find_state_depth,
)
from prefix_router.kvcache.exact.prompt_records import PromptRecord, PromptRecords
from prefix_router.kvcache.exact.prompt_tail import TailDensity
from prefix_router.kvcache.exact.updates import Window
from prefix_router.kvcache.tiers import NO_MATCH, PrefixMatch
from prefix_router.protocol.block_hashes import ALIGNMENT_BYTES, BlockHashes


class ExactCacheIndex:
    """Only a PromptTracker writes it, apart from the three attributes that describe the replica."""

    def __init__(self) -> None:
        self.bytes_per_token = 4.0
        self.has_cpu_tier = self.has_store = False
        self.block_tokens = 0
        self.windows: list[Window] = []
        self.has_cpu_events = False
        self.output_reuse_rate = 0.0  # Of follow-up turns, the share that hit the previous turn's output.
        self.tail_density = TailDensity()
        self.runs = CachedRuns()
        self.records = PromptRecords()

    def correct_match(self, blocks: BlockHashes, estimate: PrefixMatch) -> PrefixMatch:
        record, size, hash_count = self.records.find_longest_match(blocks)
        if record is None:
            match = NO_MATCH
        elif record.is_pending or record.run is None:
            return estimate
        else:
            match = self._match_record(blocks, record, record.run, size)
        if match.cached_bytes == size < estimate.cached_bytes and not self.records.is_evicted(
            blocks, hash_count, estimate.cached_bytes
        ):
            return estimate  # It has a prompt that no event has told of.
        if match.local_bytes < estimate.local_bytes and self.has_cpu_tier and not self.has_cpu_events:
            return _extend_match(match, estimate, estimate.local_bytes)
        if match.cached_bytes < estimate.cached_bytes and self.has_store:  # Other replicas write to it too.
            return _extend_match(match, estimate, match.local_bytes)
        return match

    def get_block_bytes(self, record: PromptRecord) -> float:
        """The text in one engine block of this prompt."""
        if record.prompt_tokens:
            return self.block_tokens * record.size / record.prompt_tokens
        if record.run and record.run.is_rooted:
            return record.size / (record.prompt_end + 0.5)
        return self.block_tokens * self.bytes_per_token

    def _match_record(
        self, blocks: BlockHashes, record: PromptRecord, run: CachedRun, size: int
    ) -> PrefixMatch:
        # The `size` shared bytes end at `depth`, and the hit can reach `limit`.
        is_whole_prompt, is_exact = size == record.size and not record.branches, run.is_rooted
        if record.branches:
            depth = limit = record.prompt_end
        elif is_whole_prompt:
            depth = limit = record.prompt_end
            if size == blocks.size:
                if is_exact and record.prompt_tokens:  # The engine always computes the last token.
                    limit = (record.prompt_tokens - 1) // self.block_tokens
            elif self.output_reuse_rate > 0.5 if record.reuses_output is None else record.reuses_output:
                added_count = int((blocks.size - size) / self.get_block_bytes(record)) + 1
                limit = min(record.end, depth + 2 * added_count)
            elif self.windows and not record.prompt_tokens:
                limit = min(record.end, depth + 1)  # Its last block may have been taken for output.
        elif record.tail and (unshared_bytes := record.tail.count_unshared_bytes(blocks)) is not None:
            end = record.prompt_tokens / self.block_tokens if is_exact else 0
            unshared_count = self.tail_density.estimate_tokens(unshared_bytes) / self.block_tokens
            depth = limit = max(0, int((end or record.prompt_end + 0.5) - unshared_count))
        else:
            depth = limit = max(
                0, int(record.prompt_end + 0.5 - (record.size - size) / self.get_block_bytes(record))
            )
            is_exact = False
        gpu_depth, local_depth, cached_depth = find_cached_depths(run, limit)
        hit_depth = cached_depth
        if self.windows:
            hit_depth = find_state_depth(run, cached_depth, self.windows, ANY_STATE)
            gpu_depth = find_state_depth(run, min(gpu_depth, hit_depth), self.windows, GPU_STATE)
        is_exact = is_exact or (hit_depth < limit and run.is_rooted)
        exact_tokens = hit_depth * self.block_tokens if is_exact else 0
        # One block of slack, for a prompt that ends exactly at a block boundary.
        whole_depth = depth - 1 if is_whole_prompt and depth > 1 else depth
        if gpu_depth >= whole_depth:
            return PrefixMatch(size, is_whole_prompt, size, size, exact_tokens=exact_tokens)
        block_bytes = self.get_block_bytes(record)
        gpu_bytes, local_bytes, cached_bytes, hit_bytes = [
            size
            if tier_depth >= whole_depth
            else tier_depth and _align_size(size - (depth - tier_depth) * block_bytes)
            for tier_depth in (gpu_depth, local_depth, cached_depth, hit_depth)
        ]
        return PrefixMatch(
            cached_bytes,
            is_whole_prompt and cached_bytes == size,
            local_bytes,
            gpu_bytes,
            stateless_bytes=cached_bytes - hit_bytes,
            exact_tokens=exact_tokens,
        )


def _align_size(size: float) -> int:
    return max(0, int(size) // ALIGNMENT_BYTES * ALIGNMENT_BYTES)


def _extend_match(match: PrefixMatch, estimate: PrefixMatch, local_bytes: int) -> PrefixMatch:
    """Takes the tiers that publish no events from `estimate`."""
    return PrefixMatch(
        estimate.cached_bytes,
        estimate.is_continuation,
        local_bytes,
        match.gpu_bytes,
        stateless_bytes=estimate.stateless_bytes,
    )
