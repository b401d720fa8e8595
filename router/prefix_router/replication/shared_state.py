"""The state that routers share, and its format in Redis. It does no I/O; `redis_sync` transports it.

Placements have one journal for each process of each replica. A restart begins an empty journal, so a router
that missed it cannot attribute the old process's placements to the new one.

Load is a snapshot from each router, which expires unless it is renewed. The snapshot also lists the prompts
in flight, so no message has to announce the end of a request, and a lost message cannot leave one active.
"""

import secrets
import time
from bisect import bisect_left
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import NamedTuple

import msgspec

from prefix_router.cluster.cluster import Cluster
from prefix_router.cluster.events import ClusterChanged, EngineProcessSeen
from prefix_router.cluster.response_affinity import MAX_PINS, ResponsePin, ResponsePinned
from prefix_router.protocol.block_hashes import BLOCK_OFFSETS
from prefix_router.replication.journal import MAX_BATCH_RECORDS, Journal, Records, split_into_batches
from prefix_router.replication.outbox import Outbox
from prefix_router.scheduling.events import EventBus, LoadChanged, PlacementRecorded
from prefix_router.scheduling.placement import LoadSnapshot, PlacementRecord
from prefix_router.scheduling.scheduler import Scheduler

# Increment the version with any change to the records, or to how a prompt is hashed.
KEY_PREFIX = "prefix-router:v1"
CHANNEL_PREFIX = f"{KEY_PREFIX}:news"
PINS_KEY = f"{KEY_PREFIX}:pins"
SENDER_ID_BYTES = 16  # A message is the sender's ID followed by a SyncMessage in msgpack.

MAX_PIN_BYTES = 16 << 20
PINS_TTL_S = 7 * 86_400
MAX_PLACEMENTS_PER_REPLICA = 4096
MAX_PLACEMENT_BYTES_PER_REPLICA = 1 << 20
PLACEMENTS_TTL_S = 86_400
LOAD_TTL_S = 2.0


class SyncMessage(msgspec.Struct, gc=False):
    """The field names are part of Redis state v1."""

    loads: dict[str, LoadSnapshot]  # By replica name.
    records: dict[str, Records]  # By Redis key.


class _Peer(NamedTuple):
    expires_at: float
    loads: dict[str, LoadSnapshot]


_encode = msgspec.msgpack.Encoder().encode
_decode_message = msgspec.msgpack.Decoder(SyncMessage).decode
_decode_placement = msgspec.msgpack.Decoder(PlacementRecord).decode
_decode_pin = msgspec.msgpack.Decoder(ResponsePin).decode
_DECODE_ERRORS = ValueError, RecursionError


class SharedState:
    def __init__(self, scheduler: Scheduler, cluster: Cluster, events: EventBus) -> None:
        self.router_id = secrets.token_hex(SENDER_ID_BYTES // 2)
        self.journals = {PINS_KEY: Journal(MAX_PINS, MAX_PIN_BYTES, PINS_TTL_S)}  # By Redis key.
        self.obsolete_keys: set[str] = set()  # Of restarted replicas, to be deleted from Redis.
        self.publish_outbox = Outbox()
        self.store_outbox = Outbox()
        self._scheduler = scheduler
        self._response_affinity = cluster.response_affinity
        self._sender_id = self.router_id.encode()
        self._placement_keys: dict[str, str] = {}  # By replica name.
        self._peers: dict[bytes, _Peer] = {}  # By sender ID.
        events.subscribe(PlacementRecorded, self._on_placement_recorded)
        events.subscribe(ResponsePinned, lambda event: self._add_local_record(PINS_KEY, _encode(event.pin)))
        events.subscribe(ClusterChanged, lambda event: self._set_replicas(cluster.endpoints.keys()))
        events.subscribe(EngineProcessSeen, self._on_engine_process_seen)
        events.subscribe(LoadChanged, self._on_load_changed)

    @property
    def peer_count(self) -> int:
        return len(self._peers)

    def pop_messages(self) -> Iterator[bytes]:
        """Empties the publish outbox, in messages small enough not to block a peer's event loop."""
        loads = self._scheduler.registry.snapshot_load(time.monotonic()) if self._peers else {}
        records = self.publish_outbox.pop_records()
        if sum(map(len, records.values())) <= MAX_BATCH_RECORDS:
            yield self._sender_id + _encode(SyncMessage(loads, records))
            return
        for key, batch in split_into_batches(records):
            yield self._sender_id + _encode(SyncMessage(loads, {key: batch}))

    def receive_message(self, data: bytes) -> None:
        sender_id = data[:SENDER_ID_BYTES]
        if sender_id == self._sender_id:
            return
        try:
            message = _decode_message(data[SENDER_ID_BYTES:])
        except _DECODE_ERRORS:
            return
        self._scheduler.registry.set_remote_prompts(sender_id, message.loads, time.monotonic())
        for key in message.records.keys() & self.journals.keys():
            for record, timestamp in message.records[key].items():
                self.merge_remote_record(key, record, timestamp)
        if sender_id not in self._peers:
            self.publish_outbox.flush_due.set()  # A new peer gets this router's load before a heartbeat.
        self._peers[sender_id] = _Peer(time.monotonic() + LOAD_TTL_S, message.loads)
        self._write_remote_loads()

    def merge_remote_record(self, key: str, record: bytes, timestamp: float) -> None:
        """Applies the record if it is new to the journal of `key`. An invalid record has no effect."""
        if not self.journals[key].merge_record(record, timestamp):
            return
        with suppress(*_DECODE_ERRORS):
            if key == PINS_KEY:
                self._response_affinity.apply_remote_pin(_decode_pin(record))
            elif _is_valid_placement(placement := _decode_placement(record)):
                age_s = max(0.0, time.time() - timestamp)
                self._scheduler.apply_remote_placement(placement, age_s, time.monotonic())

    def expire_peers(self) -> None:
        now = time.monotonic()
        for sender_id in [sender_id for sender_id, peer in self._peers.items() if peer.expires_at < now]:
            del self._peers[sender_id]
            self._scheduler.registry.set_remote_prompts(sender_id, {}, now)
            self._write_remote_loads()

    def _write_remote_loads(self) -> None:
        loads = [peer.loads for peer in self._peers.values()]
        self._scheduler.registry.set_remote_loads(loads, time.monotonic())

    def _add_local_record(self, key: str, record: bytes) -> None:
        timestamp = time.time()
        self.journals[key].add_record(record, timestamp)
        self.publish_outbox.add_record(key, record, timestamp)
        self.store_outbox.add_record(key, record, timestamp)

    def _set_replicas(self, names: Collection[str]) -> None:
        for name in self._placement_keys.keys() - names:
            del self.journals[self._placement_keys.pop(name)]
        for name in names - self._placement_keys.keys():
            self._create_placement_journal(name, started_at=None)

    def _create_placement_journal(self, name: str, started_at: float | None) -> None:
        key = self._placement_keys[name] = f"{KEY_PREFIX}:claims:{name}:{started_at or 0}"
        self.journals[key] = Journal(
            MAX_PLACEMENTS_PER_REPLICA, MAX_PLACEMENT_BYTES_PER_REPLICA, PLACEMENTS_TTL_S
        )
        self.store_outbox.flush_due.set()

    def _on_engine_process_seen(self, event: EngineProcessSeen) -> None:
        if previous_key := self._placement_keys.get(event.replica):
            del self.journals[previous_key]
            self.publish_outbox.records.pop(previous_key, None)
            self.store_outbox.records.pop(previous_key, None)
            if event.has_restarted:
                self.obsolete_keys.add(previous_key)
        self._create_placement_journal(event.replica, event.started_at)

    def _on_placement_recorded(self, event: PlacementRecorded) -> None:
        self._add_local_record(self._placement_keys[event.record.replica], _encode(event.record))

    def _on_load_changed(self, event: LoadChanged) -> None:
        if self._peers:
            self.publish_outbox.flush_due.set()


def _is_valid_placement(placement: PlacementRecord) -> bool:
    size = placement.size
    return 0 <= size <= BLOCK_OFFSETS[-1] and len(placement.hashes) == bisect_left(BLOCK_OFFSETS, size)
