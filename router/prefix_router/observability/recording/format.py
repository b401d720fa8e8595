"""Version 1 of a recording: JSON lines. Each file has a Header, and then RecordedFleet and
RecordedRequest lines.

Later releases must keep reading it. A new field needs a default; any other change needs a new version.
"""

from bisect import bisect_left
from hashlib import blake2b
from itertools import pairwise
from typing import Annotated

import msgspec
from msgspec import field
from xxhash import xxh3_64_digest

VERSION = 1
HEADER_TAG = "prefix-router-recording"
FILE_PATTERN = "traffic-????????T??????Z-????????.jsonl"
DIGEST_BYTES = 3  # Sufficient, since a digest is compared only with those after the same prefix.

# Segment i starts at SEGMENT_OFFSETS[i]. Segments grow with the offset, so the divergence of two prompts
# is located to within 3% of their length, and the longest prompt needs under 500 digests.
SEGMENT_OFFSETS = [
    *range(0, 4096, 64),
    *(offset << doubling for doubling in range(12) for offset in range(4096, 8192, 128)),
    16 << 20,
]
_SEGMENTS = [slice(start, end) for start, end in pairwise(SEGMENT_OFFSETS)]

Count = Annotated[int, msgspec.Meta(ge=0, le=100_000_000)]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e10)]


class Header(msgspec.Struct, tag=HEADER_TAG):
    version: int
    key_id: str = ""  # Hashes are comparable only between files with the same key_id.


class RecordedReplica(msgspec.Struct):
    cache_tokens: Annotated[int, msgspec.Meta(ge=1)] | None
    block_tokens: Annotated[int, msgspec.Meta(ge=1)] | None
    prefix_caching: bool | None
    bytes_per_token: Annotated[float, msgspec.Meta(gt=0, le=1e6)]
    prefill_tokens: Count
    prefill_s: Seconds  # The predicted prefill time of an uncached prompt of `prefill_tokens`.
    # The CPU tier's size as configured, reported or learned; 0 for no tier.
    cpu_cache_tokens: Annotated[int, msgspec.Meta(ge=0)] = 0
    load_token_s: Seconds | None = None  # The mean time to copy a token from it, if any was copied.
    kv_bytes_per_token: Annotated[int, msgspec.Meta(ge=1)] | None = None


class RecordedFleet(msgspec.Struct, tag="fleet"):
    recorded_at: Seconds = field(name="at")
    policy: str
    max_hold_s: Seconds
    replicas: list[RecordedReplica]  # The schedulable ones.
    dropped_count: int = field(default=0, name="lost")  # Requests not recorded since the last fleet line.


class RecordedRequest(msgspec.Struct, tag="request", omit_defaults=True, gc=False):
    arrived_at: Seconds = field(name="at")  # In Unix time. The other times are relative to it.
    prompt_bytes: Count = field(name="size")
    hashes: bytes
    queued_s: Seconds = field(name="held_s")
    duration_s: Seconds = field(name="end_s")
    # Estimated from the response's size if prompt_tokens is missing.
    output_tokens: Count = field(name="reply_tokens")
    in_flight: Count  # On its replica when its first attempt started, including itself.
    ttft_s: Seconds | None = field(default=None, name="first_token_s")  # Only for a streamed response.
    prompt_tokens: Count | None = None  # These two are from the response's usage.
    cached_tokens: Count | None = None


def count_segments(size: int) -> int:
    """The number of segments in `size` bytes, including a partial last one."""
    return bisect_left(SEGMENT_OFFSETS, min(size, SEGMENT_OFFSETS[-1]))


def compute_keyed_hashes(text: bytes, seed: int, key: bytes) -> bytes:
    """One digest for each segment, of the prefix that it ends. Testing a guessed prompt requires `key`."""
    view, hasher = memoryview(text), blake2b(seed.to_bytes(8), key=key, digest_size=DIGEST_BYTES)
    digests = []
    for segment in _SEGMENTS[: count_segments(len(text))]:
        hasher.update(xxh3_64_digest(view[segment]))
        digests.append(hasher.digest())
    return b"".join(digests)
