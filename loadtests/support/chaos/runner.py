"""Sends requests and verifies each response while faults are injected concurrently."""

import asyncio
import itertools
import json
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from random import Random

import aiohttp

from loadtests.support.chaos.cluster import REDIS_FAULTS, REPLICA_FAULTS, ROUTER_FAULTS, ChaosCluster, Service
from loadtests.support.chaos.echo_replica import MODEL, build_response_chunks
from prefix_router.simulation.synthetic_text import generate_prose

CLIENT_COUNT = 32
# A request releases its client slot after STALL_TIMEOUT_S, so a frozen process does not block all traffic.
STALL_TIMEOUT_S = 0.5
MAX_IN_FLIGHT = 500  # Includes stalled requests.
REQUEST_TIMEOUT_S = 90.0
DISCONNECT_PROBABILITY = 0.05
CONVERSATION_COUNT, TURNS_PER_CONVERSATION = 300, 8
MAX_VIOLATIONS_PER_OUTCOME = 10

type FaultInjector = Callable[[str, Random, float], Awaitable[None]]


class RequestOutcome(StrEnum):
    CORRECT = "right"
    INCORRECT = "WRONG"
    DISCONNECTED = "left early"
    EXPECTED_FAILURE = "failed in flight on a killed or frozen process"
    UNEXPECTED_FAILURE = "FAILED"


@dataclass
class ChaosResult:
    request_counts: Counter[RequestOutcome] = field(default_factory=Counter)
    fault_counts: Counter[str] = field(default_factory=Counter)
    violations: list[str] = field(default_factory=list)
    # The long-lived router's resident memory after each tenth of the requests.
    memory_samples_mb: list[float] = field(default_factory=list)
    # The long-lived router's open file descriptors while idle, before and after the run.
    open_file_counts: list[int] = field(default_factory=list)


class ChaosRun:
    def __init__(
        self, cluster: ChaosCluster, seed: int, min_request_count: int, max_fault_duration_s: float
    ) -> None:
        self.result = ChaosResult()
        self._cluster, self._seed, self._min_request_count = cluster, seed, min_request_count
        self._max_fault_duration_s = max_fault_duration_s
        # Targets that have not yet had every kind of fault. Traffic continues until this is empty.
        self._pending_targets: set[str] = set()
        self._is_finished = False

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for target, inject_fault, kinds in (
                ("replica", self._cluster.inject_replica_fault, REPLICA_FAULTS),
                ("router", self._cluster.inject_router_fault, ROUTER_FAULTS),
                ("Redis", self._cluster.inject_redis_fault, REDIS_FAULTS),
            ):
                self._pending_targets.add(target)
                tasks.create_task(self._inject_faults(target, inject_fault, kinds))
            await self._send_traffic()

    async def _inject_faults(self, target: str, inject_fault: FaultInjector, kinds: Sequence[str]) -> None:
        rng = Random(f"{self._seed} {target}")
        while not self._is_finished:
            for kind in rng.sample(kinds, len(kinds)):
                await asyncio.sleep(rng.uniform(0.1, 0.5) * self._max_fault_duration_s)
                if self._is_finished:
                    return
                await inject_fault(kind, rng, rng.uniform(0.1, 1) * self._max_fault_duration_s)
                self.result.fault_counts[f"{target} {kind}"] += 1
            self._pending_targets.discard(target)

    async def _send_traffic(self) -> None:
        rng = Random(self._seed)
        client_slots, in_flight_slots = asyncio.Semaphore(CLIENT_COUNT), asyncio.Semaphore(MAX_IN_FLIGHT)
        router_process = self._cluster.get_long_lived_router_process()
        requests_per_sample = max(1, self._min_request_count // 10)

        async def run_client(router: Service, body: bytes, disconnect_after_s: float | None) -> None:
            async with asyncio.TaskGroup() as tasks:
                request = tasks.create_task(self._send_request(session, router, body, disconnect_after_s))
                await asyncio.wait([request], timeout=STALL_TIMEOUT_S)
                client_slots.release()
            in_flight_slots.release()

        timeout = aiohttp.ClientTimeout(total=REQUEST_TIMEOUT_S)
        async with (
            aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=timeout) as session,
            asyncio.TaskGroup() as clients,
        ):
            for index, body in enumerate(_generate_request_bodies(rng)):
                if index >= self._min_request_count and not self._pending_targets:
                    break
                await in_flight_slots.acquire()
                await client_slots.acquire()
                routers = [router for router in self._cluster.routers if router.is_running]
                disconnect_after_s = rng.uniform(0, 0.03) if rng.random() < DISCONNECT_PROBABILITY else None
                clients.create_task(run_client(routers[index % len(routers)], body, disconnect_after_s))
                if (index + 1) % requests_per_sample == 0 and index < self._min_request_count:
                    self.result.memory_samples_mb.append(router_process.memory_info().rss / 1e6)
            self._is_finished = True

    async def _send_request(
        self, session: aiohttp.ClientSession, router: Service, body: bytes, disconnect_after_s: float | None
    ) -> None:
        started_at, replica_name = time.monotonic(), ""
        headers = {"Content-Type": "application/json"}
        disconnect_timeout = asyncio.timeout(disconnect_after_s)
        try:
            async with (
                disconnect_timeout,
                session.post(f"{router.url}/v1/chat/completions", data=body, headers=headers) as response,
            ):
                replica_name = response.headers.get("X-Router-Replica", "")
                content = await response.read()
            failure = "" if response.status == 200 else f"{response.status} {content[:200]!r}"
        except (aiohttp.ClientError, OSError) as error:
            failure = repr(error)
        if disconnect_timeout.expired():
            outcome = RequestOutcome.DISCONNECTED
        elif not failure:
            is_correct = content == b"".join(build_response_chunks(body))
            outcome = RequestOutcome.CORRECT if is_correct else RequestOutcome.INCORRECT
        elif any(
            outage.service_name in (router.name, replica_name) and started_at <= outage.ended_at
            for outage in self._cluster.outages
        ):
            outcome = RequestOutcome.EXPECTED_FAILURE
        else:
            outcome = RequestOutcome.UNEXPECTED_FAILURE
        self.result.request_counts[outcome] += 1
        is_violation = outcome in (RequestOutcome.INCORRECT, RequestOutcome.UNEXPECTED_FAILURE)
        if is_violation and self.result.request_counts[outcome] <= MAX_VIOLATIONS_PER_OUTCOME:
            self.result.violations.append(
                f"{outcome} by {router.name}, {replica_name}: {failure or content!r}"
            )


def _generate_request_bodies(rng: Random) -> Iterator[bytes]:
    """Yield unique bodies for the turns of conversations that share five system prompts.

    The prompts repeat, so the router's caches fill early and any later memory growth is a leak.
    """
    histories: list[list[dict[str, str]]] = [[] for _ in range(CONVERSATION_COUNT)]
    for request_index in itertools.count():
        index = rng.randrange(CONVERSATION_COUNT)
        history = histories[index]
        if not 0 < len(history) <= TURNS_PER_CONVERSATION:
            history[:] = [{"role": "system", "content": f"Rule {index % 5}. " * 100}]
        history.append({"role": "user", "content": generate_prose(f"{index}.{len(history)}", 200)})
        request = {"model": MODEL, "messages": history, "seed": request_index, "stream": rng.random() < 0.5}
        yield json.dumps(request | ({"session_id": f"s{index}"} if index % 2 else {})).encode()
