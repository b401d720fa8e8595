"""API keys, TLS to clients and replicas, and CORS."""

import http.client
import json
import ssl
import threading
from contextlib import closing

import pytest
import trustme

from loadtests.support.processes import is_port_open, wait_until
from tests.support.http_client import get, post, send_request
from tests.support.scripted_replica import (
    CHAT,
    DONE,
    STREAM_HEAD,
    TOKEN,
    ReplicaCall,
    build_chat,
    build_raw_request,
    connect,
    encode_chunk,
)

ORIGIN = "https://chat.example.com"
PROXY_SETTINGS = {
    "names": {"a": {"key": "replica-secret"}, "b": {"models": ["open"]}},
    "replica_settings": {"a": {"api_key": "${REPLICA_KEY}"}},
    "api_keys": ["${ROUTER_KEY}"],
    "env": {"ROUTER_KEY": "client-secret", "REPLICA_KEY": "replica-secret"},
    "cors_origins": [ORIGIN],
}
KEY = {"Authorization": "Bearer client-secret"}


@pytest.mark.parametrize(
    "headers", [KEY, {"x-api-key": "client-secret"}, {"authorization": "bearer client-secret"}]
)
def test_clients_key_stops_at_the_router_and_a_replica_gets_its_own(proxy, headers):
    assert post(proxy.url + CHAT, build_chat(), headers).status == 200
    assert post(proxy.url + CHAT, build_chat(model="open"), headers).status == 200
    locked, unlocked = proxy.a.calls[0].headers, proxy.b.calls[0].headers
    assert locked.get_all("Authorization") == ["Bearer replica-secret"]
    assert "client-secret" not in f"{locked}{unlocked}"
    assert unlocked["Authorization"] is None


@pytest.mark.parametrize(
    "credentials", ["", "Bearer", "Bearer client-secre", "Basic client-secret", "Bearer \xff"]
)
def test_wrong_key_gets_401_on_every_route(proxy, credentials):
    headers = {"Authorization": credentials}
    responses = [
        post(f"{proxy.url}{path}", build_chat(), headers) for path in (CHAT, "/tokenize", "/v1/messages")
    ]
    responses += [get(f"{proxy.url}{path}", headers) for path in ("/v1/models", "/v1/responses/resp_1")]
    assert {(response.status, response.json()["error"]["type"]) for response in responses} == {
        (401, "authentication_error")
    }
    assert not proxy.a.calls
    assert get(f"{proxy.url}/health").status == get(f"{proxy.url}/ready").status == 200


def test_no_key_is_logged_even_from_a_broken_request(proxy):
    post(proxy.url + CHAT, build_chat(), KEY)
    with connect(proxy.router) as client:
        client.sendall(build_raw_request(headers="Authorization : Bearer client-secret\r\n"))
        assert b" 400 " in client.recv(100)
    assert "secret" not in proxy.router.process.read_output()


def test_listed_origin_may_call_and_read_the_routers_headers(proxy):
    preflight_headers = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization",
    }
    preflight = send_request("OPTIONS", proxy.url + CHAT, headers={"Origin": ORIGIN, **preflight_headers})
    assert (preflight.status, preflight.headers["Access-Control-Allow-Headers"]) == (204, "authorization")
    for response in (
        preflight,
        post(proxy.url + CHAT, build_chat(), {"Origin": ORIGIN, **KEY}),
        post(proxy.url + CHAT, {}, {"Origin": ORIGIN}),
    ):
        assert response.headers.get_all("Access-Control-Allow-Origin") == [ORIGIN]
        assert "X-Router-Replica" in response.headers["Access-Control-Expose-Headers"]

    other = {"Origin": f"{ORIGIN}.other.example"}
    proxy.a.script = lambda call: call.send_json(headers=b"access-control-allow-origin: *\r\n")
    assert send_request("OPTIONS", proxy.url + CHAT, headers=other | preflight_headers).status == 403
    assert post(proxy.url + CHAT, build_chat(), other | KEY).headers["Access-Control-Allow-Origin"] is None


def test_replica_key_is_added_only_for_authenticated_clients(start_proxy):
    proxy = start_proxy(
        {"a": {"key": "replica-secret"}}, replica_settings={"a": {"api_key": "replica-secret"}}
    )
    post(proxy.url + CHAT, build_chat())
    post(proxy.url + CHAT, build_chat(), {"Authorization": "Bearer own"})
    post(f"{proxy.url}/rerank", build_chat())
    seen = [(call.target, call.headers["Authorization"]) for call in proxy.a.calls]
    assert seen == [
        (CHAT, None),
        (CHAT, "Bearer own"),
        ("/v1/rerank", None),
    ]  # vLLM requires no API key on /rerank.
    assert get(f"{proxy.url}/v1/models").status == 401
    assert get(f"{proxy.url}/v1/models", {"Authorization": "Bearer replica-secret"}).json()["data"]

    proxy.router.update_config(api_keys=["first"])
    wait_until(lambda: post(proxy.url + CHAT, build_chat()).status == 401)
    assert post(proxy.url + CHAT, build_chat(), {"x-api-key": "first"}).status == 200
    assert proxy.a.calls[-1].headers["Authorization"] == "Bearer replica-secret"


def test_model_list_is_fetched_with_the_clients_key_if_the_router_has_none(start_proxy):
    proxy = start_proxy({"a": {"key": "own"}})
    assert get(f"{proxy.url}/v1/models").status == 401
    assert get(f"{proxy.url}/v1/models", {"Authorization": "Bearer own"}).json()["data"][0]["id"] == "m"
    assert post(proxy.url + CHAT, build_chat(model="any")).status == 200


def test_tls_to_the_client_and_to_a_replica_whose_certificate_is_trusted(start_proxy, tmp_path):
    def create_server_context(authority):
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        authority.issue_cert("127.0.0.1").configure_cert(context)
        return context

    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "own.pem")
    proxy = start_proxy(
        {
            "a": {"tls": create_server_context(authority)},
            "impostor": {"tls": create_server_context(trustme.CA())},
        },
        tls={"cert": "own.pem", "key": "own.pem"},
        policy="round_robin",
        env={"SSL_CERT_FILE": str(tmp_path / "ca.pem")},
        ready_path=None,
    )
    proxy.router.process.wait_until(lambda: is_port_open(proxy.router.port))
    client_context = ssl.create_default_context(cafile=tmp_path / "ca.pem")
    with closing(
        http.client.HTTPSConnection("127.0.0.1", proxy.router.port, context=client_context)
    ) as client:

        def send_chat(text="Hello"):
            client.request("POST", CHAT, json.dumps(build_chat(text)))
            return client.getresponse()

        proxy.a.script = ReplicaCall.send_stream
        assert [send_chat(text).read() for text in ("short", "long" * 400_000, "short")] == [TOKEN + DONE] * 3
        assert json.loads(proxy.a.calls[1].body) == build_chat("long" * 400_000)

        proxy.a.script = lambda call: (
            call.send(STREAM_HEAD + encode_chunk(TOKEN)),
            call.close(),
        )
        with pytest.raises(http.client.IncompleteRead):
            send_chat().read()
        client.close()

        stopped = threading.Event()
        proxy.a.script = lambda call: (
            call.send(STREAM_HEAD),
            call.wait_for_close(),
            stopped.set(),
        )
        send_chat().close()
    wait_until(stopped.is_set)
    assert not proxy.impostor.calls
