import random

from hypothesis import given, settings
from hypothesis import strategies as st

from prefix_router.kvcache.approximate_index import MAX_IDLE_RANGES, ApproximateCacheIndex
from prefix_router.protocol.block_hashes import BlockHashes
from prefix_router.scheduling.placement import PlacementRecord
from tests.support.scheduler_harness import PART_BYTES, SchedulerHarness, generate_text

NO_MATCH = 0, False


def hash_parts(*parts, size=2048):
    return BlockHashes(generate_text(*parts, size=size))


def allocate_prompt(index, blocks, now, output_bytes=0):
    return index.allocate(blocks, index.match(blocks), output_bytes, now)


def cache_prompt(index, blocks, now=0.0):
    index.release(allocate_prompt(index, blocks, now), None, now)


def test_tail_of_the_least_recently_used_prompt_is_evicted_first():
    index = ApproximateCacheIndex(capacity_bytes=5 * 2048)
    for parts in "ab", "cd", "ab", "ef":
        cache_prompt(index, hash_parts(*parts))
    assert [index.match(hash_parts(*parts))[0] for parts in ("ab", "cd", "ef")] == [4096, 2048, 4096]


def test_shared_prefix_is_counted_once_and_survives_eviction_of_its_first_prompt():
    index = ApproximateCacheIndex(capacity_bytes=3 * 2048)
    for question in "abc":
        cache_prompt(index, hash_parts("system", question))
    assert index.idle_bytes == 3 * 2048
    assert [index.match(hash_parts("system", question))[0] for question in "abc"] == [2048, 4096, 4096]


def test_active_blocks_are_never_evicted():
    index = ApproximateCacheIndex(capacity_bytes=4 * 2048)
    active = hash_parts("system", "long")
    allocate_prompt(index, active, now=0.0)
    cache_prompt(index, hash_parts("system", "short"), now=1.0)
    for part in range(10):
        cache_prompt(index, hash_parts(part), now=2.0)
    assert index.match(active) == (4096, True)


def test_failed_request_retains_only_the_previously_cached_bytes():
    index = ApproximateCacheIndex(capacity_bytes=10**6)
    cache_prompt(index, hash_parts("a"))
    failed = hash_parts("a", "b")
    index.release(allocate_prompt(index, failed, now=1.0, output_bytes=500), 2048, 1.0)
    assert (index.match(failed)[0], index.idle_bytes) == (2048, 2048)


def test_idle_range_count_is_bounded():
    index = ApproximateCacheIndex(capacity_bytes=10**12)
    for number in range(MAX_IDLE_RANGES + 50):
        cache_prompt(index, BlockHashes(b"%064d" % number))
    assert index.idle_bytes == MAX_IDLE_RANGES * 64


def sum_range_bytes(block_ranges):
    return sum(block_range.end - block_range.start for block_range in block_ranges)


prompts = st.tuples(st.text("ab", min_size=1, max_size=5), st.integers(64, 3500))  # Its parts and its size.
releases = st.integers(0, 5)  # An index into the allocations.


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(prompts | releases, max_size=50))
def test_byte_counts_are_consistent_after_any_order_of_allocations_and_releases(operations):
    index, allocations, allocated_prompts = ApproximateCacheIndex(capacity_bytes=6000), [], []
    for now, operation in enumerate(operations):
        if isinstance(operation, tuple):
            parts, size = operation
            blocks = BlockHashes(generate_text(*parts, size=700)[:size])
            # Treating every match as a continuation also covers dropping a tail that is not in the index.
            allocations.append(index.allocate(blocks, (index.match(blocks)[0], True), 100, now))
            allocated_prompts.append(blocks)
            assert index.match(blocks) == (blocks.size, True)
        elif allocations:
            index.release(allocations.pop(operation % len(allocations)), None, now)
        assert index.idle_bytes == sum_range_bytes(index._idle)
        assert index.active_bytes == sum_range_bytes(allocations)
        assert not index.idle_bytes or index.active_bytes + index.idle_bytes <= 6000
        owners = index._owners
        index.compact()
        assert index._owners is owners  # Only hash collisions cause a rebuild.
    for allocation in allocations:
        index.release(allocation, None, len(operations))
    index.capacity_bytes = 0
    index._evict_excess()  # `compact` would also drop any leaked entry.
    assert (index.active_bytes, index.idle_bytes) == (0, 0)
    assert all(index.match(blocks) == NO_MATCH for blocks in allocated_prompts)
    assert not index._owners


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(prompts | st.tuples(releases, st.booleans()), max_size=50))
def test_index_is_consistent_after_any_order_of_reverts(operations):
    index, allocations = ApproximateCacheIndex(capacity_bytes=6000), []
    for now, operation in enumerate(operations):
        match operation:
            case str(parts), size:
                blocks = BlockHashes(generate_text(*parts, size=700)[:size])
                allocations.append(allocate_prompt(index, blocks, now, output_bytes=100))
            case position, is_reverted if allocations:
                allocation = allocations.pop(position % len(allocations))
                if is_reverted:
                    index.revert(allocation, now)
                else:
                    index.release(allocation, None, now)
        block_ranges = [*index._idle, *index._active]
        assert index._owners == {block_hash: owner for owner in block_ranges for block_hash in owner.hashes}
        assert index.idle_bytes == sum_range_bytes(index._idle)
        assert index.active_bytes == sum_range_bytes(allocations)
        assert not index.idle_bytes or index.free_bytes >= 0


def test_hash_collisions_neither_hang_nor_raise():
    """The hash is not cryptographic, so a prompt can be made to collide with one of another length."""
    for seed in range(300):
        rng, index, allocations = random.Random(seed), ApproximateCacheIndex(capacity_bytes=4000), []
        for now in range(40):
            hashes = rng.choices(range(8), k=rng.randint(1, 6))
            blocks = BlockHashes(bytes(256 * len(hashes)))
            blocks.hashes = hashes
            allocations.append(index.allocate(blocks, NO_MATCH, 100, now))
            while allocations and rng.random() < 0.55:
                index.release(allocations.pop(rng.randrange(len(allocations))), rng.choice([None, 256]), now)
            index.compact()
        for allocation in allocations:
            index.release(allocation, None, 40)
        assert index.active_bytes == 0
        assert 0 <= index.idle_bytes <= 4000


def test_entries_orphaned_by_hash_collisions_are_dropped_at_the_next_scrape():
    harness, rng = SchedulerHarness(1, cache_parts=2), random.Random(0)
    replica = harness.registry.replicas["r0"]
    for _ in range(5000):
        hashes = [rng.choice([position, rng.getrandbits(64)]) for position in range(rng.randint(1, 8))]
        harness.scheduler.apply_remote_placement(PlacementRecord("r0", hashes, 256 * len(hashes), None), 0, 0)
    assert len(replica.cache.gpu._owners) > 200
    harness.registry.set_metrics("r0", replica.metrics, 0.0)
    assert len(replica.cache.gpu._owners) <= 2 * PART_BYTES // 256
