"""Decides which tiers a replica's cache has, and the size of each.

A size comes from the configuration, else from the engine's metrics, else from observed hits and misses. Only
the largest local tier is learned, since an eviction from a smaller one causes a load and not a miss.

A model with window or Mamba layers stores their state with each prompt, so its sizes depend on the traffic.
The learned size of its CPU tier then gives the GPU's too, in the ratio of their blocks.
"""

import msgspec

from prefix_router.kvcache.approximate_index import ApproximateCacheIndex
from prefix_router.kvcache.capacity import MIN_SAMPLES, CapacityEstimator
from prefix_router.kvcache.checkpoints import StateCheckpoints
from prefix_router.kvcache.tiers import PrefixMatch, TieredCache
from prefix_router.protocol.engine_metrics import EngineMetrics

STORE_CAPACITY_BYTES = 64 << 20  # About 16 million tokens. A store never evicts; this bounds its index.
UNREPORTED_CPU_RATIO = 2  # Times the GPU cache: the first estimate of a CPU tier of unreported size.
MIN_UNEXPLAINED_SHARE = 0.05  # Of the GPU cache. So many loaded tokens beyond the predicted are evidence.
LOAD_TOLERANCE = 1.25  # For error in converting the predicted loads from bytes to tokens.
MIN_HIT_SHARE = 0.75  # An expected hit is a miss if less than this share of it was cached.
MAX_STATELESS_HITS = 6  # Net of misses. So many hits with no checkpoint show that the replica needs none.
STATELESS_HIT_DECAY = 0.9999  # For each scrape, so that checkpoints are tried again after about 900.


class TierSize(msgspec.Struct, gc=False):
    """The encoded field names are part of /status."""

    tokens: int | None  # None for a store, which has no limit.
    kind: str  # "configured", "reported" or "estimated". For a store, "shared" or "private".


class CacheSizer:
    def __init__(self, fleet_capacity: CapacityEstimator, shared_store: ApproximateCacheIndex) -> None:
        self.gpu_estimator = CapacityEstimator(fleet_capacity)
        self.configured_gpu_tokens = self.configured_cpu_tokens = 0
        self._cpu_estimator: CapacityEstimator | None = None
        self._shared_store = shared_store
        self._has_store = False
        self._net_store_misses = 0
        self._predicted_load_bytes = 0  # Since the last scrape.
        self._unexplained_tokens = 0.0
        self._has_sparse_state = False
        self._net_stateless_hits = 0.0
        self._gpu_to_cpu_ratio: float | None = None  # Of their blocks. Only for a hybrid model.

    def get_estimator(self, cache: TieredCache) -> CapacityEstimator:
        """The one for `cache.largest_local_tier`."""
        is_cpu_largest = cache.largest_local_tier is cache.cpu
        return self._cpu_estimator if self._cpu_estimator and is_cpu_largest else self.gpu_estimator

    def record_predicted_load(self, loaded_bytes: int) -> None:
        self._predicted_load_bytes += loaded_bytes

    def record_hit(
        self,
        cache: TieredCache,
        match: PrefixMatch,
        stack_distance: int,
        size: int,
        hit_bytes: int | None,
        output_bytes: int,
    ) -> None:
        """Compares `match` with `hit_bytes`, the part of a prompt of `size` bytes that hit, if it is known.

        `stack_distance` is 0 unless it was sampled. `output_bytes` is the size of a typical output.
        """
        estimator = self.get_estimator(cache)
        if not stack_distance:
            estimator.record_unsampled_request()
        if hit_bytes is None:
            return
        if hit_bytes - match.cached_bytes > size / 2 + output_bytes:
            self.record_unexpected_hit(cache)
        elif match.stateless_bytes:
            if match.stateless_bytes > size / 2:
                change = 1 if hit_bytes >= MIN_HIT_SHARE * match.cached_bytes else -1
                self._net_stateless_hits = max(-MAX_STATELESS_HITS, self._net_stateless_hits + change)
        elif stack_distance:
            estimator.record_sample(stack_distance, hit_bytes < MIN_HIT_SHARE * match.local_bytes)
        elif match.local_bytes < match.cached_bytes / 2:
            self.record_store_sample(hit_bytes < MIN_HIT_SHARE * match.cached_bytes)

    def record_store_sample(self, is_miss: bool) -> None:
        """A store is taken to be shared until prompts that the fleet's store should have keep missing."""
        change = 1 if is_miss else -1
        self._net_store_misses = max(-MIN_SAMPLES, min(2 * MIN_SAMPLES, self._net_store_misses + change))

    def record_metrics(
        self, cache: TieredCache, previous: EngineMetrics, metrics: EngineMetrics, bytes_per_token: float
    ) -> None:
        gpu, cpu_tokens = self.gpu_estimator, self.configured_cpu_tokens or metrics.cpu_cache_tokens or 0
        gpu.reported_tokens = self.configured_gpu_tokens or metrics.cache_tokens or gpu.reported_tokens
        is_hybrid = bool(metrics.hybrid_gpu_blocks)
        gpu.is_report_exact = bool(self.configured_gpu_tokens) or not is_hybrid
        self._has_sparse_state = bool(metrics.has_sparse_state)
        self._net_stateless_hits *= STATELESS_HIT_DECAY
        self._gpu_to_cpu_ratio = None
        if metrics.hybrid_gpu_blocks and metrics.cpu_blocks and not self.configured_gpu_tokens:
            self._gpu_to_cpu_ratio = metrics.hybrid_gpu_blocks / metrics.cpu_blocks
        self._has_store = bool(metrics.has_storage_tier or metrics.storage_hit_tokens)
        if not (cpu_tokens or metrics.cpu_hit_tokens):
            self._cpu_estimator = None
            return
        if self._cpu_estimator is None:
            self._cpu_estimator = CapacityEstimator(None, UNREPORTED_CPU_RATIO * cache.gpu.capacity_bytes)
        self._cpu_estimator.reported_tokens = cpu_tokens
        self._cpu_estimator.is_report_exact = bool(self.configured_cpu_tokens) or not is_hybrid
        predicted_tokens, self._predicted_load_bytes = self._predicted_load_bytes / bytes_per_token, 0
        if cpu_tokens or previous.external_hit_tokens is None:
            return
        # A load is predicted at dispatch and counted at admission, so a deficit is carried over.
        threshold = MIN_UNEXPLAINED_SHARE * cache.gpu.capacity_bytes / bytes_per_token
        loaded_tokens = max(0, metrics.cpu_hit_tokens - previous.cpu_hit_tokens)
        excess = self._unexplained_tokens + loaded_tokens - LOAD_TOLERANCE * predicted_tokens
        self._unexplained_tokens = max(-4 * threshold, excess)
        if self._unexplained_tokens > threshold:
            self._unexplained_tokens = 0.0
            self.record_unexpected_hit(cache)

    def record_unexpected_hit(self, cache: TieredCache) -> None:
        """The replica had much more cached than its index did."""
        tier = cache.largest_local_tier
        if self._has_store:
            self.record_store_sample(is_miss=False)
        elif tier.free_bytes < MIN_UNEXPLAINED_SHARE * tier.capacity_bytes:  # Else the index evicted nothing.
            self.get_estimator(cache).record_spare_capacity()

    def resize_tiers(self, cache: TieredCache, bytes_per_token: float) -> None:
        cache.gpu.capacity_bytes = self.gpu_estimator.estimate_bytes(bytes_per_token)
        if self._cpu_estimator:
            cache.cpu = cache.cpu or ApproximateCacheIndex(0)
            cache.cpu.capacity_bytes = self._cpu_estimator.estimate_bytes(bytes_per_token)
            if (ratio := self._gpu_to_cpu_ratio) and ratio < 1:
                cache.gpu.capacity_bytes = int(ratio * cache.cpu.capacity_bytes)
            elif ratio:
                cache.cpu.capacity_bytes = int(cache.gpu.capacity_bytes / ratio)
        else:
            cache.cpu = None
        needs_checkpoints = self._has_sparse_state and round(self._net_stateless_hits) < MAX_STATELESS_HITS
        cache.checkpoints = (cache.checkpoints or StateCheckpoints()) if needs_checkpoints else None
        if not self._has_store:
            cache.store = None
        elif self._net_store_misses < MIN_SAMPLES:
            cache.store = self._shared_store
        elif cache.store in (None, self._shared_store):
            cache.store = ApproximateCacheIndex(STORE_CAPACITY_BYTES)

    def describe_tiers(self, cache: TieredCache, bytes_per_token: float) -> dict[str, TierSize]:
        """By tier name, for the tiers that the replica has."""

        def describe(tier: ApproximateCacheIndex, estimator: CapacityEstimator, configured: int) -> TierSize:
            if configured:
                return TierSize(configured, "configured")
            if estimator.reported_tokens and estimator.is_report_exact:
                return TierSize(estimator.reported_tokens, "reported")
            return TierSize(round(tier.capacity_bytes / bytes_per_token), "estimated")

        tiers = {"gpu": describe(cache.gpu, self.gpu_estimator, self.configured_gpu_tokens)}
        if cache.cpu and self._cpu_estimator:
            tiers["cpu"] = describe(cache.cpu, self._cpu_estimator, self.configured_cpu_tokens)
        if cache.store:
            tiers["store"] = TierSize(None, "shared" if cache.store is self._shared_store else "private")
        return tiers

    def reset_reports(self) -> None:
        """The engine restarted, perhaps with other settings."""
        self.gpu_estimator.reported_tokens = self.configured_gpu_tokens
        self._cpu_estimator = None
