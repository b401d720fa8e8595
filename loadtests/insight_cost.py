"""The CPU time that request statistics, miss attribution and divergence detection add to a request.

The real scheduler places each request, in this process with no sockets, on a virtual clock. Only the
statistics' event handlers and their background work are timed.
"""

import json
import time
from collections.abc import Iterator
from itertools import count, islice
from statistics import fmean

import typer

from loadtests.support.markdown_table import print_heading, print_row
from prefix_router.observability.observer import UPDATE_INTERVAL_S
from prefix_router.observability.prefix_divergence.detector import DivergenceDetector
from prefix_router.observability.request_stats import RequestStats
from prefix_router.protocol.api import Api, Usage
from prefix_router.protocol.engine_metrics import EngineMetrics
from prefix_router.protocol.prompt import parse_prompt
from prefix_router.protocol.routes import Route
from prefix_router.scheduling.attempt import Outcome
from prefix_router.scheduling.events import AttemptStarted, EventBus, RequestFinished
from prefix_router.scheduling.policies import POLICIES
from prefix_router.scheduling.request import Request
from prefix_router.scheduling.scheduler import Scheduler
from prefix_router.simulation.synthetic_text import generate_prose

WARMUP_INTERVALS, MEASURED_INTERVALS = 6, 4  # The warm-up lets the sampler adapt to the request rate.
OUTLIER_THRESHOLD_NS = 1_000_000  # A longer timing means that the OS preempted the process.
REPLICA_COUNT = 8
TURNS_PER_CONVERSATION = 8
WORKLOADS = ("conversations", "unique prompts", "a timestamp in front")
ROUTE = Route("/v1/chat/completions", Api.CHAT)
REQUEST_ID = "0" * 32


def _generate_bodies(workload: str, size: int) -> Iterator[bytes]:
    shared = generate_prose("shared", size - 800)
    for index in count():
        user, turn = divmod(index, TURNS_PER_CONVERSATION) if workload == "conversations" else (index, 0)
        system = shared
        if workload == "unique prompts":
            system = shared.replace(" ", chr(0x100 + index % 1700)).replace("e", chr(0x100 + index // 1700))
            system = system[: len(shared) * 3 // 4]
        elif workload != "conversations":
            system = f"Now: {1_800_000_000 + index}. {shared}"
        turns = [{"role": "user", "content": f"{user} asks, {n}: {shared[:100]}"} for n in range(turn + 1)]
        yield json.dumps({"model": "m", "messages": [{"role": "system", "content": system}, *turns]}).encode()


def _measure_cost_us(workload: str, size: int, rate: int) -> tuple[float, float]:
    """Returns the mean cost for each request in the event handlers, and in the background."""
    now = 1.0
    scheduler = Scheduler(POLICIES["prefix"](), 0, EventBus())
    registry = scheduler.registry
    registry.set_replicas({str(index): 1 for index in range(REPLICA_COUNT)})
    for name in registry.replicas:
        registry.set_metrics(name, EngineMetrics(cache_tokens=420_000, block_tokens=16), now)
    # The statistics have their own bus, so that their handlers are timed apart from the scheduler.
    events, detector = EventBus(), DivergenceDetector()
    stats, bodies = RequestStats(registry, detector, events), _generate_bodies(workload, size)
    handler_ns: list[int] = []
    background_ns = 0
    for interval in range(WARMUP_INTERVALS + MEASURED_INTERVALS):
        if interval == WARMUP_INTERVALS:
            handler_ns, background_ns = [], 0
        for body in islice(bodies, round(rate * UPDATE_INTERVAL_S)):
            now += 1 / rate
            handler_ns.append(_time_request(body, scheduler, events, now))
        background_ns += _time_background_work(detector, stats, now)
    mean_handler_ns = fmean([elapsed for elapsed in handler_ns if elapsed < OUTLIER_THRESHOLD_NS])
    return mean_handler_ns / 1000, background_ns / len(handler_ns) / 1000


def _time_request(body: bytes, scheduler: Scheduler, events: EventBus, now: float) -> int:
    request = Request(parse_prompt(Api.CHAT, body), now)
    attempt = scheduler.add_request(request, now)
    assert attempt, "With max_hold_s=0 no request is queued."
    elapsed_ns = _time_handlers(events, AttemptStarted(attempt))
    usage = Usage(request.prompt_bytes // 4, attempt.reservation.match.cached_bytes // 64 * 16, 1)
    scheduler.finish_attempt(attempt, Outcome.SUCCEEDED, now, usage)
    finished = RequestFinished(REQUEST_ID, ROUTE, "", 200, now, now, request, attempt)
    return elapsed_ns + _time_handlers(events, finished)


def _time_background_work(detector: DivergenceDetector, stats: RequestStats, now: float) -> int:
    started_at = time.thread_time_ns()
    while detector.process_next_sample(now):
        pass
    stats.flush()
    return time.thread_time_ns() - started_at


def _time_handlers(events: EventBus, event: object) -> int:
    """Subtracts the cost of reading the clock."""
    read_clock = time.perf_counter_ns
    calibrated_at, started_at = read_clock(), read_clock()
    events.publish(event)
    return read_clock() - started_at - (started_at - calibrated_at)


def main(rate: int = typer.Option(2000, min=2, max=10_000, help="Requests a second.")) -> None:
    print_heading("Request", "Traffic", "On its path, us", "Off it, us")
    for size in 2000, 48_000:
        for workload in WORKLOADS:
            handler_us, background_us = _measure_cost_us(workload, size, rate)
            print_row(f"{size // 1000} KB", workload, f"{handler_us:.1f}", f"{background_us:.1f}")


if __name__ == "__main__":
    typer.run(main)
