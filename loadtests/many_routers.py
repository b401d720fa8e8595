"""Compares four routers behind round robin with one: the hit rate, and replica affinity after `kill -9`.

`python -m loadtests.many_routers`. The four simulated replicas never evict. After the hit rate is measured,
every router is killed and restarted, and each conversation sends one more turn. It exits with status 1 if
routers on Redis fall below MIN_RELATIVE_HIT_RATE or MIN_AFFINITY_RATE.
"""

import argparse
import asyncio
import random
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

import aiohttp
import uvloop

from loadtests.support.conversation import Conversation
from loadtests.support.markdown_table import print_heading, print_row
from loadtests.support.processes import run_simulated_replicas
from loadtests.support.servers import RouterProcess, run_redis, run_router

REPLICA_COUNT = 4
USER_COUNT = 40
CONVERSATION_COUNT = 200
TURNS_PER_CONVERSATION = 5
MAX_THINK_TIME_S = 0.4
TRAFFIC_TIMEOUT_S = 120
MIN_RELATIVE_HIT_RATE = 0.97  # Of four routers, relative to one.
MIN_AFFINITY_RATE = 0.95


@dataclass(frozen=True)
class RoutingResult:
    hit_rate: float  # From the cached tokens that the replicas report.
    affinity_rate: float  # The fraction of conversations that kept their replica across the restart.


async def _send_turns(
    conversations: Sequence[Conversation], turn_count: int, routers: Sequence[RouterProcess]
) -> None:
    pending, urls, rng = iter(conversations), cycle(router.url for router in routers), random.Random(1)

    async def run_user() -> None:
        for conversation in pending:
            for _ in range(turn_count):
                await asyncio.sleep(rng.uniform(0, MAX_THINK_TIME_S))
                await conversation.send_turn(session, next(urls))

    async with asyncio.timeout(TRAFFIC_TIMEOUT_S), aiohttp.ClientSession() as session:
        await asyncio.gather(*(run_user() for _ in range(USER_COUNT)))


def measure_routers(router_count: int, use_redis: bool) -> RoutingResult:
    conversations = [Conversation(index) for index in range(CONVERSATION_COUNT)]
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        config: dict[str, object] = {
            "replicas": stack.enter_context(run_simulated_replicas(REPLICA_COUNT)).urls
        }
        if use_redis:
            config["redis"] = stack.enter_context(run_redis(directory)).url
        routers = [stack.enter_context(run_router(config, directory)) for _ in range(router_count)]
        uvloop.run(_send_turns(conversations, TURNS_PER_CONVERSATION, routers))
        for router in routers:
            router.process.kill()
        hit_rate = sum(c.cached_tokens for c in conversations) / sum(c.prompt_tokens for c in conversations)
        routers = [stack.enter_context(run_router(config, directory)) for _ in range(router_count)]
        uvloop.run(_send_turns(conversations, 1, routers))
    return RoutingResult(
        hit_rate, sum(c.replica_names[-1] == c.replica_names[-2] for c in conversations) / CONVERSATION_COUNT
    )


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    results = {
        "One, on Redis": (one_router := measure_routers(1, use_redis=True)),
        "Four, on Redis": (four_routers := measure_routers(4, use_redis=True)),
        "Four, with no Redis": measure_routers(4, use_redis=False),
    }
    print_heading("Routers", "Hit rate", "Of one router's", "Stayed after kill -9")
    for name, result in results.items():
        shares = result.hit_rate, result.hit_rate / one_router.hit_rate, result.affinity_rate
        print_row(name, *(f"{share:.1%}" for share in shares))
    sys.exit(
        four_routers.hit_rate < MIN_RELATIVE_HIT_RATE * one_router.hit_rate
        or min(one_router.affinity_rate, four_routers.affinity_rate) < MIN_AFFINITY_RATE
    )


if __name__ == "__main__":
    main()
