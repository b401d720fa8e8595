"""Detects a 200 response that did not complete, before the client receives the bytes that would end it.

| API               | Incomplete when                                                   |
|-------------------|-------------------------------------------------------------------|
| chat, completions | a choice's `finish_reason` is `abort` or `error`                  |
| Messages          | the message ends with no `stop_reason`                            |
| Responses         | its `status` is `failed` or `cancelled`, or an `error` event came |
| any               | the body is an `error` object, or a stream has no terminal event  |

A stream is released in whole lines and any other response in one part. A regular expression selects the lines
that may be terminal and only those are parsed, since a response can repeat a client's own JSON verbatim.
"""

import re
from collections.abc import Callable
from typing import Any

import msgspec

from prefix_router.protocol import limits
from prefix_router.protocol.api import Api
from prefix_router.protocol.routes import Route

_OVERLAP_BYTES = 64  # Retained from an oversized buffer, so that no pattern is split between two scans.
_NEWLINE = ord("\n")

# Each begins with a rare byte, which is what `re` scans for.
_FINISH_REASON = re.compile(rb'h_reason": ?"')
_FIND_CANDIDATE = {
    Api.CHAT: _FINISH_REASON.search,
    Api.COMPLETIONS: _FINISH_REASON.search,
    Api.MESSAGES: re.compile(rb'message_(?:delta|stop)"').search,
    Api.RESPONSES: re.compile(rb'ype": ?"(?:error"|response\.(?:compl|incompl|fail|cancel))').search,
}
_FAILED_CHOICE = re.compile(rb'"finish_reason": ?"(abort|error)"')
# What makes each SDK stop reading or raise, other than the events that are parsed here.
_OPENAI_ERROR = rb'data: ?\{\s*"error" ?:'
_OPENAI_END = re.compile(rb"(?m)^data: ?\[DONE]|" + _OPENAI_ERROR)
_STREAM_END = {
    Api.CHAT: _OPENAI_END,
    Api.COMPLETIONS: _OPENAI_END,
    Api.MESSAGES: re.compile(rb"(?m)^event: ?error"),
    Api.RESPONSES: re.compile(_OPENAI_ERROR),
}
_ANY_FINISH_REASON = re.compile(rb'"finish_reason": ?(null|"\w*")')
_RESPONSE_END_TYPES = ("response.completed", "response.incomplete", "response.cancelled")
_FAILED_STATUSES = ("failed", "cancelled")


class _Choice(msgspec.Struct, gc=False):
    finish_reason: Any = None


class _Document(msgspec.Struct, gc=False):
    """The fields of a body or an event that say how it ended, on any API."""

    type: Any = None
    error: Any = None
    status: Any = None
    stop_reason: Any = None
    choices: list[_Choice] | None = None
    delta: Any = None
    response: _Document | None = None


_decode_document = msgspec.json.Decoder(_Document).decode


class ResponseValidator(msgspec.Struct, gc=False):
    """`feed` takes each part of a body and returns the bytes that may be forwarded."""

    failure: str | None = None  # Why the response is incomplete. Nothing is forwarded once it is set.

    def feed(self, data: bytes, is_last: bool) -> bytes:
        raise NotImplementedError

    def has_terminal_event(self) -> bool:
        """Whether a client could already stop reading, before the end of the HTTP message."""
        return False


class BodyValidator(ResponseValidator, gc=False):
    _buffer: bytearray | None = None

    def feed(self, data: bytes, is_last: bool) -> bytes:
        if self._buffer is not None or not is_last:
            buffer = self._buffer = self._buffer or bytearray()
            buffer += data
            if not is_last and len(buffer) <= limits.MAX_VALIDATED_BYTES:
                return b""
            data = bytes(buffer)
            del buffer[:-_OVERLAP_BYTES]
        try:
            self.failure = _find_body_failure(_decode_document(data))
        except ValueError, RecursionError:
            is_truncated = is_last and data.startswith(b"{") and not data.rstrip().endswith(b"}")
            self.failure = "its JSON is truncated" if is_truncated else _scan_for_failed_choice(data)
        return b"" if self.failure else data if is_last else data[:-_OVERLAP_BYTES]


class StreamValidator(ResponseValidator, kw_only=True, gc=False):
    _api: Api
    _find_candidate: Callable[..., re.Match[bytes] | None]
    _tail: bytearray  # The caller's, which already includes the part being fed.
    _partial_line: bytearray | None = None
    _requires_terminal_event: bool
    _has_stop_reason: bool = False  # Messages gives it before its terminal event.
    _has_parsed_end: bool = False

    def has_terminal_event(self) -> bool:
        if self._has_parsed_end or _STREAM_END[self._api].search(self._tail):
            return True
        # Some engines send no [DONE]. The last chunk must then finish its choice.
        finish_reasons = (
            _ANY_FINISH_REASON.findall(self._tail) if _STREAM_END[self._api] is _OPENAI_END else []
        )
        return bool(finish_reasons) and finish_reasons[-1] not in (b"null", b'""')

    def feed(self, data: bytes, is_last: bool) -> bytes:
        if not (is_last or self._partial_line or self._find_candidate(data)) and (
            not data or data[-1] == _NEWLINE
        ):
            return data
        if self._partial_line:
            self._partial_line += data
            if not is_last and _NEWLINE not in data and len(self._partial_line) <= limits.MAX_VALIDATED_BYTES:
                return b""
            data = bytes(self._partial_line)
        scan_end = release_end = len(data) if is_last else data.rfind(b"\n") + 1
        if len(data) - scan_end > limits.MAX_VALIDATED_BYTES:
            scan_end, release_end = len(data), len(data) - _OVERLAP_BYTES
        self._partial_line = bytearray(data[release_end:])
        position = 0
        while match := self._find_candidate(data, position, scan_end):
            start = data.rfind(b"\n", 0, match.start()) + 1
            position = data.find(b"\n", match.end(), scan_end) + 1 or scan_end
            if event_type := self._check_line(data[start:position]):
                # An event that admits the failure is forwarded, since it has the engine's own error code.
                if event_type in ("error", "response.failed"):
                    return data[:position] + b"\n"
                previous = data.rfind(b"\n", 0, max(0, start - 1)) + 1
                return data[: previous if data.startswith(b"event:", previous) else start]
        if is_last and self._requires_terminal_event and not self.has_terminal_event():
            self.failure = "its stream has no terminal event"
            return data[: data.rfind(b"\n") + 1]
        return data[:release_end]

    def _check_line(self, line: bytes) -> str | None:
        """Sets `failure` and returns the event's type if the line reports a failure."""
        try:
            event = _decode_document(line.removeprefix(b"data:"))
        except ValueError, RecursionError:
            # A complete or oversized line that cannot be parsed may have been the terminal event.
            is_event_api = _STREAM_END[self._api] is not _OPENAI_END
            self._has_parsed_end |= is_event_api and (
                line.endswith(b"\n") or len(line) > limits.MAX_VALIDATED_BYTES
            )
            self.failure = _scan_for_failed_choice(line)
            return self.failure and "chunk"
        if event.type == "message_delta":
            self._has_stop_reason |= type(event.delta) is dict and bool(event.delta.get("stop_reason"))
        elif event.type == "message_stop":
            self._has_parsed_end, self.failure = (
                True,
                None if self._has_stop_reason else "it has no stop_reason",
            )
        elif event.type == "error":  # The SDK raises only if it has an `error` field.
            self._has_parsed_end, self.failure = True, None if event.error else "it sent an error event"
        elif event.type == "response.failed":
            self.failure = "its status is failed"
        elif event.type in _RESPONSE_END_TYPES:
            self._has_parsed_end, self.failure = True, _find_body_failure(event.response or event)
        elif event.choices:
            self.failure = _find_body_failure(event)
        return self.failure and str(event.type)


def create_validator(route: Route, is_stream: bool, tail: bytearray) -> ResponseValidator | None:
    """For a 200 response. None if the route's responses do not say how they ended."""
    if not is_stream:
        return None if route.api is Api.OTHER else BodyValidator()
    api = route.stream_api or route.api
    if api is Api.OTHER:
        return None
    # Transcription has a second stream format, with other terminal events.
    return StreamValidator(
        _api=api,
        _find_candidate=_FIND_CANDIDATE[api],
        _tail=tail,
        _requires_terminal_event=not route.is_multipart,
    )


def _find_body_failure(body: _Document) -> str | None:
    for choice in body.choices or ():
        if choice.finish_reason in ("abort", "error"):
            return f"its finish_reason is {choice.finish_reason}"
    if body.status in _FAILED_STATUSES:
        return f"its status is {body.status}"
    if body.type == "message" and not body.stop_reason:
        return "it has no stop_reason"
    return "its body is an error object" if body.error else None


def _scan_for_failed_choice(text: bytes) -> str | None:
    """For text that cannot be parsed: part of an oversized response, or JSON with `-Infinity` in it."""
    match = _FAILED_CHOICE.search(text)
    return match and f"its finish_reason is {match[1].decode()}"
