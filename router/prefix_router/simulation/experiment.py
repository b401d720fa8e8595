"""Runs a workload under several configurations, and searches for capacity or the smallest fleet."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from prefix_router.scheduling.slo import Slo
from prefix_router.simulation.capacity import TARGET_ATTAINMENT, LoadSample, create_load_sample, find_capacity
from prefix_router.simulation.capacity_bound import find_capacity_bound
from prefix_router.simulation.profile import EngineProfile
from prefix_router.simulation.profile_file import format_gib
from prefix_router.simulation.runner import run_simulation
from prefix_router.simulation.scoring import Score
from prefix_router.simulation.sweep import CapacityResult, SweepResult
from prefix_router.simulation.workload import Workload, WorkloadError

MAX_REPLICAS = 1024
MAX_REPLICAS_PER_REQUEST = 4  # Above this many replicas per in-flight request, adding more cannot lower TTFT.


class RunConfig(NamedTuple):
    policy: str
    replica_count: int
    cache_tokens: int
    cpu_cache_tokens: int


@dataclass
class Experiment:
    profile: EngineProfile
    max_hold_s: float
    seed: int
    slo: Slo
    on_progress: Callable[[str, float], None]  # Receives a run's name and completed fraction, 0 at its start.
    results: list[SweepResult] = field(default_factory=list)
    capacities: list[CapacityResult] = field(default_factory=list)

    def run_config(self, workload: Workload, config: RunConfig) -> Score:
        """Simulates `config` and appends to `results`."""
        if config.cache_tokens < workload.block_tokens:
            raise WorkloadError(f"a cache must hold at least one block of {workload.block_tokens} tokens")
        run_name = f"{config.policy}, {config.replica_count} replicas, load {workload.load:g}"
        on_progress = partial(self.on_progress, run_name)
        on_progress(0)
        profiles = [self._build_profile(config)] * config.replica_count
        score = run_simulation(
            workload,
            config.policy,
            profiles,
            self.max_hold_s,
            self.seed,
            on_progress=on_progress,
            slo=self.slo,
        ).score
        self.results.append(SweepResult(*config, workload.load, score))
        return score

    def measure_capacity(
        self, create_workload: Callable[[float], Workload], initial_load: float, config: RunConfig
    ) -> None:
        """Appends to `capacities`, and each run to `results`. `create_workload` takes a load."""

        def sample_load(load: float) -> LoadSample:
            workload = create_workload(load)
            return create_load_sample(workload, self.run_config(workload, config))

        start = len(self.results)
        capacity = find_capacity(sample_load, initial_load)
        self.results[start:] = sorted(self.results[start:], key=lambda result: result.load)
        bound = next(
            (other.bound_requests_per_s for other in self.capacities if other.fleet == config[1:]), None
        )
        if bound is None:
            bound = find_capacity_bound(
                create_workload,
                initial_load,
                self._build_profile(config),
                config.replica_count,
                self.slo.ttft_s,
            )
        self.capacities.append(CapacityResult(*config, *capacity, bound))

    def find_min_fleet_for_deadline(self, workload: Workload, config: RunConfig, deadline_s: float) -> str:
        """Finds the fewest replicas with p99 TTFT <= `deadline_s` and no rejection. Returns a report note."""
        count = self._find_min_replica_count(
            workload, config, lambda score: score.ttft_p99_s <= deadline_s and not score.failed_count
        )
        return (
            f"Fewest replicas for a p99 time to first token of {deadline_s:g} s "
            f"({self._describe_search(workload, config)}): "
            f"{count or 'no number will do; prompts are too long for this deadline or this cache'}."
        )

    def find_min_fleet_for_slo(self, workload: Workload, config: RunConfig) -> str:
        """Finds the fewest replicas with which TARGET_ATTAINMENT meet `slo`. Returns a report note."""
        count = self._find_min_replica_count(
            workload, config, lambda score: score.slo_attainment >= TARGET_ATTAINMENT
        )
        return (
            f"Fewest replicas for {TARGET_ATTAINMENT:.0%} within the SLO "
            f"({self._describe_search(workload, config)}): "
            f"{count or 'no number will do; the SLO is too tight for this traffic and engine'}."
        )

    def _build_profile(self, config: RunConfig) -> EngineProfile:
        return replace(
            self.profile, cache_tokens=config.cache_tokens, cpu_cache_tokens=config.cpu_cache_tokens
        )

    def _describe_search(self, workload: Workload, config: RunConfig) -> str:
        cpu_tokens = config.cpu_cache_tokens
        cpu_tier = (
            f", CPU tier {format_gib(cpu_tokens, self.profile.kv_bytes_per_token)}" if cpu_tokens else ""
        )
        return f"{config.policy}, cache {config.cache_tokens:,}{cpu_tier}, load {workload.load:g}"

    def _find_min_replica_count(
        self, workload: Workload, config: RunConfig, meets_target: Callable[[Score], bool]
    ) -> int | None:
        start = len(self.results)
        count = self._search_replica_counts(workload, config, meets_target)
        self.results[start:] = sorted(self.results[start:], key=lambda result: result.replica_count)
        return count

    def _search_replica_counts(
        self, workload: Workload, config: RunConfig, meets_target: Callable[[Score], bool]
    ) -> int | None:
        """Exponential search, then binary search. Assumes that adding replicas never worsens the score."""
        low, high = 0, config.replica_count  # `low` replicas miss the target.
        while not meets_target(score := self.run_config(workload, config._replace(replica_count=high))):
            mean_in_flight = score.request_count / workload.measured_duration_s * score.end_to_end_mean_s
            if high >= min(MAX_REPLICAS, MAX_REPLICAS_PER_REQUEST * (mean_in_flight + 1)):
                return None
            low, high = high, min(MAX_REPLICAS, 2 * high)
        while high - low > 1:
            middle = (low + high) // 2
            if meets_target(self.run_config(workload, config._replace(replica_count=middle))):
                high = middle
            else:
                low = middle
        return high
