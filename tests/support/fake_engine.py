"""A fake vLLM server with injectable faults, and helpers that send requests through a router."""

import json
import secrets
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from loadtests.support.processes import TIMEOUT_S, wait_until
from prefix_router.simulation.synthetic_text import generate_prose
from tests.support.http_client import post

CHAT = "/v1/chat/completions"


def build_vllm_page(ranks=1, started_at=1.0, cache_tokens=100_000):
    lines = [f"process_start_time_seconds {started_at}"]
    for rank in range(ranks):
        labels = f'enable_prefix_caching="True",engine="{rank}",kv_cache_size_tokens="{cache_tokens}"'
        lines.append(f'vllm:cache_config_info{{block_size="16",{labels}}} 1.0')
    return "\n".join(lines)


class FakeEngine(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, host, port):
        super().__init__((host, port), _Handler)
        self.url = f"http://{host}:{self.server_port}"
        self.pages = {"/health": "", "/metrics": build_vllm_page(), "/v1/models": '{"data": [{"id": "m"}]}'}
        self.health_status = 200
        self.page_statuses = {}  # By path, for pages other than /health.
        self.get_status_for_text = lambda text: 200
        self.generation_enabled = (
            threading.Event()
        )  # While it is clear, POST requests hang and GET requests do not.
        self.generation_enabled.set()
        self.polls_enabled = threading.Event()  # While it is clear, GET requests hang.
        self.polls_enabled.set()
        self.requests = []  # The prompt text and headers of each POST, including the router's probes.
        self.get_count = 0

    def wait_for_polls(self):
        """Returns when the router has fetched and applied the current `pages`."""
        expected_count = self.get_count + 8
        wait_until(lambda: self.get_count >= expected_count, "8 more GET requests")


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.get_count += 1
        self.server.polls_enabled.wait(TIMEOUT_S)
        page = self.server.pages.get(self.path)
        statuses = self.server.page_statuses | {"/health": self.server.health_status}
        self._send_response(404 if page is None else statuses.get(self.path, 200), page)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/tokenize":
            self._send_response(404, None)
            return
        text = body["messages"][0]["content"] if "messages" in body else "ping"
        self.server.requests.append((text, self.headers))
        self.server.generation_enabled.wait(TIMEOUT_S)
        self._send_response(
            self.server.get_status_for_text(text), '{"choices": [{"message": {"content": "hi"}}]}'
        )

    def _send_response(self, status, text):
        body = (text or "").encode()
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Connection", "close")
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def run_fake_engine(host="127.0.0.1", port=0):
    with FakeEngine(host, port) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.generation_enabled.set()
            server.polls_enabled.set()
            server.shutdown()


def generate_prompt():
    return generate_prose(secrets.token_hex(), 1500)


def post_chat_text(router, text=None, headers=None):
    body = {"model": "m", "messages": [{"role": "user", "content": text or generate_prompt()}]}
    return post(router.url + CHAT, body, headers)


def get_serving_replica(router, text=None):
    """Sends a request, asserts that it succeeds, and returns the name of the replica that served it."""
    response = post_chat_text(router, text)
    assert response.status == 200, response.body
    return response.headers["X-Router-Replica"]


def get_used_replicas(router, request_count=8):
    return {get_serving_replica(router) for _ in range(request_count)}


def wait_for_log(router, text, times=1):
    router.process.wait_until(
        lambda: router.process.read_output().count(text) >= times, f"the log to contain {text!r}"
    )
