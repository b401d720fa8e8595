"""Latency is measured from a request's arrival, and the savings counter never decreases."""

import json
import time

import pytest

from tests.support.http_client import get, get_metric, post
from tests.support.scripted_replica import (
    ReplicaCall,
    build_chat,
    build_raw_request,
    connect,
    read_response,
    run_scripted_replica,
)

DELAY_S = 0.5


def get_decision(router, response):
    return get(f"{router.admin_url}/decisions/{response.headers['X-Request-Id']}").json()


def test_latency_includes_a_failed_attempt(stack, start_router):
    replicas = [stack.enter_context(run_scripted_replica()) for _ in range(2)]
    scripts = [lambda call: (time.sleep(DELAY_S), call.send_json(status=503)), ReplicaCall.send_stream]
    for replica in replicas:
        replica.script = lambda call: scripts.pop(0)(call)
    router = start_router({"replicas": [replica.url for replica in replicas]})
    decision = get_decision(router, post(f"{router.url}/v1/chat/completions", build_chat(stream=True)))
    assert len(decision["tried_before"]) == 1
    assert decision["duration_s"] >= decision["first_token_s"] >= DELAY_S
    assert get_metric(router.admin_url, "prefix_router_time_to_first_token_seconds_sum") >= DELAY_S


def test_latency_includes_the_upload(stack, start_router):
    router = start_router({"replicas": [stack.enter_context(run_scripted_replica()).url]})
    head, _, body = build_raw_request(headers="Expect: 100-continue\r\n").partition(b"\r\n\r\n")
    with connect(router) as client:
        client.sendall(head + b"\r\n\r\n")
        assert b"100 Continue" in client.recv(100)
        time.sleep(DELAY_S)
        client.sendall(body)
        response = read_response(client)
        json.load(response)
    assert get_decision(router, response)["duration_s"] >= DELAY_S


def test_price_reload_does_not_reprice_earlier_savings(stack, start_router):
    replica = stack.enter_context(run_scripted_replica())
    usage = {"prompt_tokens": 1000, "prompt_tokens_details": {"cached_tokens": 500}}
    replica.script = lambda call: call.send_json({"usage": usage})
    router = start_router({"replicas": [replica.url], "prices": {"uncached": 4000, "cached": 0}})

    def assert_saved(expected):
        assert get_metric(router.admin_url, "prefix_router_saved_money_total") == pytest.approx(expected)
        saved = get(f"{router.admin_url}/status").json()["since_start"]["saved"]
        assert saved["estimated_money"] == pytest.approx(expected)

    post(f"{router.url}/v1/chat/completions", build_chat("x" * 4000))
    assert_saved(2)
    router.update_config(prices={"uncached": 1000, "cached": 0})
    router.process.wait_until(lambda: "Reloaded" in router.process.read_output())
    assert_saved(2)
    post(f"{router.url}/v1/chat/completions", build_chat("x" * 4000))
    assert_saved(2.5)
