"""The record of one finished request, for /decisions and the request log. It contains no prompt text."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from prefix_router.observability.counters import TIERS, TierTokens
from prefix_router.observability.miss_causes import MissCause
from prefix_router.protocol.api import Usage
from prefix_router.scheduling.replica import Replica


class TokenBreakdown(msgspec.Struct, gc=False):
    model: str
    prompt_tokens: float
    predicted_tokens: TierTokens  # Predicted to be cached.
    uncached_tokens: dict[MissCause, float]


class RequestRecord(msgspec.Struct, gc=False):
    """Timestamps are from the monotonic clock."""

    request_id: str
    path: str
    tenant: str
    status: int
    error: str | None
    usage: Usage | None
    finished_at: float
    queued_s: float = 0.0
    # The rest are set only if the request had an attempt.
    replica: str | None = None
    reason: str | None = None
    costs: Mapping[Replica, float] | None = None
    previous_replicas: Sequence[str] = ()  # Those of the earlier attempts.
    arrived_at: float | None = None
    first_token_at: float | None = None
    breakdown: TokenBreakdown | None = None  # Only for a sampled request.

    def to_dict(self) -> dict[str, Any]:
        usage, breakdown = self.usage, self.breakdown
        return {
            "time": round(time.time() - time.monotonic() + self.finished_at, 3),
            "request_id": self.request_id,
            "path": self.path or None,
            "status": self.status,
            "error": self.error,
            "tenant": self.tenant or None,
            "model": (breakdown and breakdown.model) or None,
            "replica": self.replica,
            "reason": self.reason,
            "tried_before": sorted(self.previous_replicas),
            "held_s": round(self.queued_s, 4),
            "first_token_s": self._get_latency_s(self.first_token_at),
            "duration_s": self._get_latency_s(self.finished_at),
            "prompt_tokens": usage.prompt_tokens if usage else breakdown and round(breakdown.prompt_tokens),
            "cached_tokens": usage and usage.cached_tokens,
            "predicted_cached_tokens": breakdown and round(sum(breakdown.predicted_tokens)),
            "predicted_cached_tokens_by_tier": breakdown
            and dict(zip(TIERS, map(round, breakdown.predicted_tokens), strict=True)),
            "uncached_tokens": breakdown
            and {cause: round(tokens) for cause, tokens in breakdown.uncached_tokens.items() if tokens >= 1},
        }

    def rank_costs(self) -> dict[str, float]:
        """The predicted cost in seconds of each replica that the policy compared, lowest first."""
        ranked = sorted((self.costs or {}).items(), key=lambda pair: pair[1])
        return {replica.name: round(cost, 6) for replica, cost in ranked}

    def _get_latency_s(self, timestamp: float | None) -> float | None:
        return round(timestamp - self.arrived_at, 4) if timestamp and self.arrived_at else None
