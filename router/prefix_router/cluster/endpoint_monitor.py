"""Polls one server for its health, models, metrics, ranks and restarts, and sends its health probes."""

import asyncio
import random
import time
from dataclasses import replace
from math import inf

import aiohttp

from prefix_router.cluster import probes
from prefix_router.cluster.endpoint import Endpoint
from prefix_router.cluster.events import EngineProcessSeen, ModelsChanged, RankCountChanged
from prefix_router.cluster.health import State
from prefix_router.config.schema import ReplicaConfig
from prefix_router.protocol.engine_metrics import EngineMetrics, parse_rank_metrics
from prefix_router.protocol.model_list import Models, get_context_tokens
from prefix_router.protocol.served_models import fingerprint_models
from prefix_router.scheduling.events import EventBus
from prefix_router.scheduling.registry import ReplicaRegistry

POLLS_PER_FULL_POLL = 3  # A full poll also fetches /health and /v1/models.
MAX_POLLS_WITHOUT_RESPONSE = 2  # A single one may only mean that the router itself was paused.
STALE_TIMEOUT_S = 60.0  # After this long, a missing or reduced page is accepted as the server's new state.
_REQUIRED_FIELDS = "engine", "started_at", "cache_tokens", "prompt_tokens", "output_tokens"


class EndpointMonitor:
    """The Cluster writes `server`, `poll_interval_s` and `endpoints`."""

    def __init__(
        self,
        server: ReplicaConfig,
        poll_interval_s: float,
        registry: ReplicaRegistry,
        session: aiohttp.ClientSession,
        events: EventBus,
    ) -> None:
        self.server = server
        self.poll_interval_s = poll_interval_s
        self.endpoints: list[Endpoint] = []  # One for each of `list_rank_configs()`.
        self.first_poll_done = asyncio.Event()
        self._registry = registry
        self._session = session
        self._events = events
        self._rank_count = 1
        self._polls_until_full_poll = 0
        self._polls_without_response = 0
        # When the last good state expires: STALE_TIMEOUT_S after the first non-transient failure.
        self._metrics_deadline = self._models_deadline = inf
        self._page_ends_with_newline = False
        self._probed_endpoints: set[Endpoint] = set()  # Those with a health probe in flight.
        self._health_probe_due = asyncio.Event()

    def list_rank_configs(self) -> list[ReplicaConfig]:
        server = self.server
        if self._rank_count == 1:
            return [server]
        return [
            replace(server, name=f"{server.name}.rank{rank}", rank=rank) for rank in range(self._rank_count)
        ]

    async def run(self, delay_s: float) -> None:
        await asyncio.sleep(delay_s)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._dispatch_health_probes(tasks))
            await self._poll_server()
            self.first_poll_done.set()
            await asyncio.sleep(random.uniform(0, self.poll_interval_s))  # Jitter, to spread the polls.
            while True:
                await self._poll_server()
                await asyncio.sleep(self.poll_interval_s)

    def advance_time(self, elapsed_s: float) -> None:
        for endpoint in self.endpoints:
            in_flight = self._registry.replicas[endpoint.config.name].load.in_flight
            endpoint.health.advance_time(elapsed_s, in_flight)
            if self._is_health_probe_due(endpoint):
                self._health_probe_due.set()

    async def scrape_metrics(self) -> probes.ProbeResponse:
        was_unreachable = any(endpoint.was_unreachable for endpoint in self.endpoints)
        response = await self._fetch_path("/metrics")
        rank_metrics = parse_rank_metrics(response.body if response.status == 200 else b"")
        if self._is_failed_scrape(response, rank_metrics, was_unreachable):
            for endpoint in self.endpoints:
                self._registry.set_metrics(endpoint.config.name, endpoint.metrics, time.monotonic())
            return response
        self._metrics_deadline = inf
        self._page_ends_with_newline = bool(rank_metrics[0].engine) and response.body.endswith(b"\n")
        if len(rank_metrics) != self._rank_count:
            models = self.endpoints[0].models
            self._rank_count, self._polls_until_full_poll = len(rank_metrics), 0
            self._events.publish(RankCountChanged())  # The Cluster replaces `self.endpoints` in this call.
            self._set_models(models)
        for endpoint, metrics in zip(self.endpoints, rank_metrics, strict=True):
            endpoint.was_unreachable &= not was_unreachable
            self._apply_metrics(endpoint, metrics, was_unreachable)
        return response

    async def _poll_server(self) -> None:
        """While every rank is up, only one poll in POLLS_PER_FULL_POLL fetches more than /metrics."""
        states = {endpoint: endpoint.health.state for endpoint in self.endpoints}
        self._polls_until_full_poll -= 1
        if self._polls_until_full_poll > 0 and set(states.values()) == {State.UP}:
            output_ticks = self._count_output_ticks()
            if 0 < (await self.scrape_metrics()).status < 502:
                return
            self._polls_without_response = int(self._count_output_ticks() == output_ticks)
        await self._run_full_poll(states)

    async def _run_full_poll(self, initial_states: dict[Endpoint, State]) -> None:
        self._polls_until_full_poll = POLLS_PER_FULL_POLL
        output_ticks = self._count_output_ticks()
        responses = await asyncio.gather(
            self._fetch_path("/health"), self.scrape_metrics(), self._fetch_path("/v1/models")
        )
        health_response, _, models_response = responses
        self._apply_models_response(models_response)
        if health_response.is_unreachable:
            for endpoint in self.endpoints:
                endpoint.was_unreachable = True
            self._mark_down(health_response.error)
        elif health_response.is_fault:
            self._mark_down(f"/health gives {health_response.status}")
        elif health_response.status or (
            health_response.is_timeout and any(response.status for response in responses)
        ):
            self._polls_without_response = 0
            for endpoint in self.endpoints:
                # A state change since the poll began is more recent than its response.
                if endpoint.health.state is initial_states.get(endpoint, State.STARTING):
                    endpoint.health.mark_reachable()
        elif self._count_output_ticks() != output_ticks:
            self._polls_without_response = 0
        else:
            self._polls_without_response += 1
            if self._polls_without_response >= MAX_POLLS_WITHOUT_RESPONSE:
                self._mark_down(health_response.error)

    async def _fetch_path(self, path: str) -> probes.ProbeResponse:
        return await probes.fetch(self._session, self.server, path)

    def _count_output_ticks(self) -> int:
        return sum(endpoint.health.output_tick_count for endpoint in self.endpoints)

    def _mark_down(self, cause: str) -> None:
        for endpoint in self.endpoints:
            endpoint.health.mark_down(cause)

    def _apply_models_response(self, response: probes.ProbeResponse) -> None:
        """A failure keeps the previous list. 401 and 403 mean that the server requires a key."""
        if response.is_transient_failure:
            return
        models, now = probes.parse_models(response), time.monotonic()
        self._models_deadline = inf if models else min(self._models_deadline, now + STALE_TIMEOUT_S)
        if models or response.status in (401, 403) or now >= self._models_deadline:
            self._set_models(models)

    def _set_models(self, models: Models | None) -> None:
        model_ids, context_tokens = _list_model_ids(models), get_context_tokens(models or [])
        fingerprint = fingerprint_models(models)
        has_changed = any(endpoint.models_fingerprint != fingerprint for endpoint in self.endpoints)
        for endpoint in self.endpoints:
            endpoint.models, endpoint.models_fingerprint = models, fingerprint
            self._registry.set_models(endpoint.config.name, frozenset(model_ids) or None, context_tokens)
        if has_changed:
            self._events.publish(ModelsChanged())

    def _is_failed_scrape(
        self, response: probes.ProbeResponse, rank_metrics: list[EngineMetrics], was_unreachable: bool
    ) -> bool:
        """Whether to keep the last good state. A server that never had metrics has none to keep."""
        if not response.status or response.is_fault:
            return True
        previous_metrics = [endpoint.metrics for endpoint in self.endpoints]
        is_incomplete = (
            len(rank_metrics) < self._rank_count
            or (self._page_ends_with_newline and not response.body.endswith(b"\n"))
            or any(map(_has_lost_fields, previous_metrics, rank_metrics, strict=False))
        )
        if not is_incomplete or response.is_transient_failure:
            return is_incomplete
        previous, current = previous_metrics[0], rank_metrics[0]
        is_new_process = current.engine and current.started_at and current.started_at != previous.started_at
        now = time.monotonic()
        self._metrics_deadline = min(self._metrics_deadline, now + STALE_TIMEOUT_S)
        return not (is_new_process or was_unreachable or now >= self._metrics_deadline)

    def _apply_metrics(self, endpoint: Endpoint, metrics: EngineMetrics, was_unreachable: bool) -> None:
        previous, endpoint.metrics = endpoint.metrics, metrics
        is_restart = self.first_poll_done.is_set() and has_restarted(previous, metrics, was_unreachable)
        if is_restart or metrics.started_at != previous.started_at:
            self._events.publish(EngineProcessSeen(endpoint.config.name, metrics.started_at, is_restart))
        if is_restart:
            self._polls_until_full_poll = 0  # The new process may serve other models.
            self._models_deadline = -inf
            endpoint.health.record_restart()
        elif _get_progress_values(metrics) != _get_progress_values(previous):
            endpoint.health.record_progress()
        self._registry.set_metrics(endpoint.config.name, metrics, time.monotonic())

    def _is_health_probe_due(self, endpoint: Endpoint) -> bool:
        return endpoint.health.is_probe_due and endpoint not in self._probed_endpoints

    async def _dispatch_health_probes(self, tasks: asyncio.TaskGroup) -> None:
        while await self._health_probe_due.wait():
            self._health_probe_due.clear()
            for endpoint in filter(self._is_health_probe_due, self.endpoints):
                self._probed_endpoints.add(endpoint)
                tasks.create_task(self._run_health_probe(endpoint))

    async def _run_health_probe(self, endpoint: Endpoint) -> None:
        result = await probes.send_health_probe(self._session, endpoint.config, endpoint.model)
        endpoint.health.record_probe_result(result)
        self._probed_endpoints.remove(endpoint)


def has_restarted(previous: EngineMetrics, current: EngineMetrics, was_unreachable: bool) -> bool:
    """Decides by a counter that decreased, then by the start time, then by `was_unreachable`."""
    pairs = [(previous.prompt_tokens, current.prompt_tokens), (previous.output_tokens, current.output_tokens)]
    counters = [(old, new) for old, new in pairs if old is not None and new is not None]
    if any(new < old for old, new in counters):
        return True
    if previous.started_at and current.started_at:
        return previous.started_at != current.started_at
    return was_unreachable and not any(old for old, _ in counters)


def _has_lost_fields(previous: EngineMetrics, current: EngineMetrics) -> bool:
    return any(
        getattr(current, name) is None and getattr(previous, name) is not None for name in _REQUIRED_FIELDS
    )


def _get_progress_values(metrics: EngineMetrics) -> tuple[float | None, ...]:
    """The values that change while the engine is computing."""
    return metrics.output_tokens, metrics.kv_usage, metrics.progress_count


def _list_model_ids(models: Models | None) -> list[str]:
    return [model["id"] for model in models or ()]
