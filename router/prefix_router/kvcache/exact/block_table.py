"""Applies one publisher's KV events to a RunTree, and reports the runs that changed.

The first full-attention group's GPU stores build the tree. Every other event is joined to it by hash.
"""

from collections.abc import Sequence, Set

from prefix_router.kvcache.exact.run_description import describe_run
from prefix_router.kvcache.exact.run_tree import HASH_BYTES, Run, RunTree, get_lane, pack_hashes
from prefix_router.kvcache.exact.updates import SequenceUpdate, TableUpdate
from prefix_router.kvcache.exact.window_groups import WindowGroups
from prefix_router.protocol.kv_event_batch import (
    ALL_BLOCKS_CLEARED,
    BLOCK_REMOVED,
    BLOCK_STORED,
    CPU,
    GPU,
    GPU_MEDIA,
    TIER_COUNT,
    TIERS,
    WINDOW_KINDS,
    EngineHash,
    KvEvent,
)
from prefix_router.protocol.limits import MAX_IDENTIFIER_CHARS
from prefix_router.protocol.lru_cache import LruCache

MAX_RUNS = 16_384
MAX_CHECKPOINTS = 65_536
MAX_BLOCKS = 1 << 20
MAX_SEQUENCES = 1024  # That may still generate blocks.
# The interval between checkpoints, and so the error for a partly evicted prompt, is 1/32 of their depth.
CHECKPOINT_DEPTH_RATIO = 32
MIN_CHECKPOINT_TOKENS, MAX_CHECKPOINT_TOKENS = 64, 512


class BlockTable:
    def __init__(self) -> None:
        self._last_sequence_id = 0
        self.reset()

    def reset(self) -> None:
        """For when events were lost, or the engine restarted."""
        self._tree = RunTree()
        self._window_groups = WindowGroups()
        self._main_group = self._main_lane = self._block_tokens = 0
        # By session ID and last block hash.
        self._sequences: LruCache[tuple[str, EngineHash | None], SequenceUpdate] = LruCache(MAX_SEQUENCES)
        self._has_cpu_events = self._is_cpu_tier_unverified = False
        self._changed_runs: set[Run] = set()
        self._changed_sequences: LruCache[int, SequenceUpdate] = LruCache(MAX_RUNS)
        self._dropped_run_ids: list[int] = []
        self._last_reported_run_id = 0
        self._is_reset = self._has_changes = True

    def apply_batch(self, events: Sequence[KvEvent]) -> None:
        window_hashes: set[EngineHash] = set()
        for event in [event for event in events if event.kv_cache_spec_kind]:
            if event.kv_cache_spec_kind in WINDOW_KINDS:
                self._window_groups.add_group(event)
                window_hashes.update(event.block_hashes)
        deferred_events: list[KvEvent] = []  # A window group's store may precede the main group's.
        checkpoints = self._tree.checkpoints
        for event in events:
            if event.type == BLOCK_REMOVED:
                for block_hash in event.block_hashes:
                    if block_hash in checkpoints and (tier := TIERS.get(event.medium)) is not None:
                        run, index = checkpoints[block_hash]
                        lane = get_lane(event.group_idx or 0, tier)
                        run.remove_block(lane, index)
                        if tier != GPU and lane == self._main_lane + tier:
                            run.removed_mask |= 1 << index
                        self._changed_runs.add(run)
            elif event.type == BLOCK_STORED:
                if event.medium not in GPU_MEDIA:
                    for block_hash in event.block_hashes:
                        if block_hash in checkpoints:
                            self._store_block(event, *checkpoints[block_hash])
                elif event.kv_cache_spec_kind in WINDOW_KINDS:
                    deferred_events.append(event)
                elif self._is_main_store(event) and (
                    window_hashes or not self._append_generated_block(event)
                ):
                    self._store_chain(event, window_hashes)
                    checkpoints = self._tree.checkpoints
            elif event.type == ALL_BLOCKS_CLEARED:
                deferred_events.clear()
                self._clear_tier(GPU)
                self._is_cpu_tier_unverified = True  # The event does not say whether it was cleared too.
        for event in deferred_events:
            for block_hash in event.block_hashes:
                if block_hash in checkpoints:
                    self._store_block(event, *checkpoints[block_hash])
        self._has_changes = True
        self._enforce_limits()

    def pop_update(self) -> TableUpdate | None:
        """What has changed since the last call, if anything."""
        if not self._has_changes:
            return None
        tree, evicted_run_ids = self._tree, []
        for changed_run in self._changed_runs:
            run: Run | None = changed_run
            while run and run in tree.leaves and not any(run.list_tier_masks(self._main_group)):
                evicted_run_ids.append(run.id)
                run = tree.remove_leaf(run)
        windows = self._window_groups.group_by_window(self._block_tokens)
        runs = sorted((run for run in self._changed_runs if run.id in tree.runs), key=lambda run: run.id)
        update = TableUpdate(
            self._is_reset,
            self._block_tokens,
            list(windows),
            self._has_cpu_events,
            tree.block_count,
            [describe_run(run, self._main_group, windows) for run in runs],
            [
                sequence
                for sequence in self._changed_sequences.values()
                if sequence.prompt_run_id in tree.runs
            ],
            evicted_run_ids,
            self._dropped_run_ids,
        )
        self._changed_sequences.clear()
        self._changed_runs, self._dropped_run_ids = set(), []
        self._last_reported_run_id, self._is_reset, self._has_changes = tree.last_run_id, False, False
        return update

    def _is_main_store(self, event: KvEvent) -> bool:
        """A smaller block size than the group's marks a partial block, which is ignored."""
        group = event.group_idx or 0
        if group == self._main_group and event.block_size > self._block_tokens > 0:
            self.reset()
        if not self._block_tokens:
            self._main_group, self._main_lane = group, get_lane(group, GPU)
            self._block_tokens = event.block_size
        is_full_block = event.block_size == self._block_tokens > 0
        return group == self._main_group and is_full_block and bool(event.block_hashes)

    def _append_generated_block(self, event: KvEvent) -> bool:
        """A fast path for the most frequent store, which changes no RunUpdate. False if it does not apply."""
        key = event.session_id or "", event.parent_block_hash
        sequence = self._sequences.get(key) if len(event.block_hashes) == 1 else None
        run = self._tree.runs.get(sequence.run_id) if sequence else None
        if not (sequence and run and sequence.end == run.end and not run.child_count):
            return False
        gpu_mask = run.cached_masks.get(self._main_lane, 0)
        if gpu_mask.bit_length() < run.checkpoint_mask.bit_length():
            return False
        (block_hash,), index = event.block_hashes, sequence.end - run.start
        self._tree.extend_run(run, pack_hashes(event.block_hashes))
        if not (sequence.end + 1) % _get_checkpoint_interval(sequence.end, self._block_tokens):
            self._add_checkpoint(run, index, block_hash)
            run.cached_masks[self._main_lane] = gpu_mask | 1 << index
        if sequence.branch is None:
            sequence.branch = sequence.end
        sequence.end += 1
        self._sequences[key[0], block_hash] = self._sequences.pop(key)
        if sequence.session_id:
            self._changed_sequences.put(sequence.sequence_id, sequence)
        return True

    def _store_chain(self, event: KvEvent, window_hashes: Set[EngineHash]) -> None:
        tree, hashes, parent_hash = self._tree, event.block_hashes, event.parent_block_hash
        session_id = (event.session_id or "")[:MAX_IDENTIFIER_CHARS]
        sequence = self._sequences.pop((session_id, parent_hash), None)
        run = tree.runs.get(sequence.run_id) if sequence else None
        is_extension = sequence and run and sequence.end == run.end
        is_generated = sequence and run and len(hashes) == 1
        depth = run.end if run and is_extension else 0
        if not is_extension and parent_hash is not None:
            run, index = tree.find_block(parent_hash) or (tree.add_placeholder(parent_hash), 0)
            depth = run.start + index + 1
            self._add_checkpoint(run, index, parent_hash)
            self._store_range(run, self._main_lane, index, 1, counts_copies=False)
        # With kv_cache_report_mode "full", a hit is announced as a store from the first block. Only a
        # hybrid model really stores a cached prefix again.
        may_be_hit = parent_hash is None and len(hashes) > 1 and not self._window_groups
        branch, packed_hashes = None, pack_hashes(hashes)
        while hashes:
            run, count = tree.follow_chain(run, depth, hashes[0], packed_hashes)
            if not (run and count):
                branch, count = depth, len(hashes)
                if not (run and is_extension and depth == run.end):
                    run = tree.add_run(run, depth)
                    self._add_checkpoint(run, 0, hashes[0])
                tree.extend_run(run, packed_hashes)
                interval = _get_checkpoint_interval(depth + count, self._block_tokens)
                for end in range(depth + interval - depth % interval, depth + count + 1, interval):
                    self._add_checkpoint(run, end - run.start - 1, hashes[end - depth - 1])
            first_index = depth - run.start
            if not is_generated:
                self._add_checkpoint(run, first_index + count - 1, hashes[count - 1])
            for index, block_hash in enumerate(hashes[:count] if window_hashes else (), first_index):
                if block_hash in window_hashes:
                    self._add_checkpoint(run, index, block_hash)
            self._store_range(run, self._main_lane, first_index, count, counts_copies=not may_be_hit)
            hashes, depth, is_extension = hashes[count:], depth + count, False
            packed_hashes = packed_hashes[count * HASH_BYTES :]
        assert run
        if sequence and is_generated:
            sequence.run_id, sequence.end = run.id, depth
            sequence.branch = branch if sequence.branch is None else sequence.branch
        else:
            sequence_id = self._last_sequence_id = self._last_sequence_id + 1
            is_prefill = len(event.block_hashes) > 1
            sequence = SequenceUpdate(
                sequence_id, session_id, is_prefill, branch, run.id, depth, run.id, depth
            )
        self._sequences.put((session_id, event.block_hashes[-1]), sequence)
        if session_id:
            self._changed_sequences.put(sequence.sequence_id, sequence)
        if run in tree.leaves:
            tree.leaves.move_to_end(run)

    def _add_checkpoint(self, run: Run, index: int, block_hash: EngineHash) -> None:
        if run.checkpoint_mask >> index & 1:
            return
        if position := self._tree.checkpoints.get(
            block_hash
        ):  # Under a placeholder, whose depth was unknown.
            other_run, other_index = position
            other_run.clear_blocks(1 << other_index, range(TIER_COUNT))
            self._changed_runs.add(other_run)
        self._tree.add_checkpoint(run, index, block_hash)
        if run.checkpoint_mask >> index > 1:  # A tier that has a later block has this one too.
            for lane in range(self._main_lane, self._main_lane + TIER_COUNT):
                if run.cached_masks.get(lane, 0) >> index:
                    run.cached_masks[lane] |= 1 << index

    def _store_range(self, run: Run, lane: int, first_index: int, count: int, counts_copies: bool) -> None:
        run.store_blocks(lane, ((1 << count) - 1) << first_index, counts_copies)
        self._changed_runs.add(run)

    def _store_block(self, event: KvEvent, run: Run, index: int) -> None:
        if (tier := TIERS.get(event.medium)) is None:
            return
        lane = get_lane(event.group_idx or 0, tier)
        if tier == CPU:
            self._has_cpu_events = True
            if self._is_cpu_tier_unverified and run.cached_masks.get(lane, 0) >> index & 1:
                self._is_cpu_tier_unverified = False
                self._clear_tier(CPU)  # It would not store a block that it still had.
        self._store_range(run, lane, index, 1, counts_copies=tier == GPU)

    def _clear_tier(self, tier: int) -> None:
        for run in self._tree.runs.values():
            run.clear_blocks(run.checkpoint_mask, [tier])
            self._changed_runs.add(run)

    def _enforce_limits(self) -> None:
        tree = self._tree
        while (
            len(tree.runs) > MAX_RUNS
            or len(tree.checkpoints) > MAX_CHECKPOINTS
            or tree.block_count > MAX_BLOCKS
        ):
            run = next(iter(tree.leaves))
            tree.remove_leaf(run)
            self._changed_runs.discard(run)
            if run.id <= self._last_reported_run_id:
                self._dropped_run_ids.append(run.id)


def _get_checkpoint_interval(depth: int, block_tokens: int) -> int:
    """A power of 2, so that checkpoints include the ends of the CPU tier's larger chunks."""
    interval = min(
        (1 << depth.bit_length()) // (2 * CHECKPOINT_DEPTH_RATIO), MAX_CHECKPOINT_TOKENS // block_tokens
    )
    return max(1, MIN_CHECKPOINT_TOKENS // block_tokens, interval)
