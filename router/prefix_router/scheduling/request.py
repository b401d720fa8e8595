"""A client's request, as the scheduler sees it."""

import msgspec
from xxhash import xxh3_64_intdigest

from prefix_router.protocol.prompt import Prompt
from prefix_router.scheduling.slo import DEFAULT_SLO, Slo


class Request(msgspec.Struct, frozen=True, eq=False, gc=False):
    """Immutable, and shared by all its attempts. Compared by identity, since clients choose `id`."""

    prompt: Prompt
    arrived_at: float = 0.0
    id: str = ""
    tenant: str = ""
    priority: int = 0  # Lower goes first, within a tenant.
    conversation_key: int | None = None  # From `hash_conversation`.
    body_bytes: int = 0
    pinned_replica: str | None = None  # The only one that can serve it, because it stores a response.
    isolated_route: str | None = None  # For a tenant: the route on which the replica must honor cache_salt.
    slo: Slo = DEFAULT_SLO
    priority_class: int = 0  # Lower goes first, across tenants.
    weight: float = 1.0  # Its tenant's share of a saturated fleet.
    max_hold_s: float | None = None  # Its tenant's, if that overrides the scheduler's.

    @property
    def prompt_bytes(self) -> int:
        return self.prompt.blocks.size if self.prompt.blocks else 0


def hash_conversation(tenant: str, conversation_id: str) -> int:
    return xxh3_64_intdigest(ascii((tenant, conversation_id)).encode())
