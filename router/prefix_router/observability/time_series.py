"""The time series behind /history and the page's charts."""

from collections import deque
from collections.abc import Iterator
from itertools import groupby
from operator import attrgetter
from typing import Any

import msgspec

from prefix_router.observability.counters import (
    EngineCounters,
    Histogram,
    TokenCounters,
    TrafficCounters,
    add_counters,
    compute_ratio,
    copy_counters,
    subtract_counters,
)

STEP_S = 2
MAX_POINTS = 150
STEPS_PER_POINT = 5  # Each point covers a sliding window, which smooths the charts under light traffic.


class TrafficSummary(msgspec.Struct, array_like=True, gc=False):
    request_count: int
    tokens: TokenCounters
    avoidable_miss_tokens: float
    ttft: Histogram
    duration: Histogram


class DataPoint(msgspec.Struct, array_like=True, gc=False):
    """The increase in one worker's counters over `window_s`."""

    timestamp: int  # Unix time, a multiple of STEP_S, so that the workers' points align.
    window_s: float
    engine: EngineCounters
    traffic: TrafficSummary


class TimeSeries:
    def __init__(self) -> None:
        self.points: deque[DataPoint] = deque(maxlen=MAX_POINTS)
        self._checkpoints: deque[tuple[float, EngineCounters, TrafficSummary]] = deque(maxlen=STEPS_PER_POINT)

    def record_counters(self, now: float, traffic: TrafficCounters, engine: EngineCounters) -> None:
        """`now` is Unix time. Only the first call in each step has an effect."""
        if self._checkpoints and now // STEP_S == self._checkpoints[-1][0] // STEP_S:
            return
        summary = copy_counters(
            TrafficSummary(
                traffic.request_count,
                traffic.tokens,
                traffic.avoidable_miss_tokens,
                traffic.ttft,
                traffic.duration,
            )
        )
        if self._checkpoints:
            window_start, engine_baseline, summary_baseline = self._checkpoints[0]
            point = DataPoint(
                int(now // STEP_S * STEP_S),
                now - window_start,
                subtract_counters(engine, engine_baseline),
                subtract_counters(summary, summary_baseline),
            )
            self.points.append(point)
        self._checkpoints.append((now, engine, summary))


def merge_series(points_by_worker: list[list[DataPoint]]) -> Iterator[dict[str, Any]]:
    """Yields one entry of /history for each timestamp, in order."""
    get_timestamp = attrgetter("timestamp")
    points = sorted([point for points in points_by_worker for point in points], key=get_timestamp)
    return (_merge_points(list(group)) for _, group in groupby(points, get_timestamp))


def _merge_points(points: list[DataPoint]) -> dict[str, Any]:
    first = points[0]
    traffic, engine = add_counters(*[point.traffic for point in points]), first.engine
    tokens = traffic.tokens
    if engine.queried_tokens:
        hit_rate = compute_ratio(engine.hit_tokens, engine.queried_tokens)
    else:
        hit_rate = compute_ratio(tokens.cached_tokens, tokens.prompt_tokens)
    best_hit_rate = compute_ratio(tokens.cached_tokens + traffic.avoidable_miss_tokens, tokens.prompt_tokens)
    return {
        "time": first.timestamp,
        "requests_per_s": round(traffic.request_count / max(first.window_s, 1), 2),
        "hit_rate": hit_rate,
        "predicted_hit_rate": compute_ratio(tokens.predicted_tokens, tokens.prompt_tokens),
        "best_hit_rate": best_hit_rate and max(best_hit_rate, hit_rate or 0),
        "first_token_s": [traffic.ttft.estimate_quantile(0.5), traffic.ttft.estimate_quantile(0.95)],
        "duration_s": [traffic.duration.estimate_quantile(0.5), traffic.duration.estimate_quantile(0.95)],
    }
