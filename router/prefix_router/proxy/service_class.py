"""How the configuration has a tenant's requests scheduled."""

import msgspec

from prefix_router.config.schema import Config
from prefix_router.scheduling.slo import DEFAULT_SLO, Slo


class ServiceClass(msgspec.Struct, frozen=True, gc=False):
    slo: Slo
    priority: int | None = None  # None without tenants: the request's own priority is its class.
    weight: float = 1.0
    max_hold_s: float | None = None


def build_service_classes(config: Config) -> dict[str, ServiceClass]:
    """By tenant name, with "" for requests that have no tenant."""
    slo = config.slo.resolve(DEFAULT_SLO)
    return {
        name: ServiceClass(tenant.slo.resolve(slo), tenant.priority, tenant.weight, tenant.max_hold)
        for name, tenant in config.tenants.items()
    } | {"": ServiceClass(slo, 0 if config.tenants else None)}
