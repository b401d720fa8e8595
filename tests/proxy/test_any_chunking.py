"""However a response is split into chunks and reads, the client and the scheduler get the same."""

import asyncio
import http.client
import json
from itertools import batched, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prefix_router.protocol import response_scanner
from prefix_router.protocol.api import Api, Usage
from prefix_router.proxy.upstream import Termination
from prefix_router.scheduling.attempt import Outcome
from tests.proxy.fake_transport import feed_reads, read_as_client
from tests.support.scripted_replica import DONE, STREAM_HEAD, TOKEN, encode_chunk

seeded_settings = settings(derandomize=True, deadline=None, max_examples=200)

USAGE = Usage(prompt_tokens=100, cached_tokens=64, output_tokens=7)
OPENAI_USAGE = {"prompt_tokens": 100, "completion_tokens": 7, "prompt_tokens_details": {"cached_tokens": 64}}
MESSAGES_USAGE = {"input_tokens": 36, "cache_read_input_tokens": 64, "output_tokens": 7}
RESPONSES_USAGE = {"input_tokens": 100, "input_tokens_details": {"cached_tokens": 64}, "output_tokens": 7}
# What a model might write that resembles the scanner's patterns.
DECOYS = [
    '"usage":{"prompt_tokens":1}',
    '"id":"resp_other"',
    "\ndata: [DONE]\n",
    'data: {"error":1}',
    "é" * 900,
]


def encode_events(*contents):
    return b"".join(
        b"data: %b\n\n" % json.dumps(content, ensure_ascii=False).encode() for content in contents
    )


def build_stream(api, texts):
    if api is Api.MESSAGES:
        deltas = [{"type": "content_block_delta", "delta": {"text": text}} for text in texts]
        return encode_events(
            *deltas,
            {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": MESSAGES_USAGE},
            {"type": "message_stop"},
        )
    if api is Api.RESPONSES:
        deltas = [{"delta": text, "type": "response.output_text.delta"} for text in texts]
        document = {"id": "resp_1", "output": texts, "usage": RESPONSES_USAGE}
        first = {"response": {"id": "resp_1", "usage": None}, "type": "response.created"}
        return encode_events(first, *deltas, {"response": document, "type": "response.completed"})
    deltas = [{"id": "c", "choices": [{"delta": {"content": text}}]} for text in texts]
    return b": keep-alive\n\n" + encode_events(*deltas, {"choices": [], "usage": OPENAI_USAGE}) + DONE


def split_randomly(draw, data):
    if len(data) < 1500 and draw(st.integers(0, 9)) == 0:
        return [bytes([byte]) for byte in data]
    offsets = sorted(draw(st.sets(st.integers(1, len(data) - 1), max_size=12)))
    return [data[start:end] for start, end in pairwise([0, *offsets, len(data)])]


@st.composite
def generate_responses(draw):
    """An API, whether it is streamed, a body, and the reads that bring it."""
    api, streamed = draw(st.sampled_from([Api.CHAT, Api.MESSAGES, Api.RESPONSES])), draw(st.booleans())
    texts = draw(st.lists(st.sampled_from(DECOYS) | st.text(max_size=20), min_size=1, max_size=12))
    document = json.dumps({"id": "resp_1", "output": texts, "usage": RESPONSES_USAGE}).encode()
    body = build_stream(api, texts) if streamed else document
    head = b"HTTP/1.1 200 OK\r\ncontent-type: %b\r\n" % (b"text/event-stream" if streamed else b"text/json")
    framings = [
        b"transfer-encoding: chunked\r\n\r\n"
        + b"".join(map(encode_chunk, [*split_randomly(draw, body), b""])),
        b"content-length: %d\r\n\r\n%b" % (len(body), body),
        b"connection: close\r\n\r\n" + body,
    ]
    return api, streamed, body, split_randomly(draw, head + draw(st.sampled_from(framings)))


@seeded_settings
@given(generate_responses(), st.booleans())
def test_any_chunking_gives_the_same_bytes_usage_and_id(example, accepts_chunks):
    api, streamed, body, reads = example
    upstream, recorder, written = asyncio.run(feed_reads(api, reads, accepts_chunks))
    assert upstream.termination is Termination.COMPLETE
    assert read_as_client(written) == body
    assert (recorder.outcome, recorder.usage) == (Outcome.SUCCEEDED, USAGE)
    assert recorder.first_token_count == streamed
    assert recorder.response_ids == (["resp_1"] if api is Api.RESPONSES else [])


@pytest.mark.parametrize("field", ["prompt_tokens", "completion_tokens"])
@pytest.mark.parametrize("count", [-1, 2**31 - 1, 10**30])
def test_implausible_usage_is_ignored(field, count):
    assert (
        response_scanner.parse_usage(bytearray(json.dumps({"usage": OPENAI_USAGE | {field: count}}).encode()))
        is None
    )


@seeded_settings
@given(generate_responses(), st.data())
def test_truncated_response_never_appears_complete(example, data):
    api, streamed, _, reads = example
    wire = b"".join(reads)
    ends_at_close = b"connection: close" in wire
    if ends_at_close and not streamed:
        return  # HTTP gives no way to tell.
    kept = data.draw(st.integers(1, len(wire) - (6 if ends_at_close else 1)))
    upstream, _, written = asyncio.run(feed_reads(api, [wire[:kept]]))
    assert upstream.termination is Termination.BROKEN
    with pytest.raises(http.client.HTTPException):
        read_as_client(written)


@pytest.mark.parametrize("read_bytes", [100, 3000, 1 << 20])
@pytest.mark.parametrize(("event_count", "event_tokens"), [(400, 1), (1, 4000)])
async def test_output_tokens_are_estimated_for_a_stream_with_no_usage(read_bytes, event_count, event_tokens):
    event = TOKEN.replace(b"hi", b"tok " * event_tokens)
    wire = STREAM_HEAD + encode_chunk(TOKEN + event * event_count + DONE) + encode_chunk(b"")
    _, recorder, _ = await feed_reads(Api.CHAT, list(map(bytes, batched(wire, read_bytes, strict=False))))
    assert recorder.output_tokens == pytest.approx(event_count * event_tokens, rel=0.1)
