"""A tenant's stored response survives other tenants' traffic, and an unknown owner is never a 404."""

import json
from itertools import count

import pytest

from tests.support.http_client import get, post

TENANTS = {
    "tenants": {"acme": {"api_keys": ["acme-key"]}, "zen": {"api_keys": ["zen-key"]}},
    "salt_secret": "0123456789abcdef" * 4,
}
ACME, ZEN = {"x-api-key": "acme-key"}, {"x-api-key": "zen-key"}
RESPONSES = "/v1/responses"


def emulate_store(replica, honors_request_id):
    stored_ids, serials = set(), count()

    def handle_call(call):
        if call.target != RESPONSES:
            return call.send_json(status=200 if call.target.split("/")[3] in stored_ids else 404)
        body = json.loads(call.body)
        response_id = (honors_request_id and body.get("request_id")) or f"resp_{next(serials)}"
        if body.get("store", True):
            stored_ids.add(response_id)
        return call.send_json({"id": response_id})

    replica.script = handle_call


def create_response(url, key, **fields):
    return post(url + RESPONSES, {"model": "m", **fields}, key).json()["id"]


def get_status(url, response_id, key=None):
    return get(f"{url}{RESPONSES}/{response_id}", key).status


@pytest.mark.parametrize("store", [False, True])
def test_response_survives_another_tenants_traffic(start_proxy, store):
    proxy = start_proxy("a", constants={"cluster.response_affinity.MAX_PINS": 10}, **TENANTS)
    emulate_store(proxy.a, honors_request_id=False)
    response_id = create_response(proxy.url, ZEN)
    for _ in range(25):
        create_response(proxy.url, ACME, store=store)
    assert [get_status(proxy.url, response_id, key) for key in (ZEN, ACME)] == [200, 404]


def test_unstored_responses_evict_none_of_the_tenants_own(start_proxy):
    proxy = start_proxy("a", constants={"cluster.response_affinity.MAX_PINS": 10}, **TENANTS)
    emulate_store(proxy.a, honors_request_id=False)
    response_id = create_response(proxy.url, ZEN)
    for _ in range(25):
        create_response(proxy.url, ZEN, store=False)
    assert get_status(proxy.url, response_id, ZEN) == 200


def test_router_with_no_state_serves_a_response_only_to_its_tenant(start_proxy, start_router):
    proxy = start_proxy("ab", **TENANTS)
    for replica in proxy.replicas.values():
        emulate_store(replica, honors_request_id=True)
    response_id = create_response(proxy.url, ZEN)
    url = start_router({"replicas": proxy.router.config["replicas"], **TENANTS}).url
    assert get_status(url, response_id, ACME) == 404
    assert post(url + RESPONSES, {"request_id": response_id}, ACME).status == 409
    assert get_status(url, response_id, ZEN) == 200
    assert post(url + RESPONSES, {"previous_response_id": response_id}, ZEN).status == 200


def test_unknown_owner_is_a_503_while_redis_is_down(start_proxy, start_router, start_redis):
    redis = start_redis()
    proxy = start_proxy("a", redis=redis.url, **TENANTS)
    emulate_store(proxy.a, honors_request_id=False)
    response_id = create_response(proxy.url, ZEN)
    redis.process.kill()
    url = start_router({"replicas": proxy.router.config["replicas"], "redis": redis.url, **TENANTS}).url
    response = get(f"{url}{RESPONSES}/{response_id}", ZEN)
    assert (response.status, response.headers["Retry-After"]) == (503, "1")

    start_redis(port=redis.port)
    proxy.router.process.wait_until(lambda: get_status(url, response_id, ZEN) == 200)
    assert get_status(url, response_id, ACME) == 404


def test_unknown_response_is_a_503_while_a_replica_cannot_be_queried(start_proxy):
    proxy = start_proxy("ab")
    emulate_store(proxy.a, honors_request_id=False)
    proxy.b.script = lambda call: call.send_json(status=429)
    assert get_status(proxy.url, "resp_unknown") == 503
    proxy.b.route_call = lambda call: call.send_json(status=500)
    proxy.router.process.wait_until(lambda: "is down" in proxy.router.process.read_output())
    assert get_status(proxy.url, "resp_unknown") == 503


def test_reserving_an_id_gives_no_access_to_a_response_on_a_replica_that_was_down(start_proxy):
    proxy = start_proxy("ab", **TENANTS)
    for replica in proxy.replicas.values():
        emulate_store(replica, honors_request_id=True)
    post(proxy.b.url + RESPONSES, {"request_id": "job-1"})  # As stored before this router started.
    proxy.b.route_call = lambda call: call.send_json(status=500)
    proxy.router.process.wait_until(lambda: "is down" in proxy.router.process.read_output())
    assert post(proxy.url + RESPONSES, {"request_id": "job-1", "store": False}, ACME).status == 200
    del proxy.b.route_call
    proxy.router.process.wait_until(lambda: proxy.router.process.read_output().count("is up") == 3)
    assert get_status(proxy.url, "job-1", ACME) == 404
