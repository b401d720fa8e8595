"""Runs a Cluster in the test's own event loop, with no proxy or scheduler."""

import asyncio
from contextlib import asynccontextmanager

from loadtests.support.processes import TIMEOUT_S
from prefix_router.cluster.cluster import Cluster
from prefix_router.config.schema import Config, ReplicaConfig
from prefix_router.scheduling.events import EventBus
from prefix_router.scheduling.registry import ReplicaRegistry


@asynccontextmanager
async def run_cluster(**urls_by_name):
    """Yields the cluster and the registry that it writes."""
    config = Config(tuple(ReplicaConfig(url, name) for name, url in urls_by_name.items()))
    events = EventBus()
    registry = ReplicaRegistry(events)
    async with Cluster(config, registry, events) as cluster, asyncio.timeout(TIMEOUT_S):
        yield cluster, registry
