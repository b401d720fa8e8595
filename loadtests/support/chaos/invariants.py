"""The invariants that must hold after a chaos run: no leaked load, files or memory, and no traceback."""

import json
import time
from collections.abc import Callable
from urllib.request import ProxyHandler, build_opener

import redis

from loadtests.support.chaos.cluster import ROUTER_WORKER_COUNTS, ChaosCluster, Service
from loadtests.support.chaos.runner import ChaosResult
from loadtests.support.processes import wait_until
from loadtests.support.sync_messages import SYNC_CHANNEL, parse_sync_message

RECOVERY_TIMEOUT_S = 30.0
SUBSCRIBE_DURATION_S = 1.5
MAX_MEMORY_GROWTH_MB = 5.0
WARM_UP_REQUEST_COUNT = 50_000  # Memory growth is checked only after the router's caches have filled.
MAX_OPEN_FILE_GROWTH = 12  # Each replica can have three transient probe connections.


def check_invariants(cluster: ChaosCluster, result: ChaosResult) -> None:
    """Append each violation to `result.violations`."""
    router_process = cluster.get_long_lived_router_process()
    max_open_files = result.open_file_counts[0] + MAX_OPEN_FILE_GROWTH
    conditions: dict[str, Callable[[], bool]] = {
        "every router to publish zero load on Redis": lambda: _are_routers_idle(cluster),
        "the replicas to be idle": lambda: all(map(_is_replica_idle, cluster.replicas)),
        f"at most {max_open_files} open files": lambda: router_process.num_fds() <= max_open_files,
    }
    for description, condition in conditions.items():
        try:
            wait_until(condition, description, RECOVERY_TIMEOUT_S)
        except TimeoutError as error:
            result.violations.append(str(error))
    result.open_file_counts.append(router_process.num_fds())
    second_half_mb = result.memory_samples_mb[len(result.memory_samples_mb) // 2 :]
    is_warm = result.request_counts.total() >= 2 * WARM_UP_REQUEST_COUNT
    if is_warm and (growth_mb := second_half_mb[-1] - second_half_mb[0]) > MAX_MEMORY_GROWTH_MB:
        result.violations.append(f"memory grew by {growth_mb:.1f} MB in the second half of the run")
    for router in cluster.routers:
        if "Traceback" in (output := router.read_output()):
            result.violations.append(f"{router.name}: {output[output.index('Traceback') :][:2000]}")


def _are_routers_idle(cluster: ChaosCluster) -> bool:
    """Return whether every worker publishes a load snapshot, and its latest has no request in flight."""
    in_flight_counts = {}
    with redis.Redis("127.0.0.1", cluster.redis.port) as client, client.pubsub() as subscription:
        subscription.subscribe(SYNC_CHANNEL)
        deadline = time.monotonic() + SUBSCRIBE_DURATION_S
        while time.monotonic() < deadline:
            if message := subscription.get_message(ignore_subscribe_messages=True, timeout=0.1):
                summary = parse_sync_message(message["data"])
                in_flight_counts[summary.sender_id] = summary.in_flight_count
    return len(in_flight_counts) == sum(ROUTER_WORKER_COUNTS.values()) and not any(in_flight_counts.values())


def _is_replica_idle(replica: Service) -> bool:
    with build_opener(ProxyHandler({})).open(replica.url, timeout=10) as response:
        return not json.load(response)["running"]
