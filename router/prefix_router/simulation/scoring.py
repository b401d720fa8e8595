"""Computes goodput, latency and hit rate for a run, whether simulated or sent over HTTP.

A request is measured if it was sent between the end of the warm-up and `duration_s`. Each one is tracked to
its last token while traffic keeps arriving, so a policy gains nothing by queueing it past `duration_s`.
"""

from bisect import bisect_left
from collections.abc import Sequence
from math import ceil
from statistics import fmean

import msgspec
from msgspec import field

from prefix_router.scheduling.slo import DEFAULT_SLO, Slo
from prefix_router.simulation.workload import Workload, WorkloadRequest


class RequestResult(msgspec.Struct, gc=False):
    """The outcome of one request. Times are in workload seconds, regardless of the clock's speed."""

    request: WorkloadRequest
    sent_s: float
    ttft_s: float | None = None  # Relative to sent_s.
    end_to_end_s: float | None = None  # Relative to sent_s. None if the request was rejected or failed.
    queued_s: float = 0.0  # Time in the router's queue.
    cached_tokens: int = 0
    replica: str = ""

    def meets_slo(self, slo: Slo) -> bool:
        if self.ttft_s is None or self.end_to_end_s is None:
            return False
        return slo.is_met(self.ttft_s, self.end_to_end_s - self.ttft_s, self.request.output_tokens)


class Score(msgspec.Struct):
    """The encoded field names are keys in `simulate --json`.

    Rates are per second and shares are in [0, 1]. The mean or percentile of an empty sample is 0.
    """

    request_count: int = field(name="requests")
    failed_count: int = field(name="refused")  # Rejected or failed.
    goodput: float
    slo_attainment: float = field(name="good_share")  # The share of requests that met the SLO.
    completed_per_s: float
    ttft_mean_s: float = field(name="first_token_mean_s")
    ttft_p50_s: float = field(name="first_token_p50_s")
    ttft_p99_s: float = field(name="first_token_p99_s")
    end_to_end_mean_s: float
    hit_rate: float
    best_hit_rate: float  # The hit rate of a single cache with unlimited capacity.
    queued_share: float = field(name="held_share")
    max_queued_s: float = field(name="longest_hold_s")


def compute_score(workload: Workload, records: Sequence[RequestResult], slo: Slo = DEFAULT_SLO) -> Score:
    """`records` has every request of the run, including the warm-up, in order of `sent_s`."""
    start_s, end_s = workload.duration_s * workload.warm_up_fraction, workload.duration_s
    measured = [record for record in records if start_s <= record.sent_s < end_s]
    served = [record for record in measured if record.end_to_end_s is not None]
    ttfts_s = sorted(record.ttft_s or 0.0 for record in served) or [0.0]
    within_slo_count = sum(record.meets_slo(slo) for record in measured)
    completed_count = sum(
        record.end_to_end_s is not None and start_s <= record.sent_s + record.end_to_end_s < end_s
        for record in records
    )
    prompt_tokens = sum(record.request.prompt_tokens for record in served) or 1
    return Score(
        request_count=len(measured),
        failed_count=len(measured) - len(served),
        goodput=within_slo_count / (end_s - start_s),
        slo_attainment=within_slo_count / (len(measured) or 1),
        completed_per_s=completed_count / (end_s - start_s),
        ttft_mean_s=fmean(ttfts_s),
        ttft_p50_s=ttfts_s[ceil(0.5 * len(ttfts_s)) - 1],
        ttft_p99_s=ttfts_s[ceil(0.99 * len(ttfts_s)) - 1],
        end_to_end_mean_s=fmean([record.end_to_end_s or 0.0 for record in served] or [0.0]),
        hit_rate=sum(record.cached_tokens for record in served) / prompt_tokens,
        best_hit_rate=_count_reusable_tokens(workload, records, start_s, end_s) / prompt_tokens,
        queued_share=sum(record.queued_s > 0 for record in measured) / (len(measured) or 1),
        max_queued_s=max((record.queued_s for record in measured), default=0.0),
    )


def _count_reusable_tokens(
    workload: Workload, records: Sequence[RequestResult], start_s: float, end_s: float
) -> int:
    cached_blocks: set[int] = set()
    reusable_block_count = 0
    for record in records:
        if record.end_to_end_s is None:
            continue
        block_ids = workload.get_full_block_ids(record.request)
        hit_count = bisect_left(block_ids, True, key=lambda block_id: block_id not in cached_blocks)
        cached_blocks.update(block_ids[hit_count:], record.request.output_block_ids)
        if start_s <= record.sent_s < end_s:
            reusable_block_count += min(
                hit_count, (record.request.prompt_tokens - 1) // workload.block_tokens
            )
    return reusable_block_count * workload.block_tokens
