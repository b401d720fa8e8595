"""The tree of runs in the subscriber process: which blocks follow which, and where a hash is.

A dict entry for every block would take over 100 bytes. So a run packs its hashes into 8 bytes each, and only
checkpoint blocks have an entry and a state: branch points, prompt ends, and blocks at regular intervals.
"""

from array import array
from collections import OrderedDict
from collections.abc import Container, Iterable

import msgspec

from prefix_router.kvcache.exact.updates import NO_PARENT, UNKNOWN_PARENT
from prefix_router.protocol.kv_event_batch import CPU, GPU, STORAGE, TIER_COUNT, EngineHash

HASH_BYTES = 8


class Run(msgspec.Struct, eq=False, gc=False):
    id: int
    parent_id: int
    start: int  # The depth before its first block.
    hashes: bytearray = msgspec.field(default_factory=bytearray)
    # In each mask, bit 0 is the run's first block.
    checkpoint_mask: int = 0
    checkpoint_hashes: list[EngineHash] = []
    cached_masks: dict[int, int] = {}  # The cached checkpoints, by lane: one tier of one cache group.
    removed_mask: int = 0  # The checkpoints that a lower tier has evicted from the main group at any time.
    extra_copies: dict[tuple[int, int], int] | None = None  # By lane and block index.
    child_count: int = 0

    @property
    def end(self) -> int:
        return self.start + len(self.hashes) // HASH_BYTES

    def list_tier_masks(self, group: int) -> list[int]:
        masks, first_lane = self.cached_masks, get_lane(group, 0)
        return [
            masks.get(first_lane + GPU, 0),
            masks.get(first_lane + CPU, 0),
            masks.get(first_lane + STORAGE, 0),
        ]

    def store_blocks(self, lane: int, mask: int, counts_copies: bool) -> None:
        cached_mask, mask = self.cached_masks.get(lane, 0), mask & self.checkpoint_mask
        self.cached_masks[lane] = cached_mask | mask
        duplicate_mask = cached_mask & mask if counts_copies else 0
        while duplicate_mask:
            index = duplicate_mask.bit_length() - 1
            copies = self.extra_copies = self.extra_copies or {}
            copies[lane, index] = copies.get((lane, index), 0) + 1
            duplicate_mask ^= 1 << index

    def remove_block(self, lane: int, index: int) -> None:
        if self.extra_copies and (copy_count := self.extra_copies.pop((lane, index), 0)):
            if copy_count > 1:
                self.extra_copies[lane, index] = copy_count - 1
        elif lane in self.cached_masks:
            self.cached_masks[lane] &= ~(1 << index)

    def clear_blocks(self, mask: int, tiers: Container[int]) -> None:
        """Removes every copy of the blocks in `mask`, from every cache group."""
        for lane in self.cached_masks:
            if lane % TIER_COUNT in tiers:
                self.cached_masks[lane] &= ~mask
        if self.extra_copies and GPU in tiers:
            self.extra_copies = {key: n for key, n in self.extra_copies.items() if not mask >> key[1] & 1}

    def count_matching_blocks(self, depth: int, packed_hashes: bytes) -> int:
        """How many of `packed_hashes` equal this run's blocks after `depth`."""
        offset = (depth - self.start) * HASH_BYTES
        own_hashes = self.hashes[offset : offset + len(packed_hashes)]
        if packed_hashes.startswith(own_hashes):
            return len(own_hashes) // HASH_BYTES
        difference = int.from_bytes(own_hashes) ^ int.from_bytes(packed_hashes[: len(own_hashes)])
        return (8 * len(own_hashes) - difference.bit_length()) // (8 * HASH_BYTES)


def get_lane(group: int, tier: int) -> int:
    return group * TIER_COUNT + tier


def pack_hashes(hashes: Iterable[EngineHash]) -> bytes:
    return array("q", map(hash, hashes)).tobytes()


class RunTree:
    def __init__(self) -> None:
        self.runs: dict[int, Run] = {}  # Oldest first.
        self.leaves: OrderedDict[Run, None] = OrderedDict()  # Least recently stored first.
        self.checkpoints: dict[EngineHash, tuple[Run, int]] = {}  # With the block's index in the run.
        self.block_count = 0
        self.last_run_id = NO_PARENT

    def add_run(self, parent: Run | None, start: int) -> Run:
        self.last_run_id += 1
        run = self.runs[self.last_run_id] = Run(self.last_run_id, parent.id if parent else NO_PARENT, start)
        self.leaves[run] = None
        if parent:
            parent.child_count += 1
            self.leaves.pop(parent, None)
        return run

    def add_placeholder(self, block_hash: EngineHash) -> Run:
        """A root for the blocks that follow `block_hash`, whose own depth is unknown."""
        run = self.add_run(None, 0)
        run.parent_id = UNKNOWN_PARENT
        self.extend_run(run, pack_hashes([block_hash]))
        return run

    def extend_run(self, run: Run, packed_hashes: bytes) -> None:
        run.hashes += packed_hashes
        self.block_count += len(packed_hashes) // HASH_BYTES

    def add_checkpoint(self, run: Run, index: int, block_hash: EngineHash) -> None:
        run.checkpoint_mask |= 1 << index
        run.checkpoint_hashes.append(block_hash)
        self.checkpoints[block_hash] = run, index

    def find_block(self, block_hash: EngineHash) -> tuple[Run, int] | None:
        """Searches every run if the block is no checkpoint, which is needed once for each branch point."""
        if position := self.checkpoints.get(block_hash):
            return position
        packed_hash = pack_hashes([block_hash])
        for run in reversed(self.runs.values()):
            offset = run.hashes.find(packed_hash)
            while offset > 0 and offset % HASH_BYTES:
                offset = run.hashes.find(packed_hash, offset + 1)
            if offset >= 0:
                return run, offset // HASH_BYTES
        return None

    def follow_chain(
        self, run: Run | None, depth: int, first_hash: EngineHash, packed_hashes: bytes
    ) -> tuple[Run | None, int]:
        """The run, `run` or its child, whose blocks after `depth` begin `packed_hashes`, and their count."""
        if run and depth < run.end and (count := run.count_matching_blocks(depth, packed_hashes)):
            return run, count
        child, index = self.checkpoints.get(first_hash, (None, 0))  # Every run's first block is one.
        if child and (index, child.parent_id, child.start) == (0, run.id if run else NO_PARENT, depth):
            return child, child.count_matching_blocks(depth, packed_hashes)
        return run, 0

    def remove_leaf(self, run: Run) -> Run | None:
        """Returns its parent, if that is now a leaf."""
        del self.runs[run.id], self.leaves[run]
        self.block_count -= run.end - run.start
        for block_hash in run.checkpoint_hashes:
            if self.checkpoints.get(block_hash, (None,))[0] is run:
                del self.checkpoints[block_hash]
        parent = self.runs.get(run.parent_id)
        if parent is None:
            return None
        parent.child_count -= 1
        if parent.child_count:
            return None
        self.leaves[parent] = None
        self.leaves.move_to_end(parent, last=False)
        return parent
