"""The scheduler's CPU time for each call, measured in process, on a full fleet with a long queue."""

import random
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from statistics import fmean, quantiles

import typer

from loadtests.support.markdown_table import print_heading, print_row
from prefix_router.protocol.block_hashes import BlockHashes
from prefix_router.protocol.engine_metrics import EngineMetrics
from prefix_router.protocol.prompt import Prompt
from prefix_router.scheduling.attempt import Attempt, Outcome
from prefix_router.scheduling.events import EventBus
from prefix_router.scheduling.prefix_policy import PrefixPolicy
from prefix_router.scheduling.request import Request
from prefix_router.scheduling.scheduler import Scheduler
from prefix_router.simulation.profile import EngineProfile

SYSTEM_BYTES, FIRST_TURN_BYTES, TURN_BYTES = 8000, 40_000, 1500
MAX_HOLD_S = 1e6  # No queued request reaches its deadline.
ROUND_INTERVAL_S = 0.01
MAX_RUNNING_PER_REPLICA = 200  # Bounds the benchmark's memory.

COLD_LABEL = "A cold request arrives"
FINISH_LABEL = "A request ends, and any held one that fits goes"
FOLLOW_UP_LABEL = "A conversation returns"
POLL_LABEL = "A timed look at the held requests"


class TimedScheduler:
    """Calls a Scheduler as the proxy does, on a manual clock, and records each operation's CPU time."""

    def __init__(self, replica_count: int) -> None:
        self.now = 0.0
        self.scheduler = Scheduler(PrefixPolicy(), MAX_HOLD_S, EventBus())
        self.running: list[Attempt] = []
        self.times_us: defaultdict[str, list[float]] = defaultdict(list)  # By row label.
        self._next_schedule_at: float | None = None
        registry = self.scheduler.registry
        registry.set_replicas({f"r{index}": 1.0 for index in range(replica_count)})
        for name in registry.replicas:
            registry.set_metrics(name, EngineMetrics(cache_tokens=EngineProfile().cache_tokens), self.now)

    def advance_clock(self, label: str, seconds: float) -> None:
        """Polls the queue if that is due, so that no other operation's time includes the poll."""
        self.now += seconds
        if self._next_schedule_at is not None and self.now >= self._next_schedule_at:
            self._time_call(label, self._schedule)

    def add_request(self, label: str, text: bytes) -> None:
        request = Request(Prompt(blocks=BlockHashes(text), stream=True), self.now)
        self._time_call(label, partial(self._add_request, request))

    def finish_attempt(self, label: str, attempt: Attempt) -> None:
        self._time_call(label, partial(self._finish_attempt, attempt))

    def _add_request(self, request: Request) -> None:
        if attempt := self.scheduler.add_request(request, self.now):
            self.running.append(attempt)
        else:
            self._schedule()

    def _finish_attempt(self, attempt: Attempt) -> None:
        # A success would teach the cost model this benchmark's arbitrary latencies, and end all queueing.
        self.scheduler.finish_attempt(attempt, Outcome.CANCELLED, self.now)
        self._schedule()

    def _schedule(self) -> None:
        output = self.scheduler.schedule(self.now)
        self.running += output.attempts
        self._next_schedule_at = output.next_schedule_at

    def _time_call(self, label: str, call: Callable[[], None]) -> None:
        started_at = time.thread_time()
        call()
        self.times_us[label].append((time.thread_time() - started_at) * 1e6)


def main(replicas: int = 64, held: int = 1000, rounds: int = 4000) -> None:
    rng, timed = random.Random(0), TimedScheduler(replicas)
    system_prompts = [rng.randbytes(SYSTEM_BYTES) for _ in range(10)]
    for _ in range(rounds):
        if len(timed.running) > MAX_RUNNING_PER_REPLICA * replicas:
            raise SystemExit(f"over {MAX_RUNNING_PER_REPLICA} requests run on each replica: none is queued")
        timed.advance_clock(POLL_LABEL, ROUND_INTERVAL_S)
        for _ in range(held - timed.scheduler.queue_length):
            timed.add_request(COLD_LABEL, rng.choice(system_prompts) + rng.randbytes(FIRST_TURN_BYTES))
        for attempt in timed.running:
            if attempt.first_token_at is None and attempt.reservation.prefill_end <= timed.now:
                timed.scheduler.record_first_token(attempt, timed.now)
        decoding = [attempt for attempt in timed.running if attempt.first_token_at is not None]
        if not decoding:
            continue
        timed.running.remove(attempt := rng.choice(decoding))
        timed.finish_attempt(FINISH_LABEL, attempt)
        if rng.random() < 0.5 and (blocks := attempt.request.prompt.blocks):
            timed.add_request(FOLLOW_UP_LABEL, blocks.text + rng.randbytes(TURN_BYTES))
    print_heading(
        f"{replicas} replicas, {timed.scheduler.queue_length} requests held, 48 KB prompts", "Mean, µs", "p99"
    )
    for label in COLD_LABEL, FINISH_LABEL, FOLLOW_UP_LABEL, POLL_LABEL:
        steady_us = timed.times_us[label][-rounds // 4 :]
        if len(steady_us) > 1:  # A short run may have too few polls for a quantile.
            print_row(label, f"{fmean(steady_us):.0f}", f"{quantiles(steady_us, n=100)[-1]:.0f}")


if __name__ == "__main__":
    typer.run(main)
