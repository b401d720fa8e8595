"""Keeps the ReplicaRegistry in step with the config, DNS and the replicas' observed state.

    config, Discovery   ->  one EndpointMonitor for each server
    EndpointMonitor     ->  one Endpoint for each data-parallel rank; writes metrics and models
    Endpoint.health     ->  whether the replica is healthy or draining
    IsolationVerifier   ->  the routes on which it may serve tenants
    TemplateLearner     ->  how the prompts of each model name are rendered

The parts hold no reference to the Cluster. They publish the events in `cluster.events`.
"""

import asyncio
import logging
import time
from contextlib import AsyncExitStack
from itertools import islice
from typing import Self

from prefix_router.cluster import probes
from prefix_router.cluster.discovery import Discovery
from prefix_router.cluster.endpoint import Endpoint
from prefix_router.cluster.endpoint_monitor import EndpointMonitor
from prefix_router.cluster.events import (
    ClusterChanged,
    EngineProcessSeen,
    HealthChanged,
    ModelsChanged,
    RankCountChanged,
)
from prefix_router.cluster.health import Health, State
from prefix_router.cluster.isolation import IsolationVerifier
from prefix_router.cluster.response_affinity import ResponseAffinity
from prefix_router.cluster.template_learner import TemplateLearner
from prefix_router.config.schema import Config, ReplicaConfig
from prefix_router.protocol.engine_metrics import EngineMetrics
from prefix_router.scheduling.events import EventBus
from prefix_router.scheduling.registry import ReplicaRegistry

TICK_INTERVAL_S = 0.25
DNS_INTERVAL_S = 2.0
MIN_POLL_INTERVAL_S = 1.0
MAX_POLLS_PER_S = 72  # A larger fleet is polled less often, to bound CPU cost.
FIRST_POLL_STAGGER_S = 0.002  # Between the first polls of servers that are added together.
MAX_ISOLATION_WAIT_S = 5.0
MAX_TEMPLATE_WAIT_S = 2.0

_UNLOGGED_STATES = (State.STARTING, State.HALF_OPEN, State.TRIAL_IN_FLIGHT)

log = logging.getLogger(__name__)


class Cluster:
    """Construct it in the event loop. It runs inside `async with`, which first polls every replica.

    A reload, a DNS change or a new rank count may replace `config` and `endpoints`, and then ClusterChanged
    is published. A replica keeps its Endpoint while its name and URL are unchanged. Calls on a removed
    Endpoint are harmless.
    """

    def __init__(self, config: Config, registry: ReplicaRegistry, events: EventBus) -> None:
        self._registry = registry
        self._events = events
        self._session = probes.create_session()
        self._task_group = asyncio.TaskGroup()
        self._exit_stack = AsyncExitStack()
        self._monitors: dict[str, EndpointMonitor] = {}  # By server name.
        self._monitor_tasks: dict[str, asyncio.Task[None]] = {}
        self._logged_states: dict[str, State] = {}
        self.config = config
        self.endpoints: dict[str, Endpoint] = {}
        self.discovery = Discovery()
        self.isolation = IsolationVerifier(registry, self._session, self._task_group)
        self.templates = TemplateLearner(self._session, self._task_group)
        self.response_affinity = ResponseAffinity(events)
        events.subscribe(HealthChanged, self._on_health_changed)
        events.subscribe(EngineProcessSeen, self._on_engine_process_seen)
        events.subscribe(RankCountChanged, lambda event: self._rebuild_endpoints())
        events.subscribe(ModelsChanged, self._on_models_changed)

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(self._session)
            tasks = await stack.enter_async_context(self._task_group)
            stack.callback(self._stop_probing)
            await self.apply_config(self.config)
            stack.callback(tasks.create_task(self._tick_forever()).cancel)
            await self._wait_for_first_probes()
            stack.callback(tasks.create_task(self._refresh_dns_forever()).cancel)
            self._exit_stack = stack.pop_all()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        # `exc_info` is not passed on, since the task group would wrap it in an ExceptionGroup.
        await self._exit_stack.aclose()

    @property
    def is_ready(self) -> bool:
        """Whether any replica accepts new requests."""
        return any(
            endpoint.health.is_usable and not endpoint.config.drain for endpoint in self.endpoints.values()
        )

    async def apply_config(self, config: Config) -> None:
        await self.discovery.resolve_new_hosts(config.replicas)
        self.discovery.retain_hosts(config.replicas)
        self.config = config
        self._rebuild_monitors()

    async def _wait_for_first_probes(self) -> None:
        for monitor in list(self._monitors.values()):
            await monitor.first_poll_done.wait()
        await self.templates.start_learning(MAX_TEMPLATE_WAIT_S)
        deadline = time.monotonic() + MAX_ISOLATION_WAIT_S
        while await self.isolation.wait_for_verdict(deadline):
            pass
        if self.config.tenants:  # The baseline of the engines' counters must include the isolation probes.
            await asyncio.gather(*[monitor.scrape_metrics() for monitor in self._monitors.values()])

    def _stop_probing(self) -> None:
        for task in self._monitor_tasks.values():
            task.cancel()
        self.isolation.set_endpoints(())
        self.templates.set_endpoints(())

    async def _tick_forever(self) -> None:
        while True:
            await asyncio.sleep(TICK_INTERVAL_S)
            for monitor in self._monitors.values():
                monitor.advance_time(TICK_INTERVAL_S)

    async def _refresh_dns_forever(self) -> None:
        while True:
            await asyncio.sleep(DNS_INTERVAL_S)
            if await self.discovery.resolve_all_hosts(self.config.replicas):
                self._rebuild_monitors()

    def _rebuild_monitors(self) -> None:
        servers = {server.name: server for server in self.discovery.list_servers(self.config.replicas)}
        poll_interval_s = max(MIN_POLL_INTERVAL_S, len(servers) / MAX_POLLS_PER_S)
        monitors = {}
        for name, monitor in self._monitors.items():
            if name in servers and servers[name].url == monitor.server.url:
                monitor.server, monitor.poll_interval_s = servers[name], poll_interval_s
                monitors[name] = monitor
            else:
                self._monitor_tasks.pop(name).cancel()
        for index, name in enumerate(servers.keys() - monitors.keys()):
            monitor = monitors[name] = EndpointMonitor(
                servers[name], poll_interval_s, self._registry, self._session, self._events
            )
            delay_s = index * FIRST_POLL_STAGGER_S
            self._monitor_tasks[name] = self._task_group.create_task(monitor.run(delay_s))
        self._monitors = {name: monitors[name] for name in servers}
        self._rebuild_endpoints()

    def _rebuild_endpoints(self) -> None:
        previous, self.endpoints = self.endpoints, {}
        for monitor in self._monitors.values():
            monitor.endpoints = [
                self._reuse_or_create_endpoint(config, previous.get(config.name))
                for config in monitor.list_rank_configs()
            ]
            self.endpoints |= {endpoint.config.name: endpoint for endpoint in monitor.endpoints}
        self._update_isolation_targets()
        self._logged_states = {
            name: state for name, state in self._logged_states.items() if name in self.endpoints
        }
        self._events.publish(ClusterChanged())
        self._write_replica_set()
        for name, endpoint in self.endpoints.items():
            config = endpoint.config
            self._registry.set_cache_sizes(name, config.cache_tokens, config.cpu_cache_tokens)
        self._write_replica_states()
        for name in previous.keys() & self.endpoints.keys():
            if previous[name] is not self.endpoints[name]:  # The name now refers to another URL.
                self._events.publish(EngineProcessSeen(name, None, has_restarted=True))
                self._registry.set_metrics(name, EngineMetrics(), time.monotonic())
                self._registry.set_models(name, None)

    def _reuse_or_create_endpoint(self, config: ReplicaConfig, existing: Endpoint | None) -> Endpoint:
        if existing and existing.config.url == config.url:
            existing.config = config
            return existing
        return Endpoint(config, Health(config.name, self._events))

    def _write_replica_set(self) -> None:
        weights = {name: endpoint.config.weight for name, endpoint in self.endpoints.items()}
        if weights == self._registry.weights:
            return
        self._update_fallbacks()
        # Queued requests are dispatched to a new replica at once, unless it is added as unhealthy.
        unhealthy = [
            name
            for name in weights.keys() - self._registry.replicas.keys()
            if self.endpoints[name].config.drain or not self.endpoints[name].health.is_usable
        ]
        self._registry.set_replicas(weights, unhealthy)

    def _write_replica_states(self) -> None:
        """Writes every replica's state, since one replica's health decides whether others have a fallback."""
        self._update_isolation_targets()
        self._update_fallbacks()
        self.templates.set_endpoints(self.endpoints.values())
        states = [
            (name, endpoint.health.is_usable, endpoint.config.drain or endpoint.health.is_ejected)
            for name, endpoint in self.endpoints.items()
        ]
        # Schedulable replicas first, so that queued requests never see an empty pool in between.
        for name, is_healthy, is_draining in sorted(states, key=lambda state: state[1:] != (True, False)):
            self._registry.set_state(name, is_healthy=is_healthy, is_draining=is_draining)

    def _update_fallbacks(self) -> None:
        """Sets `has_fallback`: whether another healthy replica, not draining, serves the base model."""
        healthy = [
            self._registry.replicas[name]
            for name, endpoint in self.endpoints.items()
            if endpoint.health.is_healthy and not endpoint.config.drain
        ]
        # Two for each model are enough, since at most one of them is the replica itself.
        names_by_model = {
            model: set(islice((replica.name for replica in healthy if replica.serves_model(model)), 2))
            for model in {endpoint.model for endpoint in self.endpoints.values()}
        }
        for name, endpoint in self.endpoints.items():
            endpoint.health.has_fallback = bool(names_by_model[endpoint.model] - {name})

    def _update_isolation_targets(self) -> None:
        self.isolation.set_endpoints(self.endpoints.values() if self.config.tenants else ())

    def _on_models_changed(self, event: ModelsChanged) -> None:
        self._update_fallbacks()
        self.templates.set_endpoints(self.endpoints.values())

    def _on_health_changed(self, event: HealthChanged) -> None:
        """The event may come from a removed Endpoint, so only the current one's state is read."""
        endpoint = self.endpoints.get(event.replica)
        if endpoint is None:
            return
        state = endpoint.health.state
        if state is not self._logged_states.get(event.replica) and state not in _UNLOGGED_STATES:
            self._logged_states[event.replica] = state
            level = logging.INFO if state is State.UP else logging.WARNING
            description = ": ".join(filter(None, [state, endpoint.health.cause]))
            log.log(level, "Replica %s (%s) is %s", event.replica, endpoint.config.url, description)
        self._write_replica_states()

    def _on_engine_process_seen(self, event: EngineProcessSeen) -> None:
        if event.has_restarted:
            log.info("Replica %s has a new process, so its cache is assumed to be empty", event.replica)
            self._registry.reset_cache(event.replica)
            self.isolation.restart_verification(self.endpoints[event.replica])
            self.templates.record_restart(self.endpoints[event.replica])
