"""The CPU time of `parse_body`, against another checkout's. The builds alternate in one process."""

import importlib
import json
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from timeit import Timer
from typing import Annotated

import typer

from loadtests.support.markdown_table import print_heading, print_row
from loadtests.support.template_cases import Body, build_request, build_steps
from prefix_router.protocol.api import Api
from prefix_router.protocol.chat_template import ChatTemplate, Retention, ServedModel
from prefix_router.protocol.request_parser import ParseContext, parse_body
from prefix_router.protocol.routes import find_route
from prefix_router.simulation.synthetic_text import generate_prose

PATH = "/v1/chat/completions"
ROUNDS, CALLS_PER_ROUND = 300, 20
# It has the most rules to apply, as Qwen3's does.
TEMPLATE = ChatTemplate(
    has_system_before_tools=True,
    keeps_schema_key_order=True,
    reasoning_with_tools=Retention.CURRENT_TURN,
    reasoning_without_tools=Retention.CURRENT_TURN,
    inline_reasoning=Retention.CURRENT_TURN,
    option_effects={},
)


def build_chat(turn_count: int, turn_bytes: int) -> Body:
    roles = ["system", *["user", "assistant"] * turn_count][:-1]
    texts = [generate_prose(str(index), turn_bytes) for index in range(len(roles))]
    return {"messages": [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]}


def load_baseline(checkout: Path) -> Callable[[bytes], object]:
    """Imports a second copy of the package. The first stays usable through the names imported above."""
    for name in [name for name in sys.modules if name.startswith("prefix_router")]:
        del sys.modules[name]
    sys.path.insert(0, str(checkout / "router"))
    parser = importlib.import_module("prefix_router.protocol.request_parser")
    route = importlib.import_module("prefix_router.protocol.routes").find_route("POST", PATH)
    return partial(parser.parse_body, context=parser.ParseContext(route))


def main(baseline: Annotated[Path, typer.Argument(exists=True, help="Another checkout.")]) -> None:
    bodies = {
        "One turn": build_chat(1, 500),
        "Eight turns": build_chat(8, 1000),
        "32 turns": build_chat(32, 2000),
        "Agent, with tools and reasoning": build_request(
            Api.CHAT, build_steps("one", 5, True) + build_steps("two", 5, False)
        ),
    }
    route = find_route("POST", PATH)
    parsers: list[Callable[[bytes], object]] = [
        load_baseline(baseline),
        *[
            partial(parse_body, context=ParseContext(route, models={"m": model}))
            for model in (ServedModel("m"), ServedModel("m", TEMPLATE))
        ],
    ]
    print_heading("Request", "KB", "Baseline, µs", "Unknown template, µs", "Learned template, µs")
    for name, fields in bodies.items():
        body = json.dumps({"model": "m", "stream": True, "max_tokens": 200} | fields).encode()
        timers = [Timer(partial(parser, body), timer=time.thread_time) for parser in parsers]
        rounds = [[timer.timeit(CALLS_PER_ROUND) for timer in timers] for _ in range(ROUNDS)]
        times_us = [1e6 * min(column) / CALLS_PER_ROUND for column in zip(*rounds, strict=True)]
        print_row(name, f"{len(body) / 1000:.0f}", *[f"{time_us:.1f}" for time_us in times_us])


if __name__ == "__main__":
    typer.run(main)
