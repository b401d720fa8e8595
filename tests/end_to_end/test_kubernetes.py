"""Validates config/kubernetes against the schema, and checks the references between its objects."""

import json
from pathlib import Path
from urllib.parse import urlsplit

import kubernetes_validate
import pytest
import yaml

from loadtests.support.processes import is_url_ok
from prefix_router.config.loader import parse_config
from tests.support import ROOT

MIN_KUBERNETES_VERSION = "1.30"  # The first version that enables the `sleep` lifecycle hook by default.
DNS_TTL_S = 30

MANIFEST_PATHS = sorted((ROOT / "config/kubernetes").iterdir())
OBJECTS = {
    f"{manifest['kind']}/{manifest['metadata']['name']}": manifest
    for file in MANIFEST_PATHS
    for manifest in yaml.safe_load_all(file.read_text())
}
POD_TEMPLATES = {
    manifest["metadata"]["name"]: manifest["spec"]["template"]
    for manifest in OBJECTS.values()
    if manifest["kind"] == "Deployment"
}
ROUTER_CONFIG_TEXT = OBJECTS["ConfigMap/prefix-router"]["data"]["router.yaml"]


def get_container(name):
    (container,) = POD_TEMPLATES[name]["spec"]["containers"]
    return container


def get_container_port(name, port_name):
    return next(port["containerPort"] for port in get_container(name)["ports"] if port["name"] == port_name)


@pytest.mark.parametrize("version", [MIN_KUBERNETES_VERSION, kubernetes_validate.utils.latest_version()])
def test_every_object_matches_the_strict_schema(version):
    for manifest in OBJECTS.values():
        kubernetes_validate.validate(manifest, version, strict=True)


def test_schema_rejects_a_misspelled_field():
    misspelled = yaml.safe_load(yaml.dump(OBJECTS["Deployment/vllm"]).replace("preStop", "prestop"))
    with pytest.raises(kubernetes_validate.ValidationError, match="prestop"):
        kubernetes_validate.validate(misspelled, MIN_KUBERNETES_VERSION, strict=True)


@pytest.mark.parametrize("name", [name for name, manifest in OBJECTS.items() if "spec" in manifest])
def test_each_object_selects_the_pods_with_the_same_name(name):
    spec, pod = OBJECTS[name]["spec"], name.partition("/")[2]
    selector = spec.get("selector") or spec["podSelector"]
    assert selector.get("matchLabels", selector) == POD_TEMPLATES[pod]["metadata"]["labels"]
    for service_port in spec.get("ports", ()):
        assert service_port["port"] == get_container_port(pod, service_port["name"])
    for rule in spec.get("ingress", ()):
        assert rule["from"] == [
            {"podSelector": {"matchLabels": POD_TEMPLATES["prefix-router"]["metadata"]["labels"]}}
        ]


def test_router_config_refers_to_existing_services_and_ports(monkeypatch):
    for variable in get_container("prefix-router")["env"]:
        monkeypatch.setenv(variable["name"], "team")
    config = parse_config(ROUTER_CONFIG_TEXT.encode(), Path("router.yaml"))

    (entry,) = config.replicas
    assert (entry.dns_name, urlsplit(entry.url).port) == ("vllm.team.svc", get_container_port("vllm", "http"))
    assert OBJECTS["Service/vllm"]["spec"]["clusterIP"] == "None"
    redis = urlsplit(config.redis)
    assert redis.port == OBJECTS[f"Service/{redis.hostname}"]["spec"]["ports"][0]["port"]
    assert config.listen.port == get_container_port("prefix-router", "http")
    assert config.admin_listen.port == get_container_port("prefix-router", "admin")


def test_termination_grace_period_covers_dns_expiry_and_drain():
    sleep_s = get_container("vllm")["lifecycle"]["preStop"]["sleep"]["seconds"]
    flags = dict(argument.partition("=")[::2] for argument in get_container("vllm")["args"])
    assert sleep_s > DNS_TTL_S
    for pod in "vllm", "prefix-router":
        assert POD_TEMPLATES[pod]["spec"]["terminationGracePeriodSeconds"] > sleep_s + int(
            flags["--shutdown-timeout"]
        )


def test_event_ports_have_an_ingress_rule_separate_from_http():
    flags = dict(argument.partition("=")[::2] for argument in get_container("vllm")["args"])
    events = json.loads(flags["--kv-events-config"])
    http_rule, events_rule = OBJECTS["NetworkPolicy/vllm"]["spec"]["ingress"]
    assert http_rule["ports"] == [{"port": get_container_port("vllm", "http")}]
    (port_range,) = events_rule["ports"]
    for key in "endpoint", "replay_endpoint":
        assert port_range["port"] <= urlsplit(events[key]).port <= port_range["endPort"]


@pytest.mark.parametrize(
    ("request_gib", "gpu_sizes_mib", "override", "user_flags", "expected_gib"),
    [
        (128, "81920", "", [], 112),
        (256, "81920 81920", "", [], 224),
        (64, "81920", "", [], 0),
        (0, "81920", "", [], 0),
        (128, "[N/A]", "", [], 0),
        (128, "81920", "0", [], 0),
        (128, "81920", "100", [], 100),
        (128, "81920", "", ["--kv-offloading-size", "9"], 0),
        (128, "81920", "100", ["--kv-transfer-config={}"], 0),
    ],
)
def test_cpu_tier_is_sized_from_the_memory_request(
    fake_host, request_gib, gpu_sizes_mib, override, user_flags, expected_gib
):
    container = get_container("vllm")
    fake_host.set_gpu_sizes(gpu_sizes_mib)
    env = {"MEMORY_REQUEST_MIB": str(1024 * request_gib), "CPU_TIER_GIB": override}
    assert env.keys() <= {variable["name"] for variable in container["env"]}
    flags = container["args"] + user_flags
    tier_flags = [f"--kv-offloading-size={expected_gib}"] if expected_gib else []
    assert fake_host.capture_vllm_arguments(container["command"] + flags, env) == [
        "serve",
        *flags,
        *tier_flags,
    ]


def test_every_probe_succeeds_without_an_api_key(start_replicas, start_router):
    replica = start_replicas()
    router = start_router({"replicas": [f"dns+http://localhost:{replica.ports[0]}"], "api_keys": ["key"]})

    for name, url in ("vllm", replica.url), ("prefix-router", router.url):
        probes = [probe["httpGet"] for key, probe in get_container(name).items() if key.endswith("Probe")]
        assert len(probes) >= 2
        assert all(probe["port"] == "http" and is_url_ok(url + probe["path"]) for probe in probes)
