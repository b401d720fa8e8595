"""A minimal HTTP client, which leaves most of a small machine's CPU to the router."""

import asyncio
import ssl
from typing import Self, cast

import httptools

from loadtests.support.overhead.traffic import TURNS_PER_CONVERSATION, ConversationGenerator

TRAFFIC_TIMEOUT_S = 120


class HttpConnection(asyncio.Protocol):
    """A keep-alive connection with at most one request in flight."""

    received_bytes = 0
    _response_done: asyncio.Future[None] | None = None

    @classmethod
    async def open(cls, port: int, tls_context: ssl.SSLContext | None = None) -> Self:
        loop = asyncio.get_running_loop()
        _, connection = await loop.create_connection(cls, "127.0.0.1", port, ssl=tls_context)
        return connection

    def send_request(self, request: list[bytes]) -> asyncio.Future[None]:
        """Return a future that raises ConnectionError unless the response is complete and has status 200."""
        self._response_done = asyncio.get_running_loop().create_future()
        self.transport.writelines(request)
        return self._response_done

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._parser = httptools.HttpResponseParser(self)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._finish_request("the connection closed before the response was complete")

    def on_body(self, body: bytes) -> None:
        self.received_bytes += len(body)

    def on_message_complete(self) -> None:
        status = self._parser.get_status_code()
        self._finish_request(None if status == 200 else f"the router returned status {status}")

    def _finish_request(self, error_message: str | None) -> None:
        if self._response_done is None or self._response_done.done():
            return
        if error_message:
            self._response_done.set_exception(ConnectionError(error_message))
        else:
            self._response_done.set_result(None)


async def send_conversations(
    port: int,
    generator: ConversationGenerator,
    conversation_count: int,
    client_count: int,
    turn_count: int = TURNS_PER_CONVERSATION,
    response_spec: bytes = b"",
    tls_context: ssl.SSLContext | None = None,
) -> int:
    """Send the conversations over `client_count` connections, and return the response bytes received."""
    pending = iter(range(conversation_count))

    async def run_client() -> int:
        connection = await HttpConnection.open(port, tls_context)
        try:
            for _ in pending:
                for request in generator.generate_requests(turn_count, response_spec):
                    await connection.send_request(request)
        finally:
            connection.transport.close()
        return connection.received_bytes

    async with asyncio.timeout(TRAFFIC_TIMEOUT_S):
        return sum(await asyncio.gather(*(run_client() for _ in range(client_count))))
