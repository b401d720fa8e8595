"""Checks the engine model's caches against a real vLLM: every request must have equal hits in each tier.

The replica needs --enable-prompt-tokens-details, no other traffic, and caches small enough to evict:
--num-gpu-blocks-override, and --kv-offloading-size if it has a CPU tier.
"""

import json
import secrets
from dataclasses import replace
from pathlib import Path
from typing import Annotated
from urllib.request import ProxyHandler, build_opener
from urllib.request import Request as HttpRequest

import msgspec
import typer

from loadtests.support.cache_workload import (
    Hits,
    Request,
    count_hits_between,
    generate_requests,
    simulate_hits,
)
from loadtests.support.processes import wait_until
from prefix_router.protocol.engine_metrics import EngineMetrics, parse_server_metrics
from prefix_router.simulation.profile import EngineProfile

RESERVED_BLOCKS = 1  # vLLM's null block.
UNBOUNDED_TOKENS = 16_000_000


def _fetch_body(url: str, body: object = None) -> bytes:
    data = None if body is None else json.dumps(body).encode()
    request = HttpRequest(url, data, {"Content-Type": "application/json"})
    with build_opener(ProxyHandler({})).open(request, timeout=300) as response:
        return bytes(response.read())


def _fetch_metrics(url: str) -> EngineMetrics:
    return parse_server_metrics(_fetch_body(f"{url}/metrics"))


def _fetch_sizes(url: str) -> dict[str, int]:
    metrics = _fetch_metrics(url)
    if not metrics.cache_tokens or not metrics.block_tokens:
        raise typer.BadParameter(f"{url}/metrics has no vllm:cache_config_info")
    return {
        "block_tokens": metrics.block_tokens,
        "cache_tokens": metrics.cache_tokens - RESERVED_BLOCKS * metrics.block_tokens,
        "cpu_cache_tokens": metrics.cpu_cache_tokens or 0,
    }


def _measure_hits(url: str, requests: list[Request]) -> list[Hits]:
    salt = secrets.token_hex()  # Prevents hits on the blocks of an earlier run.
    hits, metrics = [], _fetch_metrics(url)
    for prompts, output_tokens in requests:
        body = {"prompt": prompts, "max_tokens": output_tokens, "ignore_eos": True, "cache_salt": salt}
        usage = json.loads(_fetch_body(f"{url}/v1/completions", body))["usage"]
        before, expected_queries = metrics, (metrics.queried_tokens or 0) + usage["prompt_tokens"]
        metrics = _wait_for_counters(url, expected_queries)
        hits.append(count_hits_between(before, metrics))
        cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]
        if len(prompts) == 1 and cached_tokens != sum(hits[-1]):
            raise SystemExit(f"cached_tokens is {cached_tokens}, but the counters give {hits[-1]}")
    return hits


def _wait_for_counters(url: str, queried_tokens: int) -> EngineMetrics:
    """vLLM can send a response before it updates its counters."""
    if ((metrics := _fetch_metrics(url)).queried_tokens or 0) >= queried_tokens:
        return metrics
    wait_until(lambda: (_fetch_metrics(url).queried_tokens or 0) >= queried_tokens)
    return _fetch_metrics(url)


def _sum_hits(hits: list[Hits]) -> Hits:
    return Hits(*map(sum, zip(*hits, strict=True)))


def main(
    url: str,
    request_count: Annotated[int, typer.Option("--requests", min=1)] = 300,
    seed: int = 0,
    batch_size: Annotated[int, typer.Option(min=1, help="Concurrent prompts in each request.")] = 1,
    step_tokens: Annotated[int, typer.Option(min=1, help="The replica's --max-num-batched-tokens.")] = 8192,
    output_path: Annotated[Path | None, typer.Option("--output", help="Save vLLM's hits as JSON.")] = None,
) -> None:
    sizes = _fetch_sizes(url) | {"step_tokens": step_tokens}
    profile = msgspec.convert(sizes, EngineProfile)
    requests = generate_requests(profile, seed, request_count, batch_size)
    real_hits, modelled_hits = _measure_hits(url, requests), simulate_hits(profile, requests)
    if output_path:
        record = {"profile": sizes, "seed": seed, "batch_size": batch_size, "hits": real_hits}
        output_path.write_text(json.dumps(record, separators=(",", ":")) + "\n")
    equal_count = 0
    for index, (real, modelled) in enumerate(zip(real_hits, modelled_hits, strict=True)):
        equal_count += real == modelled
        if real != modelled:
            print(f"Request {index}: {real} in vLLM, {modelled} in the model")
    unbounded_hits = simulate_hits(
        replace(profile, cache_tokens=UNBOUNDED_TOKENS, cpu_cache_tokens=0), requests
    )
    evicted_count = sum(sum(real) < sum(ideal) for real, ideal in zip(real_hits, unbounded_hits, strict=True))
    loaded_count = sum(hits.cpu_tokens > 0 for hits in real_hits)
    print(
        f"Blocks of {profile.block_tokens} tokens: {profile.block_count} on the GPU, "
        f"{profile.cpu_cache_tokens // profile.block_tokens} in the CPU tier.\n"
        f"Totals: {_sum_hits(real_hits)} in vLLM, {_sum_hits(modelled_hits)} in the model.\n"
        f"{equal_count} of {request_count} requests had equal hits in each tier. {loaded_count} loaded from "
        f"the CPU tier. Eviction reduced the cached tokens of {evicted_count}."
    )
    if not evicted_count:
        print("Nothing was evicted: give the replica a smaller cache, or send more requests.")
    raise typer.Exit(equal_count != request_count or not evicted_count)


if __name__ == "__main__":
    typer.run(main)
