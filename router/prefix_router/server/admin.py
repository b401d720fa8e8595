"""The read-only admin port. The worker that accepts a request queries the others and merges their results."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from importlib import import_module
from importlib.resources import files
from typing import Any

import aiohttp
import msgspec
from aiohttp import web

from prefix_router.observability.observer import Observer
from prefix_router.observability.request_stats import MAX_RECORDS
from prefix_router.observability.snapshot import WorkerSnapshot
from prefix_router.observability.status import build_status
from prefix_router.observability.time_series import DataPoint, merge_series
from prefix_router.server.listeners import bind_socket
from prefix_router.server.supervisor import WorkerSlot

WORKER_TIMEOUT_S = 2.0
BIND_RETRY_INTERVAL_S = 1.0
STATIC_CONTENT_TYPES = {"/": "text/html", "/page.css": "text/css", "/page.js": "text/javascript"}
RESPONSE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}

log = logging.getLogger(__name__)


class AdminServer:
    def __init__(self, observer: Observer, slot: WorkerSlot | None) -> None:
        self._observer = observer
        self._slot = slot
        self._peer_ports = dict(enumerate(slot.internal_ports if slot else ()))  # By worker index.
        self._peer_ports.pop(observer.worker_index, None)

    @asynccontextmanager
    async def serve(self, listener: socket.socket | None) -> AsyncIterator[None]:
        """Also runs the observer. With no `listener`, binds `admin_listen` once that address is free."""
        public_routes = [web.get(path, _handle_static_file) for path in STATIC_CONTENT_TYPES] + [
            web.get("/status", self._handle_status),
            web.get("/metrics", self._handle_metrics),
            web.get("/history", self._handle_history),
            web.get("/decisions/{id:.+}", self._handle_decision),
        ]
        timeout = aiohttp.ClientTimeout(WORKER_TIMEOUT_S)
        async with aiohttp.ClientSession(timeout=timeout) as self._session, asyncio.TaskGroup() as group:
            tasks = [
                group.create_task(self._observer.run()),
                group.create_task(self._serve_routes(public_routes, listener)),
            ]
            if self._slot:
                peer_routes = [web.get("/{resource}", self._handle_peer_query)]
                tasks.append(group.create_task(self._serve_routes(peer_routes, self._slot.internal_listener)))
            yield
            for task in tasks:
                task.cancel()

    async def _serve_routes(self, routes: list[web.RouteDef], listener: socket.socket | None) -> None:
        address = self._observer.cluster.config.admin_listen
        while listener is None:
            await asyncio.sleep(BIND_RETRY_INTERVAL_S)
            with suppress(OSError):
                listener = bind_socket(address)
                log.info("The admin port is now open at http://%s", address)
        app = web.Application()
        app.add_routes(routes)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await runner.setup()
        try:
            await web.SockSite(runner, listener).start()
            await asyncio.Future()
        finally:
            await runner.cleanup()

    async def _handle_status(self, request: web.Request) -> web.Response:
        snapshots = await self._query_workers("snapshot", WorkerSnapshot)
        return _build_json_response(build_status(snapshots, self._observer.cluster.config))

    async def _handle_metrics(self, request: web.Request) -> web.Response:
        # Imported on first use and in a thread, so that it delays neither start-up nor tokens.
        await asyncio.to_thread(import_module, "prefix_router.observability.metrics")
        from prefix_router.observability.metrics import CONTENT_TYPE, render_metrics

        snapshots = await self._query_workers("snapshot", WorkerSnapshot)
        body = await render_metrics(snapshots, self._observer.cluster.config)
        return web.Response(body=body, headers=RESPONSE_HEADERS | {"Content-Type": CONTENT_TYPE})

    async def _handle_history(self, request: web.Request) -> web.Response:
        points = []
        for point in merge_series(await self._query_workers("history", list[DataPoint])):
            points.append(point)
            await asyncio.sleep(0)
        return _build_json_response(points)

    async def _handle_decision(self, request: web.Request) -> web.Response:
        results = await self._query_workers("decision", list[dict[str, Any]], request.match_info["id"])
        if decisions := [decision for result in results for decision in result]:
            return _build_json_response(max(decisions, key=lambda decision: decision["time"]))
        message = f"Not among each worker's last {MAX_RECORDS:,} finished requests."
        return _build_json_response({"error": message}, 404)

    async def _handle_peer_query(self, request: web.Request) -> web.Response:
        body = await self._encode_resource(request.match_info["resource"], request.query.get("id", ""))
        return web.Response(body=body)

    async def _query_workers[T](self, resource: str, result_type: type[T], request_id: str = "") -> list[T]:
        """Returns the results in worker order, without those of workers that fail or time out."""
        indexes = sorted([*self._peer_ports, self._observer.worker_index])
        queries = [self._query_worker(index, resource, result_type, request_id) for index in indexes]
        results = await asyncio.gather(*queries)
        await asyncio.sleep(0)
        return [result for result in results if result is not None]

    async def _query_worker[T](
        self, index: int, resource: str, result_type: type[T], request_id: str
    ) -> T | None:
        if index not in self._peer_ports:
            return msgspec.msgpack.decode(await self._encode_resource(resource, request_id), type=result_type)
        url = f"http://127.0.0.1:{self._peer_ports[index]}/{resource}"
        with suppress(aiohttp.ClientError, TimeoutError):
            async with self._session.get(url, params={"id": request_id}, raise_for_status=True) as response:
                return msgspec.msgpack.decode(await response.read(), type=result_type)
        return None

    async def _encode_resource(self, resource: str, request_id: str) -> bytes:
        match resource:
            case "snapshot":
                return msgspec.msgpack.encode(await self._observer.take_snapshot())
            case "history":
                return msgspec.msgpack.encode(list(self._observer.time_series.points))
            case "decision":
                decision = self._observer.find_decision(request_id)
                return msgspec.msgpack.encode([decision] if decision else [])
        raise web.HTTPNotFound


def _build_json_response(value: object, status: int = 200) -> web.Response:
    body = msgspec.json.encode(value) + b"\n"
    return web.Response(body=body, status=status, content_type="application/json", headers=RESPONSE_HEADERS)


async def _handle_static_file(request: web.Request) -> web.Response:
    file = files("prefix_router.observability") / "page" / (request.path[1:] or "index.html")
    content_type = STATIC_CONTENT_TYPES[request.path]
    return web.Response(
        body=file.read_bytes(), content_type=content_type, charset="utf-8", headers=RESPONSE_HEADERS
    )
