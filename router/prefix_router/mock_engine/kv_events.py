"""Converts changes in the engine model's caches to vLLM's KV events.

This module shares no schema with the router's subscriber, so tests check that against an independent encoder.
"""

import time
from collections.abc import Iterable
from dataclasses import dataclass

import msgspec

from prefix_router.mock_engine import fake_model
from prefix_router.simulation.sequence import Sequence

HASH_MASK = 2**64 - 1  # The engine's negative hashes are published as unsigned.
PLACEHOLDER_TOKEN_ID = 30_000  # Encodes to as many bytes as a typical token ID.


@dataclass(frozen=True, slots=True)
class EventContext:
    """The request fields that appear in its events."""

    session_id: str | None = None
    cache_salt: str | None = None
    lora_name: str | None = None
    lora_id: int | None = None
    reports_hits: bool = False  # vLLM's kv_cache_report_mode is "full".


class EventSequence(Sequence):
    """`tokens` holds the prompt and the output. Without it, every token ID is PLACEHOLDER_TOKEN_ID."""

    def __init__(
        self,
        block_hashes: Iterable[int],
        prompt_tokens: int,
        output_tokens: int,
        context: EventContext,
        tokens: bytes = b"",
    ) -> None:
        super().__init__(block_hashes, prompt_tokens, output_tokens)
        self.context = context
        self.tokens = tokens


class BlockStored(msgspec.Struct, tag=True, omit_defaults=True, gc=False):
    block_hashes: list[int]
    parent_block_hash: int | None
    token_ids: list[int]
    block_size: int
    lora_id: int | None
    medium: str
    lora_name: str | None
    extra_keys: list[list[str] | None] | None = None
    group_idx: int | None = None
    kv_cache_spec_kind: str | None = None
    session_id: str | None = None


class BlockRemoved(msgspec.Struct, tag=True, gc=False):
    block_hashes: list[int]
    medium: str
    group_idx: int = 0


class KvEventCollector:
    """A `CacheListener` that accumulates events until `pop_batch`."""

    def __init__(self, block_tokens: int) -> None:
        self._block_tokens = block_tokens
        self._events: list[BlockStored | BlockRemoved] = []

    def pop_batch(self) -> bytes | None:
        """Returns the encoded events since the last call, or None if there are none."""
        events, self._events = self._events, []
        return msgspec.msgpack.encode([time.time(), events, 0]) if events else None

    def on_gpu_hit(self, sequence: Sequence, block_count: int) -> None:
        if isinstance(sequence, EventSequence) and sequence.context.reports_hits:
            self.on_gpu_store(sequence, 0, block_count)

    def on_gpu_store(self, sequence: Sequence, start: int, end: int) -> None:
        context, tokens = EventContext(), b""
        if isinstance(sequence, EventSequence):
            context, tokens = sequence.context, sequence.tokens
        block_bytes = self._block_tokens * fake_model.BYTES_PER_TOKEN
        token_ids = fake_model.unpack_token_ids(tokens[start * block_bytes : end * block_bytes])
        lora_keys = [context.lora_name] if context.lora_name else []
        extra_keys = [lora_keys or None] * (end - start)
        if context.cache_salt and not start:
            extra_keys[0] = [*lora_keys, context.cache_salt]
        self._events.append(
            BlockStored(
                block_hashes=[block_hash & HASH_MASK for block_hash in sequence.block_hashes[start:end]],
                parent_block_hash=sequence.block_hashes[start - 1] & HASH_MASK if start else None,
                token_ids=token_ids or [PLACEHOLDER_TOKEN_ID] * ((end - start) * self._block_tokens),
                block_size=self._block_tokens,
                lora_id=context.lora_id,
                medium="GPU",
                lora_name=context.lora_name,
                extra_keys=extra_keys,
                group_idx=0,
                kv_cache_spec_kind="full_attention",
                session_id=context.session_id,
            )
        )

    def on_gpu_evict(self, block_hash: int) -> None:
        self._events.append(BlockRemoved([block_hash & HASH_MASK], "GPU"))

    def on_cpu_store(self, block_hashes: list[int]) -> None:
        """As in vLLM, each block has its own event, with no parent, tokens or session."""
        self._events += [
            BlockStored([block_hash & HASH_MASK], None, [], 0, None, "CPU", None, group_idx=0)
            for block_hash in block_hashes
        ]

    def on_cpu_evict(self, block_hashes: list[int]) -> None:
        self._events.append(BlockRemoved([block_hash & HASH_MASK for block_hash in block_hashes], "CPU"))
