"""The router's own errors, in the JSON shape of the API that was called."""

import json
import re
from typing import Any

import msgspec

from prefix_router.protocol.api import Api
from prefix_router.protocol.limits import MAX_ERROR_MESSAGE_CHARS

RETRY_AFTER_S = 1

# Anthropic's names, which OpenAI's clients accept as well.
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    415: {"Accept-Encoding": "gzip, deflate, zstd"},
    429: {"Retry-After": str(RETRY_AFTER_S)},
    503: {"Retry-After": str(RETRY_AFTER_S)},
}
# The closing quote is optional, since the body may be truncated.
_MESSAGE_FIELD = re.compile(
    r'"(?:message|detail|error)"\s*:\s*("(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})'
    f"{{1,{MAX_ERROR_MESSAGE_CHARS}}}+)"
)


class RouterError(Exception):
    def __init__(self, status: int, message: str, retry_after_s: int | None = None) -> None:
        super().__init__(status, message)
        self.status = status
        self.message = message
        self.retry_after_s = retry_after_s

    def encode_body(self, is_anthropic: bool) -> bytes:
        error: dict[str, Any] = {
            "message": self.message,
            "type": _TYPES.get(self.status, "api_error" if self.status >= 500 else "invalid_request_error"),
        }
        if is_anthropic:
            return msgspec.json.encode({"type": "error", "error": error})
        return msgspec.json.encode({"error": error | {"param": None, "code": self.status}})

    def encode_event(self, api: Api) -> bytes:
        """The SSE event on which the API's SDK raises."""
        name = b"event: error\n" if api in (Api.MESSAGES, Api.RESPONSES) else b""
        return b"%bdata: %b\n\n" % (name, self.encode_body(api is Api.MESSAGES))

    @property
    def headers(self) -> dict[str, str]:
        if self.retry_after_s is not None:
            return {"Retry-After": str(self.retry_after_s)}
        return _HEADERS.get(self.status, {})


def parse_replica_error(status: int, body: bytes | bytearray) -> RouterError:
    """A replica's error response, for a client that can only be sent an event."""
    text = body.decode(errors="replace")
    if match := _MESSAGE_FIELD.search(text):
        text = json.loads(match[1] + '"').encode(errors="replace").decode()  # Replaces lone surrogates.
    return RouterError(status, text.strip()[:MAX_ERROR_MESSAGE_CHARS] or f"The replica answered {status}.")


def quote_text(text: str) -> str:
    """Quotes and truncates a client's text for a message."""
    return repr(text[:100])
