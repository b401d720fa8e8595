"""Events that the cluster package publishes."""

from prefix_router.scheduling.events import Event


class ClusterChanged(Event, gc=False):
    """`Cluster.config` or `Cluster.endpoints` was replaced. It precedes the registry's update."""


class EngineProcessSeen(Event, gc=False):
    """A replica's process start time became known or changed, or a restart was inferred."""

    replica: str
    started_at: float | None
    has_restarted: bool


class HealthChanged(Event, gc=False):
    """A replica's health state changed, or its ejection began or ended."""

    replica: str


class ModelsChanged(Event, gc=False):
    """A server's list of models changed."""


class RankCountChanged(Event, gc=False):
    """A server's number of data-parallel ranks changed, so its endpoints must be rebuilt."""
