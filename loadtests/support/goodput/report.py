"""Prints the results of `python -m loadtests.goodput` as Markdown tables."""

from collections.abc import Callable, Iterable, Sequence
from math import inf, prod
from statistics import fmean

from loadtests.support.goodput.runner import RunResult
from loadtests.support.markdown_table import print_heading, print_row
from loadtests.support.peers import PREFIX_ROUTER
from prefix_router.simulation.scoring import Score

type Metric = Callable[[Score], float]


class ResultRow:
    """The runs of one router on one workload at one load, one for each seed."""

    def __init__(self, runs: Sequence[RunResult]) -> None:
        self.runs = runs
        self.workload, self.load, self.router = runs[0].workload, runs[0].load, runs[0].router
        self.is_overloaded = any(run.is_overloaded for run in runs)

    def compute_mean(self, metric: Metric) -> float:
        return fmean(metric(run.score) for run in self.runs)


def print_results(rows: Sequence[ResultRow]) -> None:
    latencies = "Mean first token", "p99", "Mean end to end"
    print_heading(
        "Workload",
        "Load",
        "Router",
        "Goodput",
        "Good share",
        "Completed/s",
        *latencies,
        "Hit rate",
        "Refused",
    )
    for row in rows:
        goodputs = [run.score.goodput for run in row.runs]
        goodput_range = f" ({min(goodputs):.2f} to {max(goodputs):.2f})" if len(goodputs) > 1 else ""
        print_row(
            row.workload,
            f"{row.load:g}",
            row.router + (" (FELL BEHIND)" if row.is_overloaded else ""),
            f"{fmean(goodputs):.2f}{goodput_range}",
            f"{row.compute_mean(lambda score: score.slo_attainment):.0%}",
            f"{row.compute_mean(lambda score: score.completed_per_s):.2f}",
            f"{row.compute_mean(lambda score: score.ttft_mean_s):.2f} s",
            f"{row.compute_mean(lambda score: score.ttft_p99_s):.1f} s",
            f"{row.compute_mean(lambda score: score.end_to_end_mean_s):.1f} s",
            f"{row.compute_mean(lambda score: score.hit_rate):.0%}",
            sum(run.score.failed_count for run in row.runs),
        )


def print_ratios(groups: Iterable[Sequence[ResultRow]]) -> None:
    """For each group, print the ratios of prefix-router to the peer with the highest goodput.

    The TTFT ratios are relative to the lowest TTFT of any peer.
    """
    print_heading(
        "Workload", "Load", "Best peer", "Goodput", "Completed/s", "End to end", "Mean first token", "p99"
    )
    goodput_ratios = []
    for rows in groups:
        peer_rows = [row for row in rows if not row.router.startswith(PREFIX_ROUTER)]
        router_row = _find_highest_goodput(row for row in rows if row.router == PREFIX_ROUTER)
        best_peer = _find_highest_goodput(peer_rows)
        if router_row is None or best_peer is None:
            continue
        ratios = (
            _compute_ratio(lambda score: score.goodput, router_row, [best_peer]),
            _compute_ratio(lambda score: score.completed_per_s, router_row, [best_peer]),
            _compute_ratio(lambda score: score.end_to_end_mean_s, router_row, [best_peer]),
            _compute_ratio(lambda score: score.ttft_mean_s, router_row, peer_rows),
            _compute_ratio(lambda score: score.ttft_p99_s, router_row, peer_rows),
        )
        goodput_ratios.append(ratios[0])
        load = f"{router_row.load:g}"
        if router_row.load != best_peer.load:
            load += f" against {best_peer.load:g}"
        print_row(router_row.workload, load, best_peer.router, *(f"{ratio:.2f}x" for ratio in ratios))
    if goodput_ratios:
        geometric_mean = prod(goodput_ratios) ** (1 / len(goodput_ratios))
        print_row("Geometric mean", "", "", f"{geometric_mean:.2f}x", "", "", "", "")


def _compute_ratio(metric: Metric, row: ResultRow, peer_rows: Iterable[ResultRow]) -> float:
    """Return the mean of `metric` in `row`, divided by its lowest mean in `peer_rows`."""
    lowest = min(peer_row.compute_mean(metric) for peer_row in peer_rows)
    return row.compute_mean(metric) / lowest if lowest else inf


def _find_highest_goodput(rows: Iterable[ResultRow]) -> ResultRow | None:
    return max(rows, key=lambda row: row.compute_mean(lambda score: score.goodput), default=None)
