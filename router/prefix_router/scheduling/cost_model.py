"""How long work takes on one replica: the fleet's LatencyModel, scaled by the replica's own residual."""

from math import exp

from prefix_router.scheduling.latency_model import ERROR_LEARNING_RATE, LatencyModel, LatencySample

LATENCY_DEADBAND = 0.15  # Replicas within this logarithm of the fleet's latency count as equal.
LATENCY_DECAY_PER_SCRAPE = 0.995  # So that a replica that is avoided as slow is tried again within minutes.


def count_attention_pairs(size: int, cached_bytes: int) -> float:
    return (size - cached_bytes) * (size + cached_bytes) / 2


class CostModel:
    def __init__(self, fleet: LatencyModel) -> None:
        self.fleet = fleet
        self.latency_factor = 1.0  # Relative to the fleet; above 1 is slower.
        self._log_factor = 0.0  # Before the deadband.
        self._reported_load_s: float | None = None  # For one byte.

    def predict_prefill_s(self, size: int, cached_bytes: int) -> float:
        """The time for which the prompt occupies the GPU, and so stalls every response on it."""
        fleet = self.fleet
        byte_s = fleet.byte_s + fleet.pair_s * (size + cached_bytes) / 2
        return (size - cached_bytes) * byte_s * self.latency_factor

    def predict_load_s(self, loaded_bytes: int) -> float:
        """The time to copy a prefix from a lower tier, which stalls no other request."""
        return loaded_bytes * (self._reported_load_s or self.fleet.load_s * self.latency_factor)

    def predict_step_s(self, context_bytes: float) -> float:
        """The time of one decode step with `context_bytes` in flight."""
        return (self.fleet.step_s + self.fleet.context_s * context_bytes) * self.latency_factor

    def predict_context_s(self, context_bytes: float) -> float:
        """What `context_bytes` add to each decode step."""
        return self.fleet.context_s * context_bytes * self.latency_factor

    def infer_miss(self, hit: LatencySample, miss: LatencySample, elapsed_s: float) -> bool | None:
        """Whether a latency is nearer that of a miss. None if they are similar, or the fit lags."""
        hit_s, miss_s = self.fleet.predict_s(hit), self.fleet.predict_s(miss)
        if miss_s < 2 * hit_s or self.fleet.shared_log_error > LATENCY_DEADBAND:
            return None
        # Without the shared error, a fleet that has just slowed down would appear to miss.
        return (elapsed_s / exp(self._log_factor + self.fleet.shared_log_error)) ** 2 > hit_s * miss_s

    def record_latency(self, sample: LatencySample, elapsed_s: float) -> None:
        residual = self.fleet.record_sample(sample, elapsed_s / exp(self._log_factor))
        self._set_log_factor(self._log_factor + ERROR_LEARNING_RATE * residual)

    def record_load_counters(self, load_s: float, loaded_bytes: float) -> None:
        """The engine's own totals for loads from its CPU tier, which are more exact than latencies."""
        self._reported_load_s = load_s / loaded_bytes

    def decay_latency_factor(self) -> None:
        self._set_log_factor(self._log_factor * LATENCY_DECAY_PER_SCRAPE)

    def reset_latency_factor(self) -> None:
        self._set_log_factor(0.0)

    def _set_log_factor(self, log_factor: float) -> None:
        self._log_factor = log_factor
        self.latency_factor = 1.0 if -LATENCY_DEADBAND < log_factor < LATENCY_DEADBAND else exp(log_factor)
