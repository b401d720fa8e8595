"""Converts a recording made by `serve` into a trace and a description of the fleet that served it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean, median, median_low

import msgspec

from prefix_router.observability.recording import format
from prefix_router.observability.recording.format import Header, RecordedFleet, RecordedRequest
from prefix_router.simulation.prefix_tree import PrefixTree
from prefix_router.simulation.profile import EngineProfile
from prefix_router.simulation.traces import Trace, TraceEntry, TraceError, read_numbered_lines
from prefix_router.simulation.workload import BYTES_PER_TOKEN, MAX_REQUESTS

# Bounds the mean per request. Smaller blocks would cost memory and change the hit rate by under 1%.
MAX_MEAN_BLOCKS_PER_REQUEST = 128
MIN_TPOT_SAMPLE_TOKENS = 8  # A shorter output gives an unreliable TPOT.

_decode_line = msgspec.json.Decoder(Header | RecordedFleet | RecordedRequest, strict=False).decode


@dataclass(frozen=True)
class Recording:
    trace: Trace
    policy: str
    replica_count: int
    max_hold_s: float
    profile: EngineProfile
    notes: list[str]


@dataclass
class _ParsedFiles:
    requests: list[RecordedRequest] = field(default_factory=list)
    fleet_states: list[RecordedFleet] = field(default_factory=list)
    key_ids: set[str] = field(default_factory=set)
    truncation_errors: list[str] = field(default_factory=list)


def is_recording(path: Path) -> bool:
    """True for a `record` directory, one of its files, or a concatenation of its files."""
    return path.is_dir() or format.HEADER_TAG in next(read_numbered_lines(path), (0, ""))[1]


def read_recording(path: Path) -> Recording:
    parsed = _parse_files(path)
    requests = sorted(parsed.requests, key=lambda request: request.arrived_at)
    fleet = max(
        (state for state in parsed.fleet_states if state.replicas), key=lambda s: s.recorded_at, default=None
    )
    if not requests or fleet is None:
        raise TraceError(f"{path} has no recorded requests. Set `record: DIRECTORY` in the YAML to record")
    profile = _estimate_profile(fleet, requests)
    trace = _build_trace(path.resolve().name, requests, fleet, profile.block_tokens)
    notes = list(_generate_notes(parsed, requests, fleet))
    return Recording(trace, fleet.policy, len(fleet.replicas), fleet.max_hold_s, profile, notes)


def _parse_files(path: Path) -> _ParsedFiles:
    parsed = _ParsedFiles()
    for file_path in sorted(path.glob(f"{format.FILE_PATTERN}*")) if path.is_dir() else [path]:
        try:
            _parse_file(file_path, parsed)
        except TraceError:
            if file_path.exists():  # Otherwise the router's file rotation deleted it after the glob.
                raise
    return parsed


def _parse_file(path: Path, parsed: _ParsedFiles) -> None:
    error_message = None
    for line_number, text in read_numbered_lines(path):
        if error_message:
            raise TraceError(error_message)
        try:
            line = _decode_line(text)
            _validate_line(line, len(parsed.requests))
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            error_message = f"{path}, line {line_number}: {error}"
            if type(error) is msgspec.DecodeError:
                continue  # Malformed JSON is tolerated on the last line, which may be partly written.
            raise TraceError(error_message) from None
        match line:
            case Header():
                parsed.key_ids.add(line.key_id)
            case RecordedFleet():
                parsed.fleet_states.append(line)
            case RecordedRequest():
                parsed.requests.append(line)
    if error_message:
        parsed.truncation_errors.append(error_message)


def _validate_line(line: Header | RecordedFleet | RecordedRequest, request_count: int) -> None:
    if isinstance(line, Header) and line.version != format.VERSION:
        raise ValueError(f"a version {line.version} recording; this release reads version {format.VERSION}")
    if isinstance(line, RecordedRequest):
        if len(line.hashes) != format.count_segments(line.prompt_bytes) * format.DIGEST_BYTES:
            raise ValueError(f"its hashes do not fit a prompt of {line.prompt_bytes} bytes")
        if request_count == MAX_REQUESTS:
            raise ValueError(f"at most {MAX_REQUESTS:,} requests can be replayed: pass fewer files")


def _build_trace(
    name: str, requests: Sequence[RecordedRequest], fleet: RecordedFleet, block_tokens: int
) -> Trace:
    bytes_per_token = median(replica.bytes_per_token for replica in fleet.replicas)
    prompt_lengths = [
        request.prompt_tokens or max(1, round(request.prompt_bytes / bytes_per_token)) for request in requests
    ]
    mean_tokens = fmean(prompt_lengths) + fmean(request.output_tokens for request in requests)
    while mean_tokens > MAX_MEAN_BLOCKS_PER_REQUEST * block_tokens:
        block_tokens *= 2
    tree, entries = PrefixTree(block_tokens), []
    for request, prompt_tokens in zip(requests, prompt_lengths, strict=True):
        node = tree.add_request(request, prompt_tokens)
        entries.append(
            TraceEntry(
                input_length=prompt_tokens,
                output_length=request.output_tokens,
                hash_ids=node.block_ids,
                timestamp=(request.arrived_at - requests[0].arrived_at) * 1000,
                session_id=node.conversation_id,
            )
        )
    return Trace(name, entries, tree.block_id_count, block_tokens, warm_up_fraction=0.0)


def _estimate_profile(fleet: RecordedFleet, requests: Sequence[RecordedRequest]) -> EngineProfile:
    """Scales the default profile to the fleet's median cache sizes and latencies."""
    default, replicas = EngineProfile(), fleet.replicas
    prefill_ratios = (
        replica.prefill_s / default.estimate_prefill_s(replica.prefill_tokens or 1) for replica in replicas
    )
    prefill_factor = median(prefill_ratios) or 1.0
    decode_factor = _estimate_decode_latency_factor(requests, default) or prefill_factor
    cache_sizes = [replica.cache_tokens for replica in replicas if replica.cache_tokens]
    block_sizes = [replica.block_tokens for replica in replicas if replica.block_tokens]
    load_times_s = [replica.load_token_s for replica in replicas if replica.load_token_s is not None]
    kv_sizes = [replica.kv_bytes_per_token for replica in replicas if replica.kv_bytes_per_token]
    return replace(
        default,
        cpu_cache_tokens=median_low(replica.cpu_cache_tokens for replica in replicas),
        load_token_s=median(load_times_s or [default.load_token_s]),
        kv_bytes_per_token=median_low(kv_sizes or [default.kv_bytes_per_token]),
        cache_tokens=median_low(cache_sizes or [default.cache_tokens]),
        block_tokens=median_low(block_sizes or [default.block_tokens]),
        prefix_caching=any(replica.prefix_caching is not False for replica in replicas),
        token_s=default.token_s * prefill_factor,
        prefill_pair_s=default.prefill_pair_s * prefill_factor,
        min_step_s=default.min_step_s * decode_factor,
        decode_context_s=default.decode_context_s * decode_factor,
    )


def _estimate_decode_latency_factor(
    requests: Sequence[RecordedRequest], profile: EngineProfile
) -> float | None:
    """The lower quartile of observed TPOT / modelled TPOT. Slower streams include other requests' prefill."""
    ratios = []
    for request in requests:
        ttft_s = request.ttft_s
        if ttft_s and request.output_tokens >= MIN_TPOT_SAMPLE_TOKENS and request.duration_s > ttft_s:
            tpot_s = (request.duration_s - ttft_s) / (request.output_tokens - 1)
            context_tokens = request.in_flight * (
                request.prompt_tokens or request.prompt_bytes // BYTES_PER_TOKEN
            )
            ratios.append(tpot_s / profile.estimate_step_s(request.in_flight, 0, context_tokens))
    return sorted(ratios)[len(ratios) // 4] if ratios else None


def _generate_notes(
    parsed: _ParsedFiles, requests: Sequence[RecordedRequest], fleet: RecordedFleet
) -> Iterator[str]:
    yield (
        f"Recorded: {len(requests):,} requests in {requests[-1].arrived_at - requests[0].arrived_at:,.0f} s, "
        f"under the {fleet.policy} policy on {len(fleet.replicas)} replicas."
    )
    with_usage = [
        request for request in requests if request.prompt_tokens and request.cached_tokens is not None
    ]
    if with_usage:
        cached_tokens = sum(request.cached_tokens or 0 for request in with_usage)
        hit_rate = cached_tokens / sum(request.prompt_tokens or 0 for request in with_usage)
        yield f"The {len(with_usage):,} replies that reported cached tokens had a hit rate of {hit_rate:.1%}."
    if dropped_count := sum(state.dropped_count for state in parsed.fleet_states):
        yield f"{dropped_count:,} requests could not be recorded, and are missing."
    yield from (f"Left out as cut short: {message}." for message in parsed.truncation_errors)
    if len(parsed.key_ids) > 1:
        yield "The hash key changed, so prompts on the two sides share nothing. salt_secret keeps it fixed."
    tier_count = sum(replica.cpu_cache_tokens > 0 for replica in fleet.replicas)
    if 0 < tier_count < len(fleet.replicas):
        yield f"Only {tier_count} of the replicas had a CPU tier. The replay gives all the median size."
    if not any(replica.cache_tokens for replica in fleet.replicas):
        yield "The replicas did not report their cache size. Give it with --cache-tokens."
