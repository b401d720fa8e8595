"""The built-in workloads. `chat` and `documents` are synthetic; the others replay a trace."""

from collections.abc import Iterator
from itertools import count
from math import ceil, inf, log
from random import Random

from prefix_router.simulation.profile import EngineProfile
from prefix_router.simulation.replay import build_closed_loop_workload, build_timed_workload
from prefix_router.simulation.traces import Trace
from prefix_router.simulation.workload import (
    MAX_DURATION_FACTOR,
    Workload,
    WorkloadError,
    WorkloadRequest,
    check_request_count,
    generate_user_requests,
)

WORKLOAD_NAMES = ("conversation", "agent", "rollout", "chat", "documents")
SYNTHETIC_WORKLOAD_NAMES = ("chat", "documents")
MAX_PAUSE_S_BY_WORKLOAD = {"agent": 60.0, "rollout": 6.0}  # These workloads are always closed-loop.
DEFAULT_DURATION_S = 600.0
DEFAULT_PROFILE = EngineProfile()

# Loads that roughly saturate eight replicas with DEFAULT_PROFILE.
SATURATING_LOAD_BY_WORKLOAD = {"chat": 1100, "documents": 16, "rollout": 56}
DEFAULT_SATURATING_LOAD = 64

CHAT_BLOCK_TOKENS = 64
CHAT_MEAN_PAUSE_S = 10.0
SYSTEM_PROMPT_COUNT = 10
SYSTEM_PROMPT_TOKENS = 2048

DOCUMENT_BLOCK_TOKENS = 512
DOCUMENT_POOL_SIZE = 300
MEAN_DOCUMENT_TOKENS = 15_000
MAX_DOCUMENT_TOKENS = 100_000
DOCUMENT_LENGTH_SIGMA = 0.8  # Document lengths are log-normal.
NEW_DOCUMENT_PROBABILITY = 1 / 3

BLOCK_IDS_PER_TEXT = 1024  # Each synthetic text has its own range of block IDs.


def build_workload(
    name: str, load: float, trace: Trace | None = None, duration_s: float | None = None, seed: int = 0
) -> Workload:
    """`load` is requests per second for `documents`, a speedup for a timed replay, and otherwise users.

    A `name` outside WORKLOAD_NAMES replays `trace` unmodified.
    """
    effective_duration_s = duration_s or DEFAULT_DURATION_S
    if name == "chat":
        return _build_chat_workload(ceil(load), effective_duration_s, seed)
    if name == "documents":
        return _build_document_workload(load, effective_duration_s, seed)
    if trace is None:
        raise WorkloadError(f"the {name} workload replays a trace, and no trace was given")
    if name in MAX_PAUSE_S_BY_WORKLOAD and trace.entries[0].session_id is None:
        raise WorkloadError(f"the {name} workload needs a trace with session_id, and {trace.name} has none")
    if name == "conversation" and not trace.has_timestamps:
        raise WorkloadError(f"the {name} workload needs a trace with timestamps, and {trace.name} has none")
    if _is_timed_replay(name, trace):
        return build_timed_workload(name, trace, load, duration_s, seed)
    max_pause_s = MAX_PAUSE_S_BY_WORKLOAD.get(name, inf)
    return build_closed_loop_workload(name, trace, ceil(load), max_pause_s, effective_duration_s, seed)


def get_default_load(name: str, trace: Trace | None, profile: EngineProfile = DEFAULT_PROFILE) -> float:
    """Returns 1 for a timed replay, and otherwise a load that roughly saturates eight `profile` replicas."""
    if trace and _is_timed_replay(name, trace):
        return 1
    default_prefill_s = DEFAULT_PROFILE.estimate_prefill_s(SYSTEM_PROMPT_TOKENS)
    relative_speed = min(1, default_prefill_s / profile.estimate_prefill_s(SYSTEM_PROMPT_TOKENS))
    return float(f"{relative_speed * SATURATING_LOAD_BY_WORKLOAD.get(name, DEFAULT_SATURATING_LOAD):.2g}")


def _is_timed_replay(name: str, trace: Trace) -> bool:
    return trace.has_timestamps and name not in MAX_PAUSE_S_BY_WORKLOAD


def _get_block_ids(text_id: int, token_count: int, block_tokens: int) -> list[int]:
    first_id = text_id * BLOCK_IDS_PER_TEXT
    return list(range(first_id, first_id + ceil(token_count / block_tokens)))


def _build_chat_workload(user_count: int, duration_s: float, seed: int) -> Workload:
    check_request_count(user_count * duration_s / CHAT_MEAN_PAUSE_S)

    def create_user(user_index: int) -> Iterator[WorkloadRequest]:
        rng = Random(f"{seed} {user_index}")
        session_ids = count(SYSTEM_PROMPT_COUNT + user_index, user_count)
        sessions = (_generate_chat_session(session_id, rng) for session_id in session_ids)
        return generate_user_requests(sessions, duration_s, rng)

    return Workload(
        "chat",
        user_count,
        "users",
        duration_s,
        CHAT_BLOCK_TOKENS,
        lambda: [create_user(index) for index in range(user_count)],
    )


def _generate_chat_session(session_id: int, rng: Random) -> list[WorkloadRequest]:
    zipf_weights = [1 / (rank + 1) for rank in range(SYSTEM_PROMPT_COUNT)]
    (system_prompt_id,) = rng.choices(range(SYSTEM_PROMPT_COUNT), zipf_weights)
    system_block_ids = _get_block_ids(system_prompt_id, SYSTEM_PROMPT_TOKENS, CHAT_BLOCK_TOKENS)
    requests, history_tokens = [], 0
    for _ in range(rng.randint(4, 20)):
        history_tokens += rng.randint(100, 500)
        block_ids = system_block_ids + _get_block_ids(session_id, history_tokens, CHAT_BLOCK_TOKENS)
        prompt_tokens, output_tokens = SYSTEM_PROMPT_TOKENS + history_tokens, rng.randint(100, 400)
        pause_s = rng.expovariate(1 / CHAT_MEAN_PAUSE_S)
        requests.append(WorkloadRequest(pause_s, block_ids, prompt_tokens, output_tokens, session_id))
        history_tokens += output_tokens
    return requests


def _build_document_workload(requests_per_s: float, duration_s: float, seed: int) -> Workload:
    """Poisson arrivals. Each request uses a pooled document, or a new one that replaces it in the pool."""
    check_request_count(requests_per_s * duration_s)
    rng = Random(seed)
    log_length_mean = log(MEAN_DOCUMENT_TOKENS) - DOCUMENT_LENGTH_SIGMA**2 / 2
    pool: dict[int, tuple[int, list[int]]] = {}  # index -> (document ID, block IDs)
    requests, arrival_s, text_ids = [], 0.0, count()
    while (arrival_s := arrival_s + rng.expovariate(requests_per_s)) < duration_s * MAX_DURATION_FACTOR:
        index = rng.randrange(DOCUMENT_POOL_SIZE)
        if index not in pool or rng.random() < NEW_DOCUMENT_PROBABILITY:
            token_count = min(
                int(rng.lognormvariate(log_length_mean, DOCUMENT_LENGTH_SIGMA)), MAX_DOCUMENT_TOKENS
            )
            document_id = next(text_ids)
            pool[index] = document_id, _get_block_ids(document_id, token_count, DOCUMENT_BLOCK_TOKENS)
        document_id, block_ids = pool[index]
        question_tokens = rng.randint(20, 200)
        prompt_tokens = len(block_ids) * DOCUMENT_BLOCK_TOKENS + question_tokens
        block_ids = block_ids + _get_block_ids(next(text_ids), question_tokens, DOCUMENT_BLOCK_TOKENS)
        requests.append(
            WorkloadRequest(arrival_s, block_ids, prompt_tokens, rng.randint(50, 250), document_id)
        )
    return Workload(
        "documents",
        requests_per_s,
        "requests/s",
        duration_s,
        DOCUMENT_BLOCK_TOKENS,
        lambda: [iter([request]) for request in requests],
    )
