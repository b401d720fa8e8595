"""Estimates the output tokens of a response that reports no usage."""

import re

ENVELOPE_BYTES = 600  # The JSON that vLLM puts around the text of an unstreamed response.
FRAMING_EVENTS = 1  # Events of a stream that are as large as a token's, but contain none.
MAX_FRAMING_BYTES = 40  # What a role or a finish reason adds to an event.
MAX_TOKENS_PER_EVENT = 1.5  # Above this mean, the event count is not a usable estimate.

_TEXT_FIELD = re.compile(rb'"(?:content|text|reasoning|reasoning_content|arguments)": ?"((?:[^"\\]+|\\.)*+)"')
_LEADING_TEXT = re.compile(rb'(?:[^"\\\n]+|\\.)++(?=")')


def estimate_body_tokens(response_bytes: int, bytes_per_token: float) -> int:
    """For an unstreamed response."""
    return max(1, round((response_bytes - ENVELOPE_BYTES) / bytes_per_token))


def estimate_stream_tokens(response_bytes: int, tail: bytes | bytearray, bytes_per_token: float) -> int:
    """Extrapolates from the events in `tail`, the end of the stream, to all of `response_bytes`."""
    events = bytes(tail).strip().split(b"\n\n")
    median_event = sorted(events, key=len)[(len(events) - 1) // 2]
    event_count = response_bytes / (len(median_event) + 2) - FRAMING_EVENTS
    # Event sizes show at less cost than a scan that most streams have one token in each event.
    if (interior := events[1:-2]) and (match := _TEXT_FIELD.search(median_event)):
        mean_text_bytes = sum(map(len, interior)) / len(interior) - len(median_event) + len(match[1])
        is_uniform = max(len(events[0]), len(events[-2])) <= len(median_event) + MAX_FRAMING_BYTES
        if is_uniform and 0 < mean_text_bytes <= MAX_TOKENS_PER_EVENT * bytes_per_token:
            return max(1, round(event_count))
    text_bytes = sum(map(len, _TEXT_FIELD.findall(tail)))
    if response_bytes > len(tail) and (match := _LEADING_TEXT.match(tail)):  # It begins inside a text.
        text_bytes += match.end()
    text_tokens = text_bytes * response_bytes / max(1, len(tail)) / bytes_per_token
    # The event count is more accurate, unless a busy replica has put several tokens in each event.
    return max(1, round(text_tokens if text_tokens > MAX_TOKENS_PER_EVENT * event_count else event_count))
