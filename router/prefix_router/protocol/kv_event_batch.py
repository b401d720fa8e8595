"""Decodes a batch of vLLM's KV events. Token IDs and cache salts are skipped, and never become objects."""

from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec

BLOCK_STORED, BLOCK_REMOVED, ALL_BLOCKS_CLEARED = "BlockStored", "BlockRemoved", "AllBlocksCleared"
TIER_COUNT = 3
GPU, CPU, STORAGE = range(TIER_COUNT)
TIERS = {None: GPU, "GPU": GPU, "CPU": CPU, "STORAGE": STORAGE}  # By medium.
GPU_MEDIA = frozenset({None, "GPU"})
# Layers of these kinds keep state for a prefix's last tokens, and not for all of them.
WINDOW_KINDS = frozenset({"sliding_window", "sliding_window_mla", "chunked_local_attention", "mamba"})
MAX_GROUPS = 256

type EngineHash = int | bytes
type _TokenCount = Annotated[int, msgspec.Meta(ge=0, le=1 << 24)]


class KvEvent(msgspec.Struct, gc=False):
    """One struct for every type of event, so that an unknown type does not invalidate its batch."""

    type: str
    block_hashes: tuple[EngineHash, ...] = ()
    medium: str | None = None
    group_idx: Annotated[int, msgspec.Meta(ge=0, lt=MAX_GROUPS)] | None = None
    parent_block_hash: EngineHash | None = None
    block_size: _TokenCount = 0
    kv_cache_spec_kind: str | None = None
    kv_cache_spec_sliding_window: _TokenCount | None = None
    session_id: str | None = None


class _CommonEvent(KvEvent, gc=False):
    """Decodes faster, since a Literal allocates no string."""

    type: Literal["BlockStored", "BlockRemoved"]
    medium: Literal["GPU", "CPU", "STORAGE"] | None = None


class _Batch[Event: KvEvent](msgspec.Struct, array_like=True, gc=False):
    timestamp: float
    events: list[Event]


_decode_common_batch = msgspec.msgpack.Decoder(_Batch[_CommonEvent]).decode
_decode_batch = msgspec.msgpack.Decoder(_Batch[KvEvent]).decode


def parse_batch(payload: bytes) -> Sequence[KvEvent] | None:
    """None if `payload` is malformed."""
    try:
        try:
            return _decode_common_batch(payload).events
        except msgspec.ValidationError:
            return _decode_batch(payload).events
    except ValueError, RecursionError:
        return None
