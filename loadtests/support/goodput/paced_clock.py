"""A simulation clock that is paced by the wall clock."""

import asyncio
import time

from prefix_router.simulation.clock import VirtualClock


class PacedClock(VirtualClock):
    """Virtual time that advances `speed` times faster than wall time."""

    def __init__(self, speed: float) -> None:
        super().__init__()
        self.speed = speed
        self.lags_s: list[float] = []  # The lateness of each timer, in virtual time.
        self._started_at = time.monotonic()
        self._timer: asyncio.TimerHandle | None = None

    def get_time(self) -> float:
        return (time.monotonic() - self._started_at) * self.speed

    def run_due_events(self) -> None:
        """Run the due events and reset the timer. Call it both before and after accessing an engine."""
        now, due_at = self.get_time(), self.next_event_at
        if due_at is not None and due_at <= now:
            self.lags_s.append(now - due_at)
        self.run_until(now)
        if self._timer:
            self._timer.cancel()
        if (due_at := self.next_event_at) is not None:
            delay_s = max((due_at - now) / self.speed, 0.001)  # The event loop's resolution is 1 ms.
            self._timer = asyncio.get_running_loop().call_later(delay_s, self.run_due_events)

    async def sleep_until(self, deadline: float) -> None:
        expired = asyncio.Event()
        self.call_at(deadline, expired.set)
        self.run_due_events()
        await expired.wait()
