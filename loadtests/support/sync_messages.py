"""Decodes the messages that routers publish on Redis. No other load test module imports their types."""

from dataclasses import dataclass

import msgspec

from prefix_router.replication.shared_state import CHANNEL_PREFIX, SENDER_ID_BYTES, SyncMessage

SYNC_CHANNEL = f"{CHANNEL_PREFIX}:0"  # The channel of the routers that use Redis database 0.


@dataclass(frozen=True)
class SyncSummary:
    sender_id: bytes
    in_flight_count: int  # The sender's requests in flight, over all replicas.
    record_timestamps: list[float]  # The Unix time at which each record was created.


def parse_sync_message(data: bytes) -> SyncSummary:
    message = msgspec.msgpack.decode(data[SENDER_ID_BYTES:], type=SyncMessage)
    return SyncSummary(
        sender_id=data[:SENDER_ID_BYTES],
        in_flight_count=sum(load.in_flight for load in message.loads.values()),
        record_timestamps=[
            timestamp for records in message.records.values() for timestamp in records.values()
        ],
    )
