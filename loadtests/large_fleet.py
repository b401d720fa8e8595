"""Measures whether monitoring a large fleet increases inter-token latency.

`python -m loadtests.large_fleet`. Every replica has a metrics page of the size of vLLM's. One stream,
served by another process, sends an event every 5 ms, and the client measures the inter-arrival times.
"""

import argparse
import asyncio
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import uvloop

from loadtests.support.markdown_table import print_heading, print_row
from loadtests.support.overhead.client import HttpConnection
from loadtests.support.overhead.instant_replicas import format_stream_spec, run_instant_replicas
from loadtests.support.overhead.traffic import ConversationGenerator
from loadtests.support.processes import format_local_url
from loadtests.support.servers import RouterProcess, run_router
from prefix_router.proxy.process_tuning import tune_process

REPLICA_COUNTS = (2, 64, 256)
EVENT_COUNT, EVENT_INTERVAL_MS = 3000, 5
IDLE_DURATION_S = 5.0


class _TimingConnection(HttpConnection):
    def __init__(self) -> None:
        self.arrival_times: list[float] = []

    def on_body(self, body: bytes) -> None:
        self.arrival_times.append(time.perf_counter())


async def _measure_event_intervals_ms(port: int) -> list[float]:
    connection = await _TimingConnection.open(port)
    request = next(
        ConversationGenerator(2000).generate_requests(
            response_spec=format_stream_spec(EVENT_COUNT, EVENT_INTERVAL_MS)
        )
    )
    await asyncio.wait_for(connection.send_request(request), 60)
    connection.transport.close()
    return [(later - earlier) * 1000 for earlier, later in pairwise(connection.arrival_times)]


def _measure_idle_cpu_share(router: RouterProcess) -> float:
    cpu_before_s = router.get_cpu_time_s()
    time.sleep(IDLE_DURATION_S)
    return (router.get_cpu_time_s() - cpu_before_s) / IDLE_DURATION_S


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    tune_process()
    print_heading("Replicas", "Idle, of a core", "Median gap, ms", "p99", "Longest")
    for replica_count in REPLICA_COUNTS:
        with (
            tempfile.TemporaryDirectory() as directory,
            run_instant_replicas(1) as (streaming_port,),
            run_instant_replicas(replica_count - 1) as drained_ports,
        ):
            replicas = [
                {"url": format_local_url(port), "drain": port != streaming_port}
                for port in (streaming_port, *drained_ports)
            ]
            with run_router({"replicas": replicas}, Path(directory)) as router:
                intervals_ms, idle_cpu_share = (
                    uvloop.run(_measure_event_intervals_ms(router.port)),
                    _measure_idle_cpu_share(router),
                )
        p99_ms = statistics.quantiles(intervals_ms, n=100)[-1]
        print_row(
            replica_count,
            f"{idle_cpu_share:.1%}",
            *(
                f"{interval_ms:.1f}"
                for interval_ms in (statistics.median(intervals_ms), p99_ms, max(intervals_ms))
            ),
        )


if __name__ == "__main__":
    main()
