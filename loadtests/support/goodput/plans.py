"""The fleet size, loads and strongest peers of each workload, as found with `goodput_model sweep`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from prefix_router.simulation.profile import EngineProfile
from prefix_router.simulation.traces import Trace, TraceError, read_trace
from prefix_router.simulation.workload import WorkloadError
from prefix_router.simulation.workloads import build_workload

ConversationTraceOption = Annotated[Path | None, typer.Option(help="A trace with timestamps.")]
AgentTraceOption = Annotated[Path | None, typer.Option(help="A trace with session_id and delay.")]
WorkloadsOption = Annotated[
    list[str] | None, typer.Option("--workload", help="Repeatable. All five by default.")
]
SeedsOption = Annotated[list[int] | None, typer.Option("--seed", help="Repeatable. 0, 1 and 2 by default.")]

DEFAULT_SEEDS = (0, 1, 2)


@dataclass(frozen=True)
class WorkloadPlan:
    replica_count: int
    duration_s: float
    below_knee_load: float
    peer_peak_load: float  # The load at which the best peer's goodput peaks.
    router_peak_load: float  # The load at which prefix-router's goodput peaks.
    past_knee_load: float  # The load at which about half of the best peer's requests meet the SLO.
    strongest_peers: tuple[str, ...]  # Keys of PEER_VARIANTS.
    clock_speed: float = 15  # The highest that two cores sustain.


SGLANG, SGLANG_STRICT = "sglang-router", "sglang-router/0.6"
SMG, VLLM, VLLM_PROGRAMS = "smg/sticky-unprotected", "vllm-router", "vllm-router/programs"

PLANS = {
    "conversation": WorkloadPlan(8, 450, 2.8, 3.15, 3.35, 3.45, (SGLANG,)),
    "agent": WorkloadPlan(8, 600, 32, 44, 42, 72, (SGLANG_STRICT, VLLM)),
    "rollout": WorkloadPlan(8, 600, 25, 34, 35, 55, (SGLANG_STRICT, VLLM)),
    "chat": WorkloadPlan(4, 300, 430, 490, 490, 610, (SGLANG, VLLM)),
    "documents": WorkloadPlan(8, 450, 11.5, 14.8, 16, 16.5, (SGLANG,)),
}
# For replicas with a CPU tier of three GPU caches. Every router's peak load is the best peer's knee.
CPU_TIER_PLANS = {
    "conversation": WorkloadPlan(
        8, 450, 2.8, 3.2, 3.2, 3.8, (SGLANG, SGLANG_STRICT, SMG, VLLM), clock_speed=12
    ),
    "agent": WorkloadPlan(8, 600, 58, 72, 72, 130, (SGLANG_STRICT, SMG, VLLM, VLLM_PROGRAMS)),
    "rollout": WorkloadPlan(8, 600, 37, 46, 46, 90, (SGLANG_STRICT, SMG, VLLM, VLLM_PROGRAMS)),
    "chat": WorkloadPlan(4, 300, 760, 950, 950, 1080, (SGLANG, SMG, VLLM), clock_speed=6),
    "documents": WorkloadPlan(8, 300, 14.5, 18, 18, 23, (SGLANG, SMG, VLLM), clock_speed=9),
}


def get_plan(workload_name: str, cpu_tier_ratio: float) -> WorkloadPlan:
    return (CPU_TIER_PLANS if cpu_tier_ratio else PLANS)[workload_name]


def build_profile(cpu_tier_ratio: float) -> EngineProfile:
    """Return the default profile, with a CPU tier of `cpu_tier_ratio` times its GPU cache."""
    return EngineProfile(cpu_cache_tokens=int(cpu_tier_ratio * EngineProfile().cache_tokens))


def read_traces(
    workloads: list[str] | None, conversation_path: Path | None, agent_path: Path | None
) -> dict[str, Trace | None]:
    """Return the trace of each workload by name. Validates every workload before any run starts."""
    paths = {"conversation": conversation_path, "agent": agent_path, "rollout": agent_path}
    if unknown := set(workloads or ()) - set(PLANS):
        raise typer.BadParameter(f"unknown workload: {', '.join(unknown)}")
    try:
        traces = {
            name: read_trace(path) if (path := paths.get(name)) else None for name in workloads or PLANS
        }
        for name, trace in traces.items():
            build_workload(name, 1, trace, 1)
    except (TraceError, WorkloadError) as error:
        raise typer.BadParameter(str(error)) from None
    return traces
