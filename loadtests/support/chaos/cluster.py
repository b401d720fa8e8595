"""The processes of a chaos run, and the faults that can be injected into them."""

import asyncio
import math
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from random import Random

import psutil
import redis
import yaml

from loadtests.support.processes import (
    ROUTER_COMMAND,
    Argument,
    find_free_port,
    format_local_url,
    is_port_open,
    is_url_ok,
    run_process,
)
from loadtests.support.servers import build_redis_command

REPLICA_COUNT = 4
ROUTER_WORKER_COUNTS = {"steady": 1, "single": 1, "workers": 2}  # By router name.
# A request can still be written to a killed process until its peer detects that the socket has closed.
CLOSE_DETECTION_DELAY_S = 0.25

REPLICA_FAULTS = ("killed", "frozen")
ROUTER_FAULTS = ("killed", "frozen", "worker killed", "edit", "bad edit")
REDIS_FAULTS = ("killed", "frozen", "flushed", "full")


class Service:
    """A process that can be restarted on the same port."""

    def __init__(
        self, name: str, port: int, command: Sequence[Argument], is_ready: Callable[[], bool]
    ) -> None:
        self.name, self.port, self.url = name, port, format_local_url(port)
        self.is_running = False
        self._command, self._is_ready = command, is_ready
        self._exit_stack = ExitStack()
        self._previous_output = ""

    def start(self) -> None:
        self.process = self._exit_stack.enter_context(run_process(self._command, is_ready=self._is_ready))
        self.is_running = True

    def kill(self) -> None:
        if self.is_running:
            self.is_running = False
            self.process.kill()
            self._previous_output += self.process.read_output()
            self._exit_stack.close()

    def read_output(self) -> str:
        """Return the output of the current process and of all previous ones."""
        return self._previous_output + (self.process.read_output() if self.is_running else "")


@dataclass
class Outage:
    """A request that was in flight on the service at any time in this interval is allowed to fail."""

    service_name: str
    started_at: float
    ended_at: float = math.inf


class ChaosCluster:
    """Four replicas, Redis and three routers. The first router is never killed, so its leaks accumulate."""

    def __init__(self, directory: Path) -> None:
        self.outages: list[Outage] = []
        self._directory = directory
        self.replicas = [self._create_replica(f"replica-{index}") for index in range(REPLICA_COUNT)]
        port = find_free_port()
        self.redis = Service("redis", port, build_redis_command(directory, port), lambda: is_port_open(port))
        self.routers = [self._create_router(name) for name in ROUTER_WORKER_COUNTS]
        self._admin_ports = {router.name: find_free_port() for router in self.routers}
        self._write_configs()

    def get_long_lived_router_process(self) -> psutil.Process:
        """Return the process of the router that is never killed."""
        return psutil.Process(self.routers[0].process.pid)

    async def inject_replica_fault(self, kind: str, rng: Random, duration_s: float) -> None:
        await self._kill_or_freeze(rng.choice(self.replicas), kind, duration_s)

    async def inject_router_fault(self, kind: str, rng: Random, duration_s: float) -> None:
        match kind:
            case "worker killed":
                router = self.routers[-1]
                workers = psutil.Process(router.process.pid).children()
                self.outages.append(
                    Outage(router.name, now := time.monotonic(), now + CLOSE_DETECTION_DELAY_S)
                )
                workers[rng.randrange(2) % len(workers)].kill()
            case "bad edit":
                for router in self.routers:
                    self._get_config_path(router.name).write_text("replicas:\n  - {url: ")
                await asyncio.sleep(duration_s)
                self._write_configs()
            case "edit":
                policy = rng.choice(["prefix", "prefix", "ring", "least_load", "round_robin"])
                change = {rng.choice(["drained_index", "removed_index"]): rng.randrange(REPLICA_COUNT)}
                self._write_configs(policy, **change)
                await asyncio.sleep(duration_s)
            case _:
                candidates = self.routers[1:] if kind == "killed" else self.routers
                await self._kill_or_freeze(rng.choice(candidates), kind, duration_s)

    async def inject_redis_fault(self, kind: str, rng: Random, duration_s: float) -> None:
        match kind:
            case "flushed":
                await asyncio.to_thread(self._execute_redis_command, "FLUSHALL")
            case "full":
                await asyncio.to_thread(self._execute_redis_command, "CONFIG SET", "maxmemory", "1")
                await asyncio.sleep(duration_s)
                await asyncio.to_thread(self._execute_redis_command, "CONFIG SET", "maxmemory", "0")
            case _:
                await self._kill_or_freeze(self.redis, kind, duration_s)

    async def _kill_or_freeze(self, service: Service, kind: str, duration_s: float) -> None:
        self.outages.append(outage := Outage(service.name, time.monotonic()))
        if kind == "frozen":
            os.killpg(service.process.pid, signal.SIGSTOP)
            await asyncio.sleep(duration_s)
            os.killpg(service.process.pid, signal.SIGCONT)
            outage.ended_at = time.monotonic()
        else:
            service.kill()
            outage.ended_at = time.monotonic() + CLOSE_DETECTION_DELAY_S
            await asyncio.sleep(duration_s)
            await asyncio.to_thread(service.start)

    def _execute_redis_command(self, *command: str) -> None:
        with redis.Redis("127.0.0.1", self.redis.port) as client:
            client.execute_command(*command)

    def _write_configs(
        self, policy: str = "prefix", drained_index: int | None = None, removed_index: int | None = None
    ) -> None:
        replicas = [
            {"url": replica.url, "name": replica.name, "drain": index == drained_index}
            for index, replica in enumerate(self.replicas)
            if index != removed_index
        ]
        for router in self.routers:
            config = {
                "listen": f"127.0.0.1:{router.port}",
                "admin_listen": f"127.0.0.1:{self._admin_ports[router.name]}",
                "redis": f"redis://127.0.0.1:{self.redis.port}/0",
                "workers": ROUTER_WORKER_COUNTS[router.name],
                "policy": policy,
                "replicas": replicas,
            }
            self._get_config_path(router.name).write_text(yaml.safe_dump(config))

    def _get_config_path(self, router_name: str) -> Path:
        return self._directory / f"{router_name}.yaml"

    def _create_replica(self, name: str) -> Service:
        port = find_free_port()
        command: list[Argument] = [sys.executable, "-m", "loadtests.support.chaos.echo_replica", port]
        return Service(name, port, command, lambda: is_port_open(port))

    def _create_router(self, name: str) -> Service:
        port = find_free_port()
        command: list[Argument] = [*ROUTER_COMMAND, "serve", "--config", self._get_config_path(name)]
        return Service(name, port, command, lambda: is_url_ok(f"{format_local_url(port)}/ready"))


@contextmanager
def run_cluster(directory: Path) -> Iterator[ChaosCluster]:
    cluster = ChaosCluster(directory)
    with ExitStack() as stack:
        for service in cluster.redis, *cluster.replicas, *cluster.routers:
            stack.callback(service.kill)
            service.start()
        yield cluster
