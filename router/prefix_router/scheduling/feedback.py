"""Updates a replica's estimators from finished attempts and from scraped metrics."""

from msgspec.structs import replace

from prefix_router.protocol.api import Usage
from prefix_router.protocol.engine_metrics import EngineMetrics
from prefix_router.scheduling.attempt import Attempt
from prefix_router.scheduling.cost_model import count_attention_pairs
from prefix_router.scheduling.latency_model import LatencySample
from prefix_router.scheduling.replica import Replica
from prefix_router.scheduling.reservation import WorkCounters

MIN_OUTPUT_TOKENS = 16


def record_latency_samples(attempt: Attempt, now: float) -> None:
    """For a successful attempt whose prompt is in the cache index, while it is still reserved."""
    replica, reservation, usage = attempt.replica, attempt.reservation, attempt.usage
    size, match, load = attempt.request.prompt_bytes, reservation.match, replica.load
    prompt = attempt.request.prompt
    if prompt.is_background:
        return  # Its response comes before the engine's work.
    steps = attempt.output_tokens / prompt.sequence_count
    if usage:
        replica.token_estimator.record_usage(size, Usage(usage.prompt_tokens, None, round(steps)))
    start, first_token_at = reservation.decode_start, attempt.first_token_at
    decode = _build_decode_sample(start, load.read_counters(now), steps) if start else None
    if first_token_at is not None:
        elapsed_s = first_token_at - attempt.started_at
        queued_bytes, queued_pairs = load.convert_to_work(reservation.queued_prefill_s)
        uncached_bytes, pairs = size - match.hit_bytes, count_attention_pairs(size, match.hit_bytes)
        sample = LatencySample(
            1,
            queued_bytes + uncached_bytes,
            queued_pairs + pairs,
            match.loaded_bytes,
            2,
            2 * load.context_bytes,
        )
        # Output that took less time than the first token may have been buffered, and would distort the fit.
        if decode and steps >= MIN_OUTPUT_TOKENS and now - first_token_at > elapsed_s:
            replica.cost_model.record_latency(decode, now - first_token_at)
    elif decode:
        elapsed_s = now - attempt.started_at
        sample = replace(decode, request_count=1, loaded_bytes=match.loaded_bytes)
    else:
        return

    def correct_sample(cached_bytes: int) -> LatencySample:
        added_pairs = count_attention_pairs(size, cached_bytes) - count_attention_pairs(size, match.hit_bytes)
        return replace(
            sample,
            prefill_bytes=max(0.0, sample.prefill_bytes + match.hit_bytes - cached_bytes),
            prefill_pairs=max(0.0, sample.prefill_pairs + added_pairs),
        )

    cached_bytes = None
    if usage and usage.cached_tokens is not None:
        cached_bytes = size * usage.cached_tokens // usage.prompt_tokens
    elif reservation.stack_distance and reservation.fits:
        is_miss = replica.cost_model.infer_miss(sample, correct_sample(0), elapsed_s)
        cached_bytes = None if is_miss is None else 0 if is_miss else match.hit_bytes
    _record_cache_sample(attempt, cached_bytes)
    if reservation.fits:
        replica.cost_model.record_latency(
            sample if cached_bytes is None else correct_sample(cached_bytes), elapsed_s
        )


def _build_decode_sample(start: WorkCounters, end: WorkCounters, steps: float) -> LatencySample:
    context_bytes = (end.byte_seconds - start.byte_seconds) / max(1e-9, end.time - start.time)
    return LatencySample(
        0,
        max(0.0, end.prefill_bytes - start.prefill_bytes),
        max(0.0, end.prefill_pairs - start.prefill_pairs),
        0,
        steps,
        steps * context_bytes,
    )


def _record_cache_sample(attempt: Attempt, cached_bytes: int | None) -> None:
    """`cached_bytes` is what the engine had cached, if that is known."""
    replica, reservation, size = attempt.replica, attempt.reservation, attempt.request.prompt_bytes
    sizer, cache, tokens = replica.cache_sizer, replica.cache, replica.token_estimator
    sizer.record_hit(
        cache, reservation.match, reservation.stack_distance, size, cached_bytes, tokens.mean_output_bytes
    )
    sizer.resize_tiers(cache, tokens.bytes_per_token)


def record_metrics(replica: Replica, previous: EngineMetrics, now: float) -> None:
    """`previous` is `replica.metrics` itself after a failed scrape, which only lets estimates decay."""
    metrics, tokens, detector = replica.metrics, replica.token_estimator, replica.bypass_detector
    replica.cost_model.decay_latency_factor()
    if metrics is previous:
        detector.decay_sums(now)
        replica.load.set_unrouted(0, 0, now)
    else:
        active_bytes = replica.cache.gpu.sum_active_prompt_bytes()
        detector.record_metrics(previous, metrics, replica.load.routed_sequences, now)
        if detector.close_interval(active_bytes, tokens.bytes_per_token, now):
            tokens.skip_counter_sample()
        _record_unrouted_load(replica, detector.count_unrouted_sequences(), now)
        detector.record_concurrency(replica.load.routed_sequences)
        tokens.record_counters(metrics.prompt_tokens, metrics.output_tokens, active_bytes)
        if metrics.load_s and metrics.external_hit_tokens:
            loaded_bytes = metrics.external_hit_tokens * tokens.bytes_per_token
            replica.cost_model.record_load_counters(metrics.load_s, loaded_bytes)
        replica.cache_sizer.record_metrics(replica.cache, previous, metrics, tokens.bytes_per_token)
    replica.cache_sizer.resize_tiers(replica.cache, tokens.bytes_per_token)
    replica.cache.compact()


def _record_unrouted_load(replica: Replica, sequence_count: int, now: float) -> None:
    """Background jobs, and requests that bypass the routers. They have the KV memory that no router uses."""
    gpu, size = replica.cache.gpu, 0
    if sequence_count:
        size = max(0, int((replica.metrics.kv_usage or 0.0) * gpu.capacity_bytes) - gpu.active_bytes)
    replica.load.set_unrouted(sequence_count, size, now)
