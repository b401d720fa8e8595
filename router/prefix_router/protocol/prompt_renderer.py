"""Renders a conversation as the bytes that are hashed, in place of the engine's chat template.

Two prompts' bytes first differ where their tokens do, as far as the ChatTemplate describes the model. The
result is the same for every API and any JSON spelling, and its length is roughly proportional to the tokens.
Each message is padded to ALIGNMENT_BYTES, so that the hashes cover the last byte of even the shortest turn.
"""

from itertools import starmap
from typing import Any

import msgspec
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from prefix_router.protocol.block_hashes import ALIGNMENT_BYTES, MAX_HASHED_BYTES
from prefix_router.protocol.chat_template import UNKNOWN_TEMPLATE, ChatTemplate, Retention
from prefix_router.protocol.lru_cache import LruCache
from prefix_router.protocol.reasoning import THINK_END_TAG, drop_reasoning
from prefix_router.protocol.template_options import NO_CHANGES, OptionChanges

# The text, the offset at which its preamble ends, and the conversation ID from `drop_reasoning`.
type RenderedPrompt = tuple[bytes, int, str | None]
type ToolDigest = tuple[bytes, int, bytes]  # The arguments of `bytes.ljust` that build its placeholder.

MEDIA_BYTES = 2048  # An image or a clip takes some hundreds of tokens, whatever the size of its base64.

_SYSTEM_ROLES = "system", "developer"
_ROLE_LINES = {role: f"{role}\n".encode() for role in (*_SYSTEM_ROLES, "user", "assistant", "tool", "")}
_SCHEMA_FIELDS = "parameters", "input_schema"
_THINK_END_TAG = THINK_END_TAG.encode()
_TAG_END = ord(">")
_RETAIN_ALL = Retention.ALL
_TEXT_PARTS = frozenset({"text", "input_text", "output_text"})
_MEDIA_FIELDS = frozenset(
    {"image_url", "audio_url", "video_url", "input_audio", "image_embeds", "source", "file", "file_data"}
)
_IGNORED_FIELDS = frozenset({"role", "cache_control", "type", "id", "status", "logprobs"})
_BILLING_HEADER = "x-anthropic-billing-header"
# Of tools, messages or parts. A megabyte of empty ones would otherwise block the event loop.
MAX_ITEMS = 10_000
_PADDING = [bytes(ALIGNMENT_BYTES - used) for used in range(ALIGNMENT_BYTES)]

_encode_canonical = msgspec.json.Encoder(order="sorted").encode
# Agents send the same tools on every turn, and parsing them costs more than the rest of the request.
_tool_digest_cache: LruCache[int, list[ToolDigest]] = LruCache(256)
_MAX_CACHED_TOOLS = 512


def render_conversation(
    tools: msgspec.Raw,
    system: Any,
    messages: list[dict[str, Any]],
    template: ChatTemplate = UNKNOWN_TEMPLATE,
    changes: OptionChanges = NO_CHANGES,
) -> RenderedPrompt:
    """May edit `messages`."""
    if system := system and _strip_billing_header(system):
        messages = [{"role": "system", "content": system}, *messages]
    if len(messages) > MAX_ITEMS:
        messages = messages[:MAX_ITEMS]
    if not tools and changes is NO_CHANGES and (rendered := _render_text_messages(messages)):
        text = rendered[0]
        # The search for one byte is much faster than that for the tag, and rules out most prose.
        if template.inline_reasoning is _RETAIN_ALL or _TAG_END not in text or _THINK_END_TAG not in text:
            return rendered

    tool_digests = _digest_tools(tools, template.keeps_schema_key_order) if tools else []
    retention = template.reasoning_with_tools if tool_digests else template.reasoning_without_tools
    inline_retention, conversation_id = template.inline_reasoning, None
    if changes.retention is not None:
        retention, inline_retention = changes.retention, max(inline_retention, changes.retention)
    if retention is not _RETAIN_ALL or inline_retention is not _RETAIN_ALL:
        conversation_id = drop_reasoning(messages, retention, inline_retention)

    system_count = 0
    for message in messages:
        if message.get("role") not in _SYSTEM_ROLES:
            break
        system_count += 1
    first_count = 1 if system_count else 0  # Templates put the tools after the first system message.
    pieces = _render_preamble(
        messages[:first_count],
        tool_digests if template.renders_tools and not changes.drops_tools else [],
        template.has_system_before_tools,
        changes.insertions,
    )
    if system_count > 1:
        _add_messages(pieces, messages[1:system_count])
    preamble_bytes = sum(map(len, pieces))
    _add_messages(pieces, messages[system_count:])
    return b"".join(pieces), preamble_bytes, conversation_id


def _render_preamble(
    system_messages: list[dict[str, Any]],
    tool_digests: list[ToolDigest],
    has_system_before_tools: bool,
    insertions: dict[bytes, int],
) -> list[bytes]:
    system_pieces: list[bytes] = []
    _add_messages(system_pieces, system_messages)
    tool_pieces = list(starmap(bytes.ljust, tool_digests))
    first, second = (system_pieces, tool_pieces) if has_system_before_tools else (tool_pieces, system_pieces)
    if not insertions:
        return first + second
    options: tuple[list[bytes], ...] = [], [], []  # By OptionEffect.position.
    for text, position in sorted(insertions.items()):
        # The leading zeros distinguish it from a tool's placeholder.
        options[position].append(_build_placeholder(bytes(8) + xxh3_64_digest(text), max(16, len(text))))
    return [*options[0], *first, *options[1], *second, *options[2]]


def _add_messages(pieces: list[bytes], messages: list[dict[str, Any]]) -> None:
    for message in messages:
        role, content = message.get("role", ""), message.get("content")
        role_line = (type(role) is str and _ROLE_LINES.get(role)) or f"{role}\n".encode()
        pieces.append(role_line)
        size = len(role_line)
        if type(content) is str and len(message) == 2 and role:
            pieces.append(text := content.encode())
            size += len(text)
        else:
            start = len(pieces)
            _add_fields(pieces, message)
            for piece in pieces[start:]:  # Faster than `sum` and `map` for so few.
                size += len(piece)
        pieces.append(_PADDING[size % ALIGNMENT_BYTES])


def _render_text_messages(messages: list[dict[str, Any]]) -> RenderedPrompt | None:
    """The common case. None unless every message has only a standard role and a string content."""
    pieces = []
    preamble_bytes, is_preamble = 0, True
    try:
        for message in messages:
            if len(message) != 2:
                return None
            role_line, text = _ROLE_LINES[role := message["role"]], str.encode(message["content"])
            size = len(role_line) + len(text)
            pieces.append(role_line)
            pieces.append(text)
            pieces.append(padding := _PADDING[size % ALIGNMENT_BYTES])
            if is_preamble and (is_preamble := role in _SYSTEM_ROLES):
                preamble_bytes += size + len(padding)
    except KeyError, TypeError:
        return None
    return b"".join(pieces), preamble_bytes, None


def _strip_billing_header(system: Any) -> Any:
    if type(system) is not list:
        return system
    return [
        block
        for block in system[:MAX_ITEMS]
        if not (type(block) is dict and str(block.get("text")).startswith(_BILLING_HEADER))
    ]


def _add_fields(pieces: list[bytes], fields: dict[str, Any]) -> None:
    """A message or one part of its content."""
    if fields.get("type") in _TEXT_PARTS:
        _add_value(pieces, fields.get("text"))
        return
    for name in sorted(fields):
        if name in _IGNORED_FIELDS or not (value := fields[name]):
            continue
        if name in _MEDIA_FIELDS:
            # A placeholder can be 200 times as long as its JSON, so their total is limited.
            placeholder_bytes = (
                MEDIA_BYTES if len(pieces) * MEDIA_BYTES < MAX_HASHED_BYTES else ALIGNMENT_BYTES
            )
            pieces.append(_build_placeholder(_digest_media(value), placeholder_bytes))
        elif type(value) is str:
            pieces.append(value.encode())
        elif name == "content" or name == "output":
            _add_value(pieces, value)
        else:
            pieces.append(_encode_canonical(value))


def _add_value(pieces: list[bytes], value: Any) -> None:
    if type(value) is str:
        pieces.append(value.encode())
    elif type(value) is list:
        for index, part in enumerate(value[:MAX_ITEMS] if len(pieces) < 4 * MAX_ITEMS else ()):
            if index:
                pieces.append(b"\n")
            _add_value(pieces, part)
    elif type(value) is dict:
        _add_fields(pieces, value)
    else:
        pieces.append(_encode_canonical(value))


def _digest_media(value: Any) -> bytes:
    """Strings are hashed directly, since encoding megabytes of base64 as JSON costs as much as parsing."""
    if type(value) is dict:
        return xxh3_64_digest(
            b"".join([name.encode() + _digest_media(value[name]) for name in sorted(value)])
        )
    return xxh3_64_digest(value.encode() if type(value) is str else _encode_canonical(value))


def _digest_tools(tools: msgspec.Raw, keeps_key_order: bool) -> list[ToolDigest]:
    key = xxh3_64_intdigest(memoryview(tools), keeps_key_order)
    tool_digests = _tool_digest_cache.get(key)
    if tool_digests is None:
        tool_digests = []
        for tool in (msgspec.json.decode(tools, type=list[dict[str, Any]] | None) or [])[:MAX_ITEMS]:
            tool.pop("cache_control", None)
            if keeps_key_order:
                _freeze_schema(tool)
            text = _encode_canonical(tool)
            tool_digests.append((xxh3_64_digest(text), len(text) + -len(text) % ALIGNMENT_BYTES, b"\0"))
        if len(tool_digests) <= _MAX_CACHED_TOOLS:
            _tool_digest_cache.put(key, tool_digests)
    return tool_digests


def _freeze_schema(tool: dict[str, Any]) -> None:
    """Exempts the parameter schema from key sorting. vLLM normalizes the order of the tool's other keys."""
    definition = tool["function"] if type(tool.get("function")) is dict else tool
    for name in definition.keys() & _SCHEMA_FIELDS:
        definition[name] = msgspec.Raw(msgspec.json.encode(definition[name]))


def _build_placeholder(digest: bytes, size: int) -> bytes:
    return digest.ljust(size + -size % ALIGNMENT_BYTES, b"\0")
