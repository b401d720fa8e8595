"""Finds each policy's capacity in virtual time, against ports of the peers' policies.

Capacity is the highest request rate at which 95% of requests meet the SLO. Each run is saved when it
finishes, and repeating the command skips the saved runs.
"""

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from math import inf
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import Annotated

import msgspec
import typer

from loadtests.support.goodput.peer_variants import PEER_PORTS
from loadtests.support.goodput.plans import (
    DEFAULT_SEEDS,
    AgentTraceOption,
    ConversationTraceOption,
    SeedsOption,
    WorkloadsOption,
    build_profile,
    get_plan,
    read_traces,
)
from loadtests.support.goodput.results_file import ResultsFile
from loadtests.support.markdown_table import print_heading, print_row
from prefix_router.scheduling.policies import POLICIES
from prefix_router.scheduling.slo import DEFAULT_SLO, Slo
from prefix_router.simulation.capacity import (
    Capacity,
    LoadSample,
    create_load_sample,
    find_capacity,
    round_load,
)
from prefix_router.simulation.capacity_bound import find_capacity_bound
from prefix_router.simulation.runner import ALL_POLICIES, run_simulation
from prefix_router.simulation.scoring import Score
from prefix_router.simulation.traces import Trace
from prefix_router.simulation.workload import Workload
from prefix_router.simulation.workloads import build_workload

OWN_POLICY = "prefix"
SELECTABLE_POLICIES = {**ALL_POLICIES, **PEER_PORTS}
DEFAULT_CPU_TIER_RATIOS = (0, 3)
LATENCY_LOAD_FACTORS = (0.8, 1.2)  # Multiples of the load at the best peer's capacity.
LATENCY_METRICS: dict[str, Callable[[Score], float]] = {
    "Mean TTFT, s": lambda score: score.ttft_mean_s,
    "p99 TTFT, s": lambda score: score.ttft_p99_s,
    "Mean end to end, s": lambda score: score.end_to_end_mean_s,
    "Completed/s": lambda score: score.completed_per_s,
}


class SavedRun(msgspec.Struct):
    sample: LoadSample
    score: Score


@dataclass(frozen=True)
class Case:
    """One workload on one fleet."""

    name: str
    trace: Trace | None
    cpu_tier_ratio: float
    slo: Slo
    seeds: Iterable[int]
    results_file: ResultsFile[SavedRun]
    repeat_own_runs: bool

    def simulate_run(self, policy: str, seed: int, load: float) -> SavedRun:
        plan = get_plan(self.name, self.cpu_tier_ratio)
        key = (
            f"{self.name} {load:g}, {policy}, replicas {plan.replica_count}, "
            f"CPU tier {self.cpu_tier_ratio:g}, {plan.duration_s:g} s, "
            f"SLO {self.slo.ttft_s:g} {self.slo.tpot_s:g}, seed {seed}"
        )
        is_stale = self.repeat_own_runs and policy in POLICIES and key not in self.results_file.new_keys
        if is_stale or key not in self.results_file.runs:
            workload = self._build_workload(seed, load)
            profiles = [build_profile(self.cpu_tier_ratio)] * plan.replica_count
            score = run_simulation(
                workload, SELECTABLE_POLICIES[policy](), profiles, seed=seed, slo=self.slo
            ).score
            self.results_file.save_run(key, SavedRun(create_load_sample(workload, score), score))
            print(f"{key}: {score.slo_attainment:.1%}", file=sys.stderr)
        return self.results_file.runs[key]

    def find_capacities(self, policy: str) -> list[Capacity]:
        """Return one capacity for each seed. Later seeds start their search at the first one's result."""
        capacities: list[Capacity] = []
        initial_load = get_plan(self.name, self.cpu_tier_ratio).peer_peak_load
        for seed in self.seeds:
            capacities.append(find_capacity(partial(self._sample_load, policy, seed), initial_load))
            initial_load = round_load(capacities[0].load) or initial_load
        return capacities

    def find_mean_bound(self) -> float:
        plan, profile = get_plan(self.name, self.cpu_tier_ratio), build_profile(self.cpu_tier_ratio)
        return fmean(
            find_capacity_bound(
                partial(self._build_workload, seed),
                plan.past_knee_load,
                profile,
                plan.replica_count,
                self.slo.ttft_s,
            )
            for seed in self.seeds
        )

    def _sample_load(self, policy: str, seed: int, load: float) -> LoadSample:
        return self.simulate_run(policy, seed, load).sample

    def _build_workload(self, seed: int, load: float) -> Workload:
        return build_workload(
            self.name, load, self.trace, get_plan(self.name, self.cpu_tier_ratio).duration_s, seed
        )


def main(
    conversation_trace: ConversationTraceOption = None,
    agent_trace: AgentTraceOption = None,
    workloads: WorkloadsOption = None,
    policies: Annotated[
        list[str] | None,
        typer.Option("--policy", help="Repeatable. By default prefix, and the ports of the three peers."),
    ] = None,
    cpu_tier_ratios: Annotated[
        list[float] | None,
        typer.Option(
            "--cpu-tier", min=0, metavar="RATIO", help="Repeatable. In GPU caches; 0 and 3 by default."
        ),
    ] = None,
    seeds: SeedsOption = None,
    slo_ttft: Annotated[float, typer.Option(min=0.001, help="Seconds.")] = DEFAULT_SLO.ttft_s,
    slo_tpot: Annotated[float, typer.Option(min=0.0001, help="Seconds.")] = DEFAULT_SLO.tpot_s,
    show_bound: Annotated[bool, typer.Option("--bound/--no-bound", help="Compute the upper bound.")] = True,
    show_latency: Annotated[
        bool, typer.Option("--latency/--no-latency", help="Compare latency around the best peer's capacity.")
    ] = True,
    results_path: Annotated[Path, typer.Option("--results")] = Path("results/capacity.json"),
    repeat_own_runs: Annotated[
        bool, typer.Option("--again/--no-again", help="Repeat prefix-router's saved runs; keep the peers'.")
    ] = False,
) -> None:
    policies = list(dict.fromkeys(policies or (OWN_POLICY, *PEER_PORTS)))
    if unknown := set(policies) - set(SELECTABLE_POLICIES):
        raise typer.BadParameter(f"unknown policy: {', '.join(unknown)}")
    traces = read_traces(workloads, conversation_trace, agent_trace)
    results_file, slo = ResultsFile(results_path, SavedRun), Slo(slo_ttft, slo_tpot)
    for ratio in cpu_tier_ratios or DEFAULT_CPU_TIER_RATIOS:
        print(f"\n## {f'With a CPU tier of {ratio:g} GPU caches' if ratio else 'GPU caches only'}\n")
        cases = [
            Case(name, trace, ratio, slo, seeds or DEFAULT_SEEDS, results_file, repeat_own_runs)
            for name, trace in traces.items()
        ]
        _print_capacities(cases, policies, show_bound)
        if show_latency and not PEER_PORTS.keys().isdisjoint(policies):
            print()
            _print_latencies(cases, policies)


def _print_capacities(cases: list[Case], policies: list[str], show_bound: bool) -> None:
    """Each cell has the mean requests per second over the seeds, their range, and the mean load."""
    has_ratio = OWN_POLICY in policies and not PEER_PORTS.keys().isdisjoint(policies)
    print_heading("Workload", *policies, *["Bound"] * show_bound, *["Against the best peer"] * has_ratio)
    ratios = []
    for case in cases:
        cells = [_format_capacities(case.find_capacities(policy)) for policy in policies]
        if show_bound:
            cells.append(f"{case.find_mean_bound():.3g}")
        if has_ratio:
            peer_rate = _compute_mean_rate(case, _find_best_peer(case, policies))
            ratios.append(_compute_mean_rate(case, OWN_POLICY) / peer_rate if peer_rate else inf)
            cells.append(f"{ratios[-1]:.2f}x")
        print_row(case.name, *cells)
    if ratios:
        mean_ratio = geometric_mean(ratios) if all(ratios) else 0
        print_row("Geometric mean", *[""] * (len(policies) + show_bound), f"{mean_ratio:.2f}x")


def _print_latencies(cases: list[Case], policies: list[str]) -> None:
    print_heading(
        "Workload", "Of the best peer's capacity", "Load", "Policy", "Met the SLO", *LATENCY_METRICS
    )
    for case in cases:
        best_peer = _find_best_peer(case, policies)
        peer_load = fmean(capacity.load for capacity in case.find_capacities(best_peer))
        for load_factor in LATENCY_LOAD_FACTORS if peer_load else ():
            load = round_load(load_factor * peer_load)
            for policy in [*[OWN_POLICY] * (OWN_POLICY in policies), best_peer]:
                runs = [case.simulate_run(policy, seed, load) for seed in case.seeds]
                print_row(
                    case.name,
                    f"{load_factor:g}x",
                    f"{runs[0].sample.load:g}",
                    policy,
                    f"{fmean(run.score.slo_attainment for run in runs):.0%}",
                    *(
                        f"{fmean(metric(run.score) for run in runs):.2f}"
                        for metric in LATENCY_METRICS.values()
                    ),
                )


def _find_best_peer(case: Case, policies: list[str]) -> str:
    return max(filter(PEER_PORTS.__contains__, policies), key=partial(_compute_mean_rate, case))


def _compute_mean_rate(case: Case, policy: str) -> float:
    return fmean(capacity.requests_per_s for capacity in case.find_capacities(policy))


def _format_capacities(capacities: list[Capacity]) -> str:
    rates = [capacity.requests_per_s for capacity in capacities]
    rate_range = f" ({min(rates):.3g} to {max(rates):.3g})" if len(rates) > 1 else ""
    return (
        f"{fmean(rates):.3g}{rate_range} at {round_load(fmean(capacity.load for capacity in capacities)):g}"
    )


if __name__ == "__main__":
    typer.run(main)
