"""Admission control: whether a request starts now on its best replica, or waits in the router's queue.

    congestion   = 1 + BACKLOG_WEIGHT x backlog / ttft
    allowed harm = BASE_HARM + WAIT_HARM x (time waited / ttft)^2 / congestion

The backlog is the queued GPU time for each replica. When it is long, starting a late request only makes
another one late. At a request's last chance to be on time, its own gain is allowed as harm too.
"""

from math import inf

from prefix_router.kvcache.tiers import PrefixMatch
from prefix_router.scheduling.forecast import MODEL_ERROR, Forecast
from prefix_router.scheduling.policy import Selection
from prefix_router.scheduling.request import Request

BASE_HARM = 0.35  # In SLO misses.
WAIT_HARM = 0.25
BACKLOG_WEIGHT = 3
MAX_ENGINE_WAIT_SHARE = 0.25  # Of `ttft`. A request cannot be overtaken once it waits in an engine.
MAX_DECODE_MISS = 0.75  # Above it, a replica has more work than lets any response be on time.
MAX_SHARE_BESIDE_URGENT = 0.8  # Of a replica's time in prefill. Above it, less urgent classes wait.
WARM_SHARE = 0.8  # A prompt with this share cached starts before this share of its cache's turnover time.


def get_latest_start(request: Request, forecast: Forecast) -> float:
    """The last time at which its first token would still be on time, allowing for error."""
    return (
        request.arrived_at
        + (1 - MODEL_ERROR / 2) * request.slo.ttft_s
        - (1 + 2 * MODEL_ERROR) * forecast.ttft_s
    )


def get_eviction_time(request: Request, selection: Selection, now: float) -> float:
    """When a warm request's prefix will be about to be evicted."""
    use = selection.previous_use
    if not (use and (match := selection.matches.get(use.replica)) and _is_warm(request, match)):
        return inf
    tier = use.replica.cache.largest_local_tier
    used_share = max(1, tier.capacity_bytes - tier.free_bytes) / tier.capacity_bytes
    return use.used_at + WARM_SHARE * max(0.0, now - tier.oldest_idle_at) / used_share


def is_low_risk(request: Request, forecast: Forecast) -> bool:
    """Whether it could start at once even if its own miss counted as harm."""
    return (
        forecast.harm + forecast.decode_miss <= BASE_HARM
        and forecast.queued_s <= MAX_ENGINE_WAIT_SHARE * request.slo.ttft_s
    )


def should_start(
    request: Request, selection: Selection, is_last_chance: bool, backlog_s: float, now: float
) -> bool:
    forecast, replica, slo = selection.forecast, selection.replica, request.slo
    assert forecast
    is_harmless = not (forecast.harm or forecast.decode_miss or forecast.eviction_harm)
    if (
        is_harmless
        and forecast.queued_s < slo.tpot_s
        and replica.load.prefill_share <= MAX_SHARE_BESIDE_URGENT
    ):
        return True  # The common case.
    wait_ratio = (now - request.arrived_at) / slo.ttft_s
    congestion = 1 + BACKLOG_WEIGHT * backlog_s / slo.ttft_s
    wait_harm = WAIT_HARM * wait_ratio**2 / congestion
    harm = forecast.harm + (0.0 if _is_warm(request, forecast.match) else forecast.eviction_harm)
    # If no load would let it meet its TPOT, waiting for a lighter one only costs throughput.
    is_crowded = (
        forecast.decode_miss > MAX_DECODE_MISS + wait_harm
        and replica.cost_model.predict_step_s(request.prompt_bytes) < (1 - MODEL_ERROR) * slo.tpot_s
    )
    is_late = now + forecast.ttft_s > request.arrived_at + slo.ttft_s
    if is_last_chance and not is_late:
        is_admitted = harm <= BASE_HARM + wait_harm + 1 - forecast.decode_miss
    else:
        is_admitted = harm <= BASE_HARM + wait_harm and not _waits_in_engine(
            request, forecast, is_late, congestion
        )
    return (
        (is_admitted and not is_crowded and not _crowds_urgent_class(request, forecast))
        or now >= get_eviction_time(request, selection, now)
        or not replica.may_fit_context(request.prompt_bytes)
        # The engine's own priority scheduler will put it ahead of those.
        or any(priority_class > request.priority_class for priority_class, _ in replica.load.classes)
    )


def _crowds_urgent_class(request: Request, forecast: Forecast) -> bool:
    """The step time is poorly known on a replica that mostly prefills, so the harm is too."""
    load = forecast.replica.load
    return load.prefill_share > MAX_SHARE_BESIDE_URGENT and any(
        priority_class < request.priority_class for priority_class, _ in load.classes
    )


def _is_warm(request: Request, match: PrefixMatch) -> bool:
    return match.local_bytes >= WARM_SHARE * request.prompt_bytes


def _waits_in_engine(request: Request, forecast: Forecast, is_late: bool, congestion: float) -> bool:
    """Whether its wait is better spent in the router, where other requests can overtake it."""
    replica, ttft_s = forecast.replica, request.slo.ttft_s
    if not forecast.queued_s:
        return False
    # A client chooses its own `ttft`, so only that of a more urgent class limits the others without a bound.
    limits_s = [
        other_s if priority_class < request.priority_class else max(other_s, MAX_ENGINE_WAIT_SHARE * ttft_s)
        for priority_class, other_s in replica.load.classes
    ]
    max_wait_s = MAX_ENGINE_WAIT_SHARE * min([ttft_s, *limits_s])
    if forecast.queued_s <= max_wait_s / (congestion**2 if is_late else 1):
        return False
    # Among equals, overtaking a small request gains nothing, and the engine's FIFO order wastes no time.
    is_small = replica.predict_gpu_s(request, forecast.prefill_s) < MAX_ENGINE_WAIT_SHARE * max_wait_s
    is_among_equals = not request.tenant and replica.load.classes.keys() <= {(request.priority_class, ttft_s)}
    return is_late or not (is_small and is_among_equals)
