"""One use of one replica by a request."""

from enum import Enum, auto

import msgspec

from prefix_router.protocol.api import Usage
from prefix_router.scheduling.affinity import Hint
from prefix_router.scheduling.policy import Reason, Selection
from prefix_router.scheduling.replica import Replica
from prefix_router.scheduling.request import Request
from prefix_router.scheduling.reservation import Reservation


class Outcome(Enum):
    SUCCEEDED = auto()  # A 2xx response arrived complete.
    REJECTED = auto()  # The replica refused the request: a 3xx or 4xx, or a 503.
    FAILED = auto()  # Any other 5xx, an error event, or a response that was cut off or aborted.
    UNDELIVERED = auto()  # The replica never received the whole request.
    CANCELLED = auto()  # The client disconnected.


class Attempt(msgspec.Struct, eq=False, gc=False):
    """Only the scheduler writes it. `Scheduler.finish_attempt` must be called exactly once for each."""

    request: Request
    replica: Replica
    reason: Reason
    selection: Selection  # What the policy compared.
    reservation: Reservation
    started_at: float
    previous: Attempt | None  # The attempt that this one retries.
    previous_owner: str | None  # The replica that had its conversation before.
    hint: Hint
    is_placement_deferred: bool = False  # Other routers learn of it only once the replica accepts it.
    first_token_at: float | None = None  # Only for a streamed response.
    outcome: Outcome | None = None
    usage: Usage | None = None
    response_bytes: int = 0
    output_tokens: float = 0.0  # From `usage`, or else estimated.
    charged_s: float = 0.0  # The GPU time that its tenant was charged when it started.

    def list_attempted_replicas(self) -> list[str]:
        """The replicas of the earlier attempts and of this one, in order."""
        earlier = self.previous.list_attempted_replicas() if self.previous else []
        return [*earlier, self.replica.name]
