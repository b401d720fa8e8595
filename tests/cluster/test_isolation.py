"""A replica gets tenant traffic on a route only after it has been verified to honor `cache_salt` there."""

import json
import threading

import pytest
import yaml
from typer.testing import CliRunner

from prefix_router.cli.main import app
from tests.support.fake_engine import build_vllm_page
from tests.support.http_client import get, post
from tests.support.scripted_replica import CHAT, build_chat, run_scripted_replica

MESSAGES = "/v1/messages"
TENANTS = {
    "api_keys": ["operator-key"],
    "tenants": {"acme": {"api_keys": ["acme-key"]}, "zen": {"api_keys": ["zen-key"]}},
    "salt_secret": "0123456789abcdef" * 4,
}
ACME, OPERATOR = {"x-api-key": "acme-key"}, {"x-api-key": "operator-key"}


def emulate_cache(replica, ignored_on=(), reports_usage=True, validates_salt=False):
    """Serves the router's probes from a prefix cache that ignores the salt on the routes `ignored_on`."""
    prompts = {}

    def handle_probe(call):
        body = json.loads(call.body)
        salt = body.pop("cache_salt", None)
        if validates_salt and not isinstance(salt, str | None):
            return call.send_json({"error": {"param": "cache_salt"}}, 400)
        previous_prompts = prompts.setdefault(
            (call.target, None if call.target in ignored_on else str(salt)), []
        )
        prompt = json.dumps(body)
        cached_tokens = 256 if prompt in previous_prompts else 0
        previous_prompts.append(prompt)
        usage = {"prompt_tokens": len(prompt), "prompt_tokens_details": {"cached_tokens": cached_tokens}}
        return call.send_json({"usage": usage} if reports_usage else {})

    replica.handle_probe = handle_probe


@pytest.fixture
def replicas(stack):
    return {
        name: stack.enter_context(run_scripted_replica(metrics=build_vllm_page().encode())) for name in "ab"
    }


@pytest.fixture
def start_tenant_router(start_fast_router, replicas):
    def start_router(names="ab", **settings):
        replica_entries = [{"url": replicas[name].url, "name": name} for name in names]
        return start_fast_router(replica_entries, **({"policy": "round_robin"} | TENANTS | settings))

    return start_router


def get_used_replicas(router, path, key=ACME):
    return {post(router.url + path, build_chat(), key).headers["X-Router-Replica"] for _ in range(4)}


def wait_for_finding(router, kind):
    def find_finding():
        findings = get(f"{router.admin_url}/status").json()["findings"]
        return next((finding for finding in findings if finding["kind"] == kind), None)

    return router.process.wait_until(find_finding, f"a {kind} finding")


def test_replica_that_ignores_the_salt_on_one_route_gets_no_tenant_traffic_there(
    start_tenant_router, replicas
):
    emulate_cache(replicas["a"])
    emulate_cache(replicas["b"], ignored_on=[MESSAGES])
    router = start_tenant_router()
    assert get_used_replicas(router, MESSAGES) == {"a"}
    finding = wait_for_finding(router, "cache_shared")
    assert finding["replicas"] == ["b"] and MESSAGES in finding["message"] and CHAT not in finding["message"]
    router.process.wait_until(lambda: get_used_replicas(router, CHAT) == {"a", "b"})
    assert get_used_replicas(router, MESSAGES) == {"a"}
    assert get_used_replicas(router, MESSAGES, OPERATOR) == {"a", "b"}


@pytest.mark.parametrize(
    ("engine", "kind"),
    [
        ({"ignored_on": [CHAT]}, "cache_shared"),
        ({"ignored_on": [CHAT], "validates_salt": True}, "cache_shared"),
        ({"reports_usage": False}, "isolation_unverified"),
    ],
)
def test_tenant_gets_503_when_no_replica_is_verified(start_tenant_router, replicas, engine, kind):
    emulate_cache(replicas["a"], **engine)
    router = start_tenant_router("a")
    response = post(router.url + CHAT, build_chat(), ACME)
    assert response.status == 503 and "cache_salt" in response.json()["error"]["message"]
    assert wait_for_finding(router, kind)["replicas"] == ["a"]
    assert not replicas["a"].calls


def test_replica_with_no_usage_is_accepted_if_it_validates_the_salt(start_tenant_router, replicas):
    emulate_cache(replicas["a"], reports_usage=False, validates_salt=True)
    assert get_used_replicas(start_tenant_router("a"), CHAT) == {"a"}


def test_validation_is_not_trusted_on_a_replica_that_shares_cache_on_another_route(
    start_tenant_router, replicas
):
    """As vLLM with a connector that ignores the salt: only /v1/responses reports cached tokens."""
    emulate_cache(replicas["a"], ignored_on=["/v1/responses"], validates_salt=True)
    with_usage = replicas["a"].handle_probe
    emulate_cache(replicas["a"], reports_usage=False, validates_salt=True)
    without_usage = replicas["a"].handle_probe
    replicas["a"].handle_probe = lambda call: (
        with_usage if call.target == "/v1/responses" else without_usage
    )(call)
    assert post(start_tenant_router("a").url + CHAT, build_chat(), ACME).status == 503


@pytest.mark.parametrize(("prefix_caching", "expected"), [("True", 503), ("False", 200)])
def test_route_that_takes_no_salt_needs_prefix_caching_off(
    start_tenant_router, replicas, prefix_caching, expected
):
    replicas["a"].metrics = build_vllm_page().replace("True", prefix_caching).encode()
    headers = ACME | {"Content-Type": "multipart/form-data; boundary=b"}
    form = b'--b\r\nContent-Disposition: form-data; name="model"\r\n\r\nm\r\n--b--\r\n'
    assert post(f"{start_tenant_router('a').url}/v1/audio/transcriptions", form, headers).status == expected


def test_route_that_no_replica_has_gets_404(start_tenant_router, replicas):
    handle_probe = replicas["a"].handle_probe
    replicas["a"].handle_probe = lambda call: (
        call.send_json(status=404) if call.target == "/v1/embeddings" else handle_probe(call)
    )
    router = start_tenant_router("a")
    assert post(f"{router.url}/v1/embeddings", build_chat(), ACME).status == 404
    assert get(f"{router.admin_url}/status").json()["findings"] == []


def test_replica_gets_no_tenant_traffic_until_its_probes_succeed(start_tenant_router, replicas):
    handle_probe, is_available = replicas["b"].handle_probe, threading.Event()
    replicas["b"].handle_probe = lambda call: (
        handle_probe(call) if is_available.is_set() else call.send_json(status=503)
    )
    router = start_tenant_router()
    assert get_used_replicas(router, CHAT) == {"a"}
    is_available.set()
    router.process.wait_until(lambda: get_used_replicas(router, CHAT) == {"a", "b"})


def test_restarted_replica_is_verified_again(start_tenant_router, replicas):
    router = start_tenant_router("a")
    assert get_used_replicas(router, CHAT) == {"a"}
    emulate_cache(replicas["a"], ignored_on=[CHAT])
    replicas["a"].metrics = build_vllm_page(started_at=2.0).encode()
    wait_for_finding(router, "cache_shared")
    assert post(router.url + CHAT, build_chat(), ACME).status == 503


def test_probes_start_when_a_reload_adds_tenants(start_fast_router, replicas):
    probes, handle_probe = [], replicas["a"].handle_probe
    replicas["a"].handle_probe = lambda call: (probes.append(call), handle_probe(call))
    router = start_fast_router([replicas["a"].url], api_keys=TENANTS["api_keys"])
    assert post(router.url + CHAT, build_chat(), OPERATOR).status == 200 and not probes
    router.update_config(**TENANTS)
    router.process.wait_until(lambda: post(router.url + CHAT, build_chat(), ACME).status == 200)
    assert probes


def run_check(tmp_path, **config):
    (path := tmp_path / "router.yaml").write_text(yaml.safe_dump(config))
    result = CliRunner().invoke(app, ["check", "--config", str(path)], catch_exceptions=False)
    return result.exit_code, result.output


@pytest.mark.parametrize(
    ("engine", "expected_status", "expected_text"),
    [
        ({}, 0, "honors cache_salt"),
        ({"ignored_on": [MESSAGES]}, 1, f"shares cached tokens across cache_salt values on {MESSAGES}."),
        ({"reports_usage": False}, 1, "cannot be verified"),
    ],
)
def test_check_verifies_isolation(tmp_path, replicas, engine, expected_status, expected_text):
    emulate_cache(replicas["a"], **engine)
    status, output = run_check(tmp_path, replicas=[replicas["a"].url], **TENANTS)
    assert status == expected_status and expected_text in output


@pytest.mark.parametrize(
    ("settings", "warning", "expected"),
    [
        (TENANTS | {"salt_secret": "hunter2"}, "salt_secret has 7 characters", True),
        (TENANTS, "salt_secret has", False),
        ({"listen": "0.0.0.0:8080"}, "no API key", True),
        ({"listen": "[::]:8080"}, "no API key", True),
        ({"listen": "0.0.0.0:8080", "api_keys": ["k"]}, "no API key", False),
        ({"listen": "localhost:8080"}, "no API key", False),
        ({"listen": "[::1]:8080"}, "no API key", False),
    ],
)
def test_check_flags_unsafe_settings(tmp_path, replicas, settings, warning, expected):
    _, output = run_check(tmp_path, replicas=[replicas["a"].url], **settings)
    assert (warning in output) == expected
    assert "hunter2" not in output
