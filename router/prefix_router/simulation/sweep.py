"""The results of a sweep over policies, fleets and loads. The structs define the `simulate --json` format."""

from collections.abc import Callable, Iterable, Iterator

import msgspec

from prefix_router.scheduling.slo import DEFAULT_SLO, Slo
from prefix_router.simulation.capacity import TARGET_ATTAINMENT, round_load
from prefix_router.simulation.profile_file import format_gib
from prefix_router.simulation.scoring import Score
from prefix_router.simulation.text_table import format_table

CAPACITY_DEFINITION = (
    f"Capacity is the highest request rate at which {TARGET_ATTAINMENT:.0%} meet the SLO. "
    "The bound is the rate that fills every GPU, with perfect balance "
    "and one pooled cache that knows the future."
)


class FleetResult(msgspec.Struct):
    policy: str
    replica_count: int = msgspec.field(name="replicas")
    cache_tokens: int
    cpu_cache_tokens: int

    @property
    def fleet(self) -> tuple[int, int, int]:
        return self.replica_count, self.cache_tokens, self.cpu_cache_tokens


class SweepResult(FleetResult):
    load: float
    score: Score


class CapacityResult(FleetResult):
    requests_per_s: float
    load: float
    is_lower_bound: bool  # The highest load that the search tried still met the SLO.
    bound_requests_per_s: float


class Sweep(msgspec.Struct):
    workload: str
    load_unit: str
    seed: int
    max_hold_s: float
    engine_speed: float
    # States that the engines are modelled, and the source of the model's parameters.
    engine_description: str = msgspec.field(name="engine")
    notes: list[str]
    results: list[SweepResult] = msgspec.field(name="outcomes")
    kv_bytes_per_token: int
    load_token_s: float
    slo: Slo
    capacities: list[CapacityResult]

    @property
    def has_cpu_tier(self) -> bool:
        return any(run.cpu_cache_tokens for run in self.results)

    def format_cpu_tier(self, run: FleetResult) -> str:
        return format_gib(run.cpu_cache_tokens, self.kv_bytes_per_token) if run.cpu_cache_tokens else "none"

    def describe_cpu_tiers(self) -> Iterator[str]:
        """Yields the tier's parameters, then its effect under the first policy at the highest load."""
        if not self.has_cpu_tier:
            return
        yield (
            f"CPU tier sizes are for each replica. A token takes {self.kv_bytes_per_token:,} bytes, "
            f"and {self.load_token_s * 1e6:.3g} us to load."
        )
        if any(0 < run.cpu_cache_tokens <= run.cache_tokens for run in self.results):
            yield "A CPU tier repeats the GPU cache, so one that is no larger adds little."
        if self.capacities:
            return  # Each search has its own loads.
        policy, load = self.results[0].policy, max(run.load for run in self.results)
        baseline_by_fleet: dict[tuple[int, int], SweepResult] = {}
        for run in sorted(self.results, key=lambda run: run.cpu_cache_tokens):
            if (run.policy, run.load) == (policy, load):
                baseline = baseline_by_fleet.setdefault((run.replica_count, run.cache_tokens), run)
                if baseline is not run:
                    yield self._compare_cpu_tiers(baseline, run)

    def _compare_cpu_tiers(self, baseline: SweepResult, run: SweepResult) -> str:
        before, after = baseline.score, run.score
        return (
            f"CPU tier of {self.format_cpu_tier(run)} against {self.format_cpu_tier(baseline)} "
            f"({run.policy}, {format_replica_count(run.replica_count)}, cache {run.cache_tokens:,}, "
            f"load {run.load:g}): goodput {before.goodput:.2f} to {after.goodput:.2f} a second, "
            f"hit rate {before.hit_rate:.1%} to {after.hit_rate:.1%}, "
            f"mean TTFT {before.ttft_mean_s:.2f} s to {after.ttft_mean_s:.2f} s."
        )

    def build_table_rows(self, runs: Iterable[SweepResult]) -> list[list[str]]:
        """Returns a header row, then one row per run."""
        return self._build_rows(runs, _RESULT_COLUMNS)

    def build_capacity_rows(self) -> list[list[str]]:
        return self._build_rows(self.capacities, _CAPACITY_COLUMNS)

    def format_settings(self) -> str:
        slo = f"SLO {self.slo.ttft_s:g} s TTFT, {self.slo.tpot_s:g} s TPOT; "
        return (
            f"Load in {self.load_unit}; cache in tokens a replica; engine speed {self.engine_speed:g}x; "
            f"{slo if self.capacities or self.slo != DEFAULT_SLO else ''}"
            f"max_hold {self.max_hold_s:g} s; seed {self.seed}."
        )

    def format_text(self) -> str:
        lines = [f"Workload: {self.workload}. {self.format_settings()}", ""]
        lines += [format_table(self.build_table_rows(self.results)), ""]
        if self.capacities:
            lines += [format_table(self.build_capacity_rows()), "", CAPACITY_DEFINITION]
        return "\n".join([*lines, *self.notes, *self.describe_cpu_tiers(), self.engine_description, ""])

    def _build_rows[Result: FleetResult](
        self, results: Iterable[Result], result_columns: dict[str, Callable[[Result], str]]
    ) -> list[list[str]]:
        cpu_tier_column = {"CPU tier": self.format_cpu_tier} if self.has_cpu_tier else {}
        columns: dict[str, Callable[[Result], str]] = {**_FLEET_COLUMNS, **cpu_tier_column, **result_columns}
        return [
            list(columns),
            *([format_cell(result) for format_cell in columns.values()] for result in results),
        ]


_FLEET_COLUMNS: dict[str, Callable[[FleetResult], str]] = {
    "Policy": lambda run: run.policy,
    "Replicas": lambda run: str(run.replica_count),
    "Cache": lambda run: f"{run.cache_tokens:,}",
}
_CAPACITY_COLUMNS: dict[str, Callable[[CapacityResult], str]] = {
    "Capacity /s": lambda result: f"{'>' * result.is_lower_bound}{result.requests_per_s:.2f}",
    "At load": lambda result: f"{round_load(result.load):g}",
    "Bound /s": lambda result: f"{result.bound_requests_per_s:.2f}",
}
_RESULT_COLUMNS: dict[str, Callable[[SweepResult], str]] = {
    "Load": lambda run: f"{run.load:g}",
    "Goodput /s": lambda run: f"{run.score.goodput:.2f}",
    "Good": lambda run: f"{run.score.slo_attainment:.0%}",
    "Done /s": lambda run: f"{run.score.completed_per_s:.2f}",
    "TTFT mean": lambda run: f"{run.score.ttft_mean_s:.2f}s",
    "TTFT p99": lambda run: f"{run.score.ttft_p99_s:.2f}s",
    "E2E mean": lambda run: f"{run.score.end_to_end_mean_s:.1f}s",
    "Hit rate": lambda run: f"{run.score.hit_rate:.1%}",
    "Best hit": lambda run: f"{run.score.best_hit_rate:.1%}",
    "Held": lambda run: f"{run.score.queued_share:.0%}",
    "Refused": lambda run: str(run.score.failed_count),
}


def format_replica_count(count: int) -> str:
    return f"{count} replica{'s' * (count != 1)}"
