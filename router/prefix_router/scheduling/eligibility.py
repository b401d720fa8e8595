"""The filter step: which replicas may serve a request."""

from collections.abc import Collection, Sequence
from math import inf

from prefix_router.scheduling.errors import NoIsolatedReplicaError, NoReplicaError, UnknownModelError
from prefix_router.scheduling.registry import ReplicaRegistry
from prefix_router.scheduling.replica import Replica
from prefix_router.scheduling.request import Request

MAX_PROMPT_SHARE = 0.75  # Of a context. The rest is for the output, and for error in estimating tokens.


def filter_candidates(
    registry: ReplicaRegistry, request: Request, excluded: Collection[str] = ()
) -> Sequence[Replica]:
    """Raises a SchedulingError if there is none. `excluded` names the replicas already attempted."""
    route = request.isolated_route
    if candidates := _find_candidates(registry, request, route, excluded):
        return (
            _filter_by_context(candidates, request.prompt_bytes)
            if registry.has_mixed_contexts
            else candidates
        )
    if route and _find_candidates(registry, request, None, excluded):
        raise NoIsolatedReplicaError
    replicas = registry.replicas.values()
    if request.pinned_replica or not replicas or any(r.serves_model(request.prompt.model) for r in replicas):
        raise NoReplicaError
    raise UnknownModelError


def _find_candidates(
    registry: ReplicaRegistry, request: Request, route: str | None, excluded: Collection[str]
) -> Sequence[Replica]:
    if request.pinned_replica:
        # A draining replica still serves the responses that it stores.
        pinned = registry.replicas.get(request.pinned_replica)
        is_eligible = pinned and pinned.is_healthy and (route is None or route in pinned.isolated_routes)
        candidates: Sequence[Replica] = [pinned] if pinned and is_eligible else []
    else:
        candidates = registry.get_pool(request.prompt.model, route)
    return [replica for replica in candidates if replica.name not in excluded] if excluded else candidates


def _filter_by_context(replicas: Sequence[Replica], size: int) -> Sequence[Replica]:
    """Those whose context fits the prompt, or else those with the longest."""
    longest = max([replica.context_tokens or inf for replica in replicas])
    # Only the longest replicas are sure to get the requests that correct an estimate, so theirs is used.
    bytes_per_token = min(
        [r.token_estimator.bytes_per_token for r in replicas if (r.context_tokens or inf) == longest]
    )
    required_tokens = min(longest, size / bytes_per_token / MAX_PROMPT_SHARE)
    return [replica for replica in replicas if (replica.context_tokens or inf) >= required_tokens]
