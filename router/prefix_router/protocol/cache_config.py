"""Reads the labels of vLLM's two configuration metrics, as values for the fields of EngineMetrics."""

import re
from contextlib import suppress

_CACHE_LABEL = re.compile(
    rb"[{, ](kv_cache_size_tokens|kv_cache_max_concurrency|num_gpu_blocks|(?:effective_attention_)?block_size"
    rb'|enable_prefix_caching|prefix_cache_retention_interval)="([\w.]{1,24})"'
)
_CPU_CACHE_LABEL = re.compile(
    rb'[{, ]cpu_(kv_cache_size_tokens|kv_cache_size_bytes|num_chunks|blocks_per_chunk)="(\d{1,15})"'
)
_STORAGE_TIER = re.compile(rb'[{, ]tier="\d+:(?:fs|obj)"')

type RankValues = dict[str, float]


def parse_cache_config(labels: bytes, rank_count: int) -> RankValues:
    """For `cache_config_info`, whose block count is the sum over `rank_count` data-parallel ranks."""
    label_values = dict(_CACHE_LABEL.findall(labels))
    sizes = {
        name: int(value) for name, value in label_values.items() if value.isdigit() and int(value) < 2**32
    }
    block_count, block_tokens = sizes.get(b"num_gpu_blocks", 0), sizes.get(b"block_size", 0)
    reported_tokens = sizes.get(b"kv_cache_size_tokens", 0)
    values: RankValues = {
        "cache_tokens": reported_tokens or block_count * block_tokens // rank_count,
        "block_tokens": block_tokens,
    }
    if (caching := label_values.get(b"enable_prefix_caching", b"").lower()) in (b"true", b"false"):
        values["prefix_caching"] = caching == b"true"
    # The size counts prompts of the maximum length. With full attention alone, it differs from the blocks'
    # only by rounding each of those prompts up to a block.
    attention_tokens = sizes.get(b"effective_attention_block_size", block_tokens)
    with suppress(KeyError, ValueError):
        tolerance = attention_tokens * (float(label_values[b"kv_cache_max_concurrency"]) + 1)
        difference = abs(block_count * attention_tokens / rank_count - reported_tokens)
        if reported_tokens and block_count and difference > tolerance:
            values["hybrid_gpu_blocks"] = block_count // rank_count
            values["has_sparse_state"] = sizes.get(b"prefix_cache_retention_interval") == 0
    return values


def parse_offload_config(labels: bytes) -> RankValues:
    """For `kv_offload_config_info`, which has one series for each tier."""
    sizes = {name: int(value) for name, value in _CPU_CACHE_LABEL.findall(labels)}
    values: RankValues = {
        "has_storage_tier": bool(_STORAGE_TIER.search(labels)),
        "cpu_cache_tokens": sizes.get(b"kv_cache_size_tokens", 0),
        "cpu_cache_bytes": sizes.get(b"kv_cache_size_bytes", 0),
        "cpu_blocks": sizes.get(b"num_chunks", 0) * sizes.get(b"blocks_per_chunk", 1),
    }
    return {field: value for field, value in values.items() if value}
