"""Validates docker-compose.yml against its schema, and runs its commands without Docker."""

import json
import subprocess
import sys

import pytest
import yaml

from loadtests.support.processes import ROUTER_COMMAND, find_free_port, is_port_open, run_process
from tests.support import ROOT
from tests.support.http_client import get_metric

COMPOSE_FILE = yaml.safe_load((ROOT / "docker-compose.yml").read_text())
SERVICES = COMPOSE_FILE["services"]
VLLM_SERVICES = {name: service for name, service in SERVICES.items() if name.startswith("vllm-")}
ROUTER_CONFIG = yaml.safe_load((ROOT / "config/compose/router.yaml").read_text())


def test_file_matches_the_compose_schema():
    command = [sys.executable, "-m", "check_jsonschema", "--builtin-schema=vendor.compose-spec"]
    subprocess.run([*command, ROOT / "docker-compose.yml"], check=True)


def test_only_the_router_and_locust_are_published_and_only_on_loopback():
    published = {name: service["ports"] for name, service in SERVICES.items() if "ports" in service}
    assert published.keys() == {"router", "locust"}
    assert all(port.startswith("127.0.0.1:") for ports in published.values() for port in ports)


@pytest.mark.parametrize("profile", ["gpu", "no-gpu"])
def test_every_replica_has_the_dns_alias_that_the_router_resolves(profile):
    profile_services = [service for service in SERVICES.values() if service.get("profiles") == [profile]]
    aliases = {alias for service in profile_services for alias in service["networks"]["replicas"]["aliases"]}
    assert [f"dns+http://{alias}:8000" for alias in aliases] == ROUTER_CONFIG["replicas"]


def test_only_the_router_shares_a_network_with_the_replicas():
    replica_networks = {network for service in VLLM_SERVICES.values() for network in service["networks"]}
    shared_networks = {
        name: replica_networks.intersection(service.get("networks", ["default"]))
        for name, service in SERVICES.items()
        if name not in {*VLLM_SERVICES, "simulated"}
    }
    assert shared_networks == {"router": {"replicas"}, "redis": set(), "locust": set()}
    assert COMPOSE_FILE["networks"]["replicas"]["internal"] is True


@pytest.mark.parametrize("name", VLLM_SERVICES)
def test_vllm_service_starts_with_a_tier_and_events(name, fake_host):
    service = SERVICES[name]
    env = dict(variable.split("=") for variable in service["environment"] if "=" in variable)
    assert env["REPLICA_COUNT"] == str(len(VLLM_SERVICES))
    assert f"./replicas:{service['working_dir']}/replicas:ro" in service["volumes"]

    command = [sys.executable, *service["entrypoint"][1:], *service["command"]]
    *_, events_flag, tier_flag = fake_host.capture_vllm_arguments(command, env | {"CPU_TIER_GIB": "7"})
    assert tier_flag == "--kv-offloading-size=7"
    events = json.loads(events_flag.removeprefix("--kv-events-config="))
    assert events["enable_kv_cache_events"] and events["endpoint"] != events["replay_endpoint"]


def test_vllm_shutdown_timeout_is_shorter_than_the_stop_grace_period():
    for name in "vllm-0", "vllm-1":
        [timeout] = [
            argument for argument in SERVICES[name]["command"] if argument.startswith("--shutdown-timeout=")
        ]
        grace_s = 60 * int(SERVICES[name]["stop_grace_period"].removesuffix("m"))
        assert 0 < int(timeout.partition("=")[2]) < grace_s


def test_no_gpu_profile_commands_serve_locust_traffic(stack, start_redis, start_router):
    port = find_free_port()
    substitutions = {"0.0.0.0": "127.0.0.1", "8000": port}
    replica_arguments = [
        substitutions.get(argument, argument) for argument in SERVICES["simulated"]["command"]
    ]
    stack.enter_context(
        run_process([*ROUTER_COMMAND, *replica_arguments], is_ready=lambda: is_port_open(port))
    )
    redis = start_redis(*SERVICES["redis"]["command"][1:])
    config = {key: value for key, value in ROUTER_CONFIG.items() if not key.endswith("listen")}
    router = start_router(config | {"redis": redis.url, "replicas": [f"dns+http://localhost:{port}"]})

    locust_command = [sys.executable, "-m", "locust", "--locustfile", ROOT / "loadtests/locustfile.py"]
    locust_command += [
        argument.replace("http://router:8080", router.url) for argument in SERVICES["locust"]["command"]
    ]
    short_run_options = ["--headless", "--spawn-rate=20", "--conversations=10", "--turns=2", "--pause=0"]
    with run_process([*locust_command, *short_run_options]) as process:
        assert process.wait() == 0, process.read_output()

    assert get_metric(f"http://127.0.0.1:{port}", "vllm:generation_tokens_total") == 10 * 2 * 32
