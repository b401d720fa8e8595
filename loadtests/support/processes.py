"""Starts subprocesses on loopback for tests and load tests, waits for readiness, and always stops them."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

ROUTER_COMMAND = (sys.executable, "-m", "prefix_router")
TIMEOUT_S = 60.0
STOP_TIMEOUT_S = 5.0  # Between SIGTERM and SIGKILL.
POLL_INTERVAL_S = 0.03

type Argument = str | int | float | Path

_allocated_ports: set[int] = set()
_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def find_free_port() -> int:
    """Return a loopback port that no earlier call in this process has returned.

    The port is left in TIME_WAIT, so that the kernel does not assign it to another process before the
    caller's server binds it with SO_REUSEADDR.
    """
    while True:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port: int = probe.getsockname()[1]
            with socket.create_connection(("127.0.0.1", port)):
                probe.accept()[0].close()
        if port not in _allocated_ports:
            _allocated_ports.add(port)
            return port


def format_local_url(port: int) -> str:
    return f"http://127.0.0.1:{port}"


def is_port_open(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def is_url_ok(url: str) -> bool:
    """Return whether a GET of `url` succeeds."""
    try:
        with _opener.open(url, timeout=5):
            return True
    except OSError:
        return False


def wait_until[T](
    condition: Callable[[], T], description: str = "the condition", timeout_s: float = TIMEOUT_S
) -> T:
    """Poll `condition` until it returns a truthy value, and return that value."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"timed out after {timeout_s:g} s waiting for {description}")
        time.sleep(POLL_INTERVAL_S)
    return result


@dataclass(frozen=True)
class Process:
    """A subprocess that is the leader of its own process group."""

    popen: subprocess.Popen[bytes]
    log_path: Path

    @property
    def pid(self) -> int:
        return self.popen.pid

    def read_output(self) -> str:
        """Return everything written to stdout and stderr so far."""
        return self.log_path.read_text(errors="replace")

    def send_signal(self, signal_number: int) -> None:
        self.popen.send_signal(signal_number)

    def wait(self, timeout_s: float = TIMEOUT_S) -> int:
        return self.popen.wait(timeout_s)

    def wait_until[T](
        self,
        condition: Callable[[], T],
        description: str = "the process to be ready",
        timeout_s: float = TIMEOUT_S,
    ) -> T:
        """Like the module's `wait_until`, but fail as soon as the process exits, and attach its output."""

        def check_condition() -> T:
            result = condition()
            if not result and self.popen.poll() is not None:
                raise ChildProcessError(f"{self.popen.args!r} exited with status {self.popen.returncode}")
            return result

        try:
            return wait_until(check_condition, description, timeout_s)
        except (TimeoutError, ChildProcessError) as error:
            error.add_note(self.read_output()[-4000:])
            raise

    def kill(self) -> None:
        """Send SIGKILL to the process group, and wait for the leader to exit."""
        # macOS raises PermissionError for a group that contains only zombies.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self.popen.wait()

    def stop(self) -> None:
        if self.popen.poll() is not None:
            return
        self.send_signal(signal.SIGTERM)
        self.send_signal(signal.SIGCONT)  # A stopped process handles SIGTERM only after it resumes.
        with suppress(subprocess.TimeoutExpired):
            self.wait(STOP_TIMEOUT_S)
        self.kill()


@contextmanager
def run_process(
    command: Sequence[Argument],
    *,
    is_ready: Callable[[], object] | None = None,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    timeout_s: float = TIMEOUT_S,
) -> Iterator[Process]:
    """Run `command` until the `with` block exits. `env` is added to the current environment."""
    if threading.current_thread() is threading.main_thread() and not signal.getsignal(signal.SIGTERM):
        # The default SIGTERM action skips `finally` blocks, which would leak the subprocess.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.NamedTemporaryFile("ab", suffix=".log") as log_file:
        popen = subprocess.Popen(
            [str(argument) for argument in command],
            stdin=subprocess.DEVNULL,
            stdout=log_file,
            stderr=log_file,
            env={**os.environ, **(env or {})},
            cwd=cwd,
            process_group=0,
        )
        process = Process(popen, Path(log_file.name))
        try:
            if is_ready:
                process.wait_until(is_ready, timeout_s=timeout_s)
            yield process
        finally:
            process.stop()


@dataclass(frozen=True)
class ReplicaProcess:
    """Simulated replicas that share one process."""

    process: Process
    ports: Sequence[int]

    @property
    def urls(self) -> list[str]:
        return [format_local_url(port) for port in self.ports]

    @property
    def url(self) -> str:
        return self.urls[0]


@contextmanager
def run_simulated_replicas(
    count: int = 1, *options: Argument, ports: Sequence[int] = ()
) -> Iterator[ReplicaProcess]:
    """Run `prefix-router replica` with `options` on `ports`, or by default on `count` free ports."""
    ports = ports or [find_free_port() for _ in range(count)]
    command = [*ROUTER_COMMAND, "replica", *(f"--port={port}" for port in ports), *options]
    with run_process(command, is_ready=lambda: all(map(is_port_open, ports))) as process:
        yield ReplicaProcess(process, ports)
