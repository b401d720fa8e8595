"""The HTTP handlers of one mock replica."""

import base64
import time
from array import array
from contextlib import suppress
from typing import TYPE_CHECKING

import msgspec
from aiohttp import web

from prefix_router.mock_engine import errors, fake_model, requests
from prefix_router.mock_engine.backend import Backend, ReplicaSettings
from prefix_router.mock_engine.metrics import render_metrics_page
from prefix_router.mock_engine.responses import (
    ChatFormatter,
    CompletionFormatter,
    MessagesFormatter,
    ResponseFormatter,
    ResponsesFormatter,
    generate_id,
)
from prefix_router.protocol.lru_cache import LruCache

if TYPE_CHECKING:
    from prefix_router.mock_engine.event_publisher import KvEventPublisher

MAX_STORED_RESPONSES = 10_000
VLLM_VERSION = "0.36.0+simulated"


def create_json_response(body: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, content_type="application/json")


async def _parse_body[R: requests.ApiRequest](request: web.Request, schema: type[R]) -> R:
    try:
        body = msgspec.json.decode(await request.read(), type=schema)
    except (UnicodeDecodeError, RecursionError) as cause:
        raise errors.ValidationError(cause) from cause
    # As in vLLM, the body's session ID overrides the header's, except on the Messages API.
    if not body.session_id or isinstance(body, requests.MessagesRequest):
        header = request.headers.get("X-Session-ID")
        body.session_id = header.encode(errors="replace").decode() if header else None
    return body


def _create_response_id(prefix: str, request: web.Request) -> str:
    return f"{prefix}-{request.headers.get('X-Request-Id') or generate_id()}"


class Routes:
    def __init__(self, settings: ReplicaSettings, publisher: KvEventPublisher | None = None) -> None:
        self._settings = settings
        self._backend = Backend(settings, publisher)
        self._publisher = publisher
        self._stored_responses: LruCache[str, ResponsesFormatter] = LruCache(MAX_STORED_RESPONSES)
        self._started_at = time.time()

    def build_route_table(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/chat/completions", self.handle_chat),
            web.post("/v1/completions", self.handle_completions),
            web.post("/v1/messages", self.handle_messages),
            web.post("/v1/messages/count_tokens", self.handle_count_tokens),
            web.post("/v1/responses", self.handle_responses),
            web.get("/v1/responses/{id}", self.handle_get_response),
            web.post("/v1/responses/{id}/cancel", self.handle_cancel_response),
            web.post("/v1/embeddings", self.handle_embeddings),
            web.post("/tokenize", self.handle_tokenize),
            web.post("/detokenize", self.handle_detokenize),
            web.get("/v1/models", self.handle_models),
            web.get("/health", self.handle_health),
            web.get("/load", self.handle_load),
            web.get("/version", self.handle_version),
            web.get("/kv_event_sources", self.handle_event_sources),
            web.get("/metrics", self.handle_metrics),
        ]

    async def handle_chat(self, request: web.Request) -> web.StreamResponse:
        body = await _parse_body(request, requests.ChatRequest)
        generation = self._backend.start_generation(body, body.n or 1)
        formatter = ChatFormatter(
            _create_response_id("chatcmpl", request), self._backend.resolve_model(body), generation, body
        )
        return await self._send_response(request, formatter)

    async def handle_completions(self, request: web.Request) -> web.StreamResponse:
        body = await _parse_body(request, requests.CompletionRequest)
        generation = self._backend.start_generation(body, body.n or 1)
        formatter = CompletionFormatter(
            _create_response_id("cmpl", request), self._backend.resolve_model(body), generation, body
        )
        return await self._send_response(request, formatter)

    async def handle_messages(self, request: web.Request) -> web.StreamResponse:
        body = await _parse_body(request, requests.MessagesRequest)
        generation = self._backend.start_generation(body)
        formatter = MessagesFormatter(
            _create_response_id("chatcmpl", request), self._backend.resolve_model(body), generation
        )
        return await self._send_response(request, formatter)

    async def handle_count_tokens(self, request: web.Request) -> web.Response:
        body = await _parse_body(request, requests.CountTokensRequest)
        self._backend.resolve_model(body)
        return create_json_response({"input_tokens": fake_model.count_tokens(body.tokenize_prompts()[0])})

    async def handle_responses(self, request: web.Request) -> web.StreamResponse:
        body = await _parse_body(request, requests.ResponsesRequest)
        if body.previous_response_id:
            # As in vLLM, the previous response's `instructions` are not inherited.
            previous = self._get_stored_response(body.previous_response_id)
            assistant_message = {"role": "assistant", "content": previous.text}
            body.input = [
                *previous.request.get_input_messages(),
                assistant_message,
                *body.get_input_messages(),
            ]
        generation = self._backend.start_generation(body)
        formatter = ResponsesFormatter(
            body.request_id or f"resp_{generate_id()}", self._backend.resolve_model(body), generation, body
        )
        if body.store:
            self._stored_responses.put(formatter.id, formatter)
        if body.background and not body.stream:
            return create_json_response(formatter.build_body())
        return await self._send_response(request, formatter)

    async def handle_get_response(self, request: web.Request) -> web.Response:
        return create_json_response(self._get_stored_response(request.match_info["id"]).build_body())

    async def handle_cancel_response(self, request: web.Request) -> web.Response:
        formatter = self._get_stored_response(request.match_info["id"])
        if formatter.status != "queued":
            raise errors.NotCancellableError
        self._backend.engine.abort_generation(formatter.generation)
        return create_json_response(formatter.build_body())

    async def handle_embeddings(self, request: web.Request) -> web.Response:
        body = await _parse_body(request, requests.EmbeddingRequest)
        with self._backend.abort_on_exit(self._backend.start_generation(body)) as generation:
            await generation.wait_until_done()
        vectors = [fake_model.compute_embedding(prompt) for prompt in body.tokenize_prompts()]
        is_base64 = body.encoding_format == "base64"
        data = [
            {
                "index": index,
                "object": "embedding",
                "embedding": base64.b64encode(array("f", vector)).decode() if is_base64 else vector,
            }
            for index, vector in enumerate(vectors)
        ]
        usage = {"prompt_tokens": generation.prompt_tokens, "total_tokens": generation.prompt_tokens}
        envelope = {
            "id": _create_response_id("embd", request),
            "object": "list",
            "model": self._backend.resolve_model(body),
        }
        return create_json_response(envelope | {"data": data, "usage": usage})

    async def handle_tokenize(self, request: web.Request) -> web.Response:
        body = await _parse_body(request, requests.TokenizeRequest)
        self._backend.resolve_model(body)
        token_ids = fake_model.unpack_token_ids(body.tokenize_prompts()[0])
        return create_json_response(
            {"count": len(token_ids), "max_model_len": self._backend.context_tokens, "tokens": token_ids}
        )

    async def handle_detokenize(self, request: web.Request) -> web.Response:
        body = await _parse_body(request, requests.DetokenizeRequest)
        self._backend.resolve_model(body)
        return create_json_response(
            {"prompt": fake_model.pack_token_ids(body.tokens).decode(errors="replace")}
        )

    async def handle_models(self, request: web.Request) -> web.Response:
        base_model = self._settings.model
        # Other routers detect vLLM by `owned_by`.
        common_fields = {
            "object": "model",
            "created": int(time.time()),
            "owned_by": "vllm",
            "simulated": True,
        }
        entries = [
            {
                "id": name,
                **common_fields,
                "root": name,
                "parent": None if name == base_model else base_model,
                "max_model_len": self._backend.context_tokens if name == base_model else None,
            }
            for name in (base_model, *self._settings.adapters)
        ]
        return create_json_response({"object": "list", "data": entries})

    async def handle_health(self, request: web.Request) -> web.Response:
        return web.Response()

    async def handle_load(self, request: web.Request) -> web.Response:
        return create_json_response({"server_load": self._backend.engine.in_flight})

    async def handle_version(self, request: web.Request) -> web.Response:
        return create_json_response({"version": VLLM_VERSION})

    async def handle_event_sources(self, request: web.Request) -> web.Response:
        return create_json_response(self._publisher.describe_sources() if self._publisher else {})

    async def handle_metrics(self, request: web.Request) -> web.Response:
        profile, metrics = self._settings.profile, self._backend.engine.get_metrics()
        page = render_metrics_page(
            metrics, self._settings.model, profile.block_tokens, self._started_at, profile.kv_bytes_per_token
        )
        return web.Response(text=page)

    def _get_stored_response(self, response_id: str) -> ResponsesFormatter:
        if response_id not in self._stored_responses:
            raise errors.UnknownResponseError(response_id)
        return self._stored_responses[response_id]

    async def _send_response(self, request: web.Request, formatter: ResponseFormatter) -> web.StreamResponse:
        with self._backend.abort_on_exit(formatter.generation) as generation:
            if not generation.is_streaming:
                await generation.wait_until_done()
                return create_json_response(formatter.build_body())
            stream = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
            with suppress(ConnectionError):
                await stream.prepare(request)  # As in vLLM, the headers are sent before prefill.
                await stream.write(formatter.encode_stream_start())
                async for delta in generation.stream_deltas():
                    await stream.write(formatter.encode_delta(delta))
                await stream.write_eof(formatter.encode_stream_end() if generation.is_finished else b"")
            return stream
