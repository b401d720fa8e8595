"""Replays a workload over HTTP on a paced clock, and records the timings of each request."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import cycle
from typing import Protocol

import aiohttp

from loadtests.support.goodput.paced_clock import PacedClock
from prefix_router.simulation.runner import RETRY_AFTER_S
from prefix_router.simulation.scoring import RequestResult
from prefix_router.simulation.workload import MAX_DURATION_FACTOR, Workload, WorkloadRequest


class Replicas(Protocol):
    @property
    def urls(self) -> Sequence[str]: ...

    def build_request_body(self, workload: Workload, request: WorkloadRequest) -> bytes: ...

    def parse_cached_tokens(self, request: WorkloadRequest, response_body: bytes) -> int | None:
        """Return the cached prompt tokens, or None if the response is incomplete."""

    def parse_first_token_time(self, response_body: bytes) -> float | None:
        """Return when the replica sent the first token, on the client's clock, or None if that is unknown."""


class WorkloadClient:
    def __init__(
        self,
        workload: Workload,
        clock: PacedClock,
        session: aiohttp.ClientSession,
        router_urls: Sequence[str],
        replicas: Replicas,
        send_session_id: bool,
    ) -> None:
        self._workload, self._clock = workload, clock
        self._session, self._send_session_id = session, send_session_id
        self._router_urls, self._replicas = cycle(router_urls), replicas
        self._started_at = 0.0
        self._in_flight_count = 0  # Counts only requests sent within the workload's duration.
        self.records: list[RequestResult] = []
        self.forwarding_delays_s: list[float] = []  # Of each first token, from the replica to this client.

    async def replay_workload(self) -> None:
        users = [
            (first_request, user)
            for user in self._workload.create_users()
            if (first_request := next(user, None))
        ]
        users.sort(key=lambda pair: pair[0].pause_s)
        self._started_at = self._clock.get_time()
        async with asyncio.TaskGroup() as group:
            tasks: list[asyncio.Task[None]] = []

            async def start_users() -> None:
                for first_request, user in users:
                    await self._clock.sleep_until(self._started_at + first_request.pause_s)
                    tasks.append(group.create_task(self._run_user(first_request, user)))

            tasks.append(group.create_task(start_users()))
            await self._clock.sleep_until(self._started_at + self._workload.duration_s)
            while self._in_flight_count:
                await self._clock.sleep_until(self._clock.get_time() + 1)
            for task in tasks:
                task.cancel()

    def _get_elapsed_s(self) -> float:
        return self._clock.get_time() - self._started_at

    async def _run_user(
        self, first_request: WorkloadRequest, later_requests: Iterator[WorkloadRequest]
    ) -> None:
        is_served = await self._send_request(first_request)
        for request in later_requests:
            send_at_s = self._get_elapsed_s() + request.pause_s + (0 if is_served else RETRY_AFTER_S)
            if send_at_s >= self._workload.duration_s * MAX_DURATION_FACTOR:
                return
            await self._clock.sleep_until(self._started_at + send_at_s)
            is_served = await self._send_request(request)

    async def _send_request(self, request: WorkloadRequest) -> bool:
        """Return whether the request completed."""
        body = self._replicas.build_request_body(self._workload, request)
        headers = {"Content-Type": "application/json"}
        if self._send_session_id:
            headers["X-Session-ID"] = str(request.session_id)
        record = RequestResult(request, self._get_elapsed_s())
        self.records.append(record)
        url = f"{next(self._router_urls)}/v1/chat/completions"
        is_scored = record.sent_s < self._workload.duration_s
        self._in_flight_count += is_scored
        with suppress(aiohttp.ClientError, TimeoutError):  # The request counts in `Score.failed_count`.
            async with self._session.post(url, data=body, headers=headers) as response:
                await self._read_response(response, record)
        self._in_flight_count -= is_scored
        return record.end_to_end_s is not None

    async def _read_response(self, response: aiohttp.ClientResponse, record: RequestResult) -> None:
        record.queued_s = float(response.headers.get("X-Router-Held-Ms", 0)) / 1000 * self._clock.speed
        response_body = bytearray()
        async for data in response.content.iter_any():
            response_body += data
            if record.ttft_s is None and b'"choices"' in response_body:
                record.ttft_s = self._get_elapsed_s() - record.sent_s
                if (sent_at := self._replicas.parse_first_token_time(bytes(response_body))) is not None:
                    self.forwarding_delays_s.append(self._clock.get_time() - sent_at)
        cached_tokens = self._replicas.parse_cached_tokens(record.request, bytes(response_body))
        if response.status == 200 and cached_tokens is not None:
            record.end_to_end_s, record.cached_tokens = self._get_elapsed_s() - record.sent_s, cached_tokens
