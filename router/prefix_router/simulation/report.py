"""Renders a sweep as the HTML report of `simulate --html`."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

from prefix_router.scheduling.slo import GRACE_TOKENS, Slo
from prefix_router.simulation import charts
from prefix_router.simulation.html_page import render_chart_grid, render_page, render_table
from prefix_router.simulation.scoring import Score
from prefix_router.simulation.sweep import (
    CAPACITY_DEFINITION,
    FleetResult,
    Sweep,
    SweepResult,
    format_replica_count,
)

HIT_RATE_TITLE = "Hit rate, %"
METRICS_BY_TITLE: dict[str, Callable[[Score], float]] = {
    "Goodput, requests a second": lambda score: score.goodput,
    HIT_RATE_TITLE: lambda score: 100 * score.hit_rate,
    "Mean time to first token, s": lambda score: score.ttft_mean_s,
    "p99 time to first token, s": lambda score: score.ttft_p99_s,
}


def render_report(sweep: Sweep) -> str:
    """Plots each metric against load, per fleet. A sweep with a single load gets one bar per run instead."""
    results = sweep.results
    if sweep.capacities:
        body_html = (
            render_chart_grid([_render_capacity_chart(sweep)])
            + render_table(sweep.build_capacity_rows())
            + "<h2>Runs</h2>"
            + render_table(sweep.build_table_rows(results))
        )
    elif len({run.load for run in results}) == 1:
        body_html = render_chart_grid(_render_bar_charts(sweep)) + render_table(
            sweep.build_table_rows(results)
        )
    else:
        runs_by_fleet: dict[tuple[int, int], list[SweepResult]] = {}
        for run in sorted(results, key=lambda run: (run.replica_count, run.cache_tokens, run.load)):
            runs_by_fleet.setdefault((run.replica_count, run.cache_tokens), []).append(run)
        body_html = "".join(
            f"<h2>{format_replica_count(replica_count)}, {cache_tokens:,} tokens of cache each</h2>"
            + render_chart_grid(_render_line_charts(sweep, runs))
            + render_table(sweep.build_table_rows(runs))
            for (replica_count, cache_tokens), runs in runs_by_fleet.items()
        )
    paragraphs = [
        sweep.engine_description,
        sweep.format_settings(),
        *sweep.notes,
        *sweep.describe_cpu_tiers(),
        _describe_metrics(sweep.slo),
        *([CAPACITY_DEFINITION] if sweep.capacities else []),
    ]
    return render_page(f"Simulation of {sweep.workload}", paragraphs, body_html)


def _describe_metrics(slo: Slo) -> str:
    return (
        f"A request is good when its first token comes within {slo.ttft_s:g} s, and the rest within "
        f"{GRACE_TOKENS * slo.tpot_s:g} s plus {1000 * slo.tpot_s:g} ms a token. "
        "Time held in the router counts. The best possible hit rate is that of one cache that never evicts."
    )


def _render_capacity_chart(sweep: Sweep) -> str:
    colors, bars = charts.assign_colors(result.policy for result in sweep.capacities), []
    for _, group in groupby(sweep.capacities, lambda result: result.fleet):
        results = list(group)
        bars += [
            charts.Bar(
                _format_bar_label(sweep, sweep.capacities, result),
                result.requests_per_s,
                colors[result.policy],
            )
            for result in results
        ]
        bars.append(charts.Bar("bound", results[0].bound_requests_per_s, charts.UPPER_BOUND_COLOR))
    return charts.render_bar_chart("Capacity, requests a second", bars)


def _render_line_charts(sweep: Sweep, runs: Sequence[SweepResult]) -> Iterator[str]:
    for title, get_metric in METRICS_BY_TITLE.items():
        series: dict[str, list[charts.Point]] = {}
        for run in runs:
            series.setdefault(_format_series_label(sweep, run), []).append((run.load, get_metric(run.score)))
        if title == HIT_RATE_TITLE:
            series[charts.UPPER_BOUND_LABEL] = [
                (load, 100 * max(run.score.best_hit_rate for run in runs if run.load == load))
                for load in sorted({run.load for run in runs})
            ]
        yield charts.render_line_chart(title, f"Load, {sweep.load_unit}", series)


def _render_bar_charts(sweep: Sweep) -> Iterator[str]:
    runs = sweep.results
    colors = charts.assign_colors(run.policy for run in runs)
    for title, get_metric in METRICS_BY_TITLE.items():
        bars = [
            charts.Bar(_format_bar_label(sweep, runs, run), get_metric(run.score), colors[run.policy])
            for run in runs
        ]
        if title == HIT_RATE_TITLE:
            upper_bound = 100 * max(run.score.best_hit_rate for run in runs)
            bars.append(charts.Bar(charts.UPPER_BOUND_LABEL, upper_bound, charts.UPPER_BOUND_COLOR))
        yield charts.render_bar_chart(title, bars)


def _format_bar_label(sweep: Sweep, results: Sequence[FleetResult], result: FleetResult) -> str:
    """Names only the parameters that vary within `results`."""
    parts = [_format_series_label(sweep, result)]
    if any(other.replica_count != result.replica_count for other in results):
        parts.append(format_replica_count(result.replica_count))
    if any(other.cache_tokens != result.cache_tokens for other in results):
        parts.append(f"{result.cache_tokens / 1000:,.0f}k")
    return ", ".join(parts)


def _format_series_label(sweep: Sweep, run: FleetResult) -> str:
    if len({result.cpu_cache_tokens for result in sweep.results}) == 1:
        return run.policy
    return f"{run.policy}, {sweep.format_cpu_tier(run) if run.cpu_cache_tokens else 'no tier'}"
