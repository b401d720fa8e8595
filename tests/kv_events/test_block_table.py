"""The block table and the worker's copy of it, against a reference that keeps every block."""

from collections import Counter

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from prefix_router.cluster.kv_events.subscriber_main import MAX_ITEMS_PER_MESSAGE, split_update
from prefix_router.kvcache.exact import block_table
from prefix_router.kvcache.exact.block_table import BlockTable
from prefix_router.kvcache.exact.cached_runs import GPU_STATE, find_cached_depths, find_state_depth
from prefix_router.kvcache.exact.prompt_tracker import PromptTracker
from prefix_router.protocol.kv_event_batch import parse_batch
from tests.support.kv_events import CLEARED, apply_events, build_offloads, build_removals, build_store

paths = st.lists(st.sampled_from([b"a", b"b", b"aaaaa", b"abbbbbbb"]), min_size=1, max_size=5).map(b"".join)


class ReferenceCache:
    """Each block is the path from the root to it. Blocks are evicted tail first."""

    def __init__(self, hash_block, block_tokens):
        self.hash_block, self.block_tokens = hash_block, block_tokens
        self.tiers = {"GPU": Counter(), "CPU": Counter()}

    def list_hashes(self, path):
        return [self.hash_block(path[: index + 1]) for index in range(len(path))]

    def count_cached(self, path, medium):
        return sum(self.tiers[medium][path[: index + 1]] > 0 for index in range(len(path)))

    def store(self, path, session_id, is_offloaded):
        """The last block is computed again if it is cached, which makes a second copy."""
        hashes, start = self.list_hashes(path), min(self.count_cached(path, "GPU"), len(path) - 1)
        parent = hashes[start - 1] if start else None
        events = [build_store(hashes[start:], parent, session_id, block_size=self.block_tokens)]
        self.tiers["GPU"].update(path[: index + 1] for index in range(start, len(path)))
        if is_offloaded:
            start = self.count_cached(path, "CPU")
            events += build_offloads(hashes[start:])
            self.tiers["CPU"].update(path[: index + 1] for index in range(start, len(path)))
        return events

    def evict(self, prefix, medium):
        blocks = sorted(
            (block for block in self.tiers[medium].elements() if block.startswith(prefix)), key=len
        )
        self.tiers[medium].subtract(blocks)
        return build_removals([self.hash_block(block) for block in blocks], medium)

    def evict_copy(self, path):
        if self.tiers["GPU"][path] < 2:
            return []
        self.tiers["GPU"][path] -= 1
        return build_removals([self.hash_block(path)])


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    st.lists(
        st.tuples(st.sampled_from(["store", "offload", "GPU", "CPU", "copy", "clear"]), paths), max_size=30
    ),
    st.sampled_from([xxh3_64_intdigest, xxh3_64_digest]),
    st.sampled_from([16, 64]),
)
def test_cached_depths_are_within_one_checkpoint_interval_of_the_reference(steps, hash_block, block_tokens):
    reference, table, tracker = ReferenceCache(hash_block, block_tokens), BlockTable(), PromptTracker()
    max_error, stored_runs = block_table.MIN_CHECKPOINT_TOKENS // block_tokens - 1, {}
    for index, (operation, path) in enumerate(steps):
        if operation in ("store", "offload"):
            events = reference.store(path, str(index), operation == "offload")
        elif operation == "clear":
            events = [CLEARED]
            reference.tiers["GPU"].clear()
        else:
            events = reference.evict_copy(path) if operation == "copy" else reference.evict(path, operation)
        if update := apply_events(table, events):
            tracker.apply_update(update)
            for sequence in update.sequences:
                stored_runs[path] = tracker.index.runs[sequence.run_id]
        for stored_path, run in stored_runs.items():
            if run.id in tracker.index.runs:
                gpu_depth, local_depth, _ = find_cached_depths(run, len(stored_path))
                gpu_count, cpu_count = (reference.count_cached(stored_path, tier) for tier in ("GPU", "CPU"))
                assert 0 <= gpu_count - gpu_depth <= max_error
                assert 0 <= max(gpu_count, cpu_count) - local_depth <= max_error
    for medium in "GPU", "CPU":
        if update := apply_events(table, reference.evict(b"", medium)):
            tracker.apply_update(update)
    assert not tracker.index.runs


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.integers(1, 6), st.integers(1, 3), st.sets(st.integers(1, 40)), st.sets(st.integers(1, 39), max_size=5)
)
def test_a_hybrid_hit_ends_at_the_last_full_window(window_blocks, step, missing_depths, run_ends):
    table, tracker, start = BlockTable(), PromptTracker(), 0
    state_depths = set(range(step, 41, step)) - missing_depths
    window = {
        "kv_cache_spec_kind": "sliding_window",
        "kv_cache_spec_sliding_window": window_blocks * step * 64,
    }
    for end in [*sorted(run_ends), 40]:  # Each block's hash is its depth.
        hashes = list(range(start + 1, end + 1))
        state_hashes = [depth for depth in hashes if depth in state_depths]
        events = [
            build_store(state_hashes, group_idx=0, block_size=step * 64, **window),
            build_store(hashes, start or None, str(end), group_idx=1),
        ]
        tracker.apply_update(update := apply_events(table, events))
        start = end
    run = tracker.index.runs[update.sequences[0].run_id]
    for limit in range(41):
        full_windows = [
            depth
            for depth in state_depths
            if depth <= limit and state_depths.issuperset(range(depth, 0, -step)[:window_blocks])
        ]
        assert find_state_depth(run, limit, update.windows, GPU_STATE) == max(full_windows, default=0)


@pytest.mark.parametrize(
    ("limit_name", "limit"), [("MAX_RUNS", 5), ("MAX_CHECKPOINTS", 50), ("MAX_BLOCKS", 50)]
)
def test_the_oldest_runs_are_dropped_at_a_limit(monkeypatch, limit_name, limit):
    monkeypatch.setattr(block_table, limit_name, limit)
    table, tracker = BlockTable(), PromptTracker()
    for start in range(0, 200, 10):
        tracker.apply_update(update := apply_events(table, [build_store(list(range(start, start + 10)))]))
    assert (update.block_count, list(tracker.index.runs)) == (50, [16, 17, 18, 19, 20])


def test_a_large_update_is_split_into_equivalent_parts():
    events = [build_store([index + 1], index or None, str(index)) for index in range(300)]
    update, whole, split = apply_events(BlockTable(), events), PromptTracker(), PromptTracker()
    whole.apply_update(update)
    for part in split_update(update):
        assert len(part.runs) + len(part.sequences) <= MAX_ITEMS_PER_MESSAGE
        split.apply_update(part)
    assert len(whole.index.runs) == 300
    assert [run.gpu_end for run in split.index.runs.values()] == [
        run.gpu_end for run in whole.index.runs.values()
    ]


small_hashes = st.integers(-1, 8) | st.just(b"x")
arbitrary_events = st.fixed_dictionaries(
    {
        "type": st.sampled_from(["BlockStored"] * 4 + ["BlockRemoved"] * 2 + ["AllBlocksCleared", "Future"]),
        "block_hashes": st.lists(small_hashes, max_size=5),
        "parent_block_hash": st.none() | small_hashes,
        "block_size": st.sampled_from([0, 1, 16, 16, 16, 4096]),
    },
    optional={
        "medium": st.sampled_from(["GPU", "CPU", "STORAGE", "TAPE"]),
        "group_idx": st.integers(0, 1),
        "kv_cache_spec_kind": st.sampled_from(["mamba", "sliding_window", "full_attention"]),
        "session_id": st.sampled_from(["a", "prefix-router.1.zz", "prefix-router.1." + "00000040" * 9]),
    },
)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.lists(arbitrary_events, max_size=6), max_size=6))
def test_inconsistent_events_raise_nothing(batches):
    table, tracker = BlockTable(), PromptTracker()
    for events in batches:
        if update := apply_events(table, events):
            tracker.apply_update(update)
    for run in tracker.index.runs.values():
        assert run.gpu_end <= run.local_end <= run.cached_end


@pytest.mark.parametrize(
    "payload",
    [b"", b"\xc1", b"\x91" * 100_000, *map(msgspec.msgpack.encode, [{}, [0.0, [[1]]], [0.0, [{"type": 1}]]])],
    ids=range(6),
)
def test_a_malformed_batch_is_rejected(payload):
    assert parse_batch(payload) is None
