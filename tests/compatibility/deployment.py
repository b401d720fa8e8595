"""Stub engines, a Redis server and the routers that share them, and a scripted peer on the Redis channel."""

import secrets
import threading
from contextlib import contextmanager

import msgspec
import redis

from loadtests.support.processes import ROUTER_COMMAND, wait_until
from loadtests.support.servers import run_redis, run_router
from tests.compatibility.request_cases import (
    AUTH_CONFIG,
    CHAT,
    REPLICA_NAMES,
    TENANT,
    build_chat_body,
    send_request,
)
from tests.compatibility.stub_engine import PROCESS_START_TIME_S, run_stub_engine
from tests.support.http_client import get

CHANNEL = "prefix-router:v1:news:0"
SENDER_ID_BYTES = 16  # A message is the sender's ID followed by a MessagePack map.
PUBLISH_INTERVAL_S = 0.05  # A peer's load expires after 2 s.


def decode_message(message):
    return msgspec.msgpack.decode(message[SENDER_ID_BYTES:])


def encode_message(payload):
    return b"f" * SENDER_ID_BYTES + msgspec.msgpack.encode(payload)


def get_status(router):
    return get(f"{router.admin_url}/status").json()


def wait_for_in_flight(router, replica_name, expected_count):
    """Waits until the requests in flight on the replica, over all routers, number `expected_count`."""

    def has_expected_count():
        counts = {replica["name"]: replica["in_flight"] for replica in get_status(router)["replicas"]}
        return counts[replica_name] == expected_count

    wait_until(has_expected_count, f"in_flight == {expected_count} on replica {replica_name}")


class Deployment:
    """Replica X serves `only-X` and `model-X`, and with `shares_models` every other `model-*` too.

    Without `shares_models`, a request's model determines its replica, whatever the scheduling policy does.
    """

    def __init__(self, stack, directory, replica_names=REPLICA_NAMES, shares_models=True, **engine_options):
        self._stack = stack
        self._directory = directory
        self.engines = {}
        for name in replica_names:
            models = [f"only-{name}", *(f"model-{x}" for x in replica_names if shares_models or x == name)]
            self.engines[name] = stack.enter_context(run_stub_engine(models, **engine_options))
        self._redis_url = stack.enter_context(run_redis(directory)).url
        self.redis = stack.enter_context(redis.Redis.from_url(self._redis_url))

    def start_router(self, program=ROUTER_COMMAND, **settings):
        """Returns once the router has read every replica's models and metrics."""
        replicas = [{"url": engine.url, "name": name} for name, engine in self.engines.items()]
        config = {"replicas": replicas, "redis": self._redis_url, **AUTH_CONFIG, **settings}
        router = self._stack.enter_context(run_router(config, self._directory, program=program))

        def has_probed_replicas():
            models = get(f"{router.url}/v1/models", {"x-api-key": AUTH_CONFIG["api_keys"][0]}).json()["data"]
            has_models = {f"only-{name}" for name in self.engines} <= {model["id"] for model in models}
            rows = get_status(router)["replicas"]
            return has_models and all(row["state"] == "up" and row["cache_tokens"] for row in rows)

        router.process.wait_until(has_probed_replicas, "every replica to be probed")
        return router

    def wait_for_sync(self, router):
        """Waits until the router has verified tenant isolation, subscribed and merged the state in Redis.

        A router merges before each batch of writes. A second placement, sent after the first is stored, is
        in a later batch, so it is stored after every key has been merged. A tenant's request waits for the
        probes.
        """
        keys = [f"prefix-router:v1:claims:{name}:{PROCESS_START_TIME_S}" for name in self.engines]

        def count_placements():
            return sum(map(self.redis.zcard, keys))

        for _ in range(2):
            expected_count = count_placements() + len(keys)
            for name in self.engines:
                body = build_chat_body(f"only-{name}", secrets.token_hex())
                response = send_request(router, CHAT, body, TENANT)
                assert response.status == 200, response.body
            wait_until(
                lambda count=expected_count: count_placements() >= count, f"a new placement in each of {keys}"
            )

    def subscribe(self):
        """Returns a function that returns every message published on CHANNEL since this call."""
        subscription = self._stack.enter_context(self.redis.pubsub())
        subscription.subscribe(CHANNEL)
        wait_until(subscription.get_message, "the subscription to be confirmed")
        messages = []

        def read_messages():
            while event := subscription.get_message():
                messages.append(event["data"])
            return messages

        return read_messages

    @contextmanager
    def run_peer(self, message):
        """Publishes `message` every PUBLISH_INTERVAL_S, as a live router does with its load."""
        stopped = threading.Event()

        def publish_until_stopped():
            while not stopped.wait(PUBLISH_INTERVAL_S):
                self.redis.publish(CHANNEL, message)

        publisher = threading.Thread(target=publish_until_stopped)
        publisher.start()
        try:
            yield
        finally:
            stopped.set()
            publisher.join()
