"""The worker's copy of the tree of runs: how deep each tier's copy of a prefix goes."""

from collections.abc import Sequence

import msgspec

from prefix_router.kvcache.exact.updates import NO_PARENT, RunUpdate, Window

GPU_STATE, ANY_STATE = range(2)  # Indexes into each of CachedRun.state_masks.


class CachedRun(msgspec.Struct, eq=False, gc=False):
    """See RunUpdate. An evicted run keeps its parent, with all its ends at 0."""

    id: int
    parent: CachedRun | None
    start: int
    is_rooted: bool  # Its depths count from the prompt's first block.
    gpu_end: int = 0
    local_end: int = 0
    cached_end: int = 0
    missing_depth: int = 0
    state_masks: Sequence[tuple[int, int]] = ()


class CachedRuns(dict[int, CachedRun]):
    def update_run(self, update: RunUpdate) -> None:
        run = self.get(update.run_id)
        if run is None:
            parent = self.get(update.parent_id)
            is_rooted = parent.is_rooted if parent else update.parent_id == NO_PARENT
            run = self[update.run_id] = CachedRun(update.run_id, parent, update.start, is_rooted)
        run.gpu_end, run.local_end, run.cached_end = update.gpu_end, update.local_end, update.cached_end
        run.missing_depth = update.missing_depth
        if update.state_masks:
            run.state_masks = [
                (int.from_bytes(gpu), int.from_bytes(cached)) for gpu, cached in update.state_masks
            ]

    def remove_run(self, run_id: int) -> None:
        if run := self.pop(run_id, None):
            run.gpu_end = run.local_end = run.cached_end = 0
            run.state_masks = ()


def find_cached_depths(run: CachedRun | None, limit: int) -> tuple[int, int, int]:
    """How many of the first `limit` blocks on the path to `run` are in the GPU, are local, and are cached."""
    local_depth = cached_depth = 0
    while run:
        if run.start < limit:
            if 0 < run.missing_depth <= limit:
                local_depth = cached_depth = 0
            if run.cached_end:
                cached_depth = cached_depth or min(limit, run.cached_end)
                local_depth = local_depth or min(limit, run.local_end)
                if run.gpu_end:
                    return min(limit, run.gpu_end), local_depth, cached_depth
            limit = run.start
        run = run.parent
    return 0, local_depth, cached_depth


def find_state_depth(run: CachedRun, limit: int, windows: Sequence[Window], mask_index: int) -> int:
    """The greatest depth up to `limit`, on the path to `run`, at which every window has its state."""
    # Most hits end near `limit`, so the rest of a long path is read only if none does.
    floor = max(0, limit - 2 * max([window.block_count * window.step for window in windows]) - 2)
    while True:
        depths = (1 << limit - floor) - 1  # Bit 0 is the depth `floor + 1`.
        for window_index, window in enumerate(windows):
            mask = _join_masks(run, floor, limit, window_index, mask_index)
            depths &= _find_full_windows(mask, window, is_at_root=not floor)
        if depths or not floor:
            return floor + depths.bit_length()
        floor = 0


def _join_masks(run: CachedRun | None, floor: int, limit: int, window_index: int, mask_index: int) -> int:
    joined_mask = 0
    while run and limit > floor:
        if run.start < limit:
            if window_index < len(run.state_masks):
                mask = run.state_masks[window_index][mask_index] & (1 << limit - run.start) - 1
                joined_mask |= mask << run.start >> floor
            if not (run.parent or run.is_rooted or floor):
                joined_mask |= 1  # A placeholder's state predates the events, and a request hit it.
            limit = run.start
        run = run.parent
    return joined_mask


def _find_full_windows(mask: int, window: Window, is_at_root: bool) -> int:
    """Keeps the bits that end a full window. A window needs no blocks before the root."""
    covered_count = 1
    while covered_count < window.block_count:
        added_count = min(covered_count, window.block_count - covered_count)
        shift = added_count * window.step
        mask &= mask << shift | ((1 << shift) - 1 if is_at_root else 0)
        covered_count += added_count
    return mask
