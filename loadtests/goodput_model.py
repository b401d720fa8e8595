"""Simulates goodput in virtual time with ports of the peers' policies, which is far faster than HTTP."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from math import inf
from statistics import geometric_mean
from types import ModuleType
from typing import Annotated, NamedTuple
from unittest.mock import patch

import typer

from loadtests.support.goodput.peer_variants import PEER_PORTS
from loadtests.support.goodput.plans import (
    PLANS,
    AgentTraceOption,
    ConversationTraceOption,
    WorkloadsOption,
    read_traces,
)
from loadtests.support.markdown_table import print_heading, print_row
from prefix_router.scheduling import admission, forecast, prefix_policy, queue, spreading
from prefix_router.scheduling.policy import Policy
from prefix_router.scheduling.prefix_policy import PrefixPolicy
from prefix_router.simulation.baselines import BASELINE_POLICIES
from prefix_router.simulation.profile import EngineProfile
from prefix_router.simulation.runner import DEFAULT_MAX_HOLD_S, RouterVisibility, run_simulation
from prefix_router.simulation.scoring import Score
from prefix_router.simulation.traces import Trace
from prefix_router.simulation.workloads import build_workload

app = typer.Typer(help=__doc__, add_completion=False)

PEER_POLICIES = {**BASELINE_POLICIES, **PEER_PORTS}
DEFAULT_PROFILE = EngineProfile()
DEFAULT_LOAD_FACTORS = (0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 1.0, 1.1)


class ConstantOverride(NamedTuple):
    module: ModuleType
    name: str
    value: float


@dataclass(frozen=True)
class Case:
    speed: float = 1.0
    visibility: RouterVisibility = field(default_factory=RouterVisibility)
    fleet_factor: float = 1.0  # Scales both the replica count and the load.
    profiles: tuple[EngineProfile, ...] = (DEFAULT_PROFILE,)  # Repeated to fill the fleet.
    load_factor: float = 1.0
    # The load by workload name, for a case that moves the knee far from the default.
    loads: dict[str, float] = field(default_factory=dict)
    seed: int = 0
    override: ConstantOverride | None = None


# Each override disables one term of the policy.
ABLATIONS = {
    "`BASE_HARM`: no limit on harm": ConstantOverride(admission, "BASE_HARM", inf),
    "`WAIT_HARM`": ConstantOverride(admission, "WAIT_HARM", 0),
    "`BACKLOG_WEIGHT`": ConstantOverride(admission, "BACKLOG_WEIGHT", 0),
    "`MAX_ENGINE_WAIT_SHARE`": ConstantOverride(admission, "MAX_ENGINE_WAIT_SHARE", inf),
    "`MAX_DECODE_MISS`": ConstantOverride(admission, "MAX_DECODE_MISS", inf),
    "`WARM_SHARE`": ConstantOverride(admission, "WARM_SHARE", inf),
    "`EVICTION_WEIGHT`": ConstantOverride(forecast, "EVICTION_WEIGHT", 0),
    "`MAX_PREFILL_SHARE`: no later prefill": ConstantOverride(forecast, "MAX_PREFILL_SHARE", 0),
    "`MISS_WEIGHT`": ConstantOverride(prefix_policy, "MISS_WEIGHT", 0),
    "`PREFILL_WEIGHT`": ConstantOverride(prefix_policy, "PREFILL_WEIGHT", 0),
    "`DISPLACEMENT_SHARE`": ConstantOverride(prefix_policy, "DISPLACEMENT_SHARE", 0),
    "`SPREAD_FACTOR`": ConstantOverride(spreading, "SPREAD_FACTOR", 1e9),
    "`AGING_RATE`": ConstantOverride(queue, "AGING_RATE", 0),
}
for override in ABLATIONS.values():
    getattr(override.module, override.name)  # Raise AttributeError on import if a constant was renamed.

VARIATIONS = {
    "Engines 15 times faster": Case(speed=15),
    "Engines 100 times slower": Case(speed=0.01),
    "Responses not streamed": Case(visibility=RouterVisibility(is_streamed=False, has_usage=True)),
    "No `/metrics` and no usage": Case(visibility=RouterVisibility(has_metrics=False)),
    "Half the fleet, other traffic": Case(fleet_factor=0.5, seed=11),
    "Three times the fleet, other traffic": Case(fleet_factor=3, seed=12),
    "Half the fleet, with twice the cache each": Case(
        fleet_factor=0.5, profiles=(EngineProfile(cache_tokens=840_000),), seed=14, load_factor=1.25
    ),
    "Three times the cache": Case(
        profiles=(EngineProfile(cache_tokens=1_260_000),),
        seed=15,
        loads={"conversation": 3.9, "agent": 155, "rollout": 115, "chat": 1040, "documents": 26},
    ),
    "Mixed speeds and caches": Case(
        profiles=(
            EngineProfile(speed=0.6, cache_tokens=280_000),
            EngineProfile(speed=1.4, cache_tokens=560_000),
        ),
        seed=13,
    ),
}


def _simulate_case(
    name: str, trace: Trace | None, load: float, create_policy: Callable[[], Policy], case: Case
) -> Score:
    plan = PLANS[name]
    workload = build_workload(
        name, load * case.fleet_factor * case.load_factor, trace, plan.duration_s, case.seed
    )
    profiles = [replace(profile, speed=profile.speed * case.speed) for profile in case.profiles]
    fleet = [profiles[index % len(profiles)] for index in range(int(plan.replica_count * case.fleet_factor))]
    with ExitStack() as stack:
        if case.override:
            stack.enter_context(patch.object(*case.override))
        max_hold_s = DEFAULT_MAX_HOLD_S / case.speed
        return run_simulation(
            workload, create_policy(), fleet, max_hold_s, case.seed, case.visibility, case.speed
        ).score


@app.command("sweep")
def sweep_loads(
    conversation_trace: ConversationTraceOption = None,
    agent_trace: AgentTraceOption = None,
    workloads: WorkloadsOption = None,
    load_factors: Annotated[
        list[float] | None, typer.Option("--share", help="Repeatable. A multiple of the load past the knee.")
    ] = None,
) -> None:
    """Print each policy's goodput and share of requests within the SLO, at each load."""
    policies = {"prefix": PrefixPolicy, **PEER_POLICIES}

    print_heading("Workload", "Load", *policies)
    for name, trace in read_traces(workloads, conversation_trace, agent_trace).items():
        for load_factor in load_factors or DEFAULT_LOAD_FACTORS:
            load = PLANS[name].past_knee_load * load_factor
            scores = [
                _simulate_case(name, trace, load, create_policy, Case())
                for create_policy in policies.values()
            ]
            print_row(
                name,
                f"{load:.3g}",
                *(f"{score.goodput:.2f} ({score.slo_attainment:.0%})" for score in scores),
            )


@app.command("ablate")
def ablate_terms(
    conversation_trace: ConversationTraceOption = None,
    agent_trace: AgentTraceOption = None,
    workloads: WorkloadsOption = None,
) -> None:
    """Print the change in goodput and p99 TTFT past the knee when each term of the policy is disabled."""
    traces = read_traces(workloads, conversation_trace, agent_trace)

    def score_workloads(case: Case) -> list[Score]:
        return [
            _simulate_case(name, trace, PLANS[name].past_knee_load, PrefixPolicy, case)
            for name, trace in traces.items()
        ]

    full_scores = score_workloads(Case())
    print_heading("Left out", *traces, "p99, geometric mean")
    for term, override in ABLATIONS.items():
        pairs = list(zip(score_workloads(Case(override=override)), full_scores, strict=True))
        goodput_changes = [f"{ablated.goodput / full.goodput - 1:+.0%}" for ablated, full in pairs]
        p99_ratios = [ablated.ttft_p99_s / full.ttft_p99_s for ablated, full in pairs]
        print_row(term, *goodput_changes, f"{geometric_mean(p99_ratios):.2f}x")


@app.command("vary")
def vary_conditions(
    conversation_trace: ConversationTraceOption = None,
    agent_trace: AgentTraceOption = None,
    workloads: WorkloadsOption = None,
) -> None:
    """Print goodput relative to the best of the three peers' policies, under other conditions."""
    traces = read_traces(workloads, conversation_trace, agent_trace)
    best_peer_scores: dict[object, Score] = {}
    print_heading("Conditions", *traces, "Geometric mean")
    for title, case in VARIATIONS.items():
        goodput_ratios, cells = [], []
        for name, trace in traces.items():
            load = case.loads.get(name, PLANS[name].past_knee_load)
            key = name, case.fleet_factor, case.profiles, case.seed
            if key not in best_peer_scores:  # The peers' policies ignore engine speed, responses and metrics.
                scores = [_simulate_case(name, trace, load, policy, case) for policy in PEER_PORTS.values()]
                best_peer_scores[key] = max(scores, key=lambda score: score.goodput)
            goodput = _simulate_case(name, trace, load, PrefixPolicy, case).goodput
            goodput_ratios.append(goodput / best_peer_scores[key].goodput)
            cells.append(f"{goodput_ratios[-1]:.2f}x ({best_peer_scores[key].slo_attainment:.0%})")
        print_row(title, *cells, f"{geometric_mean(goodput_ratios):.2f}x")


if __name__ == "__main__":
    app()
