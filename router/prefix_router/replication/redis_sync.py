"""Transports shared state to and from Redis, in background tasks that no request waits for.

Running routers exchange messages on a pub/sub channel, which works even when Redis is out of memory. The
journals are also stored, for routers that start later or were disconnected. After any fault each journal is
merged with the copy in Redis in both directions, so it does not matter which side lost records.
"""

import asyncio
import heapq
import logging
import time
from contextlib import AsyncExitStack, suppress
from itertools import repeat
from operator import itemgetter
from typing import Self

from redis.exceptions import OutOfMemoryError

from prefix_router.replication.journal import Journal, Records, split_into_batches
from prefix_router.replication.redis_connection import REDIS_ERRORS, Command, RedisConnection, describe_error
from prefix_router.replication.shared_state import CHANNEL_PREFIX, KEY_PREFIX, PINS_KEY, SharedState

PUBLISH_INTERVAL_S = 0.015
STORE_INTERVAL_S = 0.1
HEARTBEAT_INTERVAL_S = 0.5
RETRY_INTERVAL_S = 1.0
MAX_RETRY_INTERVAL_S = 8.0
RECOVERY_WINDOW_S = 3.0  # An outage has ended when there has been no error for this long.
MARKER_TTL_S = 60
STARTUP_TIMEOUT_S = 10.0
RECORDS_PER_ROUND_TRIP = 2000
RECORDS_PER_YIELD = 50  # A merge yields to the event loop after this many records.

log = logging.getLogger(__name__)


class RedisSync:
    """Runs inside `async with`, which first waits until the initial merge ends, fails or times out."""

    def __init__(self, url: str, state: SharedState) -> None:
        self.error: str | None = None  # Why replication is degraded.
        self._state = state
        self._connections = self._subscriber, self._publisher, self._store = (
            RedisConnection(url),
            RedisConnection(url),
            RedisConnection(url),
        )
        self._channel = f"{CHANNEL_PREFIX}:{self._store.database}"  # Redis shares channels across databases.
        self._marker_key = f"{KEY_PREFIX}:router:{state.router_id}"  # Its absence reveals a flush.
        self._is_marker_due = True
        self._last_error_at = 0.0
        self._first_attempt_done = asyncio.Event()
        self._publish_lock = asyncio.Lock()
        self._exit_stack = AsyncExitStack()

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self._disconnect)
            tasks = await stack.enter_async_context(asyncio.TaskGroup())
            stack.callback(tasks.create_task(self._run_heartbeat()).cancel)
            stack.callback(tasks.create_task(self._sync_forever()).cancel)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._first_attempt_done.wait(), STARTUP_TIMEOUT_S)
            self._exit_stack = stack.pop_all()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        # `exc_info` is not passed on, since the task group would wrap it in an ExceptionGroup.
        async with self._exit_stack:
            await asyncio.sleep(2 * STORE_INTERVAL_S)  # Lets the last records be published and stored.

    @property
    def peer_count(self) -> int:
        return self._state.peer_count

    @property
    def may_lack_pins(self) -> bool:
        return self.error is not None or not self._state.journals[PINS_KEY].is_merged

    async def _run_heartbeat(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_INTERVAL_S)
            self._state.expire_peers()
            self._is_marker_due = True
            self._state.publish_outbox.flush_due.set()
            self._state.store_outbox.flush_due.set()

    async def _sync_forever(self) -> None:
        while True:
            try:
                await self._subscriber.execute_commands(("SUBSCRIBE", self._channel))
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(self._receive_forever())
                    tasks.create_task(self._publish_forever())
                    tasks.create_task(self._store_forever())
            except* REDIS_ERRORS as errors:
                self._report_error(describe_error(errors.exceptions[0]), "routing on local state")
            await self._disconnect()
            await asyncio.sleep(RETRY_INTERVAL_S)

    async def _disconnect(self) -> None:
        self._state.publish_outbox.close()
        self._stop_storing()
        for connection in self._connections:
            await connection.close()

    def _stop_storing(self) -> None:
        self._state.store_outbox.close()
        for journal in self._state.journals.values():
            journal.is_merged = False

    def _report_error(self, error: str, consequence: str) -> None:
        if self.error is None:
            log.warning("Redis is unavailable (%s); %s until it is back", error, consequence)
        self.error, self._last_error_at = error, time.monotonic()
        self._first_attempt_done.set()

    async def _receive_forever(self) -> None:
        """This router receives its own heartbeats too, so a read timeout means a dead connection."""
        while True:
            self._state.receive_message(await self._subscriber.read_message())
            await asyncio.sleep(0)  # Reading a backlog never suspends, and must not delay token streams.

    async def _publish_forever(self) -> None:
        outbox = self._state.publish_outbox
        outbox.is_open = True
        while True:
            await self._flush_publish_outbox()
            await asyncio.sleep(PUBLISH_INTERVAL_S)
            await outbox.flush_due.wait()

    async def _flush_publish_outbox(self) -> None:
        """Returns when Redis has acknowledged every record added so far, whichever task sent it."""
        async with self._publish_lock:
            for message in self._state.pop_messages():
                await self._publisher.execute_commands(("PUBLISH", self._channel, message))

    async def _store_forever(self) -> None:
        # Peers need this long to store the records that they published before this router subscribed.
        await asyncio.sleep(2 * STORE_INTERVAL_S)
        retry_interval_s = RETRY_INTERVAL_S
        while True:
            try:
                await self._flush_store_outbox()
            except OutOfMemoryError:
                self._report_error("it is full", "routers still exchange messages, but nothing is stored")
                self._stop_storing()
                await asyncio.sleep(retry_interval_s)
                retry_interval_s = min(2 * retry_interval_s, MAX_RETRY_INTERVAL_S)
                continue
            self._first_attempt_done.set()
            if self.error and time.monotonic() > self._last_error_at + RECOVERY_WINDOW_S + retry_interval_s:
                self.error, retry_interval_s = None, RETRY_INTERVAL_S
                log.info("Redis is back, and up to date")
            await asyncio.sleep(STORE_INTERVAL_S)
            await self._state.store_outbox.flush_due.wait()

    async def _flush_store_outbox(self) -> None:
        state = self._state
        if obsolete_keys := set(state.obsolete_keys):
            await self._store.execute_commands(("UNLINK", *obsolete_keys))
            state.obsolete_keys -= obsolete_keys
        if self._is_marker_due and await self._renew_marker():
            self._stop_storing()
        state.store_outbox.is_open = True
        if unmerged := {key: journal for key, journal in state.journals.items() if not journal.is_merged}:
            await self._merge_journals(unmerged)
        await self._write_records(state.store_outbox.pop_records())

    async def _renew_marker(self) -> bool:
        """Returns whether the marker was missing."""
        self._is_marker_due = False
        try:
            (marker,) = await self._store.execute_commands(
                ("SET", self._marker_key, 1, "EX", MARKER_TTL_S, "GET")
            )
        except OutOfMemoryError:
            if self._first_attempt_done.is_set():
                self._is_marker_due = True
                raise
            return False  # A router that is starting can still read the stored records.
        if marker is None and self._state.store_outbox.is_open:
            self._report_error("its keys were flushed or evicted", "this router is writing them again")
        return marker is None

    async def _merge_journals(self, journals: dict[str, Journal]) -> None:
        """Applies the stored records, then stores and publishes the local records that Redis lacked."""
        state = self._state

        def is_current(key: str) -> bool:
            """A restart or a reload may replace or remove a journal at any await."""
            return state.journals.get(key) is journals[key]

        stored, missing = {}, {}
        for key, journal in journals.items():
            stored[key] = await self._read_records(key)
            missing[key] = journal.find_missing_records(stored[key])
        # Oldest first across all replicas, so that a conversation ends with its latest owner.
        streams = [zip(records.values(), records, repeat(key)) for key, records in stored.items()]
        for index, (timestamp, record, key) in enumerate(heapq.merge(*streams, key=itemgetter(0))):
            if is_current(key):
                state.merge_remote_record(key, record, timestamp)
            if index % RECORDS_PER_YIELD == 0:
                await asyncio.sleep(0)
        await self._write_records({key: records for key, records in missing.items() if is_current(key)})
        for key, journal in journals.items():
            journal.is_merged = True
            if missing[key] and is_current(key):
                state.publish_outbox.records[key].update(missing[key])
        # A peer that merged earlier gets these only from the channel, so recovery includes publishing them.
        await self._flush_publish_outbox()

    async def _read_records(self, key: str) -> Records:
        """Returns them oldest first. Paging starts at the newest, so a concurrent write causes no gap."""
        newest_first: Records = {}
        start = 0
        while True:
            (page,) = await self._store.execute_commands(
                ("ZREVRANGE", key, start, start + RECORDS_PER_ROUND_TRIP - 1, "WITHSCORES")
            )
            newest_first.update(zip(page[::2], map(float, page[1::2]), strict=True))
            if len(page) < 2 * RECORDS_PER_ROUND_TRIP:
                return dict(reversed(newest_first.items()))
            start += RECORDS_PER_ROUND_TRIP

    async def _write_records(self, records_by_key: dict[str, Records]) -> None:
        commands: list[Command] = []
        record_count = 0
        for key, batch in split_into_batches(records_by_key):
            if journal := self._state.journals.get(key):
                arguments: list[bytes | float] = [
                    argument for record, timestamp in batch.items() for argument in (timestamp, record)
                ]
                commands += [
                    ("ZADD", key, "GT", *arguments),
                    ("ZREMRANGEBYRANK", key, 0, -1 - journal.capacity),
                    ("EXPIRE", key, journal.ttl_s),
                ]
                record_count += len(batch)
            if record_count >= RECORDS_PER_ROUND_TRIP:
                await self._store.execute_commands(("MULTI",), *commands, ("EXEC",))
                commands, record_count = [], 0
        if commands:
            await self._store.execute_commands(("MULTI",), *commands, ("EXEC",))
