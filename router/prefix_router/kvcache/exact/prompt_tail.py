"""Locates a divergence near a prompt's end, far more finely than a router block does.

A hybrid model keeps state only at a prompt's last full block. So a second question about a document hits
almost whole if the first question was short enough to lie past that block, and otherwise not at all.
"""

from array import array
from bisect import bisect_left

from prefix_router.protocol.block_hashes import ALIGNMENT_BYTES, BlockHashes

STEPS_PER_BLOCK = 16  # At about 4 bytes per token.
STEP_COUNT = 48
SUFFIX_TOKENS = 5  # What a chat template typically adds after the last message.
SAMPLE_DECAY = 0.98


class PromptTail:
    __slots__ = ("_hashes", "_offsets", "_text_end")

    def __init__(self, blocks: BlockHashes, block_tokens: int) -> None:
        step = max(1, 4 * block_tokens // STEPS_PER_BLOCK)
        last_bytes = blocks.text[blocks.size - ALIGNMENT_BYTES : blocks.size + ALIGNMENT_BYTES]
        self._text_end = blocks.size - ALIGNMENT_BYTES + len(last_bytes.rstrip(b"\0"))  # Without padding.
        self._offsets = range(min(blocks.size, self._text_end), 0, -step)[:STEP_COUNT][::-1]
        self._hashes = array("Q", map(blocks.hash_prefix, self._offsets))

    def count_unshared_bytes(self, blocks: BlockHashes) -> int | None:
        """Of this prompt's text, after its divergence from `blocks`. None if that is before the tail."""
        offsets, hashes = self._offsets, self._hashes

        def is_unshared(index: int) -> bool:
            return offsets[index] > blocks.size or blocks.hash_prefix(offsets[index]) != hashes[index]

        if not offsets or is_unshared(0):
            return None
        shared_count = bisect_left(range(len(offsets)), True, lo=1, key=is_unshared)
        return max(0, self._text_end - offsets[shared_count - 1] - offsets.step // 2)


class TailDensity:
    """Tokens per byte at the ends of prompts, which are often less dense than the documents before them."""

    def __init__(self) -> None:
        self._tokens, self._bytes = 50.0, 200.0

    def estimate_tokens(self, size: int) -> float:
        return SUFFIX_TOKENS + size * self._tokens / self._bytes

    def record_sample(self, size: int, tokens: float) -> None:
        self._tokens = max(1.0, SAMPLE_DECAY * self._tokens + tokens - SUFFIX_TOKENS)
        self._bytes = max(1.0, SAMPLE_DECAY * self._bytes + size)
