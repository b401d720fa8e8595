"""The Prometheus exposition. Importing prometheus-client is slow, so import this module on first use.

Counters and histograms have a `worker` label, so that a worker's restart resets only its own series.
"""

import asyncio
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, batched
from math import nan
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.registry import Collector

from prefix_router.cluster.kv_events.status import KvEventState
from prefix_router.config.schema import Config
from prefix_router.observability.counters import (
    BUCKET_BOUNDS_S,
    TIERS,
    Histogram,
    ReplicaCounters,
    add_counters,
    subtract_counters,
)
from prefix_router.observability.findings import FINDING_KINDS, collect_findings
from prefix_router.observability.snapshot import WorkerSnapshot

CONTENT_TYPE = CONTENT_TYPE_PLAIN_0_0_4
METRIC_PREFIX = "prefix_router_"
ERROR_KINDS = ("replica", "unavailable", "overloaded")
MAX_BATCH_SAMPLES = 64  # Rendered between two yields to the event loop.

_BUCKET_LABELS = (*map(str, BUCKET_BOUNDS_S), "+Inf")
_HISTOGRAM_HELP = {
    "time_to_first_token_seconds": "From arrival to a stream's first token, time held included.",
    "request_duration_seconds": "From arrival to the end of the reply.",
    "held_seconds": "Time that a request waited in the router for room.",
}
METRIC_HELP = _HISTOGRAM_HELP | {
    "requests_total": "Finished requests by status code. 499 means that the client left before a reply.",
    "errors_total": "Requests that a replica failed, that none could take, or that found no room to wait.",
    "placements_total": "Requests sent to a replica, by X-Router-Reason.",
    "prompt_tokens_total": "Prompt tokens: as the reply reported, or else estimated.",
    "cached_tokens_total": "Cached prompt tokens: as the reply reported, or else as predicted.",
    "predicted_cached_tokens_total": "Prompt tokens that the router expected to be cached.",
    "uncached_tokens_total": "Estimate of uncached prompt tokens, by cause.",
    "saved_prefill_seconds_total": "Estimate of the GPU time that cached tokens saved, net of loading them.",
    "saved_money_total": "Estimate of the money that cached tokens saved, at the prices then in force.",
    "replica_requests_total": "Requests that ended on the replica.",
    "replica_errors_total": "Requests that ended in an error on the replica.",
    "replica_cache_queried_tokens_total": "Prompt tokens, by the replica's own counters.",
    "replica_cache_hit_tokens_total": "Cached prompt tokens in every tier, by the replica's own counters.",
    "replica_tier_hit_tokens_total": "Cached prompt tokens in one tier, by the replica's own counters.",
    "replica_preemptions_total": "Preemptions, by the replica's own counter.",
    "replica_up": "1 if the replica is healthy.",
    "replica_draining": "1 if the replica is being drained.",
    "replica_in_flight_requests": "Requests that this router has on the replica.",
    "replica_kv_usage_ratio": "The part of the replica's KV cache that running requests fill.",
    "replica_tier_size_tokens": "The size of the replica's GPU cache or CPU tier.",
    "replica_kv_events_up": "1 if the replica's KV events keep the router's index exact.",
    "slo_attainment_ratio": "The fraction of the last five minutes' requests that met their SLO.",
    "cost_model_log_error": "The recent mean of |ln(measured / predicted latency)|. NaN before any sample.",
    "held_requests": "Requests that now wait in the router.",
    "findings": "Current findings, by kind.",
    "redis_up": "1 if every worker can use Redis. Absent without Redis.",
    "redis_peers": "Other workers and routers heard through Redis.",
    "workers": "Workers that answered.",
    "request_log_dropped_lines_total": "Log lines dropped because standard output was not read.",
}


type _Series = tuple[str, dict[str, str], float | Histogram]  # A key of METRIC_HELP, labels and a value.


class _FamilyCollector(Collector):
    """Collects some series of one metric family."""

    def __init__(self, name: str, series: Sequence[_Series]) -> None:
        self._name = name
        self._series = series

    def collect(self) -> Iterable[Metric]:
        family_type: Any = CounterMetricFamily if self._name.endswith("_total") else GaugeMetricFamily
        if self._name in _HISTOGRAM_HELP:
            family_type = HistogramMetricFamily
        label_names = list(self._series[0][1]) if self._series else []
        family = family_type(METRIC_PREFIX + self._name, METRIC_HELP[self._name], labels=label_names)
        for _, labels, value in self._series:
            if isinstance(value, Histogram):
                buckets = list(zip(_BUCKET_LABELS, accumulate(value.counts), strict=True))
                family.add_metric(labels.values(), buckets, value.sum_s)
            else:
                family.add_metric(labels.values(), value)
        return [family]


async def render_metrics(snapshots: list[WorkerSnapshot], config: Config) -> bytes:
    """Renders in batches, because one pass over a large fleet would block the event loop and delay tokens."""
    families: dict[str, list[_Series]] = {name: [] for name in METRIC_HELP}
    sources = [_iter_worker_series(snapshot, config) for snapshot in snapshots]
    for source in *sources, _iter_replica_series(snapshots), _iter_router_series(snapshots, config):
        for series in source:
            families[series[0]].append(series)
        await asyncio.sleep(0)
    chunks = []
    for name in METRIC_HELP:
        samples_per_series = len(_BUCKET_LABELS) if name in _HISTOGRAM_HELP else 1
        batches = list(batched(families.pop(name), MAX_BATCH_SAMPLES // samples_per_series, strict=False))
        for index, batch in enumerate(batches or [()]):
            text = generate_latest(_FamilyCollector(name, batch))
            # The first two lines are HELP and TYPE, which must appear once for each family.
            chunks.append(text.split(b"\n", 2)[2] if index else text)
            await asyncio.sleep(0)
    return b"".join(chunks)


def _iter_worker_series(snapshot: WorkerSnapshot, config: Config) -> Iterator[_Series]:
    traffic, worker = snapshot.current.traffic, {"worker": str(snapshot.worker_index)}
    yield "time_to_first_token_seconds", worker, traffic.ttft
    yield "request_duration_seconds", worker, traffic.duration
    yield "held_seconds", worker, traffic.queue_time
    for status, count in ({200: 0} | traffic.statuses).items():
        yield "requests_total", {"code": str(status), **worker}, count
    for kind, count in (dict.fromkeys(ERROR_KINDS, 0) | traffic.errors).items():
        yield "errors_total", {"kind": kind, **worker}, count
    for reason, count in traffic.reasons.items():
        yield "placements_total", {"reason": reason, **worker}, count
    for cause, token_count in traffic.uncached_tokens.items():
        yield "uncached_tokens_total", {"cause": cause, **worker}, token_count
    for model, tenants in traffic.by_model.items():
        for tenant, tokens in tenants.items():
            labels = {"model": model, "tenant": tenant, **worker}
            yield "prompt_tokens_total", labels, tokens.prompt_tokens
            yield "cached_tokens_total", labels, tokens.cached_tokens
            yield "predicted_cached_tokens_total", labels, tokens.predicted_tokens
    yield "saved_prefill_seconds_total", worker, traffic.saved_prefill_s
    if config.prices:
        yield "saved_money_total", worker, traffic.saved_money
    zero_counters = ReplicaCounters()
    for name in snapshot.replicas:
        labels, counters = {"replica": name, **worker}, traffic.by_replica.get(name, zero_counters)
        yield "replica_requests_total", labels, counters.requests
        yield "replica_errors_total", labels, counters.errors
    yield (
        "cost_model_log_error",
        worker,
        nan if snapshot.cost_model_error is None else snapshot.cost_model_error,
    )
    yield "request_log_dropped_lines_total", worker, snapshot.dropped_log_lines


def _iter_replica_series(snapshots: list[WorkerSnapshot]) -> Iterator[_Series]:
    first = snapshots[0]
    for name, engine in first.current.engines.by_replica.items():
        labels = {"replica": name, "worker": str(first.worker_index)}
        yield "replica_cache_queried_tokens_total", labels, engine.queried_tokens
        yield "replica_cache_hit_tokens_total", labels, engine.hit_tokens
        yield "replica_preemptions_total", labels, engine.preemptions
        for tier, token_count in zip(TIERS, engine.tier_tokens, strict=True):
            yield "replica_tier_hit_tokens_total", labels | {"tier": tier}, token_count
    for name, replica in first.replicas.items():
        labels = {"replica": name}
        in_flight = sum([s.replicas[name].in_flight for s in snapshots if name in s.replicas])
        yield "replica_up", labels, replica.state == "up"
        yield "replica_draining", labels, replica.is_draining
        yield "replica_in_flight_requests", labels, in_flight
        yield "replica_kv_events_up", labels, replica.kv_events is KvEventState.LIVE
        for tier, size in replica.tiers.items():
            if size.tokens is not None:
                yield "replica_tier_size_tokens", labels | {"tier": tier}, size.tokens
        if replica.metrics.kv_usage is not None:
            yield "replica_kv_usage_ratio", labels, replica.metrics.kv_usage


def _iter_router_series(snapshots: list[WorkerSnapshot], config: Config) -> Iterator[_Series]:
    finding_counts = Counter(finding.kind for finding in collect_findings(snapshots, config))
    for kind in FINDING_KINDS:
        yield "findings", {"kind": kind}, finding_counts[kind]
    windows = [
        subtract_counters(s.current.traffic.slo_by_model, s.baseline.traffic.slo_by_model) for s in snapshots
    ]
    for model, tenants in add_counters(*windows).items():
        for tenant, counters in tenants.items():
            if counters.attainment is not None:
                yield "slo_attainment_ratio", {"model": model, "tenant": tenant}, counters.attainment
    yield "held_requests", {}, sum(snapshot.queue_length for snapshot in snapshots)
    yield "workers", {}, len(snapshots)
    if config.redis:
        yield "redis_up", {}, not any(snapshot.redis_error for snapshot in snapshots)
        yield "redis_peers", {}, snapshots[0].redis_peer_count
