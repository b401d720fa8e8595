"""The set of replicas. The cluster writes their state through it, and Redis the other routers' load."""

from collections.abc import Container, Iterable, Mapping, Sequence

from prefix_router.kvcache.approximate_index import ApproximateCacheIndex
from prefix_router.kvcache.capacity import CapacityEstimator
from prefix_router.kvcache.sizing import STORE_CAPACITY_BYTES, CacheSizer
from prefix_router.kvcache.tiers import ExactIndex
from prefix_router.protocol.engine_metrics import EngineMetrics
from prefix_router.protocol.lru_cache import LruCache
from prefix_router.scheduling.events import EventBus, RemoteLoadChanged, ReplicasChanged
from prefix_router.scheduling.feedback import record_metrics
from prefix_router.scheduling.latency_model import LatencyModel
from prefix_router.scheduling.placement import LoadSnapshot
from prefix_router.scheduling.replica import Replica

MAX_CACHED_POOLS = 1024
UNUSED_AFTER_S = 60.0
MAX_OUTPUT_RATIO = 1.5  # Of an unused replica's output estimate to that of the replica used last.

type RouterLoad = Mapping[str, LoadSnapshot]  # One router's, by replica name.


class ReplicaRegistry:
    def __init__(self, events: EventBus) -> None:
        self.replicas: Mapping[str, Replica] = {}
        self.weights: Mapping[str, float] = {}  # As configured.
        self.has_mixed_contexts = False  # Some model's replicas differ in context length.
        self._events = events
        self.fleet_latency = LatencyModel()
        self._fleet_capacity = CapacityEstimator()
        self._shared_store = ApproximateCacheIndex(STORE_CAPACITY_BYTES)
        self._pools: LruCache[int, list[Replica]] = LruCache(MAX_CACHED_POOLS)

    def get_pool(self, model: str | None, isolated_route: str | None) -> Sequence[Replica]:
        """The schedulable replicas that serve `model` and, if it is given, honor cache_salt on the route."""
        key = hash((model, isolated_route))  # A client's model name may be of any length.
        pool = self._pools.get(key)
        if pool is None:
            pool = [r for r in self.replicas.values() if r.is_schedulable and r.serves_model(model)]
            pool = [r for r in pool if isolated_route is None or isolated_route in r.isolated_routes]
            self._pools.put(key, pool)
        return pool

    def set_replicas(self, weights: Mapping[str, float], unhealthy: Container[str] = ()) -> None:
        """Replicas that remain keep their state. Attempts on a removed one finish as usual."""
        self.weights = dict(weights)
        self.replicas = {
            name: self.replicas.get(name) or self._create_replica(name) for name in sorted(weights)
        }
        total_weight = sum(weights.values())
        for name, replica in self.replicas.items():
            replica.weight = weights[name] * len(weights) / total_weight
            replica.is_healthy &= name not in unhealthy
        self._publish_change()

    def set_state(self, name: str, *, is_healthy: bool, is_draining: bool) -> None:
        replica = self.replicas[name]
        if (is_healthy, is_draining) != (replica.is_healthy, replica.is_draining):
            replica.is_healthy, replica.is_draining = is_healthy, is_draining
            self._publish_change()

    def set_models(self, name: str, models: frozenset[str] | None, context_tokens: int | None = None) -> None:
        replica = self.replicas[name]
        if (models, context_tokens) != (replica.models, replica.context_tokens):
            replica.models, replica.context_tokens = models, context_tokens
            self._publish_change()

    def set_isolated_routes(self, name: str, routes: frozenset[str]) -> None:
        replica = self.replicas.get(name)
        if replica and routes != replica.isolated_routes:
            replica.isolated_routes = routes
            self._publish_change()

    def set_metrics(self, name: str, metrics: EngineMetrics, now: float) -> None:
        """After a failed scrape, pass the previous object again: estimates decay with each call."""
        replica = self.replicas[name]
        previous, replica.metrics = replica.metrics, metrics
        record_metrics(replica, previous, now)
        if now - replica.load.last_reserved_at > UNUSED_AFTER_S:
            # An output estimate that is far too high would repel the requests that could correct it.
            peers = [r for r in self.replicas.values() if r.models == replica.models]
            latest = max(peers, key=lambda r: r.load.last_reserved_at).token_estimator
            if latest is not replica.token_estimator:
                replica.token_estimator.limit_output_estimate(MAX_OUTPUT_RATIO * latest.mean_output_tokens)

    def set_cache_sizes(self, name: str, gpu_tokens: int, cpu_tokens: int) -> None:
        """The configured sizes, which override the engine's. 0 means that none is configured."""
        replica = self.replicas[name]
        sizer, bytes_per_token = replica.cache_sizer, replica.token_estimator.bytes_per_token
        if (gpu_tokens, cpu_tokens) != (sizer.configured_gpu_tokens, sizer.configured_cpu_tokens):
            sizer.configured_gpu_tokens, sizer.configured_cpu_tokens = gpu_tokens, cpu_tokens
            sizer.reset_reports()
            sizer.record_metrics(replica.cache, replica.metrics, replica.metrics, bytes_per_token)
            sizer.resize_tiers(replica.cache, bytes_per_token)

    def set_exact_index(self, name: str, index: ExactIndex | None) -> None:
        """None leaves the replica with its approximate indexes alone."""
        self.replicas[name].cache.exact_index = index

    def reset_cache(self, name: str) -> None:
        """The replica restarted, so its cache is empty."""
        self.replicas[name].reset_cache()

    def snapshot_load(self, now: float) -> dict[str, LoadSnapshot]:
        """This router's load, for the other routers."""
        return {
            name: _snapshot_replica(replica, now)
            for name, replica in self.replicas.items()
            if replica.load.in_flight
        }

    def set_remote_prompts(self, router_id: bytes, load: RouterLoad, now: float) -> None:
        """Replaces one router's prompts in flight. Call it before applying those prompts' placements."""
        for name, replica in self.replicas.items():
            replica.cache.gpu.set_remote_prompts(
                router_id, load[name].last_hashes if name in load else (), now
            )

    def set_remote_loads(self, loads: Iterable[RouterLoad], now: float) -> None:
        """Replaces the load of all the other routers."""
        totals = {name: LoadSnapshot() for name in self.replicas}
        for load in loads:
            for name in load.keys() & totals.keys():
                totals[name].add(snapshot := load[name])
                replica = self.replicas[name]
                has_unknown_prompt_size = snapshot.in_flight > len(snapshot.last_hashes)
                replica.bypass_detector.record_remote_load(snapshot.in_flight, has_unknown_prompt_size)
                if has_unknown_prompt_size:
                    replica.token_estimator.skip_counter_sample()
        for name, replica in self.replicas.items():
            total = totals[name]
            request_count = replica.load.in_flight + total.in_flight
            mean_bytes = replica.cache.gpu.sum_active_prompt_bytes() // max(1, request_count)
            prefill_s = total.prefill_backlog * replica.cost_model.predict_prefill_s(1, 0)
            replica.load.set_remote(total, prefill_s, total.in_flight * mean_bytes, now)
            if totals[name].in_flight:
                replica.bypass_detector.record_concurrency(replica.load.routed_sequences)
        self._events.publish(RemoteLoadChanged())

    def _create_replica(self, name: str) -> Replica:
        return Replica(name, self.fleet_latency, CacheSizer(self._fleet_capacity, self._shared_store))

    def _publish_change(self) -> None:
        self._pools.clear()
        variants = {(replica.models, replica.context_tokens) for replica in self.replicas.values()}
        self.has_mixed_contexts = len(variants) > len({models for models, _ in variants})
        self._events.publish(ReplicasChanged())


def _snapshot_replica(replica: Replica, now: float) -> LoadSnapshot:
    load, last_hashes = replica.load, replica.cache.gpu.list_local_last_hashes()
    repeat_count = len(last_hashes) - len(set(last_hashes))
    return LoadSnapshot(
        load.in_flight,
        repeat_count * replica.token_estimator.mean_output_bytes,
        load.get_local_prefill_s(now) / replica.cost_model.predict_prefill_s(1, 0),
        last_hashes=last_hashes,
    )
