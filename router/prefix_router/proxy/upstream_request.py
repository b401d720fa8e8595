"""One attempt on the wire: sends the request to a replica, and scans its response on the way to the client.

The response is handled in the upstream connection's callbacks while the request's task sleeps, so a streamed
event costs one read, one write and no task switch.
"""

import asyncio

import msgspec
from aiohttp import web

from prefix_router.cluster.endpoint import AttemptTracker, Endpoint
from prefix_router.cluster.probes import RANK_HEADER
from prefix_router.cluster.response_affinity import ResponseAffinity
from prefix_router.protocol import limits, response_scanner
from prefix_router.protocol.api import Api
from prefix_router.protocol.errors import RETRY_AFTER_S, RouterError, parse_replica_error
from prefix_router.protocol.output_tokens import estimate_body_tokens, estimate_stream_tokens
from prefix_router.protocol.response_scanner import TAIL_BYTES
from prefix_router.protocol.response_validator import ResponseValidator, create_validator
from prefix_router.proxy.context import RequestContext
from prefix_router.proxy.headers import SESSION_ID, Headers
from prefix_router.proxy.scheduler_driver import SchedulerDriver
from prefix_router.proxy.upstream import ConnectionPool, Termination, UpstreamConnection
from prefix_router.scheduling.attempt import Attempt, Outcome

_MAX_TAIL_BYTES = 2 * TAIL_BYTES


class UpstreamRequest(msgspec.Struct, eq=False):
    _context: RequestContext
    _attempt: Attempt
    _endpoint: Endpoint
    _driver: SchedulerDriver
    _response_affinity: ResponseAffinity
    status: int = 0
    termination: Termination | None = None  # Stays None if the client disconnects first.
    _is_stream: bool = False
    _tail: bytearray = msgspec.field(default_factory=bytearray)  # The end of the body; all of a 503's.
    _trimmed_bytes: int = 0
    _busy_headers: Headers | None = None  # Of a 503, which is buffered while other replicas are tried.
    _buffers_error: bool = False  # The client has its 200 already, and this response is not a stream.
    _validator: ResponseValidator | None = None
    _error: RouterError | None = None  # Set when a 200 response did not complete.
    _awaits_token: bool = False
    _awaits_response_id: bool = False
    _has_token: bool = False
    _has_error_event: bool = False  # In the part of the stream that was trimmed from the tail.
    _tracker: AttemptTracker | None = None  # The endpoint's, when the request was first sent.
    _session_id: str | None = None
    _terminated: asyncio.Future[Termination] | None = None

    async def send(self, connection: UpstreamConnection, pool: ConnectionPool) -> Termination:
        """Returns when the response has ended. Cancelling closes the connection, which stops generation."""
        client = self._context.http_request.client
        self.termination, self._terminated = None, connection.loop.create_future()
        client.upstream = connection
        connection.send([self._encode_head(pool), *self._context.body.parts], self)
        try:
            return await self._terminated
        finally:
            if client.upstream:
                client.upstream = None
                connection.abort()

    def on_head(self, status: int, headers: Headers) -> None:
        self.status = status
        if status == 503:
            self._busy_headers = headers
            return
        context, prompt = self._context, self._attempt.request.prompt
        context.body.release()  # There will be no further attempt.
        if prompt.blocks:
            prompt.blocks.drop_text()
        api, added_lines = context.route.api, context.format_router_headers(status)
        if headers.by_name.get(b"content-type", b"").startswith(b"text/event-stream"):
            self._is_stream = True
            added_lines += "X-Accel-Buffering: no\r\n"
        if context.writer.is_committed and not (status == 200 and self._is_stream):
            self._buffers_error = True
            if status < 400:
                self._error = RouterError(502, f"The replica answered {status} with no event stream.")
            return
        if status == 200:
            self._validator = create_validator(context.route, self._is_stream, self._tail)
            self._awaits_token = self._is_stream and api is not Api.OTHER
            self._awaits_response_id = api is Api.RESPONSES and prompt.store
        context.writer.set_head(status, headers, added_lines)

    def on_body(self, body: bytes, is_complete: bool) -> None:
        tail = self._tail
        if self._busy_headers:
            tail += body
            return self._abort() if len(tail) > limits.MAX_BUSY_RESPONSE_BYTES else None
        if self._buffers_error:
            tail += body[: limits.MAX_BUSY_RESPONSE_BYTES - len(tail)]
            return None
        if body:
            if len(tail) > _MAX_TAIL_BYTES:
                self._has_error_event |= self._is_stream and response_scanner.has_error_event(tail)
                self._trimmed_bytes += len(tail) - TAIL_BYTES
                del tail[:-TAIL_BYTES]
            tail += body
            if self._has_token:
                self._endpoint.health.has_new_output = True
            elif self._awaits_token or self._awaits_response_id:
                self._scan_start()
        if validator := self._validator:
            body = validator.feed(body, is_complete)
            if validator.failure:
                return self._fail(validator.failure, body)
            if not (body or is_complete or self._is_stream):
                return None  # The head waits too, so that a failure can still become a 502.
        return self._context.writer.write(body, is_complete)

    def on_end(self, termination: Termination) -> None:
        self._context.http_request.client.upstream = None
        if termination is Termination.CLOSE_DELIMITED:  # The validator decides whether this is the real end.
            termination = Termination.COMPLETE
            self.on_body(b"", True)
        self.termination = termination = Termination.BROKEN if self._error else termination
        if self._terminated and not self._terminated.done():
            self._terminated.set_result(termination)

    def finish_attempt(self) -> None:
        """Reports the outcome to the replica's health and to the scheduler."""
        outcome, route, tail, usage = self._classify_outcome(), self._context.route, self._tail, None
        response_bytes, output_tokens = self._trimmed_bytes + len(tail), 0
        self._context.response_tail = tail
        if outcome is Outcome.SUCCEEDED:
            if route.api is not Api.OTHER and not (usage := response_scanner.parse_usage(tail)):
                output_tokens = self._estimate_output_tokens(response_bytes)
            if route.runs_model:
                self._endpoint.record_success()
        elif outcome is Outcome.FAILED:
            self._endpoint.record_failure(self._attempt.request.prompt)
        elif self.status == 503:
            self._endpoint.record_busy_response()
        self._driver.finish_attempt(self._attempt, outcome, usage, response_bytes, output_tokens)
        if self._tracker:
            self._tracker.finish_attempt(self._attempt)

    def finish_response(self) -> web.StreamResponse:
        """Returns the handler's result, or raises an error if the client has been sent nothing usable."""
        writer = self._context.writer
        if self.termination is not Termination.COMPLETE:
            if not writer.has_started:
                name = self._attempt.replica.name
                raise self._error or RouterError(
                    502,
                    f"Replica {name} received the request and gave no valid response. It was not sent again.",
                )
            writer.abort()
        elif self._buffers_error:
            raise parse_replica_error(self.status, self._tail)
        return writer.get_handler_result()

    def forward_busy_response(self) -> web.StreamResponse:
        assert self._busy_headers
        writer, added_lines = self._context.writer, self._context.format_router_headers(503)
        if writer.is_committed:
            raise parse_replica_error(503, self._tail)
        if b"retry-after" not in self._busy_headers.by_name:
            added_lines += f"Retry-After: {RETRY_AFTER_S}\r\n"
        writer.set_head(503, self._busy_headers, added_lines)
        writer.write(bytes(self._tail), True)
        return writer.get_handler_result()

    def _classify_outcome(self) -> Outcome:
        termination, tail = self.termination, self._tail
        if self._is_stream and (self._has_error_event or response_scanner.has_error_event(tail)):
            return Outcome.REJECTED if response_scanner.is_client_error_event(tail) else Outcome.FAILED
        # SDKs disconnect on reading a stream's terminal event, which may be before the HTTP message ends.
        is_complete = termination is Termination.COMPLETE or (
            termination is None and self._validator and self._validator.has_terminal_event()
        )
        if is_complete and 200 <= self.status < 300:
            return Outcome.SUCCEEDED
        if self.status != 503 and (self.status >= 500 or termination is Termination.BROKEN):
            return Outcome.FAILED
        if self.status >= 300:
            return Outcome.REJECTED
        return Outcome.UNDELIVERED if termination else Outcome.CANCELLED

    def _estimate_output_tokens(self, response_bytes: int) -> int:
        bytes_per_token = self._attempt.replica.token_estimator.bytes_per_token
        if self._is_stream:
            return estimate_stream_tokens(response_bytes, self._tail, bytes_per_token)
        return estimate_body_tokens(response_bytes, bytes_per_token)

    def _encode_head(self, pool: ConnectionPool) -> bytes:
        context, config = self._context, self._endpoint.config
        route, dropped_headers = context.route, context.dropped_headers
        path, added_lines = route.path, context.priority_line
        if config.api_key and context.is_authenticated:
            added_lines += f"Authorization: Bearer {config.api_key}\r\n"
        elif route.authenticated_path and (
            config.api_key or self._endpoint.models is None
        ):  # It may require a key.
            path = route.authenticated_path
        if config.rank is not None:
            added_lines += f"{RANK_HEADER}: {config.rank}\r\n"
            dropped_headers |= {RANK_HEADER.lower().encode()}
        if self._endpoint.attempt_tracker and not self._tracker:
            self._tracker = self._endpoint.attempt_tracker
            self._session_id = self._tracker.track_attempt(self._attempt)
        if self._session_id:
            added_lines += f"X-Session-ID: {self._session_id}\r\n"
        if b"x-session-id" in context.headers.by_name and (
            self._session_id or context.headers.has_reserved_session_id()
        ):
            dropped_headers |= SESSION_ID
        _, separator, query = context.http_request.head.path.partition("?")
        head = (
            f"{route.method} {pool.base_path}{path}{separator}{query} HTTP/1.1\r\nHost: {pool.host}\r\n"
            f"{added_lines}X-Request-Id: {context.request_id}\r\nContent-Length: {context.body.size}"
        ).encode(errors="surrogateescape")
        return head + context.headers.encode_lines(dropped_headers) + b"\r\n\r\n"

    def _scan_start(self) -> None:
        # The ID is recorded before the client can have seen it.
        if self._awaits_response_id and (response_id := response_scanner.parse_response_id(self._tail)):
            self._awaits_response_id = False
            if len(response_id) <= limits.MAX_RESPONSE_ID_CHARS:
                self._response_affinity.put(response_id, self._endpoint.config.name, self._context.tenant)
        if self._awaits_token and response_scanner.has_token(self._context.route.api, self._tail):
            self._awaits_token = False
            self._has_token = self._endpoint.health.has_new_output = True
            self._driver.record_first_token(self._attempt)

    def _fail(self, failure: str, valid_bytes: bytes) -> None:
        self._error = RouterError(502, f"The replica's response did not complete: {failure}.")
        if self._is_stream:
            self._context.writer.write_last_event(
                valid_bytes + self._error.encode_event(self._context.route.api)
            )
        self._abort()

    def _abort(self) -> None:
        if connection := self._context.http_request.client.upstream:
            connection.abort()
            self.on_end(Termination.BROKEN)
