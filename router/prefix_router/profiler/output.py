"""The terminal summary and the output files of `measure`."""

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from itertools import accumulate
from pathlib import Path
from statistics import median

import msgspec

from prefix_router.profiler.client import CompletionTiming
from prefix_router.profiler.experiments import TURN_COUNT
from prefix_router.profiler.fit import fit_engine_parameters, fit_load_token_s
from prefix_router.profiler.measurements import Measurements
from prefix_router.simulation.charts import Point, render_line_chart, to_svg_file
from prefix_router.simulation.html_page import render_chart_grid, render_page, render_table
from prefix_router.simulation.profile_file import PROFILE_VERSION, ProfileFile, format_gib
from prefix_router.simulation.text_table import format_table

SIZE_FORMATS = {
    "metrics": "{:,} tokens",
    "experiment": "about {:,} tokens by experiment",
    "lower_bound": "at least {:,} tokens",
}


def format_summary(measurements: Measurements) -> str:
    table = format_table(_build_table_rows(measurements))
    return "\n".join([f"Model: {measurements.model!r}", "", table, "", *_build_findings(measurements)])


def write_output_files(measurements: Measurements, output_directory: Path) -> None:
    model, measured_at = measurements.model, datetime.now(UTC).isoformat(timespec="seconds")
    profile = ProfileFile(PROFILE_VERSION, model, measured_at, fit_engine_parameters(measurements))
    charts = _render_charts(measurements)
    body_html = render_chart_grid(charts.values()) + render_table(_build_table_rows(measurements))
    content_by_filename = {
        "profile.json": _format_json(profile),
        "timings.json": _format_json(measurements.to_json_object()),
        "report.html": render_page(f"Prefix caching on {model}", _build_findings(measurements), body_html),
        **{filename: to_svg_file(svg) for filename, svg in charts.items()},
    }
    for filename, content in content_by_filename.items():
        (output_directory / filename).write_text(content, encoding="utf-8")


def _format_json(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value)).decode() + "\n"


def _format_duration(duration_s: float) -> str:
    return f"{duration_s:.2f} s" if duration_s >= 1 else f"{duration_s * 1000:.1f} ms"


def _get_latencies_s(timings: Iterable[CompletionTiming]) -> list[float]:
    return [timing.latency_s for timing in timings]


def _build_table_rows(measurements: Measurements) -> list[list[str]]:
    prefixes = measurements.prefixes
    rows = [
        ["Prompt tokens", "Cached when warm", "Cold TTFT", "Warm TTFT", "Speed-up"],
        *(
            [
                f"{prefix.cold.prompt_tokens:,}",
                "not reported" if prefix.warm.cached_tokens is None else f"{prefix.warm.cached_tokens:,}",
                _format_duration(prefix.cold.latency_s),
                *_format_hit_cells(prefix.cold, prefix.warm),
            ]
            for prefix in prefixes
        ),
    ]
    if any(prefix.cpu_hit for prefix in prefixes):
        rows[0][3:] = ["GPU hit TTFT", "Speed-up", "CPU hit TTFT", "Speed-up"]
        for row, prefix in zip(rows[1:], prefixes, strict=True):
            row += _format_hit_cells(prefix.cold, prefix.cpu_hit)
    return rows


def _format_hit_cells(cold: CompletionTiming, hit: CompletionTiming | None) -> list[str]:
    return [_format_duration(hit.latency_s), f"{cold.latency_s / hit.latency_s:.1f}x"] if hit else ["-", "-"]


def _describe_cpu_tier(measurements: Measurements) -> Iterator[str]:
    tier, gpu_tokens = measurements.cpu_tier, measurements.metrics.cache_tokens
    if tier is None or tier.cache_tokens is None:
        return
    size = SIZE_FORMATS[tier.size_source].format(tier.cache_tokens)
    if tier.kv_bytes_per_token:
        size += f" ({format_gib(tier.cache_tokens, tier.kv_bytes_per_token)})"
    ratio = f", {tier.cache_tokens / gpu_tokens:.1f}x the GPU cache" if gpu_tokens else ""
    yield f"The CPU tier holds {size}{ratio}."
    if (load_token_s := fit_load_token_s(measurements)) is not None:
        longest = measurements.prefixes[-1].cold
        yield (
            f"Loading a token from it takes {load_token_s * 1e6:.1f} us, "
            f"and computing one {longest.latency_s / longest.prompt_tokens * 1e6:,.1f} us."
        )


def _build_findings(measurements: Measurements) -> list[str]:
    reused_s = sum(_get_latencies_s(measurements.turns_reused))
    not_reused_s = sum(_get_latencies_s(measurements.turns_not_reused))
    # The first request of each series is cold in both positions.
    leading_s = median(_get_latencies_s(measurements.leading_timestamp[1:]))
    trailing_s = median(_get_latencies_s(measurements.trailing_timestamp[1:]))
    findings = [
        f"A conversation of {TURN_COUNT} turns, "
        f"growing to {measurements.turns_reused[-1].prompt_tokens:,} tokens, "
        f"took {_format_duration(reused_s)} of prefill with reuse "
        f"and {_format_duration(not_reused_s)} without ({not_reused_s / reused_s:.1f}x).",
        f"A repeated prompt of {measurements.trailing_timestamp[-1].prompt_tokens:,} tokens "
        f"took {_format_duration(leading_s)} with a timestamp in front "
        f"and {_format_duration(trailing_s)} with it at the end ({leading_s / trailing_s:.1f}x).",
        *_describe_cpu_tier(measurements),
        *measurements.notes,
    ]
    if not measurements.has_prefix_caching:
        findings.append(
            "Prefix caching is off, so nothing was warm. Start vLLM with --enable-prefix-caching."
        )
    if measurements.metrics.cache_tokens is None:
        findings.append("The replica's /metrics did not give its cache size. Give simulate --cache-tokens.")
    return findings


def _enumerate_points(values: Iterable[float]) -> list[Point]:
    return list(enumerate(values, 1))


def _render_charts(measurements: Measurements) -> dict[str, str]:
    """Returns SVG markup by filename."""
    prefixes = measurements.prefixes
    cpu_hits = [prefix.cpu_hit for prefix in prefixes if prefix.cpu_hit]
    timings_by_label = {
        "GPU hit" if cpu_hits else "warm": [prefix.warm for prefix in prefixes],
        "cold": [prefix.cold for prefix in prefixes],
        "CPU hit": cpu_hits,
    }
    return {
        "prefixes.svg": render_line_chart(
            "Time to first token, s",
            "Prompt tokens",
            {
                label: [(timing.prompt_tokens, timing.latency_s) for timing in timings]
                for label, timings in timings_by_label.items()
                if timings
            },
        ),
        "conversation.svg": render_line_chart(
            "Cumulative prefill over a conversation, s",
            f"Turn, of about {measurements.turns_reused[-1].prompt_tokens // TURN_COUNT} tokens each",
            {
                "with reuse": _enumerate_points(accumulate(_get_latencies_s(measurements.turns_reused))),
                "without reuse": _enumerate_points(
                    accumulate(_get_latencies_s(measurements.turns_not_reused))
                ),
            },
        ),
        "timestamp.svg": render_line_chart(
            "Time to first token of a repeated prompt, s",
            f"Request, of {measurements.trailing_timestamp[-1].prompt_tokens:,} tokens each",
            {
                "timestamp at the end": _enumerate_points(_get_latencies_s(measurements.trailing_timestamp)),
                "timestamp in front": _enumerate_points(_get_latencies_s(measurements.leading_timestamp)),
            },
        ),
    }
