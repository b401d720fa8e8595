"""Measures the router CPU time per request that Redis adds, with one router and with two that replicate.

`python -m loadtests.redis_cost`. The replicas respond immediately. The configurations run in interleaved
rounds, so background load affects them equally. It then measures the delay from a dispatch to a subscriber.
"""

import argparse
import asyncio
import statistics
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import uvloop
from redis.asyncio import Redis

from loadtests.support.markdown_table import print_heading, print_row
from loadtests.support.overhead.client import send_conversations
from loadtests.support.overhead.instant_replicas import run_instant_replicas
from loadtests.support.overhead.traffic import TURNS_PER_CONVERSATION, ConversationGenerator
from loadtests.support.processes import format_local_url
from loadtests.support.servers import RouterProcess, run_redis, run_router
from loadtests.support.sync_messages import SYNC_CHANNEL, parse_sync_message

REPLICA_COUNT = 8
CLIENT_COUNT = 32
ROUND_COUNT = 5
CONVERSATIONS_PER_ROUND = {2_000: 800, 48_000: 400, 400_000: 128}  # By request size in bytes.
ROUTER_COUNTS = (1, 2)


async def _measure_cpu_us(
    routers: Sequence[RouterProcess], generator: ConversationGenerator, conversation_count: int
) -> float:
    """Return the total CPU time of `routers`, divided by the total number of requests."""
    cpu_before_s = sum(router.get_cpu_time_s() for router in routers)
    count_per_router = conversation_count // len(routers)
    await asyncio.gather(
        *(send_conversations(router.port, generator, count_per_router, CLIENT_COUNT) for router in routers)
    )
    return (
        (sum(router.get_cpu_time_s() for router in routers) - cpu_before_s)
        * 1e6
        / (conversation_count * TURNS_PER_CONVERSATION)
    )


async def _measure_replication_delays_ms(router: RouterProcess, redis_url: str) -> list[float]:
    delays_ms: list[float] = []
    async with asyncio.timeout(60), Redis.from_url(redis_url) as client, client.pubsub() as subscription:
        await subscription.subscribe(SYNC_CHANNEL)
        await subscription.get_message(timeout=None)
        traffic_task = asyncio.create_task(
            send_conversations(router.port, ConversationGenerator(2000), 1000, CLIENT_COUNT)
        )
        while not traffic_task.done():
            if message := await subscription.get_message(timeout=0.1):
                timestamps = parse_sync_message(message["data"]).record_timestamps
                delays_ms += [(time.time() - timestamp) * 1000 for timestamp in timestamps]
        await traffic_task
    return delays_ms


def _print_comparison(
    standalone_routers: Sequence[RouterProcess], redis_routers: Sequence[RouterProcess], request_bytes: int
) -> None:
    generator = ConversationGenerator(request_bytes)
    rounds = [
        [
            uvloop.run(_measure_cpu_us(routers, generator, CONVERSATIONS_PER_ROUND[request_bytes]))
            for routers in (standalone_routers, redis_routers)
        ]
        for _ in range(ROUND_COUNT)
    ]
    standalone_us, redis_us = map(statistics.median, zip(*rounds, strict=True))
    print_row(
        len(redis_routers),
        f"{request_bytes // 1000} KB",
        f"{standalone_us:.0f}",
        f"{redis_us:.0f}",
        f"{redis_us / standalone_us - 1:+.0%}",
    )


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        redis = stack.enter_context(run_redis(directory))
        urls = list(map(format_local_url, stack.enter_context(run_instant_replicas(REPLICA_COUNT))))

        def start_routers(router_count: int, **settings: str) -> list[RouterProcess]:
            config = {"replicas": urls, **settings}
            return [stack.enter_context(run_router(config, directory)) for _ in range(router_count)]

        print_heading("Routers", "Request", "CPU with no Redis, µs", "With Redis", "Added")
        for router_count in ROUTER_COUNTS:
            standalone_routers, redis_routers = (
                start_routers(router_count),
                start_routers(router_count, redis=f"redis://127.0.0.1:{redis.port}/{router_count}"),
            )
            for request_bytes in CONVERSATIONS_PER_ROUND:
                _print_comparison(standalone_routers, redis_routers, request_bytes)
        (router,) = start_routers(1, redis=redis.url)
        percentiles = statistics.quantiles(
            uvloop.run(_measure_replication_delays_ms(router, redis.url)), n=100
        )
        p50_ms, p99_ms = percentiles[49], percentiles[98]
        print(f"\nA placement reaches a subscriber in {p50_ms:.0f} ms at p50, and {p99_ms:.0f} ms at p99.")


if __name__ == "__main__":
    main()
