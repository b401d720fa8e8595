"""A deterministic fake language model: tokenizer, chat template, block hashing and outputs.

A token is four bytes of text and its ID is those bytes as an integer, so a token sequence is a `bytes`.
This module shares no code with the router's prompt rendering or block hashing, so tests check the router's
cache predictions against an independent implementation.
"""

import hashlib
from array import array
from collections.abc import Iterable
from typing import Any

import msgspec
from xxhash import xxh3_64_intdigest, xxh3_128_digest

BYTES_PER_TOKEN = 4
TOKENS_PER_MEDIA_PART = 256
EMBEDDING_DIMENSIONS = 16

_END_OF_TURN = b"\x02end"
_OUTPUT_PREFIX = "[simulated] "
_WORDS = [
    f"{word} "
    for word in (  # noqa: SIM905
        "air ant ash bay bee box cat cup day dew elk elm fig fir fog fox "
        "gem hay ice ink ivy jam key log map oak owl pen red sea sky sun"
    ).split()
]
_MEDIA_PART_TYPES = {"image", "image_url", "input_image", "input_audio", "audio_url", "video_url", "document"}

Message = dict[str, Any]
Content = str | list[dict[str, Any]] | None


def tokenize(text: str) -> bytes:
    data = text.encode()
    return data + b" " * (-len(data) % BYTES_PER_TOKEN)


def count_tokens(tokens: bytes) -> int:
    return len(tokens) // BYTES_PER_TOKEN


def pack_token_ids(token_ids: Iterable[int]) -> bytes:
    return array("I", token_ids).tobytes()


def unpack_token_ids(tokens: bytes) -> list[int]:
    return array("I", tokens).tolist()


def apply_chat_template(messages: Iterable[Message], tools: list[Any] | None = None) -> bytes:
    """As in vLLM, equivalent Chat Completions, Messages and Responses requests give equal tokens."""
    turns = [_render_turn("tools", _tokenize_json(tools))] if tools else []
    for message in messages:
        if "role" in message:
            tool_calls = _tokenize_json(message["tool_calls"]) if message.get("tool_calls") else b""
            turns.append(
                _render_turn(str(message["role"]), _tokenize_content(message.get("content")) + tool_calls)
            )
        else:  # A Responses item, such as a function call or its output.
            turns.append(_render_turn("item", _tokenize_json(message)))
    return b"".join([*turns, _render_role_header("assistant")])


def hash_blocks(tokens: bytes, block_tokens: int, model: str, salt: str | None) -> list[int]:
    """Returns one chained hash per full block. `model` and `salt` seed the chain."""
    block_bytes = block_tokens * BYTES_PER_TOKEN
    parent_hash = xxh3_64_intdigest(msgspec.json.encode([model, salt]))
    return [
        parent_hash := xxh3_64_intdigest(tokens[end - block_bytes : end], parent_hash)
        for end in range(block_bytes, len(tokens) + 1, block_bytes)
    ]


def generate_text(prompt: bytes, token_count: int) -> str:
    """Returns exactly `token_count` tokens. As with greedy sampling, they depend only on `prompt`."""
    words = "".join([_WORDS[byte % len(_WORDS)] for byte in _derive_bytes(prompt, token_count)])
    return (_OUTPUT_PREFIX + words)[: token_count * BYTES_PER_TOKEN]


def compute_embedding(prompt: bytes) -> list[float]:
    return [(byte - 128) / 128 for byte in _derive_bytes(prompt, EMBEDDING_DIMENSIONS)]


def _derive_bytes(seed: bytes, length: int) -> bytes:
    return hashlib.shake_128(xxh3_128_digest(seed)).digest(length)


def _render_role_header(role: str) -> bytes:
    return tokenize(f"\x01{role[:3]}")


def _render_turn(role: str, tokens: bytes) -> bytes:
    return _render_role_header(role) + tokens + _END_OF_TURN


def _tokenize_json(value: object) -> bytes:
    return tokenize(msgspec.json.encode(_strip_cache_control(value)).decode())


def _strip_cache_control(value: object) -> object:
    if isinstance(value, list):
        return [_strip_cache_control(item) for item in value]
    if isinstance(value, dict):
        return {key: _strip_cache_control(item) for key, item in value.items() if key != "cache_control"}
    return value


def _tokenize_content(content: object) -> bytes:
    parts = msgspec.convert(content, Content)
    if isinstance(parts, list):
        return b"".join(map(_tokenize_part, parts))
    return tokenize(parts or "")


def _tokenize_part(part: dict[str, Any]) -> bytes:
    if isinstance(part.get("text"), str):
        return tokenize(part["text"])
    if str(part.get("type")) in _MEDIA_PART_TYPES:
        return _derive_bytes(_tokenize_json(part), TOKENS_PER_MEDIA_PART * BYTES_PER_TOKEN)
    return _tokenize_json(part)
