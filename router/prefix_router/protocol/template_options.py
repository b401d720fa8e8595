"""Resolves a request's template options into the changes that they make to its rendered prompt."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

import msgspec

from prefix_router.protocol.chat_template import (
    DOCUMENTS,
    EFFORT,
    ENABLE_THINKING,
    KWARG_PREFIX,
    TOOL_CHOICE,
    OptionEffect,
    OptionKey,
    Retention,
)

MAX_KWARGS = 64

# Requests that differ in an unprobed option are predicted to share nothing. Equal ones still match.
_UNPROBED_EFFECT = OptionEffect(position=0)
_NO_EFFECT = OptionEffect()
_encode_sorted = msgspec.json.Encoder(order="sorted").encode


class OptionChanges(msgspec.Struct, gc=False):
    insertions: dict[bytes, int] = {}  # The text that stands for each option, and its OptionEffect.position.
    retention: Retention | None = None
    drops_tools: bool = False


NO_CHANGES = OptionChanges()


def resolve_options(
    effects: Mapping[OptionKey, OptionEffect], fields: dict[str, Any], kwargs: object
) -> OptionChanges:
    """`fields` has the options other than `chat_template_kwargs`, under their Chat Completions names."""
    if type(kwargs) is dict:
        fields = fields | {KWARG_PREFIX + name: value for name, value in islice(kwargs.items(), MAX_KWARGS)}
    changes = OptionChanges()
    for name, value in fields.items():
        if value is None or value == "auto":  # vLLM treats both as unset.
            continue
        # vLLM derives `enable_thinking` from the effort, so the opposite combination was not probed.
        is_overridden = name == EFFORT and fields.get(ENABLE_THINKING) == (value == "none")
        effect = _find_effect(effects, name, None if is_overridden else value)
        if effect.retention is not None:
            changes.retention = effect.retention
        changes.drops_tools |= effect.drops_tools
        if effect.position is not None:
            encode = msgspec.json.encode if name == DOCUMENTS else _encode_sorted
            text = effect.label.encode() if effect.label else encode([name, value, is_overridden])
            changes.insertions[text] = effect.position
    return changes


def _find_effect(effects: Mapping[OptionKey, OptionEffect], name: str, value: object) -> OptionEffect:
    if isinstance(value, str | bool) and (effect := effects.get((name, value))):
        return effect
    # vLLM passes `tool_choice` to no Jinja template, and agents change it between turns.
    return effects.get((name, None), _NO_EFFECT if name == TOOL_CHOICE else _UNPROBED_EFFECT)
