import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from loadtests.support.processes import is_port_open, wait_until
from tests.support.fake_engine import get_serving_replica, get_used_replicas, wait_for_log


def get_worker_pids(router):
    return [int(pid) for pid in re.findall(r"Worker \d is process (\d+)", router.process.read_output())]


def test_dead_workers_are_replaced_with_the_last_valid_config(
    start_fast_router, start_redis, replica_entries
):
    router = start_fast_router(replica_entries[:1], workers=2, redis=start_redis().url)
    wait_for_log(router, "Listening on", 2)
    router.update_config(replicas=replica_entries[1:])
    wait_for_log(router, "Replica b", 2)
    router.config_path.write_text("replicas: [")
    wait_for_log(router, "The last good settings stay in use")
    for pid in get_worker_pids(router):
        psutil.Process(pid).kill()
    wait_for_log(router, "is replaced", 2)
    assert get_used_replicas(router) == {"b"}
    wait_until(lambda: len(get_worker_pids(router)) == 4)

    psutil.Process(router.process.pid).kill()
    wait_until(lambda: not is_port_open(router.port), "the orphaned workers to stop")


def test_frozen_worker_is_replaced_but_not_one_that_drains_or_is_suspended_with_the_supervisor(
    start_fast_router, start_redis, engines, replica_entries
):
    env = {
        "MAX_MISSED_HEARTBEATS": "100",
        "STALL_TIMEOUT_S": "60",
    }  # 100 polls take about 3 s with short intervals.
    router = start_fast_router(replica_entries[:1], env=env, workers=2, redis=start_redis().url)
    wait_for_log(router, "Listening on", 2)
    supervisor, draining, frozen = map(psutil.Process, [router.process.pid, *get_worker_pids(router)])
    frozen.suspend()
    engines["a"].generation_enabled.clear()
    with ThreadPoolExecutor() as pool:
        in_flight = pool.submit(get_serving_replica, router)
        wait_until(lambda: engines["a"].requests)
        draining.terminate()
        wait_for_log(router, "Draining")

        supervisor.suspend()
        draining.suspend()
        time.sleep(3.5)
        supervisor.resume()
        time.sleep(0.2)  # The supervisor resumes first, and sees no heartbeat.
        draining.resume()

        wait_for_log(router, "Listening on", 3)
        assert not frozen.is_running()
        engines["a"].generation_enabled.set()
        assert in_flight.result() == "a"
    assert get_used_replicas(router) == {"a"}
    assert re.findall(r"Worker (\d) has been frozen", router.process.read_output()) == ["1"]


def test_port_in_use_is_reported_and_the_router_exits(start_fast_router, start_redis, replica_entries):
    with socket.create_server(("127.0.0.1", 0)) as bound_socket:
        address, url = f"127.0.0.1:{bound_socket.getsockname()[1]}", start_redis().url
        for key in "listen", "admin_listen":
            router = start_fast_router(
                replica_entries, ready_path=None, workers=2, redis=url, **{key: address}
            )
            assert router.process.wait() == 1
            assert f"Cannot listen on {address}" in router.process.read_output()
