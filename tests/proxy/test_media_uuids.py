"""vLLM keys its media caches by a content part's `uuid` without the salt, so each tenant gets its own."""

import json

import pytest

from tests.support.http_client import post
from tests.support.scripted_replica import CHAT, build_chat

PROXY_SETTINGS = {
    "names": "a",
    "tenants": {"acme": {"api_keys": ["acme-key"]}, "zen": {"api_keys": ["zen-key"]}},
    "salt_secret": "0123456789abcdef" * 4,
}
PART = {"type": "image_url", "image_url": None, "uuid": "logo"}


def get_forwarded_body(proxy, path, body, tenant):
    assert post(proxy.url + path, body, {"x-api-key": f"{tenant}-key"}).status == 200
    return json.loads(proxy.a.calls[-1].body)


def find_uuids(value):
    if isinstance(value, dict):
        return [value["uuid"]] if "uuid" in value else find_uuids(list(value.values()))
    return [uuid for item in value for uuid in find_uuids(item)] if isinstance(value, list) else []


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, build_chat([PART])),
        (CHAT, build_chat([PART | {"uuid": 7}])),
        (CHAT, build_chat([PART | {"type": "text", "text": ""}])),
        (CHAT, build_chat([{"type": "text", "text": ""}] * 11_000 + [PART])),
        (CHAT, json.dumps(build_chat([PART])).replace("uuid", "uu\\u0069d").encode()),
        (CHAT, json.dumps(build_chat([PART], temperature=float("nan"))).encode()),
        (CHAT, {"messages": [{"role": "user", "type": "tool_use", "content": [PART]}]}),
        ("/v1/messages", build_chat([{"type": "tool_result", "content": [PART]}])),
        ("/v1/responses", {"input": [{"role": "user", "content": [PART]}]}),
        ("/v1/responses", {"input": [{"type": "function_call_output", "output": [PART]}]}),
        ("/v1/embeddings", build_chat([PART])),
        ("/v1/rerank", {"query": "q", "documents": [{"content": [PART]}]}),
        ("/tokenize", build_chat([PART])),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_uuid_is_stable_within_a_tenant_and_differs_between_tenants(proxy, path, body):
    [acme], [acme_again], [zen] = (
        find_uuids(get_forwarded_body(proxy, path, body, tenant)) for tenant in ("acme", "acme", "zen")
    )
    assert acme == acme_again
    assert len({acme, zen, "logo", 7}) == 4


def test_different_uuids_stay_different(proxy):
    body = build_chat([PART, PART | {"uuid": "icon"}, PART | {"uuid": None}])
    logo, icon, absent = find_uuids(get_forwarded_body(proxy, CHAT, body, "acme"))
    assert logo != icon and absent is None


def test_uuid_in_tool_definitions_and_arguments_is_unchanged(proxy):
    data = {"uuid": "kept", "content": [{"uuid": "kept"}]}
    body = build_chat(
        [{"type": "tool_use", "input": data}, PART],
        tools=[{"input_schema": data}],
        metadata=data,
    ) | {"text": {"format": data}}
    forwarded = get_forwarded_body(proxy, "/v1/messages", body, "acme")
    assert forwarded["messages"][0]["content"].pop()["uuid"] != "logo"
    body["messages"][0]["content"].pop()
    assert forwarded == body | {"cache_salt": forwarded["cache_salt"]}
