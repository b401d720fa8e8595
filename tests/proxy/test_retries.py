"""Which failures are retried on another replica."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from loadtests.support.processes import wait_until
from tests.support.http_client import get, post
from tests.support.scripted_replica import (
    CHAT,
    STREAM_HEAD,
    ReplicaCall,
    build_chat,
    build_raw_request,
    connect,
    encode_chunk,
    read_until,
)

PROXY_SETTINGS = {"names": "ab", "policy": "round_robin"}


@pytest.fixture
def proxy(proxy):
    """Both replicas are schedulable again, whatever the previous test did."""
    wait_until(
        lambda: {post(proxy.url + CHAT, build_chat()).headers["X-Router-Replica"] for _ in "ab"} == {"a", "b"}
    )
    for replica in proxy.replicas.values():
        replica.reset()
    return proxy


def respond_503(call):
    call.send_json({"error": "the queue is full"}, 503)


def test_503_is_retried_on_another_replica_with_the_same_body(proxy):
    proxy.a.script = respond_503
    responses = [post(proxy.url + CHAT, build_chat(f"turn {index}")) for index in range(2)]
    assert [(response.status, response.headers["X-Router-Replica"]) for response in responses] == [
        (200, "b")
    ] * 2
    assert proxy.a.calls[0].body in [call.body for call in proxy.b.calls]


def test_last_503_is_forwarded_when_every_replica_rejects(proxy):
    proxy.a.script = proxy.b.script = respond_503
    response = post(proxy.url + CHAT, build_chat())
    assert (response.status, response.json()) == (503, {"error": "the queue is full"})
    assert response.headers["Retry-After"] == "1"
    assert len(proxy.a.calls) == len(proxy.b.calls) == 1


@pytest.mark.parametrize("status", [400, 429, 500, 502])
def test_other_statuses_are_not_retried(proxy, status):
    proxy.a.script = proxy.b.script = lambda call: call.send_json({"error": "no"}, status)
    response = post(proxy.url + CHAT, build_chat())
    assert (response.status, response.json()) == (status, {"error": "no"})
    assert len(proxy.a.calls + proxy.b.calls) == 1


@pytest.mark.parametrize(
    "script",
    [
        ReplicaCall.close,
        ReplicaCall.reset,
        lambda call: call.send(b"not HTTP\r\n\r\n"),
        lambda call: (call.send(b"HTTP/1.1 200 OK\r\ncontent-"), call.close()),
        lambda call: call.send(b"HTTP/1.1 200 OK\r\n" + b"x: y\r\n" * 100_000),
    ],
)
def test_delivered_request_is_never_sent_twice(proxy, script):
    proxy.a.script = proxy.b.script = script
    response = post(f"{proxy.url}/v1/messages", build_chat())
    assert response.status == 502
    assert (
        f"Replica {response.headers['X-Router-Replica']} received the request"
        in response.json()["error"]["message"]
    )
    assert len(proxy.a.calls + proxy.b.calls) == 1


def test_stream_error_event_is_forwarded(proxy):
    event = b'data: {"error": {"message": "boom", "code": 500}}\n\n'
    proxy.a.script = proxy.b.script = lambda call: call.send(
        STREAM_HEAD + encode_chunk(event) + encode_chunk(b"")
    )
    assert post(proxy.url + CHAT, build_chat(stream=True)).body == event
    assert len(proxy.a.calls + proxy.b.calls) == 1


def test_no_client_sees_a_replica_close_its_idle_connections(proxy):
    proxy.a.idle_s = proxy.b.idle_s = idle_s = 0.2

    def send_spaced_requests(offset):
        for step in range(5):
            time.sleep(idle_s + (offset + step - 5) / 1000)
            yield post(proxy.url + CHAT, build_chat(f"{offset} {step}")).status

    with ThreadPoolExecutor(6) as pool:
        assert [*pool.map(lambda offset: set(send_spaced_requests(offset)), range(6))] == [{200}] * 6
    bodies = [call.body for call in proxy.a.calls + proxy.b.calls]
    assert len(bodies) == len(set(bodies)) == 30


def test_connections_to_a_replica_are_reused(proxy):
    def is_connection_reused():
        post(proxy.url + CHAT, build_chat())
        return len({call.socket for call in proxy.a.calls}) < len(proxy.a.calls)

    wait_until(is_connection_reused)


def test_more_streams_than_a_librarys_default_pool_are_open_at_once(proxy, stack):
    proxy.a.script = proxy.b.script = lambda call: (call.send(STREAM_HEAD), call.wait_for_close())
    clients = [stack.enter_context(connect(proxy.router)) for _ in range(220)]
    for client in clients:
        client.sendall(build_raw_request())
    for client in clients:
        assert read_until(client, b"\r\n\r\n").startswith(b"HTTP/1.1 200")


def test_dead_replica_fails_no_request_until_none_is_left(start_replicas, start_router):
    first, second = start_replicas(), start_replicas()
    router = start_router({"replicas": [first.url, second.url], "policy": "round_robin"})
    body = json.dumps(build_chat(model="simulated", max_tokens=1)).encode()
    assert [post(router.url + CHAT, body).status for _ in range(4)] == [200] * 4
    first.process.kill()
    assert [post(router.url + CHAT, body).status for _ in range(4)] == [200] * 4
    second.process.kill()
    response = post(router.url + CHAT, body)
    assert (response.status, response.headers["Retry-After"], response.headers["X-Router-Replica"]) == (
        503,
        "1",
        None,
    )
    assert "No replica is available" in response.json()["error"]["message"]
    assert (get(f"{router.url}/ready").status, get(f"{router.url}/health").status) == (503, 200)
