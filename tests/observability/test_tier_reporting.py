"""Token predictions, miss causes and advice for replicas with several tiers or hybrid models."""

import json

import pytest
from msgspec.structs import replace

from prefix_router.observability.miss_causes import MissCause
from prefix_router.protocol.api import Api
from prefix_router.protocol.engine_metrics import EngineMetrics
from prefix_router.simulation.synthetic_text import generate_prose
from tests.observability.stats_harness import StatsHarness, build_body
from tests.support.admin_client import post_system_prompt, run_status, wait_for_status
from tests.support.http_client import get, get_metric

PROMPT_BYTES = 8000
METRICS = EngineMetrics(cache_tokens=5000, block_tokens=16)


def create_harness(**metrics):
    harness = StatsHarness(replicas="a")
    harness.registry.set_metrics("a", replace(METRICS, **metrics), harness.now)
    return harness


def send_chat(harness, seed, *turns, **options):
    """Returns the request's log line."""
    harness.send_request(build_body(Api.CHAT, generate_prose(seed, PROMPT_BYTES), turns), **options)
    return json.loads(json.dumps(harness.stats.records[-1].to_dict()))


@pytest.mark.parametrize("bytes_per_token", [2, 7])
def test_prediction_uses_the_tokens_of_the_previous_turn(bytes_per_token):
    harness = create_harness(cache_tokens=10**6)
    for index in range(20):
        send_chat(harness, str(index), "Why?")
    first = send_chat(harness, "first", "Why?", bytes_per_token=bytes_per_token)
    second = send_chat(harness, "first", "Why?", "Because.", generate_prose("long", PROMPT_BYTES))
    assert second["predicted_cached_tokens"] == first["prompt_tokens"] // 16 * 16


def test_prediction_does_not_depend_on_its_own_response():
    predictions = set()
    for options in (
        {},
        {"bytes_per_token": 2, "cached_fraction": 0.1},
        {"bytes_per_token": 9, "cached_fraction": 0.9},
    ):
        harness = create_harness()
        send_chat(harness, "first", "Why?")
        predictions.add(
            send_chat(harness, "first", "Why?", "Because.", "So?", **options)["predicted_cached_tokens"]
        )
    assert len(predictions) == 1


def test_junction_inside_a_block_is_located():
    harness, document = create_harness(cache_tokens=10**6), generate_prose("document", 7900)
    for question in range(2):
        line = send_chat(harness, "system", document + generate_prose(str(question), 400))
    assert line["predicted_cached_tokens"] == pytest.approx((PROMPT_BYTES + len(document)) / 4, abs=48)


def test_tokens_at_a_junction_are_learned_despite_an_outlier():
    harness = create_harness(cache_tokens=10**6)
    for index, fraction in enumerate([0, 0.3, 0.3, 0.95, 0.3]):
        line = send_chat(harness, "system", generate_prose(str(index), 4000), cached_fraction=fraction)
    assert line["predicted_cached_tokens"] == pytest.approx(line["cached_tokens"], abs=16)


def test_hit_in_the_cpu_tier_is_not_a_miss():
    harness = create_harness(cpu_cache_tokens=50_000)
    for seed in "first", "b", "c", "d":
        send_chat(harness, seed, "Why?")
    line = send_chat(harness, "first", "Why?", "Because.", "Really?")
    assert line["predicted_cached_tokens_by_tier"] == {
        "gpu": 0,
        "cpu": pytest.approx(2000, abs=48),
        "store": 0,
    }
    assert harness.uncached_tokens.keys() == {MissCause.NEW}
    assert harness.stats.traffic.tokens.tier_tokens == (0, line["predicted_cached_tokens"], 0)


def test_saving_from_the_cpu_tier_is_net_of_the_load():
    def measure_saving_s(load_s_per_token):
        harness = create_harness(cpu_cache_tokens=50_000, external_hit_tokens=1, load_s=load_s_per_token)
        for seed in "first", "b", "c", "d", "first":
            line = send_chat(harness, seed, "Why?")
        return harness.stats.traffic.saved_prefill_s, line["predicted_cached_tokens"]

    prefill_s, loaded_tokens = measure_saving_s(1e-18)
    assert prefill_s > 0
    assert measure_saving_s(0.25 * prefill_s / loaded_tokens)[0] == pytest.approx(0.75 * prefill_s, rel=0.01)
    assert measure_saving_s(1.0)[0] == 0


def test_second_use_of_a_prefix_misses_for_lack_of_state():
    harness = create_harness(cache_tokens=10**6, hybrid_gpu_blocks=10**6, has_sparse_state=True)
    lines = [send_chat(harness, "system", generate_prose(str(index), 2000)) for index in range(3)]
    assert [line["predicted_cached_tokens"] > 0 for line in lines] == [False, False, True]
    assert [list(line["uncached_tokens"]) for line in lines] == [["new"], ["new", "state_not_kept"], ["new"]]


def test_skipped_lookup_is_not_an_eviction():
    harness = create_harness()
    for _ in range(2):
        harness.send_request(
            {"prompt": generate_prose("", PROMPT_BYTES), "prompt_logprobs": 1}, Api.COMPLETIONS
        )
    assert harness.uncached_tokens.keys() == {MissCause.NEW, MissCause.LOOKUP_SKIPPED}


def test_kv_event_state_is_shown(start_replicas, start_router):
    replicas = start_replicas(1, "--kv-events")
    router = start_router({"replicas": replicas.urls})
    wait_for_status(router, lambda status: status["replicas"][0]["kv_events"] == "live")
    assert get_metric(router.admin_url, "prefix_router_replica_kv_events_up") == 1
    assert "live" in run_status(router).stdout
    replicas.process.kill()
    wait_for_status(router, lambda status: status["replicas"][0]["kv_events"] != "live")


@pytest.mark.parametrize(
    ("cpu_tokens", "expected_remedy"),
    [
        (0, "a is running with no CPU tier"),
        (3000, "no larger than the GPU cache"),
        (50_000, "Add cache: raise"),
    ],
)
def test_every_output_shows_the_tiers(start_replicas, start_router, cpu_tokens, expected_remedy):
    url = start_replicas(1, "--cache-tokens=4096", f"--cpu-cache-tokens={cpu_tokens}", "--speed=200").url
    router = start_router({"replicas": [{"url": url, "name": "a"}]})
    wait_for_status(router, lambda status: status["replicas"][0]["cache_tokens"])
    responses = [post_system_prompt(router, generate_prose(seed, PROMPT_BYTES)) for seed in "abcda"]
    usages = [response.json()["usage"] for response in responses]
    loaded_tokens = usages[-1]["prompt_tokens_details"]["cached_tokens"]
    prompt_tokens = sum(usage["prompt_tokens"] for usage in usages)
    assert (loaded_tokens > 1000) == (cpu_tokens == 50_000)

    report = wait_for_status(
        router,
        lambda status: status["hit_rate_source"] == "counters" and status["prompt_tokens"] == prompt_tokens,
    )
    hit_rate, (replica,) = round(loaded_tokens / prompt_tokens, 4), report["replicas"]
    for row in report, report["since_start"], replica:
        assert (row["hit_rate"], row["hit_rate_by_tier"]) == (
            hit_rate,
            {"gpu": 0, "cpu": hit_rate, "store": 0},
        )
    assert report["since_start"]["saved"]["prefill_tokens"] == loaded_tokens
    assert expected_remedy in report["uncached"]["evicted"]["remedy"]
    assert replica["kv_events"] == "off"
    assert replica["tiers"]["gpu"] == {"tokens": 4096, "kind": "reported"}
    assert replica["tiers"].get("cpu", {"tokens": 0})["tokens"] == pytest.approx(cpu_tokens, abs=64)
    assert get_metric(router.admin_url, "prefix_router_replica_cache_hit_tokens_total") == loaded_tokens
    page = get(f"{router.admin_url}/metrics").body.decode()
    assert f'tier_hit_tokens_total{{replica="a",tier="cpu",worker="0"}} {loaded_tokens}.0' in page
    assert 'tier_size_tokens{replica="a",tier="gpu"} 4096.0' in page
    output = run_status(router).stdout
    assert "4,096" in output and (f"by tier: CPU {hit_rate:.1%}" in output) == bool(loaded_tokens)
