"""Runs the locustfile through the router under each policy, and writes a table and a chart.

    python -m loadtests.compare_policies [--scenario system-prompts] [--replica URL ...]

Every policy gets the same conversations, a new router, and a new `cache_salt`, which prevents cache hits
across runs. The hit rate is read from the replicas' counters, so the replicas must have no other traffic.
"""

import json
import secrets
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, quantiles
from typing import Annotated, Any

import requests
import typer
from prometheus_client.parser import text_string_to_metric_families

from loadtests.support.policy_report import PolicyResult, format_table, save_chart
from loadtests.support.processes import (
    ROUTER_COMMAND,
    find_free_port,
    format_local_url,
    is_url_ok,
    run_process,
    run_simulated_replicas,
)
from prefix_router.config.addresses import parse_base_url
from prefix_router.scheduling.policies import POLICIES

LOCUSTFILE = Path(__file__).with_name("locustfile.py")
LOCUST_TIMEOUT_S = 900
SIMULATED_REPLICA_COUNT = 4

type Turn = dict[str, Any]  # One line of the locustfile's transcript.


@dataclass(frozen=True)
class Scenario:
    title: str
    locust_options: str
    cache_tokens: int  # The cache capacity of each simulated replica.


SCENARIOS = {
    "conversations": Scenario(
        "Conversations that share one system prompt, in caches with room",
        "--users 24 --conversations 48 --turns 8 --system-bytes 2000 --message-bytes 1600 --pause 0.3",
        cache_tokens=420_000,
    ),
    "system-prompts": Scenario(
        "Ten system prompts, in caches too small for all ten",
        "--users 12 --conversations 200 --turns 2 --system-prompts 10 --system-bytes 16000 "
        "--message-bytes 200 --pause 0.2",
        cache_tokens=18_000,
    ),
}


def measure_policy(policy: str, urls: Sequence[str], locust_options: Sequence[str]) -> PolicyResult:
    counters_before = _fetch_cache_counters(urls)
    turns = _run_locust(policy, urls, locust_options)
    counters = _fetch_cache_counters(urls)
    counters.subtract(counters_before)
    served_turns = [turn for turn in turns if "error" not in turn]
    if len(served_turns) < 2 or not counters["queries"]:
        cause = turns[0]["error"] if len(served_turns) < len(turns) else "is prefix caching on?"
        raise ChildProcessError(f"Nothing to measure under {policy}: {cause}")
    ttfts_s = [turn["first_token_s"] for turn in served_turns]
    percentiles = quantiles(ttfts_s, n=100, method="inclusive")
    return PolicyResult(
        policy=policy,
        hit_rate=counters["hits"] / counters["queries"],
        unlimited_hit_rate=_compute_unlimited_hit_rate(served_turns, urls[0]),
        ttft_mean_s=mean(ttfts_s),
        ttft_p50_s=percentiles[49],
        ttft_p95_s=percentiles[94],
        max_replica_share=max(Counter(turn["replica"] for turn in served_turns).values()) / len(served_turns),
        served_count=len(served_turns),
        failed_count=len(turns) - len(served_turns),
    )


def _compute_unlimited_hit_rate(turns: Sequence[Turn], url: str) -> float:
    """Return the hit rate of one cache that never evicts, with the tokenizer and block size of `url`."""
    block_tokens = int(
        next(s.labels["block_size"] for s in _fetch_metric_samples(url) if s.name == "vllm:cache_config_info")
    )
    cached_hashes: set[int] = set()
    hit_tokens = prompt_tokens = 0
    with requests.Session() as session:

        def tokenize(**body: Any) -> list[int]:
            return list(session.post(f"{url}/tokenize", json=body, timeout=60).json()["tokens"])

        for turn in turns:
            prompt = tokenize(messages=turn["messages"])
            completion = tokenize(prompt=turn["reply"], add_special_tokens=False)
            # The last prompt token is always computed, and the last output token is never cached.
            prompt_hashes = _compute_block_hashes(prompt[:-1], block_tokens)
            hit_tokens += block_tokens * len(cached_hashes.intersection(prompt_hashes))
            prompt_tokens += len(prompt)
            cached_hashes.update(_compute_block_hashes((prompt + completion)[:-1], block_tokens))
    return hit_tokens / prompt_tokens


def _compute_block_hashes(tokens: list[int], block_tokens: int) -> Iterator[int]:
    parent_hash = 0
    for end in range(block_tokens, len(tokens) + 1, block_tokens):
        yield (parent_hash := hash((parent_hash, *tokens[end - block_tokens : end])))


def _fetch_metric_samples(url: str) -> list[Any]:
    page = requests.get(f"{url}/metrics", timeout=60).text
    return [sample for family in text_string_to_metric_families(page) for sample in family.samples]


def _fetch_cache_counters(urls: Sequence[str]) -> Counter[str]:
    names = {"vllm:prefix_cache_hits_total": "hits", "vllm:prefix_cache_queries_total": "queries"}
    counters: Counter[str] = Counter()
    for sample in (sample for url in urls for sample in _fetch_metric_samples(url) if sample.name in names):
        counters[names[sample.name]] += int(sample.value)
    return counters


def _run_locust(policy: str, urls: Sequence[str], options: Sequence[str]) -> list[Turn]:
    port = find_free_port()
    serve_command = [*ROUTER_COMMAND, "serve", f"--policy={policy}", *(f"--replica={url}" for url in urls)]
    serve_command += [f"--listen=127.0.0.1:{port}", f"--admin-listen=127.0.0.1:{find_free_port()}"]
    with tempfile.NamedTemporaryFile("r") as transcript:
        locust_command = [
            sys.executable,
            "-m",
            "locust",
            f"--locustfile={LOCUSTFILE}",
            f"--host={format_local_url(port)}",
            "--headless",
            "--only-summary",
            "--spawn-rate=20",
            f"--run-time={LOCUST_TIMEOUT_S}",
            f"--transcript={transcript.name}",
            f"--cache-salt={secrets.token_hex(8)}",
            *options,
        ]
        with (
            run_process(serve_command, is_ready=lambda: is_url_ok(f"{format_local_url(port)}/ready")),
            run_process(locust_command) as process,
        ):
            process.popen.wait()
            if not (turns := [json.loads(line) for line in transcript]):
                raise ChildProcessError(f"locust sent no requests:\n{process.read_output()}")
            return turns


@contextmanager
def _provide_replicas(real_urls: Sequence[str], scenario: Scenario) -> Iterator[Sequence[str]]:
    if real_urls:
        yield [parse_base_url(url) for url in real_urls]
        return
    with run_simulated_replicas(
        SIMULATED_REPLICA_COUNT, f"--cache-tokens={scenario.cache_tokens}"
    ) as replicas:
        yield replicas.urls


def main(
    locust_options: Annotated[
        list[str] | None, typer.Argument(help="Extra options for locust, after --.")
    ] = None,
    scenario_name: Annotated[str, typer.Option("--scenario", help=" or ".join(SCENARIOS))] = "conversations",
    replica_urls: Annotated[
        list[str] | None, typer.Option("--replica", help="Use this URL, not simulated replicas.")
    ] = None,
    policies: Annotated[
        list[str] | None, typer.Option("--policy", help="Run only this policy. Repeatable.")
    ] = None,
    output_directory: Annotated[
        Path, typer.Option("--output", help="The directory for the table and the chart.")
    ] = Path("results"),
) -> None:
    """Compare the policies under the same streamed conversations."""
    if scenario_name not in SCENARIOS:
        raise typer.BadParameter(f"choose {' or '.join(SCENARIOS)}", param_hint="--scenario")
    if not POLICIES.keys() >= set(policies or ()):
        raise typer.BadParameter(f"choose from {', '.join(POLICIES)}", param_hint="--policy")
    scenario, results = SCENARIOS[scenario_name], []
    options = [*scenario.locust_options.split(), *(locust_options or ())]
    try:
        for name in policies or POLICIES:
            typer.echo(f"Running {name}", err=True)
            with _provide_replicas(replica_urls or (), scenario) as urls:
                results.append(measure_policy(name, urls, options))
                is_simulated = any(
                    sample.name == "simulated_replica_info" for sample in _fetch_metric_samples(urls[0])
                )
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    title = f"{scenario.title}: {len(urls)} {'simulated ' if is_simulated else ''}replicas"
    output_directory.mkdir(parents=True, exist_ok=True)
    output_stem = output_directory / f"policies-{scenario_name}"
    output_stem.with_suffix(".md").write_text(format_table(title, results))
    save_chart(title, results, output_stem.with_suffix(".png"))
    typer.echo(f"{format_table(title, results)}\nWrote {output_stem}.md and {output_stem}.png")


if __name__ == "__main__":
    typer.run(main)
