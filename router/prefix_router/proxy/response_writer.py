"""Writes a replica's response to the client's socket, bypassing aiohttp. It outlives any one attempt."""

from http import HTTPStatus
from typing import ClassVar

import msgspec
from aiohttp import web

from prefix_router.proxy.downstream import ALREADY_WRITTEN, ClientConnection
from prefix_router.proxy.headers import DROPPED_RESPONSE_HEADERS, Headers

_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}".encode() for status in HTTPStatus}


class ResponseWriter(msgspec.Struct, eq=False):
    is_committed: ClassVar[bool] = False  # Whether the client got a 200 before any replica answered.
    _client: ClientConnection
    _accepts_chunks: bool  # False for an HTTP/1.0 client.
    _keep_alive: bool
    status: int = 0  # Stays 0 if the client disconnects before any response.
    _pending_head: bytes = b""  # Sent with the first `write`.
    _is_chunked: bool = False

    @property
    def has_started(self) -> bool:
        return bool(self.status) and not self._pending_head

    def set_head(self, status: int, headers: Headers, added_lines: str) -> None:
        self.status = status
        self._keep_alive &= not self._client.is_draining
        if b"content-length" not in headers.by_name and status not in (204, 304):
            self._is_chunked = self._accepts_chunks
            self._keep_alive &= self._is_chunked
            added_lines += "Transfer-Encoding: chunked\r\n" if self._is_chunked else ""
        if not self._keep_alive:
            added_lines += "Connection: close\r\n"
        elif not self._accepts_chunks:
            added_lines += "Connection: keep-alive\r\n"
        status_line = _STATUS_LINES.get(status) or b"HTTP/1.1 %d " % status
        self._pending_head = b"".join(
            (
                status_line,
                headers.encode_lines(DROPPED_RESPONSE_HEADERS),
                b"\r\n",
                added_lines.encode(),
                b"\r\n",
            )
        )

    def write(self, body: bytes, is_last: bool) -> None:
        """One write to the socket."""
        if self._is_chunked:
            body = b"%x\r\n%b\r\n" % (len(body), body) if body else b""
            if is_last:
                body += b"0\r\n\r\n"
        if self._pending_head:
            body, self._pending_head = self._pending_head + body, b""
        if (transport := self._client.transport) and not transport.is_closing():
            transport.write(body)

    def write_last_event(self, event: bytes) -> None:
        """Before `abort`. With a Content-Length it is left out, since it could complete the body."""
        self.write(event if self._is_chunked else b"", False)

    def abort(self) -> None:
        """Ends the response so that no client can take it for complete."""
        self._keep_alive = False
        if not self._accepts_chunks:
            self._client.reset()

    def get_handler_result(self) -> web.StreamResponse:
        return ALREADY_WRITTEN[self._keep_alive]
