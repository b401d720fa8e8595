import json

import pytest

from prefix_router.protocol.output_tokens import estimate_stream_tokens
from prefix_router.protocol.response_scanner import TAIL_BYTES


def build_stream(token_counts):
    chunk = {"id": "chatcmpl-0", "object": "chat.completion.chunk", "created": 0, "model": "m"}
    choices = [{"index": 0, "delta": {"content": "tok " * n}, "finish_reason": None} for n in token_counts]
    events = [json.dumps(chunk | {"choices": [choice]}) for choice in choices]
    return "".join(f"data: {event}\n\n" for event in [*events, "[DONE]"]).encode()


@pytest.mark.parametrize("tail_bytes", [TAIL_BYTES, 2 * TAIL_BYTES, 1 << 20])
@pytest.mark.parametrize(
    "token_counts",
    [[1] * 5, [1] * 300, [2] * 300, [20] * 50, [1, 1, 10] * 100, [1, 7], [1, 299], [1, 20_000]],
    ids=lambda counts: f"{sum(counts)} tokens in {len(counts)} events",
)
def test_stream_estimate_holds_however_tokens_are_grouped_into_events(token_counts, tail_bytes):
    stream = build_stream(token_counts)
    estimate = estimate_stream_tokens(len(stream), bytearray(stream[-tail_bytes:]), 4)
    assert estimate == pytest.approx(sum(token_counts), rel=0.15, abs=1)


@pytest.mark.parametrize("stream", [b"", b"\n\n", b"data: [DONE]\n\n"])
def test_stream_with_no_text_counts_one_token(stream):
    assert estimate_stream_tokens(len(stream), stream, 4) == 1


def test_last_event_with_most_of_the_tokens_is_counted():
    stream = build_stream([1, 1, 1, 37])
    assert estimate_stream_tokens(len(stream), stream, 4) == 40
