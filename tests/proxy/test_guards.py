"""No body reaches a replica without passing the guards, and its decoded size counts toward the limits."""

import gzip
import json
import pickle
import threading
import zlib
from compression import zstd

import pytest

from loadtests.support.processes import wait_until
from prefix_router.protocol.request_parser import ParseContext, parse_body
from prefix_router.protocol.routes import find_route
from tests.support.http_client import post
from tests.support.scripted_replica import CHAT, build_chat, connect, read_response

PROXY_SETTINGS = {"names": "a"}
ALLOWED = json.dumps(build_chat()).encode()
FORBIDDEN = json.dumps(build_chat(kv_transfer_params={"remote_host": "host.invalid"})).encode()
CODECS = {"gzip": gzip.compress, "X-Gzip": gzip.compress, "deflate": zlib.compress, "zstd": zstd.compress}


@pytest.mark.parametrize(("encoding", "compress"), [*CODECS.items(), ("identity", bytes)])
def test_compressed_body_is_decoded_for_the_guards_and_forwarded_unchanged(proxy, encoding, compress):
    def send(body):
        return post(proxy.url + CHAT, body, {"Content-Encoding": encoding}).status

    assert send(compress(FORBIDDEN)) == 400
    assert send(compress(json.dumps(build_chat(model="other")).encode())) == 404
    assert send(compress(bytes(65 << 20))) == 413 if encoding != "identity" else not proxy.a.calls
    assert send(body := compress(ALLOWED)) == 200
    assert [(call.body, call.headers["Content-Encoding"]) for call in proxy.a.calls] == [(body, encoding)]


@pytest.mark.parametrize(("encoding", "compress"), CODECS.items())
def test_body_that_does_not_decode_completely_gets_400(proxy, encoding, compress):
    for body in ALLOWED, compress(ALLOWED)[:-3], compress(ALLOWED) + compress(FORBIDDEN):
        assert post(proxy.url + CHAT, body, {"Content-Encoding": encoding}).status == 400
    assert not proxy.a.calls


@pytest.mark.parametrize("encoding", ["br", "gzip, gzip", "gzip\r\nContent-Encoding: identity"])
def test_unknown_or_stacked_encoding_gets_415(proxy, encoding):
    body = gzip.compress(gzip.compress(FORBIDDEN))
    head = f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nContent-Encoding: {encoding}\r\nContent-Length: {len(body)}"
    with connect(proxy.router) as client:
        client.sendall(head.encode() + b"\r\n\r\n" + body)
        response = read_response(client)
    assert (response.status, response.headers["Accept-Encoding"]) == (415, "gzip, deflate, zstd")
    assert not proxy.a.calls


@pytest.mark.parametrize(
    ("field", "body"),
    [
        ("kv_transfer_params", b'{"kv_transfer_params": {"do_remote_decode": true}}'),
        ("kv_transfer_params", b'{"kv_transfer_par\\u0061ms": {"remote_host": "h"}}'),
        ("kv_transfer_params", b'{"kv_transfer_params": null, "kv_transfer_params": {"remote_host": "h"}}'),
        ("kv_transfer_params", b'{"n": NaN, "kv_transfer_params": {"remote_kv_source": {"remote_port": 1}}}'),
        (
            "kv_transfer_params",
            b'{"messages": 3, "vllm_xargs": {"kv_transfer_params": {"remote_host": "h"}}}',
        ),
        ("kv_transfer_params", '{"kv_transfer_params": {"remote_host": "h"}}'.encode("utf-16")),
        ("kv_transfer_params", b'{"kv_transfer_params": {"max_load_tokens": 0, "remote_port": 0}}'),
        ("ec_transfer_params", b'{"ec_transfer_params": {"peer_host": "h"}}'),
        ("bootstrap_host", b'{"bootstrap_host": "h"}'),
        ("bootstrap_port", b'{"bootstrap_port": 22}'),
        ("disaggregated_params", b'{"disaggregated_params": {"ctx_info_endpoint": "h"}}'),
        ("migration_request", b'{"migration_request": {"remote_engine_id": "h"}}'),
    ],
)
def test_field_that_names_a_host_gets_400(proxy, field, body):
    response = post(proxy.url + CHAT, body)
    assert response.status == 400
    assert f"{field} is not accepted" in response.json()["error"]["message"]
    assert not proxy.a.calls


@pytest.mark.parametrize(
    "fields",
    [
        {"kv_transfer_params": {}},
        {"kv_transfer_params": {"do_remote_decode": False, "remote_host": None}},
        {"kv_transfer_params": {"max_load_tokens": 0, "max_offload_tokens": 64, "kv_load_tiers": []}},
        {"ec_transfer_params": None, "bootstrap_host": None, "vllm_xargs": {"kv_transfer_params": {}}},
    ],
)
def test_harmless_transfer_fields_are_forwarded(proxy, fields):
    assert post(proxy.url + CHAT, build_chat(**fields)).status == 200
    assert json.loads(proxy.a.calls[0].body) == build_chat(**fields)


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b'{"bootstrap_host": "h",}', b'{"bootstrap_host": ["h", 1%b]}' % (b"0" * 5000)],
    ids=["empty", "array", "trailing comma", "integer past Python's limit"],
)
def test_body_that_is_not_a_readable_json_object_gets_400(proxy, body):
    assert post(proxy.url + CHAT, body).status == 400
    assert not proxy.a.calls


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("vllm_xargs", '{"kv_transfer_params": {"remote_host": "h"}}', 400),
        ("kv_transfer_params", '{"remote_host": "h"}', 400),
        ("bootstrap_host", "h", 400),
        ("vllm_xargs", '{"other": 1}', 200),
        ("kv_transfer_params", "{}", 200),
        ("prompt", "bootstrap_host", 200),
    ],
)
def test_form_fields_are_guarded(proxy, name, value, expected):
    body = f'--b\r\nContent-Disposition: form-data; name="{name}"\r\n\r\n{value}\r\n--b--\r\n'.encode()
    headers = {"Content-Type": "multipart/form-data; boundary=b"}
    assert post(f"{proxy.url}/v1/audio/transcriptions", body, headers).status == expected
    assert len(proxy.a.calls) == (expected == 200)


@pytest.mark.parametrize(
    ("body", "header"),
    [
        (gzip.compress(json.dumps(build_chat("x" * (4 << 20))).encode()), "Content-Encoding: gzip\r\n"),
        (json.dumps(build_chat([{"image_url": "x"}] * 2000)).encode(), ""),
    ],
    ids=["decompressed", "parsed"],
)
def test_expanded_prompt_counts_toward_the_buffer_limit(start_proxy, stack, body, header):
    """Each body is under 50 KB and leaves 4 MB of prompt text in the router."""
    proxy = start_proxy("a", max_hold=0, constants={"protocol.limits.MAX_BUFFERED_FOR_LARGE_BYTES": 10 << 20})
    released = threading.Event()
    proxy.a.script = lambda call: (released.wait(), call.send_json())
    stack.callback(released.set)
    request = (
        f"POST {CHAT} HTTP/1.1\r\nHost: x\r\n{header}Content-Length: {len(body)}\r\n\r\n".encode() + body
    )
    clients = [stack.enter_context(connect(proxy.router)) for _ in range(3)]
    for sent_count, client in enumerate(clients[:2], 1):
        client.sendall(request)
        wait_until(lambda: len(proxy.a.calls) == sent_count)  # noqa: B023
    clients[2].settimeout(15)
    clients[2].sendall(request)
    assert read_response(clients[2]).status == 503
    released.set()
    assert [read_response(client).status for client in clients[:2]] == [200, 200]
    assert post(proxy.url + CHAT, body, dict([header.strip().split(": ")]) if header else {}).status == 200


def test_body_whose_parsed_form_is_over_the_memory_limit_gets_413(start_proxy):
    proxy = start_proxy("a", constants={"protocol.limits.MAX_PARSER_BYTES": 200 << 20})
    body = b'{"messages": [%b{}]}' % (b'{"a":[]},' * 2_000_000)
    response = post(proxy.url + CHAT, body)
    assert (response.status, proxy.a.calls) == (413, [])
    assert "200 MiB" in response.json()["error"]["message"]
    assert post(proxy.url + CHAT, build_chat("x" * (2 << 20))).status == 200


def test_zero_padded_gzip_is_accepted(proxy):
    assert (
        post(proxy.url + CHAT, gzip.compress(ALLOWED) + bytes(9), {"Content-Encoding": "gzip"}).status == 200
    )


@pytest.mark.parametrize("field", ["model", "prompt_cache_key", "previous_response_id", "request_id"])
def test_parsed_body_keeps_no_long_identifier(field):
    body = json.dumps({field: "x" * (1 << 20)}).encode()
    assert len(pickle.dumps(parse_body(body, ParseContext(find_route("POST", "/v1/responses"))))) < 4096
