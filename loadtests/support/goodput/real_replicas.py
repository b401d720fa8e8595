"""Adapts workload requests to real engines: prompts of single-token words, and usage in the response."""

import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from random import Random

import aiohttp
import msgspec

from prefix_router.protocol.response_scanner import parse_usage
from prefix_router.simulation.workload import Workload, WorkloadRequest

WORDS = "the and for are but not you all can had her was one our out day get has him his how man new now"


@dataclass(frozen=True)
class RealReplicas:
    urls: Sequence[str]
    model: str
    salt: str = field(default_factory=secrets.token_hex)  # Prevents cache hits across runs.

    def build_request_body(self, workload: Workload, request: WorkloadRequest) -> bytes:
        vocabulary, block_tokens = WORDS.split(), workload.block_tokens
        words = [
            word
            for block_id in request.block_ids
            for word in Random(f"{self.salt} {block_id}").choices(vocabulary, k=block_tokens)
        ]
        return msgspec.json.encode(
            {
                "model": self.model,
                "messages": [{"role": "user", "content": " ".join(words[: request.prompt_tokens])}],
                "max_tokens": request.output_tokens,
                "ignore_eos": True,
                "stream": True,
                "stream_options": {"include_usage": True},
            }
        )

    def parse_cached_tokens(self, request: WorkloadRequest, response_body: bytes) -> int | None:
        usage = parse_usage(bytearray(response_body))
        if usage is None or usage.output_tokens != request.output_tokens:
            return None
        return (usage.cached_tokens or 0) * request.prompt_tokens // usage.prompt_tokens

    def parse_first_token_time(self, response_body: bytes) -> float | None:
        return None


@asynccontextmanager
async def connect_real_replicas(urls: Sequence[str]) -> AsyncIterator[RealReplicas]:
    async with aiohttp.request("GET", f"{urls[0]}/v1/models", raise_for_status=True) as response:
        model = (await response.json())["data"][0]["id"]
    yield RealReplicas(urls, model)
