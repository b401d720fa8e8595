"""Measures the CPU, memory and event-loop delay that KV events cost, by running with and without them.

The simulated replicas publish vLLM's events: token IDs, a batch for each generated block, and one event for
each block evicted or offloaded. The measurement starts once the traffic has filled the CPU tiers.
"""

import asyncio
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Annotated

import aiohttp
import msgspec
import numpy as np
import psutil
import typer
import uvloop

from loadtests.support.markdown_table import print_heading, print_row
from loadtests.support.processes import run_simulated_replicas
from loadtests.support.servers import RouterProcess, run_router
from prefix_router.cluster.kv_events.subscriber_process import CHILD_MODULE
from prefix_router.simulation.synthetic_text import generate_prose

BYTES_PER_TOKEN = 4
SYSTEM_PROMPT_COUNT, SYSTEM_PROMPT_TOKENS = 20, 1500
TURN_COUNT, TURN_TOKENS, OUTPUT_TOKENS = 8, 1000, 250
THINK_TIME_S = 20  # The mean time between a conversation's turns.
CPU_TIER_RATIO = 3
MAX_IN_FLIGHT = 2000


class Traffic:
    """Open-loop turns of random conversations."""

    def __init__(self, url: str, rate: float) -> None:
        self.counts: Counter[str] = Counter()
        self._url, self._rate, self._rng = url, rate, Random(0)
        self._corpus = generate_prose("corpus", 1 << 20)
        self._idle_prompts: list[tuple[str, int]] = []  # With the number of turns so far.

    async def send_forever(self) -> None:
        connector, slots = aiohttp.TCPConnector(limit=0), asyncio.Semaphore(MAX_IN_FLIGHT)
        async with aiohttp.ClientSession(connector=connector) as session, asyncio.TaskGroup() as tasks:
            send_at = time.monotonic()
            while True:
                send_at = max(send_at, time.monotonic() - 1) + self._rng.expovariate(self._rate)
                await asyncio.sleep(send_at - time.monotonic())
                await slots.acquire()
                tasks.create_task(self._send_turn(session)).add_done_callback(lambda task: slots.release())

    def _slice_text(self, start: int, token_count: int) -> str:
        return f"{start} {self._corpus[start : start + token_count * BYTES_PER_TOKEN]}"

    async def _send_turn(self, session: aiohttp.ClientSession) -> None:
        rng, idle_prompts = self._rng, self._idle_prompts
        if rng.random() * self._rate * THINK_TIME_S < len(idle_prompts):
            prompt, turn_count = idle_prompts.pop(rng.randrange(len(idle_prompts)))
        else:
            prompt, turn_count = self._slice_text(rng.randrange(SYSTEM_PROMPT_COUNT), SYSTEM_PROMPT_TOKENS), 0
        prompt += self._slice_text(rng.randrange(1_000_000), TURN_TOKENS)
        body = msgspec.json.encode({"prompt": prompt, "max_tokens": OUTPUT_TOKENS, "ignore_eos": True})
        headers = {"Content-Type": "application/json"}
        async with session.post(f"{self._url}/v1/completions", data=body, headers=headers) as response:
            if response.status != 200:
                self.counts["errors"] += 1
                return
            completion = msgspec.json.decode(await response.read())
        usage = completion["usage"]
        cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]
        self.counts.update(requests=1, prompt_tokens=usage["prompt_tokens"], cached_tokens=cached_tokens)
        if turn_count + 1 < TURN_COUNT:
            idle_prompts.append((prompt + completion["choices"][0]["text"], turn_count + 1))


@dataclass(frozen=True)
class Settings:
    rate: float
    warmup_s: float
    duration_s: float


def get_cpu_s(processes: list[psutil.Process]) -> float:
    return sum(process.cpu_times().user + process.cpu_times().system for process in processes)


async def _measure(router: RouterProcess, samples_path: Path, settings: Settings) -> list[str]:
    traffic, worker = Traffic(router.url, settings.rate), psutil.Process(router.process.pid)
    async with asyncio.TaskGroup() as tasks:
        sending = tasks.create_task(traffic.send_forever())
        await asyncio.sleep(settings.warmup_s)
        groups = [worker], [child for child in worker.children() if CHILD_MODULE in child.cmdline()]
        started_cpu_s, started_at = list(map(get_cpu_s, groups)), time.monotonic()
        traffic.counts.clear()
        await asyncio.to_thread(samples_path.write_text, "")
        await asyncio.sleep(settings.duration_s)
        elapsed_s, counts = time.monotonic() - started_at, traffic.counts
        delays_ms = 1000 * np.loadtxt((await asyncio.to_thread(samples_path.read_text)).splitlines()[:-1])
        cells = [
            f"{counts['requests'] / elapsed_s:.0f}",
            str(counts["errors"]),
            f"{counts['cached_tokens'] / counts['prompt_tokens']:.0%}",
            *(
                f"{(get_cpu_s(g) - cpu_s) / elapsed_s:.3f}"
                for g, cpu_s in zip(groups, started_cpu_s, strict=True)
            ),
            *(f"{sum(process.memory_info().rss for process in group) >> 20}" for group in groups),
            *(
                "{:.1f} / {:.1f} / {:.0f}".format(*np.percentile(column, [50, 99, 100]))
                for column in delays_ms.T
            ),
            str(router.process.read_output().count("are stale")),
        ]
        sending.cancel()
    return cells


def main(
    replica_count: Annotated[int, typer.Option("--replicas")] = 64,
    rate: float = 200,
    cache_tokens: int = 150_000,
    block_size: int = 16,
    duration_s: Annotated[float, typer.Option("--seconds")] = 20,
    baseline: Annotated[bool, typer.Option(help="Also run without events.")] = True,
) -> None:
    cpu_cache_tokens = CPU_TIER_RATIO * cache_tokens
    warmup_s = 1.1 * replica_count * cpu_cache_tokens / (rate * (TURN_TOKENS + OUTPUT_TOKENS))
    options = [
        f"--cache-tokens={cache_tokens}",
        f"--cpu-cache-tokens={cpu_cache_tokens}",
        f"--block-size={block_size}",
    ]
    print_heading(
        "Events",
        "Requests/s",
        "Errors",
        "Hit rate",
        "Worker cores",
        "Subscriber cores",
        "Worker MiB",
        "Subscriber MiB",
        "Loop delay, ms: p50 / p99 / max",
        "Of it, own CPU",
        "Times stale",
    )
    for has_events in [True, False] if baseline else [True]:
        events_option = "--kv-events" if has_events else "--no-kv-events"
        with (
            tempfile.TemporaryDirectory() as directory,
            run_simulated_replicas(replica_count, *options, events_option) as replicas,
        ):
            samples_path = Path(directory, "loop_delay")
            program = [sys.executable, "-m", "loadtests.support.loop_delay", str(samples_path)]
            config = {"replicas": replicas.urls, "max_hold": 0}  # A queue would lower the rate.
            with run_router(config, Path(directory), program=program) as router:
                cells = uvloop.run(_measure(router, samples_path, Settings(rate, warmup_s, duration_s)))
        print_row("on" if has_events else "off", *cells)


if __name__ == "__main__":
    typer.run(main)
