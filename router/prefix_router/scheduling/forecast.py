"""Predicts what starting a request on a replica would do to it, and to the requests already there.

A response's remaining length is taken as exponential, and later prefills as arriving at their recent rate.
The slack that it gains or loses by its end then has an asymmetric Laplace distribution, which gives the
probability that it misses its SLO.
"""

from math import exp, sqrt

import msgspec

from prefix_router.kvcache.tiers import PrefixMatch
from prefix_router.scheduling.replica import Replica
from prefix_router.scheduling.request import Request
from prefix_router.scheduling.reuse_estimator import ReuseEstimator
from prefix_router.scheduling.slo import GRACE_TOKENS

MAX_PREFILL_SHARE = 0.85
MODEL_ERROR = 0.1  # Of a predicted time.
SAMPLED_REQUESTS = 6  # Of a replica's running requests, which represent the rest.
# Of a more urgent priority class. A miss of a less urgent one counts for nothing.
URGENT_MISS_WEIGHT = 10
EVICTION_WEIGHT = 8  # A recomputed conversation evicts the next.


class Forecast(msgspec.Struct, gc=False):
    replica: Replica
    match: PrefixMatch
    prefill_s: float
    queued_s: float  # In the engine: behind other prefills, or until KV memory is free.
    ttft_s: float
    delay_s: float  # The latency that it adds to the fleet: its own, and the other requests'.
    step_s: float  # The replica's decode step without it.
    added_step_s: float
    decode_miss: float = 0.0  # The probability that its own decoding is too slow.
    harm: float = 0.0  # The expected number of running requests that it makes miss their SLO.
    eviction_harm: float = 0.0  # Likewise, of the idle conversations that it evicts.


def forecast_latency(request: Request, replica: Replica, match: PrefixMatch, now: float) -> Forecast:
    load, cost_model, tokens = replica.load, replica.cost_model, replica.token_estimator
    prompt, size, capacity_bytes = request.prompt, request.prompt_bytes, replica.cache.gpu.capacity_bytes
    load.advance(now)
    prefill_s = own_s = cost_model.predict_prefill_s(size, match.cached_bytes - match.stateless_bytes)
    if match.cached_bytes > match.gpu_bytes:
        own_s += cost_model.predict_load_s(match.loaded_bytes)
    queued_s, output_tokens = load.get_queued_prefill_s(now), tokens.mean_output_tokens
    active_bytes, context_bytes = replica.active_bytes, load.context_bytes
    if active_bytes > capacity_bytes:  # The rest waits in the engine.
        context_bytes = context_bytes * capacity_bytes // active_bytes
    step_s = cost_model.predict_step_s(context_bytes)
    added_step_s = cost_model.predict_context_s(size * prompt.samples_per_prompt)
    excess_bytes = active_bytes + size + prompt.sequence_count * tokens.mean_output_bytes - capacity_bytes
    if excess_bytes > 0 and active_bytes:
        added_step_s *= max(0.0, 1 - excess_bytes / (size + 1))  # The batch cannot grow past the memory.
        # The memory turns over once in a response's time.
        response_s = output_tokens * step_s / (1 - min(MAX_PREFILL_SHARE, load.prefill_share))
        queued_s += response_s * (excess_bytes / capacity_bytes + 0.5 / (load.total_in_flight + 1))
    others_s = load.total_in_flight * (prefill_s + output_tokens * added_step_s)
    decode_s = output_tokens * (step_s - cost_model.fleet.step_s)  # Less what any replica would take.
    delay_s = own_s + (queued_s + others_s + (decode_s if decode_s > 0 else 0.0)) / replica.weight
    ttft_s = queued_s + own_s + 2 * step_s
    return Forecast(replica, match, prefill_s, queued_s, ttft_s, delay_s, step_s, added_step_s)


def forecast_misses(request: Request, forecast: Forecast) -> None:
    """Sets `forecast.decode_miss` and `forecast.harm`."""
    load, output_tokens = forecast.replica.load, forecast.replica.token_estimator.mean_output_tokens
    tpot_s, priority_class = request.slo.tpot_s, request.priority_class
    if (  # The common case, in which both are negligible.
        3 * (forecast.step_s + forecast.added_step_s) < tpot_s * (1 - load.prefill_share)
        and forecast.queued_s + forecast.prefill_s < tpot_s
        and load.classes.keys() <= {(priority_class, request.slo.ttft_s)}
    ):
        return
    steps_s = output_tokens / (1 - min(MAX_PREFILL_SHARE, load.prefill_share))
    before_s, added_s = steps_s * forecast.step_s, steps_s * forecast.added_step_s
    after_s = before_s + added_s / 2  # On average, it ends halfway through another's remaining time.
    error = min(MODEL_ERROR, forecast.replica.cost_model.fleet.mean_log_error + 0.01)
    spread = load.stall_variance * after_s / 2 + (error * after_s) ** 2
    grace_s, own_gain_s = GRACE_TOKENS * tpot_s, output_tokens * tpot_s - before_s - added_s
    forecast.decode_miss = compute_miss_probability(grace_s, own_gain_s, spread)
    other_count = load.total_in_flight - load.local_sequences
    if not load.on_time:
        if other_count:  # Other routers' requests are taken to be like this one, and to have just started.
            stalled_miss = compute_miss_probability(grace_s - forecast.prefill_s, own_gain_s, spread)
            forecast.harm = other_count * (stalled_miss - forecast.decode_miss)
        return
    running = list(load.on_time)
    sample = running[:: -(len(running) // SAMPLED_REQUESTS + 1)]
    resume_at, steps, harm = load.decode_resumes_at, load.steps, 0.0
    for reservation in sample:
        other = reservation.request
        if other.priority_class > priority_class:
            continue
        tpot_s = other.slo.tpot_s
        slack_s, budget_s = reservation.slack_offset_s + tpot_s * steps - resume_at, output_tokens * tpot_s
        increase = compute_miss_probability(slack_s - forecast.prefill_s, budget_s - after_s, spread)
        increase -= compute_miss_probability(slack_s, budget_s - before_s, spread)
        harm += increase * (URGENT_MISS_WEIGHT if other.priority_class < priority_class else 1)
    forecast.harm = harm * (len(running) + other_count) / len(sample)


def forecast_evictions(request: Request, forecast: Forecast, reuse: ReuseEstimator, now: float) -> None:
    """Sets `forecast.eviction_harm`, from the rate at which the evicted blocks would have saved prefill."""
    replica, size = forecast.replica, request.prompt_bytes
    tier = replica.cache.largest_local_tier
    evicted_bytes = size - forecast.match.local_bytes - max(0, tier.free_bytes)
    if evicted_bytes > 0 and replica.metrics.prefix_caching is not False:
        return_rate = reuse.estimate_return_probability(now - tier.oldest_idle_at) / reuse.idle_s
        recompute_s = replica.cost_model.predict_prefill_s(size, size - evicted_bytes)
        forecast.eviction_harm = EVICTION_WEIGHT * return_rate * recompute_s


def compute_miss_probability(slack_s: float, mean_gain_s: float, spread: float) -> float:
    """P(slack_s + gain < 0). The gain's two scales differ by `mean_gain_s`, and `spread` is their product."""
    total_s = sqrt(mean_gain_s * mean_gain_s + 4 * spread)
    if slack_s >= 0:
        loss_s = (total_s - mean_gain_s) / 2 + 1e-12
        return loss_s / total_s * exp(-slack_s / loss_s)
    gain_s = (total_s + mean_gain_s) / 2 + 1e-12
    return 1 - gain_s / total_s * exp(slack_s / gain_s)
