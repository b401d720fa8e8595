"""Parses a request body: its prompt, the fields that the router guards, and a tenant's edits. No I/O.

A guard is only as good as its agreement with the replica's parser, which is Python's `json`: the last of
two equal keys wins, escapes in keys count, and NaN and UTF-16 are accepted.
"""

import json
from codecs import BOM_UTF8
from typing import Any

import msgspec

from prefix_router.protocol import tenant_keys
from prefix_router.protocol.api import Api
from prefix_router.protocol.chat_template import ServedModels
from prefix_router.protocol.content_encoding import decompress
from prefix_router.protocol.errors import RouterError
from prefix_router.protocol.guards import HOST_FIELDS, reject_unsafe_fields
from prefix_router.protocol.prompt import Prompt, parse_prompt, read_identifier
from prefix_router.protocol.routes import Route

_GUARDED_FIELDS = (
    "model",
    "cache_salt",
    "request_id",
    "previous_response_id",
    "session_id",
    "vllm_xargs",
    *HOST_FIELDS,
)

_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class ParseContext(msgspec.Struct, gc=False):
    """What parsing a body needs to know of its request."""

    route: Route
    content_type: bytes = b""
    encoding: bytes = b""
    tenant: str = ""
    salt_secret: str | None = None  # Set when the router has tenants.
    models: ServedModels | None = None


class ParsedBody(msgspec.Struct, gc=False):
    prompt: Prompt
    request_id: str | None = None
    # If the body is edited, the replica gets the first `kept_bytes` of the body, then `new_suffix`.
    kept_bytes: int = 0
    new_suffix: bytes | None = None


def parse_body(body: bytes, context: ParseContext) -> ParsedBody:
    route = context.route
    if route.response_id:  # These routes take no body.
        return ParsedBody(Prompt())
    text = decompress(body, context.encoding) if context.encoding else body
    try:
        if route.is_multipart and context.content_type.lower().startswith(b"multipart/"):
            return _parse_form(text, context.content_type)
        parsed = ParsedBody(
            parse_prompt(route.api, text.removeprefix(BOM_UTF8), context.tenant, context.models)
        )
        guarded = {} if parsed.prompt.has_no_guarded_fields else _apply_guards(text, parsed)
        if context.tenant:
            _apply_tenant_edits(text, guarded, context, parsed)
    except RecursionError:
        raise RouterError(400, "The request body's JSON is nested too deeply.") from None
    except ValueError as error:
        raise RouterError(400, f"The request body is not a JSON object: {error}") from None
    if parsed.new_suffix is not None and text is not body:
        parsed.kept_bytes, parsed.new_suffix = 0, text[: parsed.kept_bytes] + parsed.new_suffix
    return parsed


def _apply_guards(text: bytes, parsed: ParsedBody) -> dict[str, Any]:
    """Rejects what must not reach a replica. Returns the guarded fields that the body has."""
    guarded = _parse_guarded_fields(text)
    reject_unsafe_fields(guarded)
    parsed.prompt.model = read_identifier(guarded.get("model"))
    if type(request_id := guarded.get("request_id")) is str:
        parsed.request_id = read_identifier(request_id) or ""
    parsed.prompt.previous_response_id = read_identifier(guarded.get("previous_response_id"))
    return guarded


def _parse_guarded_fields(text: bytes) -> dict[str, Any]:
    try:
        fields = _decode_fields(text)
        return {name: json.loads(bytes(fields[name])) for name in _GUARDED_FIELDS if name in fields}
    except ValueError:
        values = json.loads(text)
    if type(values) is not dict:
        raise ValueError(f"it is a {type(values).__name__}")
    return {name: values[name] for name in _GUARDED_FIELDS if name in values}


def _apply_tenant_edits(
    text: bytes, guarded: dict[str, Any], context: ParseContext, parsed: ParsedBody
) -> None:
    route, secret, tenant = context.route, context.salt_secret, context.tenant
    assert secret
    if b"\0" in text[:4]:
        raise RouterError(400, "The request body must be UTF-8.")
    added = {}
    if route.runs_model:
        client_salt = guarded.get("cache_salt")
        if client_salt is not None and type(client_salt) is not str:
            raise RouterError(400, "cache_salt must be a string.")
        added["cache_salt"] = tenant_keys.derive_salt(secret, tenant, client_salt)
    if route.api is Api.RESPONSES and parsed.prompt.store and guarded.get("request_id") is None:
        added["request_id"] = tenant_keys.create_response_id(secret, tenant)
    if tenant_keys.may_contain_uuid(text) and tenant_keys.replace_media_uuids(
        values := json.loads(text), secret, tenant
    ):
        parsed.new_suffix = json.dumps(values | added).encode()
    elif not added.keys().isdisjoint(guarded):
        parsed.new_suffix = _replace_fields(text, added)
    elif added:
        parsed.kept_bytes = end = text.rindex(b"}")
        is_empty = text.find(b'"', 0, end) < 0
        parsed.new_suffix = (b"" if is_empty else b",") + msgspec.json.encode(added)[1:]


def _replace_fields(text: bytes, fields: dict[str, str]) -> bytes:
    """Leaves one copy of each field, however often and however the client spelled it."""
    try:
        return msgspec.json.encode({**_decode_fields(text), **fields})  # Values keep their bytes.
    except ValueError:
        return json.dumps({**json.loads(text), **fields}).encode()


def _parse_form(body: bytes, content_type: bytes) -> ParsedBody:
    """With the parser that vLLM and SGLang use."""
    from python_multipart import FormParser
    from python_multipart.multipart import Field, parse_options_header

    model = None

    def check_field(field: Field) -> None:
        nonlocal model
        name = (field.field_name or b"").decode(errors="replace")
        value: Any = (field.value or b"").decode(errors="replace")
        if name == "model":
            model = value
        elif value and name in _GUARDED_FIELDS:
            reject_unsafe_fields({name: json.loads(value) if value.lstrip().startswith("{") else value})

    boundary = parse_options_header(content_type)[1].get(b"boundary")
    try:
        # Files stay in memory: prompts are never written to disk.
        config = {"MAX_MEMORY_FILE_SIZE": len(body)}
        FormParser("multipart/form-data", check_field, None, boundary=boundary, config=config).write(body)
    except ValueError:
        raise RouterError(400, "The request body is not a valid multipart form.") from None
    return ParsedBody(Prompt(read_identifier(model)))
