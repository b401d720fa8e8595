"""A queued stream gets its 200 and SSE comments. Both replicas are busy until a test releases them."""

import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import anthropic
import openai
import pytest

from loadtests.support.processes import TIMEOUT_S, wait_until
from tests.proxy.conftest import QUEUE_WHEN_BUSY
from tests.proxy.test_queueing import send_uncached_prompt, wait_for_queue_length
from tests.support.http_client import get
from tests.support.scripted_replica import (
    DONE,
    STREAM_HEAD,
    TOKEN,
    build_chat,
    build_raw_request,
    connect,
    encode_chunk,
    read_response,
    read_to_close,
    read_until,
)
from tests.support.sdks import APIS, SdkClient

COMMENT = b": keep-alive\n\n"
PROXY_SETTINGS = {
    "names": "ab",
    "constants": {
        **QUEUE_WHEN_BUSY,
        "protocol.limits.KEEP_ALIVE_DELAY_S": 0.02,
        "protocol.limits.KEEP_ALIVE_INTERVAL_S": 0.02,
    },
    "cors_origins": ["*"],
}
SDK_ERRORS = openai.APIError, anthropic.APIStatusError
EVENTS = {
    "chat": [{"choices": [{"delta": {"content": "hi"}, "finish_reason": "stop"}]}],
    "completions": [{"choices": [{"text": "hi", "finish_reason": "stop"}]}],
    "messages": [
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "hi"}},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}},
        {"type": "message_stop"},
    ],
    "responses": [
        {"type": "response.output_text.delta", "delta": "hi"},
        {"type": "response.completed", "response": {"status": "completed"}},
    ],
}
_random = random.Random(1)


def build_prompt():
    return _random.randbytes(7000).hex()


def encode_stream(events):
    lines = [(f"event: {e['type']}\n" if "type" in e else "") + f"data: {json.dumps(e)}\n\n" for e in events]
    return STREAM_HEAD + encode_chunk("".join(lines).encode()) + encode_chunk(b"")


def list_calls(proxy):
    return [call for replica in proxy.replicas.values() for call in replica.calls]


def occupy_replicas(proxy, stack):
    """Returns `release(*scripts)`, which frees the replicas. Each later call takes the next script."""
    released = threading.Event()
    stack.callback(released.set)
    for replica in proxy.replicas.values():
        replica.script = lambda call: (released.wait(), call.send_stream())
    clients = [send_uncached_prompt(proxy, stack) for _ in proxy.replicas]
    wait_until(lambda: all(replica.calls for replica in proxy.replicas.values()))

    def release(*scripts):
        remaining = list(scripts)
        for replica in proxy.replicas.values():
            replica.script = lambda call: remaining.pop(0)(call)
        released.set()
        for client in clients:
            read_response(client).read()

    return release


def open_stream(proxy, stack, api):
    """Returns once the SDK has the response's head."""
    client = stack.enter_context(closing(SdkClient(proxy.url, "m")))
    prompt, fields = build_prompt(), {"model": "m", "stream": True, "timeout": TIMEOUT_S}
    messages = [{"role": "user", "content": prompt}]
    match api:
        case "chat":
            return client.openai.chat.completions.create(messages=messages, **fields)
        case "completions":
            return client.openai.completions.with_raw_response.create(prompt=prompt, **fields).parse()
        case "messages":
            return client.anthropic.messages.create(messages=messages, max_tokens=16, **fields)
    return client.openai.responses.create(input=prompt, **fields)


def get_logged_status(proxy, request_id):
    url = f"{proxy.router.admin_url}/decisions/{request_id}"
    wait_until(lambda: get(url).status == 200)
    return get(url).json()["status"]


def assert_stream_raises(proxy, stream, message, status):
    with pytest.raises(SDK_ERRORS, match=message):
        list(stream)
    assert get_logged_status(proxy, stream.response.headers["X-Request-Id"]) == status


def send_busy_response(call):
    call.send_json({"error": {"message": "The queue is full"}}, 503)


@pytest.mark.parametrize("api", APIS)
def test_sdk_reads_the_replicas_stream_after_the_comments_and_a_retry(proxy, stack, api):
    release = occupy_replicas(proxy, stack)
    stream = open_stream(proxy, stack, api)
    assert len(list_calls(proxy)) == 2
    release(send_busy_response, lambda call: call.send(encode_stream(EVENTS[api])))
    assert [event.model_dump(exclude_unset=True) for event in stream] == EVENTS[api]
    assert get_logged_status(proxy, stream.response.headers["X-Request-Id"]) == 200


@pytest.mark.parametrize("api", APIS)
def test_sdk_raises_with_the_message_of_a_replicas_error(proxy, stack, api):
    release = occupy_replicas(proxy, stack)
    stream = open_stream(proxy, stack, api)
    release(lambda call: call.send_json({"error": {"message": "max_tokens is too large"}}, 400))
    assert_stream_raises(proxy, stream, "max_tokens is too large", 400)


def test_sdk_raises_on_a_rejection_at_max_hold(start_proxy, stack):
    proxy = start_proxy(**PROXY_SETTINGS, max_hold=0.5, on_max_hold="reject")
    occupy_replicas(proxy, stack)
    with ThreadPoolExecutor() as pool:
        streams = list(pool.map(lambda api: open_stream(proxy, stack, api), APIS))
    for stream in streams:
        assert_stream_raises(proxy, stream, r"within max_hold\. Retry after \d+ s", 429)


@pytest.mark.parametrize(
    ("scripts", "message", "status"),
    [
        ([send_busy_response] * 2, "The queue is full", 503),
        ([lambda call: call.send_json({"detail": "x" * 300_000}, 422)], "^x{2000}$", 422),
        ([lambda call: call.send(b"HTTP/1.1 500 X\r\ncontent-length: 5\r\n\r\nOops\n")], "^Oops$", 500),
        ([lambda call: call.send_json({"choices": []})], "200 with no event stream", 502),
        ([lambda call: call.close()], "no valid response", 502),
        ([lambda call: (call.send(STREAM_HEAD), call.close())], "no valid response", 502),
    ],
    ids=["all busy", "large body", "plain text", "not a stream", "closed", "closed after its head"],
)
def test_every_other_failure_is_an_error_event(start_proxy, stack, scripts, message, status):
    proxy = start_proxy(**PROXY_SETTINGS)  # Its own, since failures eject replicas.
    release = occupy_replicas(proxy, stack)
    stream = open_stream(proxy, stack, "chat")
    release(*scripts)
    assert_stream_raises(proxy, stream, message, status)


def test_comments_repeat_until_the_first_event_and_the_connection_is_reusable(proxy, stack):
    release = occupy_replicas(proxy, stack)
    client = send_uncached_prompt(proxy, stack, "Origin: https://example.com\r\n")
    response = read_response(client)
    assert (response.status, response.headers.get_content_type()) == (200, "text/event-stream")
    assert response.headers["Access-Control-Allow-Origin"] == "*"
    assert response.headers["X-Accel-Buffering"] == "no"
    assert "X-Router-Replica" not in response.headers
    assert response.read(3 * len(COMMENT)) == 3 * COMMENT
    body = TOKEN + DONE  # With a Content-Length, which the client must not get.
    head = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ncontent-length: %d\r\n\r\n" % len(body)
    release(lambda call: call.send(head + body))
    assert response.read().replace(COMMENT, b"") == body
    client.sendall(b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n")
    assert read_response(client).status == 200


def test_http_10_client_gets_the_stream_unchunked(proxy, stack):
    release = occupy_replicas(proxy, stack)
    client = stack.enter_context(connect(proxy.router))
    client.sendall(build_raw_request(build_chat(build_prompt(), stream=True), version="1.0"))
    received = read_until(client, COMMENT)
    release(lambda call: call.send_stream())
    body = (received + read_to_close(client)).partition(b"\r\n\r\n")[2]
    assert body.replace(COMMENT, b"") == TOKEN + DONE


def test_unstreamed_request_gets_the_replicas_own_status_and_a_disconnect_is_logged(proxy, stack):
    release = occupy_replicas(proxy, stack)
    unstreamed = stack.enter_context(connect(proxy.router))
    unstreamed.sendall(build_raw_request(build_chat(build_prompt())))
    wait_for_queue_length(proxy, 1)
    streamed = send_uncached_prompt(proxy, stack, "X-Request-Id: disconnected\r\n")
    read_until(streamed, COMMENT)  # So the first request has also waited for KEEP_ALIVE_DELAY_S.
    streamed.close()
    assert get_logged_status(proxy, "disconnected") == 499
    release(lambda call: call.send_json(status=400))
    assert read_response(unstreamed).status == 400
