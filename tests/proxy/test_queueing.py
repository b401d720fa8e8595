"""Queueing as a client sees it. A request waits whenever the replica is busy, and the queue takes one."""

import json
import random
import select
import threading

import pytest

from loadtests.support.processes import TIMEOUT_S, wait_until
from tests.proxy.conftest import QUEUE_WHEN_BUSY
from tests.support.http_client import get
from tests.support.scripted_replica import build_chat, build_raw_request, connect, read_response

PROXY_SETTINGS = {"names": "a", "constants": QUEUE_WHEN_BUSY | {"scheduling.queue.MAX_QUEUED_REQUESTS": 1}}
_random = random.Random(0)


def send_uncached_prompt(proxy, stack, headers=""):
    client = stack.enter_context(connect(proxy.router))
    client.sendall(build_raw_request(build_chat(_random.randbytes(7000).hex(), stream=True), headers=headers))
    return client


def occupy_replica(proxy, stack, headers=""):
    """Returns a function that lets the replica finish."""
    finish = threading.Event()
    stack.callback(finish.set)
    proxy.a.script = lambda call: (finish.wait(), call.send_stream())
    send_uncached_prompt(proxy, stack, headers)
    wait_until(lambda: proxy.a.calls)
    return finish.set


def queue_one_request(proxy, stack):
    """Of two requests, one is rejected, which shows that the other is queued."""
    clients = [send_uncached_prompt(proxy, stack), send_uncached_prompt(proxy, stack)]
    [rejected, *_], _, _ = select.select(clients, [], [], TIMEOUT_S)
    clients.remove(rejected)
    return clients[0], read_response(rejected)


def wait_for_queue_length(proxy, count):
    wait_until(lambda: get(f"{proxy.router.admin_url}/status").json()["held"] == count)


def test_queued_request_is_dispatched_when_capacity_frees_and_overflow_gets_429(proxy, stack):
    finish = occupy_replica(proxy, stack)
    queued, read_error = queue_one_request(proxy, stack)
    assert (read_error.status, read_error.headers["Retry-After"]) == (429, "1")
    assert json.load(read_error)["error"]["type"] == "rate_limit_error"
    assert len(proxy.a.calls) == 1
    finish()
    response = read_response(queued)
    assert (response.status, response.headers["X-Router-Replica"]) == (200, "a")
    assert response.read().endswith(b"[DONE]\n\n")


def test_disconnect_removes_a_queued_request(proxy, stack):
    finish = occupy_replica(proxy, stack)
    disconnecting, _ = queue_one_request(proxy, stack)
    disconnecting.close()
    wait_for_queue_length(proxy, 0)
    queued, _ = queue_one_request(proxy, stack)
    finish()
    assert read_response(queued).status == 200
    assert len(proxy.a.calls) == 2


@pytest.mark.parametrize(("max_hold", "min_ms"), [(0.3, 250), (0, 0)])
def test_request_is_dispatched_at_max_hold_and_reports_its_queue_time(start_proxy, stack, max_hold, min_ms):
    proxy = start_proxy(**PROXY_SETTINGS, max_hold=max_hold)
    finish = occupy_replica(proxy, stack)
    queued = send_uncached_prompt(proxy, stack)
    wait_until(lambda: len(proxy.a.calls) == 2)
    finish()
    queued_ms = int(read_response(queued).headers["X-Router-Held-Ms"])
    assert queued_ms >= min_ms
    assert bool(queued_ms) == bool(max_hold)


def test_priority_orders_a_tenants_requests_and_no_tenant_fills_the_queue(start_proxy, stack):
    tenants = {name: {"api_keys": [name]} for name in ("acme", "zen")}
    proxy = start_proxy(
        "a",
        constants=QUEUE_WHEN_BUSY | {"scheduling.queue.MAX_QUEUED_REQUESTS": 4},
        tenants=tenants,
        salt_secret="0" * 64,
    )
    finish = occupy_replica(proxy, stack, "x-api-key: zen\r\n")
    queued = []
    for priority in 5, -5:
        queued.append(
            send_uncached_prompt(
                proxy,
                stack,
                f"x-api-key: acme\r\nX-Vllm-Priority: {priority}\r\nX-Request-Id: {priority}\r\n",
            )
        )
        wait_for_queue_length(proxy, len(queued))
    assert read_response(send_uncached_prompt(proxy, stack, "x-api-key: acme\r\n")).status == 429
    queued.append(send_uncached_prompt(proxy, stack, "x-api-key: zen\r\n"))
    wait_for_queue_length(proxy, 3)
    finish()
    assert [read_response(client).status for client in queued] == [200] * 3
    acme_calls = [call for call in proxy.a.calls if call.headers["X-Request-Id"] in ("5", "-5")]
    assert [call.headers["X-Request-Id"] for call in acme_calls] == ["-5", "5"]


def test_on_max_hold_is_reloaded_and_a_tenant_has_its_own_max_hold(start_proxy, stack):
    tenants = {"acme": {"api_keys": ["acme"], "max_hold": 0.1}, "zen": {"api_keys": ["zen"]}}
    proxy = start_proxy("a", constants=QUEUE_WHEN_BUSY, tenants=tenants, salt_secret="0" * 64)
    proxy.router.update_config(on_max_hold="reject")
    wait_until(lambda: "Reloaded" in proxy.router.process.read_output())
    finish = occupy_replica(proxy, stack, "x-api-key: zen\r\n")
    queued = send_uncached_prompt(proxy, stack, "x-api-key: zen\r\n")
    rejection = read_response(send_uncached_prompt(proxy, stack, "x-api-key: acme\r\n"))
    assert rejection.status == 429
    assert int(rejection.headers["Retry-After"]) >= 1
    assert "max_hold" in json.load(rejection)["error"]["message"]
    finish()
    assert read_response(queued).status == 200
