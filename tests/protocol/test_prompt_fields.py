"""The fields of a Prompt that count a request's work, and the session ID guard."""

import json

import pytest

from prefix_router.protocol.api import Api
from prefix_router.protocol.errors import RouterError
from prefix_router.protocol.prompt import MAX_SEQUENCES, parse_prompt
from prefix_router.protocol.request_parser import ParseContext, parse_body
from prefix_router.protocol.routes import find_route

SYSTEM = {"role": "system", "content": "s" * 100}
USER = {"role": "user", "content": "u" * 100}
TOOLS = [{"name": "t" * 100}]


@pytest.mark.parametrize(
    ("api", "body", "field", "expected"),
    [
        (Api.CHAT, {}, "sequence_count", 1),
        (Api.CHAT, {"n": 16}, "sequence_count", 16),
        (Api.CHAT, {"n": -1}, "sequence_count", 1),
        (Api.CHAT, {"n": 10**12}, "sequence_count", MAX_SEQUENCES),
        (Api.COMPLETIONS, {"n": 2, "prompt": ["a", "b", "c"]}, "sequence_count", 6),
        (Api.COMPLETIONS, {"prompt": [[1, 2], [3]]}, "sequence_count", 2),
        (Api.COMPLETIONS, {"prompt": [1, 2, 3]}, "sequence_count", 1),
        (Api.MESSAGES, {"n": 4}, "sequence_count", 1),
        (Api.RESPONSES, {"background": True}, "is_background", True),
        (Api.CHAT, {"background": True}, "is_background", False),
        (Api.RESPONSES, {"input": "a" * 100, "previous_response_id": "r"}, "follow_up_bytes", 128),
        (Api.RESPONSES, {"input": "a" * 100}, "follow_up_bytes", 0),
        (Api.CHAT, {"session_id": "s"}, "body_session_id", "s"),
        (Api.COMPLETIONS, {"session_id": "s"}, "body_session_id", "s"),
        (Api.RESPONSES, {"session_id": "s"}, "body_session_id", "s"),
        (Api.MESSAGES, {"session_id": "s"}, "body_session_id", None),
        (Api.CHAT, {"n": 3}, "samples_per_prompt", 3),
        (Api.CHAT, {"n": "3"}, "samples_per_prompt", 1),
        (Api.COMPLETIONS, {"prompt": ["a", "b"], "n": 2}, "samples_per_prompt", 2),
    ],
)
def test_field_is_parsed(api, body, field, expected):
    assert getattr(parse_prompt(api, json.dumps(body).encode()), field) == expected


@pytest.mark.parametrize(
    ("api", "body", "expected"),
    [
        (Api.CHAT, {"messages": [USER, SYSTEM]}, 0),
        (Api.CHAT, {"messages": [SYSTEM, USER]}, 128),
        (Api.CHAT, {"messages": [SYSTEM, USER | {"name": "n"}], "tools": TOOLS}, 256),
        (Api.MESSAGES, {"system": SYSTEM["content"], "messages": [USER]}, 128),
        (Api.RESPONSES, {"instructions": SYSTEM["content"], "input": "a", "tools": TOOLS}, 256),
    ],
)
def test_preamble_ends_after_the_tools_and_system_text(api, body, expected):
    assert parse_prompt(api, json.dumps(body).encode()).blocks.preamble_bytes == expected


@pytest.mark.parametrize(
    "body",
    [
        b'{"session_id": "prefix-router.1"}',
        b'{"session_id": "a", "session\\u005fid": "\\u0070refix-router.1"}',
        b'{"session_id": "prefix-router.1", "temperature": NaN}',
        b'{"vllm_xargs": {"session_id": "prefix-router.1"}}',
    ],
)
def test_reserved_session_id_is_rejected(body):
    context = ParseContext(find_route("POST", "/v1/chat/completions"))
    with pytest.raises(RouterError, match="session_id must not begin"):
        parse_body(body, context)
    parse_body(body.replace(b"router", b"client"), context)
