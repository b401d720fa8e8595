"""Parsing of each engine's /metrics page, in that engine's exact format."""

import pytest

from prefix_router.cluster.endpoint_monitor import has_restarted
from prefix_router.protocol.engine_metrics import EngineMetrics, parse_rank_metrics, parse_server_metrics
from prefix_router.protocol.model_list import get_context_tokens

VLLM = b"""\
# HELP vllm:num_requests_running Number of requests in model execution batches.
process_start_time_seconds 1.7989e+09
vllm:num_requests_running{engine="0",model_name="m"} 2.0
vllm:num_requests_waiting{engine="0",model_name="m"} 3.0
vllm:num_requests_waiting_by_reason{engine="0",model_name="m",reason="capacity"} 30.0
vllm:kv_cache_usage_perc{engine="0",model_name="m"} 0.25
vllm:prefix_cache_queries_total{engine="0",model_name="m"} 900.0
vllm:prefix_cache_hits_total{engine="0",model_name="m"} 400.0
vllm:external_prefix_cache_hits_total{engine="0",model_name="m"} 70.0
vllm:prompt_tokens_total{engine="0",model_name="m"} 900.0
vllm:generation_tokens_total{engine="0",model_name="m"} 32.0
vllm:num_preemptions_total{engine="0",model_name="m"} 1.0
vllm:cache_config_info{block_size="32",enable_prefix_caching="True",engine="0",hash_block_size="None",\
kv_cache_size_tokens="1152",num_gpu_blocks="36",num_gpu_blocks_override="36"} 1.0
"""
RUST_FRONTEND = (
    VLLM.replace(b'engine="0",model_name="m"', b'model_name="m",engine="0"').replace(b".0\n", b"\n")
    + b"# EOF\n"
)
SGLANG = b"""\
sglang:num_running_reqs{model_name="m",tp_rank="0"} 4.0
sglang:num_running_reqs{model_name="m",tp_rank="1"} 4.0
sglang:num_queue_reqs{model_name="m",tp_rank="0"} 1.0
sglang:token_usage{model_name="m",tp_rank="0"} 0.5
sglang:max_total_num_tokens{model_name="m",tp_rank="0"} 5000.0
sglang:max_total_num_tokens{model_name="m",tp_rank="1"} 5000.0
sglang:prompt_tokens_total{model_name="m"} 900.0
sglang:cached_tokens_total{cache_source="device",model_name="m"} 300.0
sglang:cached_tokens_total{cache_source="host",model_name="m"} 100.0
"""
LLAMA_CPP = b"""\
llamacpp:prompt_tokens_total 806
llamacpp:tokens_predicted_total 28
llamacpp:n_decode_total 17
llamacpp:requests_processing 2
llamacpp:requests_deferred 1
"""


@pytest.mark.parametrize("page", [VLLM, RUST_FRONTEND, VLLM.replace(b'kv_cache_size_tokens="1152",', b"")])
def test_vllm_page_is_parsed(page):
    cache = {"cache_tokens": 1152, "block_tokens": 32, "prefix_caching": True, "kv_usage": 0.25}
    counts = {"queried_tokens": 900, "hit_tokens": 400, "prompt_tokens": 900, "output_tokens": 32}
    other_fields = {"running": 2, "waiting": 3, "preemptions": 1, "started_at": 1.7989e9, "engine": "vllm"}
    counts["external_hit_tokens"] = 70 if b"external_prefix" in page else None
    assert parse_rank_metrics(page) == [EngineMetrics(**cache, **counts, **other_fields)]


def test_vllm_counts_blocks_over_all_ranks_and_tokens_for_each():
    second = VLLM.replace(b'engine="0"', b'engine="1"').replace(b"} 2.0", b"} 5.0")
    page = (second + VLLM).replace(b'blocks="36"', b'blocks="72"')
    for variant in page, page.replace(b'kv_cache_size_tokens="1152",', b""):
        assert [(rank.running, rank.cache_tokens) for rank in parse_rank_metrics(variant)] == [
            (2, 1152),
            (5, 1152),
        ]
    assert parse_server_metrics(page).running == 7


def test_sglang_repeats_gauges_and_splits_counters():
    load = {"running": 4, "waiting": 1, "kv_usage": 0.5, "cache_tokens": 5000}
    counts = {"prompt_tokens": 900, "queried_tokens": 900, "hit_tokens": 400}
    assert parse_rank_metrics(SGLANG) == [EngineMetrics(**load, **counts, engine="sglang")]


def test_llama_cpp_prompt_counter_is_ignored_because_it_excludes_cached_tokens():
    assert parse_rank_metrics(LLAMA_CPP) == [
        EngineMetrics(running=2, waiting=1, output_tokens=28, progress_count=17, engine="llamacpp")
    ]


@pytest.mark.parametrize("value", [b"NaN", b"+Inf", b"-1", b"many"])
def test_invalid_value_is_ignored(value):
    assert parse_server_metrics(b"vllm:num_requests_running %b\n" % value).running is None


def test_product_or_sum_that_could_overflow_64_bits_is_ignored():
    page = b'vllm:cache_config_info{block_size="%b",num_gpu_blocks="%b"} 1\n' % (b"9" * 18, b"9" * 18)
    metrics = parse_server_metrics(page + b'vllm:prefix_cache_hits_total{part="a"} 9e18\n' * 3)
    assert (metrics.cache_tokens, metrics.block_tokens, metrics.hit_tokens) == (None, None, None)


@pytest.mark.parametrize("length", [-1, 0, 10**400, "8192", None], ids=lambda length: str(length)[:5])
def test_invalid_context_length_is_ignored(length):
    assert get_context_tokens([{"id": "m", "max_model_len": length}]) is None


@pytest.mark.parametrize(
    ("previous", "current", "was_unreachable", "expected"),
    [
        (EngineMetrics(started_at=1), EngineMetrics(started_at=2), False, True),
        (EngineMetrics(started_at=1), EngineMetrics(started_at=1), True, False),
        (EngineMetrics(output_tokens=9), EngineMetrics(output_tokens=0), False, True),
        (EngineMetrics(output_tokens=9), EngineMetrics(output_tokens=9), True, False),
        (EngineMetrics(), EngineMetrics(), True, True),
        (EngineMetrics(), EngineMetrics(), False, False),
    ],
)
def test_restart_is_detected_from_the_available_metrics(previous, current, was_unreachable, expected):
    assert has_restarted(previous, current, was_unreachable) is expected
