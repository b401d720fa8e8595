"""Which headers cross the router, in each direction, and the ones that it adds."""

import random
from contextlib import suppress

import msgspec

from prefix_router.config.schema import MAX_SLO_S, MIN_SLO_S
from prefix_router.protocol.errors import RouterError, quote_text
from prefix_router.protocol.prompt import CONVERSATION_HEADERS
from prefix_router.protocol.session_id import SESSION_ID_PREFIX

_HOP_BY_HOP = frozenset(
    {
        b"connection",
        b"keep-alive",
        b"proxy-authenticate",
        b"proxy-authorization",
        b"proxy-connection",
        b"te",
        b"trailer",
        b"transfer-encoding",
        b"upgrade",
    }
)
DROPPED_REQUEST_HEADERS = _HOP_BY_HOP | {b"host", b"content-length", b"expect", b"x-request-id"}
CREDENTIALS = frozenset({b"authorization", b"x-api-key"})
CONTENT_ENCODING = frozenset({b"content-encoding"})
ACCEPT_ENCODING = frozenset({b"accept-encoding"})
SESSION_ID = frozenset({b"x-session-id"})
PRIORITY = frozenset({b"x-vllm-priority"})

ROUTER_HEADERS = "X-Router-Replica, X-Router-Reason, X-Router-Held-Ms, X-Request-Id"
# vLLM allows every origin by default, so its CORS headers would overrule the router's list.
DROPPED_RESPONSE_HEADERS = _HOP_BY_HOP | {
    *ROUTER_HEADERS.lower().encode().split(b", "),
    b"x-accel-buffering",
    b"access-control-allow-origin",
    b"access-control-allow-credentials",
    b"access-control-expose-headers",
}
_CONVERSATION_HEADERS = [name.encode() for name in CONVERSATION_HEADERS]
_lacks_conversation_header = frozenset(_CONVERSATION_HEADERS).isdisjoint
_join_field = b": ".join


class Headers(msgspec.Struct, gc=False):
    """Plain bytes and a plain dict, since a request looks up a dozen headers that it mostly lacks."""

    fields: list[tuple[bytes, bytes]]  # In the order received, with names in lower case.
    by_name: dict[bytes, bytes]  # The last value of each name.

    def encode_lines(self, dropped: frozenset[bytes]) -> bytes:
        """The fields for the next hop, each preceded by a line break."""
        # A Connection header may name more headers that are for this hop alone.
        connection = self.by_name.get(b"connection", b"keep-alive")
        if connection != b"keep-alive":
            dropped |= {name.strip() for name in connection.lower().split(b",")} - {b"content-length"}
        return b"\r\n".join([b""] + [_join_field(f) for f in self.fields if f[0] not in dropped])

    def get_or_create_request_id(self) -> str:
        """The client's own, if it is safe to repeat in a header or a log."""
        client_id = self.by_name.get(b"x-request-id")
        if client_id and len(client_id) <= 256 and client_id.isascii() and client_id.decode().isprintable():
            return client_id.decode()
        return random.getrandbits(128).to_bytes(16).hex()

    def get_conversation_id(self) -> str | None:
        if _lacks_conversation_header(self.by_name):
            return None
        return next(filter(None, map(self.by_name.get, _CONVERSATION_HEADERS)), b"").decode(errors="replace")

    def has_reserved_session_id(self) -> bool:
        """Checks every value, since vLLM reads the first and `by_name` has the last."""
        prefix = SESSION_ID_PREFIX.encode()
        return any(name in SESSION_ID and prefix in value for name, value in self.fields)

    def parse_priority(self, default: int | None) -> int | None:
        """Like vLLM, it reads the first X-Vllm-Priority, and ignores one that is not an integer."""
        with suppress(ValueError, StopIteration):
            return int(next(value for name, value in self.fields if name in PRIORITY))
        return default

    def parse_slo_seconds(self, name: bytes, default_s: float) -> float:
        """Of a header in milliseconds. Raises a 400 for an invalid value."""
        if (value := self.by_name.get(name)) is None:
            return default_s
        with suppress(ValueError):
            if MIN_SLO_S <= (seconds := float(value) / 1000) <= MAX_SLO_S:
                return seconds
        raise RouterError(
            400,
            f"{name.decode()} must be a number of milliseconds from {MIN_SLO_S * 1000:g} "
            f"to {MAX_SLO_S * 1000}, not {quote_text(value.decode(errors='replace'))}.",
        )
