"""One worker's state, as it is sent to the worker that handles an admin request."""

import msgspec

from prefix_router.cluster.kv_events.status import KvEventState
from prefix_router.cluster.salt_probe import IsolationVerdict
from prefix_router.kvcache.sizing import TierSize
from prefix_router.observability.counters import FleetEngineCounters, TrafficCounters
from prefix_router.observability.prefix_divergence.detector import DivergenceReport
from prefix_router.observability.slo_tracker import InfeasibleSloReport
from prefix_router.protocol.engine_metrics import EngineMetrics


class ReplicaSnapshot(msgspec.Struct, gc=False):
    entry_name: str  # Of its entry in the config file.
    state: str
    in_flight: int  # From this worker.
    is_draining: bool
    error: str = ""  # Why `state` is not "up".
    weight: float = 0.0
    remote_in_flight: int = 0  # From the other workers and routers on the same Redis.
    metrics: EngineMetrics = msgspec.field(default_factory=EngineMetrics)
    isolation: dict[str, IsolationVerdict] = {}  # By route, if tenants are configured.
    bypass_share: float = 0.0  # Zero unless it is high enough for a finding.
    tiers: dict[str, TierSize] = {}
    kv_events: KvEventState = KvEventState.OFF


class WorkerCounters(msgspec.Struct, gc=False):
    traffic: TrafficCounters
    engines: FleetEngineCounters


class WorkerSnapshot(msgspec.Struct, gc=False):
    worker_index: int
    uptime_s: float
    window_s: float
    current: WorkerCounters
    baseline: WorkerCounters  # As of `window_s` ago.
    replicas: dict[str, ReplicaSnapshot]
    removed_names: list[str]  # Of recently removed replicas and entries with no request in flight.
    queue_length: int
    divergences: list[DivergenceReport]
    redis_error: str | None
    redis_peer_count: int
    config_error: str | None
    dropped_log_lines: int
    infeasible_slos: list[InfeasibleSloReport] = []
    cost_model_error: float | None = None  # None until it has predicted a latency.
