"""Pairs of requests whose shared prefix depends on the chat template, on each API that can express them."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from prefix_router.kvcache.tiers import TieredCache
from prefix_router.protocol.api import Api
from prefix_router.protocol.chat_template import ServedModels
from prefix_router.protocol.prompt import parse_prompt
from prefix_router.simulation.synthetic_text import generate_prose

type Body = dict[str, Any]


class Step(NamedTuple):
    """An assistant message: a tool call with its result, or an answer with the user's next message."""

    reasoning: str
    reply: str
    answer: str | None = None


class TemplateCase(NamedTuple):
    name: str
    api: Api
    first: Body
    second: Body


def build_tools(api: Api, seed: str = "tools", is_reordered: bool = False) -> list[Body]:
    tools = []
    for index in range(6):
        properties = [(name, {"type": "string"}) for name in ("path", "query")]
        schema = {"type": "object", "properties": dict(properties[:: -1 if is_reordered else 1])}
        definition: Body = {"name": f"tool_{index}", "description": generate_prose(f"{seed} {index}", 600)}
        if api is Api.MESSAGES:
            tools.append(definition | {"input_schema": schema})
        else:
            function = definition | {"parameters": schema}
            tools.append({"type": "function"} | ({"function": function} if api is Api.CHAT else function))
    return tools


def build_steps(seed: str, tool_call_count: int, has_answer: bool) -> list[Step]:
    steps = [
        Step(
            generate_prose(f"{seed} reasoning {index}", 1200), generate_prose(f"{seed} result {index}", 1200)
        )
        for index in range(tool_call_count)
    ]
    texts = [generate_prose(f"{seed} {name}", 400) for name in ("conclusion", "question", "answer")]
    return steps + [Step(*texts)] * has_answer


def build_request(
    api: Api, steps: list[Step], *, system_seed: str = "system", question: str = "", is_inline: bool = False
) -> Body:
    system = generate_prose(system_seed, 4000)
    messages: list[Body] = [{"role": "user", "content": question or generate_prose("question", 3000)}]
    for index, step in enumerate(steps):
        messages += _build_step_messages(api, step, f"call{index:05}", is_inline)
    tools = build_tools(api)
    if api is Api.RESPONSES:
        return {"instructions": system, "input": messages, "tools": tools, "max_output_tokens": 1}
    if api is Api.MESSAGES:
        return {"system": system, "messages": messages, "tools": tools, "max_tokens": 1}
    return {"messages": [{"role": "system", "content": system}, *messages], "tools": tools, "max_tokens": 1}


def generate_cases(api: Api) -> Iterator[TemplateCase]:
    base = build_request(api, build_steps("one", 1, False))
    second_bodies = {
        "repeated": base,
        "other system text": build_request(api, build_steps("one", 1, False), system_seed="other"),
        "other tools": base | {"tools": build_tools(api, "other")},
        "schema key order": base | {"tools": build_tools(api, is_reordered=True)},
    } | {name: base | fields for name, fields in _build_option_fields(api).items()}
    for name, second in second_bodies.items():
        yield TemplateCase(name, api, base, second)
    first_turn = build_steps("one", 5, True)
    step_pairs = {
        "next tool call": (first_turn[:4], first_turn[:5]),
        "second user turn": (first_turn[:5], first_turn),
        "third user turn": (
            first_turn + build_steps("two", 2, False),
            first_turn + build_steps("two", 2, True),
        ),
    }
    for name, step_lists in step_pairs.items():
        for is_inline in False, True:
            first, second = (build_request(api, steps, is_inline=is_inline) for steps in step_lists)
            yield TemplateCase(name + ", think tags" * is_inline, api, first, second)


def predict_cached_fraction(api: Api, first: Body, second: Body, models: ServedModels | None) -> float:
    """The fraction of `second` that the router's index matches on a replica that has served only `first`."""
    earlier, later = (
        parse_prompt(api, json.dumps(body).encode(), "", models).blocks for body in (first, second)
    )
    assert earlier and later
    cache = TieredCache(1 << 30)
    cache.release(cache.allocate(earlier, cache.match(earlier), 0, 0.0), None, 0.0)
    return cache.match(later).cached_bytes / later.size


def _build_option_fields(api: Api) -> dict[str, Body]:
    schema = {"type": "object", "properties": {"summary": {"type": "string"}}}
    fields: dict[str, Body] = {
        "thinking on": {"chat_template_kwargs": {"enable_thinking": True}},
        "thinking off": {"chat_template_kwargs": {"enable_thinking": False}},
    }
    if api is Api.MESSAGES:
        return fields | {
            "low effort": {"output_config": {"effort": "low"}},
            "medium effort": {"output_config": {"effort": "medium"}},
            "tool_choice none": {"tool_choice": {"type": "none"}},
            "response format": {"output_config": {"format": {"type": "json_schema", "schema": schema}}},
        }
    if api is Api.RESPONSES:
        return fields | {
            "low effort": {"reasoning": {"effort": "low"}},
            "medium effort": {"reasoning": {"effort": "medium"}},
            "tool_choice none": {"tool_choice": "none"},
            "response format": {"text": {"format": {"type": "json_schema", "name": "a", "schema": schema}}},
        }
    return fields | {
        "low effort": {"reasoning_effort": "low"},
        "medium effort": {"reasoning_effort": "medium"},
        "tool_choice none": {"tool_choice": "none"},
        "response format": {
            "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
        },
        "documents": {"documents": [{"title": "Report", "text": generate_prose("document", 2000)}]},
        "echo": {"echo": True},
        "prompt_logprobs": {"prompt_logprobs": 0},
        "truncated": {"truncate_prompt_tokens": 1000},
        "truncated on the right": {"truncate_prompt_tokens": 1000, "truncation_side": "right"},
        "below the truncation limit": {"truncate_prompt_tokens": 7000},
    }


def _build_step_messages(api: Api, step: Step, call_id: str, is_inline: bool) -> list[Body]:
    text = f"<think>\n{step.reasoning}\n</think>\n\n" * is_inline + (step.answer or "")
    is_call, arguments = step.answer is None, {"path": call_id}
    function = {"name": "tool_0", "arguments": json.dumps(arguments)}
    question = {"role": "user", "content": step.reply}
    if api is Api.CHAT:
        message: Body = {"role": "assistant", "content": text} | (
            {} if is_inline else {"reasoning": step.reasoning}
        )
        if not is_call:
            return [message, question]
        message["tool_calls"] = [{"id": call_id, "type": "function", "function": function}]
        return [message, {"role": "tool", "tool_call_id": call_id, "content": step.reply}]
    if api is Api.MESSAGES:
        blocks: list[Body] = [{"type": "thinking", "thinking": step.reasoning, "signature": "s"}] * (
            not is_inline
        )
        blocks += [{"type": "text", "text": text}] * bool(text)
        blocks += [{"type": "tool_use", "id": call_id, "name": "tool_0", "input": arguments}] * is_call
        result = [{"type": "tool_result", "tool_use_id": call_id, "content": step.reply}]
        return [
            {"role": "assistant", "content": blocks},
            question | {"content": result} if is_call else question,
        ]
    content = [{"type": "reasoning_text", "text": step.reasoning}]
    items: list[Body] = [{"type": "reasoning", "id": "rs_1", "summary": [], "content": content}] * (
        not is_inline
    )
    items += [{"role": "assistant", "content": text}] * bool(text)
    if not is_call:
        return [*items, question]
    output = {"type": "function_call_output", "call_id": call_id, "output": step.reply}
    return [*items, {"type": "function_call", "call_id": call_id, **function}, output]
