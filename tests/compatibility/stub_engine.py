"""An engine with no cache and no stored responses, so that only a router's state can explain a placement."""

import json
import secrets
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from loadtests.support.processes import TIMEOUT_S

PROCESS_START_TIME_S = 1700000000.25  # Part of the Redis key of each placement journal.
BLOCK_HEADER = "X-Test-Block"  # A request with this header gets no response until `unblocked` is set.


class StubEngine(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, models, cache_tokens, is_healthy):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.is_healthy = is_healthy
        self.unblocked = threading.Event()
        self.blocked_bodies = []
        self.bodies_by_request_id = {}
        cache_labels = f'block_size="16",enable_prefix_caching="True",kv_cache_size_tokens="{cache_tokens}"'
        self.pages = {
            "/health": "",
            "/v1/models": json.dumps({"data": [{"id": model} for model in models]}),
            "/metrics": f"process_start_time_seconds {PROCESS_START_TIME_S}\n"
            f'vllm:cache_config_info{{{cache_labels},engine="0"}} 1.0\n',
        }


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if not self.server.is_healthy:
            self._send_response(503, "{}")
        elif self.path in self.server.pages:
            self._send_response(200, self.server.pages[self.path])
        else:
            self._send_response(404, '{"error": {"message": "Not found"}}')

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not isinstance(body.get("cache_salt", ""), str):  # Passes the router's isolation probe.
            self._send_response(400, '{"error": {"message": "cache_salt must be a string"}}')
            return
        self.server.bodies_by_request_id[self.headers["X-Request-Id"]] = body
        if BLOCK_HEADER in self.headers:
            self.server.blocked_bodies.append(body)
            self.server.unblocked.wait(TIMEOUT_S)
        # One document that is a complete response on all four APIs.
        document = json.dumps(
            {
                "id": body.get("request_id") or f"resp_{secrets.token_hex()}",
                "status": "completed",
                "stop_reason": "end_turn",
                "choices": [{"finish_reason": "stop"}],
            }
        )
        if body.get("stream"):
            self._send_response(200, f"data: {document}\n\ndata: [DONE]\n\n", "text/event-stream")
        else:
            self._send_response(200, document)

    def _send_response(self, status, text, content_type="application/json"):
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(text.encode())))
            self.send_header("Connection", "close")
            self.end_headers()
            self.wfile.write(text.encode())

    def log_message(self, *arguments):
        pass


@contextmanager
def run_stub_engine(models, cache_tokens=1_000_000, is_healthy=True):
    with StubEngine(models, cache_tokens, is_healthy) as engine:
        threading.Thread(target=engine.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield engine
        finally:
            engine.unblocked.set()
            engine.shutdown()
