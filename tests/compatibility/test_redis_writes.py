"""A router writes the same Redis state as the release does for the same requests. See `generate_golden`."""

import struct
import time

import pytest

from loadtests.support.processes import ROUTER_COMMAND
from tests.compatibility.capture_redis import capture_redis_load, capture_redis_state, list_published_records
from tests.compatibility.deployment import decode_message
from tests.compatibility.golden_files import infer_schema, read_golden

GOLDEN = read_golden("redis_state")
PINS_KEY = "prefix-router:v1:pins"
TIMESTAMP = struct.Struct(">d")  # The last bytes of a pin: its creation time.


@pytest.fixture(scope="module")
def redis_state(tmp_path_factory):
    started_at = time.time()
    state = capture_redis_state(ROUTER_COMMAND, tmp_path_factory.mktemp("redis"))
    return state | {"started_at": started_at, "ended_at": time.time()}


def strip_timestamp(key, record):
    return record[: -TIMESTAMP.size] if key == PINS_KEY else record


def get_stored_records(state):
    return {
        (key, strip_timestamp(key, bytes.fromhex(record)))
        for key, records in state["sorted_sets"].items()
        for record in records
    }


def get_published_records(state):
    records = list_published_records(map(bytes.fromhex, state["messages"]))
    return {(key, strip_timestamp(key, record)) for key, record in records}


def test_key_names_and_ttls_are_unchanged(redis_state):
    assert redis_state["ttl_hours"] == GOLDEN["ttl_hours"]


def test_stored_record_bytes_are_unchanged(redis_state):
    assert get_stored_records(redis_state) == get_stored_records(GOLDEN)


def test_published_record_bytes_are_unchanged(redis_state):
    assert get_published_records(redis_state) == get_published_records(GOLDEN)


def test_timestamps_are_unix_seconds(redis_state):
    timestamps = [score for records in redis_state["sorted_sets"].values() for score in records.values()]
    for pin in redis_state["sorted_sets"][PINS_KEY]:
        timestamps += TIMESTAMP.unpack(bytes.fromhex(pin)[-TIMESTAMP.size :])
    for message in redis_state["messages"]:
        for records in decode_message(bytes.fromhex(message))["records"].values():
            timestamps += records.values()

    assert redis_state["started_at"] <= min(timestamps) <= max(timestamps) <= redis_state["ended_at"]


def test_cache_salts_are_unchanged_for_a_fixed_secret(redis_state):
    assert redis_state["cache_salts"] == GOLDEN["cache_salts"]


def test_load_message_has_the_released_fields_and_values(tmp_path):
    expected = decode_message(bytes.fromhex(read_golden("redis_load")["message"]))

    actual = decode_message(bytes.fromhex(capture_redis_load(ROUTER_COMMAND, tmp_path)["message"]))

    for name in "held_bytes", "work_lately":  # The release reads them as 0 if they are absent.
        del expected["loads"]["a"][name]
    assert infer_schema(actual) == infer_schema(expected)
    actual_backlog, expected_backlog = (p["loads"]["a"].pop("work_ahead") for p in (actual, expected))
    assert 0 < actual_backlog < 1.25 * expected_backlog  # In bytes of prefill. It falls with wall time.
    assert actual == expected
