"""The fleet's latency, fitted online.

    seconds = overhead_s + byte_s x uncached bytes + pair_s x attention pairs + load_s x loaded bytes
              + step_s x decode steps + context_s x decode steps x bytes in flight

A stream gives two samples, one up to its first token and one after it. Any other response gives their sum.
The fit is a Kalman filter over the coefficients' logarithms, and errors are ratios, so it behaves the same
on an engine of any speed.
"""

from math import exp, log, sqrt, sumprod
from statistics import median

import msgspec

# An 8B model on an H100, roughly. The first sample rescales all six, so only their proportions matter.
PRIOR_COEFFICIENTS = 0.002, 5e-6, 3e-11, 7e-7, 0.008, 1e-8
SPEED_VARIANCE = 25.0  # The prior variance of the logarithm that the coefficients share. Their own is 1.
SAMPLE_VARIANCE = 0.05
DRIFT_VARIANCE = 2e-5  # Added with each sample, so that the fit follows a change.
MAX_DEVIATIONS = 2.0  # One stall or one unpredicted miss must not move the fit far.
MAX_LOG_RATIO = 3.0  # Between one coefficient's change from its prior, and the median change.
REVERSION_RATE = 0.001
ERROR_LEARNING_RATE = 0.05
SHARED_LEARNING_RATE = 0.2  # Higher, so that a fleet-wide change moves no replica out of its deadband.


class LatencySample(msgspec.Struct, gc=False):
    """What a replica did during one measured interval."""

    request_count: int = 0
    prefill_bytes: float = 0.0
    prefill_pairs: float = 0.0  # Of a new byte and an earlier one.
    loaded_bytes: float = 0.0
    steps: float = 0.0
    context_steps: float = 0.0  # The bytes in flight, summed over the steps.


class LatencyModel:
    def __init__(self) -> None:
        self.shared_log_error = 0.0  # An EWMA over the latest samples from any replica.
        self.mean_log_error = 0.0  # Likewise, of the error's magnitude.
        self.sample_count = 0
        self._set_log_scales([0.0] * len(PRIOR_COEFFICIENTS))
        indexes = range(len(PRIOR_COEFFICIENTS))
        self._covariance = [[SPEED_VARIANCE + (row == column) for column in indexes] for row in indexes]

    def predict_s(self, sample: LatencySample) -> float:
        return sumprod(self._coefficients, msgspec.structs.astuple(sample))

    def record_sample(self, sample: LatencySample, elapsed_s: float) -> float:
        """Returns the sample's log error, less the error that the latest samples share.

        Until the fit converges after a fleet-wide change, all samples have the same error. If it were
        attributed to their replicas, the first to appear fast would get all traffic, and so all samples.
        """
        predicted_s, features = self.predict_s(sample), msgspec.structs.astuple(sample)
        gradient = [c * x / predicted_s for c, x in zip(self._coefficients, features, strict=True)]
        cross = [sumprod(row, gradient) for row in self._covariance]
        variance = sumprod(cross, gradient) + SAMPLE_VARIANCE
        max_error = MAX_DEVIATIONS * sqrt(variance)
        raw_error = log(max(elapsed_s, 1e-6) / predicted_s)
        error = max(-max_error, min(max_error, raw_error))
        scales = [
            scale + term * error / variance for scale, term in zip(self._log_scales, cross, strict=True)
        ]
        # At a steady load the samples cannot tell some coefficients apart, so those revert to their prior
        # proportions. Without the bounds, one that came near zero would have no gradient to grow back by.
        center = max(-20.0, min(20.0, median(scales[1:3] + scales[4:])))
        offsets = [max(-MAX_LOG_RATIO, min(MAX_LOG_RATIO, scale - center)) for scale in scales]
        self._set_log_scales([center + (1 - REVERSION_RATE) * offset for offset in offsets])
        drift = DRIFT_VARIANCE + (ERROR_LEARNING_RATE * self.shared_log_error) ** 2
        for index, row in enumerate(self._covariance):
            gain = cross[index] / variance
            row[:] = [value - gain * term + drift for value, term in zip(row, cross, strict=True)]
            row[index] += DRIFT_VARIANCE * (row[index] < 1)
        self.sample_count += 1
        if self.sample_count == 1:
            return 0.0
        self.mean_log_error += ERROR_LEARNING_RATE * (abs(raw_error) - self.mean_log_error)
        residual = error - self.shared_log_error
        self.shared_log_error += SHARED_LEARNING_RATE * residual
        return residual

    def _set_log_scales(self, log_scales: list[float]) -> None:
        self._log_scales = log_scales
        coefficients = [
            prior * exp(scale) for prior, scale in zip(PRIOR_COEFFICIENTS, log_scales, strict=True)
        ]
        self._coefficients = coefficients
        self.overhead_s, self.byte_s, self.pair_s, self.load_s, self.step_s, self.context_s = coefficients
