"""The demo's traffic: multi-turn conversations, each about its own long document."""

import asyncio
import itertools
import random
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

import aiohttp
import msgspec

from prefix_router.simulation.synthetic_text import generate_prose

CONVERSATION_COUNT = 16
TURNS_PER_CONVERSATION = 6
SYSTEM_PROMPT_BYTES = 4_000
DOCUMENT_BYTES = 48_000
QUESTION_BYTES = 300
OUTPUT_TOKENS = 16
BACKGROUND_USER_COUNT = 6


@dataclass
class TrafficStats:
    ttfts_s: list[float] = field(default_factory=list)
    turns_by_replica: Counter[str] = field(default_factory=Counter)
    follow_up_turns: int = 0
    same_replica_turns: int = 0  # Follow-up turns served by the replica of the previous turn.
    prompt_tokens: int = 0
    cached_tokens: int = 0


async def run_background_traffic(session: aiohttp.ClientSession, url: str) -> None:
    """Sends light traffic until cancelled, so that the live page has data."""
    conversation_ids = itertools.count(CONVERSATION_COUNT)

    async def run_user() -> None:
        while True:
            await asyncio.sleep(random.uniform(0, 3))
            # The demo suggests editing the config, and an edit may make the router reject these requests.
            with suppress(aiohttp.ClientError):
                await run_conversation(session, url, next(conversation_ids), TrafficStats(), mean_pause_s=2)

    async with asyncio.TaskGroup() as task_group:
        for _ in range(BACKGROUND_USER_COUNT):
            task_group.create_task(run_user())


async def run_conversation(
    session: aiohttp.ClientSession, url: str, conversation_id: int, stats: TrafficStats, mean_pause_s: float
) -> None:
    """`conversation_id` only seeds the text and pauses. It is not sent, so routing depends on the prompt."""
    rng = random.Random(conversation_id)
    messages = [{"role": "system", "content": generate_prose("system", SYSTEM_PROMPT_BYTES)}]
    previous_replica = None
    for turn in range(TURNS_PER_CONVERSATION):
        user_text = generate_prose(f"{conversation_id} {turn}", QUESTION_BYTES if turn else DOCUMENT_BYTES)
        messages.append({"role": "user", "content": user_text})
        replica, output_text = await _stream_chat_completion(session, url, messages, stats)
        messages.append({"role": "assistant", "content": output_text})
        stats.turns_by_replica[replica] += 1
        stats.follow_up_turns += previous_replica is not None
        stats.same_replica_turns += replica == previous_replica
        previous_replica = replica
        await asyncio.sleep(mean_pause_s * rng.uniform(0.4, 1.6))


async def _stream_chat_completion(
    session: aiohttp.ClientSession, url: str, messages: list[dict[str, str]], stats: TrafficStats
) -> tuple[str, str]:
    """Adds the TTFT and usage to `stats`. Returns the replica's name and the output text."""
    body = {
        "model": "simulated",
        "messages": messages,
        "max_tokens": OUTPUT_TOKENS,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    sent_at, output_text = time.monotonic(), ""
    async with session.post(f"{url}/v1/chat/completions", json=body, raise_for_status=True) as response:
        async for line in response.content:
            if not line.startswith(b"data: {"):
                continue
            event = msgspec.json.decode(line.removeprefix(b"data: "))
            if usage := event.get("usage"):
                stats.prompt_tokens += usage["prompt_tokens"]
                stats.cached_tokens += usage["prompt_tokens_details"]["cached_tokens"]
            elif delta := event["choices"][0]["delta"]["content"]:
                if not output_text:
                    stats.ttfts_s.append(time.monotonic() - sent_at)
                output_text += delta
        return response.headers["X-Router-Replica"], output_text
