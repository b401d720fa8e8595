"""The HTTP state of one client request, from its head to its last response byte."""

import asyncio

import msgspec
from aiohttp import HttpVersion11, web

from prefix_router.protocol.api import Api
from prefix_router.protocol.prompt import Prompt
from prefix_router.protocol.routes import NO_ROUTE, Route
from prefix_router.proxy.headers import ACCEPT_ENCODING, DROPPED_REQUEST_HEADERS, PRIORITY, Headers
from prefix_router.proxy.http_request import HttpRequest
from prefix_router.proxy.keep_alive import KeepAliveWriter
from prefix_router.proxy.request_body import BufferBudget, RequestBody
from prefix_router.proxy.response_writer import ResponseWriter
from prefix_router.proxy.service_class import ServiceClass
from prefix_router.scheduling.attempt import Attempt
from prefix_router.scheduling.events import RequestFinished
from prefix_router.scheduling.request import Request, hash_conversation
from prefix_router.scheduling.slo import Slo

MIN_PRIORITY, MAX_PRIORITY = -(2**31), 2**31 - 1  # vLLM's range.


class RequestContext(msgspec.Struct, eq=False):
    http_request: HttpRequest
    headers: Headers
    body: RequestBody
    writer: ResponseWriter
    request_id: str
    arrived_at: float

    # Set by the handler.
    route: Route = NO_ROUTE
    tenant: str = ""
    is_authenticated: bool = False  # The router checked the client's key.
    dropped_headers: frozenset[bytes] = DROPPED_REQUEST_HEADERS
    cors_lines: str = ""
    priority_line: str = ""  # With tenants: the header line that replaces the client's.

    # Set by the dispatcher.
    request: Request | None = None
    attempt: Attempt | None = None  # The latest.
    queued_s: float = 0.0
    response_tail: bytes | bytearray = b""

    def build_request(self, prompt: Prompt, pinned_replica: str | None, service: ServiceClass) -> Request:
        """Headers take precedence over the body, as they do in vLLM."""
        headers, route, tenant = self.headers, self.route, self.tenant
        by_name, slo = headers.by_name, service.slo
        if route.api is not Api.OTHER and b"accept-encoding" in by_name:
            self.dropped_headers |= ACCEPT_ENCODING  # The router has to read the response.
        if b"x-slo-ttft-ms" in by_name or b"x-slo-tpot-ms" in by_name:
            slo = Slo(
                headers.parse_slo_seconds(b"x-slo-ttft-ms", slo.ttft_s),
                headers.parse_slo_seconds(b"x-slo-tpot-ms", slo.tpot_s),
            )
        priority = priority_class = 0
        if prompt.priority or service.priority is not None or b"x-vllm-priority" in by_name:
            priority, priority_class = self._resolve_priority(prompt.priority, service.priority)
        conversation_id = headers.get_conversation_id() or prompt.conversation_id
        return Request(
            prompt,
            self.arrived_at,
            self.request_id,
            tenant,
            priority,
            hash_conversation(tenant, conversation_id) if conversation_id else None,
            self.body.size,
            pinned_replica,
            (route.authenticated_path or route.path) if tenant and route.runs_model else None,
            slo,
            priority_class,
            service.weight,
            service.max_hold_s,
        )

    def _resolve_priority(self, body_priority: int | None, tenant_priority: int | None) -> tuple[int, int]:
        """Returns the request's priority within its tenant, and between tenants."""
        priority = body_priority
        if b"x-vllm-priority" in self.headers.by_name:
            priority = self.headers.parse_priority(body_priority)
            if tenant_priority is not None:
                self.dropped_headers |= PRIORITY
        priority = (
            (tenant_priority or 0) if priority is None else min(max(priority, MIN_PRIORITY), MAX_PRIORITY)
        )
        if tenant_priority is None:
            return priority, priority
        priority_class = max(priority, tenant_priority)
        # Sent even if it is 0: vLLM would otherwise read the body's, which may be a string such as "-5".
        self.priority_line = f"X-Vllm-Priority: {priority_class}\r\n"
        return priority, priority_class

    def start_keep_alive(self) -> None:
        self.writer = KeepAliveWriter.start_stream(self.writer, self.format_router_headers(200))

    def format_router_headers(self, status: int) -> str:
        """The header lines that the router adds to a response with this status."""
        attempt = self.attempt
        if attempt is None or status == 503:
            return f"X-Request-Id: {self.request_id}\r\n{self.cors_lines}"
        return (
            f"X-Request-Id: {self.request_id}\r\n{self.cors_lines}"
            f"X-Router-Replica: {attempt.replica.name}\r\n"
            f"X-Router-Reason: {attempt.reason}\r\nX-Router-Held-Ms: {int(self.queued_s * 1000)}\r\n"
        )

    async def send_local_response(self, response: web.Response) -> web.Response:
        """Completes a response that the router generated, for aiohttp to write."""
        client = self.http_request.client
        self.writer.status = response.status
        # aiohttp starts handlers eagerly, so a pipeline of local responses would never yield.
        if client.has_pending_messages:
            await asyncio.sleep(0)
        for line in self.format_router_headers(response.status).splitlines():
            name, _, value = line.partition(": ")
            response.headers[name] = value
        # A client that got no 100 Continue may or may not send its body next.
        if client.is_draining or b"expect" in self.headers.by_name:
            response.force_close()
        return response

    def build_finished_event(self, now: float) -> RequestFinished:
        return RequestFinished(
            self.request_id,
            self.route,
            self.tenant,
            self.writer.status,
            self.arrived_at,
            now,
            self.request,
            self.attempt,
            self.queued_s,
            self.response_tail,
            self.headers.by_name.get(b"traceparent"),
        )


def create_context(http_request: HttpRequest, budget: BufferBudget, now: float) -> RequestContext:
    head = http_request.head
    fields = [(name.lower(), value) for name, value in head.raw_headers]
    headers = Headers(fields, dict(fields))
    writer = ResponseWriter(http_request.client, head.version >= HttpVersion11, not head.should_close)
    return RequestContext(
        http_request, headers, RequestBody(budget), writer, headers.get_or_create_request_id(), now
    )
