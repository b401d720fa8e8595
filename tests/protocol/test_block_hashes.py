import base64
import json
import random
import tracemalloc

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prefix_router.kvcache.approximate_index import ApproximateCacheIndex
from prefix_router.protocol import prompt_renderer
from prefix_router.protocol.api import Api
from prefix_router.protocol.block_hashes import ALIGNMENT_BYTES, MAX_HASHED_BYTES, BlockHashes
from prefix_router.protocol.prompt import Prompt, parse_prompt
from prefix_router.protocol.prompt_renderer import MAX_ITEMS

seeded_settings = settings(derandomize=True, deadline=None, max_examples=150)


def generate_string(size, seed=0):
    return random.Random(seed).randbytes(size).hex()[:size]


def parse_body(api, tenant="", **body):
    return parse_prompt(api, json.dumps(body).encode(), tenant)


def hash_body(api, **body):
    return parse_body(api, **body).blocks.hashes


def match_blocks(cached_blocks, blocks):
    """Matches `blocks` against an index that contains only `cached_blocks`."""
    index = ApproximateCacheIndex(10**9)
    index.allocate(cached_blocks, (0, False), 0, 0.0)
    return index.match(blocks)


def build_user_message(content):
    return {"role": "user", "content": content}


@seeded_settings
@given(st.integers(ALIGNMENT_BYTES, 30_000), st.integers(0, 5_000))
def test_appended_text_preserves_whole_block_hashes_and_matches_the_earlier_prompt(size, appended_bytes):
    text = random.Random(size).randbytes(size + appended_bytes)
    earlier, later = BlockHashes(text[:size]), BlockHashes(text)
    assert later.hashes[: len(earlier.hashes) - 1] == earlier.hashes[:-1]
    assert match_blocks(earlier, later) == (size - size % ALIGNMENT_BYTES, True)


message_lists = st.lists(
    st.fixed_dictionaries({"role": st.sampled_from(["user", "assistant"]), "content": st.text(max_size=400)}),
    min_size=1,
    max_size=8,
)


@seeded_settings
@given(message_lists, message_lists)
def test_appended_messages_match_the_whole_earlier_conversation(history, appended):
    earlier = parse_body(Api.CHAT, messages=history).blocks
    later = parse_body(Api.CHAT, messages=history + appended).blocks
    assert match_blocks(earlier, later) == (len(earlier.text), True)


@pytest.mark.parametrize("prefix_bytes", range(8000, 9100, 97))
@pytest.mark.parametrize(
    "build_body",
    [
        lambda prefix, turns: (Api.COMPLETIONS, {"prompt": prefix + "".join(turns)}),
        lambda prefix, turns: (Api.COMPLETIONS, {"prompt": list((prefix + "".join(turns)).encode())}),
        lambda prefix, turns: (
            Api.MESSAGES,
            {"system": prefix, "messages": [*map(build_user_message, turns)]},
        ),
    ],
)
def test_200_byte_turn_distinguishes_conversations(build_body, prefix_bytes):
    def hash_turns(*seeds):
        api, body = build_body(generate_string(prefix_bytes), [generate_string(200, seed) for seed in seeds])
        return parse_body(api, **body).blocks

    same_conversation_bytes, is_continuation = match_blocks(hash_turns(1), hash_turns(1, 3))
    other_conversation_bytes, _ = match_blocks(hash_turns(2), hash_turns(1, 3))
    assert is_continuation
    assert same_conversation_bytes > other_conversation_bytes


def test_conversation_has_the_same_hashes_on_every_api():
    system, question = generate_string(3000), "Où est la gare ? 駅"
    expected = hash_body(
        Api.CHAT, messages=[{"role": "system", "content": system}, build_user_message(question)]
    )
    message = build_user_message([{"type": "text", "text": question}])
    assert hash_body(Api.MESSAGES, system=system, messages=[message]) == expected
    assert hash_body(Api.RESPONSES, instructions=system, input=question) == expected
    item = {"type": "message", **build_user_message([{"type": "input_text", "text": question}])}
    assert hash_body(Api.RESPONSES, instructions=system, input=[item]) == expected


def test_json_formatting_and_cache_markers_do_not_affect_hashes():
    marker = {"cache_control": {"type": "ephemeral"}}
    plain = {
        "tools": [{"name": "f", "input_schema": {"a": 1, "b": 2}}],
        "system": "é/" + generate_string(900),
        "messages": [build_user_message([{"type": "tool_result", "tool_use_id": "1", "content": "42"}])],
    }
    marked = {
        "tool_choice": {"type": "any"},
        "messages": [
            build_user_message([{"content": "42", "tool_use_id": "1", "type": "tool_result", **marker}])
        ],
        "system": [
            {"type": "text", "text": "x-anthropic-billing-header: cch=91f"},
            {"type": "text", "text": plain["system"], **marker},
        ],
        "tools": [{"input_schema": {"b": 2, "a": 1}, "name": "f", **marker}],
    }
    reformatted = json.dumps(marked, indent=2, ensure_ascii=False).replace("/", "\\/").encode()
    assert parse_prompt(Api.MESSAGES, reformatted).blocks.hashes == hash_body(Api.MESSAGES, **plain)


@pytest.mark.parametrize(
    "override",
    [
        {"model": "adapter"},
        {"tenant": "acme"},
        {"cache_salt": "s"},
        {"chat_template": "{{ messages }}"},
        {"tools": [{"type": "function", "function": {"name": "f"}}]},
        {"messages": [{"role": "assistant", "content": generate_string(900)}]},
    ],
)
def test_field_that_prevents_cache_sharing_changes_every_hash(override):
    body = {"model": "base", "messages": [build_user_message(generate_string(900))]}
    assert not set(hash_body(Api.CHAT, **body)) & set(hash_body(Api.CHAT, **body | override))


@pytest.mark.parametrize(
    "build_message",
    [
        lambda text: {
            "role": "assistant",
            "content": None,
            "tool_calls": [{"function": {"arguments": text}}],
        },
        lambda text: {"role": "tool", "tool_call_id": "1", "content": text},
        lambda text: build_user_message(
            [{"type": "tool_use", "id": "1", "name": "f", "input": {"path": text}}]
        ),
        lambda text: build_user_message([{"type": "image_url", "image_url": {"url": text}}]),
        lambda text: build_user_message([{"type": "image", "source": {"type": "base64", "data": text}}]),
        lambda text: {"type": "function_call_output", "call_id": "1", "output": text},
    ],
)
def test_tool_calls_tool_results_and_media_affect_hashes(build_message):
    first, second = (hash_body(Api.CHAT, messages=[build_message(text)]) for text in "ab")
    assert first != second


def test_base64_is_not_counted_as_text():
    url = "data:image/png;base64," + base64.b64encode(bytes(3_000_000)).decode()
    message = build_user_message([{"type": "image_url", "image_url": {"url": url}}])
    assert parse_body(Api.CHAT, messages=[message]).blocks.size < 3000


def test_memory_is_bounded_for_many_small_media_parts():
    body = json.dumps({"messages": [build_user_message([{"file": 1}] * 50_000)]}).encode()
    tracemalloc.start()
    blocks = parse_prompt(Api.CHAT, body).blocks
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert blocks.hashes
    assert peak_bytes < 4 * MAX_HASHED_BYTES


@pytest.mark.parametrize(
    "build_body",
    [
        lambda items: {"messages": items},
        lambda items: {"tools": items},
        lambda items: {"messages": [build_user_message(items)]},
        lambda items: {"messages": [build_user_message([[item] for item in items])]},
    ],
)
def test_items_past_the_limit_are_ignored(build_body):
    items = [{}] * (4 * MAX_ITEMS)
    extended = [*items, build_user_message("late " * 50)]
    assert hash_body(Api.CHAT, **build_body(items)) == hash_body(Api.CHAT, **build_body(extended))


def test_routing_fields_are_parsed():
    prompt = parse_body(
        Api.RESPONSES,
        model="m",
        input="more",
        stream=True,
        priority=-2,
        previous_response_id="resp_1",
        conversation={"id": "c"},
        prompt_cache_key="k",
    )
    assert prompt == Prompt(
        "m", None, "c", "resp_1", True, -2, has_no_guarded_fields=True, follow_up_bytes=64
    )


@pytest.mark.parametrize(
    "fields", [{"messages": 3}, {"messages": [build_user_message("a")], "tools": "none"}]
)
def test_model_is_parsed_from_a_body_with_an_unknown_schema(fields):
    assert parse_body(Api.CHAT, model="m", **fields) == Prompt("m", has_no_guarded_fields=True)


@pytest.mark.parametrize("body", [b"", b"\xff", b"[]", b'{"messages":' + b"[" * 100_000, b'{"prompt":[-1]}'])
@pytest.mark.parametrize("api", Api)
def test_malformed_body_has_no_blocks(api, body):
    assert parse_prompt(api, body).blocks is None


json_keys = st.sampled_from(
    [
        *["model", "messages", "input", "prompt", "system", "instructions", "tools", "conversation"],
        *["cache_salt", "role", "content", "type", "text", "source", "id", "priority"],
    ]
)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=80) | json_keys,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(json_keys, inner, max_size=4),
)


@settings(seeded_settings, max_examples=300)
@given(st.sampled_from(Api), st.dictionaries(json_keys, json_values, max_size=5))
def test_any_json_object_parses_to_a_valid_prompt(api, body):
    prompt = parse_prompt(api, json.dumps(body).encode())
    assert prompt.model is None or prompt.model == body["model"]
    assert prompt.blocks is None or prompt.blocks.hashes


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(st.fixed_dictionaries({"role": st.text(max_size=9), "content": st.text(max_size=150)})))
def test_text_messages_render_the_same_before_a_structured_message(messages):
    text_only, _, _ = prompt_renderer.render_conversation(msgspec.Raw(), None, messages)
    mixed, _, _ = prompt_renderer.render_conversation(
        msgspec.Raw(), None, [*messages, {"content": [], "role": "tool"}]
    )
    assert mixed == text_only + b"tool\n".ljust(ALIGNMENT_BYTES, b"\0")
