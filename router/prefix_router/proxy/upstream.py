"""The HTTP client toward one replica: pooled connections that pass on a response from the parser's callback.

Servers close idle connections, and a request written at that moment would be lost. Two rules keep clients
from seeing this, without ever sending a delivered request again:

- A connection is reused only while it has been idle for under half the time that this replica has been seen
  to keep one open.
- A request counts as undelivered only on TCP's evidence: the replica closed before acknowledging all of it.
"""

import asyncio
import fcntl
import socket
import ssl
import termios
from collections import deque
from enum import Enum
from functools import cache
from typing import Protocol, cast

import httptools
from yarl import URL

from prefix_router.protocol import limits
from prefix_router.proxy.headers import Headers

INITIAL_IDLE_TIMEOUT_S = 0.02  # The replica's, as assumed until a connection survives longer.
MAX_IDLE_S = 4.0  # Under vLLM's 5 s.


class Termination(Enum):
    COMPLETE = "complete"
    CLOSE_DELIMITED = "close_delimited"  # Without a length, EOF is either the end or a replica crash.
    BROKEN = "broken"
    UNDELIVERED = "undelivered"


class ResponseReceiver(Protocol):
    def on_head(self, status: int, headers: Headers) -> None: ...

    def on_body(self, body: bytes, is_complete: bool) -> None:
        """Called once for each read, after the head."""

    def on_end(self, termination: Termination) -> None: ...


class UpstreamConnection(asyncio.Protocol):
    """Carries one request at a time."""

    transport: asyncio.Transport

    def __init__(self, pool: ConnectionPool) -> None:
        self.idle_since = 0.0  # Zero while it is not in the pool.
        self.loop = pool.loop
        self._pool = pool
        self._receiver: ResponseReceiver | None = None
        self._body_parts: list[bytes] = []
        self._fields: list[tuple[bytes, bytes]] = []
        self._head_bytes = 0
        self._has_head = self._ends_at_close = self._is_complete = self._is_reusable = False
        self.on_body = self._body_parts.append
        self._parser = httptools.HttpResponseParser(self)

    def send(self, request: list[bytes], receiver: ResponseReceiver) -> None:
        self._receiver = receiver
        self._head_bytes = 0
        self._has_head = self._is_complete = False
        self.transport.writelines(request)

    def abort(self) -> None:
        """Closing is what tells a replica to stop generating."""
        self._receiver = None
        self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        _enable_tcp_keepalive(transport.get_extra_info("socket"))

    def data_received(self, data: bytes) -> None:
        receiver = self._receiver
        if receiver is None:
            return self.abort()
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError, httptools.HttpParserUpgrade:
            self._is_reusable = False
            if not self._is_complete:
                return self._terminate(Termination.BROKEN)
        if self._has_head:
            body = b"".join(self._body_parts)
            self._body_parts.clear()
            receiver.on_body(body, self._is_complete)
            if self._is_complete and self._receiver:
                self._terminate(Termination.COMPLETE)
        else:
            self._head_bytes += len(data)
            if self._head_bytes > limits.MAX_RESPONSE_HEAD_BYTES:
                self._terminate(Termination.BROKEN)
        return None

    def eof_received(self) -> None:
        if self._receiver is None:
            self._pool.record_remote_close(self)
        elif self._has_head:
            self._terminate(Termination.CLOSE_DELIMITED if self._ends_at_close else Termination.BROKEN)
        else:
            self._terminate(
                Termination.UNDELIVERED
                if not self._head_bytes and self._has_unacknowledged_bytes()
                else Termination.BROKEN
            )

    def connection_lost(self, exc: Exception | None) -> None:
        del self._parser  # It refers back to this object.
        if self._receiver is None:
            self._pool.record_remote_close(self)
        else:
            is_undelivered = isinstance(exc, BrokenPipeError) and not (self._has_head or self._head_bytes)
            self._terminate(Termination.UNDELIVERED if is_undelivered else Termination.BROKEN)

    def on_message_begin(self) -> None:
        if self._is_complete:
            raise httptools.HttpParserError("a second response to one request")

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._has_head:  # Otherwise it is a trailer.
            self._fields.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        fields, self._fields = self._fields, []
        status = self._parser.get_status_code()
        if status >= 200 and self._receiver:
            by_name = dict(fields)
            self._has_head = True
            self._ends_at_close = b"content-length" not in by_name and b"transfer-encoding" not in by_name
            self._receiver.on_head(status, Headers(fields, by_name))

    def on_message_complete(self) -> None:
        self._is_complete = self._has_head
        self._is_reusable = self._parser.should_keep_alive()

    def _terminate(self, termination: Termination) -> None:
        receiver, self._receiver = self._receiver, None
        assert receiver is not None
        if (
            termination is Termination.COMPLETE
            and self._is_reusable
            and not self.transport.get_write_buffer_size()
        ):
            self.transport.resume_reading()  # A slow client may have paused it.
            self._pool.put_idle(self)
        else:
            self.transport.abort()
        receiver.on_end(termination)

    def _has_unacknowledged_bytes(self) -> bool:
        """Whether bytes of the request are still buffered, or were never acknowledged."""
        if self.transport.get_write_buffer_size():
            return True
        try:
            return any(fcntl.ioctl(self.transport.get_extra_info("socket"), termios.TIOCOUTQ, bytes(4)))
        except OSError:  # Only Linux answers this for a socket.
            return False


class ConnectionPool:
    def __init__(self, url: str) -> None:
        self._url = URL(url)
        self.loop = asyncio.get_running_loop()
        self._idle: deque[UpstreamConnection] = deque()  # Oldest first.
        self._idle_timeout_s = INITIAL_IDLE_TIMEOUT_S
        self._expiry_timer: asyncio.TimerHandle | None = None
        self.base_path = self._url.raw_path.rstrip("/")
        self.host = self._url.host_port_subcomponent

    def take_idle(self) -> UpstreamConnection | None:
        """An idle connection that is safe to use, if there is one."""
        if not self._idle:
            return None
        now = self.loop.time()
        if now - self._idle[-1].idle_since > self._idle_timeout_s / 2:
            self._raise_idle_timeout(now)
            if now - self._idle[-1].idle_since > self._idle_timeout_s / 2:
                return None
        connection = self._idle.pop()
        connection.idle_since = 0.0
        return None if connection.transport.is_closing() else connection

    async def connect(self, tls_name: str | None = None) -> UpstreamConnection:
        url = self._url
        assert url.raw_host and url.port
        tls = _get_tls_context() if url.scheme == "https" else None
        async with asyncio.timeout(limits.CONNECT_TIMEOUT_S):
            _, connection = await self.loop.create_connection(
                lambda: UpstreamConnection(self), url.raw_host, url.port, ssl=tls, server_hostname=tls_name
            )
        if connection.transport.is_closing():
            raise ConnectionResetError("the replica closed the connection at once")
        return connection

    def put_idle(self, connection: UpstreamConnection) -> None:
        connection.idle_since = self.loop.time()
        self._idle.append(connection)
        if self._expiry_timer is None:
            self._close_expired()

    def record_remote_close(self, connection: UpstreamConnection) -> None:
        if connection.idle_since:
            self._idle.remove(connection)
            self._idle_timeout_s, connection.idle_since = self.loop.time() - connection.idle_since, 0.0

    def _raise_idle_timeout(self, now: float) -> None:
        """The oldest idle connection is still open, so the replica's timeout is at least its age."""
        self._idle_timeout_s = max(self._idle_timeout_s, min(now - self._idle[0].idle_since, MAX_IDLE_S))

    def _close_expired(self) -> None:
        """Runs for as long as any connection is idle, so a pool needs no closing."""
        now = self.loop.time()
        while self._idle and now - self._idle[0].idle_since >= MAX_IDLE_S:
            self._raise_idle_timeout(now)
            oldest = self._idle.popleft()
            oldest.idle_since = 0.0
            oldest.transport.close()
        self._expiry_timer = self.loop.call_later(0.5, self._close_expired) if self._idle else None


class ConnectionPools(dict[str, ConnectionPool]):
    """By replica URL."""

    def __missing__(self, url: str) -> ConnectionPool:
        pool = self[url] = ConnectionPool(url)
        return pool

    def retain_urls(self, urls: set[str]) -> None:
        for url in self.keys() - urls:
            del self[url]


@cache
def _get_tls_context() -> ssl.SSLContext:
    return ssl.create_default_context()


def _enable_tcp_keepalive(sock: socket.socket) -> None:
    """A response may take any time, so only TCP keepalive can tell that the replica's machine is gone."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_KEEPIDLE"):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 15)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 5)
