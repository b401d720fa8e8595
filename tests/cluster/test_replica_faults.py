"""Each kind of replica fault, behind a real router."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from loadtests.support.processes import find_free_port, wait_until
from prefix_router.cluster import cluster as cluster_module
from prefix_router.cluster import probes
from prefix_router.cluster.health import State
from tests.cluster.cluster_runner import run_cluster
from tests.support.fake_engine import (
    build_vllm_page,
    generate_prompt,
    get_serving_replica,
    get_used_replicas,
    post_chat_text,
    run_fake_engine,
    wait_for_log,
)
from tests.support.http_client import get


@pytest.fixture
def router(start_fast_router, replica_entries):
    return start_fast_router(replica_entries, policy="round_robin")


def test_dead_replica_fails_no_request_and_recovers_automatically(start_fast_router, replica_entries):
    with run_fake_engine(port=(port := find_free_port())) as stopped_engine:
        router = start_fast_router(
            [replica_entries[0], {"url": stopped_engine.url, "name": "b"}], policy="round_robin"
        )
        assert get_used_replicas(router) == {"a", "b"}
    assert get_used_replicas(router) == {"a"}
    assert "is down" in router.process.read_output()
    with run_fake_engine(port=port):
        wait_until(lambda: get_serving_replica(router) == "b", "replica b to recover")


def test_with_all_replicas_down_requests_get_retry_after_and_ready_fails(router, engines):
    for server in engines.values():
        server.health_status = 503
    wait_for_log(router, "is down: /health gives 503", 2)
    response = post_chat_text(router)
    assert (response.status, int(response.headers["Retry-After"]) > 0) == (503, True)
    assert (get(f"{router.url}/ready").status, get(f"{router.url}/health").status) == (503, 200)
    engines["a"].health_status = 200
    wait_until(lambda: get(f"{router.url}/ready").status == 200)
    assert get_serving_replica(router) == "a"


def test_restart_at_the_same_url_resets_the_cache_index(start_fast_router, engines, replica_entries):
    router, prompt = start_fast_router(replica_entries), generate_prompt()
    owner = engines[get_serving_replica(router, prompt)]
    assert post_chat_text(router, prompt).headers["X-Router-Reason"] == "prefix"
    owner.pages["/metrics"] = build_vllm_page(started_at=2.0)
    wait_for_log(router, "has a new process")
    assert post_chat_text(router, prompt).headers["X-Router-Reason"] == "new"


def test_hung_replica_is_excluded_despite_passing_health_until_it_generates(
    start_fast_router, engines, replica_entries
):
    router = start_fast_router(replica_entries, policy="round_robin", env={"STALL_TIMEOUT_S": "1"})
    engines["b"].generation_enabled.clear()
    with ThreadPoolExecutor() as pool:
        requests = [pool.submit(get_serving_replica, router) for _ in range(2)]
        wait_for_log(router, f"({engines['b'].url}) is hung")
        engines["b"].wait_for_polls()
        assert get_used_replicas(router) == {"a"}
        engines["b"].generation_enabled.set()
        assert {request.result() for request in requests} == {"a", "b"}
    wait_until(lambda: get_serving_replica(router) == "b", "replica b to recover")


def test_replica_that_fails_fast_is_excluded(router, engines):
    engines["b"].get_status_for_text = lambda text: 500
    wait_until(lambda: post_chat_text(router) and "is failing" in router.process.read_output())
    assert get_used_replicas(router) == {"a"}
    engines["b"].get_status_for_text = lambda text: 200
    wait_until(lambda: get_serving_replica(router) == "b", "replica b to recover")


def test_client_errors_one_failing_prompt_and_a_full_queue_leave_replicas_up(router, engines):
    failing_prompt = generate_prompt()
    for server in engines.values():
        server.get_status_for_text = lambda text: (
            500 if text == failing_prompt else 400 if text.startswith("bad") else 200
        )
    assert {post_chat_text(router, failing_prompt).status for _ in range(10)} == {500}
    assert {post_chat_text(router, f"bad {generate_prompt()}").status for _ in range(10)} == {400}
    wait_until(lambda: all("ping" in dict(server.requests) for server in engines.values()), "health probes")

    engines["b"].get_status_for_text = lambda text: 503
    assert get_used_replicas(router, 12) == {"a"}
    engines["b"].wait_for_polls()
    engines["b"].get_status_for_text = lambda text: 200
    wait_until(lambda: get_serving_replica(router) == "b", "replica b to get requests again")
    assert "WARNING" not in router.process.read_output()


async def test_poll_timeouts_count_only_while_there_is_no_output(engines, monkeypatch):
    monkeypatch.setattr(cluster_module, "TICK_INTERVAL_S", 0.005)
    monkeypatch.setattr(cluster_module, "MIN_POLL_INTERVAL_S", 0.02)
    server = engines["a"]
    async with run_cluster(a=server.url) as (cluster, _):
        endpoint, expected_count = cluster.endpoints["a"], server.get_count + 15
        server.polls_enabled.clear()
        monkeypatch.setattr(probes, "fetch", partial(probes.fetch, timeout_s=0.1))
        while server.get_count < expected_count:
            endpoint.health.has_new_output = True
            await asyncio.sleep(0.002)
            assert endpoint.health.state is State.UP
        await asyncio.to_thread(wait_until, lambda: endpoint.health.state is State.DOWN)


async def test_fallback_follows_other_replicas_health_and_models(engines, monkeypatch):
    monkeypatch.setattr(cluster_module, "MIN_POLL_INTERVAL_S", 0.005)
    async with run_cluster(a=engines["a"].url, b=engines["b"].url) as (cluster, _):
        health = cluster.endpoints["a"].health
        assert health.has_fallback
        for model, expected in ("other", False), ("m", True):
            engines["b"].pages["/v1/models"] = f'{{"data": [{{"id": "{model}"}}]}}'
            await asyncio.to_thread(wait_until, lambda expected=expected: health.has_fallback is expected)
        engines["b"].health_status = 503
        await asyncio.to_thread(wait_until, lambda: not health.has_fallback)
