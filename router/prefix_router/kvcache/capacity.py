"""Estimates how many bytes of prompt text a replica's cache holds, from its metrics and from observed misses.

An overestimate is costly: evicted conversations are treated as cached and are never queued. The reported size
alone can give one, since it counts tokens, and some engines report none.

Each sample is an expected hit with its LRU stack distance. The estimate is the distance that best separates
the hits from the misses, so a few wrong samples do not move it. A size that is not reported is also raised,
by hits at the far end of the index and by hits on prompts that the index had already evicted. So is that of a
model with window or Mamba layers, whose real size depends on the prompts and can be several times off.
"""

from bisect import bisect_left
from itertools import accumulate
from math import ceil

DEFAULT_CAPACITY_BYTES = 8 << 20  # About two million tokens. Assumed for a cache whose size is not reported.
DISTANCE_BUCKETS = [int(1.05**step) for step in range(200, 400)]  # From 17 KB to 280 MB.
MIN_SAMPLES = 3  # Of net hits below the estimate, and of net misses above it.
MAX_SAMPLES_PER_BUCKET = 6  # So that new samples soon outweigh old ones.
# Each hit discounts the lowest bucket with misses by the exploration rate, so that a higher estimate is
# eventually tried. The rate grows after each increase that causes no miss.
MIN_EXPLORATION_RATE = 0.01
MAX_EXPLORATION_RATE = 0.25
EXPLORATION_GROWTH = 4
MIN_SHARE_OF_REPORTED = 0.7
MAX_UNSAMPLED_REQUESTS = 200
GROWTH_FACTOR = 1.25  # Applied to the upper bound after MIN_SAMPLES signs of spare capacity.


class CapacityEstimator:
    def __init__(
        self, fallback: CapacityEstimator | None = None, default_bytes: int = DEFAULT_CAPACITY_BYTES
    ) -> None:
        """`fallback` is shared by the fleet, and is used while this one has neither a report nor misses."""
        self.reported_tokens = 0
        self.is_report_exact = True  # Otherwise the report is only the first estimate.
        self._fallback = fallback
        self._default_bytes = self._last_estimate = default_bytes
        self._learned_bound = 0  # Replaces the first estimate, unless that is an exact report.
        self._spare_capacity_samples = 0
        self._net_misses = [0.0] * len(DISTANCE_BUCKETS)  # Misses minus hits in each bucket.
        self._first_miss_bucket: int | None = None
        self._exploration_rate = MIN_EXPLORATION_RATE
        self._unsampled_requests = 0

    def estimate_bytes(self, bytes_per_token: float) -> int:
        reported_bytes = ceil(self.reported_tokens * bytes_per_token)
        exact_bytes = reported_bytes if self.is_report_exact else 0
        estimate = exact_bytes or self._learned_bound or reported_bytes or self._default_bytes
        if self._first_miss_bucket is not None:
            observed_bytes = DISTANCE_BUCKETS[self._first_miss_bucket - 1]
            estimate = min(estimate, max(observed_bytes, int(MIN_SHARE_OF_REPORTED * exact_bytes)))
        elif self._fallback and not reported_bytes:
            estimate = self._fallback.estimate_bytes(bytes_per_token)
        self._last_estimate = estimate
        return estimate

    def record_spare_capacity(self) -> None:
        """A hit showed that the cache holds about as much as the estimate, or more."""
        if self.reported_tokens and self.is_report_exact:
            return
        if self._fallback and not self.reported_tokens:
            self._fallback.record_spare_capacity()
        self._count_spare_capacity()
        if self._first_miss_bucket is not None:
            self._count_sample(self._first_miss_bucket, is_miss=False)

    def _count_spare_capacity(self) -> None:
        self._spare_capacity_samples += 1
        if self._spare_capacity_samples >= MIN_SAMPLES:
            raised_bytes = min(DISTANCE_BUCKETS[-1], int(GROWTH_FACTOR * self._last_estimate))
            self._spare_capacity_samples, self._learned_bound = 0, max(self._learned_bound, raised_bytes)

    def record_unsampled_request(self) -> None:
        """Expires an estimate so low that no hit is expected, since no sample could then correct it."""
        if self._fallback and not self.reported_tokens:
            self._fallback.record_unsampled_request()
        self._unsampled_requests += 1
        if self._first_miss_bucket is not None and self._unsampled_requests >= MAX_UNSAMPLED_REQUESTS:
            self._net_misses, self._first_miss_bucket = [0.0] * len(DISTANCE_BUCKETS), None
            self._learned_bound = 0

    def record_sample(self, stack_distance: int, is_miss: bool) -> None:
        self._unsampled_requests = 0
        if self._fallback and not self.reported_tokens:
            self._fallback.record_sample(stack_distance, is_miss)
        if GROWTH_FACTOR * stack_distance > self._last_estimate:
            if is_miss:
                self._spare_capacity_samples = 0
            else:
                self._count_spare_capacity()
        self._count_sample(bisect_left(DISTANCE_BUCKETS, stack_distance), is_miss)

    def _count_sample(self, bucket: int, is_miss: bool) -> None:
        counts, bucket = self._net_misses, min(bucket, len(DISTANCE_BUCKETS) - 1)
        count = counts[bucket] + (1 if is_miss else -1)
        counts[bucket] = max(-MAX_SAMPLES_PER_BUCKET, min(MAX_SAMPLES_PER_BUCKET, count))
        if not is_miss:
            if self._first_miss_bucket is None:
                return
            counts[self._first_miss_bucket] -= self._exploration_rate
        cumulative = [0.0, *accumulate(counts)]
        split = min(reversed(range(len(cumulative))), key=cumulative.__getitem__)
        # Misses with no hits below them indicate that caching is off, not that the cache is small.
        is_significant = min(-cumulative[split], cumulative[-1] - cumulative[split]) >= MIN_SAMPLES
        if self._first_miss_bucket is None or split < self._first_miss_bucket:
            self._exploration_rate = MIN_EXPLORATION_RATE
        elif split > self._first_miss_bucket:
            self._exploration_rate = min(MAX_EXPLORATION_RATE, EXPLORATION_GROWTH * self._exploration_rate)
        self._first_miss_bucket = split if is_significant else None
        if is_significant:  # So that the estimate rises by one step when exploration discounts these misses.
            self._learned_bound = int(GROWTH_FACTOR * DISTANCE_BUCKETS[split - 1])
