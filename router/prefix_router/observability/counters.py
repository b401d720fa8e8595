"""Cumulative counters, which can be added across workers and subtracted across time."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate, chain
from operator import add, sub
from typing import Any

import msgspec
from msgspec import field
from msgspec.structs import astuple

from prefix_router.observability.miss_causes import AVOIDABLE_CAUSES, MissCause

# Inclusive upper bounds of the histogram buckets. An overflow bucket follows the last.
BUCKET_BOUNDS_S = (
    *(0.0, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.25, 0.35, 0.5, 0.75),
    *(1.0, 1.5, 2.5, 3.5, 5.0, 7.5, 10.0, 15.0, 30.0, 45.0, 60.0, 120.0, 300.0),
)
TIERS = "gpu", "cpu", "store"
MAX_MODEL_NAME_LENGTH = 100
MAX_MODEL_TENANT_PAIRS = 256
OVERFLOW_LABEL = "(other)"

type TierTokens = tuple[float, float, float]  # In the order of TIERS.


class FlatCounters(msgspec.Struct, array_like=True, gc=False):
    """Every field is a number, so `_combine_counters` need not recurse."""


class TokenCounters(FlatCounters, gc=False):
    """Prompt tokens: from the response's usage where it has one, and otherwise estimated."""

    prompt_tokens: float = 0.0
    predicted_tokens: float = 0.0  # Predicted to be cached.
    cached_tokens: float = 0.0
    reported_tokens: float = 0.0  # The `prompt_tokens` of the responses that reported cached tokens.
    # The parts of `cached_tokens` that were loaded. A response does not name the tier, so they are predicted.
    cpu_tokens: float = 0.0
    store_tokens: float = 0.0

    @property
    def tier_tokens(self) -> TierTokens:
        return self.cached_tokens - self.cpu_tokens - self.store_tokens, self.cpu_tokens, self.store_tokens


class ReplicaCounters(TokenCounters, gc=False):
    """The requests that ended on one replica."""

    requests: int = 0
    errors: int = 0
    streams: int = 0
    ttft_sum_s: float = 0.0  # Over `streams`.


class SloCounters(FlatCounters, gc=False):
    requests: int = 0
    met: int = 0

    @property
    def attainment(self) -> float | None:
        return compute_ratio(self.met, self.requests)


class EngineCounters(FlatCounters, gc=False):
    """The increase in a replica's own counters."""

    queried_tokens: int = 0
    hit_tokens: int = 0  # In every tier.
    preemptions: int = 0
    gpu_tokens: int = 0  # The part of `hit_tokens` that needed no load.
    cpu_tokens: int = 0
    store_tokens: int = 0  # From a storage tier or another replica.

    @property
    def tier_tokens(self) -> TierTokens:
        return self.gpu_tokens, self.cpu_tokens, self.store_tokens


class Histogram(msgspec.Struct, gc=False):
    counts: list[int] = field(default_factory=lambda: [0] * (len(BUCKET_BOUNDS_S) + 1))
    sum_s: float = 0.0

    def observe_batch(self, values_s: list[float]) -> None:
        """Sorts `values_s` in place."""
        values_s.sort()
        cumulative = [0, *[bisect_right(values_s, bound) for bound in BUCKET_BOUNDS_S], len(values_s)]
        increments = map(sub, cumulative[1:], cumulative[:-1], strict=True)
        self.counts = list(map(add, self.counts, increments, strict=True))
        self.sum_s += sum(values_s)

    def estimate_quantile(self, quantile: float) -> float | None:
        """Interpolates linearly inside the bucket, as Prometheus does. None if the histogram is empty."""
        cumulative = [0, *accumulate(self.counts)]
        if not cumulative[-1]:
            return None
        rank = quantile * cumulative[-1]
        bucket = bisect_left(cumulative, rank) - 1
        bounds = (0.0, *BUCKET_BOUNDS_S, BUCKET_BOUNDS_S[-1])
        fraction = (rank - cumulative[bucket]) / self.counts[bucket]
        return round(bounds[bucket] + fraction * (bounds[bucket + 1] - bounds[bucket]), 4)


class TrafficCounters(msgspec.Struct, gc=False):
    """One worker's requests."""

    statuses: dict[int, int] = {}
    errors: dict[str, int] = {}
    reasons: dict[str, int] = {}
    uncached_tokens: dict[MissCause, float] = field(default_factory=lambda: dict.fromkeys(MissCause, 0.0))
    saved_prefill_s: float = 0.0
    saved_money: float = 0.0  # For `priced_tokens`, each at the price in force when it was counted.
    priced_tokens: float = 0.0
    ttft: Histogram = field(default_factory=Histogram)
    duration: Histogram = field(default_factory=Histogram)
    queue_time: Histogram = field(default_factory=Histogram)
    by_replica: dict[str, ReplicaCounters] = {}
    by_model: dict[str, dict[str, TokenCounters]] = {}  # The inner key is the tenant.
    slo_by_model: dict[str, dict[str, SloCounters]] = {}  # Likewise.

    @property
    def tokens(self) -> TokenCounters:
        rows = [row for tenants in self.by_model.values() for row in tenants.values()]
        return add_counters(*rows) if rows else TokenCounters()

    @property
    def request_count(self) -> int:
        return sum(self.statuses.values())

    @property
    def avoidable_miss_tokens(self) -> float:
        return sum(self.uncached_tokens[cause] for cause in AVOIDABLE_CAUSES)


class FleetEngineCounters(msgspec.Struct, gc=False):
    """Every worker scrapes the same replicas, so these must not be added across workers."""

    total: EngineCounters = field(default_factory=EngineCounters)  # Includes removed replicas.
    by_replica: dict[str, EngineCounters] = {}


def get_model_counters[T](
    rows: dict[str, dict[str, T]], model: str, tenant: str, create: Callable[[], T]
) -> tuple[str, T]:
    """Also returns the model's label. Clients choose `model`, so label cardinality is bounded here."""
    model = model[:MAX_MODEL_NAME_LENGTH]
    if tenant not in rows.get(model, ()):
        if sum(map(len, rows.values())) >= MAX_MODEL_TENANT_PAIRS:
            model = tenant = OVERFLOW_LABEL
        rows.setdefault(model, {}).setdefault(tenant, create())
    return model, rows[model][tenant]


def add_counters[T](*operands: T) -> T:
    result: T = _combine_counters(sum, operands)
    return result


def subtract_counters[T](current: T, baseline: T) -> T:
    """`current` must have every key that `baseline` has."""
    result: T = _combine_counters(lambda pair: pair[0] - pair[1], (current, baseline))
    return result


def copy_counters[T](counters: T) -> T:
    return msgspec.msgpack.decode(msgspec.msgpack.encode(counters), type=type(counters))


def compute_ratio(numerator: float, denominator: float) -> float | None:
    """At most 1, rounded to four decimals. None unless `denominator` is positive."""
    return round(min(1.0, numerator / denominator), 4) if denominator > 0 else None


def _combine_counters(operation: Callable[[Any], Any], operands: Sequence[Any]) -> Any:
    """Applies `operation` element-wise, recursively. The result may share objects with `operands`."""
    first = operands[0]
    if len(operands) == 1:
        return first
    if isinstance(first, FlatCounters):
        return type(first)(*map(operation, zip(*map(astuple, operands), strict=True)))
    if isinstance(first, msgspec.Struct):
        fields = zip(*map(astuple, operands), strict=True)
        return type(first)(*[_combine_counters(operation, values) for values in fields])
    if isinstance(first, dict):
        return {
            key: _combine_counters(operation, [operand[key] for operand in operands if key in operand])
            for key in dict.fromkeys(chain(*operands))
        }
    if isinstance(first, list):
        return list(map(operation, zip(*operands, strict=True)))
    return operation(operands)
