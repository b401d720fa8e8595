"""A router acts on the Redis state and messages that the release wrote. See `generate_golden`."""

import time

import msgspec
import pytest

from loadtests.support.processes import wait_until
from tests.compatibility.capture_redis import SMALL_CACHE_BYTES, SMALL_CACHE_TOKENS
from tests.compatibility.deployment import (
    CHANNEL,
    SENDER_ID_BYTES,
    Deployment,
    decode_message,
    encode_message,
    wait_for_in_flight,
)
from tests.compatibility.follow_ups import assert_follow_ups_reach_owners
from tests.compatibility.golden_files import read_golden
from tests.compatibility.request_cases import CHAT, build_chat_body, generate_text, send_request
from tests.support.http_client import get

GOLDEN_STATE = read_golden("redis_state")
GOLDEN_LOAD = read_golden("redis_load")
LOAD_MESSAGE = bytes.fromhex(GOLDEN_LOAD["message"])
LOAD_RECORD = decode_message(LOAD_MESSAGE)["loads"]["a"]
TIGHT_SLO = {"X-Slo-Ttft-Ms": "1"}  # Shorter than any wait for KV memory, whatever speed is learned.


def renew_timestamps(records):
    """Makes `records` recent, so that no test depends on the age of the golden files."""
    return dict.fromkeys(records, time.time() - 10)


def build_load_record(**fields):
    """The release's load record with `fields` replaced and every other field zero."""
    assert fields.keys() <= LOAD_RECORD.keys()
    return {
        name: type(value)(fields[name]) if name in fields else type(value)()
        for name, value in LOAD_RECORD.items()
    }


def test_router_started_on_released_state_routes_follow_ups_to_owners(stack, tmp_path):
    deployment = Deployment(stack, tmp_path)
    for key, records in GOLDEN_STATE["sorted_sets"].items():
        deployment.redis.zadd(key, renew_timestamps(map(bytes.fromhex, records)))

    router = deployment.start_router()
    deployment.wait_for_sync(router)

    assert_follow_ups_reach_owners(router, GOLDEN_STATE["owners"])


def test_router_receiving_released_messages_routes_follow_ups_to_owners(stack, tmp_path):
    deployment = Deployment(stack, tmp_path)
    router = deployment.start_router()
    deployment.wait_for_sync(router)

    for message in map(bytes.fromhex, GOLDEN_STATE["messages"]):
        payload = decode_message(message)
        payload["records"] = {key: renew_timestamps(records) for key, records in payload["records"].items()}
        deployment.redis.publish(CHANNEL, message[:SENDER_ID_BYTES] + msgspec.msgpack.encode(payload))
    # The channel is ordered, so a router that shows this load has applied every earlier message.
    for in_flight in 1, 0:
        load = build_load_record(in_flight=in_flight)
        with deployment.run_peer(encode_message({"loads": {"a": load}, "records": {}})):
            wait_for_in_flight(router, "a", in_flight)

    assert_follow_ups_reach_owners(router, GOLDEN_STATE["owners"])


def test_released_load_message_counts_as_requests_in_flight(stack, tmp_path):
    assert all(LOAD_RECORD.values())
    deployment = Deployment(stack, tmp_path, ["a"])
    router = deployment.start_router()

    with deployment.run_peer(LOAD_MESSAGE):
        wait_for_in_flight(router, "a", LOAD_RECORD["in_flight"])


def test_peer_prefill_backlog_raises_the_replica_cost(stack, tmp_path):
    deployment = Deployment(stack, tmp_path, ["a", "b"])
    router = deployment.start_router()
    loads = {
        "a": build_load_record(in_flight=1, work_ahead=LOAD_RECORD["work_ahead"]),
        "b": build_load_record(in_flight=1),
    }

    with deployment.run_peer(encode_message({"loads": loads, "records": {}})):
        wait_for_in_flight(router, "a", 1)
        send_request(router, CHAT, build_chat_body("model-a", "Hello"), headers={"X-Request-Id": "request-1"})

    scores = wait_until(lambda: get(f"{router.admin_url}/decisions/request-1").json().get("scores"), "scores")
    assert scores["a"] > 2 * scores["b"]


@pytest.mark.parametrize(
    ("field_name", "value", "causes_queueing"),
    [
        ("active_bytes", 3 * SMALL_CACHE_BYTES, True),
        ("work_ahead", 1e7, True),
        ("prompts", LOAD_RECORD["prompts"], True),
        # Only the release acts on these two.
        ("held_bytes", SMALL_CACHE_BYTES, False),
        ("work_lately", SMALL_CACHE_BYTES, False),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_peer_load_field_decides_queueing(stack, tmp_path, field_name, value, causes_queueing):
    deployment = Deployment(stack, tmp_path, ["a"], cache_tokens=SMALL_CACHE_TOKENS)
    router = deployment.start_router(max_hold=0.3)
    deployment.wait_for_sync(router)

    def measure_queued_ms(in_flight, **fields):
        """`in_flight` marks the message."""
        payload = {
            "loads": {"a": build_load_record(in_flight=in_flight, **fields)},
            "records": {GOLDEN_LOAD["claim_key"]: renew_timestamps([bytes.fromhex(GOLDEN_LOAD["claim"])])},
        }
        text = generate_text(f"prompt-{in_flight}", int(0.8 * SMALL_CACHE_BYTES))
        with deployment.run_peer(encode_message(payload)):
            wait_for_in_flight(router, "a", in_flight)
            response = send_request(router, CHAT, build_chat_body("model-a", text), headers=TIGHT_SLO)
        return float(response.headers["X-Router-Held-Ms"])

    assert measure_queued_ms(1) == 0
    assert (measure_queued_ms(2, **{field_name: value}) > 0) is causes_queueing
