"""The tiers and hybrid layers in /metrics. The lines are vLLM 0.36's, less the labels that are not read."""

import pytest

from prefix_router.protocol.engine_metrics import (
    MAX_UNFILTERED_BYTES,
    PageFilter,
    parse_rank_metrics,
    parse_server_metrics,
)


def build_cache_config(block_count, tokens, concurrency, retention="0", rank=0, attention_tokens=64):
    return (
        f'vllm:cache_config_info{{block_size="64",effective_attention_block_size="{attention_tokens}",'
        f'enable_prefix_caching="True",engine="{rank}",kv_cache_max_concurrency="{concurrency}",'
        f'kv_cache_size_tokens="{tokens}",mamba_block_size="None",num_cpu_blocks="None",'
        f'num_gpu_blocks="{block_count}",prefix_cache_retention_interval="{retention}"}} 1.0\n'
    ).encode()


CPU_TIER = b"""\
vllm:kv_offload_config_info{cpu_blocks_per_chunk="1",cpu_kv_cache_size_bytes="39288832",\
cpu_kv_cache_size_tokens="153472",cpu_num_chunks="2398",engine="0",model_name="m"} 1.0
vllm:prefix_cache_queries_total{engine="0",model_name="m"} 1.882503e+06
vllm:prefix_cache_hits_total{engine="0",model_name="m"} 1.011648e+06
vllm:external_prefix_cache_queries_total{engine="0",model_name="m"} 870855.0
vllm:external_prefix_cache_hits_total{engine="0",model_name="m"} 414272.0
vllm:prompt_tokens_by_source_total{engine="0",model_name="m",source="external_kv_transfer"} 414272.0
vllm:prompt_tokens_cached_by_source_total{engine="0",model_name="m",source="device"} 1.011648e+06
vllm:prompt_tokens_cached_by_source_total{engine="0",model_name="m",source="host"} 414272.0
vllm:prompt_tokens_cached_by_source_total{engine="0",model_name="m",source="p2p"} 0.0
vllm:prompt_tokens_cached_by_source_total{engine="0",model_name="m",source="disk"} 0.0
"""
FILE_SYSTEM_TIER = b"""\
vllm:kv_offload_config_info{cpu_blocks_per_chunk="1",cpu_kv_cache_size_bytes="14991360",\
cpu_kv_cache_size_tokens="58560",cpu_num_chunks="915",engine="0",model_name="m",tier="0:primary"} 1.0
vllm:kv_offload_config_info{cpu_blocks_per_chunk="",cpu_kv_cache_size_bytes="",\
cpu_kv_cache_size_tokens="",cpu_num_chunks="",engine="0",model_name="m",tier="1:fs"} 1.0
vllm:external_prefix_cache_hits_total{engine="0",model_name="m"} 15552.0
vllm:prompt_tokens_cached_by_source_total{engine="0",model_name="m",source="host"} 0.0
vllm:prompt_tokens_cached_by_source_total{engine="0",model_name="m",source="disk"} 15552.0
"""
# A forward pass that moves no bytes leaves these two families empty, so the values are arbitrary.
LOADS = b"""\
vllm:kv_offload_load_bytes_total{engine="0",model_name="m"} 1.06053632e+08
vllm:kv_offload_load_time_total{engine="0",model_name="m"} 0.25
"""


def test_cpu_tier_is_parsed():
    metrics = parse_server_metrics(CPU_TIER + LOADS)
    assert (metrics.cpu_cache_tokens, metrics.cpu_cache_bytes, metrics.cpu_blocks) == (153472, 39288832, 2398)
    assert (metrics.hit_tokens, metrics.cpu_hit_tokens, metrics.store_hit_tokens) == (1011648, 414272, 0)
    assert (metrics.external_queried_tokens, metrics.load_s, metrics.has_storage_tier) == (870855, 0.25, None)


@pytest.mark.parametrize("page", [CPU_TIER, CPU_TIER.partition(b"\n")[2] + LOADS], ids=["size", "loads"])
def test_kv_bytes_per_token_is_derived(page):
    assert parse_server_metrics(page).kv_bytes_per_token == 256


def test_file_system_tier_is_parsed():
    metrics = parse_server_metrics(FILE_SYSTEM_TIER)
    assert (metrics.has_storage_tier, metrics.cpu_cache_tokens, metrics.cpu_blocks) == (True, 58560, 915)
    assert (metrics.cpu_hit_tokens, metrics.store_hit_tokens) == (0, 15552)


def test_ranks_have_their_own_tiers():
    page = CPU_TIER + FILE_SYSTEM_TIER.replace(b'engine="0"', b'engine="1"')
    assert [rank.cpu_cache_tokens for rank in parse_rank_metrics(page)] == [153472, 58560]
    assert parse_server_metrics(page).external_hit_tokens == 414272 + 15552


def test_filtered_page_keeps_the_tiers():
    page, page_filter = CPU_TIER + LOADS + build_cache_config(2400, 63575, 1.94), PageFilter()
    page_filter.add_chunk(page + b"#\n" * MAX_UNFILTERED_BYTES)
    assert parse_server_metrics(page_filter.get_page()) == parse_server_metrics(page)


@pytest.mark.parametrize(
    ("page", "expected"),
    [
        (build_cache_config(800, 51200, "1.5625"), (None, None)),
        (build_cache_config(1700, 103000, "100.0"), (None, None)),
        (build_cache_config(800, 102400, "3.125", attention_tokens=128), (None, None)),
        (b"".join(build_cache_config(1600, 51200, "1.5625", rank=rank) for rank in (0, 1)), (None, None)),
        (build_cache_config(2400, 63575, "None"), (None, None)),
        (build_cache_config(2400, 63575, "1.9401778496362168"), (2400, True)),
        (build_cache_config(2400, 63575, "1.9401778496362168", retention="None"), (2400, False)),
    ],
    ids=["full", "rounded context", "context parallel", "two ranks", "unknown", "window", "dense window"],
)
def test_hybrid_model_is_recognized(page, expected):
    metrics = parse_rank_metrics(page)[0]
    assert (metrics.hybrid_gpu_blocks, metrics.has_sparse_state) == expected
