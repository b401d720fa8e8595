"""Third-party routers to benchmark against. Each is installed on first use in its own virtual environment."""

import os
import ssl
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.request import HTTPSHandler, ProxyHandler, build_opener

import msgspec

from loadtests.support.processes import Process, find_free_port, format_local_url, run_process

PREFIX_ROUTER = "prefix-router"  # The name of this router in options and reports.
DEFAULT_PEERS_DIRECTORY = Path(os.environ.get("PREFIX_ROUTER_PEERS", ".peers"))


@dataclass(frozen=True)
class Peer:
    name: str  # The name of both the package and the executable.
    version: str
    subcommand: tuple[str, ...]
    # (option, default) for each interval that must be divided by the clock speed.
    intervals_s: tuple[tuple[str, int], ...]

    def install(self, peers_directory: Path = DEFAULT_PEERS_DIRECTORY) -> Path:
        venv = peers_directory / self.name
        executable = venv / "bin" / self.name
        if not executable.exists():
            print(f"Installing {self.name} {self.version} in {venv}", file=sys.stderr)
            subprocess.run([sys.executable, "-m", "venv", venv], check=True)
            subprocess.run([venv / "bin/pip", "install", "-q", f"{self.name}=={self.version}"], check=True)
        return executable

    def build_command(
        self, port: int, replica_urls: Sequence[str], peers_directory: Path = DEFAULT_PEERS_DIRECTORY
    ) -> list[str]:
        return [
            str(self.install(peers_directory)),
            *self.subcommand,
            *("--host", "127.0.0.1", "--port", str(port)),
            *("--prometheus-host", "127.0.0.1", "--prometheus-port", str(find_free_port())),
            *("--log-level", "warning" if self.name == "vllm-router" else "warn"),
            *("--worker-urls", *replica_urls),
        ]

    def build_interval_options(self, clock_speed: float) -> list[str]:
        return [f"{option}={max(1, round(seconds / clock_speed))}" for option, seconds in self.intervals_s]


PEERS = {
    peer.name: peer
    for peer in (
        Peer("sglang-router", "0.3.2", ("launch",), (("--eviction-interval-secs", 60),)),
        Peer(
            "smg",
            "1.13.0",
            ("launch", "--disable-tokenizer-autoload"),  # The flag prevents a tokenizer download.
            (("--eviction-interval-secs", 60), ("--load-monitor-interval", 10)),
        ),
        Peer("vllm-router", "0.2.0", (), ()),
    )
}


class _Worker(msgspec.Struct):
    is_healthy: bool


class _Workers(msgspec.Struct):
    workers: list[_Worker]


@contextmanager
def run_peer(
    peer: Peer,
    replica_urls: Sequence[str],
    *options: str,
    peers_directory: Path = DEFAULT_PEERS_DIRECTORY,
    tls_context: ssl.SSLContext | None = None,
) -> Iterator[tuple[str, Process]]:
    """Run `peer`, and yield its URL and process once it reports every replica as healthy.

    Pass `tls_context`, the client's context, if `options` enable TLS.
    """
    port = find_free_port()
    url = format_local_url(port).replace("http:", "https:") if tls_context else format_local_url(port)
    opener = build_opener(ProxyHandler({}), HTTPSHandler(context=tls_context))

    def is_ready() -> bool:
        try:
            with opener.open(f"{url}/workers", timeout=5) as response:
                workers = msgspec.json.decode(response.read(), type=_Workers).workers
        except OSError:
            return False
        return sum(worker.is_healthy for worker in workers) == len(replica_urls)

    command = peer.build_command(port, replica_urls, peers_directory)
    with run_process([*command, *options], is_ready=is_ready) as process:
        yield url, process


if __name__ == "__main__":
    for peer in PEERS.values():
        print(peer.install())
