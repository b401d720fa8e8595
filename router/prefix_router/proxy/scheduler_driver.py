"""Drives the synchronous Scheduler from the event loop: its clock, its timer, and the tasks that wait."""

import asyncio
from time import monotonic

from prefix_router.protocol.api import Usage
from prefix_router.scheduling.attempt import Attempt, Outcome
from prefix_router.scheduling.errors import SchedulingError
from prefix_router.scheduling.events import EventBus, ScheduleRequested
from prefix_router.scheduling.request import Request
from prefix_router.scheduling.scheduler import Scheduler

TIMER_RESOLUTION_S = 0.001  # uvloop's timers count whole milliseconds, and must not fire early.


class _Waiter(asyncio.Event):
    """Unlike a future, it can take a result between its task's cancellation and that task's resumption."""

    result: Attempt | SchedulingError | None = None


class SchedulerDriver:
    def __init__(self, scheduler: Scheduler, events: EventBus) -> None:
        self._scheduler = scheduler
        self._waiters: dict[Request, _Waiter] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at: float | None = None
        events.subscribe(ScheduleRequested, lambda event: self._schedule())

    def add_request(self, request: Request, previous: Attempt | None) -> Attempt | None:
        """If it returns None, the caller must await `wait_for_attempt` before it yields."""
        return self._scheduler.add_request(request, monotonic(), previous)

    async def wait_for_attempt(self, request: Request) -> Attempt:
        waiter = self._waiters[request] = _Waiter()
        self._schedule()
        try:
            await waiter.wait()
        except asyncio.CancelledError:
            if isinstance(waiter.result, Attempt):
                self.finish_attempt(waiter.result, Outcome.CANCELLED)
            elif self._waiters.pop(request, None):
                self._scheduler.abort_request(request)
            raise
        if isinstance(waiter.result, Attempt):
            return waiter.result
        assert waiter.result
        raise waiter.result

    def record_first_token(self, attempt: Attempt) -> None:
        self._scheduler.record_first_token(attempt, monotonic())
        if self._waiters:
            self._schedule()

    def finish_attempt(
        self,
        attempt: Attempt,
        outcome: Outcome,
        usage: Usage | None = None,
        response_bytes: int = 0,
        output_tokens: float = 0.0,
    ) -> None:
        self._scheduler.finish_attempt(attempt, outcome, monotonic(), usage, response_bytes, output_tokens)
        if self._waiters:
            self._schedule()

    def _schedule(self) -> None:
        output = self._scheduler.schedule(monotonic())
        for attempt in output.attempts:
            self._wake_waiter(attempt.request, attempt)
        for request, error in output.rejections:
            self._wake_waiter(request, error)
        if output.next_schedule_at is not None and output.next_schedule_at != self._timer_at:
            self._set_timer(output.next_schedule_at)

    def _wake_waiter(self, request: Request, result: Attempt | SchedulingError) -> None:
        waiter = self._waiters.pop(request)
        waiter.result = result
        waiter.set()

    def _set_timer(self, when: float) -> None:
        if self._timer:
            self._timer.cancel()
        delay_s = when - monotonic() + TIMER_RESOLUTION_S
        self._timer, self._timer_at = asyncio.get_running_loop().call_later(delay_s, self._on_timer), when

    def _on_timer(self) -> None:
        self._timer = self._timer_at = None
        self._schedule()
