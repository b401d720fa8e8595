"""The subscriber process: reads every replica's KV events, so that decoding them delays no client's tokens.

It takes subscriptions on its standard input, writes updates to its standard output, and ends when either
closes.
"""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import batched
from typing import Any

import msgspec
import zmq

from prefix_router.cluster.kv_events.messages import LENGTH, Subscriptions, SubscriptionUpdate, encode_message
from prefix_router.cluster.kv_events.subscription import Socket, Subscription
from prefix_router.kvcache.exact.updates import TableUpdate

# Between polls, so that one wake-up handles many messages. Each poll has a cost for every subscription.
MIN_POLL_INTERVAL_S, MAX_POLL_INTERVAL_S, POLL_INTERVAL_S_PER_SUBSCRIPTION = 0.02, 0.2, 0.003
POLL_TIMEOUT_MS = 250
MAX_ITEMS_PER_MESSAGE = 128  # The worker applies a message without yielding.
MAX_SOCKETS = 16_384

_STDIN = 0
_ITEM_FIELDS = "runs", "sequences", "evicted_run_ids", "dropped_run_ids"


class Subscriber:
    def __init__(self) -> None:
        self._context: zmq.Context[Socket] = zmq.Context()
        self._context.max_sockets = MAX_SOCKETS
        self._subscriptions: dict[int, Subscription] = {}
        self._reported_states: dict[int, tuple[bool, int]] = {}

    def run(self) -> None:
        while True:
            now = time.monotonic()
            owners: dict[Any, Subscription] = {}  # By socket.
            for subscription in self._subscriptions.values():
                subscription.check_deadline(now)
                owners.update(dict.fromkeys(subscription.list_sockets(), subscription))
            has_backlog = False
            poll_items: list[Any] = [(socket, zmq.POLLIN) for socket in (*owners, _STDIN)]
            ready_items: list[Any] = zmq.zmq_poll(poll_items, POLL_TIMEOUT_MS)
            for socket, _ in ready_items:
                if socket == _STDIN:
                    self._set_subscriptions(_read_subscriptions())
                else:
                    owner = owners[socket]
                    has_backlog |= owner.read_socket(socket, time.monotonic()) or owner.is_replaying
            _write_updates(self._iter_updates())
            if not has_backlog:
                time.sleep(get_poll_interval_s(len(self._subscriptions)))

    def _set_subscriptions(self, sources: Subscriptions) -> None:
        for subscription_id in self._subscriptions.keys() - sources.keys():
            self._subscriptions.pop(subscription_id).close()
            self._reported_states.pop(subscription_id, None)
        for subscription_id in sources.keys() - self._subscriptions.keys():
            self._subscriptions[subscription_id] = Subscription(self._context, sources[subscription_id])

    def _iter_updates(self) -> Iterator[SubscriptionUpdate]:
        for subscription_id, subscription in self._subscriptions.items():
            state = subscription.is_live, subscription.gap_count
            if table_update := subscription.is_live and subscription.table.pop_update():
                *parts, last_part = split_update(table_update)
                was_live = self._reported_states.get(subscription_id, (False,))[0]
                for part in parts:
                    yield SubscriptionUpdate(subscription_id, was_live, subscription.gap_count, part)
                yield SubscriptionUpdate(subscription_id, *state, last_part)
            elif state != self._reported_states.get(subscription_id):
                yield SubscriptionUpdate(subscription_id, *state, None)
            self._reported_states[subscription_id] = state


def get_poll_interval_s(subscription_count: int) -> float:
    interval_s = subscription_count * POLL_INTERVAL_S_PER_SUBSCRIPTION
    return min(MAX_POLL_INTERVAL_S, max(MIN_POLL_INTERVAL_S, interval_s))


def split_update(update: TableUpdate) -> list[TableUpdate]:
    """Equivalent updates of at most MAX_ITEMS_PER_MESSAGE items each."""
    if _count_items(update) <= MAX_ITEMS_PER_MESSAGE:
        return [update]
    header = msgspec.structs.replace(update, is_reset=False, **{field: [] for field in _ITEM_FIELDS})
    parts = [
        msgspec.structs.replace(header, **{field: list(items)})
        for field in _ITEM_FIELDS
        for items in batched(getattr(update, field), MAX_ITEMS_PER_MESSAGE, strict=False)
    ]
    parts[0].is_reset = update.is_reset
    return parts


def _count_items(update: TableUpdate) -> int:
    return (
        len(update.runs) + len(update.sequences) + len(update.evicted_run_ids) + len(update.dropped_run_ids)
    )


def _write_updates(updates: Iterator[SubscriptionUpdate]) -> None:
    message: list[SubscriptionUpdate] = []
    item_count = 0
    for update in updates:
        message.append(update)
        item_count += _count_items(update.table) if update.table else 1
        if item_count >= MAX_ITEMS_PER_MESSAGE:
            sys.stdout.buffer.write(encode_message(message))
            message, item_count = [], 0
    if message:
        sys.stdout.buffer.write(encode_message(message))
    sys.stdout.buffer.flush()


def _read_subscriptions() -> Subscriptions:
    (length,) = LENGTH.unpack(_read_exactly(LENGTH.size))
    sources: Subscriptions = msgspec.msgpack.decode(_read_exactly(length), type=Subscriptions)
    return sources


def _read_exactly(size: int) -> bytes:
    """Unbuffered, so that polling sees whatever follows."""
    data = b""
    while len(data) < size:
        if not (chunk := os.read(_STDIN, size - len(data))):
            raise EOFError
        data += chunk
    return data


if __name__ == "__main__":
    with suppress(EOFError, BrokenPipeError):
        Subscriber().run()
    os._exit(0)  # A normal exit would wait for ZeroMQ's sockets, and flush the closed pipe.
