"""Runs each replica's isolation probes in the background and keeps the verdicts, while tenants exist."""

import asyncio
import logging
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

import aiohttp

from prefix_router.cluster.endpoint import Endpoint
from prefix_router.cluster.health import State
from prefix_router.cluster.salt_probe import (
    IsolationVerdict,
    Verdicts,
    get_isolated_routes,
    probe_isolation,
    select_routes,
)
from prefix_router.scheduling.registry import ReplicaRegistry

MIN_RETRY_INTERVAL_S = 1.0
REVERIFY_INTERVAL_S = 300.0
MAX_CONCURRENT_REPLICAS = 64

_CONCLUSIVE = (
    IsolationVerdict.ISOLATED,
    IsolationVerdict.VALIDATED,
    IsolationVerdict.UNCACHED,
    IsolationVerdict.SHARED,
)

log = logging.getLogger(__name__)


@dataclass
class _Verification:
    task: asyncio.Task[None] | None = None
    verdicts: dict[str, IsolationVerdict] = field(default_factory=dict)


class IsolationVerifier:
    def __init__(
        self, registry: ReplicaRegistry, session: aiohttp.ClientSession, task_group: asyncio.TaskGroup
    ) -> None:
        self._registry = registry
        self._session = session
        self._task_group = task_group
        self._verifications: dict[Endpoint, _Verification] = {}
        self._semaphore = asyncio.Semaphore(MAX_CONCURRENT_REPLICAS)
        self._verdicts_changed = asyncio.Event()

    def set_endpoints(self, endpoints: Iterable[Endpoint]) -> None:
        """A replica that is down loses its verdicts, since another engine may reuse its address."""
        reachable = {
            endpoint for endpoint in endpoints if endpoint.health.state not in (State.STARTING, State.DOWN)
        }
        for endpoint in self._verifications.keys() - reachable:
            self._cancel_verification(endpoint)
        for endpoint in reachable - self._verifications.keys():
            self._start_verification(endpoint)

    def restart_verification(self, endpoint: Endpoint) -> None:
        """Discards the verdicts of a replica that has restarted."""
        if endpoint in self._verifications:
            self._cancel_verification(endpoint)
            self._start_verification(endpoint)

    def get_verdicts(self, endpoint: Endpoint) -> Verdicts:
        return self._verifications[endpoint].verdicts if endpoint in self._verifications else {}

    def collect_verdicts(self, route: str) -> set[IsolationVerdict]:
        return {entry.verdicts.get(route, IsolationVerdict.PENDING) for entry in self._verifications.values()}

    async def wait_for_verdict(self, deadline: float) -> bool:
        """Returns True when any verdict changes, or False at the monotonic time `deadline`.

        Returns False at once if every replica has finished its first round of probes.
        """
        if not all(entry.verdicts for entry in self._verifications.values()):
            with suppress(TimeoutError):
                return await asyncio.wait_for(self._verdicts_changed.wait(), deadline - time.monotonic())
        return False

    def _start_verification(self, endpoint: Endpoint) -> None:
        entry = self._verifications[endpoint] = _Verification()
        entry.task = self._task_group.create_task(self._verify_forever(endpoint, entry.verdicts))

    def _cancel_verification(self, endpoint: Endpoint) -> None:
        if task := self._verifications.pop(endpoint).task:
            task.cancel()
        self._write_verdicts(endpoint, {})

    async def _verify_forever(self, endpoint: Endpoint, verdicts: dict[str, IsolationVerdict]) -> None:
        retry_interval_s = MIN_RETRY_INTERVAL_S
        while True:
            async with self._semaphore:
                results = await probe_isolation(
                    self._session, endpoint.config, endpoint.models, endpoint.metrics
                )
            previous = dict(verdicts)
            for route, result in results.items():
                # SHARED holds until a restart. Only SHARED replaces another conclusive verdict.
                if verdicts.get(route) not in _CONCLUSIVE or result is IsolationVerdict.SHARED:
                    verdicts[route] = result
            if verdicts != previous:
                self._write_verdicts(endpoint, verdicts)
            if select_routes(verdicts, IsolationVerdict.PENDING, IsolationVerdict.UNVERIFIED) or not any(
                verdict in _CONCLUSIVE for verdict in verdicts.values()
            ):
                await asyncio.sleep(retry_interval_s)
                retry_interval_s = min(2 * retry_interval_s, REVERIFY_INTERVAL_S)
            else:
                await asyncio.sleep(REVERIFY_INTERVAL_S)

    def _write_verdicts(self, endpoint: Endpoint, verdicts: Verdicts) -> None:
        name = endpoint.config.name
        if unsafe_routes := select_routes(verdicts, IsolationVerdict.SHARED, IsolationVerdict.UNVERIFIED):
            description = ", ".join(f"{route} ({verdicts[route]})" for route in unsafe_routes)
            log.warning("Replica %s gets no tenant traffic on %s", name, description)
        self._registry.set_isolated_routes(name, get_isolated_routes(verdicts))
        self._verdicts_changed.set()
        self._verdicts_changed.clear()
