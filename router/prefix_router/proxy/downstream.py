"""A client's connection: aiohttp parses its requests, and a ResponseWriter writes the replicas' responses."""

import asyncio
import socket
import struct
from contextlib import suppress

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.http_exceptions import LineTooLong

from prefix_router.protocol import limits
from prefix_router.protocol.errors import RouterError
from prefix_router.proxy.local_response import build_error_response
from prefix_router.proxy.upstream import UpstreamConnection


class ClientConnection(web.RequestHandler):
    __slots__ = ("_write_timer", "is_busy", "is_draining", "upstream")

    def __init__(self, server: web.Server) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            auto_decompress=False,
            keepalive_timeout=limits.CLIENT_IDLE_TIMEOUT_S,
            max_headers=limits.MAX_HEADERS,
            max_line_size=limits.MAX_HEADER_BYTES,
            max_field_size=limits.MAX_HEADER_BYTES,
        )
        self.is_busy = False
        self.is_draining = False  # The router is shutting down, so the next response is the last.
        self.upstream: UpstreamConnection | None = None  # The connection that carries the current response.
        self._write_timer: asyncio.TimerHandle | None = None

    @property
    def has_pending_messages(self) -> bool:
        """Whether another request, or a parser error, is queued behind the current request."""
        return bool(self._messages)

    def pause_writing(self) -> None:
        """Backpressure: stops reading from the replica until the client catches up."""
        super().pause_writing()
        self._write_timer = asyncio.get_running_loop().call_later(limits.CLIENT_WRITE_TIMEOUT_S, self.reset)
        if self.upstream:
            self.upstream.transport.pause_reading()

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._write_timer:
            self._write_timer.cancel()
        if self.upstream:
            self.upstream.transport.resume_reading()

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        if self._write_timer:
            self._write_timer.cancel()

    def close_after_flush(self) -> None:
        if self.transport:
            self.transport.close()

    def reset(self) -> None:
        """Ends the connection with a TCP reset, which no client can take for the end of a response."""
        if self.transport:
            no_linger = struct.pack("ii", 1, 0)
            with suppress(OSError):  # It is closed already.
                if sock := self.transport.get_extra_info("socket"):
                    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_linger)
            self.transport.abort()

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        if not isinstance(exc, HttpProcessingError):
            return super().handle_error(request, status, exc, message)
        # aiohttp would log the offending line, which may hold a key.
        if isinstance(exc, LineTooLong) or "Too many headers" in exc.message:
            limit = f"{limits.MAX_HEADERS} headers of {limits.MAX_HEADER_BYTES >> 10} KiB each"
            error = RouterError(431, f"The request's head is over the limit of {limit}.")
        else:
            error = RouterError(400, f"The request is not valid HTTP: {exc.message.splitlines()[0][:100]}")
        return build_error_response(error, "")


class _WrittenResponse(web.StreamResponse):
    """Tells aiohttp that the response has been written already, and whether to keep the connection."""

    def __init__(self, keep_alive: bool) -> None:
        super().__init__()
        self._should_keep_alive = keep_alive

    @property
    def keep_alive(self) -> bool:
        return self._should_keep_alive

    async def prepare(self, request: web.BaseRequest) -> None:
        pass

    async def write_eof(self, data: bytes = b"") -> None:
        pass


ALREADY_WRITTEN = {keep_alive: _WrittenResponse(keep_alive) for keep_alive in (False, True)}
