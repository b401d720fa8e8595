"""The admin port and `prefix-router status`, on real processes."""

import asyncio
import json
import re
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import psutil
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from loadtests import hit_rate_check
from loadtests.support.processes import find_free_port, is_url_ok, run_process
from prefix_router.observability.findings import FINDING_KINDS
from prefix_router.observability.metrics import METRIC_HELP, METRIC_PREFIX
from prefix_router.simulation.synthetic_text import generate_prose
from tests.support import ROOT
from tests.support.admin_client import (
    MARKUP_NAME,
    build_status_command,
    build_timestamped_prompt,
    get_finding_kinds,
    get_status,
    post_system_prompt,
    run_status,
    wait_for_status,
)
from tests.support.http_client import get, get_metric, post, send_request

TRACE_ID = "4bf92f3577b34da6a3ce929d0e0e4736"


def fetch_samples(router):
    families = text_string_to_metric_families(get(f"{router.admin_url}/metrics").body.decode())
    return [sample for family in families for sample in family.samples]


@pytest.mark.parametrize("include_usage", [True, False], ids=["with usage", "without"])
def test_hit_rates_match_the_engine_counters_under_eviction(start_replicas, start_router, include_usage):
    urls = start_replicas(2, "--cache-tokens=20000", "--cpu-cache-tokens=35000", "--speed=2000").urls
    router = start_router({"replicas": urls, "log_requests": True})
    source = hit_rate_check.TrafficSource("mixed", session_count=70, seed=0)
    result = asyncio.run(hit_rate_check.measure_hit_rate(router, urls, source, 250, include_usage))
    expected_hit_rate = result.counter_hit_rate
    report = wait_for_status(router, lambda status: abs(status["hit_rate"] - expected_hit_rate) < 0.001)
    assert report["hit_rate_source"] == "counters"
    assert report["predicted_hit_rate"] == pytest.approx(expected_hit_rate, abs=0.05)
    assert report["best_hit_rate"] > expected_hit_rate + 0.05
    assert report["uncached"]["evicted"]["share"] > 0.2
    assert report["hit_rate_by_tier"]["cpu"] > 0.02
    assert not include_usage or result.accurate_share > 0.85
    assert report["findings"] == []
    uncached_tokens = sum(cause["tokens"] for cause in report["uncached"].values())
    assert uncached_tokens == pytest.approx(
        report["prompt_tokens"] * (1 - expected_hit_rate), rel=0.001 if include_usage else 0.2
    )


def test_request_appears_in_every_output_with_no_secret(start_replicas, start_router):
    """Names with markup or escape sequences stay plain text, and no output contains a prompt or a key."""
    urls = start_replicas(2, f"--model={MARKUP_NAME}\x1b[2J\nm").urls
    model, secret = f"{MARKUP_NAME}\x1b[2J\nm", "Zanzibar"
    router = start_router(
        {
            "replicas": [{"url": urls[0], "name": MARKUP_NAME}, {"url": urls[1], "name": "b"}],
            "tenants": {MARKUP_NAME: {"api_keys": ["key-1"]}, "other": {"api_keys": ["key-2"]}},
            "salt_secret": "s" * 32,
            "log_requests": True,
            "prices": {"uncached": 3, "cached": 1},
        }
    )
    auth_headers = {"x-api-key": "key-1"}
    for index in range(8):
        post_system_prompt(
            router,
            f"You are talking to {secret}{'x' * index}. {generate_prose('', 3000)}",
            headers=auth_headers,
            model=model,
        )
    post_system_prompt(
        router, build_timestamped_prompt(0), headers={"x-api-key": "key-2"}, model=model, stream=True
    )
    post_system_prompt(router, build_timestamped_prompt(0), headers=auth_headers, model=model)
    traced_headers = {
        **auth_headers,
        "X-Request-Id": "a/b ?c",
        "traceparent": f"00-{TRACE_ID}-00f067aa0ba902b7-01",
    }
    response = post_system_prompt(router, build_timestamped_prompt(0), headers=traced_headers, model=model)
    assert post_system_prompt(router, "No key").status == 401
    cached_tokens = response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    decision = get(f"{router.admin_url}/decisions/a%2Fb%20%3Fc").json()
    assert decision["scores"].keys() == {MARKUP_NAME, "b"}
    assert next(iter(decision["scores"])) == decision["replica"]
    assert (decision["tenant"], decision["model"], decision["reason"]) == (MARKUP_NAME, model, "prefix")
    assert decision["cached_tokens"] == cached_tokens > 1000
    assert get(f"{router.admin_url}/decisions/unknown").status == 404

    report = wait_for_status(
        router, lambda status: status["since_start"]["saved"]["prefill_tokens"] == cached_tokens
    )
    assert report["since_start"]["saved"]["estimated_money"] == pytest.approx(cached_tokens * 2 / 1e6)
    assert report["since_start"]["saved"]["estimated_gpu_s"] > 0
    assert (report["requests"], report["errors"], get_finding_kinds(report)) == (12, 0, ["user_name"])
    assert [(row["name"], row["hit_rate"] > 0) for row in report["tenants"]] == [
        (MARKUP_NAME, True),
        ("other", False),
    ]

    admin_url = router.admin_url
    assert (
        get_metric(admin_url, f"{METRIC_PREFIX}cached_tokens_total", model=model, tenant=MARKUP_NAME)
        == cached_tokens
    )
    assert get_metric(admin_url, f"{METRIC_PREFIX}replica_up", replica=MARKUP_NAME) == 1
    assert get_metric(admin_url, f"{METRIC_PREFIX}requests_total", code="401") == 1
    assert get_metric(admin_url, f"{METRIC_PREFIX}time_to_first_token_seconds_bucket", le="+Inf") == 1
    assert get_metric(admin_url, f"{METRIC_PREFIX}held_seconds_bucket", le="0.0") == 11

    status_output = run_status(router).stdout
    assert "<img" in status_output and "[red]" in status_output and "near character 19" in status_output
    assert json.loads(run_status(router, "--json").stdout)["requests"] == 12

    outputs = [
        json.dumps(report),
        json.dumps(decision),
        get(f"{admin_url}/metrics").body.decode(),
        status_output,
    ]
    router.process.stop()
    lines = [json.loads(line) for line in router.process.read_output().splitlines() if line.startswith("{")]
    assert len(lines) == 12
    assert (lines[10]["request_id"], lines[10]["trace_id"], lines[10]["model"]) == ("a/b ?c", TRACE_ID, model)
    assert not re.search(f"{secret}|key-1|2031-03", "".join([*outputs, router.process.read_output()]))
    assert "\x1b" not in status_output + router.process.read_output()


def test_admin_port_is_read_only_and_errors_are_counted(start_replicas, start_router):
    replicas = start_replicas()
    router = start_router({"replicas": replicas.urls})
    idle = get_status(router)
    assert (idle["hit_rate"], idle["hit_rate_source"], idle["requests"], idle["findings"]) == (0, None, 0, [])
    assert {
        send_request(method, f"{router.admin_url}/status").status for method in ("POST", "PUT", "DELETE")
    } == {405}
    assert post(f"{router.admin_url}/v1/chat/completions", {}).status == 404
    assert get(f"{router.url}/metrics").status == 404

    with closing(open_stream(router)):
        replicas.process.kill()
        wait_for_status(
            router, lambda status: status["errors"] == 1 and get_finding_kinds(status) == ["replica_out"]
        )
    assert post_system_prompt(router, "Anyone?").status == 503
    errors = {
        s.labels["kind"]: s.value for s in fetch_samples(router) if s.name == f"{METRIC_PREFIX}errors_total"
    }
    assert errors == {"replica": 1, "unavailable": 1, "overloaded": 0}
    assert get_metric(router.admin_url, f"{METRIC_PREFIX}replica_up") == 0


def test_caching_off_and_preemptions_are_findings(start_replicas, start_router):
    router = start_router({"replicas": start_replicas(1, "--no-prefix-caching", "--cache-tokens=4000").urls})
    post_system_prompt(router, build_timestamped_prompt(0))
    post_system_prompt(router, build_timestamped_prompt(0))
    report = wait_for_status(router, lambda status: status["hit_rate_source"] == "counters")
    assert (report["hit_rate"], report["predicted_hit_rate"], get_finding_kinds(report)) == (
        0,
        0,
        ["caching_off"],
    )
    assert report["uncached"]["caching_off"]["share"] == pytest.approx(0.5, abs=0.02)

    router.update_config(max_hold=0, policy="round_robin")
    wait_for_status(router, lambda status: status["policy"] == "round_robin")

    def trigger_preemption():
        """Sends two requests whose responses exceed the KV cache if they overlap."""
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda system: post_system_prompt(router, system, max_tokens=3000), "ab"))
        return "preemptions" in get_finding_kinds(get_status(router))

    router.process.wait_until(trigger_preemption)


def open_stream(router):
    connection = HTTPConnection("127.0.0.1", router.port)
    body = {"prompt": "Count.", "stream": True, "max_tokens": 100_000}
    connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
    connection.getresponse().readline()
    return connection


@pytest.mark.parametrize("action", ["drain", "remove"])
def test_wait_drained_returns_only_after_the_last_stream(start_replicas, start_router, action):
    urls = start_replicas(2, "--speed=1").urls
    a, b = {"url": urls[0], "name": "a"}, {"url": urls[1], "name": "b"}
    router = start_router({"replicas": [a, b | {"drain": True}]})
    stream = open_stream(router)
    with run_process(build_status_command(router, "--wait-drained", "a")) as waiter:
        waiter.wait_until(lambda: "still takes requests" in waiter.read_output())
        router.update_config(replicas=[a | {"drain": True}, b] if action == "drain" else [b])
        waiter.wait_until(lambda: "1 in flight" in waiter.read_output())
        stream.close()
        assert waiter.wait() == 0
    assert get_status(router)["errors"] == 0
    if action == "remove":
        assert [replica["name"] for replica in get_status(router)["replicas"]] == ["b"]
        failures = [run_status(router, "--wait-drained", name, "--timeout=0") for name in ("b", "typo")]
        assert [failure.returncode for failure in failures] == [1, 1]
        assert "not drained" in failures[0].stderr and "No replica is named typo" in failures[1].stderr


def test_status_replaces_characters_that_the_terminal_cannot_encode(
    start_replicas, start_router, monkeypatch
):
    router = start_router({"replicas": [{"url": start_replicas().url, "name": "café"}]})
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert "caf?" in run_status(router).stdout


def test_all_workers_are_merged_and_dashboard_and_alerts_use_existing_metrics(
    start_replicas, start_router, start_redis
):
    settings = {"workers": 2, "redis": start_redis().url, "prices": {"uncached": 1, "cached": 0}}
    router = start_router({"replicas": start_replicas(2).urls, **settings})
    wait_for_status(router, lambda status: status["workers"]["answering"] == 2)
    workers = psutil.Process(router.process.pid).children()
    request_ids = []
    for index, stopped_worker in enumerate(workers):
        stopped_worker.send_signal(signal.SIGSTOP)
        try:
            request_ids += [
                post_system_prompt(router, build_timestamped_prompt(5 * index + n)).headers["X-Request-Id"]
                for n in range(5)
            ]
            assert index or "worker_silent" in get_finding_kinds(get_status(router))
        finally:
            stopped_worker.send_signal(signal.SIGCONT)

    report = wait_for_status(router, lambda status: status["requests"] == 10)
    assert [finding["requests"] for finding in report["findings"] if finding["kind"] == "timestamp"] == [8]
    assert {
        get(f"{router.admin_url}/decisions/{request_id}").json()["worker"] for request_id in request_ids
    } == {0, 1}
    samples = fetch_samples(router)
    assert [s.value for s in samples if s.name == f"{METRIC_PREFIX}requests_total"] == [5, 5]
    assert len({(s.name, *s.labels.items()) for s in samples}) == len(samples)

    labels = {sample.name: {"instance", *sample.labels} for sample in samples}
    assert {re.sub("_(bucket|sum|count)$", "", name) for name in labels} == {
        METRIC_PREFIX + name for name in METRIC_HELP
    }
    for query in load_promql_queries():
        metric_names = re.findall(rf"{METRIC_PREFIX}\w+", query)
        assert metric_names or query.startswith("up{")
        assert set(metric_names) <= labels.keys(), query
        group_labels = re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query)))
        selector_labels = re.findall(r"(\w+)(?:=~|!~|=)\"", query)
        assert {*group_labels, *selector_labels} <= {"job"}.union(*[labels[name] for name in metric_names]), (
            query
        )

    workers[0].kill()
    wait_for_status(router, lambda status: status["workers"]["answering"] == 2 and status["requests"] == 5)


def load_promql_queries():
    dashboard = json.loads((ROOT / "config/grafana/dashboard.json").read_text())
    (group,) = yaml.safe_load((ROOT / "config/prometheus/alerts.yaml").read_text())["groups"]
    panels = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    return [*panels, *(rule["expr"] for rule in group["rules"])]


def test_docs_list_every_metric_and_finding():
    page = (ROOT / "docs/insight.md").read_text()
    assert [name for name in (*METRIC_HELP, *FINDING_KINDS) if f"`{name}`" not in page] == []


def test_busy_admin_port_is_retried_only_if_it_is_the_default(start_replicas, start_router):
    port, urls = find_free_port(), start_replicas().urls
    settings = {"replicas": urls, "admin_listen": f"127.0.0.1:{port}"}
    # Override the default address, so that the test never binds the machine's port 9080.
    script = (
        "from prefix_router.cli.main import app; from prefix_router.config.schema import Address, Config; "
        f"Config.admin_listen = Address('127.0.0.1', {port}); app()"
    )
    with socket.create_server(("127.0.0.1", port)):
        conflicting = start_router(settings, ready_path=None)
        assert conflicting.process.wait() == 1
        assert "Change `admin_listen`" in conflicting.process.read_output()
        router = start_router(settings, program=[sys.executable, "-c", script])
        assert post_system_prompt(router, "Hello").status == 200
        assert "no admin port until it is free" in router.process.read_output()
    router.process.wait_until(lambda: is_url_ok(f"{router.admin_url}/status"))
    router.process.stop()
    failure = run_status(router)
    assert (failure.returncode, "No router's admin port" in failure.stderr) == (1, True)
