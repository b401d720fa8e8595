"""Captures the structure of a router's metrics, admin JSON, request log and recording after fixed traffic."""

import json
from contextlib import ExitStack

from prometheus_client.parser import text_string_to_metric_families

from loadtests.support.processes import wait_until
from loadtests.support.servers import run_redis, run_router
from tests.compatibility.capture_commands import run_mock_engine
from tests.compatibility.deployment import get_status
from tests.compatibility.golden_files import flatten_json, infer_schema
from tests.compatibility.request_cases import AUTH_CONFIG, CHAT, TENANT, generate_text, send_request
from tests.compatibility.stub_engine import run_stub_engine
from tests.support.http_client import get

STREAM_COUNT = 12
RECORDING_FILE_PATTERN = "traffic-????????T??????Z-????????.jsonl"
ENUM_LABELS = ("le", "kind", "cause")  # Labels whose values are pinned too.
TRACEPARENT = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


def describe_metrics(page):
    """Maps each sample name to its family's type, its label names and the values of its ENUM_LABELS."""
    metrics = {}
    for family in text_string_to_metric_families(page):
        for sample in family.samples:
            metric = metrics.setdefault(sample.name, {"type": family.type, "labels": [], "values": {}})
            metric["labels"] = sorted({*metric["labels"], *sample.labels})
            for label in sample.labels.keys() & ENUM_LABELS:
                values = metric["values"].setdefault(label, [])
                if sample.labels[label] not in values:
                    values.append(sample.labels[label])
    return metrics


def parse_json_lines(text):
    """Skips plain log lines, and a last line that is still being written."""
    return [json.loads(line) for line in text.split("\n")[:-1] if line.startswith("{")]


def infer_recording_schemas(lines):
    """A schema for each `type` of line."""
    line_types = sorted({line["type"] for line in lines})
    return {name: infer_schema(*(line for line in lines if line["type"] == name)) for name in line_types}


def send_traffic(router):
    """Streams whose system prompt starts with a timestamp, which raises a finding."""
    for index in range(STREAM_COUNT):
        system = f"Current date and time: 2031-03-09 14:{index:02}:07. {generate_text('rules', 6000)}"
        body = {
            "model": "simulated",
            "messages": [{"role": "system", "content": system}, {"role": "user", "content": "Why?"}],
            "max_tokens": 4,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        headers = {"X-Request-Id": f"request-{index}", "traceparent": TRACEPARENT}
        response = send_request(router, CHAT, body, TENANT, headers)
        assert response.status == 200, response.body


def capture_admin(program, directory):
    recording_directory = directory / "recording"
    with ExitStack() as stack:
        unhealthy_engine = stack.enter_context(run_stub_engine([], is_healthy=False))
        config = {
            "replicas": [
                {"name": "a", "url": stack.enter_context(run_mock_engine(program))},
                {"name": "unhealthy", "url": unhealthy_engine.url},
            ],
            "redis": stack.enter_context(run_redis(directory)).url,
            "log_requests": True,
            "prices": {"uncached": 2.0, "cached": 0.5},
            "record": str(recording_directory),
            **AUTH_CONFIG,
        }
        router = stack.enter_context(run_router(config, directory, program=program))

        def get_admin_page(path):
            return get(router.admin_url + path)

        def get_complete_status():
            status = get_status(router)
            has_findings = {"timestamp", "replica_out"} <= {finding["kind"] for finding in status["findings"]}
            has_counters = status["replicas"][0]["hit_rate_source"] == "counters"
            return status if has_findings and has_counters else None

        def get_complete_history():
            points = get_admin_page("/history").json()
            return [point for point in points if all(value is not None for _, value in flatten_json(point))]

        def read_complete_recording():
            paths = sorted(recording_directory.glob(RECORDING_FILE_PATTERN))
            lines = [line for path in paths for line in parse_json_lines(path.read_text())]
            return lines if sum(line["type"] == "request" for line in lines) >= STREAM_COUNT else None

        wait_until(lambda: get_admin_page("/history").json(), "a history point from before the traffic")
        send_traffic(router)
        status = wait_until(get_complete_status, "findings and engine counters in /status")
        history = wait_until(get_complete_history, "a history point with no null")
        recording = wait_until(read_complete_recording, f"{STREAM_COUNT} recorded requests")
        log_lines = wait_until(lambda: parse_json_lines(router.process.read_output()), "a request log line")
        first_request = next(line for line in recording if line["type"] == "request")
        return {
            "metrics": describe_metrics(get_admin_page("/metrics").body.decode()),
            "schemas": {
                "status": infer_schema(status),
                "history": infer_schema(history),
                "decision": infer_schema(get_admin_page("/decisions/request-0").json()),
                "unknown_decision": infer_schema(get_admin_page("/decisions/unknown").json()),
                "request_log": infer_schema(log_lines[0]),
            },
            "recording_schemas": infer_recording_schemas(recording),
            "recording_values": {
                "header": recording[0],
                "first_request": {name: first_request[name] for name in ("size", "hashes")},
            },
        }
