"""Captures what a router writes to Redis for fixed requests. Bytes are returned in hex."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from loadtests.support.processes import wait_until
from tests.compatibility.deployment import Deployment, decode_message, encode_message, get_status
from tests.compatibility.request_cases import (
    CHAT,
    REQUEST_CASES,
    build_chat_body,
    generate_text,
    send_request,
)
from tests.compatibility.stub_engine import BLOCK_HEADER

SMALL_CACHE_TOKENS = 10_000
SMALL_CACHE_BYTES = 4 * SMALL_CACHE_TOKENS  # At the default of 4 bytes per token.


def read_sorted_sets(client):
    """Maps each sorted set's key to its members and their scores, oldest first."""
    return {
        key.decode(): {member.hex(): score for member, score in client.zrange(key, 0, -1, withscores=True)}
        for key in sorted(client.scan_iter(_type="zset"))
    }


def list_published_records(messages):
    """The `(key, record)` pairs in `messages`."""
    return [
        (key, record)
        for message in messages
        for key, records in decode_message(message)["records"].items()
        for record in records
    ]


def list_stored_records(client):
    return [(key, record) for key, records in read_sorted_sets(client).items() for record in records]


def count_placements(records):
    return sum(":claims:" in key for key, _ in set(records))


def capture_redis_state(program, directory):
    """The sorted sets, channel messages, owners and cache salts that result from REQUEST_CASES."""
    with ExitStack() as stack:
        deployment = Deployment(stack, directory, shares_models=False)
        client, read_messages = deployment.redis, deployment.subscribe()
        router = deployment.start_router(program)
        wait_until(read_messages, "the router's first heartbeat")
        owners, cache_salts = {}, {}
        for case in REQUEST_CASES:
            response = case.send(router, case.body)
            assert response.status == 200, f"{case.name}: {response.body}"
            owner = owners[case.name] = response.headers["X-Router-Replica"]
            forwarded_body = deployment.engines[owner].bodies_by_request_id[case.name]
            cache_salts[case.name] = forwarded_body.get("cache_salt")
        # Each request has one placement. The last has no pin, so its placement is written last.
        wait_until(
            lambda: count_placements(list_published_records(read_messages())) == len(REQUEST_CASES),
            f"{len(REQUEST_CASES)} published placements",
        )
        wait_until(
            lambda: count_placements(list_stored_records(client)) == len(REQUEST_CASES),
            f"{len(REQUEST_CASES)} stored placements",
        )
        sorted_sets = read_sorted_sets(client)
        return {
            "owners": owners,
            "cache_salts": cache_salts,
            "sorted_sets": sorted_sets,
            "ttl_hours": {key: round(client.ttl(key) / 3600) for key in sorted_sets},
            "messages": [message.hex() for message in read_messages() if decode_message(message)["records"]],
        }


def capture_redis_load(program, directory):
    """A message whose load record has only non-zero fields, and the placement of its prompt in flight.

    Two identical streams are in prefill on replica `a` and fill over half of its cache. A third is queued,
    which only release 0.1.0 reports.
    """
    with ExitStack() as stack:
        executor = stack.enter_context(ThreadPoolExecutor(3))
        deployment = Deployment(stack, directory, ["a"], cache_tokens=SMALL_CACHE_TOKENS)
        engine, read_messages = deployment.engines["a"], deployment.subscribe()
        router = deployment.start_router(program)
        # A router publishes its load only while it has a peer.
        stack.enter_context(deployment.run_peer(encode_message({"loads": {}, "records": {}})))

        def start_stream(seed):
            body = build_chat_body("model-a", generate_text(seed, SMALL_CACHE_BYTES * 6 // 10), stream=True)
            return executor.submit(send_request, router, CHAT, body, None, {BLOCK_HEADER: "1"})

        def find_load_message():
            for message in read_messages():
                payload = decode_message(message)
                if payload["loads"] and all(payload["loads"]["a"].values()) and not payload["records"]:
                    return message
            return None

        streams = [start_stream("running"), start_stream("running")]
        wait_until(lambda: len(engine.blocked_bodies) == 2, "2 requests to reach the engine")
        streams.append(start_stream("held"))
        wait_until(lambda: get_status(router)["held"] == 1, "1 queued request")
        message = wait_until(find_load_message, "a load record with no zero field")
        engine.unblocked.set()
        assert [stream.result().status for stream in streams] == [200] * 3
        published = wait_until(lambda: list_published_records(read_messages()), "a published placement")
        key, placement = published[0]
        return {"message": message.hex(), "claim_key": key, "claim": placement.hex()}
