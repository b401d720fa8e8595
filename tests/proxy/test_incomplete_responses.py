"""An abort or failure that an engine reports inside a 200 reaches the SDK as an error."""

import asyncio
import http.client
import json
from contextlib import closing
from itertools import pairwise

import anthropic
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prefix_router.protocol import limits
from prefix_router.protocol.api import Api
from prefix_router.proxy.upstream import Termination
from prefix_router.scheduling.attempt import Outcome
from tests.proxy.fake_transport import feed_reads, read_as_client
from tests.support.http_client import get_metric, post, send_request
from tests.support.scripted_replica import CHAT, DONE, STREAM_HEAD, TOKEN, build_chat, encode_chunk
from tests.support.sdks import SdkClient

PROXY_SETTINGS = {"names": "a"}
USAGE = {"prompt_tokens": 50, "completion_tokens": 3}


def encode_event(**fields):
    name = f"event: {fields['type']}\n" if "type" in fields else ""
    return f"{name}data: {json.dumps(fields)}\n\n".encode()


def build_choices(*finish_reasons, text="hi"):
    choices = [{"text": text, "delta": {}, "finish_reason": reason} for reason in finish_reasons]
    return {"choices": choices, "usage": USAGE}


def build_messages_stream(stop_reason):
    return (
        encode_event(type="content_block_delta", index=0, delta={"type": "text_delta", "text": "hi"})
        + encode_event(type="message_delta", delta={"stop_reason": stop_reason}, usage={"output_tokens": 3})
        + encode_event(type="message_stop")
    )


def build_responses_stream(event_type, status, **fields):
    response = {"id": "resp_1", "status": status, **fields}
    return RESPONSES_TOKEN + encode_event(response=response, type=event_type)


RESPONSES_TOKEN = encode_event(type="response.output_text.delta", delta="hi")
# Client-chosen JSON that an engine repeats verbatim in its response.
DECOY = {"status": "failed", "stop_reason": None, "finish_reason": "abort", "type": "response.failed"}

FAILED_STREAMS = {
    "chat abort": ("chat", TOKEN + encode_event(**build_choices("abort")) + DONE),
    "chat error": ("chat", TOKEN + encode_event(**build_choices("error")) + DONE),
    "chat with no end": ("chat", TOKEN),
    "chat with one choice unfinished": ("chat", encode_event(**build_choices("stop", None))),
    "chat with an empty finish_reason": ("chat", encode_event(**build_choices(""))),
    "responses with a decoy and no end": (
        "responses",
        build_responses_stream("response.created", "queued", metadata={"type": "error"}),
    ),
    "empty": ("chat", b""),
    "completions abort": ("completions", encode_event(**build_choices("stop", "abort")) + DONE),
    "messages abort": ("messages", build_messages_stream(None)),
    "messages unnamed error": ("messages", encode_event(error={"message": "x"})),
    "responses cancelled": ("responses", build_responses_stream("response.completed", "cancelled")),
    "responses failed": ("responses", build_responses_stream("response.failed", "failed")),
    "responses error": ("responses", RESPONSES_TOKEN + encode_event(type="error", message="x", code=None)),
    "responses with no end": ("responses", RESPONSES_TOKEN),
}
COMPLETE_STREAMS = [
    ("chat", TOKEN + encode_event(**build_choices("length", text=json.dumps(DECOY))) + DONE),
    ("chat", TOKEN + encode_event(**build_choices("stop"))),
    ("chat", (TOKEN + DONE).replace(b"\n", b"\r\n")),
    ("messages", build_messages_stream("end_turn")),
    ("responses", build_responses_stream("response.completed", "completed", metadata=DECOY, error=None)),
    ("responses", build_responses_stream("response.incomplete", "incomplete")),
]
FAILED_BODIES = {
    "chat abort": ("chat", build_choices("abort", "stop")),
    "chat error": ("chat", {"error": {"message": "x"}}),
    "completions abort": ("completions", build_choices("abort", text="x" * 300_000)),
    "messages abort": ("messages", {"type": "message", "content": [{"input": {"stop_reason": "x"}}]}),
    "responses cancelled": ("responses", {"id": "resp_1", "status": "cancelled"}),
    "responses failed": ("responses", {"id": "resp_1", "status": "failed"}),
}


def assert_sdk_raises(proxy, api, stream):
    error_count = get_metric(proxy.router.admin_url, "prefix_router_errors_total", kind="replica")
    with (
        closing(SdkClient(proxy.url, "m")) as client,
        pytest.raises((openai.APIError, anthropic.APIError)) as raised,
    ):
        client.send_turn(api, "system", [{"role": "user", "content": "Why?"}], stream=stream)
    assert "did not complete" in str(raised.value)
    assert get_metric(proxy.router.admin_url, "prefix_router_errors_total", kind="replica") == error_count + 1


@pytest.mark.parametrize(("api", "body"), FAILED_STREAMS.values(), ids=FAILED_STREAMS)
def test_failed_stream_raises_in_the_sdk_and_counts_as_an_error(proxy, api, body):
    proxy.a.script = lambda call: call.send(STREAM_HEAD + (body and encode_chunk(body)) + encode_chunk(b""))
    assert_sdk_raises(proxy, api, stream=True)


@pytest.mark.parametrize(("api", "body"), FAILED_BODIES.values(), ids=FAILED_BODIES)
def test_failed_unstreamed_response_raises_in_the_sdk_and_counts_as_an_error(proxy, api, body):
    proxy.a.script = lambda call: call.send_json(body)
    assert_sdk_raises(proxy, api, stream=False)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/messages", {"type": "message", "stop_reason": "tool_use", "content": [{"input": DECOY}]}),
        ("/v1/responses", {"status": "completed", "metadata": DECOY, "output": [{"status": "failed"}]}),
        ("/v1/responses", {"status": "queued", "error": None}),
        (CHAT, build_choices("stop") | {"logprob": float("-inf")}),
    ],
)
def test_complete_unstreamed_response_is_unchanged(proxy, path, body):
    proxy.a.script = lambda call: call.send_json(body)
    response = post(proxy.url + path, build_chat())
    assert (response.status, response.body) == (200, json.dumps(body).encode())


def test_replica_is_not_asked_to_compress_a_response_that_must_be_validated(proxy):
    post(proxy.url + CHAT, build_chat(), {"Accept-Encoding": "gzip"})
    assert proxy.a.calls[0].headers["Accept-Encoding"] is None


def feed_stream(api, body, offsets):
    bounds = [0, *sorted({offset % len(body) for offset in offsets} - {0}), len(body)]
    reads = [encode_chunk(body[start:end]) for start, end in pairwise(bounds)]
    return asyncio.run(feed_reads(Api(api), [STREAM_HEAD, *reads, encode_chunk(b"")]))


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.sampled_from([case for case in FAILED_STREAMS.values() if case[1]]), st.lists(st.integers(0, 999)))
def test_failed_stream_has_no_successful_terminal_event_under_any_chunking(case, offsets):
    upstream, recorder, written = feed_stream(*case, offsets)
    assert (upstream.termination, recorder.outcome, recorder.usage) == (
        Termination.BROKEN,
        Outcome.FAILED,
        None,
    )
    assert b"did not complete" in written
    for terminal in b"[DONE]", b'"message_stop"', b'"response.completed"', b"\r\n0\r\n\r\n":
        assert terminal not in written


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.sampled_from(COMPLETE_STREAMS), st.lists(st.integers(0, 999)))
def test_complete_stream_is_unchanged_under_any_chunking(case, offsets):
    upstream, _, written = feed_stream(*case, offsets)
    assert (upstream.termination, read_as_client(written)) == (Termination.COMPLETE, case[1])


@pytest.mark.parametrize(
    ("finish_reason", "expected"), [("abort", Termination.BROKEN), ("stop", Termination.COMPLETE)]
)
@pytest.mark.parametrize("read_size", [7, 100])
def test_response_over_the_buffer_limit_is_still_validated(monkeypatch, finish_reason, expected, read_size):
    monkeypatch.setattr(limits, "MAX_VALIDATED_BYTES", 200)
    body = json.dumps(build_choices(finish_reason, "stop", text="x" * 1000)).encode()
    head = b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n" % len(body)
    reads = [body[start : start + read_size] for start in range(0, len(body), read_size)]
    upstream, _, written = asyncio.run(feed_reads(Api.CHAT, [head, *reads]))
    assert upstream.termination is expected
    assert written.endswith(body) == (expected is Termination.COMPLETE)


@pytest.mark.parametrize(
    ("method", "path", "body"),
    [
        ("POST", "/v1/audio/transcriptions", encode_event(**build_choices("abort")) + DONE),
        ("GET", "/v1/responses/resp_1?stream=true", RESPONSES_TOKEN),
    ],
)
def test_transcription_and_resumed_streams_are_validated(proxy, method, path, body):
    proxy.a.script = lambda call: call.send(STREAM_HEAD + encode_chunk(body) + encode_chunk(b""))
    with pytest.raises(http.client.IncompleteRead) as raised:
        send_request(method, proxy.url + path, {})
    assert b"did not complete" in raised.value.partial


LONG_TEXT = "x" * 9000
CLOSING_HEAD = b"HTTP/1.0 200 OK\r\ncontent-type: %b\r\n\r\n"


@pytest.mark.parametrize(
    ("api", "content_type", "body", "expected"),
    [
        (Api.CHAT, b"text/event-stream", encode_event(error={"message": LONG_TEXT}) + DONE, Outcome.FAILED),
        (
            Api.RESPONSES,
            b"text/event-stream",
            encode_event(type="response.completed", response={"text": LONG_TEXT}),
            Outcome.SUCCEEDED,
        ),
        (Api.CHAT, b"application/json", b'{"choices": [{"text": "%b' % LONG_TEXT.encode(), Outcome.FAILED),
    ],
    ids=["long error event", "long terminal event", "truncated JSON"],
)
def test_outcome_of_a_close_delimited_response_does_not_depend_on_its_reads(
    api, content_type, body, expected
):
    reads = [
        CLOSING_HEAD % content_type,
        *(body[start : start + 3000] for start in range(0, len(body), 3000)),
    ]
    assert asyncio.run(feed_reads(api, reads))[1].outcome is expected
