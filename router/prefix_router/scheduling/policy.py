"""The interface of a routing policy: it picks one of the eligible replicas for a request."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from types import MappingProxyType
from typing import Protocol

import msgspec

from prefix_router.kvcache.tiers import PrefixMatch
from prefix_router.scheduling.affinity import AffinityTable, Hint
from prefix_router.scheduling.forecast import Forecast
from prefix_router.scheduling.replica import Replica
from prefix_router.scheduling.request import Request


class Reason(StrEnum):
    """Why a request went to its replica. Sent as X-Router-Reason."""

    PREFIX = "prefix"  # No replica caches more of the prompt.
    CONVERSATION = "conversation"  # Its conversation ID was last seen there.
    NEW = "new"  # No replica caches any of the prompt.
    LOAD = "load"  # Another replica cached more, or owned the conversation, but was too busy.
    PINNED = "pinned"  # Only that replica has the stored response.
    RING = "ring"
    LEAST_LOAD = "least_load"
    ROUND_ROBIN = "round_robin"


class Selection(msgspec.Struct, frozen=True, gc=False):
    """A policy's choice, with its intermediate results."""

    replica: Replica
    reason: Reason
    matches: Mapping[Replica, PrefixMatch] = MappingProxyType({})  # For the replicas that it looked up.
    max_cached_bytes: int = 0  # Among `matches`.
    costs: Mapping[Replica, float] | None = None  # In seconds.
    first_turn_prefix: int | None = None  # For a first turn: the hash of its last block that is cached.
    has_interleaved_turns: bool = False  # Another request came between this one and its previous turn.
    forecast: Forecast | None = None  # On `replica`. Without one, the request is never queued.
    previous_use: Hint | None = None  # Of its prefix, whether or not that is still cached.


class Policy(Protocol):
    def select(
        self, request: Request, candidates: Sequence[Replica], affinity: AffinityTable, now: float
    ) -> Selection:
        """Must not change its arguments. It is called again each time a queued request is reconsidered."""
