"""Ordering, replay and recovery, over real ZeroMQ sockets. Batch N stores block N of one chain."""

import time

import pytest
import zmq

from loadtests.support.processes import wait_until
from prefix_router.cluster.kv_events import subscription as subscription_module
from prefix_router.cluster.kv_events.subscription import Subscription
from tests.support.kv_events import ScriptedPublisher, build_store, encode_batch


class Connection:
    def __init__(self, has_replay):
        self.context, self.publisher_context = zmq.Context(), zmq.Context()
        self.publisher = ScriptedPublisher(self.publisher_context, has_replay=has_replay)
        self.subscription = Subscription(self.context, self.publisher.source)
        self.block_count, self.serves_replays, self.chain_id = 0, True, 0

    def publish_blocks(self, count, is_delivered=True):
        for _ in range(count):
            block_hash = self.chain_id + self.publisher.next_number
            parent = block_hash - 1 if self.publisher.next_number else None
            self.publisher.publish(encode_batch([build_store([block_hash], parent)]), is_delivered)

    def restart_publisher(self):
        self.publisher_context.destroy(linger=0)
        self.publisher_context, self.chain_id = zmq.Context(), 1000
        self.publisher = ScriptedPublisher(self.publisher_context, self.publisher.source)

    def poll_until(self, condition):
        def poll_sockets():
            if self.serves_replays:
                self.publisher.serve_replays()
            self.subscription.check_deadline(time.monotonic())
            for socket in self.subscription.list_sockets():
                self.subscription.read_socket(socket, time.monotonic())
            if update := self.subscription.table.pop_update():
                self.block_count = update.block_count
            return condition()

        wait_until(poll_sockets)

    def wait_until_subscribed(self):
        self.poll_until(self.publisher.has_new_subscriber)
        self.poll_until(lambda: self.subscription.is_live)

    def wait_for_counts(self, block_count, gap_count):
        expected = block_count, gap_count, True
        self.poll_until(
            lambda: (self.block_count, self.subscription.gap_count, self.subscription.is_live) == expected
        )


@pytest.fixture
def connect(stack, monkeypatch):
    monkeypatch.setattr(subscription_module, "RECONNECT_INTERVAL_MS", 20)
    monkeypatch.setattr(subscription_module, "MAX_MESSAGE_BYTES", 10_000)

    def create_connection(has_replay=True):
        connection = Connection(has_replay)
        stack.callback(lambda: connection.publisher_context.destroy(linger=0))
        stack.callback(connection.context.destroy, linger=0)
        stack.callback(connection.subscription.close)
        connection.publish_blocks(3)
        connection.wait_until_subscribed()
        return connection

    return create_connection


def test_replay_supplies_the_history_and_fills_a_gap(connect):
    connection = connect()
    connection.wait_for_counts(3, 0)
    connection.publish_blocks(2, is_delivered=False)
    connection.publish_blocks(2)
    connection.wait_for_counts(7, 0)
    connection.publish_blocks(1)
    connection.wait_for_counts(8, 0)


@pytest.mark.parametrize("replay", ["absent", "expired", "silent"])
def test_a_gap_that_replay_cannot_fill_empties_the_table(connect, monkeypatch, replay):
    connection = connect(has_replay=replay != "absent")
    connection.publish_blocks(1)
    connection.wait_for_counts(2 if replay == "absent" else 4, 0)
    connection.publish_blocks(5, is_delivered=False)
    connection.publisher.buffer.clear()
    if replay == "silent":
        connection.serves_replays = False
        monkeypatch.setattr(subscription_module, "REPLAY_TIMEOUT_S", 0.1)
    connection.publish_blocks(2)
    connection.wait_for_counts(3, 1)  # The two blocks, and a placeholder for their parent.


def test_a_replay_that_arrived_does_not_time_out_while_the_process_is_busy(connect):
    connection = connect()
    connection.wait_for_counts(3, 0)
    subscription, connection.serves_replays = connection.subscription, False
    connection.publish_blocks(2, is_delivered=False)
    connection.publish_blocks(1)
    connection.poll_until(lambda: connection.publisher.replay_socket.poll(0))
    connection.publisher.serve_replays()
    wait_until(lambda: subscription.list_sockets()[-1].poll(0))
    subscription.check_deadline(time.monotonic() + 2 * subscription_module.REPLAY_TIMEOUT_S)
    connection.wait_for_counts(6, 0)


@pytest.mark.parametrize("new_count", [1, 3, 10])
def test_a_restart_is_noticed_whatever_the_new_sequence_number(connect, new_count):
    connection = connect()
    connection.restart_publisher()
    connection.publish_blocks(new_count, is_delivered=False)
    connection.wait_for_counts(new_count, 1)


def test_a_malformed_batch_empties_the_table_and_stray_frames_are_ignored(connect):
    connection = connect()
    connection.publisher.publish_socket.send_multipart([b"stray"])
    connection.publisher.publish_socket.send_multipart([b"", b"short", b""])
    connection.publish_blocks(1)
    connection.wait_for_counts(4, 0)
    connection.publisher.publish(b"\xc1")
    connection.publish_blocks(1)
    connection.wait_for_counts(2, 1)


def test_events_resume_after_an_oversized_batch(connect):
    connection = connect(has_replay=False)
    connection.publish_blocks(4)
    connection.wait_for_counts(5, 0)
    connection.publisher.publish(bytes(20_000))
    connection.wait_until_subscribed()
    connection.publish_blocks(1)
    connection.wait_for_counts(2, 1)
