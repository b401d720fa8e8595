"""Accumulates the replicas' own cache counters across engine restarts."""

from collections.abc import Mapping

import msgspec

from prefix_router.cluster.endpoint import Endpoint
from prefix_router.observability.counters import (
    EngineCounters,
    FleetEngineCounters,
    add_counters,
    subtract_counters,
)
from prefix_router.protocol.engine_metrics import EngineMetrics


class _Scrape(msgspec.Struct, gc=False):
    metrics: EngineMetrics
    counters: EngineCounters


class EngineCounterTracker:
    """An endpoint's first scrape is its baseline, so earlier traffic is not counted."""

    def __init__(self) -> None:
        self.counters = FleetEngineCounters()
        self._last_scrapes: dict[Endpoint, _Scrape] = {}

    def update_counters(self, endpoints: Mapping[str, Endpoint]) -> None:
        previous_scrapes, self._last_scrapes = self._last_scrapes, {}
        by_replica = self.counters.by_replica
        for name, endpoint in endpoints.items():
            last, metrics = previous_scrapes.get(endpoint), endpoint.metrics
            if (last is None or last.metrics is not metrics) and (counters := _extract_counters(metrics)):
                current = _Scrape(metrics, counters)
                increase = _compute_increase(last, current) if last else EngineCounters()
                self.counters.total = add_counters(self.counters.total, increase)
                by_replica[name] = add_counters(by_replica.get(name, EngineCounters()), increase)
                last = current
            if last:
                self._last_scrapes[endpoint] = last


def _extract_counters(metrics: EngineMetrics) -> EngineCounters | None:
    preemptions = metrics.preemptions or 0
    queried_tokens, gpu_tokens = metrics.queried_tokens, metrics.hit_tokens
    if metrics.prefix_caching is False:  # vLLM then counts no queries, yet every prompt token misses the GPU.
        queried_tokens, gpu_tokens = metrics.prompt_tokens or 0, 0
    if queried_tokens is None or gpu_tokens is None:
        return None if metrics.preemptions is None else EngineCounters(0, 0, preemptions)
    hit_tokens = gpu_tokens + (metrics.external_hit_tokens or 0)
    return EngineCounters(
        queried_tokens, hit_tokens, preemptions, gpu_tokens, metrics.cpu_hit_tokens, metrics.store_hit_tokens
    )


def _compute_increase(previous: _Scrape, current: _Scrape) -> EngineCounters:
    delta = subtract_counters(current.counters, previous.counters)
    has_restarted = (
        current.metrics.started_at != previous.metrics.started_at
        or min(delta.queried_tokens, delta.hit_tokens, delta.preemptions) < 0
    )
    if has_restarted:
        return current.counters
    if delta.cpu_tokens < 0:  # A load counts as the CPU tier's until its prefill ends and names the store.
        current.counters.cpu_tokens, delta.cpu_tokens = previous.counters.cpu_tokens, 0
    return delta
