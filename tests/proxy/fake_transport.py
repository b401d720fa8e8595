"""The real upstream connection, request and response writer, with both sockets replaced by buffers."""

import asyncio
import http.client
from io import BytesIO
from types import SimpleNamespace

from prefix_router.config.schema import ReplicaConfig
from prefix_router.protocol.prompt import Prompt
from prefix_router.protocol.routes import Route
from prefix_router.proxy.context import RequestContext
from prefix_router.proxy.headers import Headers
from prefix_router.proxy.request_body import BufferBudget, RequestBody
from prefix_router.proxy.response_writer import ResponseWriter
from prefix_router.proxy.upstream import ConnectionPool, UpstreamConnection
from prefix_router.proxy.upstream_request import UpstreamRequest
from prefix_router.scheduling.request import Request


class FakeTransport:
    def __init__(self):
        self.written = b""
        self.is_closed = False

    def write(self, data):
        self.written += data

    def writelines(self, parts):
        self.write(b"".join(parts))

    def abort(self):
        self.is_closed = True

    def is_closing(self):
        return self.is_closed

    def get_write_buffer_size(self):
        return 0

    def get_extra_info(self, name):
        return 1_000_000  # A file descriptor that is not open.

    def resume_reading(self):
        pass


class CallRecorder:
    """Takes the calls that an UpstreamRequest makes to the scheduler and the response affinity table."""

    def __init__(self):
        self.first_token_count = 0
        self.response_ids = []
        self.outcome = self.usage = self.output_tokens = None

    def record_first_token(self, attempt):
        self.first_token_count += 1

    def finish_attempt(self, attempt, outcome, usage, response_bytes, output_tokens):
        self.outcome, self.usage, self.output_tokens = outcome, usage, output_tokens

    def put(self, response_id, replica, tenant):
        self.response_ids.append(response_id)


async def feed_reads(api, reads, accepts_chunks=True):
    """The replica sends `reads` and closes. Returns the UpstreamRequest, its calls and the client's bytes."""
    pool, recorder = ConnectionPool("http://replica"), CallRecorder()
    connection = UpstreamConnection(pool)
    connection.transport = FakeTransport()
    client = SimpleNamespace(transport=FakeTransport(), upstream=None, is_draining=False)
    http_request = SimpleNamespace(client=client, head=SimpleNamespace(path="/"))
    writer = ResponseWriter(client, accepts_chunks, True)
    context = RequestContext(
        http_request, Headers([], {}), RequestBody(BufferBudget()), writer, "1", 0.0, Route("/", api)
    )
    endpoint = SimpleNamespace(
        config=ReplicaConfig("http://replica", "a"),
        health=SimpleNamespace(),
        attempt_tracker=None,
        record_success=lambda: None,
        record_failure=lambda prompt: None,
    )
    replica = SimpleNamespace(token_estimator=SimpleNamespace(bytes_per_token=4))
    attempt = SimpleNamespace(request=Request(Prompt()), replica=replica)
    upstream = UpstreamRequest(context, attempt, endpoint, recorder, recorder)
    sending = asyncio.create_task(upstream.send(connection, pool))
    await asyncio.sleep(0)
    for data in reads:
        if not connection.transport.is_closed:
            connection.data_received(data)
    connection.eof_received()
    await sending
    upstream.finish_attempt()
    return upstream, recorder, client.transport.written


def read_as_client(written):
    """Returns the body, or raises where a client would."""
    response = http.client.HTTPResponse(SimpleNamespace(makefile=lambda mode: BytesIO(written)))
    response.begin()
    return response.read()
