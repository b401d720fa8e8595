"""Chat, document and agent sessions whose text varies in bytes per token, for checking cache predictions.

A session is a generator: it yields each request's body, and is sent the text of the response.
"""

import json
from collections.abc import Callable, Generator
from random import Random
from typing import Any

from prefix_router.simulation.synthetic_text import generate_prose

SYSTEM_PROMPT_BYTES = (600, 2500, 5000, 9000)
TOOL_COUNT = 8

type Body = dict[str, Any]
type Session = Generator[Body, str]
type SessionFactory = Callable[[Random, str], Session]  # The string makes a run's shared prefixes unique.


def _generate_prose(rng: Random, size: int) -> str:
    return generate_prose(str(rng.random()), size)


def _generate_code(rng: Random, size: int) -> str:
    lines = [
        "    {}_{} = {}({}, limit={})\n".format(*_generate_prose(rng, 60).split()[:4], rng.randrange(100))
        for _ in range(size // 30 + 1)
    ]
    return "".join(lines)[:size]


def _generate_records(rng: Random, size: int) -> str:
    records = [
        {"id": rng.randrange(10**5), "title": _generate_prose(rng, 30), "score": round(rng.random(), 3)}
        for _ in range(size // 60 + 1)
    ]
    return json.dumps(records)[:size]


def generate_text(rng: Random, min_bytes: int, max_bytes: int) -> str:
    """Prose, code or JSON: about 5.8, 3.2 and 2.3 bytes per token. The size is log-uniform."""
    generate = rng.choices([_generate_prose, _generate_code, _generate_records], [3, 1, 1])[0]
    return generate(rng, round(min_bytes * (max_bytes / min_bytes) ** rng.random()))


def _build_message(role: str, content: str, **fields: object) -> Body:
    return {"role": role, "content": content, **fields}


def _choose_system_message(rng: Random, run_id: str) -> Body:
    size = rng.choice(SYSTEM_PROMPT_BYTES)
    return _build_message("system", f"{run_id} {generate_prose(str(size), size)}")


def run_chat(rng: Random, run_id: str) -> Session:
    messages = [_choose_system_message(rng, run_id)]
    for _ in range(rng.randint(2, 10)):
        messages.append(_build_message("user", generate_text(rng, 100, 6000)))
        response = yield {"messages": messages, "max_tokens": rng.randint(20, 160)}
        messages.append(_build_message("assistant", response))


def run_document_questions(rng: Random, run_id: str) -> Session:
    """Independent questions, each in the same message as the document."""
    system_message, document = _choose_system_message(rng, run_id), generate_text(rng, 6000, 30_000)
    for _ in range(rng.randint(2, 6)):
        question = _build_message("user", f"{document}\n\n{_generate_prose(rng, rng.randint(80, 800))}")
        yield {"messages": [system_message, question], "max_tokens": rng.randint(20, 80)}


def _build_tools(set_index: int) -> list[Body]:
    return [
        {
            "type": "function",
            "function": {
                "name": f"tool_{set_index}_{index}",
                "description": generate_prose(f"{set_index} {index}", 300),
                "parameters": {"type": "object", "properties": {"query": {"type": "string"}}},
            },
        }
        for index in range(TOOL_COUNT)
    ]


def run_agent(rng: Random, run_id: str) -> Session:
    """User turns that each take several tool calls. Every assistant message is sent back with reasoning."""
    messages, tools = [_choose_system_message(rng, run_id)], _build_tools(rng.randrange(2))
    for _ in range(rng.randint(1, 3)):
        messages.append(_build_message("user", generate_text(rng, 100, 1500)))
        for remaining_calls in reversed(range(rng.randint(2, 6))):
            response = yield {"messages": messages, "tools": tools, "max_tokens": rng.randint(10, 50)}
            reasoning = _generate_prose(rng, rng.randint(300, 2500))
            messages.append(_build_message("assistant", response, reasoning=reasoning))
            if remaining_calls:
                call_id = f"call_{rng.getrandbits(48):x}"
                arguments = json.dumps({"query": _generate_prose(rng, 60)})
                function = {"name": rng.choice(tools)["function"]["name"], "arguments": arguments}
                messages[-1]["tool_calls"] = [{"id": call_id, "type": "function", "function": function}]
                messages.append(_build_message("tool", generate_text(rng, 200, 4000), tool_call_id=call_id))


WORKLOADS: dict[str, list[SessionFactory]] = {
    "mixed": [run_chat, run_chat, run_document_questions],
    "agents": [run_agent],
}
