"""A virtual clock, and the driver that steps an `Engine` on it."""

from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count

from prefix_router.protocol.engine_metrics import EngineMetrics
from prefix_router.simulation.engine import Engine, Sequence, Step


class VirtualClock:
    """Runs callbacks in time order. Callbacks with equal times run in the order they were scheduled."""

    def __init__(self) -> None:
        self.now = 0.0
        self._event_heap: list[tuple[float, int, Callable[[], None]]] = []
        self._event_ids = count()

    @property
    def next_event_at(self) -> float | None:
        return self._event_heap[0][0] if self._event_heap else None

    def call_at(self, when: float, callback: Callable[[], None]) -> None:
        heappush(self._event_heap, (max(when, self.now), next(self._event_ids), callback))

    def run_next(self) -> None:
        self.now, _, callback = heappop(self._event_heap)
        callback()

    def run_until(self, when: float) -> None:
        while self._event_heap and self._event_heap[0][0] <= when:
            self.run_next()
        self.now = when


class Timer:
    """A one-shot timer. Setting a new deadline cancels the pending one."""

    def __init__(self, clock: VirtualClock, callback: Callable[[], None]) -> None:
        self._clock = clock
        self._callback = callback
        self._deadline: float | None = None

    def set_deadline(self, deadline: float) -> None:
        if deadline != self._deadline:
            self._deadline = deadline
            self._clock.call_at(deadline, lambda: self._fire(deadline))

    def _fire(self, deadline: float) -> None:
        if deadline == self._deadline:
            self._deadline = None
            self._callback()


class ClockedEngine:
    """Steps `engine` while it has sequences, and calls `on_step` at the end time of each step.

    A run of skippable steps takes one clock event and is not passed to `on_step`.
    """

    def __init__(self, engine: Engine, clock: VirtualClock, on_step: Callable[[Step], None]) -> None:
        self.engine = engine
        self._clock = clock
        self._on_step = on_step
        self._timer = Timer(clock, self._advance_engine)
        self._current_step: Step | None = None
        self._metrics_before_step = engine.get_metrics()
        # Skippable steps that are scheduled on the clock but not yet applied to the engine.
        self._pending_step_count = 0
        self._pending_since = 0.0

    def add_sequence(self, sequence: Sequence) -> None:
        was_idle = not self.engine.has_unfinished_sequences and self._current_step is None
        self._apply_elapsed_steps()
        self.engine.add_sequence(sequence)
        if was_idle:
            self._timer.set_deadline(self._clock.now)
        elif self._pending_step_count > 1:
            self._schedule_fast_forward(1)

    def get_metrics(self) -> EngineMetrics:
        """Returns the engine's metrics. As in vLLM, they exclude the step in progress."""
        if self._current_step is not None:
            return self._metrics_before_step
        self._apply_elapsed_steps()
        return self.engine.get_metrics()

    def _apply_elapsed_steps(self) -> None:
        if self._pending_step_count:
            elapsed_s = max(0.0, self._clock.now - self._pending_since)
            step_count = min(
                self.engine.count_skippable_steps_within(elapsed_s), self._pending_step_count - 1
            )
            self._pending_since += self.engine.estimate_fast_forward_s(step_count)
            self._pending_step_count -= step_count
            self.engine.fast_forward(step_count)

    def _schedule_fast_forward(self, step_count: int) -> None:
        self._pending_step_count = step_count
        self._timer.set_deadline(self._pending_since + self.engine.estimate_fast_forward_s(step_count))

    def _advance_engine(self) -> None:
        engine = self.engine
        if self._current_step is not None:
            self._on_step(self._current_step)
        engine.fast_forward(self._pending_step_count)
        self._current_step, self._pending_step_count = None, 0
        if step_count := engine.count_skippable_steps():
            self._pending_since = self._clock.now
            self._schedule_fast_forward(step_count)
        elif engine.has_unfinished_sequences:
            self._metrics_before_step = engine.get_metrics()
            self._current_step = engine.step()
            self._timer.set_deadline(self._clock.now + self._current_step.duration_s)
