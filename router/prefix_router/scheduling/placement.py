"""The records that routers exchange. The encoded field names are part of Redis state v1."""

from typing import Annotated

import msgspec
from msgspec import field

# Checked when another router's message is decoded.
Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 53)]
Work = Annotated[float, msgspec.Meta(ge=0, le=1 << 53)]


class PlacementRecord(msgspec.Struct, gc=False):
    """A prompt was sent to a replica."""

    replica: str
    hashes: list[int]
    size: int
    conversation_key: int | None = field(name="conversation")


class LoadSnapshot(msgspec.Struct, gc=False):
    """What one router has in flight on one replica.

    Release 0.1.0 also sends `held_bytes` and `work_lately`, and reads them as 0 if they are absent.
    """

    in_flight: Count = 0
    # Cache that its placements do not account for: the outputs of repeated prompts.
    extra_active_bytes: Count = field(default=0, name="active_bytes")
    prefill_backlog: Work = field(default=0.0, name="work_ahead")
    last_hashes: list[int] = field(default_factory=list, name="prompts")  # Of each prompt. Not summed.

    def add(self, other: LoadSnapshot) -> None:
        self.in_flight += other.in_flight
        self.extra_active_bytes += other.extra_active_bytes
        self.prefill_backlog += other.prefill_backlog
