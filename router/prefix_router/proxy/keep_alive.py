"""Keeps a queued stream's connection alive with SSE comments.

The first comment commits the response to a 200 event stream before any replica has the request. The replica's
head is then discarded, and any error has to be sent as an event.
"""

import asyncio
from typing import ClassVar

from aiohttp import web

from prefix_router.protocol import limits
from prefix_router.protocol.api import Api
from prefix_router.protocol.errors import RouterError
from prefix_router.proxy.headers import Headers
from prefix_router.proxy.response_writer import ResponseWriter

_COMMENT = b": keep-alive\n\n"
_STREAM_LINES = (
    "Content-Type: text/event-stream; charset=utf-8\r\nCache-Control: no-cache\r\nX-Accel-Buffering: no\r\n"
)


class KeepAliveWriter(ResponseWriter):
    """Its `status` is the request's outcome, and not the 200 that the client was sent."""

    is_committed: ClassVar[bool] = True
    _timer: asyncio.TimerHandle | None = None  # None once the replica's stream has begun.

    @classmethod
    def start_stream(cls, writer: ResponseWriter, added_lines: str) -> KeepAliveWriter:
        """Replaces `writer`, which must have written nothing."""
        self = cls(writer._client, writer._accepts_chunks, writer._keep_alive)
        ResponseWriter.set_head(self, 200, Headers([], {}), added_lines + _STREAM_LINES)
        self.status = 0
        self._write_comment()
        return self

    @property
    def has_started(self) -> bool:
        return self._timer is None

    def set_head(self, status: int, headers: Headers, added_lines: str) -> None:
        self.status = status

    def write(self, body: bytes, is_last: bool) -> None:
        if self._timer and (body or is_last):
            self._timer.cancel()
            self._timer = None
        ResponseWriter.write(self, body, is_last)

    def write_error(self, error: RouterError, api: Api) -> web.StreamResponse:
        """Ends the stream, and returns the handler's result."""
        self.status = error.status
        self.write(error.encode_event(api), True)
        return self.get_handler_result()

    def _write_comment(self) -> None:
        if self._client.transport:
            ResponseWriter.write(self, _COMMENT, False)
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(limits.KEEP_ALIVE_INTERVAL_S, self._write_comment)
