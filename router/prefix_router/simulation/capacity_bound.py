"""An upper bound on the request rate that any router can sustain while it serves every request.

The bound is the rate at which the least possible GPU time fills every replica. Each assumption favors it:

- The load is perfectly balanced, and no step costs more than its tokens do: `min_step_s` is ignored.
- All GPU caches and CPU tiers form one cache, with no duplicate block and no load time.
- That cache knows the future. A hit occupies its tokens from their previous use, less the TTFT by which a
  router could delay that use. Only the mean occupancy must fit, so the hits that save the most GPU time per
  token-second are a fractional knapsack, which no eviction policy beats.
- In a closed loop, every response takes only `min_step_s` a token, which shortens the time between uses.
"""

from collections.abc import Callable, Iterator
from itertools import groupby
from math import inf, log
from typing import NamedTuple

from prefix_router.simulation.capacity import LoadSample, find_capacity
from prefix_router.simulation.profile import EngineProfile
from prefix_router.simulation.workload import Workload, WorkloadRequest

MIN_UTILIZATION = 1e-9  # Keeps the logarithm finite for a run with no request.


class _PossibleHit(NamedTuple):
    saved_s: float  # GPU time.
    occupancy_token_s: float


def find_capacity_bound(
    create_workload: Callable[[float], Workload],
    initial_load: float,
    profile: EngineProfile,
    replica_count: int,
    ttft_s: float,
) -> float:
    """Returns requests per second. `create_workload` takes a load."""

    def sample_load(load: float) -> LoadSample:
        workload = create_workload(load)
        request_count, gpu_s = compute_min_gpu_time(workload, profile, replica_count, ttft_s)
        utilization = max(MIN_UTILIZATION, gpu_s / (replica_count * workload.measured_duration_s))
        return LoadSample(workload.load, request_count / workload.measured_duration_s, -log(utilization))

    return find_capacity(sample_load, initial_load).requests_per_s


def compute_min_gpu_time(
    workload: Workload, profile: EngineProfile, replica_count: int, ttft_s: float
) -> tuple[int, float]:
    """Returns the number of measured requests, and a lower bound on their total GPU seconds."""
    start_s = workload.duration_s - workload.measured_duration_s
    last_used_s: dict[int, float] = {}  # By block ID.
    request_count, gpu_s, hits = 0, 0.0, list[_PossibleHit]()
    for sent_s, request in sorted(_generate_arrivals(workload, profile), key=lambda arrival: arrival[0]):
        block_ids = workload.get_full_block_ids(request)
        if sent_s >= start_s:
            request_count += 1
            gpu_s += _compute_prefill_s(profile, 0, request.prompt_tokens) + _compute_decode_s(
                profile, request
            )
            end_token = 0
            for used_s, blocks in groupby(map(last_used_s.get, block_ids)):
                if used_s is None:
                    break
                start_token, end_token = end_token, end_token + len(list(blocks)) * workload.block_tokens
                cached_s = max(0, sent_s - max(start_s, used_s + ttft_s))
                saved_s = _compute_prefill_s(profile, start_token, end_token)
                hits.append(_PossibleHit(saved_s, (end_token - start_token) * cached_s))
        if profile.prefix_caching:
            last_used_s.update(dict.fromkeys((*block_ids, *request.output_block_ids), sent_s))
    cache_tokens = replica_count * (profile.cache_tokens + profile.cpu_cache_tokens)
    return request_count, gpu_s - _compute_max_saved_s(hits, cache_tokens * workload.measured_duration_s)


def _generate_arrivals(workload: Workload, profile: EngineProfile) -> Iterator[tuple[float, WorkloadRequest]]:
    for user in workload.create_users():
        now_s = 0.0
        for request in user:
            if (now_s := now_s + request.pause_s) >= workload.duration_s:
                break
            yield now_s, request
            now_s += request.output_tokens * profile.min_step_s / profile.speed


def _compute_prefill_s(profile: EngineProfile, start_token: int, end_token: int) -> float:
    token_count = end_token - start_token
    pair_count = token_count * (start_token + end_token - 1) / 2
    return (profile.token_s * token_count + profile.prefill_pair_s * pair_count) / profile.speed


def _compute_decode_s(profile: EngineProfile, request: WorkloadRequest) -> float:
    step_count = request.output_tokens - 1  # The prefill generates the first token.
    mean_context_tokens = request.prompt_tokens + (step_count - 1) / 2
    return step_count * (profile.token_s + profile.decode_context_s * mean_context_tokens) / profile.speed


def _compute_max_saved_s(hits: list[_PossibleHit], budget_token_s: float) -> float:
    total_saved_s = 0.0
    for hit in sorted(hits, key=lambda hit: hit.occupancy_token_s / hit.saved_s if hit.saved_s else inf):
        if hit.occupancy_token_s > budget_token_s:
            return total_saved_s + hit.saved_s * budget_token_s / hit.occupancy_token_s
        total_saved_s += hit.saved_s
        budget_token_s -= hit.occupancy_token_s
    return total_saved_s
