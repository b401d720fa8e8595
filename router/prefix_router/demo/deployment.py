"""A local deployment: mock replicas in this process, behind `prefix-router serve` in a child process."""

import asyncio
import socket
import sys
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import yaml

HOST = "127.0.0.1"
REPLICA_NAMES = ("a", "b", "c", "d")
STARTUP_TIMEOUT_S = 60
READINESS_POLL_INTERVAL_S = 0.05

# Takes a host and a port. The context manager serves one replica there and yields the bound port.
type ReplicaFactory = Callable[[str, int], AbstractAsyncContextManager[int]]


class DemoError(Exception):
    """The router process failed to start, or exited with an error."""


@dataclass(frozen=True)
class Deployment:
    policy: str
    url: str
    admin_url: str
    config_path: Path
    log_path: Path
    router_process: asyncio.subprocess.Process

    def create_error(self, event: str) -> DemoError:
        return DemoError(f"The router {event}. Its log ends with:\n{self.log_path.read_text()[-2000:]}")

    async def wait_until_ready(self, session: aiohttp.ClientSession) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(STARTUP_TIMEOUT_S):
                while self.router_process.returncode is None:
                    with suppress(aiohttp.ClientError):
                        async with session.get(f"{self.url}/ready", raise_for_status=True):
                            return
                    await asyncio.sleep(READINESS_POLL_INTERVAL_S)
        raise self.create_error("did not start")


@asynccontextmanager
async def run_deployment(
    serve_replica: ReplicaFactory, policy: str, port: int, admin_port: int
) -> AsyncIterator[Deployment]:
    async with AsyncExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="prefix-router-demo-")))
        replicas = []
        for name in REPLICA_NAMES:
            replica_port = await stack.enter_async_context(serve_replica(HOST, 0))
            replicas.append({"name": name, "url": f"http://{HOST}:{replica_port}"})
        listen, admin_listen = (f"{HOST}:{free_port}" for free_port in _find_free_ports(port, admin_port))
        config = {"listen": listen, "admin_listen": admin_listen, "policy": policy, "replicas": replicas}
        config_path, log_path = directory / "router.yaml", directory / "router.log"
        config_path.write_text(yaml.safe_dump(config, sort_keys=False))
        command = sys.executable, "-m", "prefix_router", "serve", "--config", config_path
        with log_path.open("wb") as log_file:
            process = await asyncio.create_subprocess_exec(*command, stdout=log_file, stderr=log_file)
        stack.push_async_callback(_kill_router, process)
        yield Deployment(policy, f"http://{listen}", f"http://{admin_listen}", config_path, log_path, process)


def _find_free_ports(*preferred_ports: int) -> list[int]:
    """Returns each preferred port, or an ephemeral port if it is 0 or cannot be bound."""
    sockets = []
    for port in preferred_ports:
        try:
            sockets.append(socket.create_server((HOST, port)))
        except OSError:
            sockets.append(socket.create_server((HOST, 0)))
    ports = [sock.getsockname()[1] for sock in sockets]
    for sock in sockets:
        sock.close()
    return ports


async def _kill_router(process: asyncio.subprocess.Process) -> None:
    """Sends SIGKILL. The replicas stop too, so there is nothing to drain."""
    with suppress(ProcessLookupError):
        process.kill()
    await process.wait()
