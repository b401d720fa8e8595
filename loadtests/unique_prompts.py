"""Measures the memory of a router and its Redis under prompts that never repeat.

`python -m loadtests.unique_prompts`. Each prompt also has a unique session ID. The replicas respond
immediately. It runs on loopback, and exits with status 1 if memory still grows in the last third of the run.
"""

import argparse
import asyncio
import random
import sys
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import psutil
import redis
import uvloop

from loadtests.support.markdown_table import print_heading, print_row
from loadtests.support.overhead.client import HttpConnection
from loadtests.support.overhead.instant_replicas import MODEL, run_instant_replicas
from loadtests.support.processes import format_local_url
from loadtests.support.servers import RouterProcess, run_redis, run_router

REPLICA_COUNT = 8
CLIENT_COUNT = 32
STEP_COUNT = 10
STEP_TIMEOUT_S = 300
PROMPT_BYTES = 2000
MAX_GROWTH_FACTOR = 1.05

_HEAD = (
    b"POST /v1/chat/completions HTTP/1.1\r\nHost: router\r\nX-Session-Id: %d\r\nContent-Length: %d\r\n\r\n"
)
_BODY = b'{"model":"%b","messages":[{"role":"user","content":"%%d %%b"}]}' % MODEL.encode()


def _generate_requests() -> Iterator[list[bytes]]:
    """Each prompt starts with a unique ID, so all of its block hashes are unique."""
    rng = random.Random(1)
    text = rng.randbytes(PROMPT_BYTES // 2).hex().encode()
    while unique_id := rng.getrandbits(64):
        body = _BODY % (unique_id, text)
        yield [_HEAD % (unique_id, len(body)), body]


async def _send_requests(port: int, requests: Iterator[list[bytes]]) -> None:
    async def run_client() -> None:
        connection = await HttpConnection.open(port)
        for request in requests:
            await connection.send_request(request)
        connection.transport.close()

    async with asyncio.timeout(STEP_TIMEOUT_S):
        await asyncio.gather(*(run_client() for _ in range(CLIENT_COUNT)))


def _check_memory_is_bounded(router: RouterProcess, redis_client: redis.Redis, prompt_count: int) -> bool:
    """Print the memory after each step, and return whether it stopped growing."""
    requests, samples_mb = _generate_requests(), []
    print_heading("Prompts", "Router, MB", "Redis, MB", "Redis keys")
    for step in range(1, STEP_COUNT + 1):
        uvloop.run(_send_requests(router.port, islice(requests, prompt_count // STEP_COUNT)))
        router_mb = psutil.Process(router.process.pid).memory_info().rss / 1e6
        redis_mb = redis_client.info("memory")["used_memory"] / 1e6
        samples_mb.append((router_mb, redis_mb))
        print_row(
            f"{step * prompt_count // STEP_COUNT:,}",
            f"{router_mb:.0f}",
            f"{redis_mb:.1f}",
            redis_client.dbsize(),
        )
    earlier_peaks_mb = [max(series) for series in zip(*samples_mb[: STEP_COUNT * 2 // 3 + 1], strict=True)]
    return all(
        final_mb <= peak_mb * MAX_GROWTH_FACTOR
        for final_mb, peak_mb in zip(samples_mb[-1], earlier_peaks_mb, strict=True)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=1_000_000, help="caches are full after about 200,000")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as directory,
        run_redis(Path(directory)) as redis_server,
        run_instant_replicas(REPLICA_COUNT) as ports,
        run_router(
            {"replicas": list(map(format_local_url, ports)), "redis": redis_server.url}, Path(directory)
        ) as router,
        redis.Redis.from_url(redis_server.url) as redis_client,
    ):
        if not _check_memory_is_bounded(router, redis_client, options.prompts):
            sys.exit(f"Memory grew by more than {MAX_GROWTH_FACTOR - 1:.0%} in the last third of the run.")


if __name__ == "__main__":
    main()
