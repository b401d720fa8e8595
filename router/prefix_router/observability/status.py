"""Merges the workers' snapshots into the body of /status, which the page and `status` display."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from operator import add
from typing import Any

from prefix_router.config.schema import Config, Prices
from prefix_router.observability.counters import (
    TIERS,
    EngineCounters,
    FleetEngineCounters,
    Histogram,
    ReplicaCounters,
    SloCounters,
    TokenCounters,
    TrafficCounters,
    add_counters,
    compute_ratio,
    subtract_counters,
)
from prefix_router.observability.findings import collect_findings, format_subject
from prefix_router.observability.miss_causes import (
    FULL_CPU_TIER_REMEDY,
    MOVED_BY_POLICY_REMEDY,
    NO_CPU_TIER_REMEDY,
    SMALL_CPU_TIER_REMEDY,
    TITLES_AND_REMEDIES,
    MissCause,
)
from prefix_router.observability.snapshot import ReplicaSnapshot, WorkerSnapshot
from prefix_router.scheduling.slo import DEFAULT_SLO

# Values of `hit_rate_source`, most accurate first.
SOURCE_COUNTERS, SOURCE_USAGE, SOURCE_ESTIMATE = "counters", "replies", "estimate"
MIN_SOURCE_COVERAGE = 0.95  # The fraction of the prompt tokens that a source must cover to be named.
_ZERO_ENGINE_COUNTERS = EngineCounters()

type JsonObject = dict[str, Any]


def build_status(snapshots: list[WorkerSnapshot], config: Config) -> JsonObject:
    """Covers the sliding window, or the whole uptime if the window had no traffic."""
    first = snapshots[0]
    total_traffic = add_counters(*[snapshot.current.traffic for snapshot in snapshots])
    total_engines = first.current.engines
    baseline_traffic = add_counters(*[snapshot.baseline.traffic for snapshot in snapshots])
    traffic = subtract_counters(total_traffic, baseline_traffic)
    engines, window_s = subtract_counters(total_engines, first.baseline.engines), first.window_s
    if not (traffic.tokens.prompt_tokens or engines.total.queried_tokens or traffic.request_count):
        traffic, engines, window_s = total_traffic, total_engines, first.uptime_s
    redis_state = "down" if any(snapshot.redis_error for snapshot in snapshots) else "up"
    slo = config.slo.resolve(DEFAULT_SLO)
    slo_rows = [row for tenants in traffic.slo_by_model.values() for row in tenants.values()]
    return {
        **_summarize_hit_rates(traffic, engines),
        "window_s": round(window_s, 1),
        "requests": traffic.request_count,
        "errors": sum(traffic.errors.values()),
        "in_flight": sum(r.in_flight for snapshot in snapshots for r in snapshot.replicas.values()),
        "held": sum(snapshot.queue_length for snapshot in snapshots),
        "first_token_s": _summarize_histogram(traffic.ttft),
        "duration_s": _summarize_histogram(traffic.duration),
        "held_s": _summarize_histogram(traffic.queue_time),
        "slo": {"ttft": slo.ttft_s, "tpot": slo.tpot_s},
        "slo_attainment": add_counters(SloCounters(), *slo_rows).attainment,
        "cost_model_log_error": first.cost_model_error,
        "uncached": _summarize_miss_causes(traffic, config.policy, first.replicas),
        "findings": collect_findings(snapshots, config),
        "since_start": {
            "uptime_s": round(first.uptime_s, 1),
            "requests": total_traffic.request_count,
            **_summarize_hit_rates(total_traffic, total_engines),
            "saved": _summarize_savings(total_traffic, total_engines, config.prices),
        },
        "policy": config.policy,
        "workers": {"configured": config.workers, "answering": len(snapshots)},
        "redis": redis_state if config.redis else None,
        "replicas": _summarize_replicas(snapshots, traffic, engines),
        "removed": sorted(set(first.removed_names) - first.replicas.keys()),
        **_summarize_models_and_tenants(traffic),
    }


def _sum_unscraped_tokens(traffic: TrafficCounters, engines: FleetEngineCounters) -> TokenCounters:
    """The router's own counters, for the replicas that report none."""
    if not engines.total.queried_tokens:
        return traffic.tokens
    unscraped = [
        counters
        for name, counters in traffic.by_replica.items()
        if not engines.by_replica.get(name, _ZERO_ENGINE_COUNTERS).queried_tokens
    ]
    return add_counters(ReplicaCounters(), *unscraped)


def _count_hits(traffic: TrafficCounters, engines: FleetEngineCounters) -> tuple[float, float, str | None]:
    """Returns the cached tokens, the prompt tokens, and the least accurate source that they depend on."""
    queried_tokens, fallback = engines.total.queried_tokens, _sum_unscraped_tokens(traffic, engines)
    cached_tokens = engines.total.hit_tokens + fallback.cached_tokens
    prompt_tokens = queried_tokens + fallback.prompt_tokens
    if not prompt_tokens:
        return 0, 0, None
    if queried_tokens >= MIN_SOURCE_COVERAGE * prompt_tokens:
        return cached_tokens, prompt_tokens, SOURCE_COUNTERS
    is_reported = queried_tokens + fallback.reported_tokens >= MIN_SOURCE_COVERAGE * prompt_tokens
    return cached_tokens, prompt_tokens, SOURCE_USAGE if is_reported else SOURCE_ESTIMATE


def _summarize_hit_rates(traffic: TrafficCounters, engines: FleetEngineCounters) -> JsonObject:
    cached_tokens, prompt_tokens, source = _count_hits(traffic, engines)
    tokens, hit_rate = traffic.tokens, compute_ratio(cached_tokens, prompt_tokens) or 0.0
    best_hit_rate = compute_ratio(tokens.cached_tokens + traffic.avoidable_miss_tokens, tokens.prompt_tokens)
    unscraped = _sum_unscraped_tokens(traffic, engines)
    tier_tokens = map(add, engines.total.tier_tokens, unscraped.tier_tokens, strict=True)
    return {
        "hit_rate": hit_rate,
        "hit_rate_by_tier": _summarize_tiers(tier_tokens, prompt_tokens),
        "hit_rate_source": source,
        "predicted_hit_rate": compute_ratio(tokens.predicted_tokens, tokens.prompt_tokens),
        "best_hit_rate": None if best_hit_rate is None else max(best_hit_rate, hit_rate),
        "prompt_tokens": round(prompt_tokens),
    }


def _summarize_tiers(tier_tokens: Iterable[float], prompt_tokens: float) -> JsonObject:
    """Each tier's part of a hit rate."""
    return {
        tier: compute_ratio(max(0.0, tokens), prompt_tokens) or 0.0
        for tier, tokens in zip(TIERS, tier_tokens, strict=True)
    }


def _summarize_savings(
    traffic: TrafficCounters, engines: FleetEngineCounters, prices: Prices | None
) -> JsonObject:
    cached_tokens, _, _ = _count_hits(traffic, engines)
    money = None
    if prices:  # The engines' counters may include tokens that the router never priced, so use the mean.
        mean_price = (
            traffic.saved_money / traffic.priced_tokens
            if traffic.priced_tokens
            else prices.compute_savings(1)
        )
        money = round(cached_tokens * mean_price, 6)
    return {
        "prefill_tokens": round(cached_tokens),
        "estimated_gpu_s": round(traffic.saved_prefill_s, 6),
        "estimated_money": money,
    }


def _summarize_histogram(histogram: Histogram) -> JsonObject:
    return {f"p{percentile}": histogram.estimate_quantile(percentile / 100) for percentile in (50, 95, 99)}


def _select_eviction_remedy(replicas: dict[str, ReplicaSnapshot]) -> str | None:
    """None unless some replica runs vLLM, whose flag the remedies name."""
    tiers_by_name = {
        name: replica.tiers for name, replica in replicas.items() if replica.metrics.engine == "vllm"
    }
    if names := [name for name, tiers in tiers_by_name.items() if "cpu" not in tiers]:
        return NO_CPU_TIER_REMEDY.format(subject=format_subject(names))
    if names := [
        name
        for name, tiers in tiers_by_name.items()
        if (tiers["cpu"].tokens or 0) <= (tiers["gpu"].tokens or 0)
    ]:
        return SMALL_CPU_TIER_REMEDY.format(subject=format_subject(names))
    return FULL_CPU_TIER_REMEDY if tiers_by_name else None


def _summarize_miss_causes(
    traffic: TrafficCounters, policy: str, replicas: dict[str, ReplicaSnapshot]
) -> JsonObject:
    causes, total_tokens = {}, sum(traffic.uncached_tokens.values())
    for cause, (title, remedy) in TITLES_AND_REMEDIES.items():
        if cause is MissCause.MOVED and policy != "prefix":
            remedy = MOVED_BY_POLICY_REMEDY
        elif cause is MissCause.EVICTED:
            remedy = _select_eviction_remedy(replicas) or remedy
        tokens = traffic.uncached_tokens[cause]
        share = compute_ratio(tokens, total_tokens) or 0.0
        causes[cause.value] = {"title": title, "tokens": round(tokens), "share": share, "remedy": remedy}
    return causes


def _summarize_tokens(tokens: TokenCounters) -> JsonObject:
    """Hit rates from the router's own counters alone."""
    is_reported = tokens.reported_tokens >= MIN_SOURCE_COVERAGE * tokens.prompt_tokens
    source = SOURCE_USAGE if is_reported else SOURCE_ESTIMATE
    return {
        "hit_rate": compute_ratio(tokens.cached_tokens, tokens.prompt_tokens),
        "hit_rate_by_tier": _summarize_tiers(tokens.tier_tokens, tokens.prompt_tokens),
        "hit_rate_source": source if tokens.prompt_tokens else None,
        "predicted_hit_rate": compute_ratio(tokens.predicted_tokens, tokens.prompt_tokens),
        "prompt_tokens": round(tokens.prompt_tokens),
    }


def _summarize_replicas(
    snapshots: list[WorkerSnapshot], traffic: TrafficCounters, engines: FleetEngineCounters
) -> list[JsonObject]:
    rows = []
    for name in dict.fromkeys([name for snapshot in snapshots for name in snapshot.replicas]):
        views = [snapshot.replicas[name] for snapshot in snapshots if name in snapshot.replicas]
        first = views[0]
        counters = traffic.by_replica.get(name) or ReplicaCounters()
        engine = engines.by_replica.get(name, _ZERO_ENGINE_COUNTERS)
        mean_ttft_s = round(counters.ttft_sum_s / counters.streams, 4) if counters.streams else None
        row = {
            "name": name,
            "listed_as": first.entry_name,
            "state": first.state,
            "problem": first.error if first.state != "up" and first.error else None,
            "draining": all(view.is_draining for view in views),
            "weight": first.weight,
            "in_flight": max(
                sum([view.in_flight for view in views]), first.in_flight + first.remote_in_flight
            ),
            "requests": counters.requests,
            "errors": counters.errors,
            **_summarize_tokens(counters),
            "mean_first_token_s": mean_ttft_s,
            "kv_usage": first.metrics.kv_usage,
            "waiting": first.metrics.waiting,
            "cache_tokens": first.metrics.cache_tokens,
            "tiers": first.tiers,
            "kv_events": first.kv_events,
            "preemptions": engine.preemptions,
        }
        if engine.queried_tokens:
            row["hit_rate"] = compute_ratio(engine.hit_tokens, engine.queried_tokens)
            row["hit_rate_by_tier"] = _summarize_tiers(engine.tier_tokens, engine.queried_tokens)
            row["hit_rate_source"] = SOURCE_COUNTERS
            row["prompt_tokens"] = engine.queried_tokens
        rows.append(row)
    return rows


def _summarize_models_and_tenants(traffic: TrafficCounters) -> JsonObject:
    summary = {}
    for key, index in ("models", 0), ("tenants", 1):
        tokens = _group_counters(traffic.by_model, index, TokenCounters)
        slos = _group_counters(traffic.slo_by_model, index, SloCounters)
        summary[key] = [
            {"name": name, **_summarize_tokens(tokens[name]), "slo_attainment": slos[name].attainment}
            for name in sorted(tokens.keys() | slos.keys())
            if name and (tokens[name].prompt_tokens or slos[name].requests)
        ]
    return summary


def _group_counters[T](rows: dict[str, dict[str, T]], index: int, create: Callable[[], T]) -> dict[str, T]:
    """Sums by model if `index` is 0, and by tenant if it is 1. A missing name reads as zeros."""
    groups: defaultdict[str, T] = defaultdict(create)
    for model, tenants in rows.items():
        for tenant, counters in tenants.items():
            name = (model, tenant)[index]
            groups[name] = add_counters(groups[name], counters)
    return groups
