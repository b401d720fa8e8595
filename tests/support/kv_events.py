"""Builds KV events in vLLM's encoding, and publishes them from sockets that a test controls."""

import msgspec
import zmq
from xxhash import xxh3_64_intdigest

from prefix_router.kvcache.exact.updates import TableUpdate
from prefix_router.protocol.kv_event_batch import parse_batch
from prefix_router.protocol.kv_events import EventSource

BLOCK_TOKENS = 64
BLOCK_BYTES = 256
CLEARED = {"type": "AllBlocksCleared"}


def hash_engine_blocks(text):
    return [xxh3_64_intdigest(text[:end]) for end in range(BLOCK_BYTES, len(text) + 1, BLOCK_BYTES)]


def build_store(hashes, parent=None, session_id=None, **fields):
    return {
        "type": "BlockStored",
        "block_hashes": hashes,
        "parent_block_hash": parent,
        "token_ids": [7] * BLOCK_TOKENS * len(hashes),
        "block_size": BLOCK_TOKENS,
        "lora_id": None,
        "medium": "GPU",
        "lora_name": None,
        "group_idx": 0,
        "kv_cache_spec_kind": "full_attention",
        "session_id": session_id,
    } | fields


def build_offloads(hashes, medium="CPU", group=0):
    fields = {"medium": medium, "group_idx": group, "block_size": 0, "kv_cache_spec_kind": None}
    return [build_store([block_hash], token_ids=[], **fields) for block_hash in hashes]


def build_removals(hashes, medium="GPU", group=0):
    """Tail first, as vLLM evicts."""
    return [
        {"type": "BlockRemoved", "block_hashes": [block_hash], "medium": medium, "group_idx": group}
        for block_hash in reversed(hashes)
    ]


def encode_batch(events):
    return msgspec.msgpack.encode([0.0, events, 0])


def apply_events(table, events):
    """Returns the update as the worker would receive it, if there is one."""
    table.apply_batch(parse_batch(encode_batch(events)))
    return msgspec.msgpack.decode(msgspec.msgpack.encode(table.pop_update()), type=TableUpdate | None)


class ScriptedPublisher:
    """Nothing happens in the background: `serve_replays` answers the requests that have arrived."""

    def __init__(self, context, source=None, has_replay=True):
        self.buffer = []  # (sequence number, payload)
        self.next_number = 0
        self.publish_socket, self.replay_socket = context.socket(zmq.XPUB), context.socket(zmq.ROUTER)
        self.publish_socket.bind(source.endpoint if source else "tcp://127.0.0.1:0")
        self.replay_socket.bind((source and source.replay_endpoint) or "tcp://127.0.0.1:0")
        self.source = EventSource(
            self.publish_socket.last_endpoint.decode(),
            self.replay_socket.last_endpoint.decode() if has_replay else None,
        )

    def publish(self, payload, is_delivered=True):
        number, self.next_number = self.next_number, self.next_number + 1
        self.buffer.append((number, payload))
        if is_delivered:
            self.publish_socket.send_multipart([b"", number.to_bytes(8), payload])

    def has_new_subscriber(self):
        return bool(self.publish_socket.poll(0)) and self.publish_socket.recv().startswith(b"\x01")

    def serve_replays(self):
        while self.replay_socket.poll(0):
            client, _, start = self.replay_socket.recv_multipart()
            for number, payload in self.buffer:
                if number >= int.from_bytes(start):
                    self.replay_socket.send_multipart([client, b"", b"", number.to_bytes(8), payload])
            self.replay_socket.send_multipart([client, b"", b"", b"\xff" * 8, b""])
