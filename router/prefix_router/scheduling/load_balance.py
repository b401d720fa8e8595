"""Balancing by requests in flight, which several policies fall back on."""

from collections.abc import Sequence

from prefix_router.scheduling.replica import Replica

OVERLOAD_FACTOR = 1.5  # Times a replica's weighted share of the requests in flight.
OVERLOAD_SLACK = 4  # Requests. Among so few, imbalance is noise.


def find_least_loaded(replicas: Sequence[Replica]) -> Replica:
    return min(replicas, key=lambda r: (r.load.total_in_flight / r.weight, r.load.last_reserved_at))


def is_overloaded(replica: Replica, replicas: Sequence[Replica]) -> bool:
    excess = replica.load.total_in_flight - OVERLOAD_SLACK
    if excess <= 0:
        return False
    mean_load = sum([r.load.total_in_flight for r in replicas]) / sum([r.weight for r in replicas])
    return excess > OVERLOAD_FACTOR * mean_load * replica.weight
