"""One worker, and the composition root: builds the components, serves until it is signalled, and drains."""

import asyncio
import logging
import signal
import socket
import time
from contextlib import AsyncExitStack, aclosing
from typing import cast

import uvloop
from aiohttp import web

from prefix_router.cluster.cluster import Cluster
from prefix_router.cluster.kv_events.manager import KvEventManager
from prefix_router.config.addresses import Address
from prefix_router.observability.observer import Observer
from prefix_router.observability.recording.recorder import Recorder
from prefix_router.proxy.dispatcher import Dispatcher
from prefix_router.proxy.downstream import ClientConnection
from prefix_router.proxy.handler import RequestHandler
from prefix_router.proxy.http_request import HttpRequest
from prefix_router.proxy.lookups import ReplicaLookups, create_lookup_session
from prefix_router.proxy.parser_process import ParserProcess
from prefix_router.proxy.process_tuning import tune_process
from prefix_router.proxy.scheduler_driver import SchedulerDriver
from prefix_router.replication.redis_sync import RedisSync
from prefix_router.replication.shared_state import SharedState
from prefix_router.scheduling.events import EventBus
from prefix_router.scheduling.policies import POLICIES
from prefix_router.scheduling.scheduler import Scheduler
from prefix_router.server.admin import AdminServer
from prefix_router.server.listeners import BACKLOG
from prefix_router.server.settings import LiveSettings
from prefix_router.server.supervisor import WorkerSlot

IDLE_GRACE_S = 0.5  # An idle connection stays open this long into a drain, for a request already in transit.
SIGNAL_DEBOUNCE_S = 1.0  # A worker gets the terminal's signal, and then its supervisor's.

log = logging.getLogger(__name__)


def run_worker(
    settings: LiveSettings,
    listener: socket.socket,
    admin_listener: socket.socket | None,
    slot: WorkerSlot | None = None,
) -> None:
    """Runs until SIGTERM or SIGINT."""
    tune_process()
    with listener:
        uvloop.run(_serve(settings, listener, admin_listener, slot))


async def _serve(
    settings: LiveSettings,
    listener: socket.socket,
    admin_listener: socket.socket | None,
    slot: WorkerSlot | None,
) -> None:
    loop, stop_requested, config = asyncio.get_running_loop(), asyncio.Event(), settings.config
    for signal_number in signal.SIGTERM, signal.SIGINT:
        loop.add_signal_handler(signal_number, stop_requested.set)
    if slot:
        slot.start_heartbeat()

    events = EventBus()
    scheduler = Scheduler(POLICIES[config.policy](), config.max_hold, events)
    scheduler.rejects_at_max_hold = config.on_max_hold == "reject"
    cluster = Cluster(config, scheduler.registry, events)
    redis = RedisSync(config.redis, SharedState(scheduler, cluster, events)) if config.redis else None
    dispatcher = Dispatcher(cluster, SchedulerDriver(scheduler, events), events)

    async with AsyncExitStack() as stack:
        await stack.enter_async_context(cluster)
        if redis:
            await stack.enter_async_context(redis)
        session = await stack.enter_async_context(create_lookup_session())
        parser = await stack.enter_async_context(aclosing(ParserProcess()))
        handler = RequestHandler(cluster, dispatcher, ReplicaLookups(cluster, session, redis), parser, events)
        observer = Observer(cluster, scheduler, events, redis, settings.reloader, slot.index if slot else 0)
        recorder = Recorder(cluster, scheduler.registry, events)
        await stack.enter_async_context(KvEventManager(cluster, scheduler, events).run())

        server = web.Server(handler.handle_request, request_factory=HttpRequest, handler_cancellation=True)  # type: ignore[arg-type]
        acceptor = await loop.create_server(
            lambda: ClientConnection(server), sock=listener, ssl=settings.tls_context, backlog=BACKLOG
        )
        scheme, address = (
            "https" if config.tls else "http",
            Address(config.listen.host, listener.getsockname()[1]),
        )
        log.info("Listening on %s://%s with the %s policy", scheme, address, config.policy)
        async with (
            recorder.run(),
            AdminServer(observer, slot).serve(admin_listener),
            asyncio.TaskGroup() as tasks,
        ):
            reloading = tasks.create_task(_apply_reloads(settings, cluster, scheduler))
            await stop_requested.wait()
            acceptor.close()
            await _drain_connections(server, stop_requested)
            reloading.cancel()


async def _apply_reloads(settings: LiveSettings, cluster: Cluster, scheduler: Scheduler) -> None:
    async for config in settings.watch_config():
        policy = scheduler.policy if config.policy == cluster.config.policy else POLICIES[config.policy]()
        await cluster.apply_config(config)
        scheduler.rejects_at_max_hold = config.on_max_hold == "reject"
        scheduler.set_policy(policy, config.max_hold)


async def _drain_connections(server: web.Server, stop_requested: asyncio.Event) -> None:
    """Lets every request finish, however long it takes, unless a second signal arrives."""
    log.info("Draining: no new connections. A second signal cuts off the requests in flight")
    stop_requested.clear()
    started_at = time.monotonic()
    while clients := cast(list[ClientConnection], server.connections):
        elapsed_s = time.monotonic() - started_at
        if elapsed_s < SIGNAL_DEBOUNCE_S:
            stop_requested.clear()
        for client in clients:
            client.is_draining = True
            if stop_requested.is_set():
                client.reset()
            elif not client.is_busy and elapsed_s > IDLE_GRACE_S:
                client.close_after_flush()
        await asyncio.sleep(0.05)
