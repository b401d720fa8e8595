"""Measures the CPU and memory that applying KV events takes, with no HTTP traffic, so it needs little CPU.

The engine model's events for one replica are recorded, and every publisher sends that recording to a real
subscriber process. This process applies the updates as a worker does for another worker's requests.
"""

import asyncio
import time
from collections.abc import Sequence
from itertools import batched, chain
from random import Random
from typing import Annotated

import psutil
import typer
import uvloop
import zmq

from loadtests import kv_events_cost as traffic
from loadtests.support.markdown_table import print_heading, print_row
from prefix_router.cluster.kv_events.messages import SubscriptionUpdate
from prefix_router.cluster.kv_events.subscriber_process import SubscriberProcess
from prefix_router.kvcache.exact.prompt_tracker import PromptTracker
from prefix_router.mock_engine.kv_events import EventContext, EventSequence, KvEventCollector
from prefix_router.protocol.kv_events import EventSource
from prefix_router.protocol.session_id import format_session_id
from prefix_router.simulation.engine import Engine
from prefix_router.simulation.profile import EngineProfile

BLOCK_TOKENS = 16
TIMEOUT_S = 60  # For each step.
WARMUP_FILL_RATIO = 1.4  # Of the CPU tier. The events per request level off only after it is full.
WARMUP_STEP_REQUESTS = 8  # For each replica. Sending all at once would queue a gigabyte.


def _record_batches(profile: EngineProfile, request_count: int, rate: float) -> list[list[bytes]]:
    """Returns each request's batches."""
    rng, collector = Random(0), KvEventCollector(BLOCK_TOKENS)
    engine, recording = Engine(profile, collector), []

    def generate_hashes(token_count: int) -> list[int]:
        return [rng.getrandbits(62) for _ in range(token_count // BLOCK_TOKENS)]

    system_prompts = [generate_hashes(traffic.SYSTEM_PROMPT_TOKENS) for _ in range(3)]
    idle_prompts: list[tuple[list[int], int]] = []
    for index in range(request_count):
        hashes, turn_count = rng.choice(system_prompts), 0
        if rng.random() * rate * traffic.THINK_TIME_S < len(idle_prompts):
            hashes, turn_count = idle_prompts.pop(rng.randrange(len(idle_prompts)))
        prompt_tokens = len(hashes) * BLOCK_TOKENS + traffic.TURN_TOKENS
        hashes = hashes + generate_hashes(traffic.TURN_TOKENS + traffic.OUTPUT_TOKENS)
        context = EventContext(format_session_id([index, index + 1], 1024, None, index))
        engine.add_sequence(EventSequence(hashes, prompt_tokens, traffic.OUTPUT_TOKENS, context))
        if turn_count + 1 < traffic.TURN_COUNT:
            idle_prompts.append((hashes, turn_count + 1))
        batches = []
        while engine.has_unfinished_sequences:
            engine.fast_forward(engine.count_skippable_steps())
            engine.step()
            batches.append(collector.pop_batch())
        recording.append(list(filter(None, batches)))
    return recording


class Fleet:
    def __init__(self, context: zmq.Context[zmq.Socket[bytes]], replica_count: int) -> None:
        self.sockets = [context.socket(zmq.XPUB) for _ in range(replica_count)]
        for socket in self.sockets:
            socket.sndhwm, socket.rcvtimeo = 0, 1000 * TIMEOUT_S
            socket.bind("tcp://127.0.0.1:0")
        self._trackers = [PromptTracker() for _ in self.sockets]
        self._batch_count = self._pending_count = 0
        self._is_applied = asyncio.Event()

    def apply_update(self, update: SubscriptionUpdate) -> None:
        if update.gap_count:
            raise RuntimeError(f"Subscription {update.subscription_id} lost events")
        if update.table:
            self._pending_count -= len(self._trackers[update.subscription_id].apply_update(update.table))
        if not self._pending_count:
            self._is_applied.set()

    async def publish_requests(self, recording: Sequence[list[bytes]], duration_s: float) -> None:
        """Returns when every request has reached its index."""
        self._pending_count = len(recording) * len(self.sockets)
        self._is_applied.clear()
        await asyncio.to_thread(self._send_batches, list(chain(*recording)), duration_s)
        try:
            await asyncio.wait_for(self._is_applied.wait(), TIMEOUT_S)
        except TimeoutError:
            raise RuntimeError(f"{self._pending_count} requests had no update in {TIMEOUT_S} s") from None

    def _send_batches(self, batches: list[bytes], duration_s: float) -> None:
        send_at = time.monotonic()
        for batch in batches:
            for socket in self.sockets:
                send_at += duration_s / (len(batches) * len(self.sockets))
                if (delay_s := send_at - time.monotonic()) > 0:
                    time.sleep(delay_s)
                socket.send_multipart([b"", self._batch_count.to_bytes(8), batch])
            self._batch_count += 1


async def _measure(fleet: Fleet, warmup: list[list[bytes]], measured: list[list[bytes]], rate: float) -> None:
    process, request_count = SubscriberProcess(fleet.apply_update), len(measured) * len(fleet.sockets)
    endpoints = [socket.getsockopt_string(zmq.LAST_ENDPOINT) for socket in fleet.sockets]
    process.set_subscriptions(dict(enumerate(map(EventSource, endpoints))))
    async with asyncio.TaskGroup() as tasks:
        running = tasks.create_task(process.run())
        for socket in fleet.sockets:
            await asyncio.to_thread(socket.recv)  # The subscription.
        for requests in batched(warmup, WARMUP_STEP_REQUESTS, strict=False):
            await fleet.publish_requests(requests, 0)
        (child,) = psutil.Process().children()
        child_cpu_s, cpu_s, started_at = traffic.get_cpu_s([child]), time.thread_time(), time.monotonic()
        await fleet.publish_requests(measured, request_count / rate)
        print_heading("Requests/s", "Events KB/request", "Subscriber cores", "Worker cores", "Subscriber MiB")
        print_row(
            f"{request_count / (elapsed_s := time.monotonic() - started_at):.0f}",
            sum(map(len, chain(*measured))) // len(measured) // 1000,
            f"{(traffic.get_cpu_s([child]) - child_cpu_s) / elapsed_s:.3f}",
            f"{(time.thread_time() - cpu_s) / elapsed_s:.3f}",
            child.memory_info().rss >> 20,
        )
        running.cancel()


def main(
    replica_count: Annotated[int, typer.Option("--replicas")] = 64,
    rate: float = 200,
    cache_tokens: int = 100_000,
    duration_s: Annotated[float, typer.Option("--seconds")] = 20,
) -> None:
    cpu_tokens, replica_rate = traffic.CPU_TIER_RATIO * cache_tokens, rate / replica_count
    profile = EngineProfile(cache_tokens=cache_tokens, block_tokens=BLOCK_TOKENS, cpu_cache_tokens=cpu_tokens)
    warmup_count = int(WARMUP_FILL_RATIO * cpu_tokens / (traffic.TURN_TOKENS + traffic.OUTPUT_TOKENS))
    recording = _record_batches(profile, warmup_count + int(duration_s * replica_rate), replica_rate)
    context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
    try:
        uvloop.run(
            _measure(Fleet(context, replica_count), recording[:warmup_count], recording[warmup_count:], rate)
        )
    finally:
        context.destroy(linger=0)


if __name__ == "__main__":
    typer.run(main)
