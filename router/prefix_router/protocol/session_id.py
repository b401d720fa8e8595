"""The X-Session-ID that the router sends. vLLM repeats it in the KV events that the request causes.

It describes the prompt, so that a router that did not send the request can recognize the next turn.
"""

import struct

import msgspec

from prefix_router.protocol.block_hashes import ALIGNMENT_BYTES, MAX_HASHED_BYTES

SESSION_ID_PREFIX = "prefix-router."  # Reserved: a client's ID with this prefix never reaches a replica.

_VERSION_PREFIX = SESSION_ID_PREFIX + "1."
_FIELDS = struct.Struct(">QQIQQ")


class PromptSummary(msgspec.Struct, frozen=True, gc=False):
    last_hashes: list[int]  # The last two block hashes, or the only one.
    size: int
    conversation_key: int | None


def format_session_id(hashes: list[int], size: int, conversation_key: int | None, nonce: int) -> str:
    previous_hash = hashes[-2] if len(hashes) > 1 else 0
    return _VERSION_PREFIX + _FIELDS.pack(previous_hash, hashes[-1], size, conversation_key or 0, nonce).hex()


def parse_session_id(session_id: str) -> PromptSummary | None:
    """None for an ID that `format_session_id` did not produce."""
    if not session_id.startswith(_VERSION_PREFIX):
        return None
    try:
        fields = _FIELDS.unpack(bytes.fromhex(session_id.removeprefix(_VERSION_PREFIX)))
    except ValueError, struct.error:
        return None
    previous_hash, last_hash, size, conversation_key, _ = fields
    if not ALIGNMENT_BYTES <= size <= MAX_HASHED_BYTES:
        return None
    last_hashes = [previous_hash, last_hash] if previous_hash else [last_hash]
    return PromptSummary(last_hashes, size, conversation_key or None)
