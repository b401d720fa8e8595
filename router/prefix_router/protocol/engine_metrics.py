"""Extracts the few values that scheduling needs from a /metrics page of vLLM, SGLang or llama.cpp.

The page is about 85 KB, nearly all histograms, and is scraped from every replica each second. A general
parser takes milliseconds for it; one scan for the required names takes a hundredth of that.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

import msgspec

from prefix_router.protocol.cache_config import RankValues, parse_cache_config, parse_offload_config

MAX_RANKS = 1024
MAX_LINE_BYTES = 64 << 10
MAX_UNFILTERED_BYTES = 256 << 10  # The usual page is smaller, and so is scanned only once.
MAX_VALUE = 2**53  # Above any real count, and small enough for a fleet's sums to fit in 64 bits.

_FIELDS = {
    b"vllm": {
        b"num_requests_running": ["running"],
        b"num_requests_waiting": ["waiting"],
        b"kv_cache_usage_perc": ["kv_usage"],
        b"prefix_cache_queries_total": ["queried_tokens"],
        b"prefix_cache_hits_total": ["hit_tokens"],
        b"external_prefix_cache_hits_total": ["external_hit_tokens"],
        b"external_prefix_cache_queries_total": ["external_queried_tokens"],
        b"prompt_tokens_cached_by_source_total": [],
        b"kv_offload_load_time_total": ["load_s"],
        b"kv_offload_load_bytes_total": ["load_bytes"],
        b"kv_offload_config_info": [],
        b"prompt_tokens_total": ["prompt_tokens"],
        b"generation_tokens_total": ["output_tokens"],
        b"num_preemptions_total": ["preemptions"],
        b"request_params_n_count": ["finished_requests"],
        b"request_params_n_sum": ["finished_sequences"],
        b"cache_config_info": [],
    },
    b"sglang": {
        b"num_running_reqs": ["running"],
        b"num_queue_reqs": ["waiting"],
        b"token_usage": ["kv_usage"],
        b"max_total_num_tokens": ["cache_tokens"],
        b"prompt_tokens_total": ["prompt_tokens", "queried_tokens"],
        b"cached_tokens_total": ["hit_tokens"],
        b"generation_tokens_total": ["output_tokens"],
        b"num_retracted_requests_total": ["preemptions"],
        b"realtime_tokens_total": ["progress_count"],
    },
    b"llamacpp": {
        b"requests_processing": ["running"],
        b"requests_deferred": ["waiting"],
        # Its prompt_tokens_total excludes cached tokens, so it does not measure prompt length.
        b"tokens_predicted_total": ["output_tokens"],
        b"n_decode_total": ["progress_count"],
    },
}
_ENGINE = re.compile(rb"\n(%b):" % b"|".join(_FIELDS))
_SAMPLES = {
    engine: re.compile(rb"\n%b:(%b)(\{.*\})? +(\S+)" % (engine, b"|".join(names)))
    for engine, names in _FIELDS.items()
}
_START_TIME = re.compile(rb"\nprocess_start_time_seconds +([0-9.e+]+)")
_REQUIRED_LINE = re.compile(
    rb"\n((?:process_start_time_seconds|%b)[{ ].{0,%d}+)(?!.)"
    % (
        b"|".join(b"%b:(?:%b)" % (engine, b"|".join(names)) for engine, names in _FIELDS.items()),
        MAX_LINE_BYTES,
    )
)
_RANK = re.compile(rb'[{, ](?:engine|dp_rank)="(\d{1,9})"')
_SOURCE_FIELDS = {b'source="disk"': "storage_hit_tokens", b'source="p2p"': "peer_hit_tokens"}


class EngineMetrics(msgspec.Struct):
    """One scrape of a replica. A value that the page lacks is None. Counters run from the engine's start."""

    cache_tokens: int | None = None
    block_tokens: int | None = None
    prefix_caching: bool | None = None
    started_at: float | None = None
    running: int | None = None
    waiting: int | None = None
    kv_usage: float | None = None
    queried_tokens: int | None = None
    hit_tokens: int | None = None
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    preemptions: int | None = None
    finished_requests: int | None = None
    finished_sequences: int | None = None  # The sum of their `n`.
    engine: str | None = None  # The prefix of its metric names.
    # Increases mid-request, on engines that count tokens only at a request's end.
    progress_count: int | None = msgspec.field(default=None, name="work")
    cpu_cache_tokens: int | None = None
    has_storage_tier: bool | None = None  # A file system or an object store.
    external_hit_tokens: int | None = None  # Loaded from outside the GPU. `hit_tokens` excludes them.
    storage_hit_tokens: int | None = None  # The part of those that came from a storage tier.
    peer_hit_tokens: int | None = None  # The part that came from another replica.
    load_s: float | None = None  # The time spent copying blocks from the CPU tier to the GPU.
    load_bytes: int | None = None  # The bytes copied in `load_s`.
    cpu_cache_bytes: int | None = None
    external_queried_tokens: int | None = None  # Above 0 only with a KV connector.
    cpu_blocks: int | None = None
    # Set only for a model with window or Mamba layers. Its sizes in tokens assume the longest prompts.
    hybrid_gpu_blocks: int | None = None
    has_sparse_state: bool | None = None  # Those layers' state is kept only at prompt ends and junctions.

    @property
    def store_hit_tokens(self) -> int:
        """Loaded from outside the replica."""
        return (self.storage_hit_tokens or 0) + (self.peer_hit_tokens or 0)

    @property
    def cpu_hit_tokens(self) -> int:
        return max(0, (self.external_hit_tokens or 0) - self.store_hit_tokens)

    @property
    def kv_bytes_per_token(self) -> int | None:
        """From the CPU tier's reported size, or else from its loads."""
        if self.cpu_cache_bytes and self.cpu_cache_tokens:
            return round(self.cpu_cache_bytes / self.cpu_cache_tokens) or None
        if self.load_bytes and self.external_hit_tokens:
            return round(self.load_bytes / self.external_hit_tokens) or None
        return None


class PageFilter:
    """Reduces a page, as it arrives, to the lines that `parse_rank_metrics` uses."""

    def __init__(self) -> None:
        self._filtered = bytearray()  # Whole lines.
        self._chunks: list[bytes] = []  # Unfiltered, from the start of a line.
        self._unfiltered_bytes = 0

    @property
    def filtered_bytes(self) -> int:
        return len(self._filtered)

    def add_chunk(self, chunk: bytes) -> None:
        self._chunks.append(chunk)
        self._unfiltered_bytes += len(chunk)
        if self._unfiltered_bytes <= MAX_UNFILTERED_BYTES:
            return
        lines, _, partial_line = b"".join([b"\n", *self._chunks]).rpartition(b"\n")
        self._filtered += b"".join([line + b"\n" for line in _REQUIRED_LINE.findall(lines)])
        if len(partial_line) > MAX_LINE_BYTES:
            partial_line = b"#"  # The rest of the line becomes a comment.
        self._chunks, self._unfiltered_bytes = [partial_line], len(partial_line)

    def get_page(self) -> bytes:
        return b"".join([self._filtered, *self._chunks] if self._filtered else self._chunks)


def parse_server_metrics(page: bytes) -> EngineMetrics:
    """The whole server, with its data-parallel ranks summed."""
    engine, ranks, started_at = _scan_page(page)
    return _merge_ranks(engine, ranks, started_at)


def parse_rank_metrics(page: bytes) -> list[EngineMetrics]:
    """One for each cache that a request can be sent to, in the order of X-data-parallel-rank.

    That header counts from this server's first rank, while the labels count over the whole deployment.
    """
    engine, ranks, started_at = _scan_page(page)
    if engine == "vllm" and 1 < len(ranks) <= MAX_RANKS:
        return [_merge_ranks(engine, [rank], started_at) for rank in ranks]
    return [_merge_ranks(engine, ranks, started_at)]


def _scan_page(page: bytes) -> tuple[str | None, list[RankValues], float | None]:
    page = b"\n" + page
    start = _START_TIME.search(page)
    started_at = _parse_number(start[1]) if start else None
    engine_match = _ENGINE.search(page)
    if not engine_match:
        return None, [], started_at
    engine = engine_match[1]
    ranks: defaultdict[int, RankValues] = defaultdict(dict)
    cache_labels: dict[int, bytes] = {}
    for name, labels, text in _SAMPLES[engine].findall(page, engine_match.start()):
        rank = int(rank_match[1]) if (rank_match := _RANK.search(labels)) else 0
        values, number = ranks[rank], _parse_number(text)
        if name == b"cache_config_info":
            cache_labels[rank] = labels
        elif name == b"kv_offload_config_info":
            values |= parse_offload_config(labels)
        elif number is not None:
            for field in _FIELDS[engine][name] or _list_source_fields(labels):
                # A counter's series are summed. SGLang repeats a gauge for each GPU and each priority.
                previous = values.get(field, 0)
                values[field] = previous + number if name.endswith(b"_total") else max(previous, number)
    for rank, labels in cache_labels.items():
        ranks[rank] |= parse_cache_config(labels, len(ranks))
    return engine.decode(), [ranks[number] for number in sorted(ranks)], started_at


def _list_source_fields(labels: bytes) -> list[str]:
    return [field for label, field in _SOURCE_FIELDS.items() if label in labels]


def _merge_ranks(engine: str | None, ranks: Iterable[RankValues], started_at: float | None) -> EngineMetrics:
    by_field: defaultdict[str, list[float]] = defaultdict(list)
    for values in ranks:
        for field, number in values.items():
            by_field[field].append(number)
    metrics = EngineMetrics(engine=engine, started_at=started_at)
    if usages := by_field.pop("kv_usage", None):
        metrics.kv_usage = sum(usages) / len(usages)
    for field in "prefix_caching", "has_storage_tier", "has_sparse_state":
        if flags := by_field.pop(field, None):
            setattr(metrics, field, all(flags))
    if load_times := by_field.pop("load_s", None):
        metrics.load_s = sum(load_times)
    metrics.block_tokens = int(max(by_field.pop("block_tokens", [0]))) or None
    for field, numbers in by_field.items():
        if (total := int(sum(numbers))) < MAX_VALUE:
            setattr(metrics, field, total)
    metrics.cache_tokens = metrics.cache_tokens or None
    return metrics


def _parse_number(text: bytes) -> float | None:
    with suppress(ValueError):
        if 0 <= (number := float(text)) < MAX_VALUE:
            return number
    return None
