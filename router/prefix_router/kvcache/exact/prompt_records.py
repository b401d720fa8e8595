"""Maps the router's block hashes to positions in the engine's runs, through the prompts that stored them."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import filterfalse

import msgspec

from prefix_router.kvcache.exact.cached_runs import CachedRun
from prefix_router.kvcache.exact.prompt_tail import PromptTail
from prefix_router.protocol.block_hashes import BLOCK_OFFSETS, BlockHashes
from prefix_router.protocol.lru_cache import LruCache

MAX_RECORDS = 16_384
MAX_HASHES = 65_536
MAX_EVICTED_HASHES = 6144
JUNCTION_SAMPLES = 3  # Their median is used, since some prompts diverge elsewhere in the same router block.


class PromptRecord(msgspec.Struct, eq=False, gc=False):
    """A prompt, or a junction: a shared prefix, whose record lasts as long as that prefix's run does."""

    size: int
    owned_hashes: list[int] = []  # Those that no earlier record had.
    is_pending: bool = True  # Its events may not all have arrived.
    prompt_run: CachedRun | None = None
    prompt_end: int = 0  # The depth of its last full block.
    prompt_tokens: int = 0  # From its response's usage, if that had any.
    run: CachedRun | None = None  # Like `end`, it includes the output.
    end: int = 0
    tail: PromptTail | None = None  # Only for a hybrid model.
    reuses_output: bool | None = None  # Whether its conversation last hit a previous turn's output.
    # Only for a junction: where the latest prompts that diverged after `size` bytes left the known runs.
    branches: Sequence[tuple[CachedRun, int]] = ()


class EvictedTurn(msgspec.Struct, frozen=True, gc=False):
    """A later turn stores its blocks again. A template that rewrites the history diverges at its end."""

    last_hash: int
    size: int
    depth: int


class PromptRecords:
    def __init__(self) -> None:
        # A few hashes of each evicted prompt. The value is its `prompt_end` for its last hash, and else 0.
        self._evicted_hashes: LruCache[int, int] = LruCache(MAX_EVICTED_HASHES)
        self._owners: dict[int, PromptRecord] = {}
        self._records: OrderedDict[PromptRecord, None] = OrderedDict()  # Oldest first.
        self._records_by_run: dict[int, dict[PromptRecord, None]] = {}  # By `prompt_run.id`.

    def __contains__(self, record: PromptRecord) -> bool:
        return record in self._records

    def find_longest_match(self, blocks: BlockHashes) -> tuple[PromptRecord | None, int, int]:
        """The record that shares most with `blocks`, the bytes shared, and the count of whole hashes shared.

        The search goes backward, since a record made from a session ID has only its last hashes.
        """
        hashes, owners = blocks.hashes, self._owners
        last_hash = next(filter(owners.__contains__, reversed(hashes)), None)
        count = 0 if last_hash is None else hashes.index(last_hash) + 1
        if count < len(hashes):
            partial_hashes = blocks.hash_partial_blocks(count)
            if not owners.keys().isdisjoint(partial_hashes):
                partial_hash = next(filter(owners.__contains__, reversed(partial_hashes)))
                return owners[partial_hash], partial_hashes[partial_hash], count
        if last_hash is None:
            return None, 0, 0
        return owners[last_hash], min(BLOCK_OFFSETS[count], blocks.size), count

    def claim_hashes(self, record: PromptRecord, hashes: list[int]) -> None:
        """Adds `record` if it is new. Once it has a run, it replaces an earlier copy of the same prompt."""
        owners = self._owners
        unowned_hashes = list(filterfalse(owners.__contains__, hashes))
        if record.prompt_run and owners.get(hashes[-1], record) is not record:
            unowned_hashes.append(hashes[-1])
        record.owned_hashes += unowned_hashes
        owners.update(dict.fromkeys(unowned_hashes, record))
        self._records[record] = None
        while len(self._records) > MAX_RECORDS or len(owners) > MAX_HASHES:
            self.remove_record(next(iter(self._records)))

    def record_junction(self, block_hash: int, size: int, run: CachedRun, depth: int) -> None:
        """A prompt shared `size` bytes up to `block_hash`, and `depth` blocks on the path to `run`."""
        while run.parent and run.start >= depth:
            run = run.parent
        branches = [(run, depth)]
        if (previous := self._owners.get(block_hash)) and previous.branches:
            self.remove_record(previous)
            cached_branches = [branch for branch in previous.branches if branch[0].cached_end]
            branches = (cached_branches + branches)[-JUNCTION_SAMPLES:]
        run, depth = sorted(branches, key=lambda branch: branch[1])[(len(branches) - 1) // 2]
        record = PromptRecord(size, is_pending=False, prompt_end=depth, run=run, end=depth, branches=branches)
        self.set_prompt_run(record, run)
        self.claim_hashes(record, [block_hash])

    def is_evicted(self, blocks: BlockHashes, hash_count: int, size: int) -> bool:
        """Whether an evicted prompt shared more than `hash_count` hashes, or was the first `size` bytes."""
        hashes = self._evicted_hashes
        return not hashes.keys().isdisjoint(blocks.hashes[hash_count:]) or blocks.hash_prefix(size) in hashes

    def find_evicted_turn(self, blocks: BlockHashes, hash_count: int) -> EvictedTurn | None:
        """The longest evicted prompt that `blocks` extends, and that ends in its block `hash_count`."""
        if hash_count == len(blocks.hashes):
            return None
        sizes, depths = blocks.hash_partial_blocks(hash_count), self._evicted_hashes
        if last_hash := next(filter(depths.get, reversed(sizes)), None):
            return EvictedTurn(last_hash, sizes[last_hash], depths[last_hash])
        return None

    def set_prompt_run(self, record: PromptRecord, run: CachedRun) -> None:
        self._unlink_run(record)
        record.prompt_run = run
        self._records_by_run.setdefault(run.id, {})[record] = None

    def remove_run(self, run_id: int, is_evicted: bool) -> None:
        for record in self._records_by_run.pop(run_id, ()):
            if is_evicted and (hashes := record.owned_hashes):
                for block_hash in hashes[:1] + hashes[-2:-1]:
                    self._evicted_hashes.put(block_hash, 0)
                has_depth = record.prompt_run and record.prompt_run.is_rooted
                self._evicted_hashes.put(hashes[-1], record.prompt_end if has_depth else 0)
            self.remove_record(record)

    def remove_record(self, record: PromptRecord) -> None:
        self._records.pop(record, None)
        self._unlink_run(record)
        for block_hash in record.owned_hashes:
            if self._owners.get(block_hash) is record:
                del self._owners[block_hash]

    def _unlink_run(self, record: PromptRecord) -> None:
        if record.prompt_run and (records := self._records_by_run.get(record.prompt_run.id)):
            records.pop(record, None)
