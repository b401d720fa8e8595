"""Scans the tail of a response body for its first token, its ID and its usage, however it is chunked.

Events are not parsed. Quotes inside JSON strings are escaped, so generated or echoed text cannot match these
patterns, each of which contains an unescaped quote.
"""

import re

import msgspec

from prefix_router.protocol.api import MAX_REQUEST_TOKENS, Api, Usage

TAIL_BYTES = 2048  # Kept from before the latest read: enough for the usage and all that follows it.

_CHOICES = re.compile(rb'"choices" ?:')
_FIRST_TOKEN = {
    Api.CHAT: _CHOICES,
    Api.COMPLETIONS: _CHOICES,
    Api.MESSAGES: re.compile(rb'"type": ?"content_block_'),
    Api.RESPONSES: re.compile(rb'"type": ?"response\.(?:output|content|reasoning|function)'),
}
_ERROR_EVENT = re.compile(rb'data: ?\{(?:"error" ?:|"type": ?"error")')
_CLIENT_ERROR = re.compile(rb'"code": ?4\d\d|"type": ?"(?:invalid_request_error|BadRequestError)"')
_ID = re.compile(rb'"id": ?("(?:[^"\\]|\\.){1,1536}+")')
_USAGE = re.compile(rb'"usage"\s*:\s*(\{(?:[^{}]++|\{[^{}]*+})*+})')


class _TokenDetails(msgspec.Struct, gc=False):
    cached_tokens: int | None = None


class _ReportedUsage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _TokenDetails | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: _TokenDetails | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None

    def to_usage(self) -> Usage | None:
        prompt = self.prompt_tokens or self.input_tokens or 0
        # Messages counts these apart from input_tokens.
        prompt += (self.cache_read_input_tokens or 0) + (self.cache_creation_input_tokens or 0)
        details = self.prompt_tokens_details or self.input_tokens_details
        cached = details.cached_tokens if details else self.cache_read_input_tokens
        output = self.completion_tokens or self.output_tokens or 0
        is_plausible = (
            0 < prompt < MAX_REQUEST_TOKENS
            and 0 <= (cached or 0) <= prompt
            and 0 <= output < MAX_REQUEST_TOKENS
        )
        return Usage(prompt, cached, output) if is_plausible else None


_decode_usage = msgspec.json.Decoder(_ReportedUsage).decode


def has_token(api: Api, tail: bytearray) -> bool:
    """Whether a stream is past its prefill. Comments and `response.created` come before that."""
    return _FIRST_TOKEN[api].search(tail) is not None


def has_error_event(tail: bytearray) -> bool:
    """vLLM reports a failure inside a stream whose status was 200."""
    return tail.find(b'"error"') >= 0 and _ERROR_EVENT.search(tail) is not None


def is_client_error_event(tail: bytearray) -> bool:
    """Whether an error event represents a 4xx, and so says nothing of the replica's health."""
    return _CLIENT_ERROR.search(tail) is not None


def parse_response_id(tail: bytearray) -> str | None:
    """The first ID in a Responses body is the response's own."""
    match = _ID.search(tail)
    try:
        return msgspec.json.decode(match[1], type=str) if match else None
    except ValueError:
        return None


def parse_usage(tail: bytearray) -> Usage | None:
    start = tail.rfind(b'"usage"')
    match = _USAGE.match(tail, start) if start >= 0 else None
    try:
        return _decode_usage(match[1]).to_usage() if match else None
    except ValueError, RecursionError:
        return None
