"""The settings under which each peer has its best goodput. Which variant is best depends on the workload."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import msgspec

from loadtests.support.peers import PEERS, Peer
from prefix_router.scheduling.policy import Policy
from prefix_router.simulation.baselines import BASELINE_POLICIES, SglangCacheAware
from prefix_router.simulation.profile import EngineProfile

# vllm-router's defaults, which must be divided by the clock speed.
PROGRAM_SCHEDULING_INTERVALS_S = {
    "metrics_interval_seconds": 1,
    "queue_timeout_seconds": 600,
    "force_resume_timeout_seconds": 300,
    "paused_retention_ttl_seconds": 1800,
    "shared_prefix_freshness_warmup_seconds": 100,
    "max_acting_ttl_seconds": 10,
}


@dataclass(frozen=True)
class PeerVariant:
    peer: Peer
    options: tuple[str, ...]
    needs_session_id: bool = False  # Whether the client must send the X-Session-ID header.
    needs_usage: bool = False  # Whether the client must set `stream_options.include_usage`.
    # Returns the options that depend on the engine profile and the clock speed.
    build_engine_options: Callable[[EngineProfile, float], list[str]] = lambda profile, clock_speed: []

    def build_options(self, profile: EngineProfile, clock_speed: float) -> list[str]:
        return [
            *self.options,
            *self.peer.build_interval_options(clock_speed),
            *self.build_engine_options(profile, clock_speed),
        ]


def _build_program_scheduling_options(profile: EngineProfile, clock_speed: float) -> list[str]:
    """Calibrate both of vllm-router's cost models to `profile`. It ignores a misspelled key silently."""
    speed = profile.speed * clock_speed
    config = {
        "program_scheduling_enable_key": "auto",
        "global_queue": True,
        "binding_strategy": "reasoning_token_balance",
        "token_count_mode": "estimated",
        "token_capacity_per_dp_rank": profile.cache_tokens,
        "max_active_programs_per_target": profile.max_sequences,
        **{key: seconds / clock_speed for key, seconds in PROGRAM_SCHEDULING_INTERVALS_S.items()},
        "prefill_cost_model": {
            "intercept_seconds": 0,
            "linear_seconds_per_1k_tokens": profile.token_s * 1000 / speed,
            "quadratic_seconds_per_1k_tokens_squared": profile.prefill_pair_s * 1000**2 / 2 / speed,
            "decode_throughput_alpha": 0.15,
        },
        "decode_throughput_model": {
            "fixed_step_seconds": profile.min_step_s / speed,
            "batch_step_seconds_per_request": 0,
            "context_step_seconds_per_token": profile.decode_context_s / speed,
        },
    }
    return ["--program-scheduling-config-json", msgspec.json.encode(config).decode()]


_CACHE_AWARE = ("--policy", "cache_aware")
_SMG = (*_CACHE_AWARE, "--worker-warmup-secs", "0")
# By default cache_aware places a new session, which concentrates those that share a system prompt.
_SMG_STICKY = (*_SMG, "--sticky-sessions", "--routing-key-headers=x-session-id", "--assignment-mode=min_load")
_UNPROTECTED = "--disable-worker-overload-protection"

PEER_VARIANTS = {
    "sglang-router": PeerVariant(PEERS["sglang-router"], _CACHE_AWARE),
    # At the default threshold of 0.3, a match on a long shared system prompt counts as a conversation match.
    "sglang-router/0.6": PeerVariant(PEERS["sglang-router"], (*_CACHE_AWARE, "--cache-threshold", "0.6")),
    "smg": PeerVariant(PEERS["smg"], _SMG),
    "smg/unprotected": PeerVariant(PEERS["smg"], (*_SMG, _UNPROTECTED)),
    "smg/sticky": PeerVariant(PEERS["smg"], _SMG_STICKY, needs_session_id=True),
    "smg/sticky-unprotected": PeerVariant(PEERS["smg"], (*_SMG_STICKY, _UNPROTECTED), needs_session_id=True),
    "vllm-router": PeerVariant(
        PEERS["vllm-router"], ("--policy", "sticky_least_loaded"), needs_session_id=True
    ),
    "vllm-router/programs": PeerVariant(
        PEERS["vllm-router"],
        ("--policy", "least_load", "--enable-program-scheduling"),
        needs_session_id=True,
        needs_usage=True,
        build_engine_options=_build_program_scheduling_options,
    ),
}

# The variants that have a port for virtual time.
PEER_PORTS: dict[str, Callable[[], Policy]] = {
    **{name: BASELINE_POLICIES[name] for name in PEERS},
    "sglang-router/0.6": partial(SglangCacheAware, 0.6),
}
