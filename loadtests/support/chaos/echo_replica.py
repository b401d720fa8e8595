"""A replica with verifiable responses: every chunk contains a digest of the request body.

`python -m loadtests.support.chaos.echo_replica PORT`
"""

import asyncio
import hashlib
import sys
import time

import uvloop
from aiohttp import web

from prefix_router.mock_engine.metrics import render_metrics_page
from prefix_router.protocol.engine_metrics import EngineMetrics

MODEL = "echo"
CACHE_TOKENS = 100_000
OUTPUT_TOKENS = 4
TOKEN_INTERVAL_S = 0.005


def build_response_chunks(body: bytes) -> list[bytes]:
    """Return the chunks of the only correct response to the request `body`."""
    digest = hashlib.blake2b(body, digest_size=12).hexdigest().encode()
    if b'"stream": true' not in body:
        return [b'{"choices":[{"message":{"content":"%b"}}]}' % digest]
    event = b'data: {"choices":[{"delta":{"content":"%b %d"}}]}\n\n'
    return [*(event % (digest, index) for index in range(OUTPUT_TOKENS)), b"data: [DONE]\n\n"]


class EchoReplica:
    def __init__(self) -> None:
        self._started_at = time.time()
        self._running_count = 0

    async def handle_request(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.method == "POST":
            self._running_count += 1
            try:
                return await self._generate_response(request)
            finally:
                self._running_count -= 1
        if request.path == "/metrics":
            metrics = EngineMetrics(CACHE_TOKENS, prefix_caching=True, running=self._running_count)
            return web.Response(text=render_metrics_page(metrics, MODEL, 16, self._started_at))
        if request.path == "/v1/models":
            return web.json_response({"data": [{"id": MODEL}]})
        return web.json_response({"running": self._running_count})

    async def _generate_response(self, request: web.BaseRequest) -> web.StreamResponse:
        chunks = build_response_chunks(await request.read())
        if len(chunks) == 1:
            await asyncio.sleep(TOKEN_INTERVAL_S)
            return web.Response(body=chunks[0], content_type="application/json")
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        try:
            await response.prepare(request)
            for chunk in chunks:
                await asyncio.sleep(TOKEN_INTERVAL_S)
                await response.write(chunk)
        except ConnectionError:
            response.force_close()
        return response


async def _serve(port: int) -> None:
    # Like vLLM, cancel a request when its client disconnects, and close connections after 5 s idle.
    server = web.Server(
        EchoReplica().handle_request, handler_cancellation=True, keepalive_timeout=5, access_log=None
    )
    listener = await asyncio.get_running_loop().create_server(server, "127.0.0.1", port, backlog=4096)
    await listener.serve_forever()


if __name__ == "__main__":
    uvloop.run(_serve(int(sys.argv[1])))
