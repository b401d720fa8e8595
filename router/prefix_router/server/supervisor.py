"""Runs several worker processes on one listening socket, and replaces those that exit or freeze.

The supervisor owns the socket, so no pending connection is bound to a particular worker: any worker accepts
it, and a dead or frozen worker loses only its established connections. The supervisor has no threads and no
event loop, so it is safe to fork.
"""

import asyncio
import logging
import mmap
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.process import BaseProcess
from types import FrameType

from prefix_router.config import reloader
from prefix_router.config.yaml_reader import ConfigError
from prefix_router.replication import redis_sync
from prefix_router.server import settings
from prefix_router.server.settings import LiveSettings

MIN_RESPAWN_INTERVAL_S = 1.0
# 60 s. Counted in supervisor polls, not by a clock, so that suspending the whole machine kills no worker.
MAX_MISSED_HEARTBEATS = 240
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class WorkerSlot:
    """The resources of one worker index, which a replacement process inherits."""

    index: int
    internal_listener: socket.socket  # On loopback, for admin requests addressed to this worker alone.
    internal_ports: tuple[int, ...]  # The port of that listener for every worker, by index.
    heartbeat: mmap.mmap = field(default_factory=lambda: mmap.mmap(-1, 1))  # One byte of shared memory.

    def start_heartbeat(self) -> None:
        """Sets `heartbeat` periodically from the running event loop. The supervisor clears it."""
        self.heartbeat[0] = 1
        asyncio.get_running_loop().call_later(reloader.POLL_INTERVAL_S, self.start_heartbeat)


@dataclass
class _Worker:
    process: BaseProcess
    started_at: float
    missed_heartbeats: int = 0


class Supervisor:
    def __init__(
        self, live_settings: LiveSettings, listener: socket.socket, run_worker: Callable[[WorkerSlot], None]
    ) -> None:
        """`run_worker` runs in each child process. It must start the heartbeat, and drain on SIGTERM."""
        listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(live_settings.config.workers)]
        ports = tuple(internal.getsockname()[1] for internal in listeners)
        self._slots = [WorkerSlot(index, internal, ports) for index, internal in enumerate(listeners)]
        self._listener = listener
        self._run_worker = run_worker
        # Polled here too, so that a replacement inherits the last valid settings even if the file is invalid.
        self._settings = live_settings
        self._workers: dict[int, _Worker] = {}
        self._signal_count = 0
        # Workers drain at EOF on this pipe, which also occurs if the supervisor is killed.
        self._shutdown_read_fd, self._shutdown_write_fd = os.pipe()

    def run(self) -> None:
        """Returns after a stop signal, once the workers have drained. A second signal kills them."""
        for signal_number in STOP_SIGNALS:
            signal.signal(signal_number, self._count_signal)
        reloader.log.disabled = settings.log.disabled = True
        try:
            for slot in self._slots:
                self._start_worker(slot)
            initial_processes = [worker.process for worker in self._workers.values()]
            while not self._signal_count:
                time.sleep(reloader.POLL_INTERVAL_S)
                self._settings.poll_files()
                if any(process.exitcode == os.EX_CONFIG for process in initial_processes):
                    raise ConfigError("The workers could not start.")
                self._kill_frozen_workers()
                self._replace_dead_workers()
        finally:
            self._drain_workers()

    def _count_signal(self, signal_number: int, frame: FrameType | None) -> None:
        self._signal_count += 1

    def _start_worker(self, slot: WorkerSlot) -> None:
        process = multiprocessing.get_context("fork").Process(target=self._run_child, args=(slot,))
        process.start()
        self._workers[slot.index] = _Worker(process, time.monotonic())
        log.info("Worker %d is process %s", slot.index, process.pid)

    def _kill_frozen_workers(self) -> None:
        for index, worker in self._workers.items():
            heartbeat = self._slots[index].heartbeat
            worker.missed_heartbeats = 0 if heartbeat[0] else worker.missed_heartbeats + 1
            heartbeat[0] = 0
            if worker.missed_heartbeats == MAX_MISSED_HEARTBEATS:
                log.error(
                    "Worker %d has been frozen for %g s",
                    index,
                    MAX_MISSED_HEARTBEATS * reloader.POLL_INTERVAL_S,
                )
                worker.process.kill()

    def _replace_dead_workers(self) -> None:
        for index, worker in self._workers.items():
            is_respawn_allowed = time.monotonic() > worker.started_at + MIN_RESPAWN_INTERVAL_S
            if not worker.process.is_alive() and not self._signal_count and is_respawn_allowed:
                log.warning(
                    "Worker %d exited with status %s, and is replaced", index, worker.process.exitcode
                )
                self._start_worker(self._slots[index])

    def _drain_workers(self) -> None:
        self._listener.close()
        os.close(self._shutdown_write_fd)
        for worker in self._workers.values():
            while worker.process.is_alive():
                if self._signal_count > 1:
                    worker.process.kill()
                worker.process.join(0.1)

    def _run_child(self, slot: WorkerSlot) -> None:
        for signal_number in STOP_SIGNALS:
            signal.signal(signal_number, signal.SIG_DFL)
        os.close(self._shutdown_write_fd)
        threading.Thread(target=self._watch_shutdown_pipe, daemon=True).start()
        # All workers see the same reloads and Redis errors, so only worker 0 logs them.
        reloader.log.disabled = settings.log.disabled = redis_sync.log.disabled = slot.index > 0
        try:
            self._run_worker(slot)
        except ConfigError as error:
            log.error("%s", error)
            sys.exit(os.EX_CONFIG)

    def _watch_shutdown_pipe(self) -> None:
        os.read(self._shutdown_read_fd, 1)
        os.kill(os.getpid(), signal.SIGTERM)
