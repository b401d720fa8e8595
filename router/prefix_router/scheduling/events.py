"""Typed events, and the synchronous bus on which a worker's components publish and receive them.

Handlers run in the publisher's call, so they must be quick. They must not depend on one another's order.
"""

from collections.abc import Callable
from typing import Any

import msgspec

from prefix_router.protocol.routes import Route
from prefix_router.scheduling.attempt import Attempt
from prefix_router.scheduling.placement import PlacementRecord
from prefix_router.scheduling.request import Request


class EventBus:
    def __init__(self) -> None:
        self._handlers: dict[type, list[Callable[[Any], None]]] = {}

    def subscribe[E](self, event_type: type[E], handler: Callable[[E], None]) -> None:
        self._handlers.setdefault(event_type, []).append(handler)

    def has_subscribers(self, event_type: type) -> bool:
        """Lets a publisher skip building an event."""
        return event_type in self._handlers

    def publish(self, event: object) -> None:
        for handler in self._handlers.get(type(event), ()):
            handler(event)


class Event(msgspec.Struct, gc=False):
    pass


class AttemptStarted(Event, gc=False):
    attempt: Attempt


class PlacementRecorded(Event, gc=False):
    """This router sent a prompt to a replica, and other routers should know."""

    record: PlacementRecord


class RemotePlacementApplied(Event, gc=False):
    record: PlacementRecord


class LoadChanged(Event, gc=False):
    """This router's requests in flight or queued have changed."""


class ReplicasChanged(Event, gc=False):
    """A replica was added or removed, or changed in which requests it can serve."""


class RemoteLoadChanged(Event, gc=False):
    pass


class ScheduleRequested(Event, gc=False):
    """Something other than a call to the scheduler may have made a queued request runnable."""


class RequestFinished(Event, gc=False):
    """Published for every HTTP request, however it ended."""

    request_id: str
    route: Route
    tenant: str
    status: int  # 0 if the client disconnected before any response.
    arrived_at: float
    finished_at: float
    request: Request | None = None  # None if it never reached the scheduler.
    attempt: Attempt | None = None  # The last one.
    queued_s: float = 0.0
    response_tail: bytes | bytearray = b""
    traceparent: bytes | None = None
