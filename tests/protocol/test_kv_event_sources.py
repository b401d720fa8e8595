import json

import pytest

from prefix_router.protocol.kv_events import (
    EventSource,
    parse_event_sources,
    resolve_endpoint,
    resolve_source,
)


def test_only_enabled_zmq_publishers_are_listed():
    enabled = {"enable_kv_cache_events": True, "publisher": "zmq", "endpoint": "tcp://*:5557", "hwm": 1}
    body = {
        "0": enabled | {"replay_endpoint": "tcp://*:5657", "topic": "kv"},
        "1": enabled | {"enable_kv_cache_events": False},
        "2": enabled | {"publisher": "null"},
        "3": enabled | {"replay_endpoint": None},
    }
    assert parse_event_sources(json.dumps(body).encode()) == {
        0: EventSource("tcp://*:5557", "tcp://*:5657", "kv"),
        3: EventSource("tcp://*:5557"),
    }


@pytest.mark.parametrize("body", [b"", b"{}", b"[]", b"<html>", b'{"detail": "Not Found"}', b'{"0": {}}'])
def test_other_responses_list_no_source(body):
    assert parse_event_sources(body) == {}


@pytest.mark.parametrize(
    ("endpoint", "replica_url", "expected"),
    [
        ("tcp://*:5557", "http://replica.test:8000/base", "tcp://replica.test:5557"),
        ("tcp://other.test:5557", "https://replica.test", "tcp://replica.test:5557"),
        ("tcp://[::]:5557", "http://[::1]:8000", "tcp://[::1]:5557"),
        ("tcp://*:0", "http://replica.test", None),
        ("tcp://*:70000", "http://replica.test", None),
        ("inproc://events", "http://127.0.0.1:8000", None),
        ("ipc:///run/events", "http://127.0.0.1:8000", "ipc:///run/events"),
        ("ipc:///run/events", "http://localhost:8000", "ipc:///run/events"),
        ("ipc:///run/events", "http://replica.test", None),
    ],
)
def test_the_address_is_on_the_replica_host(endpoint, replica_url, expected):
    assert resolve_endpoint(endpoint, replica_url) == expected


def test_a_source_needs_its_publisher_but_not_its_replay_socket():
    url = "http://replica.test"
    assert resolve_source(EventSource("ipc:///run/events", "tcp://*:5657"), url) is None
    assert resolve_source(EventSource("tcp://*:5557", "ipc:///run/replay", "kv"), url) == EventSource(
        "tcp://replica.test:5557", None, "kv"
    )
