"""Weighted sampling with a bounded rate."""

from math import exp
from random import Random


class AdaptiveSampler:
    """Samples every event in a burst of up to `burst`, and about `rate_per_s` under sustained load."""

    def __init__(self, burst: int, rate_per_s: float) -> None:
        self._burst = burst
        self._time_constant_s = burst / rate_per_s
        self._decayed_count = self._sampled_at = 0.0  # Of all events, as of the last sample.
        self._stride = self._countdown = 1
        self._random = Random(0)

    def sample_event(self, now: float) -> int:
        """Returns the event's weight: the number of events that it represents, or 0 if it is skipped."""
        self._countdown -= 1
        if self._countdown and now < self._sampled_at + self._time_constant_s:
            return 0
        weight = self._stride - self._countdown
        decay = exp((self._sampled_at - now) / self._time_constant_s)
        self._decayed_count = (self._decayed_count + weight) * decay
        self._sampled_at = now
        # A random stride avoids aliasing with periodic traffic.
        max_skipped = 2 * max(0.0, self._decayed_count / self._burst - 1)
        self._stride = self._countdown = 1 + round(max_skipped * self._random.random())
        return weight
