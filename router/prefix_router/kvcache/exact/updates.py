"""What a BlockTable reports to an ExactCacheIndex."""

import msgspec

NO_PARENT = 0  # The run begins at a prompt's first block.
UNKNOWN_PARENT = -1  # The run continues blocks that were stored before the first event received.
WHOLE_RUN = 1 << 28  # Added to a run's start, it gives an end that includes the blocks still to be generated.


class RunUpdate(msgspec.Struct, array_like=True, gc=False):
    """Each end is the depth of the run's last cached block, or 0 if it has none."""

    run_id: int
    parent_id: int
    start: int
    gpu_end: int
    local_end: int  # In the GPU or the CPU tier.
    cached_end: int  # In any tier.
    missing_depth: int = 0  # Of the first block known to be in no tier. No hit reaches it or a later block.
    # For each of TableUpdate.windows, the blocks with state in the GPU and in any tier. Bit 0 is the first.
    state_masks: list[tuple[bytes, bytes]] = []


class SequenceUpdate(msgspec.Struct, array_like=True, gc=False):
    """One store event, and the single-block events that continue it, which are taken to be generated."""

    sequence_id: int
    session_id: str
    is_prefill: bool  # The first event had several blocks.
    branch: int | None  # The depth at which it left the known runs, if it has.
    prompt_run_id: int
    prompt_end: int
    run_id: int
    end: int


class Window(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A hit needs state in its last `block_count` blocks of this group, each `step` blocks of a run long."""

    block_count: int
    step: int


class TableUpdate(msgspec.Struct, array_like=True, gc=False):
    """To be applied in the order of its fields."""

    is_reset: bool = False  # Every earlier run is void, and may or may not be cached.
    block_tokens: int = 0
    windows: list[Window] = []
    has_cpu_events: bool = False
    block_count: int = 0
    runs: list[RunUpdate] = []  # A parent precedes its children.
    sequences: list[SequenceUpdate] = []
    evicted_run_ids: list[int] = []
    dropped_run_ids: list[int] = []  # Perhaps still cached, but over the table's limits.
