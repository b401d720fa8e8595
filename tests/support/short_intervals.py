"""Runs `prefix-router` with shortened intervals, unchanged timeouts and a fake DNS resolver."""

import os

from loadtests.support import fake_dns
from prefix_router.cluster import cluster, health
from prefix_router.config import reloader
from prefix_router.replication import redis_sync
from prefix_router.server import supervisor


def override_constants(module, **values):
    """Raises AttributeError for a name that `module` lacks, so that a rename cannot disable an override."""
    for name, value in values.items():
        if not hasattr(module, name):
            raise AttributeError(f"Cannot override {module.__name__}.{name}: it does not exist")
        setattr(module, name, value)


override_constants(cluster, TICK_INTERVAL_S=0.03, MIN_POLL_INTERVAL_S=0.1, DNS_INTERVAL_S=0.1)
override_constants(
    health,
    PROBE_INTERVAL_S=0.2,
    INITIAL_BACKOFF_S=0.2,
    TRIAL_INTERVAL_S=0.2,
    STALL_TIMEOUT_S=float(os.environ.get("STALL_TIMEOUT_S", health.STALL_TIMEOUT_S)),
)
override_constants(
    redis_sync,
    HEARTBEAT_INTERVAL_S=0.2,
    RETRY_INTERVAL_S=0.2,
    MAX_RETRY_INTERVAL_S=0.2,
    RECOVERY_WINDOW_S=0.2,
)
override_constants(reloader, POLL_INTERVAL_S=0.03)
override_constants(supervisor, MAX_MISSED_HEARTBEATS=int(os.environ.get("MAX_MISSED_HEARTBEATS", 2000)))

fake_dns.main()
