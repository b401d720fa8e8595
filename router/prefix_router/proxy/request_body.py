"""Receives a request's body, within the limits on size, speed and total bytes buffered."""

import asyncio

import msgspec
from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError

from prefix_router.protocol import limits
from prefix_router.protocol.errors import RouterError
from prefix_router.proxy.http_request import HttpRequest

PROGRESS_CHECK_INTERVAL_S = 0.25


class BufferBudget:
    """Counts bytes that have arrived, not a declared Content-Length, so a header alone reserves nothing."""

    def __init__(self) -> None:
        self.buffered_bytes = 0


class RequestBody(msgspec.Struct, eq=False):
    """A body, in the parts in which it was received. It counts against the budget until `release`."""

    _budget: BufferBudget
    parts: list[bytes] = []
    size: int = 0
    _reserved_bytes: int = 0  # `size`, and the prompt text parsed from the body.
    _timer: asyncio.TimerHandle | None = None

    @property
    def has_concurrent_requests(self) -> bool:
        """Whether other requests are being received or dispatched too."""
        return self._budget.buffered_bytes > self._reserved_bytes

    async def receive(self, request: HttpRequest) -> None:
        content = request.body
        try:
            if not content.is_eof():
                await self._receive_remainder(request)
            elif part := content.read_nowait():
                self._add_part(part)
        except (TimeoutError, web.RequestPayloadError, HttpProcessingError) as error:
            if not isinstance(error, TimeoutError) or _has_chunk_error(request):
                raise RouterError(400, "The request body's chunked encoding is malformed.") from None
            rate = f"{limits.MIN_UPLOAD_BYTES >> 10} KiB in {limits.UPLOAD_WINDOW_S:g} s"
            raise RouterError(408, f"The request body came at less than {rate}.") from None

    def replace_suffix(self, kept_bytes: int, new_suffix: bytes) -> None:
        """Replaces all that follows the first `kept_bytes`, without copying what is kept."""
        size = self.size
        while size > kept_bytes:
            last = self.parts.pop()
            size -= len(last)
            if size < kept_bytes:
                self.parts.append(last[: kept_bytes - size])
        self.parts.append(new_suffix)
        growth, self.size = kept_bytes + len(new_suffix) - self.size, kept_bytes + len(new_suffix)
        self.reserve(growth)

    def reserve(self, byte_count: int) -> None:
        """Counts more memory against the budget until `release`."""
        self._reserved_bytes += byte_count
        self._budget.buffered_bytes += byte_count
        is_large = self._reserved_bytes > limits.MAX_INLINE_BYTES
        limit = limits.MAX_BUFFERED_FOR_LARGE_BYTES if is_large else limits.MAX_BUFFERED_BYTES
        if self._budget.buffered_bytes > limit:
            raise RouterError(503, f"The router is already buffering {limit >> 20} MiB of request bodies.")

    def release(self) -> None:
        self._budget.buffered_bytes -= self._reserved_bytes
        self.parts, self.size, self._reserved_bytes = [], 0, 0

    async def _receive_remainder(self, request: HttpRequest) -> None:
        _check_size(request.content_length or 0)
        if request.headers.get("Expect", "").lower() == "100-continue" and request.version >= HttpVersion11:
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        self._check_progress(request, 0, 0.0)
        try:
            while part := await request.body.readany():
                self._add_part(part)
        finally:
            if self._timer:
                self._timer.cancel()

    def _check_progress(self, request: HttpRequest, size_before: int, window_s: float) -> None:
        """Ends the wait for a body that is too slow, or that has a malformed chunk."""
        if window_s >= limits.UPLOAD_WINDOW_S and self.size - size_before >= limits.MIN_UPLOAD_BYTES:
            size_before, window_s = self.size, 0.0
        if window_s >= limits.UPLOAD_WINDOW_S or _has_chunk_error(request):
            request.body.set_exception(TimeoutError())  # aiohttp would log any other exception.
        else:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(
                PROGRESS_CHECK_INTERVAL_S,
                self._check_progress,
                request,
                size_before,
                window_s + PROGRESS_CHECK_INTERVAL_S,
            )

    def _add_part(self, part: bytes) -> None:
        self.parts.append(part)
        self.size += len(part)
        if self.size > limits.MAX_INLINE_BYTES:
            _check_size(self.size)
        self.reserve(len(part))


def _has_chunk_error(request: HttpRequest) -> bool:
    """aiohttp queues a chunk error as a message, and no real request can follow an incomplete body."""
    return request.client.has_pending_messages and not request.body.is_eof()


def _check_size(size: int) -> None:
    if size > limits.MAX_BODY_BYTES:
        raise RouterError(413, f"The request body is over the limit of {limits.MAX_BODY_BYTES >> 20} MiB.")
