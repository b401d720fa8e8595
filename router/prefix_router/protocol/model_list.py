"""Parses the body of a /v1/models response."""

from typing import Any

import msgspec

type Models = list[dict[str, Any]]  # The entries as the engine sent them. The base model is first.


class _ModelList(msgspec.Struct):
    data: list[dict[str, Any]]


def parse_model_list(body: bytes) -> Models | None:
    """Returns the entries that have a string `id`, or None if there are none or `body` is invalid."""
    try:
        entries = msgspec.json.decode(body, type=_ModelList).data
    except ValueError, RecursionError:
        return None
    return [entry for entry in entries if isinstance(entry.get("id"), str)] or None


def get_context_tokens(models: Models) -> int | None:
    """The largest valid `max_model_len`. The entry of a LoRA adapter has none."""
    lengths = [length for model in models if type(length := model.get("max_model_len")) is int]
    return max([length for length in lengths if 0 < length < 2**32], default=None)
