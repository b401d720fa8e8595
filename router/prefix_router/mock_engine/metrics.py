"""Renders engine metrics as a Prometheus page with vLLM's metric names."""

from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from prefix_router.protocol.engine_metrics import EngineMetrics
from prefix_router.simulation.profile import EngineProfile

DEFAULT_KV_BYTES_PER_TOKEN = EngineProfile().kv_bytes_per_token


def render_metrics_page(
    metrics: EngineMetrics,
    model: str,
    block_tokens: int,
    started_at: float,
    kv_bytes_per_token: int = DEFAULT_KV_BYTES_PER_TOKEN,
) -> str:
    return generate_latest(
        _EngineCollector(metrics, model, block_tokens, started_at, kv_bytes_per_token)
    ).decode()


@dataclass(frozen=True)
class _EngineCollector(Collector):
    metrics: EngineMetrics
    model: str
    block_tokens: int
    started_at: float
    kv_bytes_per_token: int

    def collect(self) -> Iterator[Metric]:
        metrics, cache_tokens = self.metrics, self.metrics.cache_tokens or 0
        cached_tokens = (metrics.hit_tokens or 0) + metrics.cpu_hit_tokens
        missed_tokens = max(0, (metrics.queried_tokens or 0) - (metrics.hit_tokens or 0))
        tier_queried_tokens = missed_tokens if metrics.cpu_cache_tokens else 0
        yield GaugeMetricFamily("simulated_replica_info", "Marks a replica that runs no model.", 1)
        yield GaugeMetricFamily("process_start_time_seconds", "Start time in Unix seconds.", self.started_at)
        for name, description, value in (
            ("vllm:num_requests_running", "Running requests.", metrics.running),
            ("vllm:num_requests_waiting", "Waiting requests.", metrics.waiting),
            ("vllm:kv_cache_usage_perc", "Fraction of the KV cache in use.", metrics.kv_usage),
            ("vllm:prefix_cache_queries_total", "Tokens looked up in the cache.", metrics.queried_tokens),
            ("vllm:prefix_cache_hits_total", "Tokens found in the cache.", metrics.hit_tokens),
            (
                "vllm:external_prefix_cache_queries_total",
                "Tokens looked up in the CPU tier.",
                tier_queried_tokens,
            ),
            (
                "vllm:external_prefix_cache_hits_total",
                "Tokens found in the CPU tier.",
                metrics.cpu_hit_tokens,
            ),
            ("vllm:prompt_tokens_total", "Prompt tokens.", metrics.prompt_tokens),
            ("vllm:prompt_tokens_cached_total", "Cached prompt tokens.", cached_tokens),
            ("vllm:generation_tokens_total", "Output tokens.", metrics.output_tokens),
            ("vllm:num_preemptions_total", "Preempted sequences.", metrics.preemptions),
        ):
            yield self._create_family(name, description, value)
        by_source = CounterMetricFamily(
            "vllm:prompt_tokens_cached_by_source_total",
            "Cached prompt tokens by tier.",
            labels=["engine", "model_name", "source"],
        )
        by_source.add_metric(["0", self.model, "device"], metrics.hit_tokens or 0)
        by_source.add_metric(["0", self.model, "host"], metrics.cpu_hit_tokens)
        yield by_source
        if metrics.cpu_cache_tokens:
            yield from self._collect_cpu_tier(metrics.cpu_cache_tokens)
        cache_config = GaugeMetricFamily("vllm:cache_config_info", "The KV cache configuration.")
        labels = {
            "block_size": str(self.block_tokens),
            "enable_prefix_caching": str(metrics.prefix_caching),
            "engine": "0",
            "kv_cache_size_tokens": str(cache_tokens),
            "num_gpu_blocks": str(cache_tokens // self.block_tokens),
        }
        cache_config.add_sample(cache_config.name, labels, 1)
        yield cache_config

    def _collect_cpu_tier(self, size_tokens: int) -> Iterator[Metric]:
        loaded_bytes = self.metrics.cpu_hit_tokens * self.kv_bytes_per_token
        yield self._create_family("vllm:kv_offload_load_bytes_total", "Bytes loaded.", loaded_bytes)
        yield self._create_family("vllm:kv_offload_load_time_total", "Seconds loading.", self.metrics.load_s)
        yield self._create_family(
            "vllm:kv_offload_config_info",
            "The CPU tier's configuration.",
            1,
            cpu_kv_cache_size_tokens=str(size_tokens),
            cpu_kv_cache_size_bytes=str(size_tokens * self.kv_bytes_per_token),
        )

    def _create_family(self, name: str, description: str, value: float | None, **labels: str) -> Metric:
        family_type = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = family_type(name, description)
        family.add_sample(name, {"engine": "0", "model_name": self.model, **labels}, value or 0)
        return family
