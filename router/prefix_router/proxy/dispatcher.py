"""Runs a request's attempts until one gives the client a response.

| The attempt                                                | Then                                       |
|------------------------------------------------------------|--------------------------------------------|
| did not connect, or closed before the request was received | retry on another replica                   |
| got a 503                                                  | retry; the last 503 if every replica does  |
| was delivered, and got no valid or complete response       | 502; it is never sent again                |
| broke after the client had response bytes                  | abort the client's connection              |

Unless it is alone, a request yields before it is scheduled and before it is sent. Requests that arrive
together are thus all parsed, then all scheduled, then all sent, and each stage's code stays in the CPU's
caches. That saves about a tenth of a busy worker's time.
"""

import asyncio
from math import ceil
from time import monotonic

from aiohttp import web

from prefix_router.cluster.cluster import Cluster
from prefix_router.cluster.endpoint import Endpoint
from prefix_router.cluster.events import ClusterChanged
from prefix_router.cluster.probes import LOCAL_RESOURCE_ERRNOS
from prefix_router.cluster.salt_probe import IsolationVerdict
from prefix_router.protocol import limits
from prefix_router.protocol.api import Api
from prefix_router.protocol.errors import RETRY_AFTER_S, RouterError, quote_text
from prefix_router.proxy.context import RequestContext
from prefix_router.proxy.scheduler_driver import SchedulerDriver
from prefix_router.proxy.upstream import ConnectionPools, Termination
from prefix_router.proxy.upstream_request import UpstreamRequest
from prefix_router.scheduling.attempt import Attempt, Outcome
from prefix_router.scheduling.errors import (
    MaxHoldError,
    NoIsolatedReplicaError,
    QueueFullError,
    SchedulingError,
    UnknownModelError,
)
from prefix_router.scheduling.events import EventBus
from prefix_router.scheduling.request import Request


class Dispatcher:
    def __init__(self, cluster: Cluster, driver: SchedulerDriver, events: EventBus) -> None:
        self._cluster = cluster
        self._driver = driver
        self._pools = ConnectionPools()
        events.subscribe(ClusterChanged, self._prune_pools)

    async def dispatch_request(self, context: RequestContext, request: Request) -> web.StreamResponse:
        if context.body.has_concurrent_requests:
            await asyncio.sleep(0)
        context.request = request
        busy_responses: list[UpstreamRequest] = []
        while len(busy_responses) < limits.MAX_BUSY_REPLICAS:
            try:
                attempt = self._driver.add_request(request, context.attempt)
                attempt = context.attempt = attempt or await self._wait_in_queue(context, request)
            except SchedulingError as error:
                if busy_responses:
                    break
                await self._wait_for_isolation_or_raise(request, error)
                continue
            upstream = await self._run_attempt(context, attempt)
            if upstream is None or upstream.termination is Termination.UNDELIVERED:
                continue
            if upstream.status != 503:
                return upstream.finish_response()
            if upstream.termination is Termination.COMPLETE:
                busy_responses.append(upstream)
        return busy_responses[-1].forward_busy_response()

    async def _wait_in_queue(self, context: RequestContext, request: Request) -> Attempt:
        queued_at, timer = monotonic(), None
        if request.prompt.stream and context.route.api is not Api.OTHER and not context.writer.is_committed:
            timer = asyncio.get_running_loop().call_later(limits.KEEP_ALIVE_DELAY_S, context.start_keep_alive)
        try:
            attempt = await self._driver.wait_for_attempt(request)
        finally:
            context.queued_s = monotonic() - queued_at
            if timer:
                timer.cancel()
        context.queued_s = attempt.started_at - queued_at
        return attempt

    async def _run_attempt(self, context: RequestContext, attempt: Attempt) -> UpstreamRequest | None:
        """Finishes the attempt on every path. Returns None if its replica has been removed meanwhile."""
        endpoint = self._cluster.endpoints.get(attempt.replica.name)
        if endpoint is None:
            self._driver.finish_attempt(attempt, Outcome.UNDELIVERED)
            return None
        upstream = UpstreamRequest(context, attempt, endpoint, self._driver, self._cluster.response_affinity)
        try:
            if context.route.runs_model:
                endpoint.record_request()
            pool = self._pools[endpoint.config.url]
            if context.body.has_concurrent_requests:
                await asyncio.sleep(0)
            connection = pool.take_idle()
            if connection is None or await upstream.send(connection, pool) is Termination.UNDELIVERED:
                try:
                    connection = await pool.connect(endpoint.config.tls_name)
                except OSError as error:
                    upstream.termination = Termination.UNDELIVERED
                    _handle_connect_error(error, endpoint)
                else:
                    await upstream.send(connection, pool)
            return upstream
        finally:
            upstream.finish_attempt()

    async def _wait_for_isolation_or_raise(self, request: Request, error: SchedulingError) -> None:
        """Returns only if a replica has new isolation verdicts, so that scheduling may now succeed."""
        verifier, route = self._cluster.isolation, request.isolated_route
        if not isinstance(error, NoIsolatedReplicaError) or route is None:
            raise _convert_error(error, request) from None
        if await verifier.wait_for_verdict(request.arrived_at + limits.ISOLATION_WAIT_S):
            return
        if verifier.collect_verdicts(route) == {IsolationVerdict.ABSENT}:
            raise RouterError(404, f"No replica serves {route}: each rejected the router's isolation probe.")
        raise RouterError(
            503, f"No available replica is verified to isolate tenants by cache_salt on {route}."
        )

    def _prune_pools(self, event: ClusterChanged) -> None:
        self._pools.retain_urls({endpoint.config.url for endpoint in self._cluster.endpoints.values()})


def _handle_connect_error(error: OSError, endpoint: Endpoint) -> None:
    if error.errno in LOCAL_RESOURCE_ERRNOS:
        raise RouterError(503, f"The router cannot open a connection: {error.strerror}.") from None
    endpoint.mark_unreachable()


def _convert_error(error: SchedulingError, request: Request) -> RouterError:
    if isinstance(error, UnknownModelError):
        return RouterError(404, f"No replica serves the model {quote_text(request.prompt.model or '')}.")
    if isinstance(error, QueueFullError):
        return RouterError(429, f"The replicas are at capacity, and {error}.")
    if isinstance(error, MaxHoldError):
        delay_s = max(
            RETRY_AFTER_S, ceil(error.retry_after_s)
        )  # In the message too: an event has no headers.
        message = (
            f"The replicas are at capacity: no start is possible within max_hold. Retry after {delay_s} s."
        )
        return RouterError(429, message, delay_s)
    if request.pinned_replica:
        return RouterError(
            503, f"Replica {request.pinned_replica}, the only one that stores this response, is down."
        )
    return RouterError(
        503, "No replica is available: each that could serve this request is down or draining."
    )
