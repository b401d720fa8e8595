"""The generation APIs, and the token usage that they report."""

from enum import StrEnum

import msgspec

MAX_REQUEST_TOKENS = 1 << 24  # A larger count for one request is treated as invalid.


class Api(StrEnum):
    CHAT = "chat"
    COMPLETIONS = "completions"
    MESSAGES = "messages"
    RESPONSES = "responses"
    OTHER = "other"  # Routed by model and load alone.


class Usage(msgspec.Struct, gc=False):
    prompt_tokens: int  # Including the cached ones.
    cached_tokens: int | None
    output_tokens: int
