"""The Prometheus exposition for a fleet that is rendered in several batches."""

import asyncio
import subprocess
import sys
from types import SimpleNamespace

from prometheus_client.parser import text_string_to_metric_families

from prefix_router.observability.counters import FleetEngineCounters, TrafficCounters
from prefix_router.observability.metrics import MAX_BATCH_SAMPLES, METRIC_HELP, METRIC_PREFIX, render_metrics
from prefix_router.observability.snapshot import ReplicaSnapshot, WorkerCounters, WorkerSnapshot

WORKER_COUNT, REPLICA_COUNT = 4, 256
CONFIG = SimpleNamespace(workers=WORKER_COUNT, prices=None, redis=None)


def build_snapshots():
    counters = WorkerCounters(TrafficCounters(), FleetEngineCounters())
    replicas = {str(index): ReplicaSnapshot("entry", "up", 1, False) for index in range(REPLICA_COUNT)}
    return [
        WorkerSnapshot(index, 1.0, 1.0, counters, counters, replicas, [], 0, [], None, 0, None, 0)
        for index in range(WORKER_COUNT)
    ]


async def test_each_family_has_one_header_and_all_its_series():
    text = (await render_metrics(build_snapshots(), CONFIG)).decode()

    for keyword in "HELP", "TYPE":
        names = [line.split()[2] for line in text.splitlines() if line.startswith(f"# {keyword} ")]
        assert names == [METRIC_PREFIX + name for name in METRIC_HELP]
    families = {f.name.removeprefix(METRIC_PREFIX): f for f in text_string_to_metric_families(text)}
    assert len(families["replica_requests"].samples) == WORKER_COUNT * REPLICA_COUNT
    assert [s.value for s in families["replica_in_flight_requests"].samples] == [WORKER_COUNT] * REPLICA_COUNT
    assert sum(s.name.endswith("_count") for s in families["held_seconds"].samples) == WORKER_COUNT
    assert "_created" not in text


async def test_rendering_yields_to_the_event_loop_after_each_batch():
    task, iteration_count = asyncio.create_task(render_metrics(build_snapshots(), CONFIG)), 0
    while not task.done():
        await asyncio.sleep(0)
        iteration_count += 1

    sample_count = sum(not line.startswith(b"#") for line in task.result().splitlines())
    assert iteration_count >= sample_count / MAX_BATCH_SAMPLES


def test_worker_does_not_import_prometheus_client_at_startup():
    script = "import sys, prefix_router.server.worker; sys.exit('prometheus_client' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
