"""Measures the goodput of real router processes over HTTP, with modelled engines on an accelerated clock.

Each run is saved when it finishes. Repeating the command skips the runs that are already saved.
"""

import gc
import sys
from enum import StrEnum
from itertools import chain
from pathlib import Path
from typing import Annotated

import typer
import uvloop

from loadtests.support.goodput.peer_variants import PEER_VARIANTS
from loadtests.support.goodput.plans import (
    DEFAULT_SEEDS,
    AgentTraceOption,
    ConversationTraceOption,
    SeedsOption,
    WorkloadPlan,
    WorkloadsOption,
    get_plan,
    read_traces,
)
from loadtests.support.goodput.report import ResultRow, print_ratios, print_results
from loadtests.support.goodput.results_file import ResultsFile
from loadtests.support.goodput.runner import RunResult, run_workload
from loadtests.support.peers import DEFAULT_PEERS_DIRECTORY, PREFIX_ROUTER
from prefix_router.simulation.workloads import build_workload


class LoadLevel(StrEnum):
    PAST = "past"
    BELOW = "below"
    PEAK = "peak"


LOAD_LEVEL_TITLES = {
    LoadLevel.PAST: "Past the knee",
    LoadLevel.BELOW: "Below the knee",
    LoadLevel.PEAK: "Each side at its peak",
}


def main(
    conversation_trace: ConversationTraceOption = None,
    agent_trace: AgentTraceOption = None,
    workloads: WorkloadsOption = None,
    load_levels: Annotated[
        list[LoadLevel] | None, typer.Option("--stage", help="Repeatable. All three by default.")
    ] = None,
    load: Annotated[float | None, typer.Option(min=0.01, help="Overrides the stage's load.")] = None,
    routers: Annotated[
        list[str] | None,
        typer.Option(
            "--router",
            help=f"Repeatable. 'prefix-router', 'prefix-router x4', or one of {', '.join(PEER_VARIANTS)}, "
            "followed by any further options.",
        ),
    ] = None,
    all_peers: Annotated[bool, typer.Option(help="Run every peer, not only the strongest.")] = False,
    replica_count: Annotated[
        int | None, typer.Option("--replicas", min=1, help="Overrides the workload's fleet size.")
    ] = None,
    replica_urls: Annotated[
        list[str] | None,
        typer.Option("--replica", metavar="URL", help="Repeatable. A real replica, in real time."),
    ] = None,
    cpu_tier_ratio: Annotated[
        float,
        typer.Option(
            "--cpu-tier",
            min=0,
            metavar="RATIO",
            help="Each modelled replica's CPU tier, in GPU caches. The planned loads suit 0 and 3.",
        ),
    ] = 0,
    clock_speed: Annotated[
        float | None,
        typer.Option("--clock", min=0.1, help="Overrides the workload's speed relative to real time."),
    ] = None,
    duration_s: Annotated[
        float | None, typer.Option("--duration", min=1, help="Seconds of traffic per run.")
    ] = None,
    seeds: SeedsOption = None,
    peers_directory: Annotated[
        Path, typer.Option("--peers", help="Where the other routers are installed.")
    ] = DEFAULT_PEERS_DIRECTORY,
    results_path: Annotated[Path, typer.Option("--results")] = Path("results/goodput.json"),
    repeat_saved: Annotated[
        bool, typer.Option("--again/--no-again", help="Repeat prefix-router's saved runs; keep the peers'.")
    ] = False,
) -> None:
    if unknown := {(router.split() or [router])[0] for router in routers or ()} - {
        PREFIX_ROUTER,
        *PEER_VARIANTS,
    }:
        raise typer.BadParameter(f"unknown router: {', '.join(unknown)}")
    traces = read_traces(workloads, conversation_trace, agent_trace)
    results_file = ResultsFile(results_path, RunResult)

    def measure_run(name: str, load_level: LoadLevel, router: str, seed: int) -> RunResult:
        plan = get_plan(name, cpu_tier_ratio)
        run_load = float(load or _get_planned_load(plan, load_level, router))
        fleet = replica_urls or replica_count or plan.replica_count
        run_duration_s = duration_s or plan.duration_s
        run_clock_speed = 1 if replica_urls else clock_speed or plan.clock_speed
        cpu_tier = f", CPU tier {cpu_tier_ratio:g}" if cpu_tier_ratio else ""
        key = (
            f"{name} {run_load:g}, {router}, replicas {fleet}{cpu_tier}, {run_clock_speed:g}x, "
            f"{run_duration_s:g} s, seed {seed}"
        )
        run = results_file.runs.get(key)
        is_stale = run and (run.is_overloaded or (repeat_saved and router.startswith(PREFIX_ROUTER)))
        if run is None or (is_stale and key not in results_file.new_keys):
            print(f"Running {key}", file=sys.stderr)
            workload = build_workload(name, run_load, traces[name], run_duration_s, seed)
            gc.collect()
            gc.freeze()  # A full garbage collection would traverse the traces and stall the clock.
            run = uvloop.run(
                run_workload(workload, router, fleet, run_clock_speed, seed, peers_directory, cpu_tier_ratio)
            )
            gc.unfreeze()
            results_file.save_run(key, run)
        return run

    def measure_row(name: str, load_level: LoadLevel, router: str) -> ResultRow:
        return ResultRow([measure_run(name, load_level, router, seed) for seed in seeds or DEFAULT_SEEDS])

    engines = "the given replicas" if replica_urls else "modelled engines on an accelerated clock"
    print(f"Real routers over HTTP, in front of {engines}.")
    for load_level in load_levels or list(LoadLevel):
        groups = [
            [
                measure_row(name, load_level, router)
                for router in routers or _list_default_routers(get_plan(name, cpu_tier_ratio), all_peers)
            ]
            for name in traces
        ]
        rows = list(chain(*groups))
        print(f"\n## {LOAD_LEVEL_TITLES[load_level]}\n")
        print_results(rows)
        print()
        print_ratios(groups)
        if any(row.is_overloaded for row in rows):
            print("\nThe machine was too slow for --clock. Stop other work or lower --clock, and run again.")


def _get_planned_load(plan: WorkloadPlan, load_level: LoadLevel, router: str) -> float:
    match load_level:
        case LoadLevel.PAST:
            return plan.past_knee_load
        case LoadLevel.BELOW:
            return plan.below_knee_load
        case LoadLevel.PEAK:
            return plan.router_peak_load if router.startswith(PREFIX_ROUTER) else plan.peer_peak_load


def _list_default_routers(plan: WorkloadPlan, all_peers: bool) -> list[str]:
    return list(dict.fromkeys((PREFIX_ROUTER, *plan.strongest_peers, *(PEER_VARIANTS if all_peers else ()))))


if __name__ == "__main__":
    typer.run(main)
