import http.client
import json
import secrets
from contextlib import closing

import pytest

from loadtests.support.processes import ROUTER_COMMAND, run_process, run_simulated_replicas, wait_until
from prefix_router.mock_engine.metrics import render_metrics_page
from prefix_router.protocol.engine_metrics import EngineMetrics, parse_server_metrics
from prefix_router.simulation.synthetic_text import generate_prose
from tests.support.http_client import get, get_metric, post
from tests.support.sdks import APIS, SdkClient

BLOCK_TOKENS = 16
CHAT_PATH = "/v1/chat/completions"
CHAT_BODY = {"messages": [{"role": "user", "content": "Hello"}]}


@pytest.fixture(scope="module")
def url():
    with run_simulated_replicas(1, "--speed=20", f"--block-size={BLOCK_TOKENS}", "--lora=tuned") as replicas:
        yield replicas.url


def generate_token_ids(count):
    return [secrets.randbelow(50_000) for _ in range(count)]


def measure_cached_tokens(url, prompt, **fields):
    usage = post(f"{url}/v1/completions", {"prompt": prompt, "max_tokens": 1, **fields}).json()["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


def start_request(url, path, body):
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=60)
    connection.request("POST", path, json.dumps(body))
    return closing(connection)


@pytest.mark.parametrize(
    ("tokens", "expected_hit_tokens"),
    [(BLOCK_TOKENS * 4, BLOCK_TOKENS * 3), (BLOCK_TOKENS * 4 + 1, BLOCK_TOKENS * 4), (BLOCK_TOKENS, 0)],
)
def test_only_full_blocks_hit_and_the_last_token_is_computed(url, tokens, expected_hit_tokens):
    prompt, hits_before = generate_token_ids(tokens), get_metric(url, "vllm:prefix_cache_hits_total")
    assert [measure_cached_tokens(url, prompt), measure_cached_tokens(url, prompt)] == [
        0,
        expected_hit_tokens,
    ]
    assert get_metric(url, "vllm:prefix_cache_hits_total") - hits_before == expected_hit_tokens


def test_a_changed_token_salt_or_adapter_ends_the_cached_prefix(url):
    prompt = generate_token_ids(100)
    measure_cached_tokens(url, prompt)
    assert measure_cached_tokens(url, [*prompt[:40], 50_001, *prompt[41:]]) == 2 * BLOCK_TOKENS
    assert (
        measure_cached_tokens(url, prompt, cache_salt="other")
        == measure_cached_tokens(url, prompt, model="tuned")
        == 0
    )


def test_equivalent_requests_on_three_apis_share_cached_blocks_and_output(url):
    system = generate_prose(secrets.token_hex(), 1000)
    with closing(SdkClient(url, "simulated")) as client:
        first, *other_turns = (
            client.send_turn(api, system, CHAT_BODY["messages"], stream=stream)
            for api in APIS
            for stream in (False, True)
            if api != "completions"
        )
    expected = first.text, first.prompt_tokens, (first.prompt_tokens - 1) // BLOCK_TOKENS * BLOCK_TOKENS
    assert [(turn.text, turn.prompt_tokens, turn.cached_tokens) for turn in other_turns] == [expected] * 5
    count = post(f"{url}/v1/messages/count_tokens", {"system": system, **CHAT_BODY}).json()
    assert count["input_tokens"] == first.prompt_tokens


def test_a_stored_response_is_retrievable_and_its_output_is_cached_for_the_next_turn(url):
    first = post(f"{url}/v1/responses", {"input": secrets.token_hex(), "max_output_tokens": 200}).json()
    second = post(f"{url}/v1/responses", {"input": "Go on", "previous_response_id": first["id"]}).json()

    assert get(f"{url}/v1/responses/{first['id']}").json() == first
    assert (
        second["usage"]["input_tokens_details"]["cached_tokens"]
        >= first["usage"]["total_tokens"] - BLOCK_TOKENS
    )
    assert post(f"{url}/v1/responses/{first['id']}/cancel").status == 400


def test_a_background_response_can_be_cancelled(url):
    started = post(f"{url}/v1/responses", {"input": "Hi", "background": True, "max_output_tokens": 130_000})
    assert post(f"{url}/v1/responses/{started.json()['id']}/cancel").json()["status"] == "cancelled"
    assert get_metric(url, "vllm:num_requests_running") == 0


def test_a_streamed_batch_delivers_the_full_text_of_every_choice(url):
    body = {"prompt": ["one", "two"], "n": 2, "max_tokens": 300}
    texts = [""] * 4
    for event in post(f"{url}/v1/completions", body | {"stream": True}).parse_events():
        texts[event["choices"][0]["index"]] += event["choices"][0]["text"]
    assert texts == [choice["text"] for choice in post(f"{url}/v1/completions", body).json()["choices"]]
    assert texts[0] == texts[1] != texts[2]


def test_tokenize_round_trips_and_the_sdk_decodes_embeddings(url):
    tokens = post(f"{url}/tokenize", {"prompt": "naïve text!"}).json()["tokens"]
    assert post(f"{url}/detokenize", {"tokens": tokens}).json() == {"prompt": "naïve text!"}
    with closing(SdkClient(url, "simulated")) as client:
        first, second, repeated = client.openai.embeddings.create(
            model="simulated", input=["a", "b", "a"]
        ).data
    assert first.embedding == repeated.embedding != second.embedding


@pytest.mark.parametrize(
    ("path", "body", "status", "error_type"),
    [
        (CHAT_PATH, b"{bad", 400, "Bad Request"),
        (CHAT_PATH, b'{"messages": [{"role": "\xff"}]}', 400, "Bad Request"),
        (CHAT_PATH, {"messages": [{"role": "user", "content": 5}]}, 400, "Bad Request"),
        (CHAT_PATH, CHAT_BODY | {"stream_options": {"include_usage": True}}, 400, "Bad Request"),
        (CHAT_PATH, CHAT_BODY | {"cache_salt": "a/b"}, 400, "BadRequestError"),
        (CHAT_PATH, CHAT_BODY | {"max_tokens": 10**9, "stream": True}, 400, "BadRequestError"),
        (CHAT_PATH, CHAT_BODY | {"model": "other"}, 404, "NotFoundError"),
        ("/v1/completions", {"prompt": ""}, 400, "BadRequestError"),
        ("/v1/completions", {"prompt": [1, "two"]}, 400, "Bad Request"),
        ("/v1/messages", CHAT_BODY | {"model": "other", "max_tokens": 1}, 404, "not_found_error"),
        ("/v1/responses", {"input": "Hi", "previous_response_id": "none"}, 404, "invalid_request_error"),
    ],
)
def test_error_status_and_type_match_vllm(url, path, body, status, error_type):
    response = post(url + path, body)
    assert (response.status, response.json()["error"]["type"]) == (status, error_type)
    assert response.headers["X-Simulated"] == "true"


def test_headers_are_sent_before_prefill_and_a_disconnect_aborts_the_request(start_replicas):
    url = start_replicas(1, "--speed=0.001", "--max-queued=2").url
    body = {"prompt": generate_token_ids(8000)}
    with (
        start_request(url, "/v1/completions", body | {"stream": True}) as stream,
        start_request(url, "/v1/completions", body),
    ):
        response = stream.getresponse()
        assert response.status == 200
        wait_until(lambda: get(f"{url}/load").json()["server_load"] == 2)
        assert post(url + CHAT_PATH, CHAT_BODY).status == 503
    wait_until(lambda: get(f"{url}/load").json()["server_load"] == 0)
    assert get_metric(url, "vllm:kv_cache_usage_perc") == get_metric(url, "vllm:num_requests_waiting") == 0


def test_a_small_cache_evicts_and_each_port_has_a_separate_cache(start_replicas):
    first_url, second_url = start_replicas(2, "--cache-tokens=1024").urls
    prompt = generate_token_ids(641)
    assert [
        measure_cached_tokens(first_url, prompt),
        measure_cached_tokens(second_url, prompt),
        measure_cached_tokens(first_url, prompt),
    ] == [0, 0, 640]
    measure_cached_tokens(first_url, generate_token_ids(1000))
    assert measure_cached_tokens(first_url, prompt) == 0
    assert parse_server_metrics(get(f"{first_url}/metrics").body).cache_tokens == 1024


def test_api_key_model_and_no_prefix_caching_options_apply(start_replicas):
    url = start_replicas(1, "--api-key=secret", "--model=mine", "--no-prefix-caching").url
    auth_headers, body = {"Authorization": "Bearer secret"}, {"prompt": generate_token_ids(200)}

    assert get(f"{url}/v1/models", {"x-api-key": "secret"}).json() == {"error": "Unauthorized"}
    assert get(f"{url}/v1/models", auth_headers).json()["data"][0]["id"] == "mine"
    for _ in range(2):
        assert post(f"{url}/v1/completions", body, auth_headers).json()["usage"]["prompt_tokens_details"] == {
            "cached_tokens": 0
        }
    assert parse_server_metrics(get(f"{url}/metrics").body).prefix_caching is False


@pytest.mark.parametrize(
    "tier_fields",
    [
        {"external_hit_tokens": 0, "external_queried_tokens": 0},
        {
            "cpu_cache_tokens": 1600,
            "cpu_cache_bytes": 1600 * 256,
            "external_hit_tokens": 32,
            "external_queried_tokens": 123_456_789_012 - 98_765_432,
            "load_bytes": 32 * 256,
            "load_s": 0.25,
        },
    ],
)
def test_the_metrics_page_round_trips_through_the_scanner(tier_fields):
    metrics = EngineMetrics(
        cache_tokens=420_000,
        block_tokens=16,
        prefix_caching=True,
        started_at=1_799_000_000.125,
        running=3,
        waiting=2,
        kv_usage=1e-5,
        queried_tokens=123_456_789_012,
        hit_tokens=98_765_432,
        prompt_tokens=7_000_001,
        output_tokens=5,
        preemptions=0,
        engine="vllm",
        **tier_fields,
    )
    page = render_metrics_page(metrics, 'a "quoted"\\name\n', 16, metrics.started_at, kv_bytes_per_token=256)
    assert parse_server_metrics(page.encode()) == metrics


def test_an_idle_connection_is_closed(url):
    with start_request(url, CHAT_PATH, CHAT_BODY) as connection:
        connection.getresponse().read()
        assert connection.sock.recv(1) == b""


def test_a_port_in_use_is_reported_without_a_traceback(url):
    port = url.rpartition(":")[2]
    with run_process([*ROUTER_COMMAND, "replica", "--port", port]) as process:
        assert process.wait() == 1
        assert port in process.read_output()
        assert "Traceback" not in process.read_output()
