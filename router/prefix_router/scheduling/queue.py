"""The requests that wait in the router: their order, their timers, and the limits on how many there may be.

Each model has its own queue. In it, the lowest priority class goes first; then the tenants that have had
least GPU time for their weight; then a tenant's own lowest `priority`; then requests that can still be on
time; then the shortest prefill, with aging.
"""

from bisect import bisect_left, insort
from collections import Counter
from heapq import heapify, heappop, heappush
from itertools import count

import msgspec

from prefix_router.scheduling.errors import QueueFullError
from prefix_router.scheduling.fair_share import FairShare
from prefix_router.scheduling.request import Request

MAX_QUEUED_REQUESTS = 10_000
MAX_QUEUED_BYTES = 512 << 20  # Of bodies and prompt text.
AGING_RATE = 0.05  # Waiting 20 s moves a request ahead of those with 1 s less prefill.
LOOKAHEAD = 3  # If this many consecutive on-time or late requests must wait, the rest are assumed to.


class QueueEntry(msgspec.Struct, order=True, gc=False):
    priority: int
    is_late: bool
    rank: float
    serial: int  # Unique, so the fields below are never compared.
    request: Request
    gpu_s: float  # As predicted when it was queued.
    expires_at: float  # Just before its `max_hold`.
    latest_start_at: float = 0.0  # For its first token to be on time.
    timer_at: float = 0.0


class ModelQueue:
    def __init__(self) -> None:
        self.by_class: dict[int, dict[str, list[QueueEntry]]] = {}  # By priority class, then by tenant.
        self.gpu_s = 0.0


class RequestQueue:
    def __init__(self, fair_share: FairShare) -> None:
        self.entries: dict[Request, QueueEntry] = {}  # In order of arrival.
        self.models: dict[str | None, ModelQueue] = {}
        self._fair_share = fair_share
        self._timers: list[tuple[float, int, QueueEntry]] = []  # A heap. Some are stale.
        self._request_counts: Counter[str] = Counter()  # By tenant, like the next.
        self._memory_bytes: Counter[str] = Counter()
        self._total_memory_bytes = 0
        self._serials = count()

    def has_turn(self, request: Request) -> bool:
        """Whether no queued request of a more urgent class, or of a tenant with less service, goes first."""
        model_queue = self.models.get(request.prompt.model)
        if model_queue is None or request.priority_class < (best_class := min(model_queue.by_class)):
            return True
        tenants = model_queue.by_class[best_class]
        own_entries = tenants.get(request.tenant)
        return (
            request.priority_class == best_class
            and not (own_entries and own_entries[0].priority < request.priority)
            and self._fair_share.is_within_share(request, tenants)
        )

    def list_next_entries(self, model: str | None) -> list[QueueEntry]:
        """The few entries that may start next, in order."""
        if (model_queue := self.models.get(model)) is None:
            return []
        best_class, result = min(model_queue.by_class), []
        tenants = model_queue.by_class[best_class]
        for tenant in self._fair_share.list_eligible_tenants((model, best_class), tenants)[:LOOKAHEAD]:
            entries = tenants[tenant]
            priority = entries[0].priority
            late_index = bisect_left(entries, (priority, True), key=lambda e: (e.priority, e.is_late))
            result += entries[: min(late_index, LOOKAHEAD)]
            result += [e for e in entries[late_index : late_index + LOOKAHEAD] if e.priority == priority]
        return result

    def get_backlog_s(self, model: str | None) -> float:
        """The GPU time that the model's queued requests need."""
        return model_queue.gpu_s if (model_queue := self.models.get(model)) else 0.0

    def add(self, request: Request, prefill_s: float, gpu_s: float, expires_at: float) -> QueueEntry:
        tenant = request.tenant
        request_count = len(self.entries) + 1
        memory_bytes = self._total_memory_bytes + _get_memory_bytes(request)
        if tenant:  # A tenant must leave as much free as it takes, so none can starve the others.
            request_count += self._request_counts[tenant]
            memory_bytes += self._memory_bytes[tenant]
        if request_count > MAX_QUEUED_REQUESTS or memory_bytes > MAX_QUEUED_BYTES:
            limit = f"{MAX_QUEUED_REQUESTS} requests or {MAX_QUEUED_BYTES >> 20} MiB"
            raise QueueFullError(f"the request queue is full ({limit}, of which a tenant may take half)")
        rank = prefill_s + AGING_RATE * request.arrived_at
        entry = QueueEntry(request.priority, False, rank, next(self._serials), request, gpu_s, expires_at)
        self.entries[request] = entry
        model_queue = self.models.get(request.prompt.model) or ModelQueue()
        self.models[request.prompt.model] = model_queue
        insort(model_queue.by_class.setdefault(request.priority_class, {}).setdefault(tenant, []), entry)
        self._update_totals(entry, model_queue, 1)
        return entry

    def discard(self, request: Request) -> None:
        entry = self.entries.pop(request, None)
        if entry is None:
            return
        model_queue = self.models[request.prompt.model]
        tenants = model_queue.by_class[request.priority_class]
        entries = tenants[request.tenant]
        del entries[bisect_left(entries, entry)]
        self._update_totals(entry, model_queue, -1)
        if not entries:
            del tenants[request.tenant]
        if not tenants:
            del model_queue.by_class[request.priority_class]
        if not model_queue.by_class:
            del self.models[request.prompt.model]
        if len(self._timers) > 2 * len(self.entries):  # A stale timer would keep its prompt in memory.
            self._timers = [(e.timer_at, e.serial, e) for e in self.entries.values()]
            heapify(self._timers)

    def mark_late(self, entry: QueueEntry) -> None:
        request = entry.request
        entries = self.models[request.prompt.model].by_class[request.priority_class][request.tenant]
        del entries[bisect_left(entries, entry)]
        entry.is_late = True
        insort(entries, entry)

    def set_timer(self, entry: QueueEntry, when: float) -> None:
        entry.timer_at = when
        heappush(self._timers, (when, entry.serial, entry))

    @property
    def next_timer_at(self) -> float | None:
        while self._timers:
            when, _, entry = self._timers[0]
            if when == entry.timer_at and entry.request in self.entries:
                return when
            heappop(self._timers)
        return None

    def pop_due_entry(self, now: float) -> QueueEntry | None:
        """The caller must discard the entry, or set its next timer."""
        when = self.next_timer_at
        return heappop(self._timers)[2] if when is not None and when <= now else None

    def _update_totals(self, entry: QueueEntry, model_queue: ModelQueue, sign: int) -> None:
        tenant, memory_bytes = entry.request.tenant, sign * _get_memory_bytes(entry.request)
        model_queue.gpu_s += sign * entry.gpu_s
        self._total_memory_bytes += memory_bytes
        self._memory_bytes[tenant] += memory_bytes
        self._request_counts[tenant] += sign
        if not self._request_counts[tenant]:
            del self._request_counts[tenant], self._memory_bytes[tenant]


def _get_memory_bytes(request: Request) -> int:
    return request.body_bytes + request.prompt_bytes
