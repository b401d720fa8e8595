"""One JSON line for each request on standard output. A thread writes it, so a full pipe delays no token."""

import os
import re
import select
import threading
from collections import deque
from contextlib import suppress

import msgspec

from prefix_router.observability.request_record import RequestRecord

MAX_PENDING_LINES = 20_000
FLUSH_INTERVAL_S = 0.1
CLOSE_TIMEOUT_S = 2.0
_STDOUT_FD = 1
_TRACEPARENT = re.compile(rb"[0-9a-f]{2}-([0-9a-f]{32})-")


class RequestLog:
    def __init__(self) -> None:
        self.dropped_lines = 0
        self._pending_lines: deque[bytes] = deque()
        self._close_requested = threading.Event()
        self._writer = threading.Thread(target=self._write_until_closed, daemon=True)

    def add_record(self, record: RequestRecord, traceparent: bytes | None) -> None:
        if len(self._pending_lines) >= MAX_PENDING_LINES:
            self.dropped_lines += 1
            return
        match = _TRACEPARENT.match(traceparent or b"")
        fields = record.to_dict() | {"trace_id": match[1].decode() if match else None}
        self._pending_lines.append(msgspec.json.encode(fields) + b"\n")
        if self._writer.ident is None:
            self._writer.start()

    def close(self) -> None:
        self._close_requested.set()
        if self._writer.is_alive():
            self._writer.join(CLOSE_TIMEOUT_S)

    def _write_until_closed(self) -> None:
        lines = self._pending_lines
        while not self._close_requested.wait(FLUSH_INTERVAL_S) or lines:
            while lines:
                # A pipe write of at most PIPE_BUF bytes is atomic, so workers' lines do not interleave.
                chunk = lines.popleft()
                while lines and len(chunk) + len(lines[0]) <= select.PIPE_BUF:
                    chunk += lines.popleft()
                with suppress(OSError):
                    os.write(_STDOUT_FD, chunk)
