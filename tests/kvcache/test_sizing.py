"""CacheSizer, against an engine whose real cache is another TieredCache."""

from random import Random

import pytest
from msgspec.structs import replace

from prefix_router.kvcache.approximate_index import ApproximateCacheIndex
from prefix_router.kvcache.capacity import CapacityEstimator
from prefix_router.kvcache.sizing import STORE_CAPACITY_BYTES, CacheSizer, TierSize
from prefix_router.protocol.engine_metrics import EngineMetrics
from tests.kvcache.test_tiers import SIZE, CacheHarness, build_blocks

BYTES_PER_TOKEN = 4
PART_TOKENS = SIZE // BYTES_PER_TOKEN
GPU_PARTS = 40
GPU_METRICS = EngineMetrics(cache_tokens=GPU_PARTS * PART_TOKENS, external_hit_tokens=0)
HYBRID_METRICS = replace(GPU_METRICS, hybrid_gpu_blocks=1000, has_sparse_state=True)


class SizerHarness:
    """`router` predicts what `engine` has cached."""

    def __init__(self, metrics, engine=None, shared_store=None, gpu_tokens=0, cpu_tokens=0):
        self.metrics, self.engine, self.router = metrics, engine, CacheHarness(1)
        self.cache = self.router.cache
        self.sizer = CacheSizer(
            CapacityEstimator(), shared_store or ApproximateCacheIndex(STORE_CAPACITY_BYTES)
        )
        self.sizer.configured_gpu_tokens, self.sizer.configured_cpu_tokens = gpu_tokens, cpu_tokens
        self.scrape(metrics)

    def scrape(self, metrics):
        previous, self.metrics = self.metrics, metrics
        self.sizer.record_metrics(self.cache, previous, metrics, BYTES_PER_TOKEN)
        self.sizer.resize_tiers(self.cache, BYTES_PER_TOKEN)
        self.cache.compact()

    def send(self, *parts, has_usage=True):
        blocks, match, actual = build_blocks(*parts), self.router.match(*parts), self.engine.match(*parts)
        distance = self.cache.largest_local_tier.get_stack_distance(blocks, match.local_bytes)
        self.sizer.record_predicted_load(match.local_bytes - match.gpu_bytes)
        self.router.send(*parts)
        self.engine.send(*parts)
        hit_bytes = actual.hit_bytes if has_usage else None
        self.sizer.record_hit(
            self.cache, match, distance if match.local_bytes else 0, blocks.size, hit_bytes, 0
        )
        loaded_tokens = self.metrics.external_hit_tokens + actual.loaded_bytes // BYTES_PER_TOKEN
        self.scrape(replace(self.metrics, external_hit_tokens=loaded_tokens))

    def send_repeated_prompts(self, prompt_count, has_usage=True):
        """Returns the median size in parts of the largest local tier, over the last 500 requests."""
        rng, sizes = Random(0), []
        for _ in range(2000):
            self.send(rng.randrange(prompt_count), has_usage=has_usage)
            sizes.append(self.cache.largest_local_tier.capacity_bytes / SIZE)
        return sorted(sizes[-500:])[250]

    def describe_tiers(self):
        return self.sizer.describe_tiers(self.cache, BYTES_PER_TOKEN)


def test_reported_sizes_are_used():
    harness = SizerHarness(replace(GPU_METRICS, cpu_cache_tokens=100 * PART_TOKENS))
    assert (harness.cache.gpu.capacity_bytes, harness.cache.cpu.capacity_bytes) == (40 * SIZE, 100 * SIZE)
    assert harness.describe_tiers()["cpu"] == TierSize(100 * PART_TOKENS, "reported")
    harness.scrape(GPU_METRICS)
    assert harness.cache.cpu is None and harness.describe_tiers().keys() == {"gpu"}


@pytest.mark.parametrize("metrics", [GPU_METRICS, HYBRID_METRICS], ids=["full attention", "hybrid"])
def test_configured_sizes_override_the_reported_ones(metrics):
    metrics = replace(metrics, cpu_cache_tokens=500 * PART_TOKENS, cpu_blocks=9000)
    harness = SizerHarness(metrics, CacheHarness(40, 500), gpu_tokens=10_000, cpu_tokens=50_000)
    harness.send_repeated_prompts(200)
    assert (harness.cache.gpu.capacity_bytes, harness.cache.cpu.capacity_bytes) == (40_000, 200_000)
    assert harness.describe_tiers()["gpu"] == TierSize(10_000, "configured")


@pytest.mark.parametrize("cpu_parts", [55, 250], ids=["downward", "upward"])
def test_cpu_tier_of_unreported_size_is_learned(cpu_parts):
    harness = SizerHarness(GPU_METRICS, CacheHarness(GPU_PARTS, cpu_parts))
    assert harness.cache.cpu is None
    assert harness.send_repeated_prompts(2 * cpu_parts) == pytest.approx(cpu_parts, rel=0.1)
    assert harness.describe_tiers()["cpu"].kind == "estimated"


def test_counters_alone_raise_a_cpu_tier_of_unreported_size():
    harness = SizerHarness(GPU_METRICS, CacheHarness(GPU_PARTS, 250))
    assert harness.send_repeated_prompts(500, has_usage=False) == pytest.approx(250, rel=0.3)


@pytest.mark.parametrize("gpu_parts", [15, 120], ids=["below the report", "above it"])
def test_size_of_a_hybrid_model_is_learned(gpu_parts):
    harness = SizerHarness(HYBRID_METRICS, CacheHarness(gpu_parts, has_checkpoints=True))
    assert harness.send_repeated_prompts(2 * gpu_parts) == pytest.approx(gpu_parts, rel=0.1)
    assert harness.describe_tiers()["gpu"].kind == "estimated"


def test_gpu_size_of_a_hybrid_model_follows_its_cpu_tier():
    metrics = replace(HYBRID_METRICS, cpu_cache_tokens=300 * PART_TOKENS, cpu_blocks=4000)
    harness = SizerHarness(metrics, CacheHarness(25, 100, has_checkpoints=True))
    assert harness.send_repeated_prompts(200) == pytest.approx(100, rel=0.1)
    assert harness.cache.gpu.capacity_bytes == harness.cache.cpu.capacity_bytes // 4


@pytest.mark.parametrize("engine_needs_checkpoints", [True, False])
def test_checkpoints_are_dropped_if_prompts_hit_without_them(engine_needs_checkpoints):
    harness = SizerHarness(HYBRID_METRICS, CacheHarness(GPU_PARTS, has_checkpoints=engine_needs_checkpoints))
    for document in range(10):
        for question in range(3):
            harness.send(document, document, document, f"question {question}")
    assert (harness.cache.checkpoints is not None) == engine_needs_checkpoints


@pytest.mark.parametrize("is_shared", [True, False])
def test_store_is_shared_until_other_replicas_prompts_keep_missing(is_shared):
    fleet_store, real_store = (ApproximateCacheIndex(STORE_CAPACITY_BYTES) for _ in range(2))
    other_store = real_store if is_shared else ApproximateCacheIndex(STORE_CAPACITY_BYTES)
    first, second = (
        SizerHarness(
            replace(GPU_METRICS, has_storage_tier=True), CacheHarness(GPU_PARTS, store=store), fleet_store
        )
        for store in (real_store, other_store)
    )
    for prompt in range(10):
        first.send(prompt)
        second.send(prompt)
    first.send("last")
    assert second.router.match("last").cached_bytes == (SIZE if is_shared else 0)
    assert second.describe_tiers()["store"] == TierSize(None, "shared" if is_shared else "private")
