"""Failed probes, oversized pages and bypassing traffic, with real servers."""

import asyncio
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import pytest

from loadtests.support.processes import TIMEOUT_S, wait_until
from prefix_router.cluster import cluster, endpoint_monitor, probes
from prefix_router.config.schema import ReplicaConfig
from prefix_router.protocol import engine_metrics
from prefix_router.protocol.engine_metrics import parse_rank_metrics
from prefix_router.simulation.synthetic_text import generate_prose
from tests.cluster.cluster_runner import run_cluster
from tests.cluster.test_engine_metrics import LLAMA_CPP, RUST_FRONTEND, SGLANG, VLLM
from tests.support.admin_client import get_finding_kinds, wait_for_status
from tests.support.fake_engine import (
    CHAT,
    build_vllm_page,
    generate_prompt,
    get_serving_replica,
    post_chat_text,
)
from tests.support.http_client import post

COUNTER = 'vllm:prompt_tokens_total{engine="3"} 123456.0\n'
PAGE = build_vllm_page(ranks=4) + "\n" + COUNTER
RANKS = [f"a.rank{rank}" for rank in range(4)]
HISTOGRAM_LINE = b'vllm:time_to_first_token_seconds_bucket{engine="0",le="0.5",model_name="m"} 1.0\n'


@pytest.fixture
def server(engines):
    engines["a"].pages["/metrics"] = PAGE
    return engines["a"]


@pytest.fixture
def monitor_server(server, monkeypatch):
    monkeypatch.setattr(cluster, "MIN_POLL_INTERVAL_S", 0.005)

    @asynccontextmanager
    async def run_monitor():
        async with run_cluster(a=server.url) as (_, registry):
            await asyncio.to_thread(server.wait_for_polls)
            yield registry

    return run_monitor


async def change_page(server, path, status, body):
    server.page_statuses[path], server.pages[path] = status, body
    for _ in range(2):
        await asyncio.to_thread(server.wait_for_polls)


def test_ranks_keep_their_indexes_through_a_429_from_metrics(start_fast_router, server):
    router, prompt = start_fast_router([{"url": server.url, "name": "a"}]), generate_prompt()
    server.wait_for_polls()
    owner = get_serving_replica(router, prompt)
    for status, page in (429, "Too many requests"), (200, PAGE):
        server.page_statuses["/metrics"], server.pages["/metrics"] = status, page
        server.wait_for_polls()
        headers = post_chat_text(router, prompt).headers
        assert (headers["X-Router-Replica"], headers["X-Router-Reason"]) == (owner, "prefix")


@pytest.mark.parametrize(
    ("status", "body"),
    [
        *[pytest.param(status, "error", id=str(status)) for status in (302, 401, 404, 408, 429)],
        pytest.param(200, "", id="empty"),
        pytest.param(200, build_vllm_page(ranks=2) + "\n", id="truncated between ranks"),
        pytest.param(200, PAGE.removesuffix(COUNTER), id="truncated between lines"),
        pytest.param(200, PAGE[:-6], id="truncated in a number"),
    ],
)
async def test_failed_scrape_keeps_the_last_good_state(server, monitor_server, status, body):
    async with monitor_server() as registry:
        expected = {name: (registry.replicas[name].cache, registry.replicas[name].metrics) for name in RANKS}
        await change_page(server, "/metrics", status, body)
        assert {name: (r.cache, r.metrics) for name, r in registry.replicas.items()} == expected


@pytest.mark.parametrize(
    ("status", "expected"), [(429, {"m"}), (408, {"m"}), (404, {"m"}), (200, {"m"}), (401, None)]
)
async def test_failed_probe_keeps_the_model_list(server, monitor_server, status, expected):
    async with monitor_server() as registry:
        await change_page(server, "/v1/models", status, '{"data": [{"i')
        assert [replica.models for replica in registry.replicas.values()] == [expected] * 4


@pytest.mark.parametrize(
    ("status", "expected_names", "expected_models"), [(404, ["a"], None), (429, RANKS, {"m"})]
)
async def test_only_a_permanent_failure_expires_the_last_good_state(
    server, monitor_server, monkeypatch, status, expected_names, expected_models
):
    monkeypatch.setattr(endpoint_monitor, "STALE_TIMEOUT_S", 0)
    async with monitor_server() as registry:
        for path in "/metrics", "/v1/models":
            await change_page(server, path, status, "error")
        assert {name: r.models for name, r in registry.replicas.items()} == dict.fromkeys(
            expected_names, expected_models
        )


async def test_new_process_with_fewer_ranks_is_accepted_at_once(server, monitor_server):
    async with monitor_server() as registry:
        await change_page(server, "/metrics", 200, build_vllm_page(ranks=2, started_at=2.0) + "\n")
        assert list(registry.replicas) == RANKS[:2]


@pytest.mark.parametrize("status", [401, 404])
async def test_server_without_metrics_is_schedulable_and_scraped_once_it_has_them(
    server, monitor_server, status
):
    server.page_statuses["/metrics"] = status
    async with monitor_server() as registry:
        assert registry.replicas["a"].is_schedulable
        await change_page(server, "/metrics", 200, PAGE)
        assert list(registry.replicas) == RANKS


@pytest.mark.parametrize("padding", [HISTOGRAM_LINE, b"x" * 80], ids=["many lines", "one line"])
async def test_page_over_the_size_limit_is_filtered(server, padding):
    server.pages["/metrics"] = PAGE.replace("\n", f"\n{(padding * 120_000).decode()}\n", 1)
    async with probes.create_session() as session:
        response = await probes.fetch(
            session, ReplicaConfig(server.url, "a"), "/metrics", timeout_s=TIMEOUT_S
        )
    assert parse_rank_metrics(response.body) == parse_rank_metrics(PAGE.encode())
    assert len(response.body) < 1 << 20


@pytest.mark.parametrize("chunk_size", [1, 7, 100, 5000])
@pytest.mark.parametrize("page", [VLLM, RUST_FRONTEND, SGLANG, LLAMA_CPP], ids=range(4))
def test_filtering_preserves_the_metrics_at_any_chunk_size(page, chunk_size, monkeypatch):
    monkeypatch.setattr(engine_metrics, "MAX_UNFILTERED_BYTES", 0)
    page_filter = engine_metrics.PageFilter()
    for offset in range(0, len(page), chunk_size):
        page_filter.add_chunk(page[offset : offset + chunk_size])
    assert parse_rank_metrics(page_filter.get_page()) == parse_rank_metrics(page)
    assert page_filter.get_page().endswith(b"\n")


def test_unterminated_line_uses_bounded_memory():
    page_filter, chunk = engine_metrics.PageFilter(), b"x" * 65_536
    page_filter.add_chunk(VLLM + b'vllm:prompt_tokens_total{engine="0",label="')
    tracemalloc.start()
    try:
        for _ in range(1000):
            page_filter.add_chunk(chunk)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    page_filter.add_chunk(b'"} 5\n')
    assert peak_bytes < 1 << 20
    assert parse_rank_metrics(page_filter.get_page()) == parse_rank_metrics(VLLM)


def post_chat(url, messages):
    response = post(url + CHAT, {"model": "simulated", "messages": messages, "max_tokens": 1})
    assert response.status == 200, response.body
    return response


async def test_bypassing_traffic_is_detected_on_a_simulated_replica(start_replicas, monkeypatch):
    monkeypatch.setattr(cluster, "MIN_POLL_INTERVAL_S", 0.02)
    (url,) = start_replicas(1).urls
    async with run_cluster(a=url) as (_, registry):
        detector = registry.replicas["a"].bypass_detector
        assert not detector.is_bypassed
        for index in range(6):
            await asyncio.to_thread(
                post_chat, url, [{"role": "user", "content": generate_prose(str(index), 30_000)}]
            )
        await asyncio.to_thread(wait_until, lambda: detector.is_bypassed)
        assert detector.share == pytest.approx(1)


def test_later_turns_are_routed_by_prefix_after_traffic_bypasses_the_router(
    start_fast_router, start_replicas
):
    urls = start_replicas(4, "--max-model-len=32768").urls
    router = start_fast_router(urls)

    def send_directly(index):
        post_chat(urls[index % 4], [{"role": "user", "content": generate_prose(f"direct {index}", 30_000)}])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(send_directly, range(144)))
    report = wait_for_status(router, lambda status: [len(f["replicas"]) for f in status["findings"]] == [4])
    assert get_finding_kinds(report) == ["bypassed"]
    reasons = set()
    for index in range(8):
        messages = [{"role": "user", "content": generate_prose(f"conversation {index}", 30_000)}]
        post_chat(router.url, messages)
        messages += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Why?"}]
        reasons.add(post_chat(router.url, messages).headers["X-Router-Reason"])
    assert reasons == {"prefix"}
