"""The inputs of `simulate`: the traffic, and the default fleet that command-line options override."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from prefix_router.scheduling.policies import POLICIES
from prefix_router.simulation.experiment import RunConfig
from prefix_router.simulation.profile import EngineProfile
from prefix_router.simulation.profile_file import read_profile
from prefix_router.simulation.recording_reader import is_recording, read_recording
from prefix_router.simulation.runner import DEFAULT_MAX_HOLD_S
from prefix_router.simulation.traces import Trace, read_trace

DEFAULT_POLICIES = ["prefix", "sglang-router", "round_robin"]


@dataclass(frozen=True)
class Scenario:
    trace: Trace | None = None
    recorded_policy: str | None = None
    replica_count: int = 8
    max_hold_s: float = DEFAULT_MAX_HOLD_S
    profile: EngineProfile = field(default_factory=EngineProfile)
    engine_description: str = "an 8B model on an H100, estimated from datasheet rates and not measured"
    notes: tuple[str, ...] = ()

    def build_run_configs(
        self,
        policies: list[str],
        replica_counts: list[int],
        cache_sizes: list[int],
        cpu_cache_sizes: list[int],
        is_sizing_fleet: bool,
    ) -> list[RunConfig]:
        """Returns the Cartesian product of the lists. An empty list takes the scenario's default.

        For a recording with no option given, returns the recorded fleet and single-parameter variants of it.
        """
        policy, replica_count = self.recorded_policy, self.replica_count
        cache_tokens, cpu_tokens = self.profile.cache_tokens, self.profile.cpu_cache_tokens
        if policy and not (policies or replica_counts or cache_sizes or cpu_cache_sizes or is_sizing_fleet):
            recorded = RunConfig(policy, replica_count, cache_tokens, cpu_tokens)
            return [
                recorded,
                recorded._replace(replica_count=replica_count + 2),
                recorded._replace(cache_tokens=2 * cache_tokens),
                *([recorded._replace(cpu_cache_tokens=2 * cpu_tokens)] if cpu_tokens else []),
                *(recorded._replace(policy=name) for name in POLICIES if name != policy),
            ]
        return [
            RunConfig(name, count, cache_size, cpu_cache_size)
            for count in replica_counts or [replica_count]
            for cache_size in cache_sizes or [cache_tokens]
            for cpu_cache_size in cpu_cache_sizes or [cpu_tokens]
            for name in policies or ([policy] if policy else DEFAULT_POLICIES)
        ]


def load_scenario(trace_path: Path | None, profile_path: Path | None) -> Scenario:
    """`trace_path` is a trace or a recording. `profile_path` overrides a recording's engine parameters."""
    profile_file = read_profile(profile_path) if profile_path else None
    if trace_path and is_recording(trace_path):
        recording = read_recording(trace_path)
        scenario = Scenario(
            recording.trace,
            recording.policy if recording.policy in POLICIES else "prefix",
            recording.replica_count,
            recording.max_hold_s,
            recording.profile,
            "paced roughly as the recorded replicas were. For closer times, give a --profile from `measure`",
            tuple(recording.notes),
        )
    else:
        scenario = Scenario(read_trace(trace_path) if trace_path else None)
    if profile_file is None:
        return scenario
    description = f"fitted to one replica of {profile_file.model!r}, measured at {profile_file.measured_at!r}"
    profile = profile_file.engine.apply_to(scenario.profile)
    return replace(scenario, profile=profile, engine_description=description)
