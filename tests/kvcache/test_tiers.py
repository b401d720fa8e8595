"""TieredCache: what each tier holds, and where a model with window or Mamba layers resumes."""

from hypothesis import given
from hypothesis import strategies as st

from prefix_router.kvcache.approximate_index import ApproximateCacheIndex
from prefix_router.kvcache.checkpoints import StateCheckpoints
from prefix_router.kvcache.tiers import NO_MATCH, PrefixMatch, TieredCache
from prefix_router.protocol.block_hashes import BlockHashes

SIZE = 4096


def build_blocks(*parts):
    """A prompt with SIZE bytes for each part."""
    return BlockHashes(b"".join(str(part).encode().ljust(SIZE, b".") for part in parts))


class CacheHarness:
    def __init__(self, gpu_parts, cpu_parts=0, store=None, has_checkpoints=False):
        self.cache, self.now = TieredCache(gpu_parts * SIZE), 0.0
        self.cache.cpu = ApproximateCacheIndex(cpu_parts * SIZE) if cpu_parts else None
        self.cache.store = store
        self.cache.checkpoints = StateCheckpoints() if has_checkpoints else None

    def match(self, *parts):
        return self.cache.match(build_blocks(*parts))

    def allocate(self, *parts, output_bytes=0):
        self.now += 1
        return self.cache.allocate(build_blocks(*parts), self.match(*parts), output_bytes, self.now)

    def send(self, *parts, output_bytes=0):
        """Returns the number of parts that were predicted to hit."""
        hit_parts = self.match(*parts).hit_bytes / SIZE
        self.cache.release(self.allocate(*parts, output_bytes=output_bytes), None, self.now)
        return hit_parts


def test_prompt_falls_through_the_tiers():
    harness = CacheHarness(2, 4, ApproximateCacheIndex(6 * SIZE))
    matches = []
    for index in range(7):
        harness.send(index)
        matches.append(harness.match(0, "next turn"))
    in_gpu, in_cpu = PrefixMatch(SIZE, True, SIZE, SIZE), PrefixMatch(SIZE, True, SIZE, 0)
    in_store = PrefixMatch(SIZE, True, 0, 0)
    assert matches == [in_gpu, in_gpu, in_cpu, in_cpu, in_store, in_store, NO_MATCH]
    assert (in_gpu.loaded_bytes, in_cpu.loaded_bytes) == (0, SIZE)


def test_load_returns_a_prompt_to_the_gpu():
    harness = CacheHarness(2, 8)
    for part in "abc":
        harness.send(part)
    assert harness.send("a", "next turn") == 1
    assert harness.match("a", "next turn").gpu_bytes == 2 * SIZE


def test_output_occupies_only_the_gpu():
    harness = CacheHarness(4, 8)
    harness.send("a", output_bytes=SIZE)
    assert (harness.cache.gpu.idle_bytes, harness.cache.cpu.idle_bytes) == (2 * SIZE, SIZE)


def test_replicas_share_one_store():
    store = ApproximateCacheIndex(100 * SIZE)
    first, second = CacheHarness(2, store=store), CacheHarness(2, store=store)
    first.send("a")
    assert second.match("a", "next turn") == PrefixMatch(SIZE, True, 0, 0)
    assert second.cache.match_previous_turn(build_blocks("a", "next turn"), SIZE) is None


def test_previous_turn_is_found_in_the_cpu_tier():
    harness = CacheHarness(1, 3)
    blocks = build_blocks("a", "next turn")
    harness.send("a")
    assert harness.cache.match_previous_turn(blocks, SIZE).loaded_bytes == 0
    harness.send("b")
    assert harness.cache.match_previous_turn(blocks, SIZE).loaded_bytes == SIZE
    harness.send("c", "d", "e")
    assert harness.cache.match_previous_turn(blocks, SIZE) is None


def test_revert_restores_every_tier():
    harness = CacheHarness(2, 3)
    for part in "abc":
        harness.send(part)
    before = [harness.match(part) for part in "abcd"]
    allocation = harness.allocate("d", "e")
    assert harness.match("a") == NO_MATCH
    harness.cache.revert(allocation, harness.now)
    harness.cache.release(allocation, 0, harness.now)
    assert [harness.match(part) for part in "abcd"] == before


def test_remote_prompt_enters_every_tier():
    harness, blocks = CacheHarness(1, 4), build_blocks("a")
    harness.cache.insert_remote(blocks.hashes, blocks.size, 0, 0.0)
    harness.send("b")
    assert harness.match("a") == PrefixMatch(SIZE, True, SIZE, 0)


def test_prompt_that_skips_the_lookup_is_cached_but_never_matches():
    cache = CacheHarness(4).cache
    blocks = BlockHashes(build_blocks("a").text, skips_cache_lookup=True)
    for _ in range(2):
        cache.release(cache.allocate(blocks, cache.match(blocks), 0, 1.0), None, 1.0)
    assert (cache.match(blocks), cache.match_previous_turn(blocks, SIZE)) == (NO_MATCH, None)
    assert cache.match(build_blocks("a")).cached_bytes == cache.gpu.idle_bytes == SIZE


def test_shared_prefix_misses_twice_with_checkpoints():
    harness = CacheHarness(100, has_checkpoints=True)
    harness.send("system", 0)
    assert harness.match("system", 1) == PrefixMatch(SIZE, False, SIZE, SIZE, stateless_bytes=SIZE)
    assert [harness.send("system", user) for user in (1, 2, 3)] == [0, 1, 1]
    assert harness.send("system", 0, "next turn") == 2


def test_prompt_with_an_evicted_tail_falls_back_to_a_junction():
    harness = CacheHarness(6, has_checkpoints=True)
    for parts in ("system", 0), ("system", "a", "b", "c"), ("system", 1, 2, 3):
        harness.send(*parts)
    match = harness.match("system", "a", "b", "c", "next turn")
    assert (match.cached_bytes, match.hit_bytes) == (3 * SIZE, SIZE)


def test_unused_junction_expires_while_its_blocks_stay_cached():
    harness = CacheHarness(5, has_checkpoints=True)
    harness.send("system", 0)
    harness.send("system", 1)
    for index in range(4):
        harness.send(f"unrelated {index}")
        harness.send("system", 1)
    assert harness.match("system", 2).stateless_bytes == SIZE


def test_remote_prompts_leave_checkpoints():
    harness = CacheHarness(100, has_checkpoints=True)
    for blocks in build_blocks("system", 0), build_blocks("system", 1):
        harness.cache.insert_remote(blocks.hashes, blocks.size, 0, 1.0)
    assert harness.send("system", 2) == 1


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=4), max_size=30), st.booleans())
def test_matches_are_ordered_and_tiers_stay_within_capacity(prompts, has_checkpoints):
    harness = CacheHarness(4, 7, ApproximateCacheIndex(12 * SIZE), has_checkpoints)
    for parts in prompts:
        match = harness.match(*parts)
        assert 0 <= match.gpu_bytes <= match.local_bytes <= match.cached_bytes <= len(parts) * SIZE
        assert 0 <= match.loaded_bytes <= match.hit_bytes <= match.cached_bytes
        harness.send(*parts)
        assert harness.match(*parts).hit_bytes == len(parts) * SIZE
        for tier in harness.cache.gpu, harness.cache.cpu, harness.cache.store:
            assert tier.active_bytes == 0 <= tier.free_bytes
