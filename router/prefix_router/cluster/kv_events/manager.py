"""Asks each replica for its KV event publisher, and keeps the subscriptions in step with the cluster."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import count
from math import inf

import aiohttp

from prefix_router.cluster import probes
from prefix_router.cluster.cluster import Cluster
from prefix_router.cluster.endpoint import Endpoint
from prefix_router.cluster.events import ClusterChanged, EngineProcessSeen, HealthChanged
from prefix_router.cluster.kv_events.messages import SubscriptionUpdate
from prefix_router.cluster.kv_events.replica_events import ReplicaEvents
from prefix_router.cluster.kv_events.status import KvEventState, KvEventStatus, KvEventStatusChanged
from prefix_router.cluster.kv_events.subscriber_process import SubscriberProcess
from prefix_router.protocol.kv_events import (
    EVENT_SOURCES_PATH,
    EventSource,
    parse_event_sources,
    resolve_source,
)
from prefix_router.scheduling.events import EventBus
from prefix_router.scheduling.scheduler import Scheduler

TICK_INTERVAL_S = 0.5
DISCOVERY_INTERVAL_S = 2.0  # After a failure, or while a subscription is not live: its port may have changed.
MAX_STARTUP_WAIT_S = 5.0  # For the first replays.
STARTUP_POLL_INTERVAL_S = 0.01

log = logging.getLogger(__name__)


class KvEventManager:
    """Construct it after entering the Cluster."""

    def __init__(self, cluster: Cluster, scheduler: Scheduler, events: EventBus) -> None:
        self._cluster = cluster
        self._scheduler = scheduler
        self._events = events
        self._process = SubscriberProcess(self._on_update)
        self._replicas: dict[int, ReplicaEvents] = {}  # By subscription ID.
        self._subscription_ids: dict[Endpoint, int] = {}
        self._id_counter = count()
        self._next_discovery_at: dict[Endpoint, float] = {}
        self._statuses: dict[str, KvEventStatus] = {}  # As last published.
        events.subscribe(ClusterChanged, self._on_cluster_changed)
        events.subscribe(HealthChanged, lambda event: self._schedule_discovery(event.replica))
        events.subscribe(EngineProcessSeen, lambda event: self._schedule_discovery(event.replica))

    @asynccontextmanager
    async def run(self) -> AsyncIterator[None]:
        """Enters once the first replays have ended, so that a restarted router knows the conversations."""
        async with probes.create_session() as session, asyncio.TaskGroup() as group:
            await asyncio.gather(*[self._discover_source(session, e) for e in self._pop_due_endpoints()])
            tasks = [group.create_task(self._process.run()), group.create_task(self._tick_forever(session))]
            deadline = time.monotonic() + MAX_STARTUP_WAIT_S
            while time.monotonic() < deadline and self._is_connecting():  # noqa: ASYNC110
                await asyncio.sleep(STARTUP_POLL_INTERVAL_S)
            self._publish_statuses()
            yield
            for task in tasks:
                task.cancel()

    def _is_connecting(self) -> bool:
        return any(replica.state is KvEventState.CONNECTING for replica in self._replicas.values())

    async def _tick_forever(self, session: aiohttp.ClientSession) -> None:
        async with asyncio.TaskGroup() as discoveries:
            while True:
                await asyncio.sleep(TICK_INTERVAL_S)
                for replica in self._replicas.values():
                    replica.advance_time()
                self._publish_statuses()
                for endpoint in self._pop_due_endpoints():
                    discoveries.create_task(self._discover_source(session, endpoint))

    def _pop_due_endpoints(self) -> list[Endpoint]:
        now = time.monotonic()
        for replica in self._replicas.values():
            if (
                replica.state is not KvEventState.LIVE
                and self._next_discovery_at.get(replica.endpoint) == inf
            ):
                self._next_discovery_at[replica.endpoint] = now + DISCOVERY_INTERVAL_S
        due_endpoints = [
            endpoint
            for endpoint in self._cluster.endpoints.values()
            if self._next_discovery_at.get(endpoint, 0) <= now and endpoint.health.is_usable
        ]
        self._next_discovery_at.update(dict.fromkeys(due_endpoints, inf))
        return due_endpoints

    def _schedule_discovery(self, name: str) -> None:
        if endpoint := self._cluster.endpoints.get(name):
            self._next_discovery_at.pop(endpoint, None)

    async def _discover_source(self, session: aiohttp.ClientSession, endpoint: Endpoint) -> None:
        response = await probes.fetch(session, endpoint.config, EVENT_SOURCES_PATH)
        config = endpoint.config
        if self._cluster.endpoints.get(config.name) is not endpoint:
            return
        if response.is_transient_failure:
            self._next_discovery_at[endpoint] = time.monotonic() + DISCOVERY_INTERVAL_S
            return
        sources = parse_event_sources(response.body) if response.status == 200 else {}
        # A server that is one rank of a larger deployment lists only that rank, which need not be 0.
        rank = next(iter(sources)) if config.rank is None and len(sources) == 1 else config.rank
        source = None if rank is None else sources.get(rank)
        self._set_source(endpoint, source and resolve_source(source, config.url))

    def _set_source(self, endpoint: Endpoint, source: EventSource | None) -> None:
        replica = self._replicas.get(self._subscription_ids.get(endpoint, -1))
        if source == (replica and replica.source):
            return
        if replica:
            self._replicas.pop(self._subscription_ids.pop(endpoint)).close()
        if source:
            subscription_id = self._subscription_ids[endpoint] = next(self._id_counter)
            self._replicas[subscription_id] = ReplicaEvents(endpoint, source, self._scheduler)
        self._process.set_subscriptions({key: replica.source for key, replica in self._replicas.items()})

    def _on_cluster_changed(self, event: ClusterChanged) -> None:
        endpoints = set(self._cluster.endpoints.values())
        for endpoint in self._subscription_ids.keys() - endpoints:
            self._set_source(endpoint, None)
        for endpoint in self._next_discovery_at.keys() - endpoints:
            del self._next_discovery_at[endpoint]

    def _on_update(self, update: SubscriptionUpdate) -> None:
        if replica := self._replicas.get(update.subscription_id):
            replica.apply_update(update)

    def _publish_statuses(self) -> None:
        previous_statuses, off = self._statuses, KvEventStatus()
        self._statuses = {replica.endpoint.config.name: replica.status for replica in self._replicas.values()}
        for name in previous_statuses.keys() | self._statuses.keys():
            previous, status = previous_statuses.get(name, off), self._statuses.get(name, off)
            if status.state is not previous.state:
                level = logging.WARNING if status.state is KvEventState.STALE else logging.INFO
                log.log(level, "KV events of replica %s are %s", name, status.state)
            if status != previous:
                self._events.publish(KvEventStatusChanged(name, status))
