"""The profiler's raw results. The structs define the timings.json format."""

from typing import Any, Literal

import msgspec

from prefix_router.profiler.client import CompletionTiming
from prefix_router.protocol.engine_metrics import EngineMetrics

MAX_CACHE_HIT_LATENCY_RATIO = 0.8  # A warm TTFT below this fraction of the cold TTFT implies a cache hit.
_JSON_KEYS_BY_METRIC = {"output_tokens": "reply_tokens"}  # Where timings.json differs from EngineMetrics.


class PrefixTiming(msgspec.Struct):
    cold: CompletionTiming
    warm: CompletionTiming  # A hit in the GPU cache.
    cpu_hit: CompletionTiming | None = None


class CpuTier(msgspec.Struct):
    cache_tokens: int | None
    size_source: Literal["metrics", "experiment", "lower_bound"] = "metrics"
    kv_bytes_per_token: int | None = None


class DecodeTiming(msgspec.Struct):
    context_tokens: int
    tpot_s: float = msgspec.field(name="token_s")


class Measurements(msgspec.Struct):
    model: str
    metrics: EngineMetrics = msgspec.field(name="report")
    prefixes: list[PrefixTiming] = []
    decodes: list[DecodeTiming] = []
    turns_reused: list[CompletionTiming] = []
    turns_not_reused: list[CompletionTiming] = []
    leading_timestamp: list[CompletionTiming] = msgspec.field(name="stamp_in_front", default_factory=list)
    trailing_timestamp: list[CompletionTiming] = msgspec.field(name="stamp_at_end", default_factory=list)
    notes: list[str] = []
    cpu_tier: CpuTier | None = None

    @property
    def has_prefix_caching(self) -> bool:
        """Uses /metrics if available, then the reported cached_tokens, then the warm and cold latencies."""
        if self.metrics.prefix_caching is not None:
            return self.metrics.prefix_caching
        longest = self.prefixes[-1]
        if longest.warm.cached_tokens is not None:
            return longest.warm.cached_tokens > 0
        return longest.warm.latency_s < MAX_CACHE_HIT_LATENCY_RATIO * longest.cold.latency_s

    def estimate_cold_ttft_s(self, prompt_tokens: int) -> float:
        """Scales linearly from the nearest measured prompt length."""
        cold_timings = (prefix.cold for prefix in self.prefixes)
        nearest = min(cold_timings, key=lambda timing: abs(timing.prompt_tokens - prompt_tokens))
        return nearest.latency_s * prompt_tokens / nearest.prompt_tokens

    def to_json_object(self) -> dict[str, Any]:
        fields: dict[str, Any] = msgspec.to_builtins(self)
        metrics = {_JSON_KEYS_BY_METRIC.get(name, name): value for name, value in fields["report"].items()}
        return fields | {"report": metrics}


def get_median_timing(timings: list[CompletionTiming]) -> CompletionTiming:
    return sorted(timings, key=lambda timing: timing.latency_s)[(len(timings) - 1) // 2]
