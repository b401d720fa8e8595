"""Kills a router that has no Redis, starts another, and counts the conversations that keep their replica.

The conversations send no session ID. Given no URLs, it runs on simulated replicas with and without KV events.
"""

import asyncio
import secrets
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Annotated

import aiohttp
import typer

from loadtests.support.conversation import Conversation
from loadtests.support.markdown_table import print_heading, print_row
from loadtests.support.processes import run_simulated_replicas
from loadtests.support.servers import run_router

MAX_TURNS = 4  # Before the restart, each conversation has had from one turn to this many.
CONCURRENCY = 16


async def _send_turns(url: str, conversations: list[Conversation]) -> None:
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=CONCURRENCY)) as session:
        await asyncio.gather(*[conversation.send_turn(session, url) for conversation in conversations])


def _measure_restart(label: str, urls: list[str], conversation_count: int) -> None:
    first_index = secrets.randbelow(1 << 40)  # Prevents hits on the turns of an earlier run.
    conversations = [Conversation(first_index + index) for index in range(conversation_count)]
    with tempfile.TemporaryDirectory() as directory:
        with run_router({"replicas": urls}, Path(directory)) as router:
            for turn in range(1, MAX_TURNS + 1):
                asyncio.run(_send_turns(router.url, conversations[: turn * conversation_count // MAX_TURNS]))
            router.process.kill()
        killed_at = time.monotonic()
        with run_router({"replicas": urls}, Path(directory)) as router:
            startup_s = time.monotonic() - killed_at
            asyncio.run(_send_turns(router.url, conversations[::-1]))
    owners = [conversation.replica_names[-2:] for conversation in conversations]
    kept_count = sum(before == after for before, after in owners)
    counts = sorted(Counter(before for before, _ in owners).values())
    print_row(label, " ".join(map(str, counts)), f"{kept_count} of {conversation_count}", f"{startup_s:.1f}")


def main(
    urls: Annotated[list[str] | None, typer.Argument()] = None,
    replica_count: Annotated[int, typer.Option("--replicas")] = 8,
    conversation_count: Annotated[int, typer.Option("--conversations")] = 200,
) -> None:
    print_heading("Replicas", "Conversations on each", "Kept their replica", "Seconds until ready")
    if urls:
        _measure_restart(f"{len(urls)} given", urls, conversation_count)
        return
    for option in "--kv-events", "--no-kv-events":
        with run_simulated_replicas(replica_count, option) as replicas:
            _measure_restart(f"{replica_count} simulated, {option}", replicas.urls, conversation_count)


if __name__ == "__main__":
    typer.run(main)
