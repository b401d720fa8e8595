"""An HTTP client that times sequential completions on one replica."""

import time
from contextlib import suppress
from typing import Annotated

import aiohttp
import msgspec

from prefix_router.cluster.probes import MAX_RESPONSE_BYTES, read_response
from prefix_router.protocol.engine_metrics import EngineMetrics, PageFilter, parse_server_metrics

CONNECT_TIMEOUT_S = 10.0
GET_TIMEOUT_S = 30.0


class ProfilerError(Exception):
    """The replica cannot be profiled."""


class BadRequestError(ProfilerError):
    """The replica returned HTTP 400, for example because the prompt exceeds its context length."""


class ModelInfo(msgspec.Struct):
    id: str
    max_model_len: int | None = None


class CompletionTiming(msgspec.Struct):
    latency_s: float = msgspec.field(name="seconds")
    prompt_tokens: int
    cached_tokens: int | None  # None without vLLM's --enable-prompt-tokens-details.
    output_tokens: int = msgspec.field(name="reply_tokens")


class _ModelList(msgspec.Struct):
    data: Annotated[list[ModelInfo], msgspec.Meta(min_length=1)]


class _PromptTokensDetails(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: Annotated[int, msgspec.Meta(ge=1)]
    completion_tokens: int = 1
    prompt_tokens_details: _PromptTokensDetails | None = None


class _CompletionResponse(msgspec.Struct):
    usage: _Usage


class ReplicaClient:
    def __init__(
        self, session: aiohttp.ClientSession, base_url: str, api_key: str | None, completion_timeout_s: float
    ) -> None:
        self._session = session
        self._base_url = base_url
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._completion_timeout_s = completion_timeout_s

    async def find_model(self, name: str | None) -> ModelInfo:
        """Returns the model called `name`, or the first listed model if `name` is None."""
        try:
            models = msgspec.json.decode(await self._fetch_body("/v1/models"), type=_ModelList).data
        except ValueError:
            raise ProfilerError(
                f"{self._base_url}/v1/models lists no model. Is this a vLLM replica?"
            ) from None
        for model in models:
            if name in (None, model.id):
                return model
        served_names = ", ".join(repr(model.id) for model in models)
        raise ProfilerError(f"the replica serves {served_names}, not {name!r}")

    async def fetch_metrics(self) -> EngineMetrics:
        """Every field is None if the request for /metrics fails."""
        with suppress(ProfilerError):
            return parse_server_metrics(await self._fetch_body("/metrics"))
        return EngineMetrics()

    async def time_completion(self, model: str, prompt: str, output_tokens: int = 1) -> CompletionTiming:
        """With `output_tokens` = 1, the latency is the TTFT."""
        request_body = {"model": model, "prompt": prompt, "max_tokens": output_tokens, "ignore_eos": True}
        started_at = time.perf_counter()
        response_body = await self._fetch_body("/v1/completions", request_body)
        latency_s = time.perf_counter() - started_at
        try:
            usage = msgspec.json.decode(response_body, type=_CompletionResponse).usage
        except ValueError as error:
            raise ProfilerError(f"the replica's completion has no token counts: {error}") from None
        details = usage.prompt_tokens_details or _PromptTokensDetails()
        return CompletionTiming(
            latency_s, usage.prompt_tokens, details.cached_tokens, usage.completion_tokens
        )

    async def _fetch_body(self, path: str, request_body: object = None) -> bytes:
        """Sends a GET, or a POST if there is a `request_body`. Raises unless the status is 200."""
        url = self._base_url + path
        timeout_s = self._completion_timeout_s if request_body else GET_TIMEOUT_S
        try:
            async with self._session.request(
                "POST" if request_body else "GET",
                url,
                json=request_body,
                headers=self._headers,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(total=timeout_s, connect=CONNECT_TIMEOUT_S),
            ) as response:
                if path == "/metrics":
                    body = await _read_metrics_page(response)
                else:
                    body = (await read_response(response)).body
        except aiohttp.ClientError as error:
            raise ProfilerError(f"cannot reach {url}: {error}. Is the replica up, at this address?") from None
        except TimeoutError:
            raise ProfilerError(f"the request to {url} timed out after {timeout_s:g} s") from None
        if "X-Router-Replica" in response.headers:
            raise ProfilerError(f"{self._base_url} is a router. Pass the URL of one of its replicas")
        if response.status in (401, 403):
            cause = "refused the key" if self._headers else "needs a key"
            raise ProfilerError(f"the replica {cause}. Set VLLM_API_KEY, or pass --api-key")
        if response.status != 200:
            error_type = BadRequestError if response.status == 400 else ProfilerError
            raise error_type(
                f"{url} returned HTTP {response.status}: {body[:300].decode(errors='replace')!r}"
            )
        return body


async def _read_metrics_page(response: aiohttp.ClientResponse) -> bytes:
    """Filters the page while reading it. Returns b"" if the filtered page exceeds MAX_RESPONSE_BYTES."""
    page_filter = PageFilter()
    async for chunk in response.content.iter_any():
        page_filter.add_chunk(chunk)
        if page_filter.filtered_bytes > MAX_RESPONSE_BYTES:
            return b""
    return page_filter.get_page()
