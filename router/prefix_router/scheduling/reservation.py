"""What one attempt has reserved on its replica."""

import msgspec

from prefix_router.kvcache.tiers import NO_MATCH, PrefixMatch, TieredAllocation
from prefix_router.scheduling.request import Request
from prefix_router.scheduling.token_estimator import CounterSample


class WorkCounters(msgspec.Struct, gc=False):
    """A replica's running totals at one time."""

    time: float
    byte_seconds: float  # The integral of the bytes in flight.
    prefill_bytes: float  # Completed.
    prefill_pairs: float


class Reservation(msgspec.Struct, eq=False, gc=False):
    """Only the replica writes it. It holds all that is needed to release or revert it."""

    request: Request
    reserved_at: float
    counter_sample: CounterSample | None = None
    # These three are set only if the prompt is in the cache index: it has blocks and may fit the context.
    allocation: TieredAllocation | None = None
    match: PrefixMatch = NO_MATCH  # As predicted.
    stack_distance: int = 0  # Of its expected hit. Only for a sample of attempts.
    # The rest is its place on the replica's timeline, as predicted.
    context_bytes: int = 0
    unindexed_bytes: int = 0  # Of KV memory that it uses outside the cache index.
    prefill_bytes: int = 0
    prefill_pairs: float = 0.0
    prefill_s: float = 0.0
    queued_prefill_s: float = 0.0  # Of the prompts that were ahead of it.
    prefill_end: float = 0.0
    fits: bool = True  # KV memory had room for it, so it waited only for other prefills.
    is_prefilling: bool = False  # It is a stream that has had no token yet.
    slack_offset_s: float = 0.0  # Its slack, less `tpot_s` for each of the replica's steps, plus the time.
    decode_start: WorkCounters | None = None  # At the first token, or else when it was reserved.
