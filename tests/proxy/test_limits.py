"""Requests over a limit are rejected. Limits that take time or memory to reach are lowered here."""

import gzip
import json
import select
import threading

import psutil
import pytest

from loadtests.support.processes import TIMEOUT_S, wait_until
from prefix_router.cluster.probes import MAX_RESPONSE_BYTES
from prefix_router.protocol import limits
from tests.support.http_client import get, post
from tests.support.scripted_replica import (
    CHAT,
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

PROXY_SETTINGS = {"names": "a", "constants": {"protocol.limits.MAX_BUFFERED_FOR_LARGE_BYTES": 70 << 20}}


def build_request_head(*lines):
    return "\r\n".join([f"POST {CHAT} HTTP/1.1", "Host: x", *lines, "", ""]).encode()


def read_error(client):
    response = read_response(client)
    return response.status, json.load(response)["error"]["message"]


def build_image_chat(size):
    return build_chat([{"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * size}}])


def test_oversized_content_length_is_rejected_before_the_body(proxy):
    with connect(proxy.router) as client:
        client.sendall(
            build_request_head(f"Content-Length: {limits.MAX_BODY_BYTES + 1}", "Expect: 100-continue")
        )
        assert read_error(client) == (413, "The request body is over the limit of 64 MiB.")


def test_chunked_body_is_rejected_when_it_grows_too_large(proxy):
    with connect(proxy.router) as client:
        client.sendall(
            build_request_head("Transfer-Encoding: chunked") + encode_chunk(bytes(limits.MAX_BODY_BYTES + 1))
        )
        assert read_error(client)[0] == 413


def test_large_bodies_cannot_exhaust_the_budget_for_small_ones(proxy):
    finish = threading.Event()
    proxy.a.script = lambda call: (len(call.body) < 1000 or finish.wait(), call.send_json())
    large = build_raw_request(build_image_chat(40 << 20))
    with connect(proxy.router) as first, connect(proxy.router) as second:
        first.sendall(large)
        wait_until(lambda: proxy.a.calls)
        second.sendall(large)
        assert read_error(second) == (503, "The router is already buffering 70 MiB of request bodies.")
        assert post(proxy.url + CHAT, build_chat()).status == 200
        finish.set()
        assert read_response(first).status == 200
    assert large.endswith(proxy.a.calls[0].body)
    assert post(proxy.url + CHAT, build_image_chat(40 << 20)).status == 200


def test_tokens_flow_while_a_large_body_is_being_parsed(proxy):
    assert post(proxy.url + CHAT, build_image_chat(2 << 20)).status == 200
    [parser] = psutil.Process(proxy.router.process.pid).children()
    parser.suspend()  # The parse cannot finish until the test resumes the process.
    with connect(proxy.router) as large, connect(proxy.router) as small:
        large.sendall(build_raw_request(build_image_chat(2 << 20)))
        proxy.a.script = lambda call: call.send_stream()
        small.sendall(build_raw_request())
        read_until(small, TOKEN)
        assert not select.select([large], [], [], 0)[0]
        parser.resume()
        read_until(large, TOKEN)


def test_parser_of_large_bodies_is_replaced_if_it_dies(proxy):
    post(proxy.url + CHAT, build_image_chat(2 << 20))
    [parser] = psutil.Process(proxy.router.process.pid).children()
    parser.kill()
    parser.wait(TIMEOUT_S)
    assert post(proxy.url + CHAT, build_image_chat(2 << 20)).status == 200


@pytest.mark.parametrize("field", ["tools", "messages", "unknown"])
def test_json_nesting_depth_is_limited(proxy, field):
    def build_nested_body(depth, opening, closing):
        return b'{"%b": [%b1%b]}' % (field.encode(), opening * depth, closing * depth)

    assert post(proxy.url + CHAT, build_nested_body(500, b'{"content":', b"}")).status == 200
    response = post(
        proxy.url + CHAT, build_nested_body(500_000, b"[", b"]")
    )  # The limit is the C stack's size.
    assert (response.status, response.json()["error"]["message"]) == (
        400,
        "The request body's JSON is nested too deeply.",
    )


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        (f"Cookie: {'x' * 16_000}\r\n", 200),
        (f"Cookie: {'x' * 17_000}\r\n", 431),
        ("".join(f"h{index}: x\r\n" for index in range(90)), 200),
        ("".join(f"h{index}: x\r\n" for index in range(130)), 431),
        ("Content-Length: 1\r\n", 400),
        ("Transfer-Encoding: chunked\r\n", 400),
    ],
    ids=["long", "too long", "many", "too many", "two lengths", "length and chunks"],
)
def test_oversized_or_conflicting_headers_are_rejected(proxy, headers, status):
    with connect(proxy.router) as client:
        client.sendall(build_raw_request(headers=headers))
        response = read_response(client)
        assert response.status == status
        assert ("error" in json.load(response)) == (status != 200)


def test_broken_chunk_is_rejected(proxy):
    with connect(proxy.router) as client:
        client.sendall(build_request_head("Transfer-Encoding: chunked") + b"zz\r\n")
        assert read_error(client)[0] == 400


def test_chunk_that_breaks_once_the_body_has_begun_is_rejected(proxy):
    with connect(proxy.router) as client:
        client.sendall(
            build_request_head("Transfer-Encoding: chunked", "Expect: 100-continue") + encode_chunk(b"{")
        )
        read_until(client, b"100 Continue\r\n\r\n")
        client.sendall(encode_chunk(b" ") + b"zz\r\n")
        assert read_error(client) == (400, "The request body's chunked encoding is malformed.")
        assert read_to_close(client) == b""
    assert not proxy.a.calls


@pytest.mark.parametrize("compressed", [False, True])
def test_lookup_reads_no_further_than_the_limit(proxy, compressed):
    body = bytes(MAX_RESPONSE_BYTES + 1)
    headers, body = (b"content-encoding: gzip\r\n", gzip.compress(body)) if compressed else (b"", body)

    def respond_endlessly(call):
        proxy.a.script = ReplicaCall.send_json
        call.send(b"HTTP/1.1 200 OK\r\ncontent-length: 999999999\r\n%b\r\n%b" % (headers, body))
        call.wait_for_close()

    proxy.a.script = respond_endlessly
    assert get(f"{proxy.url}/v1/responses/resp_{compressed}").headers["X-Router-Replica"] == "a"


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux can change the limits of another process")
def test_file_descriptor_exhaustion_gives_503_and_ejects_no_replica(start_proxy, stack):
    proxy = start_proxy("a")
    client = stack.enter_context(connect(proxy.router))
    client.sendall(build_raw_request(target="/health", method="GET"))
    read_response(client).read()
    process = psutil.Process(proxy.router.process.pid)
    original_limit = process.rlimit(psutil.RLIMIT_NOFILE)
    process.rlimit(psutil.RLIMIT_NOFILE, (3, original_limit[1]))
    client.sendall(build_raw_request())
    assert read_error(client) == (503, "The router cannot open a connection: Too many open files.")
    process.rlimit(psutil.RLIMIT_NOFILE, original_limit)
    client.sendall(build_raw_request())
    assert read_response(client).status == 200
    assert " is down" not in proxy.router.process.read_output()


def test_slow_uploads_and_stalled_readers_time_out(start_proxy):
    short_timeouts = {
        f"protocol.limits.{name}": 0.5
        for name in ("UPLOAD_WINDOW_S", "CLIENT_IDLE_TIMEOUT_S", "CLIENT_WRITE_TIMEOUT_S")
    }
    proxy = start_proxy("a", constants=short_timeouts)
    stopped = threading.Event()

    def stream_endlessly(call):
        try:
            call.send(STREAM_HEAD)
            for _ in range(2000):
                call.send(encode_chunk(bytes(1 << 16)))
        except ConnectionError:
            stopped.set()

    proxy.a.script = stream_endlessly
    with connect(proxy.router) as reader:
        reader.sendall(build_raw_request())
        with connect(proxy.router) as slow_body:
            slow_body.sendall(build_raw_request()[:-1])
            assert read_error(slow_body) == (408, "The request body came at less than 16 KiB in 0.5 s.")
        with connect(proxy.router) as slow_head:
            slow_head.sendall(build_raw_request()[:30])
            assert read_to_close(slow_head) == b""
        wait_until(stopped.is_set)
