"""A replica whose responses a test scripts byte by byte, and raw-socket client helpers."""

import http.client
import json
import socket
import socketserver
import struct
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from loadtests.support.processes import TIMEOUT_S

CHAT = "/v1/chat/completions"
STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
TOKEN = b'data: {"id":"c","choices":[{"index":0,"delta":{"content":"hi"}}]}\n\n'
DONE = b"data: [DONE]\n\n"


def encode_chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def build_chat(text="Hello", **fields):
    return {"model": "m", "messages": [{"role": "user", "content": text}], **fields}


@dataclass
class ReplicaCall:
    method: str
    target: str
    headers: http.client.HTTPMessage
    body: bytes
    socket: socket.socket

    def send(self, data):
        self.socket.sendall(data)

    def send_json(self, content=None, status=200, headers=b""):
        body = json.dumps({} if content is None else content).encode()
        head = b"HTTP/1.1 %d X\r\ncontent-type: application/json\r\ncontent-length: %d\r\n" % (
            status,
            len(body),
        )
        self.send(head + headers + b"\r\n" + body)

    def send_stream(self):
        self.send(STREAM_HEAD + encode_chunk(TOKEN) + encode_chunk(DONE) + encode_chunk(b""))

    def close(self):
        self.socket.shutdown(socket.SHUT_RDWR)

    def reset(self):
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        socket.close(self.socket.detach())

    def wait_for_close(self):
        with suppress(ConnectionError):
            assert self.socket.recv(1) == b""


class ScriptedReplica(socketserver.ThreadingTCPServer):
    """Handles probes itself, and passes every other request to `script`."""

    daemon_threads = True
    request_queue_size = 512

    def __init__(self, models=("m",), tls=None, key=None, metrics=b""):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_address[1]}"
        self.models = models
        self.key = key
        self.metrics = metrics
        self.reset()

    def reset(self):
        self.calls = []
        self.script = ReplicaCall.send_json
        self.idle_s = TIMEOUT_S

    def route_call(self, call):
        if call.target == "/v1/models":
            if self.key and call.headers["Authorization"] != f"Bearer {self.key}":
                return call.send_json(status=401)
            return call.send_json({"data": [{"id": model, "object": "model"} for model in self.models]})
        if call.target == "/metrics" and self.metrics:
            return call.send(
                b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(self.metrics), self.metrics)
            )
        if call.target.startswith(("/health", "/metrics", "/kv_event_sources")):
            return call.send_json(status=200 if call.target == "/health" else 404)
        if call.headers["User-Agent"] == "prefix-router":
            if call.target == "/tokenize":
                return call.send_json(status=404)
            return self.handle_probe(call)
        self.calls.append(call)
        return self.script(call)

    def handle_probe(self, call):
        """A health or isolation probe. Like vLLM, it rejects a `cache_salt` that is not a string."""
        if isinstance(json.loads(call.body).get("cache_salt", ""), str):
            return call.send_json({"choices": [{}]})
        return call.send_json({"error": {"param": "cache_salt"}}, 400)


class _Handler(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(OSError):
            while line := self.rfile.readline():
                self.request.settimeout(TIMEOUT_S)
                method, target, _ = line.decode().split()
                headers = http.client.parse_headers(self.rfile)
                body = self.rfile.read(int(headers.get("Content-Length", 0)))
                self.server.route_call(ReplicaCall(method, target, headers, body, self.request))
                self.request.settimeout(self.server.idle_s)


@contextmanager
def run_scripted_replica(**options):
    with ScriptedReplica(**options) as replica:
        threading.Thread(target=replica.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield replica
        finally:
            replica.shutdown()


def connect(router):
    return socket.create_connection(("127.0.0.1", router.port), timeout=TIMEOUT_S)


def build_raw_request(body=None, target=CHAT, version="1.1", headers="", method="POST"):
    body = json.dumps(body or build_chat()).encode()
    head = f"{method} {target} HTTP/{version}\r\nHost: x\r\nContent-Length: {len(body)}\r\n{headers}\r\n"
    return head.encode() + body


def read_response(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response


def read_until(connection, marker):
    received = b""
    while marker not in received:
        data = connection.recv(65536)
        assert data, f"closed after {received!r}"
        received += data
    return received


def read_to_close(connection):
    return b"".join(iter(lambda: connection.recv(65536), b""))
