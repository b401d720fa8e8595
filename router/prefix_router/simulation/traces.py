"""Reads traces in Mooncake's format: JSON Lines, plain or gzipped."""

import gzip
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from io import TextIOWrapper
from pathlib import Path
from typing import Annotated

import msgspec

from prefix_router.simulation.workload import MAX_REQUESTS, WARM_UP_FRACTION

BLOCK_TOKENS = 512
MAX_LINE_CHARS = 1 << 20
GZIP_MAGIC = b"\x1f\x8b"

Milliseconds = Annotated[float, msgspec.Meta(ge=0, le=1e15)]


class TraceError(Exception):
    """The trace is unreadable or invalid. The message has the path, the line number and the cause."""


class TraceEntry(msgspec.Struct, gc=False):
    """One request. The field names are Mooncake's JSON keys."""

    input_length: Annotated[int, msgspec.Meta(ge=1, le=100_000_000)]
    output_length: Annotated[int, msgspec.Meta(ge=0, le=100_000_000)]
    hash_ids: list[int]
    timestamp: Milliseconds | None = None
    delay: Milliseconds | None = None
    session_id: int | str | None = None


@dataclass(frozen=True)
class Trace:
    """`hash_ids` are renumbered from 0 such that equal IDs imply equal prefixes.

    In a trace built from a recording, an entry's `hash_ids` also cover its output.
    """

    name: str
    entries: list[TraceEntry]
    block_id_count: int
    block_tokens: int = BLOCK_TOKENS
    warm_up_fraction: float = WARM_UP_FRACTION

    @property
    def has_timestamps(self) -> bool:
        """Whether sessions have start times. A trace without them is replayed closed-loop."""
        return self.entries[0].timestamp is not None

    def group_by_session(self) -> list[list[TraceEntry]]:
        """An entry with no session_id forms its own session."""
        sessions: dict[object, list[TraceEntry]] = {}
        for index, entry in enumerate(self.entries):
            sessions.setdefault((index,) if entry.session_id is None else entry.session_id, []).append(entry)
        return list(sessions.values())


def read_trace(path: Path) -> Trace:
    decoder = msgspec.json.Decoder(TraceEntry, strict=False)
    entries: list[TraceEntry] = []
    session_ids: set[object] = set()
    block_ids: dict[tuple[int, int], int] = {}  # (parent block ID, ID in the file) -> block ID
    for line_number, text in read_numbered_lines(path):
        try:
            entry = decoder.decode(text)
            entry.session_id = None if entry.session_id in (None, "") else str(entry.session_id)
            _validate_entry(entry, entries[0] if entries else entry, entry.session_id in session_ids)
        except (ValueError, RecursionError) as error:
            hint = "" if text.startswith("{") else "; a trace has one JSON object a line"
            raise TraceError(f"{path}, line {line_number}: {error}{hint}") from None
        if len(entries) == MAX_REQUESTS:
            raise TraceError(
                f"{path}, line {line_number}: a trace may have at most {MAX_REQUESTS:,} requests"
            )
        parent_id = -1
        entry.hash_ids = [
            parent_id := block_ids.setdefault((parent_id, hash_id), len(block_ids))
            for hash_id in entry.hash_ids
        ]
        entries.append(entry)
        if entry.session_id is not None:
            session_ids.add(entry.session_id)
    if not entries:
        raise TraceError(f"{path} has no requests")
    return Trace(path.name, entries, len(block_ids))


def read_numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yields (line number, stripped text) for each non-blank line of a UTF-8 file, plain or gzipped."""
    line_number = 0
    try:
        with path.open("rb") as file:
            source = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(GZIP_MAGIC) else file
            reader = TextIOWrapper(source, encoding="utf-8-sig", errors="replace")
            for line_number, text in enumerate(iter(lambda: reader.readline(MAX_LINE_CHARS), ""), 1):
                if len(text) == MAX_LINE_CHARS:
                    raise TraceError(
                        f"{path}, line {line_number}: too long (the limit is {MAX_LINE_CHARS:,} characters); "
                        "a trace has one JSON object a line"
                    )
                if "\0" in text or "\ufffd" in text:
                    raise TraceError(f"{path}, line {line_number}: not UTF-8 text; save the trace as UTF-8")
                if text := text.strip().removeprefix("\ufeff"):
                    yield line_number, text
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise TraceError(f"{path}, line {line_number + 1}: the gzip data is corrupt: {error}") from None
    except OSError as error:
        raise TraceError(f"cannot read {path}: {error.strerror}") from None


def _validate_entry(entry: TraceEntry, first_entry: TraceEntry, is_continuation: bool) -> None:
    block_count = -(-entry.input_length // BLOCK_TOKENS)
    if len(entry.hash_ids) != block_count:
        raise ValueError(
            f"an input_length of {entry.input_length} needs {block_count} hash_ids, one for each "
            f"{BLOCK_TOKENS} tokens, but there are {len(entry.hash_ids)}"
        )
    if entry.timestamp is None and entry.session_id is None:
        raise ValueError("the request needs a timestamp or a session_id")
    if not is_continuation and (entry.timestamp is None) != (first_entry.timestamp is None):
        if entry.timestamp is None:
            raise ValueError("the request starts a session and has no timestamp, but the first line has one")
        raise ValueError("the request starts a session and has a timestamp, but the first line has none")
