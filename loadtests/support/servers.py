"""Runs the router and redis-server as subprocesses."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import yaml

from loadtests.support.processes import (
    ROUTER_COMMAND,
    Argument,
    Process,
    find_free_port,
    is_port_open,
    is_url_ok,
    run_process,
)


@dataclass
class RouterProcess:
    process: Process
    config_path: Path
    config: dict[str, Any]

    @property
    def url(self) -> str:
        return f"http://{self.config['listen']}"

    @property
    def port(self) -> int:
        return int(self.config["listen"].rpartition(":")[2])

    @property
    def admin_url(self) -> str:
        return f"http://{self.config['admin_listen']}"

    def update_config(self, **changes: object) -> None:
        """Rewrite the config file with `changes` applied to its top-level keys."""
        self.config |= changes
        self.config_path.write_text(yaml.safe_dump(self.config))

    def get_cpu_time_s(self) -> float:
        times = psutil.Process(self.process.pid).cpu_times()
        return times.user + times.system


@contextmanager
def run_router(
    config: Mapping[str, Any],
    directory: Path,
    *,
    env: Mapping[str, str] | None = None,
    ready_path: str | None = "/ready",
    program: Sequence[Argument] = ROUTER_COMMAND,
) -> Iterator[RouterProcess]:
    """Run `prefix-router serve` on free ports.

    Yields when a GET of the path `ready_path` succeeds, or immediately if `ready_path` is None.
    """
    config = {
        "listen": f"127.0.0.1:{find_free_port()}",
        "admin_listen": f"127.0.0.1:{find_free_port()}",
        **config,
    }
    config_path = directory / f"router-{config['listen'].rpartition(':')[2]}.yaml"
    config_path.write_text(yaml.safe_dump(config))
    with run_process([*program, "serve", "--config", config_path], env=env) as process:
        router = RouterProcess(process, config_path, config)
        if ready_path:
            process.wait_until(lambda: is_url_ok(router.url + ready_path), f"{ready_path} to succeed")
        yield router


@dataclass
class RedisProcess:
    process: Process
    port: int

    @property
    def url(self) -> str:
        return f"redis://127.0.0.1:{self.port}/0"


def build_redis_command(directory: Path, port: int) -> list[Argument]:
    return ["redis-server", "--bind", "127.0.0.1", "--port", port, "--save", "", "--dir", directory]


@contextmanager
def run_redis(directory: Path, *options: Argument, port: int | None = None) -> Iterator[RedisProcess]:
    listen_port = port or find_free_port()
    with run_process(
        [*build_redis_command(directory, listen_port), *options], is_ready=lambda: is_port_open(listen_port)
    ) as process:
        yield RedisProcess(process, listen_port)
