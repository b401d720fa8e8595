"""Starts the routers that the overhead benchmarks compare, and measures their CPU time and memory."""

import ssl
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
import trustme
import uvloop

from loadtests.support.overhead.client import send_conversations
from loadtests.support.overhead.instant_replicas import EVENT, format_stream_spec
from loadtests.support.overhead.traffic import TURNS_PER_CONVERSATION, ConversationGenerator
from loadtests.support.peers import PEERS, PREFIX_ROUTER, run_peer
from loadtests.support.processes import (
    ROUTER_COMMAND,
    Argument,
    find_free_port,
    format_local_url,
    is_port_open,
    is_url_ok,
    run_process,
)
from loadtests.support.servers import run_router

RUST_ROUTERS = ("sglang-router", "smg")
REPLICA_COUNT = 8
CLIENT_COUNT = 32
STREAM_COUNT, EVENTS_PER_STREAM, EVENT_INTERVAL_MS = 200, 300, 10

_NGINX_CONFIG = """
daemon off; pid {directory}/nginx.pid; worker_processes 1;
events {{ worker_connections 4096; }}
http {{
  access_log off; keepalive_requests 1000000; client_max_body_size 0; client_body_buffer_size 1m;
  {temp_paths}
  upstream replicas {{ {servers} keepalive 512; keepalive_requests 1000000; }}
  server {{
    listen 127.0.0.1:{port} backlog=4096;
    location / {{
      proxy_pass http://replicas; proxy_http_version 1.1; proxy_set_header Connection ""; proxy_buffering off;
    }}
  }}
}}
"""


@dataclass
class RouterUnderTest:
    """A running router whose resource usage is measured."""

    port: int
    pid: int
    tls_context: ssl.SSLContext | None = None  # The client's context, if the router serves TLS.
    peak_memory_mb: float = 0.0

    def send_traffic(
        self,
        generator: ConversationGenerator,
        conversation_count: int,
        client_count: int = CLIENT_COUNT,
        turn_count: int = TURNS_PER_CONVERSATION,
        response_spec: bytes = b"",
    ) -> tuple[float, int]:
        """Return the router's CPU time per request in microseconds, and the response bytes received."""
        cpu_before_s = self.get_cpu_time_s()
        received_bytes = uvloop.run(
            send_conversations(
                self.port,
                generator,
                conversation_count,
                client_count,
                turn_count,
                response_spec,
                self.tls_context,
            )
        )
        cpu_us = (self.get_cpu_time_s() - cpu_before_s) * 1e6 / (conversation_count * turn_count)
        self.peak_memory_mb = max(self.peak_memory_mb, self.get_memory_mb())
        return cpu_us, received_bytes

    def measure_event_cpu_us(self, generator: ConversationGenerator) -> float:
        """Return the CPU time per streamed event, including the cost of opening each stream."""
        response_spec = format_stream_spec(EVENTS_PER_STREAM, EVENT_INTERVAL_MS)
        cpu_us, received_bytes = self.send_traffic(generator, STREAM_COUNT, STREAM_COUNT, 1, response_spec)
        expected_bytes = STREAM_COUNT * EVENTS_PER_STREAM * len(EVENT)
        if received_bytes < expected_bytes:
            raise ConnectionError(f"events were lost: received {received_bytes} of {expected_bytes} bytes")
        return cpu_us / EVENTS_PER_STREAM

    def get_cpu_time_s(self) -> float:
        """Return the user and system time of the process tree. Linux only."""
        # psutil has a resolution of 10 ms. This clock ID is the result of clock_getcpuclockid(pid).
        return sum(time.clock_gettime(~process.pid << 3 | 2) for process in self._get_process_tree())

    def get_memory_mb(self) -> float:
        return sum(int(process.memory_info().rss) for process in self._get_process_tree()) / 1e6

    def _get_process_tree(self) -> list[psutil.Process]:
        process = psutil.Process(self.pid)
        return [process, *process.children(recursive=True)]


@contextmanager
def run_router_under_test(
    name: str,
    replica_ports: Sequence[int],
    log_peer_requests: bool = False,
    use_tls: bool = False,
    program: Sequence[Argument] = ROUTER_COMMAND,
    **settings: object,
) -> Iterator[RouterUnderTest]:
    """Run the router `name` with its default configuration.

    `settings` and `program` apply only to prefix-router. No router logs each request, except that the Rust
    routers do if `log_peer_requests` is true.
    """
    urls = [format_local_url(port) for port in replica_ports]
    with tempfile.TemporaryDirectory() as directory:
        cert_path, key_path = f"{directory}/cert.pem", f"{directory}/key.pem"
        tls_context = _issue_certificate(cert_path, key_path) if use_tls else None
        if name == PREFIX_ROUTER:
            settings |= {"replicas": urls} | (
                {"tls": {"cert": cert_path, "key": key_path}} if use_tls else {}
            )
            with run_router(settings, Path(directory), ready_path=None, program=program) as router:
                router.process.wait_until(lambda: is_url_ok(f"{router.admin_url}/status"))
                yield RouterUnderTest(router.port, router.process.pid, tls_context)
        elif name in RUST_ROUTERS:
            options = [f"--log-level={'info' if log_peer_requests else 'warn'}"]
            options += [f"--tls-cert-path={cert_path}", f"--tls-key-path={key_path}"] if use_tls else []
            with run_peer(PEERS[name], urls, *options, tls_context=tls_context) as (
                url,
                process,
            ):
                yield RouterUnderTest(int(url.rpartition(":")[2]), process.pid, tls_context)
                process.kill()  # A graceful shutdown waits several seconds even with no request in flight.
        else:
            port = find_free_port()
            servers = " ".join(f"server 127.0.0.1:{replica_port};" for replica_port in replica_ports)
            kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
            temp_paths = " ".join(f"{kind}_temp_path {directory}/{kind};" for kind in kinds)
            config_path = Path(directory, "nginx.conf")
            config_path.write_text(
                _NGINX_CONFIG.format(directory=directory, port=port, servers=servers, temp_paths=temp_paths)
            )
            with run_process(
                ["nginx", "-e", "stderr", "-c", config_path], is_ready=lambda: is_port_open(port)
            ) as process:
                yield RouterUnderTest(port, process.pid)


def _issue_certificate(cert_path: str, key_path: str) -> ssl.SSLContext:
    """Write a certificate and key for 127.0.0.1, and return a client context that trusts them."""
    authority, tls_context = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(tls_context)
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(cert_path)
    certificate.private_key_pem.write_to_path(key_path)
    return tls_context


def format_number(value: float) -> str:
    """Format `value` with one decimal if it is below 50, and with none otherwise."""
    return f"{value:,.{0 if value >= 50 else 1}f}"
