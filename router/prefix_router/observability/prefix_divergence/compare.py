"""Compares a prompt with an earlier one, to find a small difference that prevents a large cache hit.

Well-formed traffic also shares text after a difference: agents read the same files, and searches return the
same passages. So a divergence must be at or after the end of the known shared prefix, must precede the first
assistant message, and must be small relative to the matching text after it. Trimmed history and changed
tools have their own rules.
"""

from itertools import islice
from typing import NamedTuple

import msgspec

from prefix_router.observability.prefix_divergence.classifier import (
    MAX_NAME_LENGTH,
    DivergenceKind,
    classify_change,
)
from prefix_router.observability.prefix_divergence.layout import PromptLayout

MIN_SHARED_BYTES = 256
MIN_SHARED_TO_CHANGED_RATIO = 2
ANCHOR_BYTES = 32  # So many equal bytes resynchronize two texts.
MAX_MATCHING_RANGES = 8
MAX_INSERTED_MESSAGES = 2  # Such as a summary that replaces the trimmed turns.
MAX_ALIGNMENT_CANDIDATES = (
    16  # Occurrences of one message that are tested as the start of the retained turns.
)
_ANCHOR_OFFSETS = (0, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096)
_CONTEXT_LENGTH = 160  # Passed to the classifier from each side of a difference.
_SYSTEM_ROLES = (b"system", b"developer")
_OPENING_ROLES = (*_SYSTEM_ROLES, b"user")


class Divergence(msgspec.Struct):
    kind: DivergenceKind
    location: str
    lost_bytes: int  # Those that could have been cached.
    character_offset: int | None = None  # In the message's content.
    tool_number: int | None = None  # Counted from 1.
    is_ambiguous: bool = False  # Overlapping excerpts of one text can produce the same pattern by chance.


class _MatchingRange(NamedTuple):
    start: int
    earlier_start: int
    length: int


def find_divergence(current: PromptLayout, earlier: PromptLayout, seen_bytes: int) -> Divergence | None:
    """`seen_bytes` is the longest prefix of the rendered `current` that any earlier prompt shared."""
    mismatch = count_common_prefix(current.text, earlier.text)
    seen_position = current.get_text_position(seen_bytes)
    if current.tools != earlier.tools and mismatch >= current.tools_start_position:
        start = current.tools_end_position
        text_end = start + count_common_prefix(
            current.text[start:], earlier.text[earlier.tools_end_position :]
        )
        result = _compare_tools(current, earlier, seen_bytes, max(0, text_end - max(start, seen_position)))
    elif seen_position <= mismatch < min(len(current.text), len(earlier.text)):
        result = _find_trimmed_turns(current, earlier, mismatch) or _find_changed_text(
            current, earlier, mismatch
        )
    else:
        return None
    return result if result and result.lost_bytes >= MIN_SHARED_BYTES else None


def count_common_prefix(left: bytes, right: bytes) -> int:
    """The length of the common prefix, by exponential search."""
    length, step, max_length = 0, 64, min(len(left), len(right))
    while length + step <= max_length and left[length : length + step] == right[length : length + step]:
        length, step = length + step, step * 2
    while step := step // 2:
        if length + step <= max_length and left[length : length + step] == right[length : length + step]:
            length += step
    return length


def _compare_tools(
    current: PromptLayout, earlier: PromptLayout, seen_bytes: int, shared_text_bytes: int
) -> Divergence | None:
    if len(current.tools) != len(earlier.tools):
        return None
    changed_indexes = [index for index, tool in enumerate(current.tools) if tool != earlier.tools[index]]
    first, offsets = changed_indexes[0], [*current.tool_offsets, current.tools_end_offset]
    if sorted(current.tools) == sorted(earlier.tools):
        lost_bytes = max(0, offsets[-1] - max(seen_bytes, offsets[first])) + shared_text_bytes
        return Divergence(DivergenceKind.TOOL_ORDER, "tools", lost_bytes, tool_number=first + 1)
    if len(changed_indexes) == 1 and seen_bytes <= offsets[first]:
        lost_bytes = offsets[-1] - offsets[first + 1] + shared_text_bytes
        return Divergence(DivergenceKind.TOOL_CHANGE, "tools", lost_bytes, tool_number=first + 1)
    return None


def _find_trimmed_turns(current: PromptLayout, earlier: PromptLayout, mismatch: int) -> Divergence | None:
    """Matches if the last messages of `earlier` are at lower indexes in `current`, and new ones follow."""
    messages, earlier_messages = current.messages, earlier.messages
    first, last = current.get_message_index(mismatch), len(earlier_messages) - 1
    if current.is_plain or earlier.get_role(earlier.get_message_index(mismatch)) in _SYSTEM_ROLES:
        return None
    if messages[first + 1 : last + 1] == earlier_messages[first + 1 :]:  # One message was edited in place.
        return None
    for start in range(first, min(first + MAX_INSERTED_MESSAGES + 1, len(messages))):
        candidates = (index for index in range(start + 1, last) if earlier_messages[index] == messages[start])
        for earlier_start in islice(candidates, MAX_ALIGNMENT_CANDIDATES):
            end = start + last - earlier_start
            if end + 1 < len(messages) and messages[start:end] == earlier_messages[earlier_start:last]:
                # A client may rewrite the previous last message, for example to strip a reminder from it.
                end += messages[end] == earlier_messages[last]
                lost_bytes = current.message_positions[end] - current.message_positions[start]
                return Divergence(DivergenceKind.TRIMMED_HISTORY, current.describe_message(first), lost_bytes)
    return None


def _find_changed_text(current: PromptLayout, earlier: PromptLayout, mismatch: int) -> Divergence | None:
    ranges = _find_matching_ranges(current.text, earlier.text, mismatch)
    if not ranges:
        return None
    (start, earlier_start, _), last = ranges[0], ranges[-1]
    end, earlier_end = last.start + last.length, last.earlier_start + last.length
    shared_bytes, index = sum([match.length for match in ranges]), current.get_message_index(mismatch)

    is_continuation = earlier_end >= len(earlier.text) - ANCHOR_BYTES and end < len(current.text) - 8
    inserted_bytes, removed_bytes = start - mismatch, earlier_start - start
    max_changed_bytes = shared_bytes / MIN_SHARED_TO_CHANGED_RATIO
    if is_continuation and inserted_bytes < ANCHOR_BYTES <= removed_bytes <= max_changed_bytes:
        location = current.describe_message(index)
        return Divergence(DivergenceKind.TRIMMED_HISTORY, location, shared_bytes, is_ambiguous=True)
    if min(start, earlier_start) - mismatch < ANCHOR_BYTES / 4 and abs(removed_bytes) > MAX_NAME_LENGTH:
        return None  # Nothing was replaced: the prompts are overlapping excerpts of one text.
    if max(end, earlier_end) - mismatch - shared_bytes > max_changed_bytes:
        return None
    leading_indexes = range(max(index, current.get_message_index(start - 1)) + 1)
    if any(current.get_role(leading) not in _OPENING_ROLES for leading in leading_indexes):
        return None
    if current.get_role(index) == b"user" and shared_bytes < mismatch / 2:  # The difference is not early.
        return None

    location = current.describe_message(index)
    if current.is_token_ids:
        return Divergence(DivergenceKind.CHANGING_TEXT, location, shared_bytes)
    content_start = current.get_content_position(index)
    before = current.text[content_start:mismatch].decode(errors="ignore")
    # `mismatch` may be inside a multi-byte character.
    boundary = min(mismatch, content_start + len(before.encode()))
    after = current.text[boundary : boundary + _CONTEXT_LENGTH].decode(errors="ignore")
    kind, lookback = classify_change(before[-_CONTEXT_LENGTH:], after, max(start, earlier_start) - mismatch)
    is_ambiguous = kind is DivergenceKind.CHANGING_TEXT
    return Divergence(kind, location, shared_bytes, len(before) - lookback, is_ambiguous=is_ambiguous)


def _find_matching_ranges(text: bytes, earlier: bytes, mismatch: int) -> list[_MatchingRange]:
    """The ranges in which the texts match after their first difference, at `mismatch`."""
    ranges: list[_MatchingRange] = []
    position = earlier_position = mismatch
    while len(ranges) < MAX_MATCHING_RANGES and (
        anchor := _find_anchor(text, earlier, position, earlier_position, is_first_gap=not ranges)
    ):
        start, earlier_start = anchor
        lookback = count_common_prefix(
            text[position:start][::-1], earlier[earlier_position:earlier_start][::-1]
        )
        start, earlier_start = start - lookback, earlier_start - lookback
        length = count_common_prefix(text[start:], earlier[earlier_start:])
        ranges.append(_MatchingRange(start, earlier_start, length))
        position, earlier_position = start + length, earlier_start + length
    # Short trailing matches are coincidental, so the gaps before them must not count as changed bytes.
    while ranges and ranges[-1].length < MIN_SHARED_BYTES / 2:
        ranges.pop()
    return ranges


def _find_anchor(
    text: bytes, earlier: bytes, position: int, earlier_position: int, is_first_gap: bool
) -> tuple[int, int] | None:
    """A position in each text at which ANCHOR_BYTES match. Only the first gap may exceed MIN_SHARED_BYTES."""
    search_end = len(earlier) if is_first_gap else earlier_position + MIN_SHARED_BYTES + ANCHOR_BYTES
    for offset in _ANCHOR_OFFSETS:
        anchor = text[position + offset : position + offset + ANCHOR_BYTES]
        if len(anchor) < ANCHOR_BYTES or (not is_first_gap and offset > MIN_SHARED_BYTES):
            break
        if (earlier_start := earlier.find(anchor, earlier_position, search_end)) >= 0:
            return position + offset, earlier_start
    return None
