"""Bytes and headers through a real router, for every kind of client and response."""

import http.client
import json
import socket
import threading
import time

import anthropic
import openai
import psutil
import pytest

from loadtests.support.processes import wait_until
from prefix_router.protocol.prompt import CONVERSATION_HEADERS
from tests.support.http_client import get, post, send_request
from tests.support.scripted_replica import (
    CHAT,
    DONE,
    STREAM_HEAD,
    TOKEN,
    ReplicaCall,
    build_chat,
    build_raw_request,
    connect,
    encode_chunk,
    read_response,
    read_to_close,
    read_until,
)

PROXY_SETTINGS = {"names": "a"}
CLOSING_HEAD = b"HTTP/1.0 200 OK\r\ncontent-type: text/event-stream\r\n\r\n"


def close_mid_stream(call):
    call.send(STREAM_HEAD + encode_chunk(TOKEN))
    call.close()


@pytest.mark.parametrize(
    "path",
    [
        *(CHAT, "/v1/completions", "/v1/messages", "/v1/messages/count_tokens", "/v1/responses"),
        *("/v1/embeddings", "/v1/score", "/score", "/v1/rerank", "/v2/rerank", "/rerank"),
        *("/v1/audio/transcriptions", "/v1/audio/translations", "/tokenize", "/detokenize"),
    ],
)
def test_route_passes_its_bytes_unchanged(proxy, path):
    body = '{ "model" : "m",\n"prompt":"caf\\u00e9 é", "n": 1.00 }'.encode()
    proxy.a.script = lambda call: call.send_json({"ok": 1}, 201)
    response = post(f"{proxy.url}{path}?beta=true&x=%2F", body)
    assert (response.status, response.body) == (201, b'{"ok": 1}')
    assert [(call.target, call.body) for call in proxy.a.calls] == [(f"{path}?beta=true&x=%2F", body)]


@pytest.mark.parametrize(
    "target",
    [
        *("/invocations", "/metrics", "/sleep", "/v1/load_lora_adapter", "/v1/chat/completions/render", "/"),
        *("//v1/chat/completions", "/v1/chat/completions/", "/V1/chat/completions", "/v1/%63ompletions"),
        *("/v1/completions/../../invocations", "/v1/completions;x", "http://x/invocations"),
        *("/v1/responses/..", "/v1/responses/%2e%2e/cancel", "/v1/responses/..%2f..%2fsleep"),
        *("/v1/responses/..%252fsleep", "/v1/responses/a%5cb", "/v1/responses/a%0d%0ab", "/v1/responses/a/b"),
    ],
)
def test_any_other_path_is_rejected(proxy, target):
    for method in "GET", "POST":
        with connect(proxy.router) as client:
            client.sendall(build_raw_request(target=target, method=method))
            response = read_response(client)
            assert response.status == 404
            assert "does not serve" in json.load(response)["error"]["message"]
    assert not proxy.a.calls


def test_own_errors_have_the_calling_apis_shape(proxy):
    error = post(proxy.url + CHAT, build_chat(model="other")).json()["error"]
    assert (error["code"], error["message"]) == (404, "No replica serves the model 'other'.")
    assert post(f"{proxy.url}/v1/messages", build_chat(model="other")).json() == {
        "type": "error",
        "error": {"type": "not_found_error", "message": error["message"]},
    }
    assert send_request("DELETE", proxy.url + CHAT).status == 405
    assert get(f"{proxy.url}/health").status == send_request("HEAD", f"{proxy.url}/ready").status == 200


def test_hop_by_hop_headers_are_dropped_and_others_forwarded(proxy):
    proxy.a.script = lambda call: call.send_json(
        headers=b"Connection: x-hop\r\nX-Hop: 1\r\nKeep-Alive: timeout=5\r\nX-Router-Replica: forged\r\n"
        b"Set-Cookie: a=1\r\nSet-Cookie: b=2\r\nAccess-Control-Allow-Origin: *\r\nx-request-id: theirs\r\n"
    )
    sent = {"Connection": "X-Private", "X-Private": "1", "TE": "trailers", "Proxy-Authorization": "p"}
    kept = {"Authorization": "Bearer k", "x-api-key": "k", "traceparent": "00-1-2-01", "X-Request-Id": "mine"}
    headers = post(proxy.url + CHAT, build_chat(), sent | kept).headers
    seen = proxy.a.calls[0].headers
    assert {name: seen[name] for name in sent | kept} == dict.fromkeys(sent) | kept
    assert seen["Host"] == proxy.a.url.removeprefix("http://")
    assert headers.get_all("Set-Cookie") == ["a=1", "b=2"]
    assert headers.get_all("X-Router-Replica") == ["a"]
    assert headers.get_all("X-Request-Id") == ["mine"]
    assert headers["X-Router-Held-Ms"] == "0"
    assert headers["X-Router-Reason"]
    assert not {"X-Hop", "Keep-Alive", "Access-Control-Allow-Origin", "X-Accel-Buffering"} & set(headers)


@pytest.mark.parametrize("header", CONVERSATION_HEADERS)
def test_conversation_header_overrides_the_body(proxy, header):
    def get_routing_reason(**fields):
        response = post(f"{proxy.url}/v1/embeddings", fields, {header.title(): f"by {header}"})
        return response.headers["X-Router-Reason"]

    assert (get_routing_reason(session_id="one"), get_routing_reason(session_id="two")) == (
        "least_load",
        "conversation",
    )


def test_each_event_arrives_before_the_next_is_sent(proxy):
    seen = threading.Semaphore(0)

    def handle_call(call):
        for piece in STREAM_HEAD, encode_chunk(TOKEN), encode_chunk(DONE) + encode_chunk(b""):
            call.send(piece)
            seen.acquire()

    proxy.a.script = handle_call
    with connect(proxy.router) as client:
        client.sendall(build_raw_request())
        for marker in b"X-Accel-Buffering: no", TOKEN, b"0\r\n\r\n":
            read_until(client, marker)
            seen.release()


def test_http_1_0_client_gets_no_chunks(proxy):
    proxy.a.script = ReplicaCall.send_stream
    with connect(proxy.router) as client:
        client.sendall(build_raw_request(version="1.0", headers="Connection: keep-alive\r\n"))
        assert read_to_close(client).partition(b"\r\n\r\n")[2] == TOKEN + DONE


def test_http_1_0_client_may_keep_its_connection(proxy):
    with connect(proxy.router) as client:
        for _ in range(2):
            client.sendall(build_raw_request(version="1.0", headers="Connection: keep-alive\r\n"))
            assert b"Connection: keep-alive" in read_until(client, b"{}")


def test_pipelined_requests_get_responses_in_order(proxy):
    proxy.a.script = lambda call: call.send_json(json.loads(call.body)["user"])
    requests = [build_raw_request(build_chat(user=f"<{index}>")) for index in range(40)]
    with connect(proxy.router) as client:
        client.sendall(
            b"".join(requests) + build_raw_request(target="/none", headers="Connection: close\r\n")
        )
        responses = read_to_close(client).split(b"HTTP/1.1 ")[1:]
    assert [response.rpartition(b"\n")[2] for response in responses[:-1]] == [
        b'"<%d>"' % n for n in range(40)
    ]
    assert responses[-1].startswith(b"404")


def test_pipelined_local_responses_do_not_starve_other_clients(start_proxy):
    proxy = start_proxy("a", log_requests=True)
    process, unknown_model_request = (
        psutil.Process(proxy.router.process.pid),
        build_raw_request(build_chat(model="none")),
    )
    with connect(proxy.router) as pipelining, connect(proxy.router) as single:
        for client in single, pipelining:
            client.sendall(unknown_model_request)
            read_response(client).read()
        process.suspend()  # So that it finds both clients waiting.
        wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
        pipelining.sendall(
            unknown_model_request * 50
            + build_raw_request(build_chat(model="none"), headers="X-Request-Id: pipelining\r\n")
        )
        single.sendall(build_raw_request(build_chat(model="none"), headers="X-Request-Id: single\r\n"))
        process.resume()
        output = proxy.router.process.read_output
        wait_until(lambda: "pipelining" in output() and "single" in output())
    assert output().index("single") < output().index("pipelining")


def test_chunked_body_is_sent_after_100_continue(proxy):
    body = json.dumps(build_chat()).encode()
    with connect(proxy.router) as client:
        head = (
            f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\nExpect: 100-continue\r\n\r\n"
        )
        client.sendall(head.encode())
        assert read_until(client, b"\r\n\r\n").startswith(b"HTTP/1.1 100")
        client.sendall(encode_chunk(body[:9]) + encode_chunk(body[9:]) + encode_chunk(b""))
        assert read_response(client).status == 200
    [seen] = proxy.a.calls
    assert (seen.body, seen.headers["Expect"], seen.headers["Transfer-Encoding"]) == (body, None, None)


def test_offer_to_upgrade_to_http_2_is_ignored(proxy):
    offer = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAA\r\n"
    with connect(proxy.router) as client:
        client.sendall(build_raw_request(headers=offer))
        assert read_response(client).status == 200
    assert json.loads(proxy.a.calls[0].body) == build_chat()


def test_interim_responses_and_trailers_are_dropped(proxy):
    proxy.a.script = lambda call: call.send(
        b"HTTP/1.1 103 Early Hints\r\nLink: x\r\n\r\n"
        + STREAM_HEAD
        + encode_chunk(DONE)
        + b"0\r\nX-Late: 1\r\n\r\n"
    )
    response = post(proxy.url + CHAT, build_chat())
    assert (response.status, response.body, response.headers["Link"]) == (200, DONE, None)


def test_close_delimited_stream_requires_a_terminal_event(proxy):
    def create_raw_script(data):
        return lambda call: (call.send(data), call.close())

    proxy.a.script = create_raw_script(b"HTTP/1.0 200 OK\r\n\r\n{}")
    assert post(proxy.url + CHAT, build_chat()).body == b"{}"
    proxy.a.script = create_raw_script(CLOSING_HEAD + TOKEN + DONE)
    assert post(proxy.url + CHAT, build_chat()).body == TOKEN + DONE
    proxy.a.script = create_raw_script(CLOSING_HEAD + TOKEN)
    with pytest.raises(http.client.IncompleteRead):
        post(proxy.url + CHAT, build_chat())


def test_replica_death_mid_response_raises_in_the_sdks(proxy):
    proxy.a.script = close_mid_stream
    with openai.OpenAI(base_url=f"{proxy.url}/v1", api_key="k") as client:
        events = client.chat.completions.create(**build_chat(), stream=True)
        assert next(events).choices[0].delta.content == "hi"
        with pytest.raises(Exception, match=r"incomplete chunked read|Connection error"):
            next(events)
    with anthropic.Anthropic(base_url=proxy.url, api_key="k") as client:
        events = client.messages.create(**build_chat(), max_tokens=9, stream=True)
        with pytest.raises(Exception, match=r"incomplete chunked read|Connection error"):
            list(events)
    assert len(proxy.a.calls) == 2


def test_http_1_0_client_is_reset_when_the_replica_dies(proxy):
    proxy.a.script = close_mid_stream
    with connect(proxy.router) as client, pytest.raises(ConnectionResetError):
        client.sendall(build_raw_request(version="1.0"))
        read_to_close(client)


@pytest.mark.parametrize("sent", [b"", STREAM_HEAD, STREAM_HEAD + encode_chunk(TOKEN)])
def test_client_disconnect_closes_the_upstream_connection(proxy, sent):
    stopped = threading.Event()
    proxy.a.script = lambda call: (
        call.send(sent),
        call.wait_for_close(),
        stopped.set(),
    )
    with connect(proxy.router) as client:
        client.sendall(build_raw_request())
        wait_until(lambda: proxy.a.calls)
    wait_until(stopped.is_set)


def test_slow_client_applies_backpressure_without_data_loss(proxy):
    piece, pieces, sent = bytes(range(256)) * 256, 1000, []

    def handle_call(call):
        call.send(STREAM_HEAD)
        for _ in range(pieces):
            call.send(encode_chunk(piece))
            sent.append(1)
        call.send(encode_chunk(b"\n" + DONE) + encode_chunk(b""))

    def is_stalled():
        before = len(sent)
        time.sleep(0.3)
        return len(sent) == before > 0

    proxy.a.script = handle_call
    with connect(proxy.router) as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 17)
        client.sendall(build_raw_request())
        wait_until(is_stalled)
        assert len(sent) < pieces * 0.75  # The kernel's own buffers take the rest.
        assert read_response(client).read() == piece * pieces + b"\n" + DONE
    proxy.a.reset()
    assert post(proxy.url + CHAT, build_chat()).status == 200
