"""Compares the router's hit rate with the replicas' counters, and its predictions with each response's usage.

The replicas need caches small enough to evict from every tier (vLLM's --num-gpu-blocks-override and
--kv-offloading-size), --enable-prompt-tokens-details, and no other traffic. The router uses KV events if the
replicas publish them. `--workload agents` also needs a tool call parser.
"""

import asyncio
import heapq
import json
import secrets
import tempfile
from collections import Counter
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from random import Random
from typing import Annotated, Any

import aiohttp
import typer
from prometheus_client.parser import text_string_to_metric_families

from loadtests.support.markdown_table import print_heading, print_row
from loadtests.support.mixed_traffic import WORKLOADS, Body, Session
from loadtests.support.servers import RouterProcess, run_router

CLIENT_COUNT = 4
SCRAPE_WAIT_S = 2.5  # Long enough for the router to scrape the replicas' counters again.
WARM_UP_SHARE = 0.2  # Of the requests. They fill the caches, and their predictions are not scored.
TOLERANCE = 0.05  # Of a prompt's tokens.
THINK_TIME_SIGMA = 1.2  # Of the log-normal time between a session's requests.
# The router reads neither of these to compute a hit rate.
CACHED_COUNTER, PROMPT_COUNTER = "vllm:prompt_tokens_cached_total", "vllm:prompt_tokens_total"


class TrafficSource:
    """Interleaves `session_count` sessions in virtual time, and replaces each one that ends."""

    def __init__(self, workload: str, session_count: int, seed: int) -> None:
        self._factories, self._rng, self._run_id = WORKLOADS[workload], Random(seed), secrets.token_hex(4)
        self._due: list[tuple[float, int, Session, Body]] = []
        self._sequence = count()
        self._now = 0.0
        for _ in range(session_count):
            self._start_session()

    def pop_request(self) -> tuple[Session, Body]:
        self._now, _, session, body = heapq.heappop(self._due)
        return session, body

    def record_response(self, session: Session, text: str) -> None:
        try:
            self._schedule_request(session, session.send(text))
        except StopIteration:
            self._start_session()

    def _start_session(self) -> None:
        session = self._rng.choice(self._factories)(Random(self._rng.random()), self._run_id)
        self._schedule_request(session, next(session))

    def _schedule_request(self, session: Session, body: Body) -> None:
        due_at = self._now + self._rng.lognormvariate(0, THINK_TIME_SIGMA)
        heapq.heappush(self._due, (due_at, next(self._sequence), session, body))


@dataclass
class CheckResult:
    counter_hit_rate: float
    status: dict[str, Any]  # The JSON of /status.
    decisions: list[dict[str, Any]]  # The JSON of /decisions for each request after the warm-up.

    @property
    def accurate_share(self) -> float:
        """The share of the predictions that are within TOLERANCE. Needs responses with usage."""
        return sum(
            abs(row["predicted_cached_tokens"] - row["cached_tokens"]) <= TOLERANCE * row["prompt_tokens"]
            for row in self.decisions
        ) / len(self.decisions)


async def _fetch_counters(client: aiohttp.ClientSession, urls: list[str]) -> Counter[str]:
    totals: Counter[str] = Counter()
    for url in urls:
        for family in text_string_to_metric_families(await (await client.get(f"{url}/metrics")).text()):
            for sample in family.samples:
                if sample.name in (CACHED_COUNTER, PROMPT_COUNTER):
                    totals[sample.name] += int(sample.value)
    return totals


async def send_request(
    client: aiohttp.ClientSession, router: RouterProcess, body: Body, include_usage: bool
) -> tuple[str, dict[str, Any]]:
    """Returns the response's text, and the router's record of the request."""
    body = body | {"stream": True, "stream_options": {"include_usage": include_usage}}
    response = await client.post(f"{router.url}/v1/chat/completions", json=body)
    lines = (await response.text()).splitlines()
    events = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
    text = "".join(choice["delta"].get("content") or "" for event in events for choice in event["choices"])
    decision = await client.get(f"{router.admin_url}/decisions/{response.headers['X-Request-Id']}")
    return text, await decision.json()


async def measure_hit_rate(
    router: RouterProcess, urls: list[str], source: TrafficSource, request_count: int, include_usage: bool
) -> CheckResult:
    """`router` must not have served any request yet."""
    request_indexes, decisions = iter(range(request_count)), []

    async def run_client(client: aiohttp.ClientSession) -> None:
        for index in request_indexes:
            session, body = source.pop_request()
            text, decision = await send_request(client, router, body, include_usage)
            source.record_response(session, text)
            if index >= WARM_UP_SHARE * request_count:
                decisions.append(decision)

    async with aiohttp.ClientSession(raise_for_status=True) as client:
        before = await _fetch_counters(client, urls)
        await asyncio.gather(*[run_client(client) for _ in range(CLIENT_COUNT)])
        await asyncio.sleep(SCRAPE_WAIT_S)
        increase = await _fetch_counters(client, urls) - before
        status = await (await client.get(f"{router.admin_url}/status")).json()
    return CheckResult(increase[CACHED_COUNTER] / increase[PROMPT_COUNTER], status, decisions)


def main(
    urls: list[str],
    workload: Annotated[str, typer.Option(help=" or ".join(WORKLOADS))] = "mixed",
    session_count: Annotated[int, typer.Option("--sessions", min=CLIENT_COUNT)] = 90,
    request_count: Annotated[int, typer.Option("--requests", min=10)] = 1000,
    seed: int = 0,
    include_usage: Annotated[bool, typer.Option("--usage/--no-usage")] = True,
) -> None:
    source = TrafficSource(workload, session_count, seed)
    with (
        tempfile.TemporaryDirectory() as directory,
        run_router({"replicas": urls, "log_requests": True}, Path(directory)) as router,
    ):
        result = asyncio.run(measure_hit_rate(router, urls, source, request_count, include_usage))
    totals, uncached = result.status["since_start"], result.status["uncached"]
    rates = {
        "Counters": result.counter_hit_rate,
        "Reported": totals["hit_rate"],
        "From the CPU tier": totals["hit_rate_by_tier"]["cpu"],
        "Predicted": totals["predicted_hit_rate"],
        "Best possible": totals["best_hit_rate"],
        "Misses: evicted": uncached["evicted"]["share"],
        "Misses: unexpected": uncached["unexpected"]["share"],
    }
    if include_usage:
        rates[f"Predictions within {TOLERANCE:.0%}"] = result.accurate_share
    event_states = ", ".join(sorted({replica["kv_events"] for replica in result.status["replicas"]}))
    print_heading("KV events", *rates)
    print_row(event_states, *[f"{rate:.1%}" for rate in rates.values()])


if __name__ == "__main__":
    typer.run(main)
