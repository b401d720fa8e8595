"""Keeps 10,000 streams open on one worker, and measures the memory per stream.

`python -m loadtests.open_streams`. Memory is the growth of the worker's resident set once every stream has
filled its buffers, which excludes the kernel's socket buffers. Every stream must complete. The worker needs
two file descriptors per stream, so a low `ulimit -Hn` reduces the number of streams.
"""

import argparse
import asyncio
import resource
import tempfile
from contextlib import ExitStack
from pathlib import Path

import uvloop

from loadtests.support.markdown_table import print_heading, print_row
from loadtests.support.overhead.client import HttpConnection
from loadtests.support.overhead.instant_replicas import EVENT, format_stream_spec, run_instant_replicas
from loadtests.support.overhead.routers import REPLICA_COUNT, RouterUnderTest
from loadtests.support.overhead.traffic import ConversationGenerator
from loadtests.support.processes import format_local_url
from loadtests.support.servers import run_router
from prefix_router.proxy.process_tuning import tune_process

EVENTS_PER_STREAM, EVENT_INTERVAL_MS = 70, 1000
BUFFER_FULL_EVENTS = 22  # After this many events, the router's per-response buffer is full.
CONNECT_BATCH_SIZE = 250
RESERVED_FILE_COUNT = 100
RUN_TIMEOUT_S = 170


async def _measure_peak_memory_mb(router: RouterUnderTest, stream_count: int, request_bytes: int) -> float:
    """Return the worker's peak memory while all the streams are open."""
    generator = ConversationGenerator(request_bytes)
    response_spec = format_stream_spec(EVENTS_PER_STREAM, EVENT_INTERVAL_MS)
    connections: list[HttpConnection] = []
    responses = []
    while len(connections) < stream_count:
        for _ in range(min(CONNECT_BATCH_SIZE, stream_count - len(connections))):
            connections.append(await HttpConnection.open(router.port))
            request = next(generator.generate_requests(1, response_spec))
            responses.append(connections[-1].send_request(request))
        while not (connections[-1].received_bytes or responses[-1].done()):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    peak_mb = 0.0
    while min(connection.received_bytes for connection in connections) < BUFFER_FULL_EVENTS * len(EVENT):
        if finished := next((response for response in responses if response.done()), None):
            raise finished.exception() or TimeoutError(
                "the first stream ended before the last had filled its buffer"
            )
        await asyncio.sleep(1)
        peak_mb = max(peak_mb, router.get_memory_mb())
    await asyncio.gather(*responses)
    if any(connection.received_bytes < EVENTS_PER_STREAM * len(EVENT) for connection in connections):
        raise ConnectionError("a stream received fewer events than were sent")
    return peak_mb


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=10_000)
    parser.add_argument("--request-bytes", type=int, default=2_000)
    options = parser.parse_args()
    _, max_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < max_open_files < 2 * options.streams + RESERVED_FILE_COUNT:
        options.streams = (max_open_files - RESERVED_FILE_COUNT) // 2
        print(f"`ulimit -Hn` is {max_open_files:,}, which allows only {options.streams:,} streams.\n")
    tune_process()
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        urls = [format_local_url(port) for port in stack.enter_context(run_instant_replicas(REPLICA_COUNT))]
        # Disable queueing: these prompts fill the replicas' caches, and a queued request opens no stream.
        router_process = stack.enter_context(run_router({"replicas": urls, "max_hold": 0}, directory))
        router = RouterUnderTest(router_process.port, router_process.process.pid)
        router.send_traffic(ConversationGenerator(options.request_bytes + 1), 32)
        before_mb = router.get_memory_mb()
        measurement = _measure_peak_memory_mb(router, options.streams, options.request_bytes)
        peak_mb = uvloop.run(asyncio.wait_for(measurement, RUN_TIMEOUT_S))
    print_heading("Open streams", "Request bytes", "MB before", "MB with all open", "KB a stream")
    per_stream_kb = (peak_mb - before_mb) * 1000 / options.streams
    values = options.streams, options.request_bytes, before_mb, peak_mb, per_stream_kb
    print_row(*(f"{value:,.0f}" for value in values))


if __name__ == "__main__":
    main()
