"""Predicts a request's cached tokens from its match in bytes, before the replica responds.

Text takes from under 2 to over 6 bytes per token, so one ratio would be far off for a single prompt. But a
prefix that hits was sent before, and the usage of that response gave its tokens.
"""

from bisect import bisect_right
from statistics import median_high

import msgspec

from prefix_router.observability.prefix_table import PrefixTable
from prefix_router.protocol.api import Usage
from prefix_router.protocol.block_hashes import BLOCK_OFFSETS, BlockHashes
from prefix_router.protocol.lru_cache import LruCache
from prefix_router.scheduling.attempt import Attempt

MAX_PREFIXES_PER_GENERATION = 40_000
MAX_RECORDED_BLOCKS = 256  # Of one prompt, from its end.
# Prompts usually diverge near their end, so that part is recorded at a finer step than the blocks'.
TAIL_BYTES, TAIL_STEP_BYTES = 2048, 128
MAX_JUNCTIONS = 4096
JUNCTION_SAMPLES = 5  # Their median is used, since an unexpected hit or miss gives a wrong one.
MAX_JUNCTION_ERROR = (
    2.5  # A sample that differs from the prediction by a larger factor is such a hit or miss.
)
LEARNING_RATE = 0.1
MIN_BYTES_PER_TOKEN = 2  # Bounds how much of an output the next turn can contain.


class PromptSegment(msgspec.Struct, gc=False):
    """The part of a prompt that no earlier prompt had. Its tokens are estimates until the usage arrives."""

    start_bytes: int
    start_tokens: float
    end_bytes: int
    end_tokens: float
    output_tokens: float

    def count_tokens(self, size: int) -> float:
        """The tokens in the prompt's first `size` bytes, by linear interpolation."""
        fraction = (size - self.start_bytes) / (self.end_bytes - self.start_bytes)
        return self.start_tokens + fraction * (self.end_tokens - self.start_tokens)


class TokenPrediction(msgspec.Struct, gc=False):
    cached_tokens: float
    prompt_tokens: float = 0.0
    # The rest is for `record_usage`.
    segment: PromptSegment | None = None
    junction_hash: int | None = None  # Set if the hit ends where two prompts diverge.
    previous_output_tokens: float = 0.0  # Set if the hit may go on into the previous turn's output.


class TokenPredictor:
    def __init__(self) -> None:
        self._segments: PrefixTable[PromptSegment] = PrefixTable(MAX_PREFIXES_PER_GENERATION)
        self._junction_tokens: LruCache[int, tuple[float, ...]] = LruCache(MAX_JUNCTIONS)
        # The share of an output that the next turn hits. A client or a template may change or drop it.
        self._output_hit_ratio = 1.0

    def predict_tokens(self, attempt: Attempt, blocks: BlockHashes) -> TokenPrediction:
        """Also records the prompt."""
        match, replica = attempt.reservation.match, attempt.replica
        prediction = TokenPrediction(match.exact_tokens)
        if replica.metrics.prefix_caching is not False and match.hit_bytes and not match.exact_tokens:
            block_tokens = replica.metrics.block_tokens or 1
            tokens = self._count_hit_tokens(attempt, blocks, prediction)
            prediction.cached_tokens = max(0.0, tokens) // block_tokens * block_tokens
        prediction.segment = self._record_prompt(attempt, blocks)
        prediction.prompt_tokens = prediction.segment.end_tokens
        return prediction

    def record_usage(self, prediction: TokenPrediction, usage: Usage, block_tokens: int) -> None:
        """Affects only later predictions."""
        if segment := prediction.segment:
            segment.start_tokens = min(segment.start_tokens, usage.prompt_tokens)
            segment.end_tokens, segment.output_tokens = usage.prompt_tokens, usage.output_tokens
        if not usage.cached_tokens:
            return
        if prediction.junction_hash is not None:
            ratio = (usage.cached_tokens + block_tokens) / (prediction.cached_tokens + block_tokens)
            if 1 / MAX_JUNCTION_ERROR < ratio < MAX_JUNCTION_ERROR:
                samples = self._junction_tokens.get(prediction.junction_hash) or ()
                samples = (*samples, usage.cached_tokens + block_tokens // 2)[-JUNCTION_SAMPLES:]
                self._junction_tokens.put(prediction.junction_hash, samples)
        elif output_tokens := prediction.previous_output_tokens:
            error = (usage.cached_tokens - prediction.cached_tokens) / (output_tokens + block_tokens)
            if abs(error) <= 1:  # A larger error has another cause.
                self._output_hit_ratio = max(0.0, min(1.0, self._output_hit_ratio + LEARNING_RATE * error))

    def _count_hit_tokens(self, attempt: Attempt, blocks: BlockHashes, prediction: TokenPrediction) -> float:
        """Sets the fields of `prediction` that `record_usage` needs."""
        match, estimator = attempt.reservation.match, attempt.replica.token_estimator
        size, bytes_per_token = match.hit_bytes, estimator.bytes_per_token
        is_continuation = match.is_continuation and not match.stateless_bytes
        unknown_bytes = 0
        if size < blocks.size and not is_continuation:
            size, unknown_bytes, is_truncated = self._locate_hit_end(blocks, size)
            if is_truncated:
                return (
                    self._interpolate_tokens(blocks, size, bytes_per_token) + unknown_bytes / bytes_per_token
                )
        tokens = self._interpolate_tokens(blocks, size, bytes_per_token)
        if size == blocks.size:
            return tokens - 1  # An engine always computes a prompt's last token.
        if not is_continuation:
            prediction.junction_hash = blocks.hash_prefix(size)
            return self._get_junction_tokens(blocks, size) or tokens + unknown_bytes / bytes_per_token
        # Only the GPU holds an output, and window and Mamba layers keep no state at its end.
        if match.gpu_bytes >= size and not attempt.replica.cache.checkpoints:
            segment = self._segments.get(blocks.hash_prefix(size))
            output_tokens = (
                segment.output_tokens if segment else estimator.mean_output_bytes / bytes_per_token
            )
            prediction.previous_output_tokens = min(output_tokens, (blocks.size - size) / MIN_BYTES_PER_TOKEN)
        return tokens + self._output_hit_ratio * prediction.previous_output_tokens

    def _locate_hit_end(self, blocks: BlockHashes, matched_bytes: int) -> tuple[int, int, bool]:
        """The index matches whole blocks, so a hit may go on into the next one.

        Returns the bytes known to hit, the further bytes that hit on average, and whether an eviction ends
        the hit rather than a junction.
        """
        block_end = min(blocks.size, BLOCK_OFFSETS[bisect_right(BLOCK_OFFSETS, matched_bytes)])
        seen_bytes, segment = self._segments.find_longest_prefix(blocks, matched_bytes, block_end)
        if segment and matched_bytes < seen_bytes < block_end:
            return seen_bytes, 0, False
        if matched_bytes <= blocks.preamble_bytes < block_end:
            return blocks.preamble_bytes, 0, False
        return matched_bytes, (block_end - matched_bytes) // 2, seen_bytes == block_end

    def _get_junction_tokens(self, blocks: BlockHashes, size: int) -> float | None:
        samples = self._junction_tokens.get(blocks.hash_prefix(size))
        return median_high(samples) if samples else None

    def _interpolate_tokens(self, blocks: BlockHashes, size: int, bytes_per_token: float) -> float:
        segment = self._segments.get(blocks.hash_prefix(size))
        return segment.count_tokens(size) if segment else size / bytes_per_token

    def _record_prompt(self, attempt: Attempt, blocks: BlockHashes) -> PromptSegment:
        estimator, size = attempt.replica.token_estimator, blocks.size
        start_bytes, previous = self._segments.find_longest_prefix(blocks, 0, size)
        if start_bytes == size:
            if previous and previous.end_bytes == size:
                return previous
            start_bytes, previous = 0, None
        bytes_per_token = estimator.bytes_per_token
        start_tokens = 0.0
        if previous:
            start_tokens = self._get_junction_tokens(blocks, start_bytes) or previous.count_tokens(
                start_bytes
            )
        end_tokens = start_tokens + (size - start_bytes) / bytes_per_token
        output_tokens = estimator.mean_output_bytes / bytes_per_token
        segment = PromptSegment(start_bytes, start_tokens, size, end_tokens, output_tokens)
        tail_start = max(start_bytes, size - TAIL_BYTES) // TAIL_STEP_BYTES * TAIL_STEP_BYTES
        offsets = [*range(tail_start, size, TAIL_STEP_BYTES), blocks.preamble_bytes]
        hashes = blocks.hashes[bisect_right(BLOCK_OFFSETS, start_bytes) - 1 :][-MAX_RECORDED_BLOCKS:]
        hashes += [blocks.hash_prefix(offset) for offset in offsets if offset > start_bytes]
        self._segments.insert_hashes(hashes, segment)
        return segment
