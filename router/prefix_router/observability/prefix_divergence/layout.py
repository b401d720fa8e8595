"""Parses the output of `protocol.prompt_renderer` back into tools and messages.

An offset is an index into the rendered prompt. A position is an index into `PromptLayout.text`.
"""

import re
from bisect import bisect_right
from hashlib import shake_128
from itertools import accumulate, pairwise

from prefix_router.protocol.block_hashes import ALIGNMENT_BYTES

_SEPARATOR = b"\0"
_DIGEST_BYTES = 8
_MAX_SPLITS = 2048  # Bounds the CPU cost. The remainder counts as part of the last message.
_PADDING = re.compile(rb"(\0\0*)")
_ROLE = re.compile(rb"(system|developer|user|assistant|tool|function|)\n")
# A tool's digest or an option's, followed by zeros.
_PLACEHOLDER = re.compile(rb"(?<=\0)(?:.{8}\0{8}|\0{8}.{8})\0{48}", re.DOTALL)
_SYSTEM_PREFIXES = b"system\n", b"developer\n"
_ROLE_DESCRIPTIONS = {b"": "tool item", b"tool": "tool result", b"function": "tool result"}
_ORDINALS = ("first", "second", "third")


class PromptLayout:
    """`text` is the messages without their padding, so that equal text compares equal at any position.

    Tools that follow the system text are appended to it as filler of their size, since a difference in that
    text prevents a cache hit on them too.
    """

    def __init__(self, rendered: bytes) -> None:
        # Each message begins with its role and a newline, unless the prompt is plain.
        self.message_offsets, self.messages, placeholder_offsets = _split_messages(rendered)
        self.is_plain = not self.messages  # A completions prompt.
        self.is_token_ids = self.is_plain and b"\0" in rendered[:ALIGNMENT_BYTES]
        if self.is_plain:
            self.message_offsets, self.messages, placeholder_offsets = [0], [rendered], []
        # An option's placeholder begins with zeros.
        self.tool_offsets = [
            start for start in placeholder_offsets if any(rendered[start : start + _DIGEST_BYTES])
        ]
        self.tools = [rendered[start : start + _DIGEST_BYTES] for start in self.tool_offsets]  # Digests.
        last_tool_offset = self.tool_offsets[-1] if self.tools else -1
        section_offsets = [*self.message_offsets, *placeholder_offsets, len(rendered)]
        self.tools_end_offset = min([offset for offset in section_offsets if offset > last_tool_offset])
        self.tools_start_position = self.tools_end_position = 0
        if last_tool_offset > self.message_offsets[0]:
            self.tools_start_position = len(self.messages[0])
            bounds = pairwise([*self.tool_offsets, self.tools_end_offset])
            self.messages[0] += b"".join(
                [
                    _build_filler(digest, end - start)
                    for digest, (start, end) in zip(self.tools, bounds, strict=True)
                ]
            )
            self.tools_end_position = len(self.messages[0])
        self.text = _SEPARATOR.join(self.messages)
        self.message_positions = [0, *accumulate([len(message) + 1 for message in self.messages])]

    def get_message_index(self, position: int) -> int:
        return min(bisect_right(self.message_positions, position), len(self.messages)) - 1

    def get_text_position(self, offset: int) -> int:
        index = bisect_right(self.message_offsets, offset) - 1
        if index < 0:
            return 0
        position = self.message_positions[index] + offset - self.message_offsets[index]
        return min(position, self.message_positions[index + 1], len(self.text))

    def get_role(self, index: int) -> bytes:
        return b"user" if self.is_plain else self.messages[index][: self.messages[index].index(b"\n")]

    def get_content_position(self, index: int) -> int:
        return self.message_positions[index] + (0 if self.is_plain else len(self.get_role(index)) + 1)

    def describe_message(self, index: int) -> str:
        """For a finding: "system message", "second user message" and so on."""
        if self.is_plain:
            return "token-ID prompt" if self.is_token_ids else "prompt"
        role = self.get_role(index)
        name = _ROLE_DESCRIPTIONS.get(role) or f"{role.decode()} message"
        earlier_count = sum([self.get_role(earlier) == role for earlier in range(index)])
        if role in (b"system", b"developer") and not earlier_count:
            return name
        return f"{_ORDINALS[earlier_count]} {name}" if earlier_count < len(_ORDINALS) else f"later {name}"


def _split_messages(rendered: bytes) -> tuple[list[int], list[bytes], list[int]]:
    """Returns each message's offset, its bytes without padding, and each preamble placeholder's offset."""
    parts, offset = _PADDING.split(rendered, _MAX_SPLITS), 0
    offsets: list[int] = []
    messages: list[list[bytes]] = []
    placeholder_offsets: dict[int, None] = {}  # A digest that contains a zero byte is several segments.
    for segment, padding in zip(parts[::2], [*parts[1::2], b""], strict=True):
        aligned_offset = offset - offset % ALIGNMENT_BYTES
        role = _ROLE.match(segment) if offset == aligned_offset else None
        is_in_preamble = len(messages) == 1 and messages[0][0].startswith(_SYSTEM_PREFIXES)
        if role and role[1]:
            offsets.append(offset)
            messages.append([segment])
        elif is_in_preamble and _PLACEHOLDER.match(rendered, aligned_offset):
            placeholder_offsets[aligned_offset] = None
        elif role and messages:
            offsets.append(offset)
            messages.append([segment])
        elif messages:  # The segment follows an image placeholder.
            messages[-1].append(segment)
        offset += len(segment) + len(padding)
    leading_offsets = range(0, offsets[0] if offsets else 0, ALIGNMENT_BYTES)
    leading = [start for start in leading_offsets if any(rendered[start : start + 2 * _DIGEST_BYTES])]
    return offsets, list(map(b"".join, messages)), [*leading, *placeholder_offsets]


def _build_filler(digest: bytes, size: int) -> bytes:
    """Text with no repetition, so that it matches only at one position."""
    return shake_128(digest).hexdigest(size // 2).encode()
