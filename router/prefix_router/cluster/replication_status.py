"""The state of Redis replication, for the packages that must not import the replication package."""

from typing import Protocol


class ReplicationStatus(Protocol):
    error: str | None  # Why replication is degraded, or None if it is not.

    @property
    def peer_count(self) -> int:
        """The number of other workers and routers that are publishing."""

    @property
    def may_lack_pins(self) -> bool:
        """Whether Redis or another router may have response pins that this router has not received."""
