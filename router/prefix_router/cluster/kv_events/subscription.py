"""One publisher's sockets. It applies each batch once and in order, or else resets its BlockTable.

A replay starts at the last batch applied. If that comes back changed or not at all, the engine has
restarted or has discarded batches that were never received.
"""

from math import inf

import zmq
from xxhash import xxh3_64_intdigest
from zmq.utils.monitor import parse_monitor_message

from prefix_router.kvcache.exact.block_table import BlockTable
from prefix_router.protocol.kv_event_batch import parse_batch
from prefix_router.protocol.kv_events import EventSource

MAX_MESSAGE_BYTES = 16 << 20  # A batch of about two million tokens.
MAX_QUEUED_MESSAGES = 128  # Further ones wait in the publisher's queue.
MAX_READS_PER_POLL = 256
RECONNECT_INTERVAL_MS = 500
KEEPALIVE_INTERVAL_S, KEEPALIVE_PROBE_COUNT = 3, 3
REPLAY_TIMEOUT_S = 3.0  # For each message.
SEQUENCE_NUMBER_BYTES = 8
END_OF_REPLAY = b"\xff" * SEQUENCE_NUMBER_BYTES

_NOBLOCK, _RCVMORE = int(zmq.NOBLOCK), zmq.RCVMORE

type Socket = zmq.Socket[bytes]


class Subscription:
    def __init__(self, context: zmq.Context[Socket], source: EventSource) -> None:
        self.table = BlockTable()
        self.gap_count = 0  # The times that batches were lost for good.
        self._context = context
        self._source = source
        self._next_number = 0
        self._last_digest: int | None = None  # Of the last batch applied.
        self._is_connected = False
        self._event_socket: Socket | None = None
        self._monitor_socket: Socket | None = None
        self._replay_socket: Socket | None = None
        self._is_replay_unverified = False
        self._held_message: tuple[int, bytes] | None = None  # The live batch that revealed a gap.
        self._replayed_count = 0  # Live batches below this number may repeat replayed ones.
        self._deadline = -inf  # To connect again, or to abandon a replay.

    @property
    def is_live(self) -> bool:
        return self._is_connected and self._replay_socket is None

    @property
    def is_replaying(self) -> bool:
        return self._replay_socket is not None

    def list_sockets(self) -> list[Socket]:
        """Those to poll. Live batches stay queued until the connection is reported and any replay ends."""
        data_socket = self._replay_socket or (self._event_socket if self._is_connected else None)
        return [socket for socket in (self._monitor_socket, data_socket) if socket]

    def check_deadline(self, now: float) -> None:
        # This process may have been too busy to read a replay that did arrive in time.
        if now < self._deadline or (self._replay_socket and self._replay_socket.poll(0)):
            return
        self._deadline = inf
        if self._replay_socket:
            if self._is_replay_unverified:
                self._record_gap()
            self._end_replay()
        elif self._event_socket is None:
            self._connect(now)

    def read_socket(self, socket: Socket, now: float) -> bool:
        """Returns whether it may have more messages."""
        for _ in range(MAX_READS_PER_POLL):
            if socket.closed or (socket is self._event_socket and self._replay_socket):
                return False
            try:
                frames = _receive_frames(socket)
            except zmq.Again:
                return False
            if socket is self._monitor_socket:
                self._on_connection_event(parse_monitor_message(frames)["event"], now)
            elif len(frames) < 3 or len(frames[-2]) != SEQUENCE_NUMBER_BYTES:
                continue  # If it was a batch, the next one reveals the gap.
            elif socket is self._replay_socket:
                self._on_replayed_batch(frames[-2], frames[-1], now)
            else:
                self._on_live_batch(int.from_bytes(frames[-2]), frames[-1], now)
        return True

    def close(self) -> None:
        if self._event_socket:
            self._event_socket.disable_monitor()
        for socket in self._monitor_socket, self._event_socket, self._replay_socket:
            if socket:
                socket.close()
        self._monitor_socket = self._event_socket = self._replay_socket = self._held_message = None
        self._is_connected = False

    def _create_socket(self, socket_type: int, endpoint: str) -> Socket:
        socket = self._context.socket(socket_type)
        socket.linger = 0
        socket.ipv6 = endpoint.startswith("tcp://[")
        socket.maxmsgsize = MAX_MESSAGE_BYTES
        socket.rcvhwm = MAX_QUEUED_MESSAGES
        socket.reconnect_ivl = RECONNECT_INTERVAL_MS
        return socket

    def _connect(self, now: float) -> None:
        socket = self._event_socket = self._create_socket(zmq.SUB, self._source.endpoint)
        # ZeroMQ's own heartbeats would time out while the receive queue is full, as it is in a long replay.
        socket.tcp_keepalive, socket.tcp_keepalive_cnt = 1, KEEPALIVE_PROBE_COUNT
        socket.tcp_keepalive_idle = socket.tcp_keepalive_intvl = KEEPALIVE_INTERVAL_S
        socket.subscribe(self._source.topic)
        self._monitor_socket = socket.get_monitor_socket(
            zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED, f"inproc://monitor-{id(self)}-{now}"
        )
        try:
            socket.connect(self._source.endpoint)
        except zmq.ZMQError:  # An address that ZeroMQ rejects will never be valid.
            self.close()

    def _on_connection_event(self, event: int, now: float) -> None:
        if event == zmq.EVENT_DISCONNECTED:
            # ZeroMQ would not reconnect after an oversized message.
            self.close()
            self._deadline = now + RECONNECT_INTERVAL_MS / 1000
            return
        self._is_connected, self._replayed_count = True, 0
        if not self._start_replay(now) and self._last_digest is not None:
            self._record_gap()

    def _start_replay(self, now: float) -> bool:
        """Uses a new socket each time, so that no message of an abandoned replay can arrive."""
        if self._source.replay_endpoint is None:
            return False
        if self._replay_socket:
            self._replay_socket.close()
        socket = self._replay_socket = self._create_socket(zmq.DEALER, self._source.replay_endpoint)
        self._is_replay_unverified = self._last_digest is not None
        first_number = self._next_number - self._is_replay_unverified
        self._deadline = now + REPLAY_TIMEOUT_S
        socket.connect(self._source.replay_endpoint)
        socket.send_multipart([b"", first_number.to_bytes(SEQUENCE_NUMBER_BYTES)], _NOBLOCK)
        return True

    def _end_replay(self) -> None:
        if self._replay_socket:
            self._replay_socket.close()
        self._replay_socket, self._deadline, self._replayed_count = None, inf, self._next_number
        held_message, self._held_message = self._held_message, None
        if held_message and held_message[0] >= self._next_number:
            self._apply_batch(*held_message)

    def _on_replayed_batch(self, number_frame: bytes, payload: bytes, now: float) -> None:
        self._deadline = now + REPLAY_TIMEOUT_S
        number = int.from_bytes(number_frame)
        if self._is_replay_unverified:
            self._is_replay_unverified = False
            if (number, xxh3_64_intdigest(payload)) != (self._next_number - 1, self._last_digest):
                self._record_gap()
                self._start_replay(now)
        elif number_frame == END_OF_REPLAY:
            self._end_replay()
        elif number >= self._next_number:
            self._apply_batch(number, payload)

    def _on_live_batch(self, number: int, payload: bytes, now: float) -> None:
        if number < self._replayed_count:
            return
        self._replayed_count = 0
        if number != self._next_number and self._start_replay(now):
            self._held_message = number, payload
        else:
            self._apply_batch(number, payload)

    def _apply_batch(self, number: int, payload: bytes) -> None:
        events = parse_batch(payload)
        if events is None or (number != self._next_number and self._last_digest is not None):
            self._record_gap()
        self._next_number, self._last_digest = number + 1, xxh3_64_intdigest(payload)
        self.table.apply_batch(events or ())

    def _record_gap(self) -> None:
        """A removal may have been missed, so nothing in the table can be trusted."""
        self.gap_count += 1
        self.table.reset()
        self._next_number, self._last_digest = 0, None


def _receive_frames(socket: Socket) -> list[bytes]:
    """A third faster than `recv_multipart`."""
    frames = [socket.recv(_NOBLOCK)]
    while socket.get(_RCVMORE):
        frames.append(socket.recv(_NOBLOCK))
    return frames
