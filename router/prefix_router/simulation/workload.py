"""The workload types that the simulator and the load tests replay."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from random import Random

import msgspec
from xxhash import xxh3_64_hexdigest

BYTES_PER_TOKEN = 4
WARM_UP_FRACTION = 0.2
# Requests keep arriving until every measured request has finished, up to this multiple of duration_s.
MAX_DURATION_FACTOR = 1.5
MAX_REQUESTS = 2_000_000


class WorkloadError(Exception):
    """The workload cannot be built from the given parameters."""


def check_request_count(request_count: float) -> None:
    if request_count > MAX_REQUESTS:
        raise WorkloadError(
            f"the workload has about {request_count:,.0f} requests, and the limit is {MAX_REQUESTS:,}: "
            "lower the load or the duration"
        )


class WorkloadRequest(msgspec.Struct, gc=False):
    pause_s: float  # Delay after the user's previous response ends, or after time 0 for its first request.
    block_ids: list[int]  # One per block, including a partial last block. Equal IDs imply equal prefixes.
    prompt_tokens: int
    output_tokens: int
    session_id: int
    output_block_ids: tuple[int, ...] = ()  # IDs of the blocks after the prompt's last full block, if known.


@dataclass(frozen=True)
class Workload:
    """Each user has one request in flight at a time. An open-loop workload has one user per request."""

    name: str
    load: float
    load_unit: str
    duration_s: float
    block_tokens: int
    create_users: Callable[[], list[Iterator[WorkloadRequest]]]  # Every call returns the same requests.
    warm_up_fraction: float = WARM_UP_FRACTION

    @property
    def measured_duration_s(self) -> float:
        return self.duration_s * (1 - self.warm_up_fraction)

    def render_prompt(self, request: WorkloadRequest) -> bytes:
        """Renders a prompt. Two prompts have an equal block exactly where their `block_ids` are equal."""
        repeat_count = self.block_tokens * BYTES_PER_TOKEN // 16  # A hex digest has 16 characters.
        blocks = [xxh3_64_hexdigest(b"", block_id).encode() * repeat_count for block_id in request.block_ids]
        blocks[-1] = blocks[-1][: ((request.prompt_tokens - 1) % self.block_tokens + 1) * BYTES_PER_TOKEN]
        return b"".join(blocks)

    def get_full_block_ids(self, request: WorkloadRequest) -> list[int]:
        return request.block_ids[: request.prompt_tokens // self.block_tokens]


def generate_user_requests(
    sessions: Iterator[list[WorkloadRequest]], duration_s: float, rng: Random
) -> Iterator[WorkloadRequest]:
    """Chains `sessions` into one user's requests.

    The user starts at a random turn of its first session, at a random time in the first half of the warm-up,
    so that the load reaches steady state quickly.
    """
    session = next(sessions)
    first_request, *later_requests = session[rng.randrange(len(session)) :]
    yield msgspec.structs.replace(first_request, pause_s=rng.uniform(0, duration_s * WARM_UP_FRACTION / 2))
    yield from later_requests
    for session in sessions:
        yield from session
