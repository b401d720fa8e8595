"""Formats the results of `python -m loadtests.compare_policies` as a table and a chart."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class PolicyResult:
    policy: str
    hit_rate: float
    unlimited_hit_rate: float
    ttft_mean_s: float
    ttft_p50_s: float
    ttft_p95_s: float
    max_replica_share: float  # The largest fraction of requests that one replica served.
    served_count: int
    failed_count: int


_COLUMNS: dict[str, Callable[[PolicyResult], str]] = {
    "Policy": lambda result: result.policy,
    "Hit rate": lambda result: f"{result.hit_rate:.1%}",
    "Unlimited cache": lambda result: f"{result.unlimited_hit_rate:.1%}",
    "Share of that": lambda r: f"{r.hit_rate / r.unlimited_hit_rate:.1%}" if r.unlimited_hit_rate else "-",
    "First token, mean": lambda result: f"{result.ttft_mean_s * 1000:.0f} ms",
    "Median": lambda result: f"{result.ttft_p50_s * 1000:.0f} ms",
    "p95": lambda result: f"{result.ttft_p95_s * 1000:.0f} ms",
    "Busiest replica": lambda result: f"{result.max_replica_share:.0%}",
    "Served": lambda result: str(result.served_count),
    "Failed": lambda result: str(result.failed_count),
}


def format_table(title: str, results: Sequence[PolicyResult]) -> str:
    """Return a Markdown table whose columns are padded to align in a terminal."""
    columns = [[name, "---", *map(cell, results)] for name, cell in _COLUMNS.items()]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    return f"{title}\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in zip(*padded, strict=True))


def save_chart(title: str, results: Sequence[PolicyResult], path: Path) -> None:
    from matplotlib.figure import Figure  # Slow to import.

    figure = Figure(figsize=(10, 3.4), layout="constrained")
    figure.suptitle(title)
    hit_rate_axes, ttft_axes = figure.subplots(1, 2, sharey=True)
    policies = [result.policy for result in results]
    colors = ["#1a7f5a" if policy == "prefix" else "#8a94a3" for policy in policies]
    bars = hit_rate_axes.barh(policies, [100 * result.hit_rate for result in results], color=colors)
    hit_rate_axes.bar_label(bars, fmt="%.1f%%", label_type="center", color="white")
    hit_rate_axes.axvline(
        100 * max(result.unlimited_hit_rate for result in results), color="black", linestyle="--"
    )
    hit_rate_axes.set(xlim=(0, 100), xlabel="Cache hit rate, % (dashed: one unlimited cache)")
    hit_rate_axes.invert_yaxis()
    bars = ttft_axes.barh(policies, [1000 * result.ttft_mean_s for result in results], color=colors)
    ttft_axes.bar_label(bars, fmt="%.0f ms", padding=3)
    ttft_axes.set(xlabel="Mean time to first token, ms", xmargin=0.15)
    for axes in hit_rate_axes, ttft_axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=150)
