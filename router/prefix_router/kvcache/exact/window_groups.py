"""A hybrid model's sliding-window and Mamba cache groups. A hit needs state in each of them at its end."""

from prefix_router.kvcache.exact.updates import Window
from prefix_router.protocol.kv_event_batch import GPU, TIERS, KvEvent


class WindowGroups:
    def __init__(self) -> None:
        # The block size and window size in tokens, by group index. None for a group with partial blocks,
        # whose state is at positions that no run has.
        self._sizes: dict[int, tuple[int, int] | None] = {}

    def __bool__(self) -> bool:
        return bool(self._sizes)

    def add_group(self, event: KvEvent) -> None:
        if TIERS.get(event.medium) == GPU and event.block_size:
            group, sizes = event.group_idx or 0, (event.block_size, event.kv_cache_spec_sliding_window or 0)
            if self._sizes.setdefault(group, sizes) != sizes:
                self._sizes[group] = None

    def group_by_window(self, run_block_tokens: int) -> dict[Window, list[int]]:
        """The indexes of the groups that have each window."""
        groups: dict[Window, list[int]] = {}
        for group, sizes in self._sizes.items():
            if sizes and run_block_tokens:
                block_tokens, window_tokens = sizes
                step = max(1, block_tokens // run_block_tokens)
                block_count = max(1, -((1 - window_tokens) // (step * run_block_tokens)))
                groups.setdefault(Window(block_count, step), []).append(group)
        return groups
