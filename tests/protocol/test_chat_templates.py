"""With a learned template, two requests share the block hashes that their tokens share."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loadtests.support.template_cases import (
    build_request,
    build_steps,
    generate_cases,
    predict_cached_fraction,
)
from prefix_router.observability.prefix_divergence.compare import count_common_prefix
from prefix_router.protocol.api import Api
from prefix_router.protocol.chat_template import EFFORT, ServedModel
from prefix_router.protocol.prompt import parse_prompt
from prefix_router.protocol.served_models import build_served_models
from prefix_router.protocol.template_probes import build_template_probes, infer_template
from tests.support.fake_template import FakeTemplate

TEMPLATES = {
    "system first": FakeTemplate(),
    "tools first": FakeTemplate(("tools", "system"), reasoning="all"),
    "no tools": FakeTemplate(("system",), reasoning="none"),
    "effort first": FakeTemplate((EFFORT, "system", "tools"), defaults={EFFORT: "medium"}),
    "thinking first": FakeTemplate(
        ("enable_thinking", "system", "tools"), sorts_schema_keys=True, defaults={"enable_thinking": False}
    ),
    "documents last": FakeTemplate(("system", "response_format", "tools", "documents"), "all with tools"),
    "preserve_thinking": FakeTemplate(defaults={"preserve_thinking": False}),
}
MODELS = {name: {None: ServedModel("m", template.infer_rules())} for name, template in TEMPLATES.items()}
CONVERSATION_APIS = Api.CHAT, Api.MESSAGES, Api.RESPONSES
CASES = {api: {case.name: case for case in generate_cases(api)} for api in CONVERSATION_APIS}
BASE = CASES[Api.CHAT]["repeated"].first
PLAIN = {
    "messages": [{"role": role, "content": role * 50} for role in ("system", "user", "assistant", "user")]
}


def parse_body(body, template="system first", api=Api.CHAT, models=None):
    return parse_prompt(api, json.dumps(body).encode(), "", models or MODELS.get(template))


def hash_body(*arguments, **options):
    return parse_body(*arguments, **options).blocks.hashes


def add_kwargs(body, **kwargs):
    return body | {"chat_template_kwargs": kwargs}


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("name", CASES[Api.MESSAGES] | {"documents": None})
def test_prediction_matches_the_shared_tokens_on_every_api(template, name):
    chat_case = CASES[Api.CHAT][name]
    first, second = map(TEMPLATES[template].tokenize_request, (chat_case.first, chat_case.second))
    expected = count_common_prefix(first, second) / len(second)
    for api, cases in CASES.items():
        if case := cases.get(name):
            predicted = predict_cached_fraction(api, case.first, case.second, MODELS[template])
            assert predicted == pytest.approx(expected, abs=0.1), api  # One block plus one tool.


@pytest.mark.parametrize("template", TEMPLATES)
def test_plain_conversation_has_the_hashes_of_an_unknown_template(template):
    assert hash_body(PLAIN, template) == hash_body(PLAIN | {"model": "m"}, None)


@pytest.mark.parametrize("name", ["low effort", "thinking off", "documents", "schema key order"])
def test_unknown_template_ignores_options_and_key_order(name):
    assert hash_body(CASES[Api.CHAT][name].second, None) == hash_body(BASE, None)


def test_request_with_its_own_template_does_not_use_the_learned_one():
    body = BASE | {"chat_template": "{{ messages }}"}
    assert hash_body(body) == hash_body(body | {"model": "m"}, None)


def test_key_order_matters_only_inside_the_schema():
    tools = [
        {"function": dict(reversed(tool["function"].items())), "type": "function"} for tool in BASE["tools"]
    ]
    assert hash_body(BASE | {"tools": tools}) == hash_body(BASE)


def test_unprobed_kwarg_separates_only_different_values():
    first_hashes = [hash_body(add_kwargs(BASE, persona=value))[0] for value in ("a", "a", "b", None)]
    assert first_hashes[0] == first_hashes[1] != first_hashes[2] != first_hashes[3] == hash_body(BASE)[0]


def test_unprobed_value_has_the_effect_of_the_probed_values():
    assert hash_body(BASE | {EFFORT: "max"}) == hash_body(BASE)
    assert hash_body(BASE | {EFFORT: "max"}, "effort first")[0] != hash_body(BASE, "effort first")[0]


def test_options_that_give_equal_tokens_have_equal_hashes():
    enabled = [add_kwargs(BASE, enable_thinking=True), BASE | {EFFORT: "low"}]
    enabled.append(enabled[0] | {EFFORT: "high"})
    assert len({hash_body(body, "thinking first")[-1] for body in enabled}) == 1
    overridden = add_kwargs(BASE | {EFFORT: "high"}, enable_thinking=False)
    assert hash_body(overridden, "thinking first")[0] != hash_body(enabled[0], "thinking first")[0]


def test_disabled_thinking_on_the_messages_api_is_an_effort_of_none():
    body = {"system": PLAIN["messages"][0]["content"], "messages": PLAIN["messages"][1:]}
    disabled = hash_body(body | {"thinking": {"type": "disabled"}}, "effort first", Api.MESSAGES)
    assert disabled == hash_body(PLAIN | {EFFORT: "none"}, "effort first") != hash_body(PLAIN, "effort first")


def test_kwarg_can_preserve_earlier_reasoning():
    _, api, *bodies = CASES[Api.CHAT]["second user turn"]
    first, second = (add_kwargs(body, preserve_thinking=True) for body in bodies)
    assert predict_cached_fraction(api, first, second, MODELS["preserve_thinking"]) > 0.9
    assert predict_cached_fraction(api, first, second, MODELS["system first"]) < 0.7


@pytest.mark.parametrize(
    "fields", [{"reasoning_content": "r"}, {"content": "r</think>\n\n" + "assistant" * 50}]
)
@pytest.mark.parametrize(("template", "is_dropped"), [("documents last", True), ("tools first", False)])
def test_reasoning_in_a_conversation_without_tools(fields, template, is_dropped):
    system, question, answer, follow_up = PLAIN["messages"]
    body = {"messages": [system, question, answer | fields, follow_up]}
    if "content" in fields:  # The fake treats think tags as it does with tools.
        template = "system first" if is_dropped else template
    assert (hash_body(body, template) == hash_body(PLAIN, template)) == is_dropped


@pytest.mark.parametrize("api", CONVERSATION_APIS)
@pytest.mark.parametrize("is_inline", [False, True])
def test_conversation_keeps_one_id_when_its_reasoning_is_dropped(api, is_inline):
    def get_id(steps, template="system first", **fields):
        return parse_body(
            build_request(api, steps, is_inline=is_inline) | fields, template, api
        ).conversation_id

    steps = build_steps("one", 2, True) + build_steps("two", 1, True)
    (conversation_id,) = {get_id(steps[:count]) for count in range(1, len(steps) + 1)}
    assert conversation_id not in (None, get_id(build_steps("other", 1, False)))
    assert (get_id([]), get_id(steps, "tools first"), get_id(steps, prompt_cache_key="k")) == (
        None,
        None,
        "k",
    )


def test_text_beside_a_tool_result_starts_a_user_turn():
    body = build_request(Api.MESSAGES, build_steps("one", 1, False))
    size = parse_body(body, api=Api.MESSAGES).blocks.size
    body["messages"][-1]["content"].append({"type": "text", "text": "Reminder"})
    assert parse_body(body, api=Api.MESSAGES).blocks.size < size - 1000


@pytest.mark.parametrize(
    ("api", "fields", "expected"),
    [
        (Api.CHAT, {}, False),
        (Api.CHAT, {"echo": True}, True),
        (Api.CHAT, {"prompt_logprobs": 0}, True),
        (Api.CHAT, {"logprobs": True, "top_logprobs": 2}, False),
        (Api.COMPLETIONS, {"echo": True}, False),
        (Api.COMPLETIONS, {"echo": True, "logprobs": 0}, True),
        (Api.COMPLETIONS, {"logprobs": 1}, False),
        (Api.COMPLETIONS, {"prompt_logprobs": 1}, True),
        (Api.MESSAGES, {"echo": True, "prompt_logprobs": 1}, False),
    ],
)
def test_prompt_logprobs_skip_the_cache_lookup(api, fields, expected):
    body = PLAIN | {"prompt": "a" * 100}
    blocks = parse_body(body | fields, None, api).blocks
    assert (blocks.skips_cache_lookup, blocks.hashes) == (expected, hash_body(body, None, api))


@pytest.mark.parametrize(
    ("fields", "start", "end"),
    [
        ({"truncate_prompt_tokens": 100}, 400, 500),
        ({"truncate_prompt_tokens": 100, "truncation_side": "right"}, 0, 100),
        ({"truncate_prompt_tokens": 500}, 0, 500),
        ({"truncate_prompt_tokens": -1, "max_tokens": 100}, 300, 500),
    ],
)
def test_truncated_prompt_has_the_hashes_of_its_remaining_tokens(fields, start, end):
    options = {"api": Api.COMPLETIONS, "models": {None: ServedModel("m", context_tokens=300)}}
    expected = hash_body({"prompt": [*range(start, end)]}, **options)
    assert hash_body({"prompt": [*range(500)], **fields}, **options) == expected


def test_truncated_conversation_shares_nothing_with_the_whole_one():
    assert predict_cached_fraction(*CASES[Api.CHAT]["truncated"][1:], None) == 0
    assert predict_cached_fraction(*CASES[Api.CHAT]["below the truncation limit"][1:], None) == 1
    body, models = CASES[Api.RESPONSES]["repeated"].first, {None: ServedModel("m", context_tokens=1000)}
    assert predict_cached_fraction(Api.RESPONSES, body, body | {"truncation": "auto"}, models) == 0


def test_aliases_share_hashes_and_adapters_do_not():
    entries = [
        {"id": "m", "root": "r"},
        {"id": "alias", "root": "r"},
        {"id": "lora", "root": "r", "parent": "m"},
    ]
    template = TEMPLATES["system first"].infer_rules()
    models = build_served_models([entries], {"m": template})
    for fields in {}, {"model": ""}, {"model": "alias"}:
        assert hash_body(PLAIN | fields, models=models) == hash_body(PLAIN | {"model": "m"}, None)
    assert hash_body(PLAIN | {"model": "lora"}, models=models) == hash_body(PLAIN | {"model": "lora"}, None)
    assert models["lora"].template is template
    assert parse_body(PLAIN | {"model": "alias"}, models=models).model == "alias"


@pytest.mark.parametrize("model_lists", [[[{"id": "a"}], [{"id": "b"}]], [[{"id": "a"}, {"id": "b"}]]])
def test_omitted_model_has_no_alias_in_a_fleet_of_several_models(model_lists):
    models = build_served_models(model_lists, {})
    assert None not in models
    assert all(name == model.canonical_name for name, model in models.items())


@settings(derandomize=True)
@given(st.lists(st.lists(st.sampled_from("abcd"), min_size=1, unique=True), max_size=4), st.data())
def test_served_models_do_not_depend_on_the_order_of_servers(name_lists, data):
    model_lists = [[{"id": name, "root": "r"} for name in names] for names in name_lists]
    shuffled = data.draw(st.permutations(model_lists))
    assert build_served_models(shuffled, {}) == build_served_models(model_lists, {})


def test_tokenizer_that_ignores_messages_gives_no_template():
    assert infer_template(dict.fromkeys(build_template_probes(), (1, 2, 3))) is None


json_keys = st.sampled_from(
    [
        *["model", "messages", "input", "tools", "role", "content", "type", "text", "function", "parameters"],
        *[
            "user",
            "assistant",
            "system",
            "reasoning",
            "thinking",
            "tool_result",
            "a</think>b",
            "effort",
            "format",
        ],
        *["chat_template_kwargs", "enable_thinking", "documents", "tool_choice", "output_config", EFFORT],
        *["response_format", "truncate_prompt_tokens", "max_tokens", "n"],
    ]
)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | json_keys,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(json_keys, inner, max_size=4),
    max_leaves=12,
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.sampled_from(CONVERSATION_APIS), st.dictionaries(json_keys, json_values, max_size=4), json_values)
def test_any_options_and_content_parse_with_a_learned_template(api, fields, content):
    messages = [
        *PLAIN["messages"],
        {"role": "assistant", "content": content},
        {"role": "user", "content": content},
    ]
    blocks = parse_body({"messages": messages, "input": messages} | fields, "thinking first", api).blocks
    assert blocks is None or 0 <= blocks.preamble_bytes <= blocks.size


@pytest.mark.parametrize("name", ["echo", "prompt_logprobs"])
def test_request_that_skips_the_lookup_has_no_hit_but_is_cached(name):
    _, api, plain, skipping = CASES[Api.CHAT][name]
    assert predict_cached_fraction(api, plain, skipping, None) == 0
    assert predict_cached_fraction(api, skipping, plain, None) == 1
