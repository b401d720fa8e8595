"""Infers a ChatTemplate from how a replica tokenizes variants of one synthetic conversation. No I/O.

Each variant changes one thing. The index of its first token that differs from the baseline's is the position
of that thing in the prompt. If no token differs, the template does not render it.
"""

from collections.abc import Mapping, Sequence
from math import inf
from typing import Any

import msgspec

from prefix_router.protocol.chat_template import (
    DOCUMENTS,
    EFFORT,
    ENABLE_THINKING,
    KWARG_PREFIX,
    RESPONSE_FORMAT,
    TOOL_CHOICE,
    ChatTemplate,
    OptionEffect,
    OptionKey,
    Retention,
)

type Body = dict[str, Any]
type ProbeKey = str | OptionKey
type Tokens = Sequence[int]

BASELINE = "baseline"

_CHANGED_TEXT = "Zebra"
_REASONING_WORDS = 128
_SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}, "day": {"type": "string"}}}
_REORDERED_SCHEMA = {"type": "object", "properties": {"day": {"type": "string"}, "city": {"type": "string"}}}
# Each option's probed values. A dict or a list stands for every value.
_OPTION_VALUES: dict[str, tuple[Any, ...]] = {
    ENABLE_THINKING: (True, False),
    KWARG_PREFIX + "thinking": (True, False),
    KWARG_PREFIX + "preserve_thinking": (True, False),
    KWARG_PREFIX + "clear_thinking": (True, False),
    EFFORT: ("none", "low", "medium", "high"),
    DOCUMENTS: ([{"title": "Almanac", "text": "Spring is mild."}],),
    RESPONSE_FORMAT: ({"type": "json_schema", "json_schema": {"name": "forecast", "schema": _SCHEMA}},),
    TOOL_CHOICE: ("required",),
}


class _TokenizeResponse(msgspec.Struct):
    tokens: list[int]


class _CountResponse(msgspec.Struct):
    input_tokens: int


def build_template_probes() -> dict[ProbeKey, Body]:
    """The bodies for POST /tokenize, without `model`."""
    probes: dict[ProbeKey, Body] = {
        BASELINE: _build_conversation(),
        "system": _build_conversation(system=_CHANGED_TEXT),
        "tools": _build_conversation(description=_CHANGED_TEXT),
        "key order": _build_conversation(schema=_REORDERED_SCHEMA),
        "answer": _build_conversation(answer=_CHANGED_TEXT),
        "earlier reasoning": _build_conversation(earlier_reasoning=_CHANGED_TEXT),
        "current reasoning": _build_conversation(current_reasoning=_CHANGED_TEXT),
        "inline": _build_conversation(is_inline=True),
        "inline, earlier reasoning": _build_conversation(is_inline=True, earlier_reasoning=_CHANGED_TEXT),
        "inline, current reasoning": _build_conversation(is_inline=True, current_reasoning=_CHANGED_TEXT),
        "no tools": _build_conversation(has_tools=False),
        "no tools, earlier reasoning": _build_conversation(has_tools=False, earlier_reasoning=_CHANGED_TEXT),
    }
    for name, values in _OPTION_VALUES.items():
        for value in values:
            probes[_get_option_key(name, value)] = _build_conversation() | _build_option_fields(name, value)
    return probes


def build_tool_choice_probe(choice_type: str) -> Body:
    """For POST /v1/messages/count_tokens, since /tokenize does not apply `tool_choice`."""
    return {
        "messages": [{"role": "user", "content": "Will it rain?"}],
        "tools": [{"name": "get_forecast", "input_schema": _SCHEMA}],
        "tool_choice": {"type": choice_type},
    }


def parse_tokens(body: bytes) -> Tokens | None:
    try:
        return msgspec.json.decode(body, type=_TokenizeResponse).tokens or None
    except ValueError, RecursionError:
        return None


def are_tools_excluded(auto_body: bytes, none_body: bytes) -> bool:
    """From the responses to `build_tool_choice_probe`: whether `tool_choice: none` removes the tools."""
    try:
        auto, none = (msgspec.json.decode(body, type=_CountResponse) for body in (auto_body, none_body))
    except ValueError, RecursionError:
        return False
    return none.input_tokens < auto.input_tokens


def infer_template(tokens: Mapping[ProbeKey, Tokens], excludes_tools: bool = False) -> ChatTemplate | None:
    """`tokens` omits the probes that the replica rejected. Returns None if it does not render `messages`."""

    def locate(key: ProbeKey, baseline: str = BASELINE) -> float | None:
        """The index of the first token that the probe changes: inf if there is none, None if unknown."""
        return (
            _find_difference(tokens[key], tokens[baseline]) if key in tokens and baseline in tokens else None
        )

    def infer_retention(earlier: float | None, current: float | None) -> Retention:
        if earlier != inf:
            return Retention.ALL
        return Retention.NONE if current == inf else Retention.CURRENT_TURN

    system, tools, answer = locate("system"), locate("tools"), locate("answer")
    if system is None or tools is None or answer is None or answer == inf:
        return None
    current = locate("current reasoning")
    with_tools = infer_retention(locate("earlier reasoning"), current)
    effects = _infer_option_effects(tokens, (system, tools), answer)
    if excludes_tools:
        effects[TOOL_CHOICE, "none"] = OptionEffect(drops_tools=True)
    return ChatTemplate(
        renders_tools=tools != inf,
        has_system_before_tools=system < tools,
        keeps_schema_key_order=locate("key order") not in (None, inf),
        reasoning_with_tools=with_tools,
        reasoning_without_tools=infer_retention(locate("no tools, earlier reasoning", "no tools"), current),
        inline_reasoning=infer_retention(
            locate("inline, earlier reasoning", "inline"), locate("inline, current reasoning", "inline")
        ),
        option_effects=effects,
    )


def _infer_option_effects(
    tokens: Mapping[ProbeKey, Tokens], sections: tuple[float, float], answer: float
) -> dict[OptionKey, OptionEffect]:
    """`sections` and `answer` are the token indexes of the system text, the tools and the earlier answer."""
    baseline = tokens[BASELINE]
    last_section = max([section for section in sections if section < answer], default=0)
    labels: dict[tuple[int, ...], str] = {}

    def infer_effect(key: OptionKey) -> OptionEffect:
        difference, growth = _find_difference(tokens[key], baseline), len(tokens[key]) - len(baseline)
        if difference > answer:
            return OptionEffect()
        has_value = key[1] is not None
        # In the history, only the earlier reasoning has this many tokens.
        if has_value and difference > last_section and abs(growth) >= _REASONING_WORDS:
            return OptionEffect(retention=Retention.ALL if growth > 0 else Retention.CURRENT_TURN)
        label = labels.setdefault(tuple(tokens[key]), repr(key)) if has_value else None
        return OptionEffect(sum([section < difference for section in sections]), label)

    effects: dict[OptionKey, OptionEffect] = {}
    for name, values in _OPTION_VALUES.items():
        keys = [key for value in values if (key := _get_option_key(name, value)) in tokens]
        effects |= {key: infer_effect(key) for key in keys}
        if keys:  # An unprobed value is assumed to change as much as any probed one.
            positions = [position for key in keys if (position := effects[key].position) is not None]
            effects.setdefault((name, None), OptionEffect(min(positions, default=None)))
    return effects


def _find_difference(left: Tokens, right: Tokens) -> float:
    if left == right:
        return inf
    differences = (index for index, pair in enumerate(zip(left, right, strict=False)) if pair[0] != pair[1])
    return next(differences, min(len(left), len(right)))


def _get_option_key(name: str, value: object) -> OptionKey:
    return name, value if isinstance(value, str | bool) else None


def _build_option_fields(name: str, value: object) -> Body:
    """Top-level options are also sent as the kwargs that vLLM derives, since /tokenize may not read them."""
    if name == RESPONSE_FORMAT:
        return {name: value}
    kwargs = {name.removeprefix(KWARG_PREFIX): value}
    if name == EFFORT:
        kwargs["enable_thinking"] = value != "none"
    return {"chat_template_kwargs": kwargs} | ({name: value} if name in (EFFORT, DOCUMENTS) else {})


def _build_conversation(
    *,
    system: str = "Answer briefly.",
    description: str = "Returns a forecast.",
    schema: Body = _SCHEMA,
    answer: str = "It will rain.",
    earlier_reasoning: str = "consider " * _REASONING_WORDS,
    current_reasoning: str = "Look it up.",
    is_inline: bool = False,
    has_tools: bool = True,
) -> Body:
    """A finished user turn, then a second one. With tools, each turn has a tool call and its result."""

    def build_assistant(reasoning: str, content: str) -> Body:
        if is_inline:
            return {"role": "assistant", "content": f"<think>\n{reasoning}\n</think>\n\n{content}"}
        return {
            "role": "assistant",
            "content": content,
            "reasoning": reasoning,
            "reasoning_content": reasoning,
        }

    def build_tool_call(reasoning: str, call_id: str) -> list[Body]:
        function = {"name": "get_forecast", "arguments": '{"city": "Oslo"}'}
        # Some templates require an ID of nine alphanumeric characters.
        calls = [{"id": call_id, "type": "function", "function": function}]
        result = {"role": "tool", "tool_call_id": call_id, "content": "Showers."}
        return [build_assistant(reasoning, "") | {"tool_calls": calls}, result] if has_tools else []

    messages = [
        {"role": "system", "content": system},
        {"role": "user", "content": "Will it rain today?"},
        # Some templates strip think tags only from answers, so the tags in this call are never varied.
        *build_tool_call("Check today." if is_inline else earlier_reasoning, "call00001"),
        build_assistant(earlier_reasoning, answer),
        {"role": "user", "content": "And tomorrow?"},
        *build_tool_call(current_reasoning, "call00002"),
    ]
    function = {"name": "get_forecast", "description": description, "parameters": schema}
    return {"messages": messages} | (
        {"tools": [{"type": "function", "function": function}]} if has_tools else {}
    )
