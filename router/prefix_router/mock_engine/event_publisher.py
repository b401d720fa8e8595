"""Publishes an engine's KV events on vLLM's two ZeroMQ sockets: PUB for new batches, and ROUTER for replay.

To use it with any `Engine`, pass `publisher.collector` as the engine's listener, and call
`publisher.publish_batch` after each step.
"""

import asyncio
import socket
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import zmq
import zmq.asyncio

from prefix_router.mock_engine.kv_events import KvEventCollector

DEFAULT_BUFFER_STEPS = 10_000
HIGH_WATER_MARK = 100_000
TOPIC = b""
SEQUENCE_NUMBER_BYTES = 8
END_OF_REPLAY = b"\xff" * SEQUENCE_NUMBER_BYTES


class KvEventPublisher:
    def __init__(
        self, context: zmq.asyncio.Context, address: str, block_tokens: int, buffer_steps: int
    ) -> None:
        self.collector = KvEventCollector(block_tokens)
        self._buffer: deque[tuple[bytes, bytes]] = deque(maxlen=buffer_steps)  # (sequence number, batch)
        self._batch_count = 0
        self._publish_socket = context.socket(zmq.PUB)
        self._replay_socket = context.socket(zmq.ROUTER)
        for zmq_socket in (self._publish_socket, self._replay_socket):
            zmq_socket.sndhwm = max(HIGH_WATER_MARK, 2 * (buffer_steps + 1))
            zmq_socket.ipv6 = ":" in address
            zmq_socket.bind(f"tcp://[{address}]:0" if ":" in address else f"tcp://{address}:0")

    def describe_sources(self) -> dict[str, dict[str, object]]:
        """Returns the body of GET /kv_event_sources."""
        source = {
            "enable_kv_cache_events": True,
            "publisher": "zmq",
            "endpoint": _get_endpoint(self._publish_socket),
            "replay_endpoint": _get_endpoint(self._replay_socket),
            "buffer_steps": self._buffer.maxlen,
            "hwm": HIGH_WATER_MARK,
            "max_queue_size": HIGH_WATER_MARK,
            "topic": TOPIC.decode(),
        }
        return {"0": source}

    def publish_batch(self) -> None:
        """A no-op if the collector has no events."""
        if batch := self.collector.pop_batch():
            sequence_number = self._batch_count.to_bytes(SEQUENCE_NUMBER_BYTES)
            self._batch_count += 1
            self._buffer.append((sequence_number, batch))
            # A PUB socket never blocks, so the returned future is already done.
            self._publish_socket.send_multipart([TOPIC, sequence_number, batch])

    async def serve_replays(self) -> None:
        while True:
            frames = await self._replay_socket.recv_multipart()
            if len(frames) != 3:
                continue
            client, _, start_frame = frames
            start = int.from_bytes(start_frame)
            for sequence_number, batch in list(self._buffer):
                if int.from_bytes(sequence_number) >= start:
                    await self._replay_socket.send_multipart([client, b"", TOPIC, sequence_number, batch])
            await self._replay_socket.send_multipart([client, b"", b"", END_OF_REPLAY, b""])


@asynccontextmanager
async def open_publisher(
    host: str, block_tokens: int, buffer_steps: int = DEFAULT_BUFFER_STEPS
) -> AsyncIterator[KvEventPublisher]:
    """Binds both sockets to free ports of `host`. The last `buffer_steps` batches can be replayed."""
    address_infos = await asyncio.get_running_loop().getaddrinfo(
        host or None, 0, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
    )
    # ZeroMQ binds no host name. The minimum is an IPv4 address, if there is one.
    address = str(min(address_infos)[4][0])
    context = zmq.asyncio.Context()
    try:
        try:
            publisher = KvEventPublisher(context, address, block_tokens, buffer_steps)
        except zmq.ZMQError as error:
            raise OSError(error.errno, error.strerror) from error
        replay_task = asyncio.create_task(publisher.serve_replays())
        try:
            yield publisher
        finally:
            replay_task.cancel()
    finally:
        context.destroy(linger=0)


def _get_endpoint(zmq_socket: zmq.asyncio.Socket) -> str:
    """As in vLLM, a wildcard address is reported as `*`."""
    endpoint = zmq_socket.getsockopt_string(zmq.LAST_ENDPOINT)
    return endpoint.replace("//0.0.0.0:", "//*:").replace("//[::]:", "//*:")
