"""Runs the engine model in real time on the asyncio event loop.

Steps run back to back on the engine's own timeline, and a timer only advances that timeline to the current
time. A late timer therefore delays the delivery of a token but never reduces the engine's throughput.
"""

import asyncio
import time
from typing import TYPE_CHECKING

from prefix_router.mock_engine.generation import Choice, Generation
from prefix_router.protocol.engine_metrics import EngineMetrics
from prefix_router.simulation.engine import Engine, Sequence, Step
from prefix_router.simulation.profile import EngineProfile

if TYPE_CHECKING:
    from prefix_router.mock_engine.event_publisher import KvEventPublisher

TIMER_RESOLUTION_S = 0.001


class AsyncEngine:
    def __init__(self, profile: EngineProfile, publisher: KvEventPublisher | None = None) -> None:
        self._engine = Engine(profile, publisher.collector if publisher else None)
        self._publisher = publisher
        self.max_tokens = self._engine.max_tokens
        self._active: dict[Sequence, tuple[Generation, Choice]] = {}
        self._current_step: Step | None = None  # Already applied to the engine, but not yet published.
        self._step_ends_at = 0.0
        self._timer: asyncio.TimerHandle | None = None
        # At speed 1 each token is one stream event. A faster engine batches several tokens per event.
        self._flush_interval_s = min(0.004 * profile.speed, 0.02)
        self._next_flush_at = 0.0

    @property
    def in_flight(self) -> int:
        return len(self._active)

    def get_metrics(self) -> EngineMetrics:
        return self._engine.get_metrics()

    def add_generation(self, generation: Generation) -> None:
        now = time.monotonic()
        self._advance_to(now)
        if self._current_step is None:
            self._step_ends_at = now
        for choice in generation.choices:
            self._engine.add_sequence(choice.sequence)
            self._active[choice.sequence] = generation, choice
        self._advance_and_reschedule()

    def abort_generation(self, generation: Generation) -> None:
        """A no-op if `generation` has finished."""
        if generation.is_finished:
            return
        generation.is_aborted = True
        generation.update_event.set()
        for choice in generation.choices:
            self._engine.abort_sequence(choice.sequence)
            self._active.pop(choice.sequence, None)
        self._advance_and_reschedule()

    def _advance_and_reschedule(self) -> None:
        now = time.monotonic()
        self._advance_to(now)
        if now >= self._next_flush_at:
            self._next_flush_at = now + self._flush_interval_s
            self._flush_streams()
        if self._timer:
            self._timer.cancel()
        if self._current_step:
            delay_s = max(self._get_next_output_time(self._current_step) - now, TIMER_RESOLUTION_S)
            self._timer = asyncio.get_running_loop().call_later(delay_s, self._advance_and_reschedule)

    def _advance_to(self, now: float) -> None:
        engine = self._engine
        while self._step_ends_at <= now:
            if self._current_step:
                self._publish_step(self._current_step)
                self._current_step = None
            if not engine.has_unfinished_sequences:
                return
            step_count = engine.count_skippable_steps_within(now - self._step_ends_at)
            self._step_ends_at += engine.estimate_fast_forward_s(step_count)
            engine.fast_forward(step_count)
            self._current_step = engine.step()
            self._step_ends_at += self._current_step.duration_s

    def _get_next_output_time(self, step: Step) -> float:
        if step.started or step.finished:
            return self._step_ends_at
        skippable_s = self._engine.estimate_fast_forward_s(self._engine.count_skippable_steps())
        return max(self._step_ends_at, min(self._step_ends_at + skippable_s, self._next_flush_at))

    def _publish_step(self, step: Step) -> None:
        if self._publisher:
            self._publisher.publish_batch()
        for sequence in step.started:
            self._publish_tokens(sequence, 1)
        for sequence in step.finished:
            self._publish_tokens(sequence, sequence.output_tokens)
            self._active.pop(sequence, None)

    def _flush_streams(self) -> None:
        for sequence, (generation, choice) in self._active.items():
            if generation.is_streaming and choice.published_tokens:
                # The engine's count includes the token of the step in progress.
                self._publish_tokens(sequence, self._engine.count_generated_tokens(sequence) - 1)

    def _publish_tokens(self, sequence: Sequence, token_count: int) -> None:
        if sequence not in self._active:  # Aborted during the step.
            return
        generation, choice = self._active[sequence]
        if token_count > choice.published_tokens:
            choice.published_tokens = token_count
            generation.update_event.set()
