"""Maps each stored response to the replica that stores it and the tenant that owns it."""

import time
from collections import OrderedDict, deque
from hashlib import blake2b

import msgspec

from prefix_router.scheduling.events import Event, EventBus

MAX_PINS = 100_000
RENEWALS_PER_WRITE = 4  # Bounds the time for which one write blocks the event loop.


class ResponsePin(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """The order of the fields is part of Redis state v1."""

    digest: bytes  # Of the response ID, which a client may choose, with any length.
    replica: str
    tenant: str
    created_at: float  # If two tenants pin one ID concurrently, every router keeps the earlier pin.


class ResponsePinned(Event, gc=False):
    """This router created or renewed a pin, which must be replicated."""

    pin: ResponsePin


class ResponseAffinity:
    """At MAX_PINS, the tenant with the most pins loses its oldest, so none can evict a smaller tenant's.

    Redis keeps the newest MAX_PINS regardless of tenant. So every MAX_PINS / 2 writes, up to MAX_PINS / 4
    pins of the smallest tenants are queued, and the following writes publish them again before they age out.
    """

    def __init__(self, events: EventBus) -> None:
        self._events = events
        self._pins: dict[bytes, ResponsePin] = {}
        self._digests_by_tenant: dict[str, OrderedDict[bytes, None]] = {}  # Oldest first.
        self._renewal_queue: deque[bytes] = deque()
        self._writes_since_queueing = 0

    def put(self, response_id: str, replica: str, tenant: str) -> None:
        digest = _hash_response_id(response_id)
        existing = self._pins.get(digest)
        pin = ResponsePin(digest, replica, tenant, existing.created_at if existing else time.time())
        self._insert_pin(pin)
        self._events.publish(ResponsePinned(pin))

    def get(self, response_id: str) -> ResponsePin | None:
        return self._pins.get(_hash_response_id(response_id))

    def apply_remote_pin(self, pin: ResponsePin) -> None:
        existing = self._pins.get(pin.digest)
        if pin != existing and (
            existing is None or existing.tenant == pin.tenant or pin.created_at <= existing.created_at
        ):
            self._insert_pin(pin)

    def _insert_pin(self, pin: ResponsePin) -> None:
        if pin.digest in self._pins:
            self._remove_pin(pin.digest)
        self._pins[pin.digest] = pin
        self._digests_by_tenant.setdefault(pin.tenant, OrderedDict())[pin.digest] = None
        if len(self._pins) > MAX_PINS:
            largest = max(self._digests_by_tenant.values(), key=len)
            self._remove_pin(next(iter(largest)))
        self._writes_since_queueing += 1
        if self._writes_since_queueing >= MAX_PINS // 2:
            self._queue_renewals()
        if self._renewal_queue:
            self._publish_renewals()

    def _remove_pin(self, digest: bytes) -> None:
        tenant = self._pins.pop(digest).tenant
        del self._digests_by_tenant[tenant][digest]
        if not self._digests_by_tenant[tenant]:
            del self._digests_by_tenant[tenant]

    def _queue_renewals(self) -> None:
        self._writes_since_queueing = 0
        for digests in sorted(self._digests_by_tenant.values(), key=len):
            if len(self._renewal_queue) + len(digests) > MAX_PINS // 4:
                return
            self._renewal_queue.extend(digests)

    def _publish_renewals(self) -> None:
        for _ in range(min(RENEWALS_PER_WRITE, len(self._renewal_queue))):
            if pin := self._pins.get(self._renewal_queue.popleft()):  # It may have been evicted since.
                self._events.publish(ResponsePinned(pin))


def _hash_response_id(response_id: str) -> bytes:
    return blake2b(response_id.encode(errors="surrogatepass"), digest_size=16).digest()
