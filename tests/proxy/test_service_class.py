"""The SLO, priority, weight and max_hold that a request gets from the configuration and its headers."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from prefix_router.config.loader import parse_config
from prefix_router.protocol.api import Api
from prefix_router.protocol.prompt import parse_prompt
from prefix_router.proxy.context import RequestContext
from prefix_router.proxy.headers import Headers
from prefix_router.proxy.service_class import build_service_classes
from prefix_router.scheduling.slo import Slo
from tests.support.http_client import post
from tests.support.scripted_replica import CHAT, build_chat, build_raw_request, connect, read_response

TENANT_SETTINGS = {
    "tenants": {
        "chat": {"api_keys": ["chat"], "priority": -10, "slo": {"ttft": 1}, "max_hold": 0, "weight": 2},
        "plain": {"api_keys": ["plain"]},
    },
    "salt_secret": "0" * 64,
}
PROXY_SETTINGS = {"names": "a", "api_keys": ["shared"], **TENANT_SETTINGS}


def build_request(settings, tenant="", headers=(), **body):
    config = parse_config(json.dumps({"replicas": ["a:1"], **settings}).encode(), Path("router.yaml"))
    context = RequestContext(
        None, Headers(list(headers), dict(headers)), SimpleNamespace(size=0), None, "", 0
    )
    prompt = parse_prompt(Api.CHAT, json.dumps(build_chat(**body)).encode())
    return context.build_request(prompt, None, build_service_classes(config)[tenant])


def test_slo_is_inherited_field_by_field():
    settings = {"slo": {"tpot": "0.1s"}, **TENANT_SETTINGS}
    assert build_request({}).slo == Slo(5, 0.05)
    assert build_request(settings, "plain").slo == Slo(5, 0.1)
    assert build_request(settings, "chat").slo == Slo(1, 0.1)
    assert build_request(settings, "chat", [(b"x-slo-tpot-ms", b"12.5")]).slo == Slo(1, 0.0125)
    assert build_request(settings, "chat", [(b"x-slo-ttft-ms", b"200")]).slo == Slo(0.2, 0.1)


def test_request_has_its_tenants_weight_and_max_hold():
    chat, plain = (build_request(TENANT_SETTINGS, tenant) for tenant in ("chat", "plain"))
    assert (chat.weight, chat.max_hold_s, plain.weight, plain.max_hold_s) == (2, 0, 1, None)


@pytest.mark.parametrize(
    ("tenant", "body_priority", "header_values", "expected"),
    [
        (None, None, [], (0, 0)),
        (None, -3, [], (-3, -3)),
        (None, -3, [b"4", b"-9"], (4, 4)),
        (None, 10**30, [], (2**31 - 1, 2**31 - 1)),
        ("chat", None, [], (-10, -10)),
        ("chat", 0, [], (0, 0)),
        ("chat", -20, [], (-20, -10)),
        ("chat", 7, [b"high"], (7, 7)),
        ("plain", 7, [b"-5"], (-5, 0)),
    ],
)
def test_priority_within_and_between_tenants(tenant, body_priority, header_values, expected):
    headers = [(b"x-vllm-priority", value) for value in header_values]
    request = build_request(TENANT_SETTINGS if tenant else {}, tenant or "", headers, priority=body_priority)
    assert (request.priority, request.priority_class) == expected


@pytest.mark.parametrize(
    ("key", "body_priority", "headers", "expected"),
    [
        ("chat", None, "", "-10"),
        ("chat", 3, "", "3"),
        ("chat", -99, "X-Vllm-Priority: -99\r\nx-vllm-priority: -98\r\n", "-10"),
        ("plain", "-99", "X-Vllm-Priority: invalid\r\n", "0"),
        ("plain", -99, "Connection: x-vllm-priority\r\n", "0"),
        ("shared", -99, "", "0"),
    ],
)
def test_replica_gets_one_priority_header_that_only_demotes(proxy, key, body_priority, headers, expected):
    with connect(proxy.router) as client:
        headers += f"x-api-key: {key}\r\n"
        client.sendall(build_raw_request(build_chat(priority=body_priority), headers=headers))
        assert read_response(client).status == 200
    assert proxy.a.calls[0].headers.get_all("X-Vllm-Priority") == [expected]


def test_without_tenants_the_replica_gets_only_the_clients_own_priority(start_proxy):
    proxy = start_proxy("a")
    post(proxy.url + CHAT, build_chat(priority=-3))
    post(proxy.url + CHAT, build_chat(), {"X-Vllm-Priority": "-4"})
    assert [call.headers.get_all("X-Vllm-Priority") for call in proxy.a.calls] == [None, ["-4"]]


@pytest.mark.parametrize("name", ["x-slo-ttft-ms", "x-slo-tpot-ms"])
@pytest.mark.parametrize("value", ["0", "-1", "nan", "inf", "1e12", "1e-9", "", "5s", "\xff"])
def test_invalid_slo_header_gets_400(proxy, name, value):
    response = post(proxy.url + CHAT, build_chat(), {"x-api-key": "plain", name: value})
    assert (response.status, proxy.a.calls) == (400, [])
    assert f"{name} must be a number of milliseconds from 0.1 to 86400000" in response.body.decode()
