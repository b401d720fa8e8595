"""The observed state of one replica, which is a server or one of its data-parallel ranks."""

from typing import Protocol

from prefix_router.cluster.health import Health
from prefix_router.config.schema import ReplicaConfig
from prefix_router.protocol.engine_metrics import EngineMetrics
from prefix_router.protocol.model_list import Models
from prefix_router.protocol.prompt import Prompt
from prefix_router.protocol.served_models import fingerprint_models
from prefix_router.scheduling.attempt import Attempt


class AttemptTracker(Protocol):
    """Ties a replica's KV events to the attempts that caused them."""

    def track_attempt(self, attempt: Attempt) -> str | None:
        """Returns the X-Session-ID to send, if any."""

    def finish_attempt(self, attempt: Attempt) -> None: ...


class Endpoint:
    """The proxy reports each attempt through these methods, except a 4xx and a client disconnect."""

    def __init__(self, config: ReplicaConfig, health: Health) -> None:
        self.config = config
        self.health = health
        self.models: Models | None = None  # None until /v1/models has been read.
        self.models_fingerprint = fingerprint_models(None)
        self.metrics = EngineMetrics()  # From the latest successful scrape.
        self.was_unreachable = False  # Since the last successful scrape, so it may have restarted.
        self.attempt_tracker: AttemptTracker | None = None  # Set while the replica publishes KV events.

    @property
    def model(self) -> str | None:
        """The base model's ID, if it is known."""
        return self.models[0]["id"] if self.models else None

    def record_request(self) -> None:
        """A request was assigned to this replica."""
        self.health.record_request()

    def mark_unreachable(self) -> None:
        """A connection attempt failed."""
        self.was_unreachable = True
        self.health.mark_down("a connection to it failed")

    def record_busy_response(self) -> None:
        """It returned a 503, as it does when its queue is full."""
        self.health.record_busy_response()

    def record_success(self) -> None:
        """A request that runs the model got a complete 2xx response."""
        self.health.record_success()

    def record_failure(self, prompt: Prompt) -> None:
        """It returned a 5xx other than 503, sent an error event, or truncated a response."""
        self.health.record_failure(prompt.blocks.hashes[-1] if prompt.blocks else 0)
