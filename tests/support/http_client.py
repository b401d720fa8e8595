"""A synchronous HTTP client that does not raise on an error status, and a reader of Prometheus metrics."""

import http.client
import json
from contextlib import closing
from dataclasses import dataclass
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families

from loadtests.support.processes import TIMEOUT_S


@dataclass
class HttpResponse:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        return json.loads(self.body)

    def parse_events(self):
        """Return the JSON payloads of the server-sent events in the body."""
        lines = self.body.splitlines()
        return [json.loads(line.removeprefix(b"data: ")) for line in lines if line.startswith(b"data: {")]


def send_request(method, url, body=None, headers=None):
    """Send `body` unchanged if it is bytes, and as JSON otherwise."""
    if body is not None and not isinstance(body, bytes):
        body = json.dumps(body).encode()
    host = urlsplit(url).netloc
    with closing(http.client.HTTPConnection(host, timeout=TIMEOUT_S)) as connection:
        target = url.removeprefix(f"http://{host}")
        connection.request(method, target, body, {"Content-Type": "application/json", **(headers or {})})
        response = connection.getresponse()
        return HttpResponse(response.status, response.headers, response.read())


def get(url, headers=None):
    return send_request("GET", url, headers=headers)


def post(url, body=None, headers=None):
    return send_request("POST", url, body, headers)


def get_metric(base_url, name, **labels):
    """Return the sum of the samples on /metrics that match `name` and `labels`."""
    families = text_string_to_metric_families(get(f"{base_url}/metrics").body.decode())
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    assert samples, f"{base_url}/metrics has no {name}"
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())
