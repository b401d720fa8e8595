"""How a router applies another's messages, with no Redis between them."""

import time
from itertools import permutations
from math import inf, nan
from types import SimpleNamespace

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prefix_router.cluster.events import EngineProcessSeen
from prefix_router.protocol.block_hashes import BLOCK_OFFSETS, BlockHashes
from prefix_router.replication import shared_state
from prefix_router.replication.shared_state import (
    KEY_PREFIX,
    LOAD_TTL_S,
    PINS_KEY,
    SENDER_ID_BYTES,
    SyncMessage,
)
from prefix_router.scheduling.placement import LoadSnapshot, PlacementRecord
from prefix_router.scheduling.token_estimator import TokenEstimator
from tests.replication.router_node import RouterNode
from tests.support.scheduler_harness import PART_BYTES, generate_text

PLACEMENTS_KEY = f"{KEY_PREFIX}:claims:r0:0"
BLOCKS = BlockHashes(generate_text("a"))
OUTPUT_BYTES = TokenEstimator().mean_output_bytes
encode = msgspec.msgpack.encode


def create_peers(count):
    """Nodes that have each received a message from every other."""
    nodes = [RouterNode() for _ in range(count)]
    for sender, receiver in permutations(nodes, 2):
        sender.state.publish_outbox.is_open = True
        sender.publish_to(receiver)
    return nodes


def deliver_to_new_node(loads, records):
    node = RouterNode()
    node.state.receive_message(bytes(SENDER_ID_BYTES) + encode(SyncMessage(loads, records)))
    return node


def get_active_bytes(node):
    return node.replica.cache.gpu.active_bytes + node.replica.load.remote.extra_active_bytes


def test_valid_message_is_applied():
    record = encode(PlacementRecord("r0", BLOCKS.hashes, BLOCKS.size, None))
    replica = deliver_to_new_node({"r0": LoadSnapshot(2)}, {PLACEMENTS_KEY: {record: time.time()}}).replica
    assert (replica.load.total_in_flight, replica.cache.gpu.match(BLOCKS)) == (2, (BLOCKS.size, True))


def test_message_has_the_keys_and_field_names_of_state_v1():
    sender, _ = create_peers(2)
    sender.events.publish(EngineProcessSeen("r0", 1.5, has_restarted=False))
    sender.send("a")
    sender.response_affinity.put("resp_1", "r0", "acme")
    [data] = sender.state.pop_messages()
    message = msgspec.msgpack.decode(data[16:])
    assert list(message) == ["loads", "records"]
    load_fields = ["in_flight", "active_bytes", "work_ahead", "prompts"]
    assert list(message["loads"]["r0"]) == load_fields
    assert list(message["records"]) == ["prefix-router:v1:claims:r0:1.5", "prefix-router:v1:pins"]
    [placement], [pin] = (map(msgspec.msgpack.decode, records) for records in message["records"].values())
    assert list(placement) == ["replica", "hashes", "size", "conversation"]
    assert (len(pin[0]), pin[1], pin[2], type(pin[3])) == (16, "r0", "acme", float)


@pytest.mark.parametrize(
    "load",
    [
        LoadSnapshot(in_flight=-100),
        LoadSnapshot(extra_active_bytes=-(10**9)),
        LoadSnapshot(extra_active_bytes=2**63),
        LoadSnapshot(prefill_backlog=nan),
        LoadSnapshot(prefill_backlog=-1e9),
        LoadSnapshot(prefill_backlog=inf),
    ],
)
def test_invalid_load_is_ignored(load):
    node = deliver_to_new_node({"r0": load}, {})
    assert node.complete_request("a").replica.load.remote == LoadSnapshot()


@pytest.mark.parametrize(
    ("key", "record"),
    [
        (PLACEMENTS_KEY, encode(PlacementRecord("r0", BLOCKS.hashes, 64, None))),
        (PLACEMENTS_KEY, encode(PlacementRecord("r0", BLOCKS.hashes, -1, None))),
        (PLACEMENTS_KEY, encode(PlacementRecord("r0", list(range(len(BLOCK_OFFSETS))), 2**40, None))),
        (PLACEMENTS_KEY, encode(PlacementRecord("r0", [], 0, 1)).replace(b"r0", b"\xff\xff")),
        (PINS_KEY, encode([b"digest", "r0", "", 1.0]).replace(b"r0", b"\xff\xff")),
    ],
    ids=["too many blocks", "negative size", "too long", "placement not in UTF-8", "pin not in UTF-8"],
)
def test_invalid_record_is_ignored(key, record):
    cache = deliver_to_new_node({}, {key: {record: time.time()}}).replica.cache.gpu
    assert (cache.idle_bytes, cache.match(BLOCKS)) == (0, (0, False))


def test_message_or_record_that_is_nested_too_deeply_is_ignored():
    nested = b"\x91" * 1_000_000 + b"\x01"
    unknown_field = b"\x81\xa1x" + nested
    extra_item = b"\x95" + encode([b"digest", "r0", "", 1.0])[1:] + nested
    records = {PLACEMENTS_KEY: {unknown_field: 1.0}, PINS_KEY: {extra_item: 1.0}}
    assert deliver_to_new_node({"r0": LoadSnapshot(2)}, records).replica.load.total_in_flight == 2
    state = RouterNode().state
    state.receive_message(bytes(SENDER_ID_BYTES) + unknown_field)
    assert not state.peer_count


def test_rounding_never_makes_a_routers_own_load_invalid():
    sender, receiver = create_peers(2)
    sender.scheduler.max_hold_s = 0
    for count in range(1, 30):
        for submission in [sender.send(count, part, size=700 * count + 300 * part) for part in range(2)]:
            sender.record_first_token(submission)
        sender.publish_to(receiver)
        assert receiver.replica.load.total_in_flight == 2 * count


def test_remote_request_is_active_until_it_finishes(monkeypatch):
    sender, receiver = create_peers(2)
    monkeypatch.setattr(shared_state, "time", SimpleNamespace(time=time.time, monotonic=lambda: receiver.now))
    submission = sender.start_stream("a")
    sender.publish_to(receiver)
    cache, expected_bytes = receiver.replica.cache.gpu, PART_BYTES + OUTPUT_BYTES
    assert (get_active_bytes(receiver), cache.idle_bytes) == (expected_bytes, 0)
    receiver.now = 30.0
    sender.finish(submission)
    sender.publish_to(receiver)
    assert (get_active_bytes(receiver), cache.idle_bytes, cache.oldest_idle_at) == (0, expected_bytes, 30.0)


def test_prefix_active_through_several_routers_is_counted_once_and_each_output_once():
    receiver, *senders = create_peers(3)
    receiver.start_stream("system", "own")
    for parts in "ab", "aa":
        for sender, part in zip(senders, parts, strict=True):
            sender.start_stream("system", part)
            sender.publish_to(receiver)
    assert get_active_bytes(receiver) == 4 * PART_BYTES + 5 * OUTPUT_BYTES


def test_load_snapshot_excludes_remote_requests():
    sender, receiver = create_peers(2)
    sender.start_stream("b")
    sender.publish_to(receiver)
    receiver.start_stream("a")
    assert receiver.registry.snapshot_load(receiver.now)["r0"].last_hashes == BLOCKS.hashes[-1:]


def test_missed_placement_that_is_read_from_the_store_is_active():
    sender, receiver = create_peers(2)
    sender.start_stream("a")
    [(record, timestamp)] = sender.state.publish_outbox.pop_records()[PLACEMENTS_KEY].items()
    sender.publish_to(receiver)
    receiver.state.merge_remote_record(PLACEMENTS_KEY, record, timestamp)
    assert get_active_bytes(receiver) == PART_BYTES + OUTPUT_BYTES


def test_expired_peers_requests_are_released(monkeypatch):
    sender, receiver = create_peers(2)
    sender.start_stream("a")
    sender.publish_to(receiver)
    after_expiry = time.monotonic() + LOAD_TTL_S + 1
    monkeypatch.setattr(time, "monotonic", lambda: after_expiry)
    receiver.state.expire_peers()
    assert (get_active_bytes(receiver), receiver.replica.cache.gpu.match(BLOCKS)) == (0, (PART_BYTES, True))


# A string of a's and b's starts a request with those parts.
ACTIONS = st.sampled_from(["finish", "publish", "publish", "drop", "reset_cache"]) | st.text(
    "ab", min_size=1, max_size=3
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(st.tuples(st.integers(0, 2), ACTIONS), max_size=40))
def test_no_blocks_stay_active_whichever_messages_are_lost(steps):
    nodes, in_flight = create_peers(3), [[], [], []]
    for index, action in steps:
        node = nodes[index]
        match action:
            case "finish":
                if in_flight[index]:
                    node.finish(in_flight[index].pop(0))
            case "publish":
                node.publish_to(nodes[index - 1])
            case "drop":
                node.state.publish_outbox.pop_records()
            case "reset_cache":
                node.registry.reset_cache("r0")
            case parts:
                in_flight[index].append(node.start_stream(*parts))
    for node, submissions in zip(nodes, in_flight, strict=True):
        for submission in submissions:
            node.finish(submission)
    for sender, receiver in permutations(nodes, 2):
        sender.publish_to(receiver)
    assert [get_active_bytes(node) for node in nodes] == [0, 0, 0]
