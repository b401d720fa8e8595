"""Tenant isolation of salts and stored responses."""

import gzip
import json
import re

import pytest

from tests.support.http_client import get, post
from tests.support.scripted_replica import CHAT, build_chat

PROXY_SETTINGS = {
    "names": "a",
    "api_keys": ["operator-key"],
    "tenants": {"acme": {"api_keys": ["acme-key", "acme-spare"]}, "zen": {"api_keys": ["zen-key"]}},
    "salt_secret": "0123456789abcdef" * 4,
}
ACME, ZEN = {"x-api-key": "acme-key"}, {"x-api-key": "zen-key"}
RESPONSES = "/v1/responses"


def get_forwarded_salt(proxy, body, headers=ACME, path=CHAT):
    assert post(proxy.url + path, body, headers).status == 200
    salt = json.loads(proxy.a.calls[-1].body)["cache_salt"]
    assert re.fullmatch("[0-9a-f]{64}", salt)
    return salt


def emulate_store(proxy):
    stored = set()

    def handle_call(call):
        if call.target != RESPONSES:
            return call.send_json(status=200 if call.target.split("/")[3] in stored else 404)
        response_id = json.loads(call.body).get("request_id", f"resp_{len(stored)}")
        stored.add(response_id)
        return call.send_json({"id": response_id})

    proxy.a.script = handle_call
    return stored


def test_salt_depends_on_the_tenant_and_its_own_salt_alone(proxy):
    paths = CHAT, "/v1/completions", "/v1/messages", RESPONSES, "/v1/embeddings"
    [acme] = {get_forwarded_salt(proxy, build_chat(path), path=path) for path in paths}
    assert (
        get_forwarded_salt(proxy, build_chat(cache_salt=None), {"Authorization": "Bearer acme-spare"}) == acme
    )
    bodies = build_chat(), build_chat(cache_salt="mine"), build_chat(cache_salt=acme)
    assert len({get_forwarded_salt(proxy, body, key) for body in bodies for key in (ACME, ZEN)}) == 6


@pytest.mark.parametrize("padding", [0, 300_000, 2 << 20])
def test_salt_is_the_only_edit(proxy, padding):
    start = b'{ "model":"m", "n" : 1.00,\n "prompt": "\\u00e9}%b" ' % (b"x" * padding)
    salt = get_forwarded_salt(proxy, start + b"}\r\n")
    assert proxy.a.calls[0].body == start + b',"cache_salt":"%b"}' % salt.encode()


@pytest.mark.parametrize(
    "body",
    [
        b'{"cache_salt": "other", "n": 1.00, "cache_salt": "s"}',
        b'{"cache_\\u0073alt": "s", "n": 1.00}',
        b'{"cache_salt": "s", "n": NaN}',
        b'\xef\xbb\xbf{"cache_salt": "s"}',
    ],
)
def test_client_salt_is_replaced_in_every_json_spelling(proxy, body):
    assert get_forwarded_salt(proxy, body) == get_forwarded_salt(proxy, {"cache_salt": "s"})
    assert proxy.a.calls[0].body.count(b"cache_") == 1


def test_empty_or_compressed_body_is_salted_too(proxy):
    compressed = gzip.compress(json.dumps(build_chat()).encode())
    assert get_forwarded_salt(proxy, b" { } ") == get_forwarded_salt(
        proxy, compressed, ACME | {"Content-Encoding": "gzip"}
    )
    assert proxy.a.calls[-1].headers["Content-Encoding"] is None


@pytest.mark.parametrize("body", [b"", b"[]", b'{"a":', b'{"cache_salt": 1}', "{}".encode("utf-16")])
def test_body_that_cannot_be_salted_is_rejected(proxy, body):
    assert post(proxy.url + CHAT, body, ACME).status == 400
    assert not proxy.a.calls


def test_body_is_unchanged_for_a_key_with_no_tenant(proxy):
    post(proxy.url + CHAT, b'{"model": "m"}', {"x-api-key": "operator-key"})
    assert proxy.a.calls[0].body == b'{"model": "m"}'


def test_tenant_cannot_read_continue_cancel_or_overwrite_anothers_response(proxy):
    emulate_store(proxy)

    def try_all_operations(response_id, key):
        return [
            get(f"{proxy.url}{RESPONSES}/{response_id}", key).status,
            post(f"{proxy.url}{RESPONSES}/{response_id}/cancel", None, key).status,
            post(proxy.url + RESPONSES, {"previous_response_id": response_id}, key).status,
            post(proxy.url + RESPONSES, {"request_id": response_id}, key).status,
        ]

    for body in {}, {"request_id": "chosen"}:
        response_id = post(proxy.url + RESPONSES, body, ACME).json()["id"]
        calls = len(proxy.a.calls)
        assert try_all_operations(response_id, ZEN) == [404, 404, 404, 409]
        assert try_all_operations(response_id, {"x-api-key": "operator-key"}) == [404, 404, 404, 409]
        assert len(proxy.a.calls) == calls
        assert try_all_operations(response_id, ACME) == [200] * 4


def test_response_with_unknown_owner_is_served_to_no_tenant(proxy):
    emulate_store(proxy).add("resp_older")
    assert get(f"{proxy.url}{RESPONSES}/resp_older", ACME).status == 404
    assert post(proxy.url + RESPONSES, {"request_id": "resp_older"}, ACME).status == 409
    assert post(proxy.url + RESPONSES, {"request_id": "a/../b"}, ACME).status == 400
    assert "POST" not in [call.method for call in proxy.a.calls]
