"""Detects requests that reach a replica without passing through any router.

The engine's prompt token counter is compared with what the routers sent. Without usage that comparison is
unreliable: one image can be thousands of tokens. So an excess counts only in scrape intervals where

- no router had a request in flight, or all requests ended and reported their usage; or
- the engine had more sequences than the routers had requests.

The result is a lower bound. An interval is evaluated one scrape late, together with both of its neighbours,
because a scrape can overtake a response or another router's message.
"""

from dataclasses import dataclass
from math import exp, inf

from prefix_router.protocol.api import Usage
from prefix_router.protocol.engine_metrics import EngineMetrics

DECAY_TIME_S = 45.0
MIN_BYPASS_SHARE = 0.1
MIN_BYPASS_TOKENS = 20_000  # Well above the total of the routers' own probes.
MAX_INTERVAL_TOKENS = 2_000_000  # Bounds the time for which one wrong counter value sets is_bypassed.
CLEAR_FACTOR = 0.5  # Hysteresis: is_bypassed clears below this fraction of either threshold.
PROBE_SEQUENCES = 1  # The router's own probe may run beside its requests.
PARALLEL_SAMPLING_TIMEOUT_S = 300.0


@dataclass(slots=True)
class ScrapeInterval:
    """Activity on one replica between two scrapes."""

    peak_requests: int = 0  # In flight from all routers.
    usage_tokens: int = 0  # Prompt tokens of the requests that ended with usage.
    estimated_bytes: int = 0  # Prompt bytes of the requests that ended without it, and of other routers'.
    has_unknown_prompt_size: bool = False  # Some request had no prompt text to estimate from.
    has_unknown_usage: bool = False  # Some request was another router's, or in flight at the closing scrape.
    engine_tokens: int = 0
    engine_sequences: int = 0


class BypassDetector:
    def __init__(self) -> None:
        self.share = 0.0  # A lower bound on the share of recent prompt tokens that no router sent.
        self.is_bypassed = False
        self.unindexed_requests = 0  # In flight from this router, and not in the cache index.
        self._background_sequences = 0  # Of accepted jobs that the engine may still be running.
        self._open = ScrapeInterval()
        self._closed = ScrapeInterval(), ScrapeInterval()
        self._decayed_at = -inf
        self._suspended_until = -inf
        # Exponentially decaying sums of prompt tokens.
        self._engine_tokens = self._routed_tokens = self._confirmed_excess = self._bypass_tokens = 0.0

    def record_concurrency(self, request_count: int) -> None:
        if request_count > self._open.peak_requests:
            self._open.peak_requests = request_count

    def record_finished_request(self, size: int | None, usage: Usage | None) -> None:
        """`size` is None for a request with no prompt text."""
        if usage:
            self._open.usage_tokens += usage.prompt_tokens
        else:
            self._open.estimated_bytes += size or 0
        if size is None:
            self._open.has_unknown_prompt_size = True

    def record_background_job(self, sequence_count: int) -> None:
        self._background_sequences += sequence_count

    def record_remote_request(self, size: int) -> None:
        self._open.estimated_bytes += size
        self.record_concurrency(1)

    def record_remote_load(self, in_flight: int, has_unknown_prompt_size: bool) -> None:
        self._open.has_unknown_usage |= in_flight > 0
        self._open.has_unknown_prompt_size |= has_unknown_prompt_size

    def record_metrics(
        self, previous: EngineMetrics, metrics: EngineMetrics, in_flight: int, now: float
    ) -> None:
        interval = self._open
        interval.has_unknown_usage |= in_flight > 0
        interval.has_unknown_prompt_size |= self.unindexed_requests > 0
        interval.engine_sequences = (metrics.running or 0) + (metrics.waiting or 0)
        self._background_sequences = min(
            self._background_sequences, max(0, interval.engine_sequences - in_flight)
        )
        if metrics.prompt_tokens is not None and previous.prompt_tokens is not None:
            interval.engine_tokens = max(0, metrics.prompt_tokens - previous.prompt_tokens)
        if previous.finished_requests is not None and _count_forks(metrics) > _count_forks(previous):
            # A request with n > 1 counts as n prompts and n sequences, exactly like bypassing requests.
            self._suspended_until = now + PARALLEL_SAMPLING_TIMEOUT_S
            self._confirmed_excess = 0.0

    def close_interval(self, in_flight_bytes: int, bytes_per_token: float, now: float) -> bool:
        """Updates `share` and `is_bypassed`. Returns whether the interval seems to have bypass traffic."""
        window = _, middle, latest = (*self._closed, self._open)
        self._open, self._closed = ScrapeInterval(), (middle, latest)
        self._apply_decay(now)
        middle.engine_tokens = min(middle.engine_tokens, MAX_INTERVAL_TOKENS)
        routed_tokens = middle.usage_tokens + middle.estimated_bytes / bytes_per_token
        excess = 0.0
        if now < self._suspended_until or any(interval.has_unknown_prompt_size for interval in window):
            routed_tokens = max(routed_tokens, middle.engine_tokens)
        elif _is_exact(window) or _has_extra_sequences(middle, window):
            excess = middle.engine_tokens - routed_tokens
        self._engine_tokens += middle.engine_tokens
        self._routed_tokens += routed_tokens
        self._confirmed_excess += excess

        pending_tokens = latest.usage_tokens + (latest.estimated_bytes + in_flight_bytes) / bytes_per_token
        total_excess = self._engine_tokens - self._routed_tokens - pending_tokens
        self._bypass_tokens = max(0.0, min(self._confirmed_excess, total_excess))
        self._update_result()
        if not (middle.peak_requests or latest.peak_requests):
            return latest.engine_tokens > 0 or latest.engine_sequences > 0
        return _has_extra_sequences(latest, (middle, latest))

    def count_unrouted_sequences(self) -> int:
        """A lower bound, at the last scrape, on the engine's sequences that belong to no router's request."""
        excess = self._closed[1].engine_sequences - max(i.peak_requests for i in self._closed)
        return max(self._background_sequences, excess)

    def decay_sums(self, now: float) -> None:
        """For a failed scrape: the result decays, and the interval stays open."""
        self._apply_decay(now)
        self._update_result()

    def _apply_decay(self, now: float) -> None:
        decay, self._decayed_at = exp((self._decayed_at - now) / DECAY_TIME_S), now
        self._engine_tokens *= decay
        self._routed_tokens *= decay
        self._confirmed_excess *= decay
        self._bypass_tokens *= decay

    def _update_result(self) -> None:
        self.share = self._bypass_tokens / max(self._engine_tokens, MIN_BYPASS_TOKENS)
        factor = CLEAR_FACTOR if self.is_bypassed else 1.0
        self.is_bypassed = (
            self.share >= factor * MIN_BYPASS_SHARE and self._bypass_tokens >= factor * MIN_BYPASS_TOKENS
        )


def _count_forks(metrics: EngineMetrics) -> int:
    """The sequences that requests with n > 1 have added."""
    return (metrics.finished_sequences or 0) - (metrics.finished_requests or 0)


def _is_exact(window: tuple[ScrapeInterval, ...]) -> bool:
    return not any(interval.estimated_bytes or interval.has_unknown_usage for interval in window)


def _has_extra_sequences(interval: ScrapeInterval, window: tuple[ScrapeInterval, ...]) -> bool:
    return interval.engine_sequences > max(other.peak_requests for other in window) + PROBE_SEQUENCES
