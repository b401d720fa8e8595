"""Lightweight HTTP replicas on one event loop, whose modelled engines run faster than real time.

The engines run in virtual time, and the wall clock only bounds how far they advance. A late timer therefore
delays the bytes of a response, but never slows an engine.
"""

import asyncio
import logging
import re
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

import msgspec
from aiohttp import web
from aiohttp.http_exceptions import BadHttpMessage

from loadtests.support.goodput.paced_clock import PacedClock
from loadtests.support.processes import format_local_url
from prefix_router.mock_engine.metrics import render_metrics_page
from prefix_router.simulation.clock import ClockedEngine
from prefix_router.simulation.engine import Engine, Sequence, Step
from prefix_router.simulation.profile import EngineProfile
from prefix_router.simulation.workload import BYTES_PER_TOKEN, Workload, WorkloadRequest

MODEL = "simulated"
FINGERPRINT_PATTERN = re.compile(rb'"system_fingerprint":\s*"cached:(\d+) at:([\d.]+)"')
BLOCK_HASH_CHARS = 15  # Each block of a workload's text starts with its hash in hexadecimal.

# Some routers probe for gRPC first. Do not log the resulting BadHttpMessage.
logging.getLogger("aiohttp.server").addFilter(
    lambda record: not (record.exc_info and isinstance(record.exc_info[1], BadHttpMessage))
)


class _Message(msgspec.Struct):
    content: str


class _StreamOptions(msgspec.Struct):
    include_usage: bool = False


class _ChatRequest(msgspec.Struct):
    messages: list[_Message]
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    stream_options: _StreamOptions | None = None


def _encode_event(**fields: object) -> bytes:
    chunk = {"id": "chatcmpl-0", "object": "chat.completion.chunk", "created": 0, "model": MODEL}
    return b"data: %s\n\n" % msgspec.json.encode({**chunk, **fields})


def _encode_token_event(token_count: int, finish_reason: str | None, fingerprint: str) -> bytes:
    choice = {"index": 0, "delta": {"content": "tok " * token_count}, "finish_reason": finish_reason}
    return _encode_event(choices=[choice], system_fingerprint=fingerprint)


def _encode_usage_event(sequence: Sequence) -> bytes:
    usage = {
        "prompt_tokens": sequence.prompt_tokens,
        "completion_tokens": sequence.output_tokens,
        "total_tokens": sequence.prompt_tokens + sequence.output_tokens,
        "prompt_tokens_details": {"cached_tokens": sequence.cached_tokens},
    }
    return _encode_event(choices=[], usage=usage)


class _Replica:
    def __init__(self, profile: EngineProfile, clock: PacedClock) -> None:
        self._clock, self._block_tokens = clock, profile.block_tokens
        self._engine = ClockedEngine(Engine(profile), clock, self._on_step)
        # The (first token, finished) events of each sequence.
        self._sequence_events: dict[Sequence, tuple[asyncio.Event, asyncio.Event]] = {}
        self._started_at = time.time()

    async def handle_request(self, request: web.BaseRequest) -> web.StreamResponse:
        match request.path:
            case "/v1/chat/completions":
                return await self._handle_chat(request)
            case "/metrics":
                self._clock.run_due_events()
                page = render_metrics_page(
                    self._engine.get_metrics(), MODEL, self._block_tokens, self._started_at
                )
                return web.Response(body=page, content_type="text/plain")
            case "/v1/models":
                model = {"id": MODEL, "object": "model", "owned_by": "vllm", "max_model_len": 262_144}
                return web.json_response({"object": "list", "data": [model]})
            case "/version":
                return web.json_response({"version": "0.36.0"})
        return web.Response(status=200 if request.path == "/health" else 404)

    async def _handle_chat(self, request: web.BaseRequest) -> web.StreamResponse:
        chat = msgspec.json.decode(await request.content.read(), type=_ChatRequest)
        text, block_bytes = chat.messages[0].content, self._block_tokens * BYTES_PER_TOKEN
        hashes = [
            int(text[offset : offset + BLOCK_HASH_CHARS], 16)
            for offset in range(0, len(text) - block_bytes + 1, block_bytes)
        ]
        output_tokens = chat.max_completion_tokens or chat.max_tokens or 1
        sequence = Sequence(hashes, len(text) // BYTES_PER_TOKEN, output_tokens)
        self._clock.run_due_events()
        self._engine.add_sequence(sequence)
        started, finished = self._sequence_events[sequence] = asyncio.Event(), asyncio.Event()
        self._clock.run_due_events()
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        try:
            await response.prepare(request)
            await started.wait()
            # As in vLLM, a response has usage only if the request asks for it. The client reads the cached
            # tokens and the first token's time from `system_fingerprint`, which no router parses.
            fingerprint = f"cached:{sequence.cached_tokens} at:{self._clock.get_time():.4f}"
            await response.write(_encode_token_event(1, None, fingerprint))
            await finished.wait()
            events = _encode_token_event(output_tokens - 1, "length", fingerprint)
            if chat.stream_options and chat.stream_options.include_usage:
                events += _encode_usage_event(sequence)
            await response.write_eof(events + b"data: [DONE]\n\n")
        except ConnectionError:
            pass  # The run ended before this request finished.
        return response

    def _on_step(self, step: Step) -> None:
        for sequence in step.started:
            self._sequence_events[sequence][0].set()
        for sequence in step.finished:
            self._sequence_events.pop(sequence)[1].set()


@dataclass(frozen=True)
class ModelledReplicas:
    urls: list[str]
    include_usage: bool

    def build_request_body(self, workload: Workload, request: WorkloadRequest) -> bytes:
        return (
            b'{"model":"%s","stream":true,%s"max_tokens":%d,"messages":[{"role":"user","content":"%s"}]}'
            % (
                MODEL.encode(),
                b'"stream_options":{"include_usage":true},' if self.include_usage else b"",
                request.output_tokens,
                workload.render_prompt(request),
            )
        )

    def parse_cached_tokens(self, request: WorkloadRequest, response_body: bytes) -> int | None:
        match = FINGERPRINT_PATTERN.search(response_body)
        return int(match[1]) if match and response_body.count(b"tok ") == request.output_tokens else None

    def parse_first_token_time(self, response_body: bytes) -> float | None:
        match = FINGERPRINT_PATTERN.search(response_body)
        return float(match[2]) if match else None


@asynccontextmanager
async def run_modelled_replicas(
    count: int, profile: EngineProfile, clock: PacedClock, include_usage: bool
) -> AsyncIterator[ModelledReplicas]:
    async with AsyncExitStack() as stack:
        urls = []
        for _ in range(count):
            server = web.Server(_Replica(profile, clock).handle_request, handler_cancellation=True)
            runner = web.ServerRunner(server, shutdown_timeout=0.1)
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
            urls.append(format_local_url(runner.addresses[0][1]))
        yield ModelledReplicas(urls, include_usage)
