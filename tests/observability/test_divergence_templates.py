"""Divergences are located in prompts whose template renders the system text before the tools."""

import json

import pytest

from loadtests.support.template_cases import build_request
from prefix_router.observability.prefix_divergence.classifier import DivergenceKind
from prefix_router.observability.prefix_divergence.compare import find_divergence
from prefix_router.observability.prefix_divergence.layout import PromptLayout
from prefix_router.protocol.api import Api
from prefix_router.protocol.chat_template import ServedModel
from prefix_router.protocol.prompt import parse_prompt
from tests.support.fake_template import FakeTemplate

TEMPLATE = FakeTemplate(("reasoning_effort", "system", "tools", "documents"))
MODELS = {None: ServedModel("m", TEMPLATE.infer_rules())}
TOOLS = build_request(Api.CHAT, [])["tools"]
TOOL_BYTES = 6 * 768


def build_layout(system, question="Why?", **fields):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    body = {"messages": messages, "tools": TOOLS} | fields
    return PromptLayout(parse_prompt(Api.CHAT, json.dumps(body).encode(), "", MODELS).blocks.text)


@pytest.mark.parametrize("options", [{}, {"reasoning_effort": "low", "documents": [{"text": "a" * 500}]}])
@pytest.mark.parametrize("system", ["Help.", "a" * 57, "a" * 120])
def test_layout_finds_the_tools_and_skips_the_options(system, options):
    layout = build_layout(system, **options)
    assert (len(layout.tools), layout.tools_end_offset - layout.tool_offsets[0]) == (6, TOOL_BYTES)
    assert layout.messages[1:] == [b"user\nWhy?"]


def test_timestamp_in_the_system_text_loses_the_tools():
    earlier, current = build_layout("The time is 12:00:07"), build_layout("The time is 12:03:41", "How?")
    divergence = find_divergence(current, earlier, 0)
    assert (divergence.kind, divergence.location) == (DivergenceKind.TIMESTAMP, "system message")
    assert divergence.lost_bytes == pytest.approx(TOOL_BYTES, abs=64)


def test_tool_order_loses_the_tools_and_not_the_system_text():
    system = "Help. " * 500
    divergence = find_divergence(build_layout(system, tools=TOOLS[::-1]), build_layout(system), 2560)
    assert divergence.kind is DivergenceKind.TOOL_ORDER
    assert divergence.lost_bytes == pytest.approx(TOOL_BYTES, abs=64)


def test_tool_order_is_not_reported_after_unrelated_system_text():
    assert find_divergence(build_layout("Help.", tools=TOOLS[::-1]), build_layout("Translate."), 0) is None
