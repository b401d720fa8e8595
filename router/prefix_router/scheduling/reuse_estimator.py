"""Estimates how likely an idle conversation is to return, from the turns that the routers have seen."""

from math import exp

LEARNING_RATE = 0.01


class ReuseEstimator:
    def __init__(self) -> None:
        self.return_share = 0.0  # Of prompts, the share that continue an earlier one.
        self.idle_s = 1.0  # The mean time from a response to the next turn.
        self._prompt_count = self._return_count = 0

    def record_prompt(self, idle_s: float | None) -> None:
        """`idle_s` is the time since its previous turn, or None if it has none."""
        self._prompt_count += 1
        rate = max(LEARNING_RATE, 1 / (self._prompt_count + 1))
        self.return_share += rate * ((idle_s is not None) - self.return_share)
        if idle_s is not None:
            self._return_count += 1
            self.idle_s += max(LEARNING_RATE, 1 / self._return_count) * (max(1e-3, idle_s) - self.idle_s)

    def estimate_return_probability(self, age_s: float) -> float:
        """For a conversation that has been idle for `age_s`."""
        pending_share = self.return_share * exp(-max(0.0, age_s) / self.idle_s)
        return pending_share / (pending_share + 1 - self.return_share + 1e-9)
