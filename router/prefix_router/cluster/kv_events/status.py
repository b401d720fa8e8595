"""The state of a replica's KV events, for /status."""

from enum import StrEnum

import msgspec

from prefix_router.scheduling.events import Event


class KvEventState(StrEnum):
    OFF = "off"  # The replica lists no publisher that the router may connect to.
    CONNECTING = "connecting"  # Or replaying.
    LIVE = "live"  # Only in this state is the exact index in use.
    STALE = "stale"  # The connection was lost, or requests cause no events.


class KvEventStatus(msgspec.Struct, frozen=True, gc=False):
    state: KvEventState = KvEventState.OFF
    gap_count: int = 0  # The times that the index was emptied because events were lost.
    block_count: int = 0  # The engine blocks in the index.


class KvEventStatusChanged(Event, gc=False):
    """A replica is OFF until the first of these. A removed replica's last one is OFF."""

    replica: str
    status: KvEventStatus
