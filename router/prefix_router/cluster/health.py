"""The state machine that decides whether a replica gets new requests. It does no I/O.

Failed or slow client requests only trigger a health probe, since a bad prompt or a long prefill looks the
same as a faulty replica. The probe, a one-token request from the router, decides. If the replica declines
probes, client requests decide instead, and a single trial request restores it, as in a circuit breaker.

A replica that rejects requests has none in flight, so it looks like the best target for the next one. After
MAX_CONSECUTIVE_FAILURES it is ejected for EJECTION_S. An ejection does not change its state, which stays UP.

Time advances only through `advance_time`, so a pause of the router itself is never attributed to a replica.
"""

from enum import Enum, StrEnum, auto

from prefix_router.cluster.events import HealthChanged
from prefix_router.scheduling.events import EventBus

MAX_CONSECUTIVE_FAILURES = 3
EJECTION_S = 1.0
STALL_TIMEOUT_S = 10.0  # With outstanding requests and no sign of progress.
MAX_STALL_TIMEOUT_S = 60.0
LONGEST_STALL_HALF_LIFE_S = 600.0
PROBE_INTERVAL_S = 1.0
TRIAL_INTERVAL_S = 5.0
INITIAL_BACKOFF_S = 2.0
MAX_BACKOFF_S = 16.0
FLAP_WINDOW_S = 30.0  # A replica that leaves UP sooner than this is flapping.


class State(StrEnum):
    """The values appear in the log, /status and the metrics."""

    STARTING = "starting"
    UP = "up"
    DOWN = "down"
    HUNG = "hung"
    FAILING = "failing"
    BACKOFF = "resting"  # It has recovered, but it was flapping.
    HALF_OPEN = "trial"  # It accepts one trial request.
    TRIAL_IN_FLIGHT = "trying"


class Trigger(Enum):
    REACHABLE = auto()  # A poll got a response.
    UNREACHABLE = auto()  # A connection was refused, /health returned 5xx, or nothing responds.
    STALLED = auto()
    FAILED = auto()
    SUCCEEDED = auto()  # A client request or a health probe produced tokens.
    TRIAL_DUE = auto()
    TRIAL_SENT = auto()
    RESTARTED = auto()
    BACKOFF_EXPIRED = auto()


_RECOVERY_TRANSITIONS = {
    Trigger.UNREACHABLE: State.DOWN,
    Trigger.SUCCEEDED: State.BACKOFF,
    Trigger.RESTARTED: State.BACKOFF,
}
_FAULT_TRANSITIONS = {
    Trigger.UNREACHABLE: State.DOWN,
    Trigger.STALLED: State.HUNG,
    Trigger.FAILED: State.FAILING,
}
# A backoff of 0 s, which a replica gets unless it is flapping, leads directly to UP.
TRANSITIONS: dict[State, dict[Trigger, State]] = {
    State.STARTING: {Trigger.UNREACHABLE: State.DOWN, Trigger.REACHABLE: State.UP},
    State.UP: _FAULT_TRANSITIONS,
    State.DOWN: {Trigger.REACHABLE: State.BACKOFF},
    State.HUNG: {**_RECOVERY_TRANSITIONS, Trigger.TRIAL_DUE: State.HALF_OPEN},
    State.FAILING: {**_RECOVERY_TRANSITIONS, Trigger.TRIAL_DUE: State.HALF_OPEN},
    State.BACKOFF: {**_FAULT_TRANSITIONS, Trigger.BACKOFF_EXPIRED: State.UP},
    State.HALF_OPEN: {**_RECOVERY_TRANSITIONS, Trigger.TRIAL_SENT: State.TRIAL_IN_FLIGHT},
    State.TRIAL_IN_FLIGHT: {**_RECOVERY_TRANSITIONS, Trigger.TRIAL_DUE: State.HALF_OPEN},
}
_USABLE_WITHOUT_FALLBACK = (State.STARTING, State.FAILING, State.BACKOFF)
_AWAITING_SUCCESS = (State.HUNG, State.FAILING, State.TRIAL_IN_FLIGHT)


class ProbeResult(Enum):
    SUCCEEDED = auto()
    FAILED = auto()
    BUSY = auto()  # The replica's queue is full, or the probe timed out.
    DECLINED = auto()  # A 4xx, as from a replica whose API key the router lacks.


class Health:
    def __init__(self, replica_name: str, events: EventBus) -> None:
        self.state = State.STARTING
        self.cause = ""  # Why the state is not UP.
        self.has_fallback = False  # Set by the Cluster: another healthy replica serves this one's model.
        # Set by the proxy, and cleared at each tick. Headers do not count: a hung engine still sends them.
        self.has_new_output = False
        self.output_tick_count = 0  # The ticks in which a client received tokens or a complete response.
        self._replica_name = replica_name
        self._events = events
        self._time_in_state_s = 0.0
        self._backoff_s = 0.0  # How long it must stay in BACKOFF once it recovers.
        self._next_backoff_s = 0.0
        self._stall_s: float | None = None  # The time without progress. None if no output is outstanding.
        self._longest_stall_s = 0.0
        self._failure_count = 0
        self._failed_prompt_hashes: set[int] = set()
        self._time_since_probe_s = PROBE_INTERVAL_S
        self._is_declining_probes = False
        self._rejection_count = 0  # 503s, and failures of different prompts, since a client's last success.
        self._last_failed_prompt_hash: int | None = None
        self._remaining_ejection_s = 0.0

    @property
    def is_usable(self) -> bool:
        if self.state in _USABLE_WITHOUT_FALLBACK:
            # It may succeed, and its own errors are more informative than the router's 503.
            return not self.has_fallback
        return self.state in (State.UP, State.HALF_OPEN)

    @property
    def is_healthy(self) -> bool:
        """Whether it can be another replica's fallback."""
        return self.state is State.UP and not self._remaining_ejection_s

    @property
    def is_ejected(self) -> bool:
        return bool(self._remaining_ejection_s) and self.has_fallback

    @property
    def is_probe_due(self) -> bool:
        if self._time_since_probe_s < PROBE_INTERVAL_S:
            return False
        if self.state is State.UP:
            is_stalling = (self._stall_s or 0) >= STALL_TIMEOUT_S / 2
            return is_stalling or self._failure_count >= MAX_CONSECUTIVE_FAILURES
        return self.state in _AWAITING_SUCCESS

    def advance_time(self, elapsed_s: float, in_flight: int) -> None:
        self._time_in_state_s += elapsed_s
        self._time_since_probe_s += elapsed_s
        self._longest_stall_s *= 0.5 ** (elapsed_s / LONGEST_STALL_HALF_LIFE_S)
        if self._remaining_ejection_s:
            self._set_ejection(max(0, self._remaining_ejection_s - elapsed_s))
        if self.has_new_output:
            self.has_new_output = False
            self.output_tick_count += 1
            self.record_progress()
            if self.state is State.HUNG:
                self._apply_trigger(Trigger.SUCCEEDED)
        # A stall continues after its clients have disconnected.
        if in_flight or self._stall_s is not None:
            self._stall_s = (self._stall_s or 0) + elapsed_s
            if self._stall_s >= self._get_stall_timeout_s():
                self._apply_trigger(Trigger.STALLED, f"no progress on its requests for {self._stall_s:.0f} s")
        if self._time_in_state_s >= self._backoff_s:
            self._apply_trigger(Trigger.BACKOFF_EXPIRED)
        if self._is_declining_probes and self._time_in_state_s >= max(TRIAL_INTERVAL_S, self._backoff_s):
            self._apply_trigger(Trigger.TRIAL_DUE, self.cause)

    def mark_reachable(self) -> None:
        self._apply_trigger(Trigger.REACHABLE)

    def mark_down(self, cause: str) -> None:
        self._apply_trigger(Trigger.UNREACHABLE, cause)

    def record_restart(self) -> None:
        self._apply_trigger(Trigger.RESTARTED)

    def record_request(self) -> None:
        if self.state is State.HALF_OPEN:
            self._apply_trigger(Trigger.TRIAL_SENT, self.cause)

    def record_progress(self) -> None:
        self._longest_stall_s = max(self._longest_stall_s, self._stall_s or 0)
        self._stall_s = None

    def record_success(self) -> None:
        self.has_new_output = True
        if self._rejection_count:
            self._rejection_count, self._last_failed_prompt_hash = 0, None
            self._clear_failures()
            self._set_ejection(0)
        if self.state in _AWAITING_SUCCESS or self.state is State.HALF_OPEN:
            self.record_progress()
            self._apply_trigger(Trigger.SUCCEEDED)

    def record_busy_response(self) -> None:
        self._rejection_count += 1
        if self._rejection_count >= MAX_CONSECUTIVE_FAILURES:
            self._set_ejection(EJECTION_S)

    def record_failure(self, prompt_hash: int) -> None:
        self._failure_count += 1
        if len(self._failed_prompt_hashes) < MAX_CONSECUTIVE_FAILURES:
            self._failed_prompt_hashes.add(prompt_hash)
        if prompt_hash != self._last_failed_prompt_hash:
            self._last_failed_prompt_hash = prompt_hash
            self.record_busy_response()

    def record_probe_result(self, result: ProbeResult) -> None:
        self._time_since_probe_s = 0.0
        self._is_declining_probes = result is ProbeResult.DECLINED
        has_distinct_failures = len(self._failed_prompt_hashes) >= MAX_CONSECUTIVE_FAILURES
        if result is ProbeResult.SUCCEEDED:
            self.record_progress()
            self._clear_failures()
            self._apply_trigger(Trigger.SUCCEEDED)
        elif result is ProbeResult.FAILED or (self._is_declining_probes and has_distinct_failures):
            self._apply_trigger(Trigger.FAILED, "its requests fail")
        elif result is ProbeResult.BUSY and self.state is State.UP:
            self._clear_failures()

    def _get_stall_timeout_s(self) -> float:
        if not self.has_fallback:
            return MAX_STALL_TIMEOUT_S
        return min(MAX_STALL_TIMEOUT_S, max(STALL_TIMEOUT_S, 2 * self._longest_stall_s))

    def _set_ejection(self, remaining_s: float) -> None:
        has_changed = bool(remaining_s) != bool(self._remaining_ejection_s)
        self._remaining_ejection_s = remaining_s
        if has_changed:
            self._events.publish(HealthChanged(self._replica_name))

    def _clear_failures(self) -> None:
        self._failure_count = 0
        self._failed_prompt_hashes.clear()

    def _apply_trigger(self, trigger: Trigger, cause: str = "") -> None:
        state = TRANSITIONS[self.state].get(trigger)
        if state is None:
            return
        if self.state in (State.UP, State.BACKOFF) and state is not State.UP:
            is_flapping = self.state is State.BACKOFF or self._time_in_state_s < FLAP_WINDOW_S
            self._backoff_s = self._next_backoff_s if is_flapping else 0.0
            self._next_backoff_s = min(MAX_BACKOFF_S, 2 * self._backoff_s or INITIAL_BACKOFF_S)
        elif state is State.BACKOFF:
            self._stall_s = None
            self._clear_failures()
            if self._backoff_s:
                cause = f"flapping; back in {self._backoff_s:g} s"
            else:
                state, cause = State.UP, ""
        self.state, self.cause, self._time_in_state_s = state, cause, 0.0
        self._events.publish(HealthChanged(self._replica_name))
