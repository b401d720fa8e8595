"""Why a request cannot be scheduled."""


class SchedulingError(Exception):
    pass


class UnknownModelError(SchedulingError):
    """No configured replica serves the model."""


class NoReplicaError(SchedulingError):
    """Every replica that could serve the request is unhealthy, draining or already attempted."""


class NoIsolatedReplicaError(NoReplicaError):
    """Replicas could serve the request, but none of them is verified to isolate tenants on its route."""


class QueueFullError(SchedulingError):
    """The request has to wait, and the queue is at its limit."""


class MaxHoldError(SchedulingError):
    """With `on_max_hold: reject`: the request could not start within its `max_hold`."""

    def __init__(self, retry_after_s: float) -> None:
        self.retry_after_s = retry_after_s
