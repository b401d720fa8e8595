"""Owns one worker's statistics, updates them periodically, and takes snapshots of them."""

import asyncio
import logging
import time
from collections import deque
from typing import Any

from prefix_router.cluster.cluster import Cluster
from prefix_router.cluster.events import ClusterChanged
from prefix_router.cluster.health import State
from prefix_router.cluster.kv_events.status import KvEventState, KvEventStatusChanged
from prefix_router.cluster.replication_status import ReplicationStatus
from prefix_router.config.reloader import Reloader
from prefix_router.observability.counters import copy_counters
from prefix_router.observability.engine_counters import EngineCounterTracker
from prefix_router.observability.prefix_divergence.detector import DivergenceDetector
from prefix_router.observability.request_log import RequestLog
from prefix_router.observability.request_stats import RequestStats
from prefix_router.observability.snapshot import ReplicaSnapshot, WorkerCounters, WorkerSnapshot
from prefix_router.observability.time_series import TimeSeries
from prefix_router.protocol.engine_metrics import EngineMetrics
from prefix_router.scheduling.events import EventBus
from prefix_router.scheduling.replica import Replica
from prefix_router.scheduling.scheduler import Scheduler

UPDATE_INTERVAL_S = 0.5
WINDOW_S = 300
CHECKPOINT_INTERVAL_S = 15
MAX_REMOVED_NAMES = 512

log = logging.getLogger(__name__)


class Observer:
    def __init__(
        self,
        cluster: Cluster,
        scheduler: Scheduler,
        events: EventBus,
        replication: ReplicationStatus | None,
        reloader: Reloader | None,
        worker_index: int,
    ) -> None:
        self.cluster = cluster
        self.worker_index = worker_index
        self.time_series = TimeSeries()
        self._scheduler = scheduler
        self._replication = replication
        self._reloader = reloader
        self._detector = DivergenceDetector()
        self._stats = RequestStats(scheduler.registry, self._detector, events)
        self._request_log = RequestLog()
        self._engine_tracker = EngineCounterTracker()
        self._prices = cluster.config.prices
        self._counters = WorkerCounters(self._stats.traffic, self._engine_tracker.counters)
        self._started_at = time.monotonic()
        # The oldest checkpoint is the baseline of the sliding window.
        self._checkpoints = deque(
            [(self._started_at, copy_counters(self._counters))], maxlen=WINDOW_S // CHECKPOINT_INTERVAL_S + 1
        )
        # Each replica with the name of its config entry. A removed one stays until its last request ends.
        self._replicas: dict[str, tuple[str, Replica]] = {}
        self._removed_names: deque[str] = deque(maxlen=MAX_REMOVED_NAMES)
        self._kv_event_states: dict[str, KvEventState] = {}  # Only those that are not OFF.
        events.subscribe(KvEventStatusChanged, self._on_kv_event_status)
        events.subscribe(ClusterChanged, lambda event: self._sync_with_cluster())
        self._sync_with_cluster()
        self._engine_tracker.update_counters(cluster.endpoints)

    async def run(self) -> None:
        try:
            while True:
                await self._update_statistics()
                now, counters = time.monotonic(), self._counters
                self.time_series.record_counters(time.time(), counters.traffic, counters.engines.total)
                if now > self._checkpoints[-1][0] + CHECKPOINT_INTERVAL_S:
                    self._checkpoints.append((now, copy_counters(counters)))
                await asyncio.sleep(UPDATE_INTERVAL_S)
        finally:
            self._request_log.close()

    async def take_snapshot(self) -> WorkerSnapshot:
        """The result shares the live counters, so encode it before the next `await`."""
        await self._update_statistics()
        now = time.monotonic()
        window_start, baseline = self._checkpoints[0]
        latency = self._scheduler.registry.fleet_latency
        return WorkerSnapshot(
            worker_index=self.worker_index,
            uptime_s=now - self._started_at,
            window_s=now - window_start,
            current=self._counters,
            baseline=baseline,
            replicas={name: self._snapshot_replica(name, *entry) for name, entry in self._replicas.items()},
            removed_names=list(self._removed_names),
            queue_length=self._scheduler.queue_length,
            divergences=self._detector.list_reports(),
            redis_error=self._replication.error if self._replication else None,
            redis_peer_count=self._replication.peer_count if self._replication else 0,
            config_error=self._reloader.error if self._reloader else None,
            dropped_log_lines=self._request_log.dropped_lines,
            infeasible_slos=self._stats.slo_tracker.list_reports(now),
            cost_model_error=round(latency.mean_log_error, 4) if latency.sample_count > 1 else None,
        )

    def find_decision(self, request_id: str) -> dict[str, Any] | None:
        """The body of /decisions for the latest finished request with this ID."""
        self._stats.flush()
        for record in reversed(self._stats.records):
            if record.request_id == request_id:
                return record.to_dict() | {"worker": self.worker_index, "scores": record.rank_costs()}
        return None

    def _on_kv_event_status(self, event: KvEventStatusChanged) -> None:
        if event.status.state is KvEventState.OFF:
            self._kv_event_states.pop(event.replica, None)
        else:
            self._kv_event_states[event.replica] = event.status.state

    async def _update_statistics(self) -> None:
        try:
            while self._detector.process_next_sample(time.monotonic()):  # noqa: ASYNC110
                await asyncio.sleep(0)
        except Exception:  # Prompts are untrusted input, and a failed analysis must not stop the worker.
            log.exception("Prefix divergence analysis failed for a sampled prompt")
        self._sync_with_cluster()
        self._engine_tracker.update_counters(self.cluster.endpoints)

    def _sync_with_cluster(self) -> None:
        self._stats.flush()  # First, or a removed replica's last requests would recreate its counters.
        self._update_savings()
        self._stats.request_log = self._request_log if self.cluster.config.log_requests else None
        replicas = self._scheduler.registry.replicas
        configured = {
            name: (endpoint.config.listed_as, replicas[name])
            for name, endpoint in self.cluster.endpoints.items()
            if name in replicas
        }
        removed = {name: self._replicas[name] for name in self._replicas.keys() - configured.keys()}
        self._replicas = configured
        for name, (entry_name, replica) in removed.items():
            if replica.load.in_flight:
                self._replicas[name] = entry_name, replica
                continue
            self._removed_names += {name, entry_name}
            for counters in self._counters, *(counters for _, counters in self._checkpoints):
                counters.traffic.by_replica.pop(name, None)
                counters.engines.by_replica.pop(name, None)

    def _update_savings(self) -> None:
        """Prices the tokens cached since the last call, and only then applies reloaded prices."""
        traffic = self._stats.traffic
        if self._prices and (cached_tokens := traffic.tokens.cached_tokens) > traffic.priced_tokens:
            traffic.saved_money += self._prices.compute_savings(cached_tokens - traffic.priced_tokens)
            traffic.priced_tokens = cached_tokens
        self._prices = self.cluster.config.prices

    def _snapshot_replica(self, name: str, entry_name: str, replica: Replica) -> ReplicaSnapshot:
        endpoint = self.cluster.endpoints.get(name)
        if endpoint is None:
            return ReplicaSnapshot(entry_name, "removed", replica.load.in_flight, is_draining=True)
        health = endpoint.health
        return ReplicaSnapshot(
            entry_name,
            health.state,
            replica.load.in_flight,
            is_draining=endpoint.config.drain,
            error=health.cause,
            weight=endpoint.config.weight,
            remote_in_flight=replica.load.remote.in_flight,
            metrics=EngineMetrics() if health.state is State.DOWN else endpoint.metrics,
            isolation=dict(self.cluster.isolation.get_verdicts(endpoint)),
            bypass_share=replica.bypass_detector.share if replica.bypass_detector.is_bypassed else 0.0,
            tiers=replica.cache_sizer.describe_tiers(replica.cache, replica.token_estimator.bytes_per_token),
            kv_events=self._kv_event_states.get(name, KvEventState.OFF),
        )
