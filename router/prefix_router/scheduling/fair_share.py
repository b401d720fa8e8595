"""Shares a saturated fleet among tenants, by GPU time divided by weight.

Each tenant has a virtual time, which its requests advance. A tenant may start a request while it is at most
one quantum ahead of every tenant that has requests queued. Idleness earns at most MAX_CREDIT_S.

Each model and priority class has its own virtual times. Otherwise a busier tenant elsewhere would keep every
tenant at the credit limit, where weights have no effect.
"""

from collections.abc import Collection, Iterable

from prefix_router.protocol.lru_cache import LruCache
from prefix_router.scheduling.request import Request

MAX_TENANTS = 10_000
QUANTUM_S = 1.0  # Within it, cache locality and deadlines decide the order.
MAX_CREDIT_S = 10.0

type ShareGroup = tuple[str | None, int]  # A model and a priority class.


class FairShare:
    def __init__(self) -> None:
        self._virtual_times: LruCache[tuple[ShareGroup, str], float] = LruCache(MAX_TENANTS)
        # MAX_CREDIT_S below the highest virtual time at which a request has started.
        self._min_virtual_times: LruCache[ShareGroup, float] = LruCache(MAX_TENANTS)

    def is_within_share(self, request: Request, queued_tenants: Collection[str]) -> bool:
        if not request.tenant:
            return True
        group = _get_group(request)
        lowest_s = min([self._get_virtual_time(group, tenant) for tenant in queued_tenants])
        return self._get_virtual_time(group, request.tenant) <= lowest_s + QUANTUM_S

    def list_eligible_tenants(self, group: ShareGroup, queued_tenants: Iterable[str]) -> list[str]:
        """Those that are within their share, lowest virtual time first. At least one must be queued."""
        ranked = sorted([(self._get_virtual_time(group, tenant), tenant) for tenant in queued_tenants])
        return [tenant for virtual_s, tenant in ranked if virtual_s <= ranked[0][0] + QUANTUM_S]

    def record_start(self, request: Request, gpu_s: float) -> None:
        group = _get_group(request)
        min_s = self._get_virtual_time(group, request.tenant) - MAX_CREDIT_S
        self._min_virtual_times.put(group, max(min_s, self._min_virtual_times.get(group, 0.0)))
        self.record_correction(request, gpu_s)

    def record_correction(self, request: Request, gpu_s: float) -> None:
        """The request took `gpu_s` more than `record_start` was told."""
        key = _get_group(request), request.tenant
        self._virtual_times.put(key, self._get_virtual_time(*key) + gpu_s / request.weight)

    def _get_virtual_time(self, group: ShareGroup, tenant: str) -> float:
        return max(self._virtual_times.get((group, tenant), 0.0), self._min_virtual_times.get(group, 0.0))


def _get_group(request: Request) -> ShareGroup:
    return request.prompt.model, request.priority_class
