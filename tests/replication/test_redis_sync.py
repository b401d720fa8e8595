"""Routers that share a real redis-server."""

import re
import signal
import socket
import socketserver
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import msgspec
import pytest
import redis
import trustme

from loadtests.support.processes import TIMEOUT_S, find_free_port, is_port_open, wait_until
from loadtests.support.sync_messages import SYNC_CHANNEL, parse_sync_message
from prefix_router.replication import redis_sync
from prefix_router.replication.shared_state import SENDER_ID_BYTES, SyncMessage
from tests.replication.router_node import RouterNode
from tests.support.fake_engine import (
    build_vllm_page,
    generate_prompt,
    get_serving_replica,
    post_chat_text,
    wait_for_log,
)
from tests.support.http_client import get, post


@pytest.fixture
def redis_server(start_redis):
    return start_redis()


@pytest.fixture
def redis_client(redis_server):
    with redis.Redis.from_url(redis_server.url) as client:
        yield client


def count_placements(redis_client):
    return sum(redis_client.zcard(key) for key in redis_client.keys("prefix-router:v1:claims:*"))


def start_conversations(router, count=6):
    return {
        prompt: get_serving_replica(router, prompt) for prompt in (generate_prompt() for _ in range(count))
    }


def are_routed_to_owners(router, owners):
    """The hash ring alone would choose the same replica, so the reason is checked too."""
    responses = [post_chat_text(router, prompt + " And then?" * 10).headers for prompt in owners]
    actual = [(response["X-Router-Replica"], response["X-Router-Reason"]) for response in responses]
    return actual == [(owner, "prefix") for owner in owners.values()]


def wait_for_channel_drain(router, redis_client, peer_count):
    """Returns when `router` has processed every message published so far.

    The channel is ordered, so messages from `peer_count` fake peers are a barrier. `peer_count` must exceed
    the router's current number of peers.
    """

    def has_received_barrier():
        for index in range(peer_count):
            sender_id = index.to_bytes(SENDER_ID_BYTES)
            redis_client.publish(SYNC_CHANNEL, sender_id + msgspec.msgpack.encode(SyncMessage({}, {})))
        page = get(f"{router.admin_url}/metrics").body.decode()
        return float(re.search(r"(?m)^\w+_redis_peers (\S+)", page)[1]) >= peer_count

    wait_until(has_received_barrier, "the router to receive the barrier messages")


def test_placements_are_shared_and_survive_a_router_restart(
    start_fast_router, replica_entries, redis_server, redis_client
):
    first, second = (
        start_fast_router(replica_entries, redis=redis_server.url),
        start_fast_router(replica_entries[::-1], redis=redis_server.url),
    )
    owners = start_conversations(first)
    wait_until(lambda: count_placements(redis_client) == len(owners))
    assert are_routed_to_owners(second, owners)
    first.process.kill()
    second.process.kill()
    assert are_routed_to_owners(start_fast_router(replica_entries, redis=redis_server.url), owners)

    for key in redis_client.scan_iter():
        assert key.startswith(b"prefix-router:v1:") and redis_client.ttl(key) > 0
        value = (
            b"".join(redis_client.zrange(key, 0, -1))
            if redis_client.type(key) == b"zset"
            else redis_client.get(key)
        )
        assert not any(prompt[:12].encode() in value for prompt in owners)


def test_router_that_missed_a_replica_restart_ignores_the_old_placements(
    start_fast_router, engines, replica_entries, redis_server, redis_client
):
    router, prompt = start_fast_router(replica_entries, redis=redis_server.url), generate_prompt()
    owner = engines[get_serving_replica(router, prompt)]
    wait_until(lambda: count_placements(redis_client))
    router.process.kill()
    owner.pages["/metrics"] = build_vllm_page(started_at=2.0)
    assert (
        post_chat_text(start_fast_router(replica_entries, redis=redis_server.url), prompt).headers[
            "X-Router-Reason"
        ]
        == "new"
    )


def test_load_is_shared_and_a_killed_routers_load_expires(
    start_fast_router, engines, replica_entries, redis_server
):
    killed_router = start_fast_router(replica_entries[:1], redis=redis_server.url)
    surviving_router = start_fast_router(replica_entries, redis=redis_server.url, policy="least_load")
    engines["a"].generation_enabled.clear()
    with ThreadPoolExecutor() as pool:
        pool.submit(post_chat_text, killed_router)
        wait_until(lambda: engines["a"].requests)
        blocked_generation = engines["a"].generation_enabled
        engines["a"].generation_enabled = engines["b"].generation_enabled
        wait_until(
            lambda: all(get_serving_replica(surviving_router) == "b" for _ in range(6)),
            "the remote load to be applied",
        )
        killed_router.process.kill()
        wait_until(lambda: get_serving_replica(surviving_router) == "a", "the remote load to expire")
        blocked_generation.set()


def test_tenants_stored_response_is_found_through_another_router(
    start_fast_router, start_replicas, redis_server
):
    urls = start_replicas(2).urls
    tenants = {name: {"api_keys": [name]} for name in ("acme", "zen")}
    first, second = (
        start_fast_router(urls, redis=redis_server.url, tenants=tenants, salt_secret="s") for _ in range(2)
    )
    created = post(
        f"{first.url}/v1/responses", {"input": "Hi", "max_output_tokens": 2}, {"x-api-key": "acme"}
    )
    url = f"{second.url}/v1/responses/{created.json()['id']}"
    wait_until(lambda: get(url, {"x-api-key": "acme"}).status == 200)
    assert get(url, {"x-api-key": "zen"}).status == 404


def test_each_fault_fails_no_request_is_logged_once_and_loses_no_placement(
    start_fast_router, start_redis, replica_entries, redis_server, redis_client
):
    first, second = (
        start_fast_router(replica_entries, redis=redis_server.url),
        start_fast_router(replica_entries, redis=redis_server.url),
    )
    faults = {
        "flushed": (redis_client.flushall, lambda: None),
        "full": (
            lambda: redis_client.config_set("maxmemory", 1),
            lambda: redis_client.config_set("maxmemory", 0),
        ),
        "no answer": (
            lambda: redis_server.process.send_signal(signal.SIGSTOP),
            lambda: redis_server.process.send_signal(signal.SIGCONT),
        ),
        "Connection": (redis_server.process.kill, lambda: start_redis(port=redis_server.port)),
    }
    placement_count = len(start_conversations(first))
    for fault_count, (expected_text, (inject_fault, clear_fault)) in enumerate(faults.items(), 1):
        wait_until(
            lambda placement_count=placement_count: count_placements(redis_client) == placement_count,
            "every placement to be stored",
        )
        inject_fault()
        owners = start_conversations(first)
        for router in first, second:
            wait_for_log(router, "Redis is unavailable", fault_count)
        clear_fault()
        for router in first, second:
            wait_for_log(router, "Redis is back", fault_count)
        wait_for_channel_drain(second, redis_client, peer_count=2 * fault_count)
        assert are_routed_to_owners(second, owners)
        placement_count += 2 * len(owners)
        warnings = [
            line for line in first.process.read_output().splitlines() if "Redis is unavailable" in line
        ]
        assert len(warnings) == fault_count and expected_text in warnings[-1]
    wait_until(lambda: count_placements(redis_client) == placement_count, "every placement to be stored")


async def test_merge_ends_only_after_the_recovered_records_are_published(
    redis_server, redis_client, monkeypatch
):
    monkeypatch.setattr(redis_sync, "PUBLISH_INTERVAL_S", 3600)  # Only the merge can publish the pin.
    node = RouterNode()
    node.response_affinity.put("resp_1", "r0", "acme")
    with redis_client.pubsub() as subscriber:
        subscriber.subscribe(SYNC_CHANNEL)
        assert subscriber.get_message(timeout=TIMEOUT_S)["type"] == "subscribe"
        async with redis_sync.RedisSync(redis_server.url, node.state):
            redis_client.publish(SYNC_CHANNEL, b"end")
        messages = iter(lambda: subscriber.get_message(timeout=TIMEOUT_S)["data"], b"end")
        assert sum(len(parse_sync_message(data).record_timestamps) for data in messages) == 1


class DelayingProxyHandler(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.create_connection(("127.0.0.1", self.server.redis_port)) as upstream:
            threading.Thread(target=self.forward_bytes, args=(upstream, self.request), daemon=True).start()
            self.forward_bytes(self.request, upstream)

    def forward_bytes(self, source, target):
        with suppress(OSError):
            while data := source.recv(65536):
                time.sleep(0.05)
                target.sendall(data)


def test_slow_redis_delays_writes_without_an_error(
    start_fast_router, replica_entries, redis_server, redis_client
):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), DelayingProxyHandler) as proxy:
        proxy.redis_port, proxy.daemon_threads = redis_server.port, True
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        router = start_fast_router(replica_entries, redis=f"127.0.0.1:{proxy.server_address[1]}")
        start_conversations(router, 30)
        wait_until(lambda: count_placements(redis_client) == 30)
        proxy.shutdown()
    assert "Redis" not in router.process.read_output()


def test_password_and_tls_are_supported_and_errors_omit_the_password(
    start_fast_router, start_redis, replica_entries, tmp_path
):
    authority, port = trustme.CA(), find_free_port()
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "r.pem")
    tls = ["--tls-port", port, "--tls-cert-file", pem, "--tls-key-file", pem, "--tls-auth-clients", "no"]
    plain_port = start_redis("--requirepass", "p@ss/word", *tls).port
    wait_until(lambda: is_port_open(port))
    url = f"rediss://:p%40ss%2Fword@127.0.0.1:{port}/3"

    get_serving_replica(start_fast_router(replica_entries, redis=f"{url}?ssl_ca_certs={ca}"))
    with redis.Redis("127.0.0.1", plain_port, db=3, password="p@ss/word") as redis_client:
        wait_until(lambda: count_placements(redis_client))

    for bad_url, expected_text in (
        (url, "certificate verify failed"),
        (f"redis://:oops@127.0.0.1:{plain_port}", "password"),
    ):
        get_serving_replica(router := start_fast_router(replica_entries, redis=bad_url))
        output = router.process.read_output()
        assert expected_text in output and "oops" not in output and "p%40ss" not in output
