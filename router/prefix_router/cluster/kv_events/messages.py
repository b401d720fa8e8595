"""The messages between a worker and its subscriber process. Each is a length and then MessagePack."""

import struct

import msgspec

from prefix_router.kvcache.exact.updates import TableUpdate
from prefix_router.protocol.kv_events import EventSource

LENGTH = struct.Struct("I")

type Subscriptions = dict[int, EventSource]  # The worker's message: all that it needs, by subscription ID.


class SubscriptionUpdate(msgspec.Struct, array_like=True, gc=False):
    """The subscriber process sends a list of these."""

    subscription_id: int
    is_live: bool  # It is connected, and has caught up with the publisher.
    gap_count: int
    table: TableUpdate | None


def encode_message(message: Subscriptions | list[SubscriptionUpdate]) -> bytes:
    payload = msgspec.msgpack.encode(message)
    return LENGTH.pack(len(payload)) + payload
