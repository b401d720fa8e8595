"""Replicas that respond immediately, so that a benchmark measures only the router.

Run this module with ports as its arguments. The X-Request-Id header, which every router forwards, is the
response spec: `stream-100x20` selects a stream of 100 events at intervals of 20 ms, and `tokens-4000` a
non-streaming response of 4,000 tokens. Every API returns a chat completion.
"""

import asyncio
import itertools
import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import httptools
import uvloop

from loadtests.support.processes import find_free_port, is_port_open, run_process
from prefix_router.mock_engine.metrics import render_metrics_page
from prefix_router.protocol.engine_metrics import EngineMetrics
from prefix_router.proxy.process_tuning import tune_process

MODEL = "instant"
CACHE_TOKENS = 1_000_000
OUTPUT_TOKENS = 60
METRICS_PAGE_BYTES = 85_000  # The size of vLLM's page.

_HEAD = b"HTTP/1.1 %b\r\ndate: Thu, 01 Jan 2026 00:00:00 GMT\r\nserver: uvicorn\r\ncontent-type: %b\r\n"
_COMPLETION = (
    b'{"id":"chatcmpl-%016x","object":"chat.completion","created":1767225600,"model":"instant",'
    b'"choices":[{"index":0,"message":{"role":"assistant","content":"%b"},"logprobs":null,'
    b'"finish_reason":"stop","stop_reason":null}],"service_tier":null,'
    b'"usage":{"prompt_tokens":%d,"total_tokens":%d,"completion_tokens":%d},"prompt_logprobs":null}'
)
_response_ids = itertools.count()
EVENT = (
    b'data: {"id":"chatcmpl-8f24b19e8f8cacc1","object":"chat.completion.chunk","created":1767225600,'
    b'"model":"instant","choices":[{"index":0,"delta":{"content":" tok"},"logprobs":null,'
    b'"finish_reason":null,"token_ids":null}]}\n\n'
)


def _encode_response(
    body: bytes, content_type: bytes = b"application/json", status: bytes = b"200 OK"
) -> bytes:
    return _HEAD % (status, content_type) + b"content-length: %d\r\n\r\n%b" % (len(body), body)


def _encode_chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


def _build_get_responses() -> dict[bytes, bytes]:
    engine_metrics = EngineMetrics(cache_tokens=CACHE_TOKENS, prefix_caching=True)
    metrics = render_metrics_page(engine_metrics, MODEL, 16, time.time()).encode()
    while len(metrics) < METRICS_PAGE_BYTES:
        metrics += b'vllm:e2e_seconds_bucket{engine="0",le="%d",model_name="instant"} 0.0\n' % len(metrics)
    models = {"object": "list", "data": [{"id": MODEL, "object": "model", "owned_by": "vllm"}]}
    return {
        b"/health": _encode_response(b""),
        b"/v1/models": _encode_response(json.dumps(models).encode()),
        b"/version": _encode_response(b'{"version":"0.36.0"}'),
        b"/metrics": _encode_response(metrics, b"text/plain"),
    }


_GET_RESPONSES = _build_get_responses()
_NOT_FOUND = _encode_response(b'{"detail":"Not Found"}', status=b"404 Not Found")
_STREAM_HEAD = _HEAD % (b"200 OK", b"text/event-stream") + b"transfer-encoding: chunked\r\n\r\n"
_EVENT_CHUNK = _encode_chunk(EVENT)


class _Connection(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._parser = httptools.HttpRequestParser(self)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError:  # The Rust routers probe for gRPC first.
            self._transport.close()

    def on_message_begin(self) -> None:
        self._path = b""
        self._headers: dict[bytes, bytes] = {}
        self._body_bytes = 0
        self._has_invalid_salt = False

    def on_url(self, url: bytes) -> None:
        self._path += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value

    def on_body(self, body: bytes) -> None:
        self._body_bytes += len(body)
        self._has_invalid_salt = body.endswith(b'"cache_salt": {"invalid": true}}')  # An isolation probe.

    def on_message_complete(self) -> None:
        kind, _, parameters = self._headers.get(b"x-request-id", b"").partition(b"-")
        if self._parser.get_method() != b"POST":
            self._transport.write(_GET_RESPONSES.get(self._path, _NOT_FOUND))
        elif self._has_invalid_salt:
            self._transport.write(
                _encode_response(b'{"error":{"param":"cache_salt"}}', status=b"400 Bad Request")
            )
        elif kind == b"stream":
            event_count, interval_ms = map(int, parameters.split(b"x"))
            self._transport.write(_STREAM_HEAD)
            self._send_events(event_count, interval_ms / 1000)
        else:
            prompt_tokens = self._body_bytes // 4
            output_tokens = int(parameters) if kind == b"tokens" else OUTPUT_TOKENS
            usage = prompt_tokens, prompt_tokens + output_tokens, output_tokens
            self._transport.write(
                _encode_response(_COMPLETION % (next(_response_ids), b"tok " * output_tokens, *usage))
            )

    def _send_events(self, remaining_count: int, interval_s: float) -> None:
        if self._transport.is_closing():
            return
        if remaining_count:
            self._transport.write(_EVENT_CHUNK)
            asyncio.get_running_loop().call_later(
                interval_s, self._send_events, remaining_count - 1, interval_s
            )
        else:
            self._transport.write(_encode_chunk(b"data: [DONE]\n\n") + _encode_chunk(b""))


def format_stream_spec(event_count: int, interval_ms: int) -> bytes:
    return b"stream-%dx%d" % (event_count, interval_ms)


@contextmanager
def run_instant_replicas(count: int) -> Iterator[list[int]]:
    """Run `count` replicas in one process, and yield their ports."""
    ports = [find_free_port() for _ in range(count)]
    with run_process(
        [sys.executable, "-m", __name__, *ports], is_ready=lambda: all(map(is_port_open, ports))
    ):
        yield ports


async def _serve(ports: list[int]) -> None:
    loop = asyncio.get_running_loop()
    for port in ports:
        await loop.create_server(_Connection, "127.0.0.1", port, backlog=4096)
    await asyncio.Event().wait()


if __name__ == "__main__":
    tune_process()
    uvloop.run(_serve([int(port) for port in sys.argv[1:]]))
