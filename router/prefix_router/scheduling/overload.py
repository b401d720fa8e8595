"""Keeps some requests on time when the queue has more work than the fleet can start within `max_hold`.

Late requests then leave the queue faster than the engines finish them. Spread evenly, they would give every
engine a backlog in which no request can be on time. So they avoid one replica in PROTECTED_RATIO.
"""

from collections.abc import Sequence
from math import ceil

from prefix_router.scheduling.eligibility import filter_candidates
from prefix_router.scheduling.policy import Selection
from prefix_router.scheduling.registry import ReplicaRegistry
from prefix_router.scheduling.replica import Replica
from prefix_router.scheduling.request import Request

PROTECTED_RATIO = 4


def find_overflow_replicas(
    registry: ReplicaRegistry, request: Request, selection: Selection
) -> Sequence[Replica]:
    """The replicas to which the late `request` is restricted. Empty if `selection` stands."""
    forecast, replica = selection.forecast, selection.replica
    if (
        not (forecast and (replica.load.on_time or forecast.queued_s))
        or 2 * forecast.match.hit_bytes > request.prompt_bytes
    ):
        return ()
    candidates = filter_candidates(registry, request)  # In name order, so all routers protect the same ones.
    protected_count = ceil(len(candidates) / PROTECTED_RATIO)
    return candidates[protected_count:] if replica in candidates[:protected_count] else ()
