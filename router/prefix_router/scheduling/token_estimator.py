"""Estimates a replica's bytes of prompt text per token, and the mean size of its outputs.

A response's usage gives both exactly. While responses carry none, the engine's token counters are compared
with the bytes that the routers sent.
"""

from dataclasses import dataclass
from math import exp, log

from prefix_router.protocol.api import MAX_REQUEST_TOKENS, Usage

WINDOW_REQUESTS = 200
DEFAULT_BYTES_PER_TOKEN = 4.0
MIN_BYTES_PER_TOKEN, MAX_BYTES_PER_TOKEN = 0.5, 16.0
MAX_MEAN_OUTPUT_TOKENS = 32_768


@dataclass(slots=True)
class CounterSample:
    """The requests sent between two scrapes."""

    request_count: int = 0
    size: int = 0
    log_decay: float | None = None  # The estimator's, when the sample was added to its sums.


class TokenEstimator:
    def __init__(self) -> None:
        self.bytes_per_token = DEFAULT_BYTES_PER_TOKEN
        self.mean_output_tokens, self.mean_output_bytes = 200.0, 800
        # Exponentially decaying sums, which start as one typical request.
        self._requests, self._bytes, self._prompt_tokens, self._output_tokens = 1.0, 1000.0, 250.0, 200.0
        self._log_decay = 0.0  # The logarithm of the total decay applied to the sums.
        self._counters: tuple[int, int] | None = None  # At the last scrape.
        self._in_flight_bytes = 0  # Likewise.
        self._sample = CounterSample()

    def record_request(self, size: int) -> CounterSample:
        """Returns the sample to pass to `revert_request`."""
        sample = self._sample
        sample.request_count += 1
        sample.size += size
        return sample

    def revert_request(self, size: int, sample: CounterSample) -> None:
        """Works even if `sample` has since been added to the sums."""
        sample.request_count -= 1
        sample.size -= size
        if sample.log_decay is not None:
            weight = exp(self._log_decay - sample.log_decay)
            self._requests = max(1.0, self._requests - weight)
            self._bytes = max(1.0, self._bytes - weight * size)
            self._update_estimates()

    def skip_counter_sample(self) -> None:
        """The counters will include tokens whose bytes are unknown, so the next scrape is not used."""
        self._counters = None

    def record_usage(self, size: int, usage: Usage) -> None:
        self._counters = None
        self._add_to_sums(1, size, usage.prompt_tokens, usage.output_tokens)

    def record_counters(
        self, prompt_tokens: int | None, output_tokens: int | None, in_flight_bytes: int = 0
    ) -> None:
        """`in_flight_bytes` is the size of the prompts in flight, which the next scrape may count."""
        sample, carried_bytes = self._sample, self._in_flight_bytes
        self._in_flight_bytes = in_flight_bytes
        if prompt_tokens is None or output_tokens is None:
            return
        if self._counters and prompt_tokens >= self._counters[0]:
            prompt_delta, output_delta = prompt_tokens - self._counters[0], output_tokens - self._counters[1]
            if not prompt_delta:
                return
            is_plausible = prompt_delta * MIN_BYTES_PER_TOKEN <= sample.size + carried_bytes
            if is_plausible and output_delta < MAX_REQUEST_TOKENS * (sample.request_count or 1):
                self._add_to_sums(sample.request_count, sample.size, prompt_delta, max(0, output_delta))
                sample.log_decay = self._log_decay
        self._counters = prompt_tokens, output_tokens
        self._sample = CounterSample()

    def limit_output_estimate(self, max_tokens: float) -> None:
        if self.mean_output_tokens > max_tokens:
            self._output_tokens = max_tokens * self._requests
            self._update_estimates()

    def _add_to_sums(self, request_count: int, size: int, prompt_tokens: int, output_tokens: int) -> None:
        decay = WINDOW_REQUESTS / (WINDOW_REQUESTS + (request_count or 1))
        self._log_decay += log(decay)
        self._requests = self._requests * decay + (request_count or 1)
        self._bytes = self._bytes * decay + size
        self._prompt_tokens = self._prompt_tokens * decay + prompt_tokens
        self._output_tokens = self._output_tokens * decay + output_tokens
        self._update_estimates()

    def _update_estimates(self) -> None:
        # The sums are clamped, and not only their ratios, so that recovery time is independent of the error.
        ratio = self._bytes / self._prompt_tokens
        if ratio < MIN_BYTES_PER_TOKEN:
            ratio, self._prompt_tokens = MIN_BYTES_PER_TOKEN, self._bytes / MIN_BYTES_PER_TOKEN
        if self._output_tokens > MAX_MEAN_OUTPUT_TOKENS * self._requests:
            self._output_tokens = MAX_MEAN_OUTPUT_TOKENS * self._requests
        self.bytes_per_token = min(MAX_BYTES_PER_TOKEN, ratio)
        self.mean_output_tokens = max(1.0, self._output_tokens / self._requests)
        self.mean_output_bytes = int(self._output_tokens / self._requests * self.bytes_per_token)
