"""Parses what scheduling needs from a request body. An unknown shape gives a Prompt with no blocks."""

from operator import attrgetter
from typing import Any

import msgspec
from xxhash import xxh3_64_intdigest

from prefix_router.protocol import request_bodies
from prefix_router.protocol.api import Api
from prefix_router.protocol.block_hashes import ALIGNMENT_BYTES, MAX_HASHED_BYTES, BlockHashes
from prefix_router.protocol.chat_template import UNKNOWN_TEMPLATE, ServedModels
from prefix_router.protocol.guards import HOST_FIELDS, is_reserved_session_id
from prefix_router.protocol.limits import MAX_IDENTIFIER_CHARS
from prefix_router.protocol.request_bodies import CommonFields

# Most specific first. They take precedence over the IDs in a body.
CONVERSATION_HEADERS = (
    "x-claude-code-agent-id",
    "thread-id",
    "x-session-id",
    "x-conversation-id",
    "x-session-affinity",
    "x-claude-code-session-id",
    "session-id",
    "x-openwebui-chat-id",
)
MAX_SEQUENCES = 1024  # vLLM's largest default `max_num_seqs`. A larger count is clamped.


class Prompt(msgspec.Struct, gc=False):
    model: str | None = None
    blocks: BlockHashes | None = None
    conversation_id: str | None = None
    previous_response_id: str | None = None
    stream: bool = False
    priority: int | None = None
    has_no_guarded_fields: bool = False  # The body is a JSON object with none of the guarded fields.
    store: bool = True  # False if the Responses API is told not to store the response.
    sequence_count: int = 1  # The sequences that the engine decodes: `n` times the prompts in a batch.
    is_background: bool = False  # The engine answers at once, and generates afterwards.
    follow_up_bytes: int = 0  # With `previous_response_id`: the rendered size of the new input.
    body_session_id: str | None = None  # vLLM copies it into KV events, in preference to X-Session-ID.
    samples_per_prompt: int = 1  # `n`.


# A body with none of these skips the guards, so each must be a field of CommonFields.
_GUARDED_FIELDS = "cache_salt", "request_id", "vllm_xargs", *HOST_FIELDS
_get_guarded_values = attrgetter(*_GUARDED_FIELDS)
_NO_GUARDED_VALUES = _get_guarded_values(CommonFields())

_DECODERS: dict[Api, msgspec.json.Decoder[Any]] = {
    Api.CHAT: msgspec.json.Decoder(request_bodies.ChatBody),
    Api.MESSAGES: msgspec.json.Decoder(request_bodies.MessagesBody),
    Api.RESPONSES: msgspec.json.Decoder(request_bodies.ResponsesBody),
    Api.COMPLETIONS: msgspec.json.Decoder(request_bodies.CompletionBody),
    Api.OTHER: msgspec.json.Decoder(CommonFields),
}
_encode_seed = msgspec.msgpack.Encoder().encode


def parse_prompt(
    api: Api, body: bytes | bytearray, tenant: str = "", models: ServedModels | None = None
) -> Prompt:
    try:
        request: CommonFields = _DECODERS[api].decode(body)
        name, template, context_tokens = request.model, UNKNOWN_TEMPLATE, None
        if models and (model := models.get(name or None)):
            name, context_tokens = model.canonical_name, model.context_tokens
            if not request.chat_template:
                template = model.template
        rendered = request.render_request(template, context_tokens)
        seed = xxh3_64_intdigest(
            _encode_seed((name, tenant, request.cache_salt or None, request.chat_template))
        )
    except ValueError, TypeError, OverflowError, RecursionError:
        return Prompt() if api is Api.OTHER else parse_prompt(Api.OTHER, body, tenant)
    blocks = None
    if len(text := rendered.text) >= ALIGNMENT_BYTES:
        blocks = BlockHashes(
            text if len(text) <= MAX_HASHED_BYTES else text[:MAX_HASHED_BYTES],
            seed,
            rendered.preamble_bytes,
            rendered.skips_cache_lookup,
        )
    conversation = request.session_id or request.conversation or request.prompt_cache_key
    if type(conversation) is dict:
        conversation = conversation.get("id")
    n = min(rendered.n, MAX_SEQUENCES) if type(rendered.n) is int and rendered.n > 0 else 1
    sequence_count = rendered.prompt_count * n
    return Prompt(
        read_identifier(request.model),
        blocks,
        read_identifier(conversation) if conversation else rendered.derived_conversation_id,
        read_identifier(request.previous_response_id) if request.previous_response_id else None,
        request.stream is True,
        request.priority if type(request.priority) is int else None,
        _get_guarded_values(request) == _NO_GUARDED_VALUES
        and not (request.session_id and is_reserved_session_id(request.session_id)),
        request.store is not False,
        sequence_count if sequence_count < MAX_SEQUENCES else MAX_SEQUENCES,
        rendered.is_background,
        rendered.follow_up_bytes,
        read_identifier(rendered.session_id) if rendered.session_id else None,
        n,
    )


def read_identifier(value: object) -> str | None:
    """Truncates, so that a Prompt keeps no unbounded text outside the buffer limit."""
    return value[:MAX_IDENTIFIER_CHARS] if type(value) is str and value else None
