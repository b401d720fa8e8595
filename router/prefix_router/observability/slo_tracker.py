"""Counts the requests that meet their SLO, and detects an SLO that even an idle fleet would miss."""

from collections import defaultdict, deque
from collections.abc import Iterator
from statistics import median_low

import msgspec

from prefix_router.observability.counters import SloCounters, TrafficCounters, get_model_counters
from prefix_router.protocol.api import Api
from prefix_router.scheduling.attempt import Outcome
from prefix_router.scheduling.events import RequestFinished
from prefix_router.scheduling.registry import ReplicaRegistry
from prefix_router.scheduling.slo import Slo

MAX_SAMPLES = 128
MIN_SAMPLES = 8  # Of one model and tenant, and of the cost model.
MAX_SAMPLE_AGE_S = 300
SUGGESTED_QUANTILE = 0.95
SUGGESTED_HEADROOM = 2.0  # Over an idle replica's latency, so that requests can share a replica.


class InfeasibleSloReport(msgspec.Struct, gc=False):
    model: str
    tenant: str
    request_count: int
    infeasible_count: int  # They missed their SLO, and would have on an idle replica.
    slo: Slo  # The median of theirs.
    suggested_slo: Slo


class _Sample(msgspec.Struct, gc=False):
    """A request that succeeded."""

    finished_at: float
    model: str | None
    tenant: str
    slo: Slo
    is_met: bool
    prompt_bytes: int
    hit_bytes: int
    output_tokens: float


class SloTracker:
    def __init__(self, registry: ReplicaRegistry, traffic: TrafficCounters) -> None:
        self._registry = registry
        self._rows = traffic.slo_by_model
        self._samples: deque[_Sample] = deque(maxlen=MAX_SAMPLES)

    def record_request(self, event: RequestFinished) -> None:
        request, attempt = event.request, event.attempt
        if request is None or event.route.api is Api.OTHER or request.prompt.is_background:
            return
        prompt, slo, is_met = request.prompt, request.slo, False
        if attempt and attempt.outcome is Outcome.SUCCEEDED and event.status < 300:
            output_tokens = attempt.output_tokens / prompt.sequence_count
            # An unstreamed response is judged by its total time: as if its first token were just on time.
            if attempt.first_token_at is None:
                is_met = slo.is_met(0, event.finished_at - event.arrived_at - slo.ttft_s, output_tokens)
            else:
                ttft_s = attempt.first_token_at - event.arrived_at
                is_met = slo.is_met(ttft_s, event.finished_at - attempt.first_token_at, output_tokens)
            self._samples.append(
                _Sample(
                    event.finished_at,
                    prompt.model,
                    event.tenant,
                    slo,
                    is_met,
                    request.prompt_bytes,
                    attempt.reservation.match.hit_bytes,
                    output_tokens,
                )
            )
        elif not _counts_as_miss(event, slo, prompt.stream):
            return
        _, counters = get_model_counters(self._rows, prompt.model or "", event.tenant, SloCounters)
        counters.requests += 1
        counters.met += is_met

    def list_reports(self, now: float) -> list[InfeasibleSloReport]:
        """Evaluates the recent requests with the cost model as it is now."""
        groups: defaultdict[tuple[str | None, str], list[_Sample]] = defaultdict(list)
        if self._registry.fleet_latency.sample_count >= MIN_SAMPLES:
            for sample in self._samples:
                if now - sample.finished_at < MAX_SAMPLE_AGE_S:
                    groups[sample.model, sample.tenant].append(sample)
        return [report for samples in groups.values() for report in self._check_feasibility(samples)]

    def _check_feasibility(self, samples: list[_Sample]) -> Iterator[InfeasibleSloReport]:
        model, tenant = samples[0].model, samples[0].tenant
        pool = self._registry.get_pool(model, None)
        if len(samples) < MIN_SAMPLES or not pool or 2 * sum(s.is_met for s in samples) >= len(samples):
            return
        fastest = min([replica.cost_model for replica in pool], key=lambda model: model.latency_factor)
        overhead_s = fastest.fleet.overhead_s * fastest.latency_factor
        ttfts_s = [overhead_s + fastest.predict_prefill_s(s.prompt_bytes, s.hit_bytes) for s in samples]
        steps_s = [fastest.predict_step_s(s.prompt_bytes) for s in samples]
        slos = [
            s.slo
            for s, ttft_s, step_s in zip(samples, ttfts_s, steps_s, strict=True)
            if not (s.is_met or s.slo.is_met(ttft_s, step_s * s.output_tokens, s.output_tokens))
        ]
        if 2 * len(slos) > len(samples):
            slo = Slo(median_low([s.ttft_s for s in slos]), median_low([s.tpot_s for s in slos]))
            suggested = Slo(_suggest_limit(ttfts_s, slo.ttft_s), _suggest_limit(steps_s, slo.tpot_s))
            yield InfeasibleSloReport(model or "", tenant, len(samples), len(slos), slo, suggested)


def _counts_as_miss(event: RequestFinished, slo: Slo, is_stream: bool) -> bool:
    """For a request that did not succeed. A client error does not count, nor does an early disconnect."""
    attempt = event.attempt
    if event.status == 429 or event.status >= 500 or (attempt and attempt.outcome is Outcome.FAILED):
        return True
    if event.status >= 300 or (attempt and attempt.outcome is Outcome.REJECTED):
        return False
    waited_until = (attempt and attempt.first_token_at) or event.finished_at
    return (waited_until - event.arrived_at if is_stream else event.queued_s) > slo.ttft_s


def _suggest_limit(idle_latencies_s: list[float], current_s: float) -> float:
    latency_s = sorted(idle_latencies_s)[int(SUGGESTED_QUANTILE * len(idle_latencies_s))]
    return max(current_s, float(f"{SUGGESTED_HEADROOM * latency_s:.2g}"))
