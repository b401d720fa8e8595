"""Measures router CPU time per request and per streamed event, against sglang-router, SMG and nginx.

`python -m loadtests.overhead`. The routers receive the same requests in interleaved rounds, and each cell is
the median round. CPU time is the user and system time of a router's process tree, including background work.
"""

import argparse
import statistics
from collections import defaultdict, deque
from contextlib import ExitStack
from typing import Any, NamedTuple

from loadtests.support.markdown_table import print_heading, print_row
from loadtests.support.overhead.instant_replicas import CACHE_TOKENS, run_instant_replicas
from loadtests.support.overhead.routers import (
    CLIENT_COUNT,
    REPLICA_COUNT,
    RUST_ROUTERS,
    RouterUnderTest,
    format_number,
    run_router_under_test,
)
from loadtests.support.overhead.traffic import TENANT_SETTINGS, ConversationGenerator
from loadtests.support.peers import PREFIX_ROUTER


class RequestSize(NamedTuple):
    request_bytes: int
    conversations_per_round: int


BASELINE = "baseline"
STREAMED_EVENT = "streamed event"
REQUEST_SIZES = {
    "2 KB": RequestSize(2_000, 1200),
    "48 KB": RequestSize(48_000, 600),
    "400 KB": RequestSize(400_000, 140),
}
# By column, the maximum ratio of prefix-router's CPU time to that of the cheaper Rust router.
TARGET_RATIOS = {"2 KB": 0.7, "48 KB": 0.5, "400 KB": 0.5, STREAMED_EVENT: 0.85}
TARGET_MEMORY_MB = 200


def _measure_cpu_us(
    routers: dict[str, RouterUnderTest], round_count: int, client_count: int
) -> dict[str, dict[str, float]]:
    """Return the median CPU time by router name and column."""
    generators = {
        (name, column): ConversationGenerator(size.request_bytes)
        for name in routers
        for column, size in REQUEST_SIZES.items()
    }
    samples_us = defaultdict(list)
    order = deque(routers.items())
    for _ in range(round_count):
        order.rotate()  # So that no router always runs first after a change of request size.
        for column, size in REQUEST_SIZES.items():
            for name, router in order:
                generator = generators[name, column]
                router.send_traffic(generator, client_count, client_count)  # Opens the upstream connections.
                cpu_us, _ = router.send_traffic(generator, size.conversations_per_round, client_count)
                samples_us[name, column].append(cpu_us)
        for name, router in order:
            samples_us[name, STREAMED_EVENT].append(router.measure_event_cpu_us(generators[name, "2 KB"]))
    return {
        name: {column: statistics.median(samples_us[name, column]) for column in TARGET_RATIOS}
        for name in routers
    }


def _fill_cache_index(router: RouterUnderTest) -> None:
    """Send twice the fleet's cache capacity in short, mostly unique prompts, to maximize the entries."""
    conversation_count = 2 * REPLICA_COUNT * CACHE_TOKENS * 4 // 1_500
    router.send_traffic(ConversationGenerator(2_001), conversation_count, turn_count=1)


def _print_results(routers: dict[str, RouterUnderTest], cpu_us: dict[str, dict[str, float]]) -> None:
    print_heading("Router CPU, µs", *TARGET_RATIOS, "peak MB")
    for name, router in routers.items():
        print_row(name, *map(format_number, cpu_us[name].values()), f"{router.peak_memory_mb:.0f}")
    if PREFIX_ROUTER not in routers:
        return

    def print_ratios(title: str, names: list[str]) -> None:
        ratios = [
            cpu_us[PREFIX_ROUTER][column] / min(cpu_us[name][column] for name in names)
            for column in TARGET_RATIOS
        ]
        print_row(f"{PREFIX_ROUTER} / {title}", *(f"{ratio:.2f}" for ratio in ratios), "")

    if BASELINE in routers:
        print_ratios(BASELINE, [BASELINE])
    if rust_names := [name for name in RUST_ROUTERS if name in routers]:
        print_ratios("the cheaper Rust router", rust_names)
        print_row("target", *(f"{ratio:.2f}" for ratio in TARGET_RATIOS.values()), TARGET_MEMORY_MB)


def main() -> None:
    router_names = [PREFIX_ROUTER, *RUST_ROUTERS, "nginx"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--routers", nargs="+", choices=router_names, default=router_names)
    parser.add_argument("--clients", type=int, default=CLIENT_COUNT, help="requests in flight")
    parser.add_argument("--quick", action="store_true", help="run one round, and do not fill the cache index")
    parser.add_argument("--peers-log", action="store_true", help="peers log each request, as by default")
    parser.add_argument("--baseline", metavar="EXECUTABLE", help="another build of prefix-router to compare")
    parser.add_argument("--tenants", action="store_true", help="prefix-router checks a key and adds a salt")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    settings: dict[str, Any] = TENANT_SETTINGS if options.tenants else {}
    with ExitStack() as stack:
        ports = stack.enter_context(run_instant_replicas(REPLICA_COUNT))
        routers = {
            name: stack.enter_context(run_router_under_test(name, ports, options.peers_log, **settings))
            for name in options.routers
        }
        if options.baseline:
            routers[BASELINE] = stack.enter_context(
                run_router_under_test(PREFIX_ROUTER, ports, program=[options.baseline], **settings)
            )
        if not options.quick:
            for name in routers.keys() & {PREFIX_ROUTER, BASELINE}:
                _fill_cache_index(routers[name])
        cpu_us = _measure_cpu_us(routers, 1 if options.quick else options.rounds, options.clients)
    _print_results(routers, cpu_us)


if __name__ == "__main__":
    main()
