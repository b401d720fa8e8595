"""Measures router CPU time for each API, prompt shape, option and fleet size, against the Rust routers.

`python -m loadtests.overhead_sweep`. The replicas respond immediately. The routers run in interleaved rounds,
and each cell is the median round. The Rust routers log no requests, and tenants and Redis are enabled only in
prefix-router. Each round opens new connections, so the TLS results include a handshake per 15 to 30 requests.
"""

import argparse
import copy
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from loadtests.support.markdown_table import print_heading, print_row
from loadtests.support.overhead import traffic
from loadtests.support.overhead.instant_replicas import run_instant_replicas
from loadtests.support.overhead.routers import (
    CLIENT_COUNT,
    REPLICA_COUNT,
    RUST_ROUTERS,
    RouterUnderTest,
    format_number,
    run_router_under_test,
)
from loadtests.support.overhead.traffic import API_KEY, TENANT_SETTINGS, ConversationGenerator, RequestFormat
from loadtests.support.peers import PREFIX_ROUTER
from loadtests.support.processes import ROUTER_COMMAND, format_local_url, is_url_ok, wait_until
from loadtests.support.servers import run_redis, run_router
from prefix_router.simulation.traces import read_trace

ROUND_COUNT = 7


@dataclass(frozen=True)
class Case:
    title: str
    request_bytes: int
    conversations_per_round: int
    request_format: RequestFormat = traffic.CHAT
    message_bytes: int = 0
    response_spec: bytes = b""
    client_count: int = CLIENT_COUNT

    def measure_cpu_us(self, routers: dict[str, RouterUnderTest]) -> dict[str, float]:
        """Return the CPU time per request by router name, omitting Rust routers that reject the requests."""
        senders = {}
        generator = ConversationGenerator(self.request_bytes, self.request_format, self.message_bytes)
        for name, router in routers.items():
            send = partial(
                router.send_traffic,
                copy.deepcopy(generator),
                client_count=self.client_count,
                response_spec=self.response_spec,
            )
            try:
                send(max(self.client_count, self.conversations_per_round // 3))
                senders[name] = send
            except ConnectionError:
                if name not in RUST_ROUTERS:
                    raise
        rounds = [
            [send(self.conversations_per_round)[0] for send in senders.values()] for _ in range(ROUND_COUNT)
        ]
        return dict(zip(senders, map(statistics.median, zip(*rounds, strict=True)), strict=True))


SMALL_CHAT, TYPICAL_CHAT = Case("Chat, 2 KB", 2_000, 192), Case("Chat, 48 KB", 48_000, 96)


def _print_cpu_row(title: str, cpu_us: dict[str, float], name: str = PREFIX_ROUTER) -> None:
    rust_cells = "refused", ""
    if rust_results := [(cpu_us[peer], peer) for peer in RUST_ROUTERS if peer in cpu_us]:
        rust_us, rust_name = min(rust_results)
        rust_cells = f"{format_number(rust_us)} ({rust_name})", f"{cpu_us[name] / rust_us:.2f}"
    ratio_to_defaults = "" if name == PREFIX_ROUTER else f"{cpu_us[name] / cpu_us[PREFIX_ROUTER]:.2f}"
    print_row(title, format_number(cpu_us[name]), *rust_cells, ratio_to_defaults)


def _print_value_row(title: str, value: float, suffix: str = "") -> None:
    print_row(title, format_number(value) + suffix, "", "", "")


def _start_routers(
    stack: ExitStack, ports: Sequence[int], use_tls: bool = False
) -> dict[str, RouterUnderTest]:
    """Start new routers for each part, so that the compared routers have received the same traffic."""
    return {
        name: stack.enter_context(run_router_under_test(name, ports, use_tls=use_tls))
        for name in (PREFIX_ROUTER, *RUST_ROUTERS)
    }


def _measure_request_shapes(stack: ExitStack, ports: Sequence[int], directory: Path) -> None:
    routers = _start_routers(stack, ports)
    for case in (
        SMALL_CHAT,
        TYPICAL_CHAT,
        Case("Completions, 48 KB", 48_000, 96, traffic.COMPLETIONS),
        Case("Messages with tool calls, 48 KB", 48_000, 96, traffic.MESSAGES),
        Case("Responses, 48 KB", 48_000, 96, traffic.RESPONSES),
        Case("Embeddings, 2 KB", 2_000, 192, traffic.EMBEDDINGS),
        Case("Token IDs, about 9,000", 48_000, 64, traffic.TOKEN_IDS),
        Case("1,000 short messages", 80_000, 32, message_bytes=60),
        Case("Chinese, 48 KB", 48_000, 96, traffic.CHINESE_CHAT),
        Case("A 20 MB image", 2_000, 1, traffic.build_image_chat_format(20_000_000), client_count=1),
        Case("A response of 4,000 tokens, not streamed", 2_000, 192, response_spec=b"tokens-4000"),
        Case("A response of 20 events, streamed", 2_000, 64, response_spec=b"stream-20x1"),
        Case("Chat, 2 KB, one request at a time", 2_000, 96, client_count=1),
    ):
        _print_cpu_row(case.title, case.measure_cpu_us(routers))
    cpu_us = {
        name: router.measure_event_cpu_us(ConversationGenerator(2_000)) for name, router in routers.items()
    }
    _print_cpu_row("A streamed event", cpu_us)
    _print_value_row("Streamed tokens a second of one worker's CPU", round(1e6 / cpu_us[PREFIX_ROUTER], -3))


def _measure_options(stack: ExitStack, ports: Sequence[int], directory: Path) -> None:
    options: dict[str, dict[str, Any]] = {
        "tenants": TENANT_SETTINGS,
        "Redis": {"redis": stack.enter_context(run_redis(directory)).url},
    }
    routers = _start_routers(stack, ports)
    for name, settings in options.items():
        routers[name] = stack.enter_context(run_router_under_test(PREFIX_ROUTER, ports, **settings))
    for case in SMALL_CHAT, TYPICAL_CHAT:
        cpu_us = case.measure_cpu_us(routers)
        for name in options:
            _print_cpu_row(f"{case.title}, with {name}", cpu_us, name)


def _measure_tls(stack: ExitStack, ports: Sequence[int], directory: Path) -> None:
    routers = _start_routers(stack, ports, use_tls=True)
    routers |= {
        "TLS": routers[PREFIX_ROUTER],
        PREFIX_ROUTER: stack.enter_context(run_router_under_test(PREFIX_ROUTER, ports)),
    }
    for case in SMALL_CHAT, TYPICAL_CHAT:
        _print_cpu_row(f"{case.title}, with TLS", case.measure_cpu_us(routers), "TLS")


def _measure_fleet_size(replica_count: int, stack: ExitStack, ports: Sequence[int], directory: Path) -> None:
    title = f"{replica_count} replicas"
    routers = _start_routers(stack, stack.enter_context(run_instant_replicas(replica_count)))
    routers |= {
        title: routers[PREFIX_ROUTER],
        PREFIX_ROUTER: stack.enter_context(run_router_under_test(PREFIX_ROUTER, ports)),
    }
    for case in SMALL_CHAT, TYPICAL_CHAT:
        _print_cpu_row(f"{case.title}, {title}", case.measure_cpu_us(routers), title)


def _measure_elapsed_ms(action: Callable[[], object]) -> float:
    started_at = time.perf_counter()
    action()
    return (time.perf_counter() - started_at) * 1000


def _measure_operations(stack: ExitStack, ports: Sequence[int], directory: Path) -> None:
    for fleet_ports in ports, stack.enter_context(run_instant_replicas(256)):
        for title, elapsed_ms in _time_operations(fleet_ports, directory).items():
            _print_value_row(f"{title}, {len(fleet_ports)} replicas", elapsed_ms, " ms elapsed")


def _time_operations(ports: Sequence[int], directory: Path) -> dict[str, float]:
    started_at = time.perf_counter()
    with run_router({"replicas": [format_local_url(port) for port in ports]}, directory) as router:
        elapsed_ms = {"Start-up, until ready": (time.perf_counter() - started_at) * 1000}
        RouterUnderTest(router.port, router.process.pid).send_traffic(ConversationGenerator(2_000), 512)
        for title, path in ("`/metrics`", "/metrics"), ("The page", "/"), ("`/status`", "/status"):
            fetch = partial(wait_until, partial(is_url_ok, router.admin_url + path))
            elapsed_ms[title] = statistics.median(_measure_elapsed_ms(fetch) for _ in range(5))
        router.update_config(api_keys=[API_KEY])
        wait_until_key_required = partial(wait_until, lambda: not is_url_ok(f"{router.url}/v1/models"))
        return elapsed_ms | {"Reload, from saving to effect": _measure_elapsed_ms(wait_until_key_required)}


def _measure_simulate(path: Path, directory: Path) -> None:
    """Time `simulate` on the trace at `path`, and on ten consecutive copies with distinct block IDs."""
    trace = read_trace(path)
    span_ms = max(line.timestamp or 0 for line in trace.entries)
    for copy_count in 1, 10:
        lines = [
            replace(
                line,
                timestamp=(line.timestamp or 0) + copy_index * span_ms,
                hash_ids=[block_id + copy_index * trace.block_id_count for block_id in line.hash_ids],
            )
            for copy_index in range(copy_count)
            for line in trace.entries
        ]
        (directory / "trace.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(lines))
        command = [*ROUTER_COMMAND, "simulate", str(directory / "trace.jsonl"), "--policy=prefix"]
        elapsed_ms = _measure_elapsed_ms(partial(subprocess.run, command, check=True, capture_output=True))
        _print_value_row(f"`simulate`, {len(lines):,} requests", elapsed_ms, " ms elapsed")


def main() -> None:
    parts: dict[str, Callable[[ExitStack, Sequence[int], Path], None]] = {
        "shapes": _measure_request_shapes,
        "options": _measure_options,
        "tls": _measure_tls,
        **{
            f"fleet-{replica_count}": partial(_measure_fleet_size, replica_count)
            for replica_count in (2, 64, 256)
        },
        "operating": _measure_operations,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--trace", type=Path, help="a trace with timestamps, on which to time `simulate`")
    options = parser.parse_args()
    print_heading(
        "CPU a request, µs",
        PREFIX_ROUTER,
        "Cheaper Rust router",
        "Ratio",
        f"Against its defaults, {REPLICA_COUNT} replicas",
    )
    with tempfile.TemporaryDirectory() as directory, run_instant_replicas(REPLICA_COUNT) as ports:
        for name in options.parts:
            with ExitStack() as stack:
                parts[name](stack, ports, Path(directory))
        if options.trace:
            _measure_simulate(options.trace, Path(directory))


if __name__ == "__main__":
    main()
