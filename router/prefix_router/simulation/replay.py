"""Builds a workload from a trace. An exhausted trace is repeated, with new conversations in each iteration.

A *request chain* is a run of trace entries in which each is sent after the previous one's response ends.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import count, pairwise
from math import inf
from random import Random
from statistics import median

from prefix_router.simulation.traces import Trace, TraceEntry
from prefix_router.simulation.workload import (
    MAX_DURATION_FACTOR,
    Workload,
    WorkloadError,
    WorkloadRequest,
    check_request_count,
    generate_user_requests,
)

MAX_TIMESTAMP_RESOLUTION_MS = 10_000
MAX_DURATION_S = 7 * 86_400

type RequestChain = list[TraceEntry]


def build_timed_workload(
    name: str, trace: Trace, speedup: float, duration_s: float | None, seed: int
) -> Workload:
    """Starts each request chain at its timestamp divided by `speedup`."""
    chains = _split_into_chains(trace)
    start_times_ms, span_ms = _normalize_timestamps(
        [chain[0].timestamp or 0 for chain in chains], Random(seed)
    )
    duration_s = duration_s or span_ms / 1000 / speedup
    if duration_s > MAX_DURATION_S:
        raise WorkloadError(
            f"{trace.name} would take {duration_s / 86_400:,.0f} days: timestamps are in milliseconds; "
            "if they are correct, set a duration or a higher load"
        )
    check_request_count(len(trace.entries) * duration_s * speedup * 1000 / span_ms)
    factory = _RequestFactory(trace, chains)
    requests_by_user = []
    for iteration in range(int(duration_s * MAX_DURATION_FACTOR * speedup * 1000 / span_ms) + 1):
        for chain_index, start_ms in enumerate(start_times_ms):
            start_s = (iteration * span_ms + start_ms) / 1000 / speedup
            if start_s < duration_s * MAX_DURATION_FACTOR:
                requests = factory.build_requests(chain_index, iteration, inf)
                requests[0].pause_s = start_s
                requests_by_user.append(requests)
    return Workload(
        name,
        speedup,
        "times the trace's rate",
        duration_s,
        trace.block_tokens,
        lambda: [iter(requests) for requests in requests_by_user],
        trace.warm_up_fraction,
    )


def build_closed_loop_workload(
    name: str, trace: Trace, user_count: int, max_pause_s: float, duration_s: float, seed: int
) -> Workload:
    """Each of `user_count` users starts another session when its current one ends."""
    sessions = trace.group_by_session()
    Random(seed).shuffle(sessions)
    factory = _RequestFactory(trace, sessions)

    def generate_sessions(user_index: int) -> Iterator[list[WorkloadRequest]]:
        for session_number in count(user_index, user_count):
            iteration, session_index = divmod(session_number, len(sessions))
            yield factory.build_requests(session_index, iteration, max_pause_s)

    def create_users() -> list[Iterator[WorkloadRequest]]:
        return [
            generate_user_requests(generate_sessions(index), duration_s, Random(f"{seed} {index}"))
            for index in range(user_count)
        ]

    return Workload(name, user_count, "users", duration_s, trace.block_tokens, create_users)


class _RequestFactory:
    """Builds the requests of any iteration over a trace.

    A block that several conversations share keeps its ID in every iteration. Other blocks get new IDs.
    """

    def __init__(self, trace: Trace, chains: list[RequestChain]) -> None:
        self._chains = chains
        self._block_id_count = trace.block_id_count
        self._block_tokens = trace.block_tokens
        self._conversation_ids = _assign_conversation_ids(chains, trace.block_tokens)
        blocks_by_conversation: dict[int, set[int]] = {}
        for conversation_id, chain in zip(self._conversation_ids, chains, strict=True):
            blocks_by_conversation.setdefault(conversation_id, set()).update(
                *(entry.hash_ids for entry in chain)
            )
        use_counts = Counter(block_id for blocks in blocks_by_conversation.values() for block_id in blocks)
        self._shared_blocks = {block_id for block_id, use_count in use_counts.items() if use_count > 1}

    def build_requests(self, chain_index: int, iteration: int, max_pause_s: float) -> list[WorkloadRequest]:
        session_id = iteration * len(self._chains) + self._conversation_ids[chain_index]
        chain = self._chains[chain_index]
        return [self._build_request(entry, iteration, max_pause_s, session_id) for entry in chain]

    def _build_request(
        self, entry: TraceEntry, iteration: int, max_pause_s: float, session_id: int
    ) -> WorkloadRequest:
        block_ids, prompt_tokens = entry.hash_ids, entry.input_length
        if iteration:
            offset, shared_blocks = iteration * self._block_id_count, self._shared_blocks
            block_ids = [
                block_id if block_id in shared_blocks else block_id + offset for block_id in block_ids
            ]
        pause_s = min((entry.delay or 0) / 1000, max_pause_s)
        request = WorkloadRequest(pause_s, block_ids, prompt_tokens, max(1, entry.output_length), session_id)
        if len(block_ids) > (prompt_block_count := -(-prompt_tokens // self._block_tokens)):
            request.block_ids = block_ids[:prompt_block_count]
            request.output_block_ids = tuple(block_ids[prompt_tokens // self._block_tokens :])
        return request


def _split_into_chains(trace: Trace) -> list[RequestChain]:
    """Returns chains by start time. An entry with a delay or no timestamp extends its session's chain."""
    chains: list[RequestChain] = []
    for session in trace.group_by_session():
        for turn_index, entry in enumerate(session):
            if turn_index and (entry.delay is not None or entry.timestamp is None):
                chains[-1].append(entry)
            else:
                chains.append([entry])
    return sorted(chains, key=lambda chain: chain[0].timestamp or 0)


def _assign_conversation_ids(chains: list[RequestChain], block_tokens: int) -> list[int]:
    """One ID per chain. Without a session_id, a prompt takes the ID of a prompt that it extends."""
    id_by_session: dict[int | str, int] = {}
    id_by_last_block: dict[int, int] = {}
    conversation_ids = []
    for index, (entry, *_) in enumerate(chains):
        if entry.session_id is not None:
            conversation_ids.append(id_by_session.setdefault(entry.session_id, index))
            continue
        # Skip block 0, which is often common to all prompts.
        block_ids = entry.hash_ids[1 : entry.input_length // block_tokens]
        match = next((block_id for block_id in reversed(block_ids) if block_id in id_by_last_block), None)
        conversation_ids.append(index if match is None else id_by_last_block.pop(match))
        if block_ids:
            id_by_last_block[block_ids[-1]] = conversation_ids[-1]
    return conversation_ids


def _normalize_timestamps(timestamps_ms: list[float], rng: Random) -> tuple[list[float], float]:
    """Shifts sorted `timestamps_ms` to start at 0, and returns them with their span.

    Quantized timestamps get uniform jitter of up to their resolution, so requests do not arrive in bursts.
    """
    distinct_ms = dict.fromkeys(timestamps_ms)
    intervals_ms = [later - earlier for earlier, later in pairwise(distinct_ms)]
    resolution_ms = min(median(intervals_ms), MAX_TIMESTAMP_RESOLUTION_MS) if intervals_ms else 1000.0
    is_quantized = len(timestamps_ms) >= 2 * len(distinct_ms) > 2
    origin_ms = timestamps_ms[0]
    normalized_ms = sorted(
        timestamp - origin_ms + is_quantized * rng.random() * resolution_ms for timestamp in timestamps_ms
    )
    return normalized_ms, timestamps_ms[-1] - origin_ms + resolution_ms
