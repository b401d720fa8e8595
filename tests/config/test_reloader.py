import asyncio
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from loadtests.support.processes import TIMEOUT_S, find_free_port, format_local_url, is_port_open, wait_until
from prefix_router.cluster.cluster import Cluster
from prefix_router.config import reloader
from prefix_router.config.loader import load_config
from prefix_router.scheduling.events import EventBus, ReplicasChanged
from prefix_router.scheduling.registry import ReplicaRegistry
from prefix_router.server.settings import LiveSettings
from tests.support.fake_engine import (
    get_serving_replica,
    get_used_replicas,
    post_chat_text,
    wait_for_log,
)
from tests.support.http_client import get

POLLS_IN_3_S = int(3 / reloader.POLL_INTERVAL_S) - 1
TWO_REPLICAS_YAML = "replicas:\n  - gpu:1\n  - gpu:2\n"


def save_in_place(path, text):
    path.write_text(text)


def save_by_rename(path, text):
    path.with_suffix(".new").write_text(text)
    path.with_suffix(".new").replace(path)


def save_with_backup_rename(path, text):
    path.rename(path.with_suffix(".yaml~"))
    path.write_text(text)


def save_as_config_map(path, text):
    """Like the kubelet: `path` is a symlink into `..data`, a symlink that is replaced atomically."""
    version = path.parent / f"..{len(list(path.parent.iterdir()))}"
    version.mkdir()
    (version / path.name).write_text(text)
    (path.parent / "..data_tmp").symlink_to(version.name)
    (path.parent / "..data_tmp").replace(path.parent / "..data")
    if not path.is_symlink():
        path.symlink_to(f"..data/{path.name}")


def create_reloader(path):
    return reloader.Reloader(path, load_config(path))


def poll_replica_ports(reloader, poll_count=POLLS_IN_3_S):
    for _ in range(poll_count):
        reloader.poll()
    return [int(replica.url[-1]) for replica in reloader.config.replicas]


@pytest.mark.parametrize("save", [save_in_place, save_by_rename, save_with_backup_rename, save_as_config_map])
def test_every_save_method_is_applied_within_three_seconds(tmp_path, save):
    path = tmp_path / "router.yaml"
    (save if save is save_as_config_map else save_in_place)(path, TWO_REPLICAS_YAML)
    reloader = create_reloader(path)
    for ports in [1, 2, 3], [1, 2, 4], [5]:
        save(path, yaml.safe_dump({"replicas": [f"gpu:{port}" for port in ports]}))
        assert poll_replica_ports(reloader) == ports


@pytest.mark.parametrize(
    "partial_content", ["", "replicas:\n  - gpu:1\n", "replicas:\n  - gpu:1\n  - gp", None]
)
def test_partial_write_removes_no_replica(tmp_path, partial_content):
    save_in_place(path := tmp_path / "router.yaml", TWO_REPLICAS_YAML)
    reloader = create_reloader(path)
    path.unlink() if partial_content is None else save_in_place(path, partial_content)
    assert poll_replica_ports(reloader, poll_count=4) == [1, 2]
    save_in_place(path, TWO_REPLICAS_YAML + "  - gpu:3\n")
    assert (poll_replica_ports(reloader), reloader.error) == ([1, 2, 3], None)


def test_restart_only_setting_is_retained_and_logged_once(tmp_path, caplog):
    save_in_place(path := tmp_path / "router.yaml", TWO_REPLICAS_YAML)
    reloader = create_reloader(path)
    save_in_place(path, TWO_REPLICAS_YAML + "listen: 0.0.0.0:1\nmax_hold: 1\n")
    poll_replica_ports(reloader)
    assert (reloader.config.listen.host, reloader.config.max_hold) == ("127.0.0.1", 1)
    assert caplog.text.count("a change to listen takes effect only after a restart") == 1


def test_edit_with_an_invalid_redis_option_is_rejected(tmp_path):
    save_in_place(path := tmp_path / "router.yaml", TWO_REPLICAS_YAML)
    reloader = LiveSettings(load_config(path), path).reloader
    save_in_place(path, TWO_REPLICAS_YAML + "  - gpu:3\nredis: redis://redis/0?no_such=1\n")
    assert poll_replica_ports(reloader) == [1, 2]
    assert "line 5: bad address in redis" in reloader.error


def test_running_router_applies_valid_edits_and_ignores_an_invalid_one(start_fast_router, replica_entries):
    router = start_fast_router(replica_entries[:1])
    cached_replica = get_serving_replica(router, "An old conversation. " * 50)
    router.update_config(replicas=replica_entries)
    wait_until(lambda: get_serving_replica(router) == "b", "the new replica to serve a request")
    assert get_serving_replica(router, "An old conversation. " * 51) == cached_replica

    router.config_path.write_text("replicas:\n  - url: gpu:1\n    wieght: 2\n")
    wait_for_log(router, "line 3: unknown setting `wieght`. Did you mean `weight`?")
    assert get_used_replicas(router, 24) == {"a", "b"}

    router.update_config(policy="round_robin", api_keys=["new-key"])
    wait_until(lambda: post_chat_text(router).status == 401, "the API key to be required")
    assert (
        post_chat_text(router, headers={"x-api-key": "new-key"}).headers["X-Router-Reason"] == "round_robin"
    )
    assert "new-key" not in router.process.read_output()


@pytest.mark.parametrize("edit", ["drained", "removed"])
def test_drained_or_removed_replica_finishes_its_requests_and_receives_no_more(
    start_fast_router, engines, replica_entries, edit
):
    router = start_fast_router(replica_entries[:1])
    engines["a"].generation_enabled.clear()
    with ThreadPoolExecutor() as pool:
        in_flight = pool.submit(get_serving_replica, router)
        wait_until(lambda: engines["a"].requests)
        router.update_config(
            replicas=[replica_entries[1], replica_entries[0] | {"drain": True}]
            if edit == "drained"
            else replica_entries[1:]
        )
        wait_for_log(router, "Replica b")
        assert get_used_replicas(router) == {"b"}
        engines["a"].generation_enabled.set()
        assert in_flight.result() == "a"


def test_router_is_not_ready_when_every_replica_is_draining(start_fast_router, replica_entries):
    router = start_fast_router(
        [replica | {"drain": True} for replica in replica_entries], ready_path="/health"
    )
    assert (get(f"{router.url}/ready").status, post_chat_text(router).status) == (503, 503)


@pytest.mark.parametrize("workers", [1, 2])
def test_sigterm_closes_the_listener_and_drains_in_flight_requests(
    start_fast_router, start_redis, engines, replica_entries, workers
):
    router = start_fast_router(replica_entries[:1], workers=workers, redis=start_redis().url)
    wait_for_log(router, "Listening on", workers)
    engines["a"].generation_enabled.clear()
    with ThreadPoolExecutor() as pool:
        in_flight = pool.submit(get_serving_replica, router)
        wait_until(lambda: engines["a"].requests)
        router.process.send_signal(signal.SIGTERM)
        wait_until(lambda: not is_port_open(router.port), "the port to close")
        engines["a"].generation_enabled.set()
        assert in_flight.result() == "a"
    assert router.process.wait() == 0


async def test_new_replica_is_not_schedulable_before_its_first_probe(tmp_path, replica_entries):
    """It may be down, or serve another model, so no queued request may be dispatched to it."""
    save_in_place(path := tmp_path / "router.yaml", yaml.safe_dump({"replicas": replica_entries[:1]}))
    events, schedulable_names = EventBus(), set()
    registry, settings = ReplicaRegistry(events), LiveSettings(load_config(path), path)
    async with Cluster(settings.config, registry, events) as cluster, asyncio.timeout(TIMEOUT_S):
        events.subscribe(
            ReplicasChanged,
            lambda event: schedulable_names.update(replica.name for replica in registry.get_pool("m", None)),
        )
        additions = [
            {"url": format_local_url(find_free_port()), "name": "down"},
            replica_entries[1] | {"drain": True},
        ]
        save_in_place(path, yaml.safe_dump({"replicas": [replica_entries[0], *additions]}))
        await cluster.apply_config(await anext(settings.watch_config()))
        await asyncio.to_thread(wait_until, lambda: len(registry.replicas) == 3)
    assert schedulable_names == {"a"}
