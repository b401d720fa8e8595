"""The demo's terminal output."""

from collections.abc import Callable, Mapping
from statistics import mean, median

from rich import box
from rich.markup import escape
from rich.table import Table

from prefix_router.demo.deployment import REPLICA_NAMES, Deployment
from prefix_router.demo.traffic import (
    CONVERSATION_COUNT,
    DOCUMENT_BYTES,
    TURNS_PER_CONVERSATION,
    TrafficStats,
)

BAR_WIDTH = 12

INTRODUCTION = f"""
[bold]prefix-router demo[/]

{CONVERSATION_COUNT} people each paste a {DOCUMENT_BYTES // 1000} KB document \
and ask {TURNS_PER_CONVERSATION} questions about it.
Each policy gets that traffic through the real router, over four replicas.
The replicas are [bold yellow]simulated[/]: vLLM's API, scheduler and prefix cache, with
timings estimated for an 8B model on an H100. No model runs.
"""


def _format_ratio_bar(numerator: int, denominator: int) -> str:
    ratio = numerator / max(denominator, 1)
    filled_width = round(ratio * BAR_WIDTH)
    return f"{'━' * filled_width}[dim]{'┄' * (BAR_WIDTH - filled_width)}[/] {ratio:4.0%}"


_ROWS: dict[str, Callable[[TrafficStats], str]] = {
    "Cache hit rate": lambda stats: _format_ratio_bar(stats.cached_tokens, stats.prompt_tokens),
    "Turns that stayed in place": lambda stats: _format_ratio_bar(
        stats.same_replica_turns, stats.follow_up_turns
    ),
    "First token, median": lambda stats: f"{median(stats.ttfts_s or [0]) * 1000:,.0f} ms",
    "First token, mean": lambda stats: f"{mean(stats.ttfts_s or [0]) * 1000:,.0f} ms",
    "Prompt tokens computed": lambda stats: f"{stats.prompt_tokens - stats.cached_tokens:,}",
    "Turns on each replica": lambda stats: " ".join(
        f"{stats.turns_by_replica[name]:3}" for name in REPLICA_NAMES
    ),
    "Turns served": lambda stats: (
        f"{stats.turns_by_replica.total()} of {CONVERSATION_COUNT * TURNS_PER_CONVERSATION}"
    ),
}


def build_comparison_table(stats_by_policy: Mapping[str, TrafficStats]) -> Table:
    table = Table("", box=box.ROUNDED, border_style="dim")
    for policy in stats_by_policy:
        table.add_column(policy, justify="right", style="bold green" if policy == "prefix" else "")
    for label, format_cell in _ROWS.items():
        table.add_row(label, *map(format_cell, stats_by_policy.values()))
    return table


def format_usage_instructions(deployment: Deployment, requested_port: int) -> str:
    is_fallback_port = requested_port and not deployment.url.endswith(f":{requested_port}")
    note = f" (port {requested_port} is in use)" if is_fallback_port else ""
    return f"""
The [bold green]prefix[/] router keeps serving at [bold]{deployment.url}/v1[/]{note}. Try it:

  curl -i {deployment.url}/v1/chat/completions \\
    -H 'Content-Type: application/json' \\
    -d '{{"model": "simulated", "messages": [{{"role": "user", "content": "Hi"}}]}}'

The X-Router-Replica and X-Router-Reason headers say where it went and why.
A few simulated people go on talking. Watch them, and try `drain: true` on a replica:

  Live page  {deployment.admin_url}
  Settings   {escape(str(deployment.config_path))} (reloaded when saved)

Press Ctrl-C to stop."""
